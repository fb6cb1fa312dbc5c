use super::reduce::in_sample_parts;
use super::sweep;
use crate::backend::call::Dot;
use crate::backend::cuda::launcher::Launcher;
use crate::backend::{FusedOperand, View};

pub fn sum(x: FusedOperand, out: View, means: Option<View>, launcher: &mut Launcher) {
    in_sample_parts(launcher, means, sweep::strips(out.shape), out.shape.mean_factor(), |launcher, means| {
        launcher
            .kernel("fused_sum", sweep::grid(out.shape))
            .operand(Some(x))
            .output_map(out)
            .sample_sums(means)
            .launch();
    });
}

/// `x` is the call's term.
pub fn dot(x: FusedOperand, call: &Dot, launcher: &mut Launcher) {
    let shape = x.map.shape;
    in_sample_parts(launcher, Some(call.out), sweep::strips(shape), call.factor, |launcher, out| {
        launcher.kernel("fused_dot", sweep::grid(shape)).operand(Some(x)).map(call.other).sample_sums(out).launch();
    });
}
