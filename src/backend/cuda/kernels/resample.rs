use super::pixel_grid;
use crate::backend::call::{Resample, ResampleGradient};
use crate::backend::cuda::launcher::Launcher;

pub fn resample(call: &Resample, launcher: &mut Launcher) {
    let args = launcher.kernel("resample", pixel_grid(call.out.shape, 1));
    args.map(call.x).map(None).map(None).output_map(call.out).outputs([call.indices]).ints([call.mode as i32]).launch();
}

pub fn gradient(call: &ResampleGradient, launcher: &mut Launcher) {
    let args = launcher.kernel("resample_gradient", pixel_grid(call.out.shape, 1));
    args.map(None)
        .map(call.dy)
        .map(call.addend)
        .output_map(call.out)
        .pointer(call.indices)
        .ints([call.mode as i32])
        .launch();
}
