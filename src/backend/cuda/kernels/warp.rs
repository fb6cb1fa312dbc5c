use super::pixel_grid;
use crate::backend::call::{Unblock, Warp};
use crate::backend::cuda::args::warp::{UnblockArgs, WarpArgs};
use crate::backend::cuda::args::{input, output};
use crate::backend::cuda::launcher::Launcher;

pub fn warp(call: &Warp, launcher: &mut Launcher) {
    let (images, labels, warps) = (input(call.images), input(call.labels), input(call.warps));
    let args = WarpArgs {
        slices: call.out.shape.d,
        rows: call.out.shape.sides()[1],
        images,
        labels,
        warps,
        out: output(call.out),
        out_labels: output(call.out_labels),
    };
    launcher.launch("warp", pixel_grid(call.out.shape, 1), args);
}

pub fn unblock(call: &Unblock, launcher: &mut Launcher) {
    launcher.launch("unblock", pixel_grid(call.x.shape, 1), UnblockArgs { x: input(call.x), out: output(call.out) });
}
