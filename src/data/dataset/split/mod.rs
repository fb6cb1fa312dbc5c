//! Divides cases into training, validation and test sets that share no patient and no image.
//!
//! [`units`] are the cases that stay together, and [`deal`] shares them out. [`checks`] stop a split that would give wrong
//! scores, and [`caveats`] tell what is left to know about one that is used.

pub mod caveats;
mod checks;
mod deal;
pub mod seen;
pub mod sides;
mod units;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::contents::Dataset;
use crate::data::cases::Subset;
use deal::Dealer;
use seen::Seen;
use sides::Split;

/// The proportions of training, validation and test cases, such as 7:1:2.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ratios {
    pub train: u32,
    pub val: u32,
    pub test: u32,
}

impl Ratios {
    pub const fn new(train: u32, val: u32, test: u32) -> Self {
        Self { train, val, test }
    }

    /// With this share of all cases for the test, and the rest in the same proportions.
    pub fn with_test_share(self, share: f64) -> Self {
        let (test, whole) = ((100.0 * share - 1e-9).ceil() as u32, self.train + self.val);
        Self::new(self.train * (100 - test), self.val * (100 - test), whole * test)
    }
}

impl Default for Ratios {
    fn default() -> Self {
        Self::new(7, 1, 2)
    }
}

impl Dataset {
    /// The dataset's own split if it brings one, and else a seeded one in the given proportions, stratified by class. An
    /// own split without validation cases gives up some of its training cases for that. The split has passed
    /// [`Dataset::check_split`].
    pub fn split(&self, ratios: Ratios, seed: u64) -> Result<Split> {
        self.split_after(&Seen::default(), ratios, seed)
    }

    /// [`Dataset::split`] for weights that have `seen` some cases. None of those is tested on.
    pub fn split_after(&self, seen: &Seen, ratios: Ratios, seed: u64) -> Result<Split> {
        let split = Split::from_subsets(&self.subsets(seen, ratios, seed)?);
        self.check_split(&split, seen).map(|()| split)
    }

    /// Splits for cross-validation. They share the test cases of [`Dataset::split`], and each other case is validated on
    /// in exactly one. nnU-Net's `splits_final.json` is followed if it has this many folds.
    pub fn folds(&self, count: usize, ratios: Ratios, seed: u64) -> Result<Vec<Split>> {
        self.folds_after(&Seen::default(), count, ratios, seed)
    }

    /// [`Dataset::folds`] with the test cases of [`Dataset::split_after`].
    pub fn folds_after(&self, seen: &Seen, count: usize, ratios: Ratios, seed: u64) -> Result<Vec<Split>> {
        ensure!(count > 1, "cross-validation takes at least 2 folds");
        let folds = if self.0.layout.splits.len() == count && !self.0.options.resplit {
            (0..count).map(|fold| self.given_subsets(fold)).collect::<Result<_>>()?
        } else {
            self.dealt_folds(self.subsets(seen, ratios, seed)?, |_| true, count, seed)?
        };
        self.checked_folds(&folds, seen)
    }

    /// Folds that keep the test cases of `given`, and share out its other cases.
    pub fn folds_within(&self, given: &Split, seen: &Seen, count: usize, seed: u64) -> Result<Vec<Split>> {
        let subsets = (0..self.cases().len()).map(|case| given.subset_of(case)).collect();
        self.checked_folds(&self.dealt_folds(subsets, |_| true, count, seed)?, seen)
    }

    fn checked_folds(&self, folds: &[Vec<Option<Subset>>], seen: &Seen) -> Result<Vec<Split>> {
        let checked = |(subsets, fold): (&Vec<Option<Subset>>, usize)| {
            let split = Split::from_subsets(subsets);
            self.check_split(&split, seen).map(|()| split).with_context(|| format!("in fold {fold}"))
        };
        folds.iter().zip(1..).map(checked).collect()
    }

    /// The other `count` folds of a cross-validation that has `begun` with some, which an earlier release may have dealt.
    pub fn remaining_folds(&self, begun: &[&Split], count: usize, seed: u64) -> Result<Vec<Split>> {
        let subsets = (0..self.cases().len()).map(|case| begun.first()?.subset_of(case)).collect();
        let is_open = |case: usize| begun.iter().all(|fold| fold.subset_of(case) != Some(Subset::Val));
        Ok(self.dealt_folds(subsets, is_open, count, seed)?.iter().map(|fold| Split::from_subsets(fold)).collect())
    }

    /// Whether the dataset brings a split that is used.
    pub(crate) fn has_own_split(&self) -> bool {
        !self.0.layout.splits.is_empty() && !self.0.options.resplit
    }

    /// Whether that split has this side.
    pub(crate) fn has_own(&self, side: Subset) -> bool {
        self.has_own_split() && self.0.layout.splits[0].contains(&Some(side))
    }

    fn given_subsets(&self, fold: usize) -> Result<Vec<Option<Subset>>> {
        if !self.has_own_split() {
            return Ok(vec![Some(Subset::Train); self.cases().len()]);
        }
        let subsets = self.0.layout.splits[fold].clone();
        let trains = subsets.contains(&Some(Subset::Train));
        ensure!(trains, "the dataset's own split has no training case; give --resplit to make a new one");
        Ok(subsets)
    }

    fn subsets(&self, seen: &Seen, ratios: Ratios, seed: u64) -> Result<Vec<Option<Subset>>> {
        let mut subsets = self.given_subsets(0)?;
        if !subsets.contains(&Some(Subset::Val)) {
            ensure!(ratios.train > 0, "the share of training cases cannot be 0");
            let shares =
                [ratios.train, ratios.val, if subsets.contains(&Some(Subset::Test)) { 0 } else { ratios.test }];
            let sides = shares.iter().filter(|&&share| share > 0).count();
            let units = self.units_among(|case| subsets[case] == Some(Subset::Train), sides);
            let last_side = |case: usize| seen.side_of(case).unwrap_or(Subset::Test);
            for lot in (Dealer { dataset: self, seed }).sides(units, shares, last_side) {
                lot.cases.iter().for_each(|&case| subsets[case] = Some(Subset::ALL[lot.side]));
            }
        }
        Ok(subsets)
    }

    /// Deals the `open` cases outside the test set.
    fn dealt_folds(
        &self,
        mut subsets: Vec<Option<Subset>>,
        open: impl Fn(usize) -> bool,
        count: usize,
        seed: u64,
    ) -> Result<Vec<Vec<Option<Subset>>>> {
        subsets.iter_mut().flatten().filter(|side| **side == Subset::Val).for_each(|side| *side = Subset::Train);
        let units = self.units_among(|case| subsets[case] == Some(Subset::Train) && open(case), count);
        let most = units.whole.len() + units.chains.iter().map(Vec::len).sum::<usize>();
        ensure!((1..=most).contains(&count), "{most} patients outside the test set cannot make {count} folds");
        let mut folds = vec![subsets; count];
        for lot in (Dealer { dataset: self, seed }).folds(units, count) {
            lot.cases.iter().for_each(|&case| folds[lot.side][case] = Some(Subset::Val));
        }
        Ok(folds)
    }
}
