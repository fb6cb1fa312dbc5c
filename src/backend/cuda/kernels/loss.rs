use super::pixel_grid;
use super::reduce::in_parts;
use crate::backend::View;
use crate::backend::call::{LossGradient, LossSums, LossValue};
use crate::backend::cuda::args::loss::{LossArgs, LossValueArgs};
use crate::backend::cuda::args::{input, output};
use crate::backend::cuda::launcher::Launcher;

/// Pixels that a thread adds before its block's sums are exchanged.
const ROUNDS: usize = 16;

fn inputs(logits: View, labels: View) -> LossArgs {
    let stride = labels.shape.w / logits.shape.w;
    let skipped = (labels.shape.d / logits.shape.d - 1) * labels.shape.sides()[1];
    let (rows, label_rows) = (logits.shape.sides()[1], labels.shape.h);
    LossArgs { logits: input(logits), labels: input(labels), stride, rows, skipped, label_rows, ..Default::default() }
}

pub fn sums(call: &LossSums, launcher: &mut Launcher) {
    // Where one block can take all samples, it does, and the sums need no second launch.
    let [turns, blocks, samples] = pixel_grid(call.logits.shape, 1);
    let grid = if turns * samples <= ROUNDS { [1, blocks, 1] } else { [turns.div_ceil(ROUNDS), blocks, samples] };
    in_parts(launcher, [Some(call.sums)], grid[0] * grid[2], |launcher, [parts]| {
        launcher.launch("loss_sums", grid, LossArgs { sums: output(parts), ..inputs(call.logits, call.labels) });
    });
}

pub fn value(call: &LossValue, launcher: &mut Launcher) {
    let (sums, addend, out) = (input(call.sums), input(call.addend), output(call.out));
    let args = LossValueArgs { sums, addend, out, classes: call.sums.shape.rows(), bce_weight: call.bce_weight };
    launcher.launch("loss_value", [1; 3], args);
}

pub fn gradient(call: &LossGradient, launcher: &mut Launcher) {
    let (sums, dy, out) = (input(call.sums), input(call.dy), output(call.out));
    let args = LossArgs { sums, dy, out, bce_weight: call.bce_weight, ..inputs(call.logits, call.labels) };
    launcher.launch("loss_gradient", pixel_grid(call.logits.shape, 4), args);
}
