use super::reduce::in_parts;
use super::tiles;
use crate::backend::Term;
use crate::backend::call::{Combine, Dot, MAX_TERMS};
use crate::backend::cuda::launcher::{Args, Launcher};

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
    let shape = call.out.shape;
    let args = launcher.kernel("combine", [tiles(shape), shape.blocks(), shape.n]);
    let args = (0..MAX_TERMS).fold(args, |args, index| args.term(call.terms.get(index).copied()));
    let planes = call.unpooling.map(|from| [from.gradients, from.positions.map(Some)]).unwrap_or_default();
    args.pointers(planes.into_iter().flat_map(|planes| planes.into_array())).output_map(call.out).launch();
}

pub fn dot(call: &Dot, launcher: &mut Launcher) {
    let shape = call.term.map.shape;
    in_parts(launcher, [Some(call.out)], tiles(shape), |launcher, parts| {
        let args = launcher.kernel("dot", [tiles(shape), shape.blocks(), shape.n]);
        args.term(Some(call.term)).map(call.other).outputs(parts).floats([call.factor]).launch();
    });
}
