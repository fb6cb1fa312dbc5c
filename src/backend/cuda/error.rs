//! What the driver's error codes mean for a user.
//!
//! cudarc's enum lacks the codes of later drivers, and printing one of those kills the process. So a [`DriverError`] is
//! only ever read as its number, here.

use anyhow::Error;
use cudarc::driver::DriverError;

const FAULT: &str = "A kernel failed, and this process cannot use the GPU again. `d2hu doctor` tests the GPU, and \
    `nvidia-smi -q -d ECC` shows its memory errors. `d2hu train RUN --resume` goes on from a run's last checkpoint";
const REBOOT: &str =
    "Check with nvidia-smi that the GPU works and has free memory; a driver that was just updated needs a reboot";

/// The error's name and number, and what to do about it.
pub fn describe(error: DriverError) -> String {
    let code = error.0 as u32;
    // The numbers are those of `CUresult` in cuda.h.
    let remedy = match code {
        2 => {
            "The GPU's memory is full. See in nvidia-smi what else uses it, or take less with --memory or a smaller \
            --batch. `d2hu train RUN --resume` goes on from a run's last checkpoint"
        }
        34 => {
            "The libcuda that was found is the CUDA toolkit's stub, and not the driver's. Take the toolkit's `stubs` \
            folder out of LD_LIBRARY_PATH"
        }
        46 => {
            "Another process holds the GPU in exclusive mode, or its compute mode forbids use: see \
            `nvidia-smi -q -d COMPUTE`. Wait for that process, or choose another GPU with --device"
        }
        221 => {
            "This GPU needs the driver's PTX compiler, libnvidia-ptxjitcompiler, which was not found. Install the \
            whole driver, and start a container with `docker run --gpus all` or `apptainer run --nv`"
        }
        222 => "The driver is too old to compile this d2hu's kernels. Update the driver",
        802 => {
            "A machine with NVSwitch needs the service nvidia-fabricmanager, of the driver's version. Start it, or \
            wait until it is ready"
        }
        214 | 220 | 226 | 700 | 702 | 710 | 714..=719 | 721 => FAULT,
        _ => REBOOT,
    };
    let name = error.error_name().map_or("an unknown error".into(), |name| name.to_string_lossy());
    format!("the NVIDIA driver failed with {name} ({code}). {remedy}")
}

/// [`describe`], as an error.
pub fn failure(error: DriverError) -> Error {
    Error::msg(describe(error))
}

/// The same error, with any of the driver's among its causes described.
pub fn explain(error: Error) -> Error {
    let Some(&cause) = error.root_cause().downcast_ref::<DriverError>() else { return error };
    error.chain().rev().skip(1).fold(failure(cause), |inner, outer| inner.context(outer.to_string()))
}
