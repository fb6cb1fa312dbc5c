use super::reduce::in_parts;
use super::{pair, pixel_grid, summing_grid};
use crate::backend::call::{Activate, ActivateGradient, ActivateSums, ChannelSums, Norm, NormGradient};
use crate::backend::cuda::launcher::{Args, Launcher, THREADS};
use crate::backend::{Normalization, View};

const BATCH: usize = 4;
/// Batches that a thread adds before its block's sums are exchanged.
const SUM_ROUNDS: usize = 4;

impl Args<'_, '_> {
    pub(super) fn normalization(self, norm: Option<Normalization>) -> Self {
        let (count, epsilon) = norm.map_or((0, 0.0), |norm| (norm.count.unwrap_or(0), norm.epsilon));
        let args = self.pointers([norm.map(|norm| norm.weight), norm.map(|norm| norm.bias)]);
        args.pointers(pair(norm.map(|norm| norm.moments))).floats([count as f64, epsilon])
    }
}

pub fn channel_sums(call: &ChannelSums, launcher: &mut Launcher) {
    let grid = summing_grid(call.x.shape, BATCH, SUM_ROUNDS);
    in_parts(launcher, pair(Some(call.sums)), grid[0] * grid[2], |launcher, parts| {
        let args = launcher.kernel("channel_sums", grid).map(call.x).map(call.dy).normalization(call.norm);
        args.outputs(parts).ints([call.activation as i32]).launch();
    });
}

pub fn norm(call: &Norm, launcher: &mut Launcher) {
    let args = launcher.kernel("norm_forward", pixel_grid(call.x.shape, BATCH)).map(call.x).map(call.addend);
    args.normalization(call.norm)
        .outputs(pair(call.observed))
        .output_map(call.out)
        .ints([call.activation as i32])
        .launch();
}

pub fn norm_gradient(call: &NormGradient, launcher: &mut Launcher) {
    let args = launcher.kernel("norm_gradient", pixel_grid(call.x.shape, BATCH)).map(call.x).map(call.dy);
    args.normalization(call.norm)
        .pointers(pair(call.sums))
        .output_map(call.out)
        .ints([call.activation as i32])
        .launch();
}

fn dense_grid(x: View, rounds: usize) -> [usize; 3] {
    [x.shape.count().div_ceil(rounds * BATCH * THREADS), 1, 1]
}

pub fn activate_sums(call: &ActivateSums, launcher: &mut Launcher) {
    let grid = dense_grid(call.x, 2 * SUM_ROUNDS);
    in_parts(launcher, [Some(call.sums.first), Some(call.sums.second), call.d_share], grid[0], |launcher, parts| {
        let args = launcher.kernel("activate_sums", grid).pointers([Some(call.x), Some(call.dy), call.share]);
        args.normalization(call.norm).outputs(parts).ints([call.x.shape.count(), call.activation as usize]).launch();
    });
}

pub fn activate(call: &Activate, launcher: &mut Launcher) {
    let args = launcher.kernel("activate", dense_grid(call.x, 2)).pointers([Some(call.x), None, call.share]);
    let args = args.normalization(call.norm).outputs(pair(call.observed)).outputs([call.out]);
    args.ints([call.x.shape.count(), call.activation as usize]).launch();
}

pub fn activate_gradient(call: &ActivateGradient, launcher: &mut Launcher) {
    let args =
        launcher.kernel("activate_gradient", dense_grid(call.x, 2)).pointers([Some(call.x), Some(call.dy), call.share]);
    let args = args.normalization(call.norm).pointers(pair(call.sums)).outputs([call.out]);
    args.ints([call.x.shape.count(), call.activation as usize]).launch();
}
