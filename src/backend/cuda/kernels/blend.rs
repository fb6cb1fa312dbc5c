use super::reduce::in_sample_parts;
use super::sweep;
use crate::backend::call::Dot;
use crate::backend::cuda::launcher::Launcher;
use crate::backend::{Blend, View};

pub fn blend(x: Blend, out: View, means: Option<View>, launcher: &mut Launcher) {
    in_sample_parts(launcher, means, sweep::strips(out.shape), out.shape.mean_factor(), |launcher, means| {
        launcher.kernel("blend", sweep::grid(out.shape)).blend(Some(x)).output_map(out).sample_sums(means).launch();
    });
}

/// `x` is the call's term.
pub fn dot(x: Blend, call: &Dot, launcher: &mut Launcher) {
    let shape = x.map.shape;
    in_sample_parts(launcher, Some(call.out), sweep::strips(shape), call.factor, |launcher, out| {
        launcher.kernel("blend_dot", sweep::grid(shape)).blend(Some(x)).map(call.other).sample_sums(out).launch();
    });
}
