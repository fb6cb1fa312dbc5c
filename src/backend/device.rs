//! Choosing where to run.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use sysinfo::{MemoryRefreshKind, RefreshKind, System};

use super::cpu::Cpu;
use super::cuda::Cuda;
use super::cuda::detect::Unavailable;
use super::cuda::driver::Driver;
use super::cuda::gpu::Gpu;
use super::{Backend, Collective, Rank};

/// Set to `sm80`, this makes a Hopper card run the kernels that other cards do, to test and time them.
const KERNELS_VARIABLE: &str = "D2HU_KERNELS";

/// The most GPUs that one `--device` names.
const MOST_GPUS: usize = 16;

/// What the user asked for: `auto`, `cpu` or `cuda[:N[,N...]]`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub enum DeviceChoice {
    /// The first GPU, or the CPU if there is none. A GPU that cannot be used is an error.
    #[default]
    Auto,
    /// All cores.
    Cpu,
    /// The GPU with this number.
    Cuda(usize),
    /// These GPUs, which train one model together.
    Several(Gpus),
}

/// The numbers of two or more GPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gpus([Option<u8>; MOST_GPUS]);

impl Gpus {
    /// In the order of their ranks.
    pub fn iter(self) -> impl Iterator<Item = usize> {
        self.0.into_iter().flatten().map(usize::from)
    }

    fn parse(list: &str) -> Option<Self> {
        let mut gpus = [None; MOST_GPUS];
        for (index, number) in list.split(',').enumerate() {
            *gpus.get_mut(index)? = Some(number.trim().parse().ok()?);
        }
        Some(Self(gpus))
    }
}

impl FromStr for DeviceChoice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let numbered = || {
            let list = text.strip_prefix("cuda:")?;
            list.parse().ok().map(Self::Cuda).or_else(|| Gpus::parse(list).map(Self::Several))
        };
        match text {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            _ => numbered()
                .ok_or_else(|| format!("expected auto, cpu, cuda, cuda:N, or up to {MOST_GPUS} GPUs as cuda:0,1")),
        }
    }
}

impl TryFrom<String> for DeviceChoice {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<DeviceChoice> for String {
    fn from(choice: DeviceChoice) -> Self {
        choice.to_string()
    }
}

impl fmt::Display for DeviceChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => write!(f, "auto"),
            Self::Cpu => write!(f, "cpu"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
            Self::Several(gpus) => {
                write!(f, "cuda:{}", gpus.iter().map(|gpu| gpu.to_string()).collect::<Vec<_>>().join(","))
            }
        }
    }
}

/// A device that is known to work.
pub struct Device {
    /// The GPU's number, and a handle that keeps its context alive.
    gpu: Option<(usize, Driver)>,
    collective: Option<Arc<dyn Collective>>,
}

impl Device {
    /// Finds the device, or says what is wrong with it and what to do.
    pub fn open(choice: DeviceChoice) -> Result<Self> {
        let ordinal = match choice {
            DeviceChoice::Cpu => return Ok(Self { gpu: None, collective: None }),
            DeviceChoice::Several(_) => bail!("only `d2hu train` uses several GPUs; name one of {choice}"),
            DeviceChoice::Auto => 0,
            DeviceChoice::Cuda(ordinal) => ordinal,
        };
        match Driver::open(ordinal) {
            Err(Unavailable::NoGpu) if choice == DeviceChoice::Auto => Ok(Self { gpu: None, collective: None }),
            driver => Ok(Self { gpu: Some((ordinal, driver?)), collective: None }),
        }
    }

    /// Makes it one rank of a group. Its models that train then each take their own part of a batch.
    #[must_use]
    pub fn among(self, collective: Arc<dyn Collective>) -> Self {
        Self { collective: Some(collective), ..self }
    }

    /// The same device outside its group.
    pub fn alone(&self) -> Result<Self> {
        let gpu = self.gpu.as_ref().map(|(ordinal, driver)| anyhow::Ok((*ordinal, driver.sibling()?)));
        Ok(Self { gpu: gpu.transpose()?, collective: None })
    }

    /// Its place in its group. Alone, it is the first of one.
    pub fn rank(&self) -> Rank {
        self.collective.as_ref().map_or(Rank { index: 0, count: 1 }, |collective| collective.rank())
    }

    /// The samples that it trains on, of a whole `batch`.
    pub fn samples(&self, batch: usize) -> Range<usize> {
        self.rank().samples(batch)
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
        self.collective.clone().map_or_else(|| self.backend_alone(), |collective| collective.backend(self))
    }

    pub(super) fn backend_alone(&self) -> Result<Box<dyn Backend>> {
        let Some(driver) = self.driver()? else { return Ok(Box::new(Cpu::<f32>::default())) };
        Ok(Box::new(Cuda::new(Box::new(driver))))
    }

    pub(super) fn driver(&self) -> Result<Option<Driver>> {
        let Some((_, first)) = &self.gpu else { return Ok(None) };
        let driver = first.sibling()?;
        let forced = std::env::var(KERNELS_VARIABLE).is_ok_and(|kernels| kernels == "sm80");
        Ok(Some(if forced { driver.without_wgmma() } else { driver }))
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.gpu {
            Some((ordinal, driver)) => write!(f, "cuda:{ordinal}, {}", driver.chip().name),
            None => write!(f, "CPU, {} threads", rayon::current_num_threads()),
        }?;
        self.collective
            .iter()
            .try_for_each(|group| write!(f, ", as rank {} of {}", group.rank().index, group.rank().count))
    }
}
