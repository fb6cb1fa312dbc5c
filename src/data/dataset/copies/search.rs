//! Decides from signatures which cases are copies, and which are nearly equal.
//!
//! No fixed correlation could: two fundus photographs of different eyes reach 0.55, and neighbouring sections of one
//! tissue block only 0.3. So each pair is measured against how alike its cases are to the others.

use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;
use rayon::prelude::*;

use super::forest::Forest;
use super::signature::{Likeness, Probe, Signature};
use crate::data::dataset::sets::Sets;

/// Up to this many cases, every pair is compared.
const FEW: usize = 128;
/// Otherwise a case is compared with this many of the nearest spectra, and with as many cases beside it by name.
const CANDIDATES: usize = 8;
/// How many random cases show what correlation is usual for a case.
const REFERENCES: usize = 20;
/// A dataset may be nothing but copies, so no higher correlation counts as usual.
const MOST_USUAL: f32 = 0.9;
/// The part of the way from the usual correlation to 1 that makes a pair nearly equal, and that makes it copies.
/// Different patients reach 0.4, and JPEG at quality 75 leaves over 0.9 even of pure noise.
const NEAR: f32 = 0.5;
const COPY: f32 = 0.88;
/// The least correlation of the outlines of copies.
const COPY_EDGES: f32 = 0.95;
/// The next slice of a stack correlates better than a slice's sixth best match, by this step.
const RUNNER_UP: usize = 5;
const STEP: f32 = 0.12;
/// Less will do for its best two matches, if they are also beside it by name.
const STEP_BY_NAME: f32 = 0.03;
/// Chance makes such steps too. A stack is at least this many cases, most of which have two.
const LEAST_STACK: usize = 6;

struct Match {
    other: usize,
    correlation: f32,
    near: bool,
    copy: bool,
}

struct Search<'a> {
    signatures: &'a [&'a Signature],
    usual: Vec<f32>,
}

/// For each case the first of its copies, and the pairs that are nearly equal. `signatures` are in the order of the names.
pub fn search(signatures: &[&Signature]) -> (Vec<usize>, Vec<[usize; 2]>) {
    let search = Search { signatures, usual: usual_correlations(signatures) };
    let matches = search.matches();
    let originals = search.originals(&matches);
    let mut near = stacks(&matches, &originals);
    near.extend(pairs(&matches).filter(|(_, found)| found.near).map(|(case, found)| [case, found.other]));
    near.iter_mut().for_each(|pair| *pair = pair.map(|case| originals[case]));
    near.iter_mut().for_each(|pair| pair.sort());
    near.retain(|[one, other]| one != other);
    near.sort();
    near.dedup();
    (originals, near)
}

fn pairs(matches: &[Vec<Match>]) -> impl Iterator<Item = (usize, &Match)> {
    matches.iter().enumerate().flat_map(|(case, own)| own.iter().map(move |found| (case, found)))
}

/// The upper quartile of each case's correlations with others.
fn usual_correlations(signatures: &[&Signature]) -> Vec<f32> {
    let mut references = Vec::from_iter(0..signatures.len());
    references.shuffle(&mut ChaCha8Rng::seed_from_u64(0));
    let usual = |(case, signature): (usize, &&Signature)| {
        let probe = Probe::new(signature);
        let others = references.iter().filter(|&&other| other != case).take(REFERENCES);
        let mut found: Vec<f32> = others.map(|&other| probe.compare(signatures[other]).moved).collect();
        found.sort_by(|a, b| b.total_cmp(a));
        // Among a handful of cases, the best two may well be its copies.
        found.get(found.len().div_ceil(4).max(2)).map_or(0.0, |usual| usual.clamp(0.0, MOST_USUAL))
    };
    signatures.par_iter().enumerate().map(usual).collect()
}

impl Search<'_> {
    fn judge(&self, probe: &Probe, case: usize, other: usize) -> Match {
        let likeness @ Likeness { in_place, moved, .. } = probe.compare(self.signatures[other]);
        let usual = self.usual[case].max(self.usual[other]);
        let excess = |correlation: f32| (correlation - usual) / (1.0 - usual);
        // A frame that fits better once it is shifted is no copy.
        let copy = excess(in_place) >= COPY
            && moved <= in_place
            && probe.compare_edges(self.signatures[other], likeness) >= COPY_EDGES;
        Match { other, correlation: moved, near: excess(moved) >= NEAR, copy }
    }

    fn judge_all(&self, case: usize, mut others: Vec<usize>) -> Vec<Match> {
        others.retain(|&other| other != case);
        others.sort();
        others.dedup();
        let probe = Probe::new(self.signatures[case]);
        others.into_iter().map(|other| self.judge(&probe, case, other)).collect()
    }

    /// What each case was compared with.
    fn matches(&self) -> Vec<Vec<Match>> {
        let count = self.signatures.len();
        if count <= FEW {
            return (0..count).into_par_iter().map(|case| self.judge_all(case, (0..count).collect())).collect();
        }
        let spectra: Vec<_> = self.signatures.iter().map(|signature| signature.spectrum).collect();
        let forest = Forest::new(&spectra);
        let first = |case: usize| {
            let mut others = forest.nearest(case, CANDIDATES, |other| other != case);
            others.extend(case.saturating_sub(CANDIDATES / 2)..count.min(case + CANDIDATES / 2 + 1));
            self.judge_all(case, others)
        };
        let mut matches: Vec<Vec<Match>> = (0..count).into_par_iter().map(first).collect();

        // A case with many copies has seen nothing else, so it looks again beyond those that it is already tied to.
        let (mut sets, mut crowded) = (Sets::new(count), vec![true; count]);
        let mut seen = vec![0; count];
        while crowded.contains(&true) {
            pairs(&matches).filter(|(_, found)| found.near).for_each(|(case, found)| sets.join(case, found.other));
            let roots = sets.roots();
            let cases = matches.par_iter_mut().zip(&mut crowded).zip(&mut seen).enumerate();
            cases.for_each(|(case, ((own, crowded), seen))| {
                *crowded = own[*seen..].iter().filter(|found| found.near).count() >= CANDIDATES / 2;
                *seen = own.len();
                if *crowded {
                    let others = forest.nearest(case, CANDIDATES, |other| roots[other] != roots[case]);
                    own.extend(self.judge_all(case, others));
                }
            });
        }
        matches
    }

    /// Each frame of a slow video is as good as a copy of the last, but the video is no set of copies. So a case must be a
    /// copy of the first of its set, and not just of some member.
    fn originals(&self, matches: &[Vec<Match>]) -> Vec<usize> {
        let mut sets = Sets::new(matches.len());
        pairs(matches).filter(|(_, found)| found.copy).for_each(|(case, found)| sets.join(case, found.other));
        let mut originals = Vec::from_iter(0..matches.len());
        for set in sets.members().into_iter().filter(|set| set.len() > 1) {
            let mut firsts: Vec<usize> = Vec::new();
            for case in set {
                let known = matches[case].iter().filter(|found| found.copy && found.other < case);
                let known = known.map(|found| originals[found.other]);
                let probe = Probe::new(self.signatures[case]);
                let mut likely = known.chain(firsts.iter().rev().take(CANDIDATES).copied());
                match likely.find(|&first| self.judge(&probe, case, first).copy) {
                    Some(first) => originals[case] = first,
                    None => firsts.push(case),
                }
            }
        }
        originals
    }
}

/// The neighbours in stacks of slices or frames that are each far more like the next than like the rest.
fn stacks(matches: &[Vec<Match>], originals: &[usize]) -> Vec<[usize; 2]> {
    let mut ranked = vec![Vec::new(); matches.len()];
    for (case, found) in pairs(matches).filter(|(case, found)| originals[*case] != originals[found.other]) {
        ranked[originals[case]].push((originals[found.other], found.correlation));
    }
    for own in &mut ranked {
        own.sort_by(|a, b| a.0.cmp(&b.0).then(b.1.total_cmp(&a.1)));
        own.dedup_by_key(|(other, _)| *other);
        own.sort_by(|a, b| b.1.total_cmp(&a.1));
    }
    let runner_up = |case: usize| ranked[case].get(RUNNER_UP).map_or(1.0, |(_, correlation)| *correlation);
    let (mut sets, mut steps) = (Sets::new(matches.len()), Vec::new());
    let mut heights = vec![Vec::new(); matches.len()];
    for (case, own) in ranked.iter().enumerate() {
        for (rank, &(other, correlation)) in own.iter().enumerate().take(RUNNER_UP) {
            let height = correlation - runner_up(case).max(runner_up(other));
            let by_name = rank < 2 && case.abs_diff(other) <= 2;
            // Unless all pairs were compared, the true runner-up may have been missed, so the names must agree.
            if height >= STEP_BY_NAME && by_name || height >= STEP && matches.len() <= FEW {
                sets.join(case, other);
                steps.push([case, other]);
                heights[case].push(height);
            }
        }
    }
    let mut is_stack = vec![false; matches.len()];
    for set in sets.members().into_iter().filter(|set| set.len() >= LEAST_STACK) {
        let inner = set.iter().filter(|&&case| heights[case].iter().filter(|&&height| height >= STEP).count() >= 2);
        is_stack[set[0]] = 2 * inner.count() >= set.len();
    }
    steps.retain(|&[case, _]| is_stack[sets.root(case)]);
    steps
}
