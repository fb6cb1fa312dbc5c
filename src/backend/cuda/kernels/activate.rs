use super::operands::{normalization, pair};
use super::per_sample;
use super::reduce::in_parts;
use crate::backend::call::{Activate, ActivateGradient, ActivateSums};
use crate::backend::cuda::args::activate::{ActivateArgs, BATCH, THREADS};
use crate::backend::cuda::args::{input, output};
use crate::backend::cuda::launcher::Launcher;
use crate::backend::{Activation, Normalization, View};

/// Batches that a thread adds before its block's sums are exchanged.
const SUM_ROUNDS: usize = 2;

fn dense_grid(x: View, rounds: usize) -> [usize; 3] {
    [x.shape.count().div_ceil(rounds * BATCH * THREADS), 1, 1]
}

fn inputs(
    x: View,
    [dy, scale]: [Option<View>; 2],
    norm: Option<Normalization>,
    activation: Activation,
) -> ActivateArgs {
    let (norm, count) = (normalization(norm), x.shape.count());
    ActivateArgs { x: input(x), dy: input(dy), scale: input(scale), norm, count, activation, ..Default::default() }
}

pub fn sums(call: &ActivateSums, launcher: &mut Launcher) {
    let (grid, outputs) =
        (dense_grid(call.x, SUM_ROUNDS), [Some(call.sums.first), Some(call.sums.second), call.d_scale]);
    let args = inputs(call.x, [Some(call.dy), call.scale], call.norm, call.activation);
    in_parts(launcher, outputs, grid[0], |launcher, parts| {
        let [first, second, out] = parts.map(output);
        launcher.launch("activate_sums", grid, ActivateArgs { moments: [first, second].into(), out, ..args });
    });
}

pub fn activate(call: &Activate, launcher: &mut Launcher) {
    if call.norm.is_none() && per_sample::takes(call.x.shape.n, call.x.sample_len()) {
        return per_sample::pointwise(call.x, [None, call.scale], call.out, call.activation, launcher);
    }
    let args = inputs(call.x, [None, call.scale], call.norm, call.activation);
    let args = ActivateArgs { moments: pair(call.observed).map(output).into(), out: output(call.out), ..args };
    launcher.launch("activate", dense_grid(call.x, 1), args);
}

pub fn gradient(call: &ActivateGradient, launcher: &mut Launcher) {
    if call.norm.is_none() && per_sample::takes(call.x.shape.n, call.x.sample_len()) {
        return per_sample::pointwise(call.x, [Some(call.dy), call.scale], call.out, call.activation, launcher);
    }
    let args = inputs(call.x, [Some(call.dy), call.scale], call.norm, call.activation);
    let args = ActivateArgs { moments: pair(call.sums).map(input).into(), out: output(call.out), ..args };
    launcher.launch("activate_gradient", dense_grid(call.x, 1), args);
}
