//! Rewrites that save passes over memory. They rest on each temporary being written once: a call may then move
//! to any later place before its first reader.

use super::{Buffer, Lifetime, Program};
use crate::backend::call::{ChannelSums, Combine, MAX_TERMS, Norm, Remix};
use crate::backend::{Activation, Call, Element, Normalization, Term, View};

pub fn fuse(program: Program) -> Program {
    let mut calls = Calls::new(program);
    let count = calls.slots.len();
    (0..count).rev().for_each(|index| calls.drop_if_dead(index));
    for rule in [fold_sum, fold_norm, fold_moments, inline_term, write_in_place] {
        for index in 0..count {
            rule(&mut calls, index);
        }
    }
    Program { buffers: calls.buffers, calls: calls.slots.into_iter().flatten().collect() }
}

/// The calls, with who reads and writes each buffer. A removed call leaves an empty slot.
struct Calls {
    buffers: Vec<Buffer>,
    slots: Vec<Option<(Call, String)>>,
    /// One entry for each view, so a call that reads a buffer twice is listed twice.
    readers: Vec<Vec<usize>>,
    writers: Vec<Vec<usize>>,
}

impl Calls {
    fn new(program: Program) -> Self {
        let users = vec![Vec::new(); program.buffers.len()];
        let slots = vec![None; program.calls.len()];
        let mut calls = Self { buffers: program.buffers, slots, readers: users.clone(), writers: users };
        program.calls.into_iter().enumerate().for_each(|(index, entry)| calls.put(index, entry));
        calls
    }

    fn get(&self, index: usize) -> Option<Call> {
        self.slots[index].as_ref().map(|(call, _)| call.clone())
    }

    fn put(&mut self, index: usize, entry: (Call, String)) {
        entry.0.reads().iter().for_each(|view| self.readers[view.buffer].push(index));
        entry.0.writes().iter().for_each(|view| self.writers[view.buffer].push(index));
        self.slots[index] = Some(entry);
    }

    /// Removes a call and returns its label.
    fn remove(&mut self, index: usize) -> String {
        let (call, label) = self.slots[index].take().expect("only calls that are there are removed");
        for view in call.reads().into_iter().chain(call.writes()) {
            self.readers[view.buffer].retain(|&user| user != index);
            self.writers[view.buffer].retain(|&user| user != index);
        }
        label
    }

    fn replace(&mut self, index: usize, call: Call) {
        let label = self.remove(index);
        self.put(index, (call, label));
    }

    /// Puts `fused` in the place of `reader`, for that call and its `producer`.
    fn sink(&mut self, producer: usize, reader: usize, fused: Call) {
        let label = self.remove(producer);
        self.remove(reader);
        self.put(reader, (fused, label));
    }

    fn drop_if_dead(&mut self, index: usize) {
        let unread = |view: &View| {
            self.buffers[view.buffer].lifetime == Lifetime::Temporary && self.readers[view.buffer].is_empty()
        };
        if self.get(index).is_some_and(|call| call.writes().iter().all(unread)) {
            self.remove(index);
        }
    }

    fn is_whole_temporary(&self, view: View) -> bool {
        let buffer = self.buffers[view.buffer];
        buffer.lifetime == Lifetime::Temporary && buffer.len == view.stored_len()
    }

    /// The one call that writes all of `view`.
    fn producer(&self, view: View) -> Option<usize> {
        let &[index] = &self.writers[view.buffer][..] else { return None };
        Some(index).filter(|_| self.buffers[view.buffer].len == view.stored_len())
    }

    /// The producer of `view`, if only the call at `reader` needs anything of it before that call has run.
    fn movable_producer(&self, view: View, reader: usize) -> Option<usize> {
        let index =
            self.producer(view).filter(|_| self.is_whole_temporary(view) && self.readers[view.buffer] == [reader])?;
        let read_later = |other: &View| self.readers[other.buffer].iter().all(|&at| at > reader);
        self.get(index)?.writes().iter().filter(|other| other.buffer != view.buffer).all(read_later).then_some(index)
    }
}

/// The operand of a call that is added last, and the output that it is added to.
fn addend_and_output(call: &mut Call) -> Option<(&mut Option<View>, &mut View)> {
    Some(match call {
        Call::Conv(call) if call.moments.is_none() => (&mut call.addend, &mut call.out),
        Call::Depthwise(call) if call.moments.is_none() => (&mut call.addend, &mut call.out),
        Call::Norm(call) => (&mut call.addend, &mut call.out),
        Call::ResampleGradient(call) => (&mut call.addend, &mut call.out),
        Call::Remix(call) => (&mut call.addend, &mut call.out),
        Call::LossValue(call) => (&mut call.addend, &mut call.out),
        _ => return None,
    })
}

/// The terms and output of a call that only adds, or only copies.
fn as_sum(call: Call) -> Option<(Vec<Term>, View)> {
    match call {
        Call::Combine(call) if call.unpooling.is_none() => Some((call.terms, call.out)),
        Call::Remix(call) if *call == Remix::sum(call.x?, call.addend, call.out) => {
            Some((call.x.into_iter().chain(call.addend).map(Term::from).collect(), call.out))
        }
        _ => None,
    }
}

fn is_plain(term: Term) -> bool {
    term == term.map.into()
}

/// Makes `producer` of `own` add what a sum adds to it, and write the sum's output.
fn absorb(mut producer: Call, own: Term, other: Option<Term>, out: View) -> Option<Call> {
    match (&mut producer, other) {
        (Call::Conv(conv), None) if conv.mean_gradient.is_none() && own.mean_gradient.is_some() => {
            is_plain(Term { mean_gradient: None, ..own }).then_some(())?;
            (conv.mean_gradient, conv.out) = (own.mean_gradient, out);
        }
        (Call::Combine(combine), Some(other)) if is_plain(own) && combine.terms.len() < MAX_TERMS => {
            combine.terms.push(other);
            combine.out = out;
        }
        (producer, Some(other)) if is_plain(own) && is_plain(other) => {
            let (addend, output) = addend_and_output(producer).filter(|(addend, _)| addend.is_none())?;
            let reshaped = |view: View| if view.element == Element::Map { view } else { view.part(0, output.shape) };
            (*addend, *output) = (Some(reshaped(other.map)), reshaped(out));
        }
        _ => return None,
    }
    Some(producer)
}

/// A sum moves into the call that produces one of its terms, the later one if both can take it.
fn fold_sum(calls: &mut Calls, index: usize) -> Option<()> {
    let (terms, out) = as_sum(calls.get(index)?)?;
    let candidates = terms.iter().enumerate().filter_map(|(position, &own)| {
        let producer = calls.movable_producer(own.map, index)?;
        Some((producer, absorb(calls.get(producer)?, own, terms.get(1 - position).copied(), out)?))
    });
    let (producer, fused) = candidates.max_by_key(|(producer, _)| *producer)?;
    calls.sink(producer, index, fused);
    Some(())
}

/// Batch norm's sums move into the epilogue of the convolution before it.
fn fold_moments(calls: &mut Calls, index: usize) -> Option<()> {
    let Call::ChannelSums(call) = calls.get(index)? else { return None };
    let ChannelSums { x, dy, norm: None, activation: Activation::Identity, sums } = *call else { return None };
    let producer = calls.producer(x).filter(|_| x == dy)?;
    let mut fused = calls.get(producer)?;
    match &mut fused {
        Call::Conv(conv) if conv.moments.is_none() => conv.moments = Some(sums),
        Call::Depthwise(conv) if conv.moments.is_none() => conv.moments = Some(sums),
        _ => return None,
    }
    calls.remove(index);
    calls.replace(producer, fused);
    Some(())
}

/// In inference, a norm is a fixed scale and shift, so it moves into the convolution before it with its activation.
fn fold_norm(calls: &mut Calls, index: usize) -> Option<()> {
    let Call::Norm(call) = calls.get(index)? else { return None };
    let Norm { x, norm: norm @ Some(Normalization { count: None, .. }), addend, out, activation, .. } = *call else {
        return None;
    };
    // A convolution adds its addend before the activation, and has no way to keep a sigmoid from its padding.
    let fits = activation == Activation::Identity || addend.is_none() && activation != Activation::Sigmoid;
    let producer = calls.movable_producer(x, index).filter(|_| fits)?;
    let mut fused = calls.get(producer)?;
    match &mut fused {
        Call::Conv(c) if c.bias.or(c.addend).is_none() && c.norm.is_none() => {
            (c.norm, c.addend, c.activation, c.out) = (norm, addend, activation, out)
        }
        Call::Depthwise(c) if c.addend.is_none() && c.norm.is_none() => {
            (c.norm, c.addend, c.activation, c.out) = (norm, addend, activation, out)
        }
        _ => return None,
    }
    calls.sink(producer, index, fused);
    Some(())
}

fn terms_mut(call: &mut Call) -> &mut [Term] {
    match call {
        Call::Combine(call) => &mut call.terms,
        Call::Dot(call) => std::slice::from_mut(&mut call.term),
        Call::GateGradient(call) => std::slice::from_mut(&mut call.dy),
        _ => &mut [],
    }
}

/// `outer` applied to the result of `inner`, where one term can say that.
fn compose(inner: Term, outer: Term) -> Option<Term> {
    fn either<T>(a: Option<T>, b: Option<T>) -> Option<Option<T>> {
        (a.is_none() || b.is_none()).then(|| a.or(b))
    }
    let reordered =
        inner.gate.is_some() && outer.mean_gradient.is_some() || inner.mean_gradient.is_some() && outer.scale.is_some();
    let term = Term {
        map: inner.map,
        scale: either(inner.scale, outer.scale)?,
        mean_gradient: either(inner.mean_gradient, outer.mean_gradient)?,
        gate: either(inner.gate, outer.gate)?,
    };
    (!reordered).then_some(term)
}

/// A scaled or gated map is never stored if all of its readers can work it out as they read.
fn inline_term(calls: &mut Calls, index: usize) -> Option<()> {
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
fn write_in_place(calls: &mut Calls, index: usize) -> Option<()> {
    let (terms, target) = as_sum(calls.get(index)?)?;
    let &[term] = &terms[..] else { return None };
    let source = Some(term.map).filter(|&source| is_plain(term) && calls.is_whole_temporary(source))?;
    calls.remove(index);
    for user in [calls.readers[source.buffer].clone(), calls.writers[source.buffer].clone()].concat() {
        let mut call = calls.get(user)?;
        let (reads, writes) = call.views_mut();
        for view in reads.into_iter().chain(writes).filter(|view| view.buffer == source.buffer) {
            let stride = if view.element == Element::Map { target.stride } else { view.stride };
            *view = View { buffer: target.buffer, offset: target.offset + view.offset, stride, ..*view };
        }
        calls.replace(user, call);
    }
    Some(())
}
