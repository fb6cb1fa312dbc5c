//! Notices masks whose values number the objects of one class, such as cells, and are no classes.

use super::census::{Census, Numberings};
use super::options::LabelOptions;
use crate::data::voxels::Classes;

/// With fewer values, classes that only some cases have look just like a count.
const LEAST_COUNT: usize = 5;
/// So many values that each occur in one file are no classes that could be learned.
const LEAST_SERIALS: usize = 16;

/// Organs end at the same value in most cases, and a count of cells ends anywhere.
fn are_counts(numberings: &Numberings) -> bool {
    let (counting, ends) = (numberings.counting.values().sum::<u64>(), numberings.counting.len() as u64);
    let Some((&highest, &at_highest)) = numberings.counting.last_key_value() else { return false };
    let varied = ends >= 4 || ends == numberings.masks && ends > 1 && highest >= LEAST_SERIALS as i32;
    5 * counting >= 4 * numberings.masks && varied && at_highest <= (counting / 3).max(1)
}

/// The question to ask, unless the user or the dataset has said what the classes are.
pub fn question(census: &Census, classes: &Classes, options: &LabelOptions) -> Option<String> {
    let unnamed = classes.foreground.iter().all(|class| class.name == class.value.to_string());
    if options.choose_classes() || !unnamed || classes.count() < LEAST_COUNT {
        return None;
    }
    let tallies = || classes.foreground.iter().filter_map(|class| census.others.get(&class.value));
    let serials = tallies().filter(|tally| tally.masks == 1).count();
    let sign = if are_counts(&census.numberings) {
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
