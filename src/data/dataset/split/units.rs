//! The sets of cases that a split keeps on one side.

use std::collections::{BTreeSet, VecDeque};

use crate::data::dataset::contents::Dataset;
use crate::data::dataset::copies::natural_key;
use crate::data::dataset::sets::Sets;

/// Cases in rising order.
pub(super) type Unit = Vec<usize>;

/// Some cases, in the pieces that a split deals out.
#[derive(Default)]
pub(super) struct Units {
    pub whole: Vec<Unit>,
    /// Runs of nearly equal cases that are too long to keep on one side, each in its order.
    pub chains: Vec<Vec<Unit>>,
}

impl Dataset {
    /// The sets of cases that stay together: those of one patient, copies, and nearly equal slices or frames. A chain of
    /// frames that holds most of the dataset is left in its pieces, since a split has to cut it.
    pub fn units(&self) -> Vec<Vec<usize>> {
        let Units { mut whole, chains } = self.units_among(|_| true, 3);
        whole.extend(chains.into_iter().flatten());
        whole.sort();
        whole
    }

    /// Joins copies.
    pub(super) fn copy_sets(&self) -> Sets {
        let mut sets = Sets::new(self.cases().len());
        sets.join_by(|case| Some(self.0.copies.originals[case]));
        sets.join_by(|case| self.content(case));
        sets
    }

    /// A hash of the image, unless it is blank. Blank slices give nothing away, and would tie all patients together.
    pub(super) fn content(&self, case: usize) -> Option<u64> {
        let [low, high] = self.prepared(case).intensities.range;
        (low < high).then_some(self.prepared(case).content)
    }

    /// Joins copies, and the cases that are or may be of one patient.
    pub(super) fn patient_sets(&self) -> Sets {
        let (mut sets, pairs) = (self.copy_sets(), &self.0.layout.pairs);
        sets.join_by(|case| pairs[case].group.as_ref());
        sets.join_by(|case| pairs[case].likely_group.as_ref());
        sets
    }

    /// The units of the `wanted` cases, for a split into this many `sides`.
    pub(super) fn units_among(&self, wanted: impl Fn(usize) -> bool, sides: usize) -> Units {
        let mut pieces = self.patient_sets().members();
        pieces.iter_mut().for_each(|piece| piece.retain(|&case| wanted(case)));
        pieces.retain(|piece| !piece.is_empty());
        if !self.0.copies.near.is_empty() {
            pieces.sort_by_cached_key(|piece| natural_key(&self.cases()[piece[0]].name));
        }
        let mut piece_of = vec![None; self.cases().len()];
        for (at, piece) in pieces.iter().enumerate() {
            piece.iter().for_each(|&case| piece_of[self.0.copies.originals[case]] = Some(at));
        }
        let (mut sets, mut neighbours) = (Sets::new(pieces.len()), vec![BTreeSet::new(); pieces.len()]);
        for pair in &self.0.copies.near {
            if let [Some(one), Some(other)] = pair.map(|case| piece_of[case]) {
                sets.join(one, other);
                neighbours[one].insert(other);
                neighbours[other].insert(one);
            }
        }
        let (sets, cases) = (sets.members(), pieces.iter().map(Vec::len).sum::<usize>());
        let (too_few, mut units) = (sets.len() < sides, Units::default());
        for set in sets {
            let mut unit: Unit = set.iter().flat_map(|&piece| &pieces[piece]).copied().collect();
            if set.len() > 1 && (too_few || 3 * unit.len() > 2 * cases) {
                units.chains.push(in_order(set, &neighbours).into_iter().map(|at| pieces[at].clone()).collect());
            } else {
                unit.sort();
                units.whole.push(unit);
            }
        }
        units
    }
}

/// The pieces of a chain from one end to the other: by name, unless the names do not follow the content.
fn in_order(mut chain: Vec<usize>, neighbours: &[BTreeSet<usize>]) -> Vec<usize> {
    if 3 * chain.windows(2).filter(|pair| neighbours[pair[0]].contains(&pair[1])).count() >= 2 * (chain.len() - 1) {
        return chain;
    }
    // The last piece that a breadth-first walk reaches is at one end, and a walk from there gives the order.
    for _ in 0..2 {
        let mut queue = VecDeque::from_iter(chain.pop());
        let mut seen = BTreeSet::from_iter(queue.iter().copied());
        chain.clear();
        while let Some(piece) = queue.pop_front() {
            chain.push(piece);
            queue.extend(neighbours[piece].iter().filter(|&&other| seen.insert(other)));
        }
    }
    chain
}
