//! A gate's sigmoid moves into the call that makes its scores, which saves launches.

use super::Calls;
use crate::backend::call::{Activate, ChannelMix};
use crate::backend::{Activation, Call, Gating};

pub fn fold_sigmoid(calls: &mut Calls, index: usize) -> Option<()> {
    let Call::Activate(call) = calls.get(index)? else { return None };
    let Activate { x, norm: None, scale: None, out, activation: Activation::Sigmoid, .. } = *call else { return None };
    let producer = calls.producer(x)?;
    let mut fused = calls.get(producer)?;
    let (_, gating) = fused.gating_mut().filter(|(scores, gating)| scores.buffer == x.buffer && gating.is_none())?;
    *gating = Some(Gating { out, factor: 1.0 });
    calls.remove(index);
    calls.replace(producer, fused);
    Some(())
}

/// So does a constant factor, if nothing needs the gate without it.
pub fn fold_factor(calls: &mut Calls, index: usize) -> Option<()> {
    let Call::ChannelMix(call) = calls.get(index)? else { return None };
    let ChannelMix { x: Some(x), addend: None, out, weights, constant: 0.0 } = *call else { return None };
    let only_scales = x.shape.c == 1 && out.shape.c == 1;
    let producer = calls.producer(x).filter(|_| only_scales && calls.is_read_only_by(x, index))?;
    let mut fused = calls.get(producer)?;
    let gating = fused.gating_mut()?.1.as_mut().filter(|gating| gating.out.buffer == x.buffer)?;
    *gating = Gating { out: out.part(0, gating.out.shape), factor: gating.factor * weights[0][0] };
    calls.remove(index);
    calls.replace(producer, fused);
    Some(())
}
