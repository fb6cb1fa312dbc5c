//! Approximate nearest neighbours among spectra, from a forest of random projection trees.

use std::ops::Range;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rayon::prelude::*;

use super::signature::Spectrum;

/// Each halving may part two copies, so deeper trees must be more.
const TREES_PER_LEVEL: u64 = 3;
const LEAF: usize = 96;

pub struct Forest<'a> {
    spectra: &'a [Spectrum],
    trees: Vec<Tree>,
}

struct Tree {
    /// The points, leaf by leaf.
    order: Vec<u32>,
    /// For each point, where its leaf lies in `order`.
    leaves: Vec<Range<u32>>,
}

impl<'a> Forest<'a> {
    pub fn new(spectra: &'a [Spectrum]) -> Self {
        let levels = u64::from(spectra.len().div_ceil(LEAF).next_power_of_two().ilog2());
        Self {
            spectra,
            trees: (0..TREES_PER_LEVEL * (levels + 1)).into_par_iter().map(|seed| Tree::new(spectra, seed)).collect(),
        }
    }

    /// Up to `count` of the `wanted` points that share a leaf with `point`, the nearest first.
    pub fn nearest(&self, point: usize, count: usize, wanted: impl Fn(usize) -> bool) -> Vec<usize> {
        let mut best: Vec<(i32, usize)> = Vec::new();
        for Tree { order, leaves } in &self.trees {
            let leaf = &order[leaves[point].start as usize..leaves[point].end as usize];
            for other in leaf.iter().map(|&other| other as usize).filter(|&other| wanted(other)) {
                let entry = (distance(&self.spectra[point], &self.spectra[other]), other);
                if best.get(count - 1).is_none_or(|last| entry < *last)
                    && let Err(place) = best.binary_search(&entry)
                {
                    best.insert(place, entry);
                    best.truncate(count);
                }
            }
        }
        best.into_iter().map(|(_, other)| other).collect()
    }
}

impl Tree {
    /// Halves the points again and again, along the line through two of them.
    fn new(spectra: &[Spectrum], seed: u64) -> Self {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let mut points: Vec<(i32, u32)> = (0..spectra.len() as u32).map(|point| (0, point)).collect();
        let (mut leaves, mut open) = (vec![0..0; spectra.len()], Vec::new());
        open.push(0..spectra.len());
        while let Some(range) = open.pop() {
            let part = &mut points[range.clone()];
            if part.len() <= LEAF {
                part.iter().for_each(|&(_, point)| leaves[point as usize] = range.start as u32..range.end as u32);
                continue;
            }
            let [from, to] = [(); 2].map(|()| &spectra[part[random.random_range(0..part.len())].1 as usize]);
            for (place, point) in part.iter_mut() {
                *place = distance(&spectra[*point as usize], from) - distance(&spectra[*point as usize], to);
            }
            // A full sort, since the order that a selection leaves may differ between releases of Rust.
            part.sort_unstable();
            let middle = range.start.midpoint(range.end);
            open.extend([range.start..middle, middle..range.end]);
        }
        Self { order: points.into_iter().map(|(_, point)| point).collect(), leaves }
    }
}

/// Squared.
fn distance(a: &Spectrum, b: &Spectrum) -> i32 {
    let differences = a.iter().zip(b).map(|(&a, &b)| i32::from(i16::from(a).wrapping_sub(b.into())));
    differences.fold(0, |sum, difference| sum.wrapping_add(difference.wrapping_mul(difference)))
}
