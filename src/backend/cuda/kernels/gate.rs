use super::reduce::in_sample_parts;
use super::{blend, tiles};
use crate::backend::call::{Combine, Dot, MAX_TERMS};
use crate::backend::cuda::launcher::{Args, Launcher};
use crate::backend::{Blend, Term};

impl Args<'_, '_> {
    pub(super) fn term(self, term: Option<Term>) -> Self {
        let gate = term.and_then(|term| term.gate);
        let args = self
            .map(term.map(|term| term.map))
            .pointers(term.map_or([None; 2], |term| [term.scale, term.mean_gradient]));
        args.pointers(gate.unwrap_or_default().into_array()).ints([gate.is_some()]).align(8)
    }
}

pub fn combine(call: &Combine, launcher: &mut Launcher) {
    if let Some(x) = Blend::of(&call.terms).filter(|_| call.unpooling.is_none()) {
        return blend::blend(x, call.out, call.means, launcher);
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
    if let Some(x) = Blend::of(&[call.term]) {
        return blend::dot(x, call, launcher);
    }
    let shape = call.term.map.shape;
    in_sample_parts(launcher, Some(call.out), tiles(shape), call.factor, |launcher, out| {
        let args = launcher.kernel("dot", [tiles(shape), shape.blocks(), shape.n]);
        args.term(Some(call.term)).map(call.other).sample_sums(out).launch();
    });
}
