//! Sums the gradients over the ranks, a bucket at a time, each as soon as the backward pass is done with it.

use std::ops::{Range, RangeInclusive};

use super::Program;
use crate::backend::call::AllReduce;
use crate::backend::{Call, Label, Phase, Shape, View};

/// A model's gradients go in about this many buckets, within `BUCKET_VALUES`. A small bucket costs a whole collective,
/// and a large one holds up the batch-norm sums behind it.
const BUCKETS: usize = 16;
const BUCKET_VALUES: RangeInclusive<usize> = 1 << 16..=1 << 23;

/// A stretch of the flat gradients, and the last call before the update that uses it.
struct Piece {
    values: Range<usize>,
    last_use: usize,
}

impl Program {
    /// Adds the calls that sum the flat `gradients` in place, all before the update. It must follow
    /// fusion, which decides where a gradient is written and what else reads it there.
    #[must_use]
    pub fn with_summed(mut self, gradients: View) -> Self {
        let update = self.calls.partition_point(|(_, label)| label.phase != Phase::Update);
        let mut pieces = pieces(&self.calls[..update], gradients);
        pieces.sort_by_key(|piece| piece.last_use);

        let enough = (gradients.stored_len() / BUCKETS).clamp(*BUCKET_VALUES.start(), *BUCKET_VALUES.end());
        let (mut buckets, mut rest) = (Vec::new(), &pieces[..]);
        while !rest.is_empty() {
            let mut values = 0;
            let fills = |piece: &Piece| {
                values += piece.values.len();
                values >= enough
            };
            let count = rest.iter().position(fills).map_or(rest.len(), |last| last + 1);
            buckets.push(rest.split_off(..count).expect("it is within the length"));
        }
        for bucket in buckets.into_iter().rev() {
            let mut ranges: Vec<_> = bucket.iter().map(|piece| piece.values.clone()).collect();
            ranges.sort_by_key(|range| range.start);
            let joined = |run: &[Range<usize>]| {
                gradients.part(run[0].start, Shape::vector(run.iter().map(ExactSizeIterator::len).sum()))
            };
            let sums = ranges.chunk_by(|a, b| a.end == b.start).map(joined).collect();
            let call = AllReduce { parts: Vec::new(), sums }.into();
            let label = Label { layer: "gradients".into(), phase: Phase::Backward };
            self.calls.insert(bucket[bucket.len() - 1].last_use + 1, (call, label));
        }
        self
    }
}

/// Cuts the gradients wherever a write starts. What nothing writes is zero, and goes with the piece before it.
fn pieces(calls: &[(Call, Label)], gradients: View) -> Vec<Piece> {
    let within = |views: Vec<View>| views.into_iter().filter(|view| view.buffer == gradients.buffer);
    let mut cuts: Vec<_> = calls.iter().flat_map(|(call, _)| within(call.writes())).map(|view| view.offset).collect();
    cuts.push(gradients.stored_len());
    cuts.sort_unstable();
    cuts.dedup();
    let mut pieces: Vec<_> = cuts.windows(2).map(|pair| Piece { values: pair[0]..pair[1], last_use: 0 }).collect();
    for (index, (call, _)) in calls.iter().enumerate() {
        for view in within([call.reads(), call.writes()].concat()) {
            let first = pieces.partition_point(|piece| piece.values.end <= view.offset);
            let used = pieces[first..].iter_mut().take_while(|p| p.values.start < view.offset + view.stored_len());
            used.for_each(|piece| piece.last_use = index);
        }
    }
    pieces
}
