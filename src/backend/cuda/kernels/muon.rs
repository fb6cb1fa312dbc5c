use super::pixel_grid;
use crate::backend::call::{MUON_EPSILON, MUON_MOMENTUM, Momentum, MuonUpdate, Polynomial};
use crate::backend::cuda::args::muon::{BATCH, MuonArgs, PolynomialArgs, THREADS};
use crate::backend::cuda::args::{input, output};
use crate::backend::cuda::launcher::Launcher;

pub fn momentum(call: &Momentum, launcher: &mut Launcher) {
    let grid = pixel_grid(call.out.shape, BATCH);
    let squares = launcher.scratch(grid.iter().product());
    let args = MuonArgs {
        gradients: input(call.gradients),
        finite: input(call.finite),
        flat: input(call.velocity),
        squares: input(squares),
        map: input(call.out),
        transposed: call.transposed.into(),
        momentum: MUON_MOMENTUM,
        epsilon: MUON_EPSILON,
        ..Default::default()
    };
    launcher.launch("muon_velocity", grid, MuonArgs { flat: output(call.velocity), squares: output(squares), ..args });
    launcher.launch("muon_direction", grid, MuonArgs { map: output(call.out), ..args });
}

pub fn polynomial(call: &Polynomial, launcher: &mut Launcher) {
    let (x, squared, out) = (input(call.x), input(call.squared), output(call.out));
    let ([constant, linear, quadratic], count) = (call.coefficients, call.out.shape.count());
    let args = PolynomialArgs { x, squared, out, count, side: call.out.shape.w, constant, linear, quadratic };
    launcher.launch("polynomial", [count.div_ceil(THREADS), 1, 1], args);
}

pub fn update(call: &MuonUpdate, launcher: &mut Launcher) {
    let args = MuonArgs {
        finite: input(call.finite),
        rate: input(call.rate),
        flat: output(call.weights),
        map: input(call.x),
        transposed: call.transposed.into(),
        scale: call.scale,
        ..Default::default()
    };
    launcher.launch("muon_update", pixel_grid(call.x.shape, BATCH), args);
}
