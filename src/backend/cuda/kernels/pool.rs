use super::{TILE, tiles};
use crate::backend::call::{GateGradient, Pool};
use crate::backend::cuda::launcher::{Launcher, WARPS};
use crate::backend::{Planes, Shape, View};

fn cube_grid(shape: Shape) -> [usize; 3] {
    [tiles(shape), shape.c.div_ceil(TILE), shape.n]
}

/// A part of `words` for each line through each cube: along the rows, the columns and the channels.
fn parts(launcher: &mut Launcher, shape: Shape, words: usize) -> [View; 3] {
    [shape.w, shape.h, shape.c].map(|pooled| launcher.scratch(shape.count() / pooled * pooled.div_ceil(TILE) * words))
}

fn merge(
    launcher: &mut Launcher,
    name: &str,
    Shape { n, c, h, w }: Shape,
    parts: [View; 3],
    out: [Planes<Option<View>>; 2],
) {
    let args = launcher.kernel(name, [c.max(h).div_ceil(WARPS), 3, n]).pointers(parts);
    args.outputs(out.into_iter().flat_map(Planes::into_array)).ints([c, h, w]).launch();
}

pub fn pool(call: &Pool, launcher: &mut Launcher) {
    let parts = parts(launcher, call.x.shape, 2);
    launcher.kernel("pool", cube_grid(call.x.shape)).map(call.x).outputs(parts).launch();
    merge(launcher, "pool_merge", call.x.shape, parts, [call.pooled.map(Some), call.positions.map(Some)]);
}

pub fn gate_gradient(call: &GateGradient, launcher: &mut Launcher) {
    let parts = parts(launcher, call.x.shape, 1);
    launcher.kernel("gate_gradient", cube_grid(call.x.shape)).term(Some(call.dy)).map(call.x).outputs(parts).launch();
    merge(launcher, "gate_gradient_merge", call.x.shape, parts, [call.out.map(Some), Planes::default()]);
}
