//! Sums, products and copies of tensors move into the calls before or after them.

use super::Calls;
use crate::backend::call::{ChannelMix, Combine, MAX_TERMS};
use crate::backend::{Broadcast, Call, Layout, Prologue, View};

/// The operand of a call that is added last, and the output that it is added to.
fn addend_and_output(call: &mut Call) -> Option<(&mut Option<View>, &mut View)> {
    Some(match call {
        Call::Conv(call) if call.epilogue.reduction.is_none() => (&mut call.epilogue.addend, &mut call.out),
        Call::Depthwise(call) if call.epilogue.reduction.is_none() => (&mut call.epilogue.addend, &mut call.out),
        Call::Norm(call) => (&mut call.addend, &mut call.out),
        Call::ResampleGradient(call) => (&mut call.addend, &mut call.out),
        Call::ChannelMix(call) => (&mut call.addend, &mut call.out),
        Call::LossValue(call) => (&mut call.addend, &mut call.out),
        _ => return None,
    })
}

/// The terms and output of a call that only adds, or only copies.
fn as_sum(call: Call) -> Option<(Vec<Prologue>, View)> {
    match call {
        Call::Combine(call) if call.unpooling.is_none() => Some((call.terms, call.out)),
        Call::ChannelMix(call) if *call == ChannelMix::sum(call.x?, call.addend, call.out) => {
            Some((call.x.into_iter().chain(call.addend).map(Prologue::from).collect(), call.out))
        }
        _ => None,
    }
}

/// Makes `producer` of `own` add what a sum adds to it, and write the sum's output.
fn absorb(mut producer: Call, own: Prologue, other: Option<Prologue>, out: View) -> Option<Call> {
    match (&mut producer, other) {
        (Call::Conv(conv), None) if conv.epilogue.broadcast.is_none() && own.mean_gradient.is_some() => {
            Prologue { mean_gradient: None, ..own }.is_plain().then_some(())?;
            (conv.epilogue.broadcast, conv.out) = (own.mean_gradient.map(Broadcast::MeanGradient), out);
        }
        (Call::Combine(combine), Some(other)) if own.is_plain() && combine.terms.len() < MAX_TERMS => {
            combine.terms.push(other);
            combine.out = out;
        }
        (producer, Some(other)) if own.is_plain() && other.is_plain() => {
            let (addend, output) = addend_and_output(producer).filter(|(addend, _)| addend.is_none())?;
            let reshaped = |view: View| if view.layout == Layout::Blocked { view } else { view.part(0, output.shape) };
            (*addend, *output) = (Some(reshaped(other.map)), reshaped(out));
        }
        _ => return None,
    }
    Some(producer)
}

/// A sum moves into the call that produces one of its terms, the later one if both can take it.
pub fn fold_sum(calls: &mut Calls, index: usize) -> Option<()> {
    let (terms, out) = as_sum(calls.get(index)?)?;
    let candidates = terms.iter().enumerate().filter_map(|(position, &own)| {
        let producer = calls.movable_producer(own.map, index)?;
        Some((producer, absorb(calls.get(producer)?, own, terms.get(1 - position).copied(), out)?))
    });
    let (producer, fused) = candidates.max_by_key(|(producer, _)| *producer)?;
    calls.sink(producer, index, fused);
    Some(())
}

fn terms_mut(call: &mut Call) -> &mut [Prologue] {
    match call {
        Call::Combine(call) => &mut call.terms,
        Call::Dot(call) => std::slice::from_mut(&mut call.x),
        Call::GateGradient(call) => std::slice::from_mut(&mut call.dy),
        _ => &mut [],
    }
}

/// `outer` applied to the result of `inner`, where one term can say that.
fn compose(inner: Prologue, outer: Prologue) -> Option<Prologue> {
    fn either<T>(a: Option<T>, b: Option<T>) -> Option<Option<T>> {
        (a.is_none() || b.is_none()).then(|| a.or(b))
    }
    let reordered =
        inner.gate.is_some() && outer.mean_gradient.is_some() || inner.mean_gradient.is_some() && outer.scale.is_some();
    let term = Prologue {
        map: inner.map,
        scale: either(inner.scale, outer.scale)?,
        mean_gradient: either(inner.mean_gradient, outer.mean_gradient)?,
        gate: either(inner.gate, outer.gate)?,
    };
    (!reordered).then_some(term)
}

/// A scaled or gated map is never stored if all of its readers can work it out as they read.
pub fn inline_prologue(calls: &mut Calls, index: usize) -> Option<()> {
    let Call::Combine(call) = calls.get(index)? else { return None };
    let (&[inner], Combine { unpooling: None, out, .. }) = (&call.terms[..], &*call) else { return None };
    calls.is_whole_temporary(*out).then_some(())?;
    let rewritten = calls.readers[out.buffer].iter().map(|&reader| {
        let mut call = calls.get(reader)?;
        for term in terms_mut(&mut call).iter_mut().filter(|term| term.map == *out) {
            *term = compose(inner, *term)?;
        }
        call.reads().iter().all(|view| view.buffer != out.buffer).then_some((reader, call))
    });
    for (reader, call) in rewritten.collect::<Option<Vec<_>>>()? {
        calls.replace(reader, call);
    }
    calls.remove(index);
    Some(())
}

/// A copy into a concatenation, or into the flat gradients, goes: the source is produced there in the first place.
pub fn write_in_place(calls: &mut Calls, index: usize) -> Option<()> {
    let (terms, target) = as_sum(calls.get(index)?)?;
    let &[term] = &terms[..] else { return None };
    let source = Some(term.map).filter(|&source| term.is_plain() && calls.is_whole_temporary(source))?;
    calls.remove(index);
    for user in [calls.readers[source.buffer].clone(), calls.writers[source.buffer].clone()].concat() {
        let mut call = calls.get(user)?;
        let (reads, writes) = call.views_mut();
        for view in reads.into_iter().chain(writes).filter(|view| view.buffer == source.buffer) {
            let stride = if view.layout == Layout::Blocked { target.stride } else { view.stride };
            *view = View { buffer: target.buffer, offset: target.offset + view.offset, stride, ..*view };
        }
        calls.replace(user, call);
    }
    Some(())
}
