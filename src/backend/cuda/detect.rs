//! Tells a machine with no GPU from one whose GPU cannot be used, and names the remedy.

use std::fmt;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUresult};
use cudarc::driver::{CudaContext, CudaModule, DriverError};
use cudarc::nvrtc::Ptx;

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
            Self::NoGpu => "no NVIDIA GPU was found. If there is one, check nvidia-smi and CUDA_VISIBLE_DEVICES",
            Self::Unusable(problem) => problem,
        };
        write!(f, "{problem}. To use the CPU, pass --device cpu")
    }
}

impl std::error::Error for Unavailable {}

impl From<DriverError> for Unavailable {
    fn from(error: DriverError) -> Self {
        Self::Unusable(format!(
            "the NVIDIA driver failed with {:?}. Check with nvidia-smi that the GPU works and has free memory; \
             a driver that was just updated needs a reboot",
            error.0
        ))
    }
}

/// Opens GPU number `ordinal` and loads every kernel file into it.
pub(super) fn open(ordinal: usize) -> Result<(Arc<CudaContext>, Vec<Arc<CudaModule>>), Unavailable> {
    // SAFETY: this only tries to load NVIDIA's library. Every other cudarc call panics without it.
    if !unsafe { sys::is_culib_present() } {
        return Err(Unavailable::NoGpu);
    }
    let count = match CudaContext::device_count() {
        Ok(0) | Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE | CUresult::CUDA_ERROR_STUB_LIBRARY)) => {
            return Err(Unavailable::NoGpu);
        }
        count => count? as usize,
    };
    if ordinal >= count {
        let last = count - 1;
        return Err(Unavailable::Unusable(format!("there is no GPU cuda:{ordinal}. The last one is cuda:{last}")));
    }
    let context = CudaContext::new(ordinal)?;
    let mut driver = 0;
    // SAFETY: it writes one integer.
    unsafe { sys::cuDriverGetVersion(&mut driver) }.result()?;
    let driver = (driver / 1000, driver % 1000 / 10);
    if let Some(problem) = obstacle(&context.name()?, context.compute_capability()?, driver, NVCC_RELEASE) {
        return Err(Unavailable::Unusable(problem));
    }
    let modules = FATBINS.iter().map(|image| context.load_module(Ptx::from_binary(image.to_vec())));
    let modules = modules.collect::<Result<_, _>>()?;
    Ok((context, modules))
}

/// Major and minor.
type Version = (i32, i32);

/// What keeps kernels built by `nvcc` from running on this chip, under a driver for CUDA release `driver`.
fn obstacle(name: &str, capability: Version, driver: Version, nvcc: Option<Version>) -> Option<String> {
    if capability.0 < 8 {
        return Some(format!(
            "the {name} is sm_{}{}, and the kernels need the bf16 tensor cores of sm_80 or later (A100, RTX 30, H100)",
            capability.0, capability.1
        ));
    }
    let Some(nvcc) = nvcc else {
        return Some(format!(
            "this d2hu was built without nvcc, so it has no kernels for the {name}. \
             Run tools/get-nvcc and build it again"
        ));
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
