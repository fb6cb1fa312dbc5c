use super::pixel_grid;
use crate::backend::call::{Resample, ResampleGradient};
use crate::backend::cuda::args::resample::ResampleArgs;
use crate::backend::cuda::args::{input, output};
use crate::backend::cuda::launcher::Launcher;

pub fn resample(call: &Resample, launcher: &mut Launcher) {
    let (x, out, indices) = (input(call.x), output(call.out), output(call.indices));
    let args = ResampleArgs { x, out, indices, mode: call.mode, ..Default::default() };
    launcher.launch("resample", pixel_grid(call.out.shape, 1), args);
}

pub fn gradient(call: &ResampleGradient, launcher: &mut Launcher) {
    let (dy, addend, out, indices) = (input(call.dy), input(call.addend), output(call.out), input(call.indices));
    let args = ResampleArgs { dy, addend, out, indices, mode: call.mode, ..Default::default() };
    launcher.launch("resample_gradient", pixel_grid(call.out.shape, 1), args);
}
