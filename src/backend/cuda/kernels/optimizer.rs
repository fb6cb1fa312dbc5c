use crate::backend::call::{ADAM, Adam, FiniteCheck, UpdateRunning};
use crate::backend::cuda::args::optimizer::{
    AdamArgs, FiniteCheckArgs, FinitePartialsArgs, THREADS, UpdateRunningArgs,
};
use crate::backend::cuda::args::{input, output};
use crate::backend::cuda::launcher::Launcher;
use crate::backend::{Smoothing, View};

/// Enough blocks to fill a card, and few enough for one block to add their parts.
const MOST_PARTS: usize = 2048;

/// The `float4`s of a flat buffer.
fn quads(flat: View) -> usize {
    assert!(flat.shape.count().is_multiple_of(4) && flat.offset.is_multiple_of(4));
    flat.shape.count() / 4
}

/// A network may have no parameters or no statistics, and a grid is never empty.
fn blocks_for(threads: usize) -> usize {
    threads.div_ceil(THREADS).max(1)
}

pub fn finite_check(call: &FiniteCheck, launcher: &mut Launcher) {
    let count = blocks_for(quads(call.gradients).div_ceil(4)).min(MOST_PARTS);
    let parts = launcher.scratch(count);
    let args = FinitePartialsArgs {
        gradients: input(call.gradients),
        parts: output(parts),
        count: quads(call.gradients) as u64,
    };
    launcher.launch("finite_partials", [count, 1, 1], args);
    let ([loss, parts, observed], observed_count) =
        ([call.loss, parts, call.observed].map(input), call.observed.shape.count());
    let [finite, steps] = [call.finite, call.steps].map(output);
    let args = FiniteCheckArgs { loss, parts, observed, finite, steps, part_count: count, observed_count };
    launcher.launch("finite_check", [1; 3], args);
}

pub fn adam(call: &Adam, launcher: &mut Launcher) {
    let (count, (first_decay, second_decay, epsilon), [l2_decay, decoupled_decay]) =
        (quads(call.weights), ADAM, call.decays());
    let args = AdamArgs {
        gradients: input(call.gradients),
        rate: input(call.rate),
        finite: input(call.finite),
        steps: input(call.steps),
        weights: output(call.weights),
        first: output(call.moments.first),
        second: output(call.moments.second),
        count: count as u64,
        first_rate: 1.0 - first_decay,
        second_rate: 1.0 - second_decay,
        epsilon,
        l2_decay,
        decoupled_decay,
    };
    launcher.launch("adam", [blocks_for(count), 1, 1], args);
}

pub fn update_running(call: &UpdateRunning, launcher: &mut Launcher) {
    let (count, Smoothing { pace, least, every }) = (quads(call.running), call.smoothing);
    let ([observed, finite, steps], running) =
        ([call.observed, call.finite, call.steps].map(input), output(call.running));
    let args = UpdateRunningArgs { observed, finite, steps, running, count: count as u64, pace, every, least };
    launcher.launch("update_running", [blocks_for(count).min(MOST_PARTS), 1, 1], args);
}
