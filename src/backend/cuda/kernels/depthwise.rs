use super::reduce::{in_parts, in_sample_parts, mean_factor};
use super::{pair, pixel_grid, summing_grid};
use crate::backend::Geometry;
use crate::backend::call::{Depthwise, DepthwiseGradient};
use crate::backend::cuda::launcher::Launcher;

/// Pixels to a thread where there is a sum to take.
const ROUNDS: usize = 4;

fn footprint(geometry: Geometry) -> [usize; 3] {
    [geometry.size, geometry.stride.ilog2() as usize, geometry.padding[0]]
}

pub fn depthwise(call: &Depthwise, launcher: &mut Launcher) {
    let grid =
        if call.moments.is_some() { summing_grid(call.out.shape, 1, ROUNDS) } else { pixel_grid(call.out.shape, 1) };
    in_sample_parts(launcher, call.means, grid[0], mean_factor(call.out.shape), |launcher, means| {
        in_parts(launcher, pair(call.moments), grid[0] * grid[2], |launcher, parts| {
            let args = launcher.kernel("depthwise", grid).map(call.x).pointer(call.weight).normalization(call.norm);
            let args = args.map(call.addend).output_map(call.out).outputs(parts).sample_sums(means);
            args.ints(footprint(call.geometry)).ints([call.transposed.into(), call.activation as i32]).launch();
        });
    });
}

pub fn gradient(call: &DepthwiseGradient, launcher: &mut Launcher) {
    let [runs, blocks, samples] = summing_grid(call.dy.shape, 1, 4 * ROUNDS);
    in_parts(launcher, [Some(call.d_weight)], runs * samples, |launcher, parts| {
        let args = launcher.kernel("depthwise_gradient", [runs, blocks * call.geometry.size, samples]);
        args.map(call.x).map(call.dy).outputs(parts).ints(footprint(call.geometry)).launch();
    });
}
