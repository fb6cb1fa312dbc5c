use super::pixel_grid;
use crate::backend::call::{PoolDepth, PoolDepthGradient, Resample, ResampleGradient};
use crate::backend::cuda::args::resample::{PoolDepthArgs, ResampleArgs};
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

pub fn pool_depth(call: &PoolDepth, launcher: &mut Launcher) {
    let (x, out, area) = (input(call.x), output(call.out), call.out.shape.area() / call.out.shape.d);
    let args = PoolDepthArgs { x, out, area, mode: call.mode, ..Default::default() };
    launcher.launch("pool_depth", pixel_grid(call.out.shape, 1), args);
}

pub fn pool_depth_gradient(call: &PoolDepthGradient, launcher: &mut Launcher) {
    let (x, dy, area) = (input(call.x), input(call.dy), call.dy.shape.area() / call.dy.shape.d);
    let args = PoolDepthArgs { x, dy, out: output(call.out), area, ..Default::default() };
    launcher.launch("pool_depth_gradient", pixel_grid(call.dy.shape, 1), args);
}
