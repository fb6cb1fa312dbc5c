use super::pixel_grid;
use super::reduce::in_parts;
use crate::backend::call::{LossGradient, LossSums, LossValue};
use crate::backend::cuda::launcher::Launcher;

/// Pixels that a thread adds before its block's sums are exchanged.
const ROUNDS: usize = 16;

pub fn sums(call: &LossSums, launcher: &mut Launcher) {
    // Where one block can take all samples, it does, and the sums need no second launch.
    let [turns, blocks, samples] = pixel_grid(call.logits.shape, 1);
    let grid = if turns * samples <= ROUNDS { [1, blocks, 1] } else { [turns.div_ceil(ROUNDS), blocks, samples] };
    in_parts(launcher, [Some(call.sums)], grid[0] * grid[2], |launcher, parts| {
        let args = launcher.kernel("loss_sums", grid).map(call.logits).pointer(call.labels).outputs(parts);
        args.pointer(None).map(None).ints([call.labels.shape.w / call.logits.shape.w]).floats([0.0]).launch();
    });
}

pub fn value(call: &LossValue, launcher: &mut Launcher) {
    let args = launcher.kernel("loss_value", [1; 3]).pointers([Some(call.sums), call.addend]).outputs([call.out]);
    args.ints([call.sums.shape.rows()]).floats([call.bce_weight]).launch();
}

pub fn gradient(call: &LossGradient, launcher: &mut Launcher) {
    let args = launcher.kernel("loss_gradient", pixel_grid(call.logits.shape, 4)).map(call.logits);
    let args = args.pointers([call.labels, call.sums, call.dy]).output_map(call.out);
    args.ints([call.labels.shape.w / call.logits.shape.w]).floats([call.bce_weight]).launch();
}
