//! Choosing where to run.

use std::fmt;
use std::str::FromStr;

use anyhow::Result;
use sysinfo::{MemoryRefreshKind, RefreshKind, System};

use super::Backend;
use super::cpu::Cpu;
use super::cuda::Cuda;
use super::cuda::detect::Unavailable;
use super::cuda::driver::Driver;
use super::cuda::gpu::Gpu;

/// Set to `sm80`, this makes a Hopper card run the kernels that other cards do, to test and time them.
const KERNELS_VARIABLE: &str = "D2HU_KERNELS";

/// What the user asked for: `auto`, `cpu` or `cuda[:N]`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DeviceChoice {
    /// The first GPU, or the CPU if there is none. A GPU that cannot be used is an error.
    #[default]
    Auto,
    /// All cores.
    Cpu,
    /// The GPU with this number.
    Cuda(usize),
}

impl FromStr for DeviceChoice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let numbered = || text.strip_prefix("cuda:")?.parse().ok().map(Self::Cuda);
        match text {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            _ => numbered().ok_or_else(|| "expected auto, cpu, cuda or cuda:N".into()),
        }
    }
}

impl fmt::Display for DeviceChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => write!(f, "auto"),
            Self::Cpu => write!(f, "cpu"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
        }
    }
}

/// A device that is known to work.
pub struct Device {
    /// The GPU's number, and a handle that keeps its context alive.
    gpu: Option<(usize, Driver)>,
}

impl Device {
    /// Finds the device, or says what is wrong with it and what to do.
    pub fn open(choice: DeviceChoice) -> Result<Self> {
        let ordinal = match choice {
            DeviceChoice::Cpu => return Ok(Self { gpu: None }),
            DeviceChoice::Auto => 0,
            DeviceChoice::Cuda(ordinal) => ordinal,
        };
        match Driver::open(ordinal) {
            Err(Unavailable::NoGpu) if choice == DeviceChoice::Auto => Ok(Self { gpu: None }),
            driver => Ok(Self { gpu: Some((ordinal, driver?)) }),
        }
    }

    /// Whether this is a GPU.
    pub fn is_gpu(&self) -> bool {
        self.gpu.is_some()
    }

    /// The memory that a model could take now. On the CPU that is within the limit of a container or cluster job.
    pub fn free_bytes(&self) -> Result<u64> {
        if let Some((_, driver)) = &self.gpu {
            return driver.free_bytes();
        }
        let system = System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::everything()))?;
        let allowed = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
        Ok(system.available_memory().min(allowed))
    }

    /// A new backend on this device, with no memory yet.
    pub fn backend(&self) -> Result<Box<dyn Backend>> {
        let Some((ordinal, _)) = self.gpu else { return Ok(Box::new(Cpu::<f32>::default())) };
        let driver = Driver::open(ordinal)?;
        let forced = std::env::var(KERNELS_VARIABLE).is_ok_and(|kernels| kernels == "sm80");
        Ok(Box::new(Cuda::new(Box::new(if forced { driver.without_wgmma() } else { driver }))))
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.gpu {
            Some((ordinal, driver)) => write!(f, "cuda:{ordinal}, {}", driver.chip().name),
            None => write!(f, "CPU, {} threads", rayon::current_num_threads()),
        }
    }
}
