//! Batch norm's calls move into each other, and into their neighbours.

use super::Calls;
use crate::backend::call::{BatchNorm, BatchNormGradient, ChannelMix, ChannelSums, Conv, Norm, NormGradient};
use crate::backend::{
    Activation, Broadcast, Call, Epilogue, FusedOperand, Geometry, Moments, Normalization, Rectifier, Reduction, Shape,
};

/// The norm of a small map takes the batch's sums itself.
pub fn take_own_moments(calls: &mut Calls, index: usize) -> Option<()> {
    let Call::Norm(call) = calls.get(index)? else { return None };
    let Norm { x, norm, addend, out, observed, means, activation } = *call;
    let Normalization { weight, bias, moments: sums, epsilon, .. } = norm.filter(|_| BatchNorm::is_small(x.shape))?;
    let producer = calls.producer(sums.first)?;
    (calls.get(producer)? == ChannelSums::moments(x, sums).into()).then_some(())?;
    calls.sink(
        producer,
        index,
        BatchNorm { x, weight, bias, addend, out, sums, observed, means, epsilon, activation }.into(),
    );
    Some(())
}

/// A map's sums move into the epilogue of the convolution that writes it.
pub fn fold_moments(calls: &mut Calls, index: usize) -> Option<()> {
    let Call::ChannelSums(call) = calls.get(index)? else { return None };
    let (ChannelSums { x, sums, .. }, &[producer]) = (&*call, &calls.writers[call.x.buffer][..]) else { return None };
    let mut fused = calls.get(producer).filter(|_| call.takes_moments())?;
    let (out, reduction @ None) = fused.reduction_mut()? else { return None };
    if out == *x {
        *reduction = Some(Reduction::Moments(*sums));
        calls.remove(index);
    } else {
        // The gradient of a bias, from one part of a concatenation's.
        calls.is_unread(sums.second).then_some(())?;
        let [first, second] = [(); 2].map(|()| calls.vector(out.shape.c));
        *reduction = Some(Reduction::Moments(Moments { first, second }));
        let own = first.part((x.offset - out.offset) / x.shape.area(), Shape::vector(x.shape.c));
        calls.replace(index, ChannelMix::sum(own, None, sums.first).into());
    }
    calls.replace(producer, fused);
    Some(())
}

/// In inference, a norm is a fixed scale and shift, so it moves into the convolution before it with its activation.
pub fn fold_norm(calls: &mut Calls, index: usize) -> Option<()> {
    let Call::Norm(call) = calls.get(index)? else { return None };
    let Norm { x, norm: norm @ Some(Normalization { count: None, .. }), addend, out, activation, .. } = *call else {
        return None;
    };
    let activation = match (activation, addend) {
        (Activation::Identity, _) => None,
        // An epilogue adds its addend before the activation, and a norm after it.
        (_, Some(_)) | (Activation::Sigmoid, _) => return None,
        (Activation::Relu, None) => Some(Rectifier::Relu),
        (Activation::Silu, None) => Some(Rectifier::Silu),
    };
    let producer = calls.movable_producer(x, index)?;
    let mut fused = calls.get(producer)?;
    match &mut fused {
        Call::Conv(c) if c.epilogue == Epilogue::NONE => {
            (c.epilogue, c.out) =
                (Epilogue { broadcast: norm.map(Broadcast::Norm), addend, activation, reduction: None }, out)
        }
        Call::Depthwise(c) if c.epilogue == Epilogue::NONE => {
            (c.epilogue, c.out) = (Epilogue { broadcast: norm, addend, activation, reduction: None }, out)
        }
        _ => return None,
    }
    calls.sink(producer, index, fused);
    Some(())
}

/// A ReLU whose input nothing else reads moves into the convolution before it.
pub fn fold_relu(calls: &mut Calls, index: usize) -> Option<()> {
    let Call::Norm(call) = calls.get(index)? else { return None };
    let Norm { x, norm: None, addend: None, out, activation: Activation::Relu, .. } = *call else { return None };
    let producer = calls.movable_producer(x, index)?;
    let Call::Conv(conv) = calls.get(producer)? else { return None };
    conv.epilogue.activation.is_none().then_some(())?;
    let epilogue = Epilogue { activation: Some(Rectifier::Relu), ..conv.epilogue };
    calls.sink(producer, index, Conv { epilogue, out, ..*conv }.into());
    Some(())
}

/// The two calls of a norm's gradient become one, unless other ranks add to the sums between them.
pub fn join_gradient(calls: &mut Calls, index: usize) -> Option<()> {
    let Call::NormGradient(call) = calls.get(index)? else { return None };
    let NormGradient { x, dy, norm: Some(norm), sums: Some(sums), out, activation } = *call else { return None };
    let wanted = Some(ChannelSums { x, dy, norm: Some(norm), sums, activation }.into());
    let producer = *calls.writers[sums.first.buffer].iter().find(|&&writer| calls.get(writer) == wanted)?;
    calls.sink(producer, index, BatchNormGradient { x, dy: dy.into(), norm, out, sums, activation }.into());
    Some(())
}

/// A map that only a norm's gradient reads is worked out there, if it is a fused operand.
pub fn inline_operand(calls: &mut Calls, index: usize) -> Option<()> {
    let Call::BatchNormGradient(mut call) = calls.get(index)? else { return None };
    let producer = calls.movable_producer(call.dy.map, index)?;
    call.dy = as_operand(calls.get(producer)?)?;
    calls.remove(producer);
    calls.replace(index, (*call).into());
    Some(())
}

fn as_operand(call: Call) -> Option<FusedOperand> {
    match call {
        Call::Combine(sum) if sum.unpooling.is_none() => FusedOperand::of(&sum.terms),
        Call::ResampleGradient(call) => {
            Some(FusedOperand { indices: Some(call.indices?), addend: call.addend, ..call.dy.into() })
        }
        Call::Conv(conv) => {
            let (x, out, weight, addend) = (conv.x, conv.out, conv.filter.weight, conv.epilogue.addend);
            let epilogue = Epilogue { addend, ..Epilogue::NONE };
            let of_head = Conv { epilogue, ..Conv::plain([x, weight, out], Geometry::same(1), true) };
            let fits = *conv == of_head && weight.shape.rows() == 1 && out.shape.c > 1;
            fits.then(|| FusedOperand { scale: Some(weight), addend, ..x.into() })
        }
        _ => None,
    }
}
