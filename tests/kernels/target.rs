//! Where kernels run.

use std::sync::Once;

use d2hu::backend::Backend;
use d2hu::backend::cuda::Cuda;
use d2hu::backend::cuda::driver::Driver;
use d2hu::backend::cuda::gpu::Gpu;

use crate::emulator::{Emulator, Path};

#[derive(Clone, Copy, Debug)]
pub enum Target {
    Emulated(Path),
    /// The first GPU. One that is not a Hopper takes the sm_80 path either way.
    Card(Path),
}

impl Target {
    /// The seed is the emulator's.
    pub fn backend(self, seed: u64) -> Box<dyn Backend> {
        let gpu: Box<dyn Gpu> = match self {
            Self::Emulated(path) => Box::new(Emulator::new(path, seed)),
            Self::Card(Path::Hopper) => Box::new(card()),
            Self::Card(Path::Sm80) => Box::new(card().without_wgmma()),
        };
        Box::new(Cuda::new(gpu))
    }
}

fn card() -> Driver {
    // CUDA tears its context down with its last user, and takes a second to make another.
    static KEEP: Once = Once::new();
    let open = || Driver::open(0).unwrap_or_else(|error| panic!("{error}"));
    let driver = open();
    KEEP.call_once(|| std::mem::forget(open()));
    driver
}
