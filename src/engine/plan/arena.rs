//! Places buffers in one block of memory, so that those which are never live together share bytes.

use std::cmp::Reverse;
use std::ops::Range;

use super::{Lifetime, Program};
use crate::backend::{Backend, Layout, Part, Plan, Step};

/// Suits every vector load, cache line and bulk copy.
const ALIGNMENT: usize = 256;
/// A buffer this many times smaller than the largest keeps its bytes to itself. Sharing them would save little, and
/// would make unrelated small kernels wait for each other.
const SMALL: usize = 1024;

/// Bytes that are needed during some steps.
struct Claim {
    bytes: usize,
    steps: Range<usize>,
}

/// The steps in `lasting` keep their scratch to themselves.
pub fn place(program: &Program, backend: &dyn Backend, lasting: &[usize]) -> Plan {
    let (precision, end) = (backend.precision(), program.calls.len());
    let claim = |bytes: usize, steps| Claim { bytes: bytes.next_multiple_of(ALIGNMENT), steps };
    let mut claims: Vec<_> = program.buffers.iter().map(|b| claim(b.len * precision.bytes(b.element), 0..0)).collect();
    for (step, (call, _)) in program.calls.iter().enumerate() {
        for view in call.reads().into_iter().chain(call.writes()) {
            let steps = &mut claims[view.buffer].steps;
            let is_output = program.buffers[view.buffer].lifetime == Lifetime::Output;
            *steps = if steps.end == 0 { step } else { steps.start }..if is_output { end } else { step + 1 };
        }
    }
    let scratch_bytes: Vec<_> = program.calls.iter().map(|(call, _)| backend.scratch_bytes(call)).collect();
    claims.extend(
        scratch_bytes
            .iter()
            .enumerate()
            .map(|(step, &bytes)| claim(bytes, if lasting.contains(&step) { 0..end } else { step..step + 1 })),
    );

    let is_persistent = |&index: &usize| program.buffers.get(index).is_some_and(|b| b.lifetime == Lifetime::Persistent);
    let (persistent, mut others): (Vec<_>, Vec<_>) = (0..claims.len()).partition(is_persistent);
    others.retain(|&index| !claims[index].steps.is_empty() && claims[index].bytes > 0);
    let largest = others.iter().map(|&index| claims[index].bytes).max().unwrap_or(0);
    let (small, shared): (Vec<_>, Vec<_>) =
        others.into_iter().partition(|&index| claims[index].bytes < largest / SMALL);

    let (mut addresses, mut top) = (vec![0; claims.len()], 0);
    for index in persistent.into_iter().chain(small) {
        addresses[index] = top;
        top += claims[index].bytes;
    }
    let bytes = pack(&claims, shared, top, &mut addresses);

    let scratch =
        addresses.split_off(program.buffers.len()).into_iter().zip(scratch_bytes).map(|(at, len)| at..at + len);
    let steps = program.calls.iter().cloned().zip(scratch).map(|((call, label), scratch)| Step {
        call,
        part: Part::Whole,
        label,
        scratch,
    });
    Plan { steps: steps.collect(), layout: Layout { precision, addresses }, bytes }
}

/// Largest first, each at the lowest address from `base` on that is free for all of its steps. Returns the top.
fn pack(claims: &[Claim], mut order: Vec<usize>, base: usize, addresses: &mut [usize]) -> usize {
    order.sort_by_key(|&index| Reverse(claims[index].bytes));
    let (mut by_address, mut top) = (Vec::<usize>::new(), base);
    for index in order {
        let (Claim { bytes, steps }, mut address) = (&claims[index], base);
        let rivals = by_address
            .iter()
            .filter(|&&other| claims[other].steps.start < steps.end && steps.start < claims[other].steps.end);
        for &other in rivals {
            if address + bytes <= addresses[other] {
                break;
            }
            address = address.max(addresses[other] + claims[other].bytes);
        }
        addresses[index] = address;
        by_address.insert(by_address.partition_point(|&other| addresses[other] < address), index);
        top = top.max(address + bytes);
    }
    top
}
