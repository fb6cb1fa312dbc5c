//! The CUDA kernels against their CPU twins: always in the emulator, and on a GPU where there is one.
#![cfg(target_os = "linux")]

#[allow(dead_code)]
#[path = "../emulator/mod.rs"]
mod emulator;
