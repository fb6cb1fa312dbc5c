use super::pixel_grid;
use crate::backend::call::{Unblock, Warp};
use crate::backend::cuda::launcher::Launcher;

pub fn warp(call: &Warp, launcher: &mut Launcher) {
    let args = launcher.kernel("warp", pixel_grid(call.out.shape, 1));
    args.pointers([Some(call.images), call.labels, call.warps])
        .output_map(call.out)
        .outputs([call.out_labels])
        .launch();
}

pub fn unblock(call: &Unblock, launcher: &mut Launcher) {
    launcher.kernel("unblock", pixel_grid(call.x.shape, 1)).map(call.x).outputs([call.out]).launch();
}
