//! Notices masks whose values number the objects of one class, such as cells, and are no classes.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::census::Census;
use super::{Classes, LabelOptions};

/// With fewer values, classes that only some cases have look just like a count.
const LEAST_COUNT: usize = 5;
/// So many values that each occur in one file are no classes that could be learned.
const LEAST_SERIALS: usize = 16;

/// How the masks that are not empty number what they hold.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Numberings {
    masks: u64,
    /// Those that count from 1 with few gaps, by their highest value.
    counting: BTreeMap<i32, u64>,
}

impl Numberings {
    /// Of one mask, from its values other than 0 in rising order.
    pub fn of(values: &[i32]) -> Self {
        let counts = values.last().filter(|&&highest| 3 * values.len() as i64 >= 2 * i64::from(highest));
        Self { masks: (!values.is_empty()).into(), counting: counts.map(|&highest| (highest, 1)).into_iter().collect() }
    }

    pub fn add(&mut self, other: &Self) {
        self.masks += other.masks;
        other.counting.iter().for_each(|(&highest, masks)| *self.counting.entry(highest).or_default() += masks);
    }

    /// Organs end at the same value in most cases, and a count of cells ends anywhere.
    fn are_counts(&self) -> bool {
        let (counting, ends) = (self.counting.values().sum::<u64>(), self.counting.len() as u64);
        let Some((&highest, &at_highest)) = self.counting.last_key_value() else { return false };
        let varied = ends >= 4 || ends == self.masks && ends > 1 && highest >= LEAST_SERIALS as i32;
        5 * counting >= 4 * self.masks && varied && at_highest <= (counting / 3).max(1)
    }
}

/// The question to ask, unless the user or the dataset has said what the classes are.
pub fn question(census: &Census, classes: &Classes, options: &LabelOptions) -> Option<String> {
    let unnamed = classes.foreground.iter().all(|class| class.name == class.value.to_string());
    if options.rule.is_some() || !options.foreground.is_empty() || !unnamed || classes.count() < LEAST_COUNT {
        return None;
    }
    let tallies = || classes.foreground.iter().filter_map(|class| census.others.get(&class.value));
    let serials = tallies().filter(|tally| tally.masks == 1).count();
    let sign = if census.numberings.are_counts() {
        "each mask counts from 1 up to a number of its own"
    } else if census.numberings.masks > 2 && serials >= LEAST_SERIALS && 3 * serials >= 2 * classes.count() {
        "most of them occur in one mask only"
    } else {
        return None;
    };
    Some(format!(
        "the masks' {} values seem to number instances, such as cells: {sign}, as in {}. Give --labels nonzero if they \
         are all of one class, or --labels exact if each value is a class",
        classes.count(),
        tallies().next_back()?.example
    ))
}
