//! Places buffers in one block of memory, so that those which are never live together share bytes.

use std::cmp::Reverse;
use std::ops::Range;

use super::{Lifetime, Program};
use crate::backend::{Backend, Part, Placement, Plan, Step, View};

/// Suits every vector load, cache line and bulk copy.
const ALIGNMENT: usize = 256;

/// A call waits for the last user of the bytes that it writes. So where it costs no memory, a buffer of less than this
/// share of the plan takes bytes that lie idle for one of these numbers of steps before and after it.
const SMALL_SHARE: usize = 64;
const MARGINS: [usize; 2] = [96, 8];

/// Bytes that are needed during some steps.
struct Claim {
    bytes: usize,
    steps: Range<usize>,
}

/// Addresses that are taken during some steps.
struct Taken {
    addresses: Range<usize>,
    steps: Range<usize>,
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

/// The steps in `lasting` keep their scratch to themselves, and so do the smallest buffers, up to `spare` bytes in all.
/// With none to spare, nothing is done for calls to overlap.
pub fn place(program: &Program, backend: &dyn Backend, lasting: &[usize], spare: usize) -> Plan {
    let (precision, end) = (backend.precision(), program.calls.len());
    let claim = |bytes: usize, steps| Claim { bytes: bytes.next_multiple_of(ALIGNMENT), steps };
    let mut claims: Vec<_> = program.buffers.iter().map(|b| claim(b.len * precision.bytes(b.layout), 0..0)).collect();
    for (step, (call, _)) in program.calls.iter().enumerate() {
        for view in call.reads().into_iter().chain(call.writes()) {
            let steps = &mut claims[view.buffer].steps;
            let is_output = program.buffers[view.buffer].lifetime == Lifetime::Output;
            *steps = if steps.end == 0 { step } else { steps.start }..if is_output { end } else { step + 1 };
        }
    }
    let scratch_bytes: Vec<_> = program.calls.iter().map(|(call, _)| backend.scratch_bytes(call)).collect();
    let scratch_steps = |step: usize| if lasting.contains(&step) { 0..end } else { step..step + 1 };
    claims.extend(scratch_bytes.iter().enumerate().map(|(step, &bytes)| claim(bytes, scratch_steps(step))));

    let is_persistent = |&index: &usize| program.buffers.get(index).is_some_and(|b| b.lifetime == Lifetime::Persistent);
    let (persistent, mut others): (Vec<_>, Vec<_>) = (0..claims.len()).partition(is_persistent);
    others.retain(|&index| !claims[index].steps.is_empty() && claims[index].bytes > 0);
    others.sort_by_key(|&index| claims[index].bytes);
    let mut unshared = 0;
    let fits_spare = |&&index: &&usize| {
        unshared += claims[index].bytes;
        unshared <= spare
    };
    let mut shared = others.split_off(others.iter().take_while(fits_spare).count());

    let (mut placement, mut top) = (Placement { precision, addresses: vec![0; claims.len()] }, 0);
    for index in persistent.into_iter().chain(others) {
        placement.addresses[index] = top;
        top += claims[index].bytes;
    }
    let mut taken = fixed_part(program, &placement, top);
    shared.sort_by_key(|&index| Reverse(claims[index].bytes));
    for index in shared {
        let Claim { bytes, steps } = &claims[index];
        let apart_by =
            |margin: usize| lowest_free(&taken, *bytes, steps.start.saturating_sub(margin)..steps.end + margin);
        let margins = if spare > 0 && *bytes <= top / SMALL_SHARE { &MARGINS[..] } else { &[] };
        let apart = margins.iter().map(|&margin| apart_by(margin)).find(|address| address + bytes <= top);
        let address = apart.unwrap_or_else(|| apart_by(0));
        let position = taken.partition_point(|other| other.addresses.start < address);
        taken.insert(position, Taken { addresses: address..address + bytes, steps: steps.clone() });
        (placement.addresses[index], top) = (address, top.max(address + bytes));
    }

    let scratch = placement.addresses.split_off(program.buffers.len()).into_iter().zip(scratch_bytes);
    let step = |((call, label), (at, len))| Step { call, part: Part::Whole, label, scratch: at..at + len };
    Plan { steps: program.calls.iter().cloned().zip(scratch).map(step).collect(), placement, bytes: top }
}

/// When the addresses below `top` are taken, in their order. That is always, but for a part of a persistent buffer
/// that is overwritten before anything reads it. So feature maps lie where the last gradients will.
fn fixed_part(program: &Program, placement: &Placement, top: usize) -> Vec<Taken> {
    let (mut read, mut overwritten, end) = (Vec::<Range<usize>>::new(), Vec::new(), program.calls.len());
    let persistent = |views: Vec<View>| {
        views
            .into_iter()
            .filter(|view| program.buffers[view.buffer].lifetime == Lifetime::Persistent)
            .flat_map(|view| placement.ranges(view))
    };
    for (step, (call, _)) in program.calls.iter().enumerate() {
        read.extend(persistent(call.reads()).chain(persistent(call.updates())));
        let unread = persistent(call.writes()).filter(|part| !read.iter().any(|other| overlap(part, other)));
        overwritten.extend(unread.map(|addresses| Taken { addresses, steps: step..end }));
    }
    overwritten.push(Taken { addresses: top..top, steps: 0..end });
    overwritten.sort_by_key(|part| part.addresses.start);
    let (mut taken, mut covered) = (Vec::new(), 0);
    for part in overwritten {
        taken.extend(
            (covered < part.addresses.start)
                .then_some(Taken { addresses: covered..part.addresses.start, steps: 0..end }),
        );
        covered = covered.max(part.addresses.end);
        taken.push(part);
    }
    taken
}

/// The lowest address with `bytes` free for all of `steps`. `taken` is in the order of its addresses.
fn lowest_free(taken: &[Taken], bytes: usize, steps: Range<usize>) -> usize {
    let mut address = 0;
    for rival in taken.iter().filter(|other| overlap(&other.steps, &steps)) {
        if address + bytes <= rival.addresses.start {
            break;
        }
        address = address.max(rival.addresses.end.next_multiple_of(ALIGNMENT));
    }
    address
}
