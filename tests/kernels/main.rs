//! The CUDA kernels against their CPU references: always in the emulator, and on a GPU where there is one.
#![cfg(target_os = "linux")]

/// Makes four tests of a function of a [`target::Target`].
macro_rules! on_every_target {
    ($test:expr) => {
        on_every_target!($test, emulated_hopper: Emulated Hopper);
        on_every_target!($test, emulated_sm80: Emulated Sm80);
        on_every_target!($test, gpu: Card Hopper, ignore = "needs a GPU");
        on_every_target!($test, gpu_sm80: Card Sm80, ignore = "needs a GPU");
    };
    ($test:expr, $name:ident: $kind:ident $path:ident $(, $attribute:meta)?) => {
        #[test]
        $(#[$attribute])?
        fn $name() {
            ($test)(crate::target::Target::$kind(crate::emulator::Path::$path))
        }
    };
}

mod case;
mod doctor;
#[path = "../emulator/mod.rs"]
mod emulator;
mod fuzz;
mod networks;
mod table;
mod target;
mod transfers;
