use super::operands::fused;
use super::reduce::in_sample_parts;
use super::sweep;
use crate::backend::call::Dot;
use crate::backend::cuda::args::fused_operand::FusedArgs;
use crate::backend::cuda::args::{input, output};
use crate::backend::cuda::launcher::Launcher;
use crate::backend::{FusedOperand, View};

pub fn sum(x: FusedOperand, out: View, means: Option<View>, launcher: &mut Launcher) {
    in_sample_parts(launcher, means, sweep::strips(out.shape), out.shape.mean_factor(), |launcher, sums| {
        launcher.launch("fused_sum", sweep::grid(out.shape), FusedArgs { x: fused(x), other: output(out), sums });
    });
}

/// `x` is the call's operand.
pub fn dot(x: FusedOperand, call: &Dot, launcher: &mut Launcher) {
    let shape = x.map.shape;
    in_sample_parts(launcher, Some(call.out), sweep::strips(shape), call.factor, |launcher, sums| {
        launcher.launch("fused_dot", sweep::grid(shape), FusedArgs { x: fused(x), other: input(call.other), sums });
    });
}
