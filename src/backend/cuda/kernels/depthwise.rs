use super::operands::{normalization, pair};
use super::reduce::{in_parts, in_sample_parts};
use super::tiles;
use crate::backend::Geometry;
use crate::backend::call::{Depthwise, DepthwiseGradient};
use crate::backend::cuda::args::depthwise::{DepthwiseArgs, TILE};
use crate::backend::cuda::args::{input, output};
use crate::backend::cuda::launcher::Launcher;

/// Tiles that a block of the gradient adds before its sums are exchanged.
const ROUNDS: usize = 4;

pub fn depthwise(call: &Depthwise, launcher: &mut Launcher) {
    let (Geometry { size, stride, padding: [padding, _], .. }, out) = (call.geometry, call.out.shape);
    let (step, spread, before) =
        if call.transposed { (1, stride - 1, size - 1 - padding) } else { (stride, 0, padding) };
    let (tiles, epilogue) = (tiles(out, TILE), call.epilogue);
    in_sample_parts(launcher, epilogue.means(), tiles, out.mean_factor(), |launcher, means| {
        in_parts(launcher, pair(epilogue.moments()), tiles * out.n, |launcher, parts| {
            let args = DepthwiseArgs {
                x: input(call.x),
                other: input(epilogue.addend),
                out: output(call.out),
                weight: input(call.weight),
                norm: normalization(epilogue.broadcast),
                moments: parts.map(output).into(),
                means,
                spread,
                before,
                flipped: call.transposed.into(),
                activation: epilogue.activation(),
            };
            launcher.launch(&format!("depthwise_k{size}_s{step}"), [tiles, out.blocks(), out.n], args);
        });
    });
}

pub fn gradient(call: &DepthwiseGradient, launcher: &mut Launcher) {
    let (Geometry { size, stride, padding: [before, _], .. }, dy) = (call.geometry, call.dy.shape);
    let runs = tiles(dy, TILE).div_ceil(ROUNDS);
    let samples = dy.n.div_ceil((ROUNDS / tiles(dy, TILE)).max(1));
    in_parts(launcher, [Some(call.d_weight), None], runs * samples, |launcher, parts| {
        let moments = parts.map(output).into();
        let args = DepthwiseArgs { x: input(call.x), other: input(call.dy), moments, before, ..Default::default() };
        launcher.launch(&format!("depthwise_gradient_k{size}_s{stride}"), [runs, dy.blocks(), samples], args);
    });
}
