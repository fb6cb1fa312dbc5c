//! The self-test of `d2hu doctor`, on sound GPUs and on one with a broken kernel.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use d2hu::backend::cuda::Cuda;
use d2hu::backend::cuda::gpu::{Chip, Gpu, Launch, LaunchList, TensorMapSpec};
use d2hu::verify::self_test;

use crate::case::{Case, TAPE_LEN};
use crate::emulator::{Emulator, KERNELS, Path};
use crate::table::TABLE;
use crate::target::Target;

fn passes_and_leaves_nothing_out(backend: impl Fn() -> Box<dyn d2hu::backend::Backend>) -> BTreeSet<String> {
    let findings = self_test(|| Ok(backend())).unwrap_or_else(|error| panic!("{error:#}"));
    let kinds = TABLE.iter().map(|line| (line.describe)(&mut Case::new(vec![0; TAPE_LEN], 0)).name());
    let missed: Vec<_> = kinds.filter(|kind| !findings.calls.contains_key(kind)).collect();
    assert!(missed.is_empty(), "no Trial makes these calls: {missed:?}");
    findings.kernels
}

fn judges_every_kind_of_call_and_every_convolution_kernel(path: Path, suffix: &str) {
    let launched = Arc::default();
    let emulator = || Box::new(Emulator::new(path, 0).noting_kernels_in(&launched));
    let judged = passes_and_leaves_nothing_out(|| Box::new(Cuda::new(emulator())));
    assert_eq!(judged, *launched.lock().unwrap());
    let missed: Vec<_> = KERNELS.names().filter(|&name| name.ends_with(suffix) && !judged.contains(name)).collect();
    assert_eq!(missed, [""; 0]);
}

#[test]
fn the_self_test_leaves_nothing_out_on_hopper() {
    judges_every_kind_of_call_and_every_convolution_kernel(Path::Hopper, "_sm90");
}

#[test]
fn the_self_test_leaves_nothing_out_on_sm80() {
    judges_every_kind_of_call_and_every_convolution_kernel(Path::Sm80, "_sm80");
}

#[test]
#[ignore = "needs a GPU"]
fn the_self_test_passes_on_a_gpu() {
    for path in [Path::Hopper, Path::Sm80] {
        passes_and_leaves_nothing_out(|| Target::Card(path).backend(0));
    }
}

#[test]
fn the_self_test_names_the_family_of_a_broken_kernel() {
    for (kernel, family) in [("conv_", "Conv"), ("plane_conv", "PlaneConv"), ("resample", "Resample")] {
        let faulty = || Box::new(Faulty { gpu: Emulator::new(Path::Sm80, 0), kernel, spoiled: vec![] });
        let message = format!("{:#}", self_test(|| Ok(Box::new(Cuda::new(faulty())))).unwrap_err());
        assert!(message.contains(&format!("the {family} kernels failed in ")), "{message}");
        assert!(message.contains("values are wrong"), "{message}");
    }
}

/// A GPU on which the kernels whose names start with `kernel` get one bit wrong.
struct Faulty {
    gpu: Emulator,
    kernel: &'static str,
    /// The first output of each such launch.
    spoiled: Vec<(LaunchList, u64)>,
}

impl Gpu for Faulty {
    fn prepare(&mut self, launches: Vec<Launch>, waits_for: Vec<Vec<usize>>) -> Result<LaunchList> {
        let broken = launches.iter().filter(|launch| launch.kernel.starts_with(self.kernel));
        let addresses: Vec<_> = broken.map(|launch| launch.writes[0].start).collect();
        let list = self.gpu.prepare(launches, waits_for)?;
        self.spoiled.extend(addresses.into_iter().map(|address| (list, address)));
        Ok(list)
    }

    fn run(&mut self, list: LaunchList) -> Result<()> {
        self.gpu.run(list)?;
        for (_, address) in self.spoiled.iter().filter(|(known, _)| *known == list) {
            // The highest bit of the exponent, in the first fp32 or the second bf16.
            let mut byte = [0];
            self.gpu.read(address + 3, &mut byte)?;
            self.gpu.write(address + 3, &[byte[0] ^ 0x40])?;
        }
        Ok(())
    }

    fn chip(&self) -> &Chip {
        self.gpu.chip()
    }

    fn free_bytes(&self) -> Result<u64> {
        self.gpu.free_bytes()
    }

    fn allocate(&mut self, bytes: u64) -> Result<u64> {
        self.gpu.allocate(bytes)
    }

    fn free(&mut self, address: u64) -> Result<()> {
        self.gpu.free(address)
    }

    fn write(&mut self, address: u64, bytes: &[u8]) -> Result<()> {
        self.gpu.write(address, bytes)
    }

    fn read(&mut self, address: u64, bytes: &mut [u8]) -> Result<()> {
        self.gpu.read(address, bytes)
    }

    fn encode(&self, spec: &TensorMapSpec) -> Result<[u8; 128]> {
        self.gpu.encode(spec)
    }

    fn release(&mut self, list: LaunchList) -> Result<()> {
        self.gpu.release(list)
    }

    fn run_timed(&mut self, list: LaunchList) -> Result<Vec<f32>> {
        self.gpu.run_timed(list)
    }

    fn synchronize(&mut self) -> Result<()> {
        self.gpu.synchronize()
    }
}
