use super::{TILE, TYPICAL_SMS, tiles};
use crate::backend::call::{GateGradient, Pool};
use crate::backend::cuda::launcher::{Args, Launcher, THREADS};
use crate::backend::{LANES, Planes, Shape, View};

/// The cubes of a map, and a part for each line through each of them: along the rows, the columns and the channels.
#[derive(Clone, Copy)]
struct Cubes {
    shape: Shape,
    /// Channel blocks in a cube.
    depth: usize,
    parts: [View; 3],
}

impl Cubes {
    /// A part takes `words`. A block goes through its depth in turn, so a small map gets more and flatter cubes.
    fn new(launcher: &mut Launcher, shape: Shape, words: usize) -> Self {
        let depth = (tiles(shape) * shape.blocks() * shape.n / (2 * TYPICAL_SMS)).clamp(1, 4);
        let parts = [(shape.w, TILE), (shape.h, TILE), (shape.c, depth * LANES)]
            .map(|(pooled, side)| launcher.scratch(shape.count() / pooled * pooled.div_ceil(side) * words));
        Self { shape, depth, parts }
    }

    fn grid(self) -> [usize; 3] {
        [tiles(self.shape), self.shape.blocks().div_ceil(self.depth), self.shape.n]
    }

    fn merge(self, name: &str, out: [Planes<Option<View>>; 2], launcher: &mut Launcher) {
        let Shape { n, c, h, w } = self.shape;
        let args =
            launcher.kernel(name, [c + (c * w).div_ceil(THREADS) + (h * w).div_ceil(2 * THREADS), 1, n]).parts(self);
        args.outputs(out.into_iter().flat_map(Planes::into_array)).ints([c, h, w]).launch();
    }
}

impl Args<'_, '_> {
    fn parts(self, cubes: Cubes) -> Self {
        self.pointers(cubes.parts).ints([cubes.depth]).align(8)
    }
}

pub fn pool(call: &Pool, launcher: &mut Launcher) {
    let cubes = Cubes::new(launcher, call.x.shape, 2);
    launcher.kernel("pool", cubes.grid()).map(call.x).writes(|args| args.parts(cubes)).launch();
    cubes.merge("pool_merge", [call.pooled.map(Some), call.positions.map(Some)], launcher);
}

pub fn gate_gradient(call: &GateGradient, launcher: &mut Launcher) {
    let cubes = Cubes::new(launcher, call.x.shape, 1);
    let args = launcher.kernel("gate_gradient", cubes.grid()).term(Some(call.dy)).map(call.x);
    args.writes(|args| args.parts(cubes)).launch();
    cubes.merge("gate_gradient_merge", [call.out.map(Some), Planes::default()], launcher);
}
