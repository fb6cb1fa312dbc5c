use super::reduce::in_parts;
use super::{pair, per_sample};
use crate::backend::View;
use crate::backend::call::{Activate, ActivateGradient, ActivateSums};
use crate::backend::cuda::launcher::{Launcher, THREADS};

const BATCH: usize = 8;
/// Batches that a thread adds before its block's sums are exchanged.
const SUM_ROUNDS: usize = 2;

fn dense_grid(x: View, rounds: usize) -> [usize; 3] {
    [x.shape.count().div_ceil(rounds * BATCH * THREADS), 1, 1]
}

pub fn sums(call: &ActivateSums, launcher: &mut Launcher) {
    let grid = dense_grid(call.x, SUM_ROUNDS);
    in_parts(launcher, [Some(call.sums.first), Some(call.sums.second), call.d_scale], grid[0], |launcher, parts| {
        let args = launcher.kernel("activate_sums", grid).pointers([Some(call.x), Some(call.dy), call.scale]);
        args.normalization(call.norm).outputs(parts).ints([call.x.shape.count(), call.activation as usize]).launch();
    });
}

pub fn activate(call: &Activate, launcher: &mut Launcher) {
    if call.norm.is_none() && per_sample::takes(call.x.shape.n, call.x.sample_len()) {
        return per_sample::pointwise(call.x, [None, call.scale], call.out, call.activation, launcher);
    }
    let args = launcher.kernel("activate", dense_grid(call.x, 1)).pointers([Some(call.x), None, call.scale]);
    let args = args.normalization(call.norm).outputs(pair(call.observed)).outputs([call.out]);
    args.ints([call.x.shape.count(), call.activation as usize]).launch();
}

pub fn gradient(call: &ActivateGradient, launcher: &mut Launcher) {
    if call.norm.is_none() && per_sample::takes(call.x.shape.n, call.x.sample_len()) {
        return per_sample::pointwise(call.x, [Some(call.dy), call.scale], call.out, call.activation, launcher);
    }
    let args =
        launcher.kernel("activate_gradient", dense_grid(call.x, 1)).pointers([Some(call.x), Some(call.dy), call.scale]);
    let args = args.normalization(call.norm).pointers(pair(call.sums)).outputs([call.out]);
    args.ints([call.x.shape.count(), call.activation as usize]).launch();
}
