use crate::backend::call::{ADAM, Adam, FiniteCheck, UpdateRunning};
use crate::backend::cuda::launcher::{Launcher, THREADS};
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
    launcher
        .kernel("finite_partials", [count, 1, 1])
        .pointer(call.gradients)
        .outputs([parts])
        .long(quads(call.gradients))
        .launch();
    let args = launcher.kernel("finite_check", [1; 3]).pointers([call.loss, parts, call.observed]);
    args.outputs([call.finite, call.steps]).ints([count, call.observed.shape.count()]).launch();
}

pub fn adam(call: &Adam, launcher: &mut Launcher) {
    let (count, (first_decay, second_decay, epsilon)) = (quads(call.weights), ADAM);
    let args = launcher.kernel("adam", [blocks_for(count), 1, 1]).pointers([
        call.gradients,
        call.rate,
        call.finite,
        call.steps,
    ]);
    let args = args.outputs([call.weights, call.moments.first, call.moments.second]).long(count);
    args.floats([1.0 - first_decay, 1.0 - second_decay, epsilon]).floats(call.decays()).launch();
}

pub fn update_running(call: &UpdateRunning, launcher: &mut Launcher) {
    let (count, Smoothing { pace, least, every }) = (quads(call.running), call.smoothing);
    let args = launcher.kernel("update_running", [blocks_for(count).min(MOST_PARTS), 1, 1]);
    let args = args.pointers([call.observed, call.finite, call.steps]).outputs([call.running]);
    args.long(count).ints([pace, every]).floats([least]).launch();
}
