use super::operands::prologue;
use super::{TYPICAL_SMS, tiles};
use crate::backend::call::{GateGradient, Pool};
use crate::backend::cuda::args::pool::{
    GateGradientArgs, MergeArgs, PIXELS_OF_A_BLOCK, Parts, PoolArgs, THREADS, TILE,
};
use crate::backend::cuda::args::{Pointer, input, output};
use crate::backend::cuda::launcher::Launcher;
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
        let depth = (tiles(shape, TILE) * shape.blocks() * shape.n / (2 * TYPICAL_SMS)).clamp(1, 4);
        let parts = [(shape.w, TILE), (shape.h, TILE), (shape.c, depth * LANES)]
            .map(|(pooled, side)| launcher.scratch(shape.count() / pooled * pooled.div_ceil(side) * words));
        Self { shape, depth, parts }
    }

    fn grid(self) -> [usize; 3] {
        [tiles(self.shape, TILE), self.shape.blocks().div_ceil(self.depth), self.shape.n]
    }

    fn parts(self, access: fn(View) -> Pointer) -> Parts {
        let [rows, columns, pixels] = self.parts.map(access);
        Parts { rows, columns, pixels, depth: self.depth }
    }

    fn merge(self, name: &str, outputs: [Planes<Option<View>>; 2], launcher: &mut Launcher) {
        let (Shape { n, c, h, w, .. }, [out, positions]) =
            (self.shape, outputs.map(|planes| planes.map(output).into()));
        let blocks = c + (c * w).div_ceil(THREADS) + (h * w).div_ceil(PIXELS_OF_A_BLOCK);
        launcher.launch(name, [blocks, 1, n], MergeArgs { parts: self.parts(input), out, positions, c, h, w });
    }
}

pub fn pool(call: &Pool, launcher: &mut Launcher) {
    let cubes = Cubes::new(launcher, call.x.shape, 2);
    launcher.launch("pool", cubes.grid(), PoolArgs { x: input(call.x), parts: cubes.parts(output) });
    cubes.merge("pool_merge", [call.pooled.map(Some), call.positions.map(Some)], launcher);
}

pub fn gate_gradient(call: &GateGradient, launcher: &mut Launcher) {
    let cubes = Cubes::new(launcher, call.x.shape, 1);
    let args = GateGradientArgs { dy: prologue(call.dy), x: input(call.x), parts: cubes.parts(output) };
    launcher.launch("gate_gradient", cubes.grid(), args);
    cubes.merge("gate_gradient_merge", [call.out.map(Some), Planes::default()], launcher);
}
