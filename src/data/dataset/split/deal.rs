//! Deals units to the sides of a split or to folds, so that each gets its share of every class.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::units::{Unit, Units};
use crate::data::cases::Subset;
use crate::data::dataset::cache::stable_hash;
use crate::data::dataset::contents::Dataset;

/// A unit, with what decides where it goes.
pub(super) struct Lot {
    pub cases: Unit,
    /// The index of its [`Subset`] or fold.
    pub side: usize,
    classes: BTreeSet<u8>,
    /// The highest side that it may go to.
    last_side: usize,
}

pub(super) struct Dealer<'a> {
    pub dataset: &'a Dataset,
    pub seed: u64,
}

impl Dealer<'_> {
    /// `shares` and the sides are in the order of [`Subset::ALL`]. No case goes further than `last_side` says.
    pub fn sides(&self, units: Units, shares: [u32; 3], last_side: impl Fn(usize) -> Subset) -> Vec<Lot> {
        let lot = |unit: Unit| Lot {
            last_side: unit.iter().map(|&case| last_side(case) as usize).min().unwrap_or(0),
            ..self.lot(unit)
        };
        // Each stratum is spread evenly over the order, so that any stretch of it holds its share of each.
        let mut placed = Vec::new();
        for stratum in self.strata(units.whole.into_iter().map(lot).collect()) {
            let count = stratum.len() as f64;
            placed.extend(stratum.into_iter().enumerate().map(|(rank, lot)| ((rank as f64 + 0.5) / count, lot)));
        }
        placed.sort_by(|a, b| a.0.total_cmp(&b.0));
        let mut lots: Vec<Lot> = placed.into_iter().map(|(_, lot)| lot).collect();
        hold_out(&mut lots, shares);
        for mut chain in units.chains {
            if stable_hash(&self.seed) % 2 == 1 {
                chain.reverse();
            }
            let start = lots.len();
            lots.extend(chain.into_iter().map(lot));
            hold_out(&mut lots[start..], shares);
        }
        spread_classes(&mut lots, (0..3).filter(|&side| shares[side] > 0), true);
        lots
    }

    pub fn folds(&self, units: Units, count: usize) -> Vec<Lot> {
        let blocks = |chain: Vec<Unit>| {
            let blocks = count.min(chain.len());
            let block = |at: usize| chain[at * chain.len() / blocks..(at + 1) * chain.len() / blocks].concat();
            (0..blocks).map(|at| self.lot(block(at))).collect()
        };
        let mut strata: Vec<Vec<Lot>> = units.chains.into_iter().map(blocks).collect();
        strata.extend(self.strata(units.whole.into_iter().map(|unit| self.lot(unit)).collect()));
        let mut sizes = vec![0; count];
        for stratum in &mut strata {
            stratum.sort_by_key(|lot| Reverse(lot.cases.len()));
            let mut own = vec![0; count];
            for lot in stratum {
                lot.side = (0..count).min_by_key(|&fold| (own[fold], sizes[fold])).expect("there are folds");
                own[lot.side] += lot.cases.len();
                sizes[lot.side] += lot.cases.len();
            }
        }
        let mut lots: Vec<Lot> = strata.into_iter().flatten().collect();
        spread_classes(&mut lots, 0..count, false);
        lots
    }

    fn lot(&self, cases: Unit) -> Lot {
        let extents = cases.iter().flat_map(|&case| &self.dataset.prepared(case).extents);
        Lot { classes: extents.map(|extent| extent.class).collect(), cases, side: 0, last_side: usize::MAX }
    }

    /// The lots by their rarest class, each stratum in an order that depends on the seed and the names alone.
    fn strata(&self, mut lots: Vec<Lot>) -> Vec<Vec<Lot>> {
        lots.sort_by_cached_key(|lot| stable_hash(&(self.seed, &self.dataset.cases()[lot.cases[0]].name)));
        let (counts, mut strata) = (class_counts(&lots), BTreeMap::<_, Vec<Lot>>::new());
        for lot in lots {
            let rarest = lot.classes.iter().map(|&class| (counts[usize::from(class)], class)).min();
            strata.entry(rarest).or_default().push(lot);
        }
        strata.into_values().collect()
    }
}

fn class_counts<'a>(lots: impl IntoIterator<Item = &'a Lot>) -> [usize; 256] {
    let mut counts = [0; 256];
    lots.into_iter().flat_map(|lot| &lot.classes).for_each(|&class| counts[usize::from(class)] += 1);
    counts
}

/// Takes the test cases from the end of `lots`, and then the validation cases.
fn hold_out(lots: &mut [Lot], shares: [u32; 3]) {
    let cases = lots.iter().map(|lot| lot.cases.len()).sum::<usize>() as f64;
    let (parts, mut left) = (shares.map(f64::from).iter().sum::<f64>(), lots.len());
    // Validation gets its one patient before the test does.
    let sides = [(Subset::Test as usize, 1 + usize::from(shares[1] > 0)), (Subset::Val as usize, 1)];
    for (side, reserved) in sides.into_iter().filter(|&(side, _)| shares[side] > 0) {
        let (wanted, mut taken) = (cases * f64::from(shares[side]) / parts, 0);
        let is_free = |lot: &&mut Lot| lot.side == 0 && side <= lot.last_side;
        for lot in lots.iter_mut().rev().filter(is_free) {
            if left > reserved && taken as f64 + lot.cases.len() as f64 / 2.0 <= wanted {
                (lot.side, taken, left) = (side, taken + lot.cases.len(), left - 1);
            }
        }
        let smallest = lots.iter_mut().rev().filter(is_free).min_by_key(|lot| lot.cases.len());
        if let Some(lot) = smallest.filter(|_| taken == 0 && left > reserved) {
            (lot.side, left) = (side, left - 1);
        }
    }
}

/// Trades lots until each of `sides` has each class, as far as there are enough. Where there are not and the sides are
/// `ranked`, an earlier one takes from a later one.
fn spread_classes(lots: &mut [Lot], sides: impl Iterator<Item = usize> + Clone, ranked: bool) {
    let totals = class_counts(&*lots);
    let mut classes: Vec<u8> = (0..=u8::MAX).filter(|&class| totals[usize::from(class)] > 0).collect();
    classes.sort_by_key(|&class| totals[usize::from(class)]);
    let count = |lots: &[Lot], side: usize| class_counts(lots.iter().filter(|lot| lot.side == side));
    let mut counts: BTreeMap<usize, _> = sides.clone().map(|side| (side, count(lots, side))).collect();
    let is_spare = |lot: &Lot, counts: &[usize; 256]| lot.classes.iter().all(|&class| counts[usize::from(class)] > 1);
    for (side, &class) in sides.flat_map(|side| classes.iter().map(move |class| (side, class))) {
        if counts[&side][usize::from(class)] > 0 {
            continue;
        }
        let offers = lots.iter().enumerate().filter(|(_, lot)| lot.classes.contains(&class) && side <= lot.last_side);
        let offers =
            offers.map(|(at, lot)| (!is_spare(lot, &counts[&lot.side]), lot.cases.len(), Reverse(at), lot.side));
        let Some((_, size, Reverse(taken), giver)) =
            offers.filter(|&(needed, _, _, giver)| !needed || ranked && side < giver).min()
        else {
            continue;
        };
        lots[taken].side = side;
        let own = count(lots, side);
        let fits = |lot: &&mut Lot| lot.side == side && giver <= lot.last_side && lot.cases.len() < 2 * size;
        let returns = lots.iter_mut().rev().filter(fits).filter(|lot| is_spare(lot, &own));
        if let Some(lot) = returns.min_by_key(|lot| lot.cases.len().abs_diff(size)) {
            lot.side = giver;
        }
        counts.extend([side, giver].map(|side| (side, count(lots, side))));
    }
}
