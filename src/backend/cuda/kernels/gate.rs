use super::reduce::in_sample_parts;
use super::{fused_operand, tiles};
use crate::backend::call::{Combine, Dot, MAX_TERMS};
use crate::backend::cuda::launcher::{Args, Launcher};
use crate::backend::{FusedOperand, Prologue};

impl Args<'_, '_> {
    pub(super) fn term(self, term: Option<Prologue>) -> Self {
        let gate = term.and_then(|term| term.gate);
        let args = self
            .map(term.map(|term| term.map))
            .pointers(term.map_or([None; 2], |term| [term.scale, term.mean_gradient]));
        args.pointers(gate.unwrap_or_default().into_array()).ints([gate.is_some()]).align(8)
    }
}

pub fn combine(call: &Combine, launcher: &mut Launcher) {
    if let Some(x) = FusedOperand::of(&call.terms).filter(|_| call.unpooling.is_none()) {
        return fused_operand::sum(x, call.out, call.means, launcher);
    }
    let (shape, name) = (call.out.shape, if call.unpooling.is_some() { "combine_and_unpool" } else { "combine" });
    in_sample_parts(launcher, call.means, tiles(shape), shape.mean_factor(), |launcher, means| {
        let args = launcher.kernel(name, [tiles(shape), shape.blocks(), shape.n]);
        let args = (0..MAX_TERMS).fold(args, |args, index| args.term(call.terms.get(index).copied()));
        let planes = call.unpooling.map(|from| [from.gradients, from.positions.map(Some)]).unwrap_or_default();
        let args = args.pointers(planes.into_iter().flat_map(|planes| planes.into_array()));
        args.output_map(call.out).sample_sums(means).launch();
    });
}

pub fn dot(call: &Dot, launcher: &mut Launcher) {
    if let Some(x) = FusedOperand::of(&[call.x]) {
        return fused_operand::dot(x, call, launcher);
    }
    let shape = call.x.map.shape;
    in_sample_parts(launcher, Some(call.out), tiles(shape), call.factor, |launcher, out| {
        let args = launcher.kernel("dot", [tiles(shape), shape.blocks(), shape.n]);
        args.term(Some(call.x)).map(call.other).sample_sums(out).launch();
    });
}
