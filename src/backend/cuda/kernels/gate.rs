use super::operands::prologue;
use super::reduce::in_sample_parts;
use super::{fused_operand, tiles};
use crate::backend::FusedOperand;
use crate::backend::call::{Combine, Dot, MAX_TERMS};
use crate::backend::cuda::args::gate::{CombineArgs, DotArgs, TILE, Unpooling};
use crate::backend::cuda::args::{input, output};
use crate::backend::cuda::launcher::Launcher;

pub fn combine(call: &Combine, launcher: &mut Launcher) {
    if let Some(x) = FusedOperand::of(&call.terms).filter(|_| call.unpooling.is_none()) {
        return fused_operand::sum(x, call.out, call.means, launcher);
    }
    let (shape, name) = (call.out.shape, if call.unpooling.is_some() { "combine_and_unpool" } else { "combine" });
    in_sample_parts(launcher, call.means, tiles(shape, TILE), shape.mean_factor(), |launcher, means| {
        let terms: [_; MAX_TERMS] =
            std::array::from_fn(|i| call.terms.get(i).copied().map(prologue).unwrap_or_default());
        let unpooling = call.unpooling.map_or_else(Unpooling::default, |from| Unpooling {
            gradients: from.gradients.map(input).into(),
            positions: from.positions.map(input).into(),
        });
        let args = CombineArgs { terms, unpooling, out: output(call.out), means };
        launcher.launch(name, [tiles(shape, TILE), shape.blocks(), shape.n], args);
    });
}

pub fn dot(call: &Dot, launcher: &mut Launcher) {
    if let Some(x) = FusedOperand::of(&[call.x]) {
        return fused_operand::dot(x, call, launcher);
    }
    let shape = call.x.map.shape;
    in_sample_parts(launcher, Some(call.out), tiles(shape, TILE), call.factor, |launcher, out| {
        let args = DotArgs { x: prologue(call.x), other: input(call.other), out };
        launcher.launch("dot", [tiles(shape, TILE), shape.blocks(), shape.n], args);
    });
}
