use super::pixel_grid;
use crate::backend::call::{MUON_EPSILON, MUON_MOMENTUM, Momentum, MuonUpdate, Polynomial};
use crate::backend::cuda::launcher::{Launcher, THREADS};

const BATCH: usize = 2;

pub fn momentum(call: &Momentum, launcher: &mut Launcher) {
    let grid = pixel_grid(call.out.shape, BATCH);
    let (inputs, squares) = ([Some(call.gradients), Some(call.finite), None], launcher.scratch(grid.iter().product()));
    let settings = [MUON_MOMENTUM, MUON_EPSILON, 0.0];
    let args = launcher.kernel("muon_velocity", grid).pointers(inputs).outputs([call.velocity, squares]).map(call.out);
    args.ints([call.transposed]).floats(settings).launch();
    let args = launcher
        .kernel("muon_direction", grid)
        .pointers(inputs)
        .pointers([call.velocity, squares])
        .output_map(call.out);
    args.ints([call.transposed]).floats(settings).launch();
}

pub fn polynomial(call: &Polynomial, launcher: &mut Launcher) {
    let count = call.out.shape.count();
    let args = launcher.kernel("polynomial", [count.div_ceil(THREADS), 1, 1]).pointers([call.x, call.squared]);
    args.outputs([call.out]).ints([count, call.out.shape.w]).floats(call.coefficients).launch();
}

pub fn update(call: &MuonUpdate, launcher: &mut Launcher) {
    let args = launcher.kernel("muon_update", pixel_grid(call.x.shape, BATCH)).pointers([
        None,
        Some(call.finite),
        Some(call.rate),
    ]);
    args.outputs([Some(call.weights), None])
        .map(call.x)
        .ints([call.transposed])
        .floats([0.0, 0.0, call.scale])
        .launch();
}
