//! `d2hu doctor`

use std::fmt::Display;
use std::time::Instant;

use anyhow::{Result, anyhow};
use bytesize::ByteSize;

use super::terminal::print;
use crate::backend::cuda::detect::{self, Absence, Unavailable};
use crate::backend::cuda::nccl::Nccl;
use crate::backend::{Device, DeviceChoice};
use crate::messages::duration;
use crate::verify::{Findings, self_test};

const GPU_REMEDY: &str = "Do not train on this GPU. If another GPU passes, this one is faulty: `nvidia-smi -q -d ECC` \
    shows its memory errors. Otherwise update the driver, or install a d2hu built with nvcc 12.6 or 13.0. An H100 can \
    also run the kernels of older cards, with D2HU_KERNELS=sm80. To use the CPU, pass --device cpu";
const CPU_REMEDY: &str = "Do not train with this binary. Install it again, with no RUSTFLAGS set. If that one fails too \
    and passes on other machines, this machine's processor or memory is faulty";

#[derive(clap::Args)]
pub struct Args {
    /// What to test: auto, cpu, cuda, cuda:N or cuda:0,1. With cuda, a missing GPU is a failure
    #[arg(long, default_value_t)]
    device: DeviceChoice,
}

/// Succeeds if the devices that `train` would take, with the same `--device`, compute the right values.
pub fn run(Args { device }: Args) -> Result<()> {
    line("d2hu", env!("CARGO_PKG_VERSION"))?;
    line("kernels", kernels())?;
    show_gpus()?;
    let choices = match device {
        DeviceChoice::Several(gpus) => {
            line("NCCL", format!("{}. The links between GPUs are not tested", Nccl::load()?.release()?))?;
            gpus.iter().map(DeviceChoice::Cuda).collect()
        }
        one => vec![one],
    };
    let mut on_gpu = false;
    for choice in choices {
        let device = Device::open(choice).map_err(|error| match error.downcast_ref() {
            Some(Unavailable::NoGpu) => anyhow!("--device {device} needs a GPU, and there is none, as said above"),
            _ => error,
        })?;
        test(&device)?;
        on_gpu = device.is_gpu();
    }
    print(if on_gpu { "d2hu is ready, on the GPU." } else { "d2hu is ready, on the CPU. No GPU kernel was tested." })
}

fn test(device: &Device) -> Result<()> {
    line("device", format!("{device}, {} free", ByteSize(device.free_bytes()?).display().iec()))?;
    let (start, remedy) = (Instant::now(), if device.is_gpu() { GPU_REMEDY } else { CPU_REMEDY });
    let findings =
        self_test(|| device.backend()).map_err(|fault| anyhow!("the self-test failed on {fault:#}\n{remedy}"))?;
    line("self-test", format!("passed in {}\n{}", duration(start.elapsed().as_secs_f64()), describe(&findings)))
}

/// Lines after the first are set below it.
fn line(topic: &str, text: impl Display) -> Result<()> {
    print(format!("{topic:<11}{}", text.to_string().replace('\n', "\n           ")))
}

fn kernels() -> String {
    match detect::nvcc_release() {
        Some((major, minor)) => format!("built in by nvcc {major}.{minor}, for GPUs from sm_80 on"),
        None => format!("none: this d2hu was built without nvcc, so it can use only the CPU\n{}", detect::REBUILD),
    }
}

fn show_gpus() -> Result<()> {
    match detect::survey() {
        Ok(Ok(survey)) => {
            line("driver", format!("for CUDA {}.{}", survey.driver.0, survey.driver.1))?;
            let cards = survey.cards.iter().enumerate().map(|(ordinal, card)| {
                let ((major, minor), memory) = (card.capability, ByteSize(card.bytes).display().iec());
                format!("cuda:{ordinal}, {}, sm_{major}{minor}, {memory}", card.name)
            });
            line("GPU", cards.collect::<Vec<_>>().join("\n"))
        }
        Ok(Err(absence)) => line("GPU", format!("none: {}", explain(absence))),
        Err(problem) => line("GPU", format!("unknown: {problem}")),
    }
}

fn explain(absence: Absence) -> String {
    const CLUSTER: &str = "On a cluster, run this in a job that has a GPU.";
    match (absence, std::env::var_os("CUDA_VISIBLE_DEVICES")) {
        (Absence::NoLibrary, _) => format!(
            "the NVIDIA driver's library, libcuda, was not found\n\
             If this machine has an NVIDIA card, install its driver. {CLUSTER}\n\
             Start a container with `docker run --gpus all` or `apptainer run --nv`."
        ),

        (Absence::NoDevice, Some(chosen)) => format!(
            "the NVIDIA driver shows no GPU, and CUDA_VISIBLE_DEVICES is {chosen:?}\n\
             Set it to a number from `nvidia-smi -L`, or unset it. {CLUSTER}"
        ),
        (Absence::NoDevice, None) => {
            format!("the NVIDIA driver shows no GPU\nSee whether `nvidia-smi -L` lists one. {CLUSTER}")
        }
    }
}

fn describe(Findings { calls, kernels, losses, .. }: &Findings) -> String {
    let mut lines = Vec::new();
    if !calls.is_empty() {
        let (count, kinds) = (calls.values().sum::<usize>(), calls.keys().copied().collect::<Vec<_>>());
        lines.push(format!("{count} calls to {} kernels agree with the CPU backend. Their kinds are:", kernels.len()));
        lines.extend(kinds.chunks(6).map(|row| format!("  {}", row.join(" "))));
    }
    let loss =
        |(name, found, wanted): &_| format!("a step of a small {name} has loss {found:.5}, and {wanted:.5} in f64");
    lines.extend(losses.iter().map(loss));
    lines.join("\n")
}
