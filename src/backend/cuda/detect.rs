//! Tells a machine with no GPU from one whose GPU cannot be used, and names the remedy.

use std::fmt;
use std::sync::Arc;

use cudarc::driver::result::device;
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use cudarc::driver::{CudaContext, CudaModule, DriverError};
use cudarc::nvrtc::Ptx;

use super::error::describe;

include!(concat!(env!("OUT_DIR"), "/kernels.rs"));

/// Why a GPU could not be opened. Only [`Unavailable::NoGpu`] is a reason to use the CPU unasked.
#[derive(Debug)]
pub enum Unavailable {
    NoGpu,
    /// There is a GPU. The text says what is wrong and what to do.
    Unusable(String),
}

impl fmt::Display for Unavailable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let problem = match self {
            Self::NoGpu => "no NVIDIA GPU was found. `d2hu doctor` says why",
            Self::Unusable(problem) => problem,
        };
        write!(f, "{problem}. To use the CPU, pass --device cpu")
    }
}

impl std::error::Error for Unavailable {}

impl From<DriverError> for Unavailable {
    fn from(error: DriverError) -> Self {
        Self::Unusable(describe(error))
    }
}

/// How to get a binary with kernels.
pub const REBUILD: &str = "For a GPU, install d2hu's wheel, or build it again with nvcc 12 or later on the PATH or in \
    NVCC. In a checkout, tools/get-nvcc installs one";

/// The release of the nvcc that compiled the kernels, if any are built in.
pub fn nvcc_release() -> Option<Version> {
    NVCC_RELEASE
}

/// Why no GPU is seen.
#[derive(Clone, Copy, Debug)]
pub enum Absence {
    NoLibrary,

    NoDevice,
}

/// What the driver says before any GPU is opened.
pub struct Survey {
    /// The latest CUDA release that the driver supports.
    pub driver: Version,
    /// At least one, in CUDA's order.
    pub cards: Vec<Card>,
}

/// One GPU.
pub struct Card {
    pub name: String,
    pub capability: Version,
    pub bytes: u64,
}

/// Lists the GPUs, and takes no memory on any. It fails where the driver does.
pub fn survey() -> Result<Result<Survey, Absence>, Unavailable> {
    // SAFETY: this only tries to load NVIDIA's library. Every other cudarc call panics without it.
    if !unsafe { sys::is_culib_present() } {
        return Ok(Err(Absence::NoLibrary));
    }
    let count = match CudaContext::device_count() {
        Ok(0) | Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE)) => return Ok(Err(Absence::NoDevice)),

        count => count?,
    };
    Ok(Ok(Survey { driver: driver_release()?, cards: (0..count).map(card).collect::<Result<_, _>>()? }))
}

/// The latest CUDA release that the driver supports.
pub(super) fn driver_release() -> Result<Version, DriverError> {
    let mut driver = 0;
    // SAFETY: it writes one integer.
    unsafe { sys::cuDriverGetVersion(&mut driver) }.result()?;
    Ok((driver / 1000, driver % 1000 / 10))
}

fn card(ordinal: i32) -> Result<Card, DriverError> {
    let handle = device::get(ordinal)?;
    // SAFETY: the handle is the driver's own.
    let (major, minor, bytes) = unsafe {
        (
            device::get_attribute(handle, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
            device::get_attribute(handle, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            device::total_mem(handle)?,
        )
    };
    Ok(Card { name: device::get_name(handle)?, capability: (major, minor), bytes: bytes as u64 })
}

/// Opens GPU number `ordinal` and loads every kernel file into it.
pub(super) fn open(ordinal: usize) -> Result<(Arc<CudaContext>, Vec<Arc<CudaModule>>), Unavailable> {
    let Survey { driver, cards } = survey()?.map_err(|_| Unavailable::NoGpu)?;
    let Some(card) = cards.get(ordinal) else {
        let last = cards.len() - 1;
        return Err(Unavailable::Unusable(format!("there is no GPU cuda:{ordinal}. The last one is cuda:{last}")));
    };
    if let Some(problem) = obstacle(&card.name, card.capability, driver, NVCC_RELEASE) {
        return Err(Unavailable::Unusable(problem));
    }
    let context = CudaContext::new(ordinal)?;
    let modules = FATBINS.iter().map(|image| context.load_module(Ptx::from_binary(image.to_vec())));
    let modules = modules.collect::<Result<_, _>>()?;
    Ok((context, modules))
}

/// Major and minor.
pub type Version = (i32, i32);

/// What keeps kernels built by `nvcc` from running on this chip, under a driver for CUDA release `driver`.
fn obstacle(name: &str, capability: Version, driver: Version, nvcc: Option<Version>) -> Option<String> {
    if capability.0 < 8 {
        return Some(format!(
            "the {name} is sm_{}{}, and the kernels need the bf16 tensor cores of sm_80 or later (A100, RTX 30, H100)",
            capability.0, capability.1
        ));
    }
    let Some(nvcc) = nvcc else {
        return Some(format!("this d2hu was built without nvcc, so it has no kernels for the {name}. {REBUILD}"));
    };
    // Machine code runs on any driver of its major release. Later chips get PTX, which the driver must know in full.
    let needed = if capability <= (9, 0) { (nvcc.0, 0) } else { nvcc };
    (driver < needed).then(|| {
        let ((major, minor), (needed_major, needed_minor)) = (driver, needed);
        let rebuild = format!(
            ", or build again with nvcc {major}.{minor} (conda-forge has it, as cuda-nvcc) named by NVCC=/path/to/nvcc"
        );
        format!(
            "the NVIDIA driver supports CUDA {major}.{minor}, and this d2hu's kernels need \
             CUDA {needed_major}.{needed_minor} on the {name}. Update the driver{}",
            if major >= 12 { &rebuild } else { "" }
        )
    })
}

#[cfg(test)]
mod tests {
    use super::obstacle;

    #[test]
    fn each_unusable_gpu_gets_its_own_remedy() {
        let says = |capability, driver, nvcc, words: &str| {
            let problem = obstacle("card", capability, driver, nvcc).unwrap();
            assert!(problem.contains(words), "{problem}");
        };
        says((7, 5), (13, 0), None, "is sm_75");
        says((9, 0), (13, 0), None, "tools/get-nvcc");
        says((9, 0), (12, 4), Some((13, 0)), "build again with nvcc 12.4");
        says((8, 0), (11, 8), Some((12, 6)), "need CUDA 12.0");
        says((12, 0), (12, 8), Some((12, 9)), "need CUDA 12.9");
    }

    #[test]
    fn machine_code_runs_on_an_older_driver_of_the_same_major_release() {
        for capability in [(8, 0), (8, 9), (9, 0)] {
            assert_eq!(obstacle("card", capability, (12, 0), Some((12, 6))), None);
        }
        assert_eq!(obstacle("card", (12, 0), (13, 0), Some((12, 6))), None);
    }
}
