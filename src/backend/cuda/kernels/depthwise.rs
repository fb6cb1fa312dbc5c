use super::pair;
use super::reduce::{SampleSums, in_parts, in_sample_parts};
use crate::backend::call::{Depthwise, DepthwiseGradient};
use crate::backend::cuda::launcher::Launcher;
use crate::backend::{Geometry, Shape};

const TILE: usize = 16;
/// Tiles that a block of the gradient adds before its sums are exchanged.
const ROUNDS: usize = 4;

fn tiles(shape: Shape) -> usize {
    shape.h.div_ceil(TILE) * shape.w.div_ceil(TILE)
}

pub fn depthwise(call: &Depthwise, launcher: &mut Launcher) {
    let (Geometry { size, stride, padding: [padding, _], .. }, out) = (call.geometry, call.out.shape);
    let (step, spread, before) =
        if call.transposed { (1, stride - 1, size - 1 - padding) } else { (stride, 0, padding) };
    in_sample_parts(launcher, call.epilogue.means(), tiles(out), out.mean_factor(), |launcher, means| {
        in_parts(launcher, pair(call.epilogue.moments()), tiles(out) * out.n, |launcher, parts| {
            let args = launcher.kernel(&format!("depthwise_k{size}_s{step}"), [tiles(out), out.blocks(), out.n]);
            let args = args.map(call.x).map(call.epilogue.addend).output_map(call.out).pointer(call.weight);
            let args = args.normalization(call.epilogue.broadcast).outputs(parts).sample_sums(means);
            args.ints([spread, before, call.transposed.into(), call.epilogue.activation() as usize]).launch();
        });
    });
}

pub fn gradient(call: &DepthwiseGradient, launcher: &mut Launcher) {
    let (Geometry { size, stride, padding: [padding, _], .. }, dy) = (call.geometry, call.dy.shape);
    let runs = tiles(dy).div_ceil(ROUNDS);
    let samples = dy.n.div_ceil((ROUNDS / tiles(dy)).max(1));
    in_parts(launcher, [Some(call.d_weight)], runs * samples, |launcher, [parts]| {
        let args = launcher.kernel(&format!("depthwise_gradient_k{size}_s{stride}"), [runs, dy.blocks(), samples]);
        let args = args.map(call.x).map(call.dy).map(None).pointer(None).normalization(None);
        args.outputs([parts, None]).sample_sums(SampleSums::default()).ints([0, padding, 0, 0]).launch();
    });
}
