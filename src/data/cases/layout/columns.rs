//! Notices where a table seems to know the patients, and cannot be followed as it is.

use std::collections::HashMap;
use std::path::PathBuf;

use crate::data::formats::simplified;

/// With fewer values, a column names kinds of case unless its groups are small.
const MANY_VALUES: usize = 10;

/// Questions for whoever starts a new run. A run that has its split already is not asked.
#[derive(Default)]
pub struct PatientDoubts {
    /// The question about a patient column that leaves some cases out.
    pub gaps: Option<String>,
    pub unused: Vec<IdColumn>,
}

/// A column that is not used, and whose values repeat as patients' IDs do.
pub struct IdColumn {
    pub table: String,
    pub heading: String,
    /// Whether it is clearly an ID of something. Otherwise it may be, say, the age of patients who are known already.
    pub coded: bool,
    /// Each image's cell.
    pub values: Vec<(PathBuf, String)>,
}

impl IdColumn {
    /// `values` are the filled cells, in the order of the rows.
    pub fn recognize(table: &str, heading: &str, values: Vec<(PathBuf, String)>) -> Option<Self> {
        let mut uses = HashMap::<&str, usize>::new();
        values.iter().for_each(|(_, value)| *uses.entry(value).or_default() += 1);
        let (distinct, repeated) = (uses.len(), uses.values().filter(|&&count| count > 1).count());
        let all = |test: fn(&str) -> bool| uses.keys().all(|value| test(value));
        // Pandas writes whole numbers with `.0` once a column has a gap.
        let fraction = |value: &&str| value.replace(',', ".").parse::<f64>().is_ok_and(|number| number.fract() != 0.0);
        if distinct < 3 || repeated == 0 || uses.keys().any(fraction) {
            return None;
        }
        let (many, small_groups) = (distinct >= MANY_VALUES, distinct * distinct >= values.len());
        let is_code = |value: &str| {
            let digits = value.matches(char::is_numeric).count();
            // Not a quantity with its unit, a size such as `512x512` or a date.
            digits > 0 && value.starts_with(char::is_alphabetic) || digits >= 5 && digits == value.len() || digits > 16
        };
        let coded =
            (many || small_groups) && (simplified(heading).ends_with("id") || all(is_code) && 4 * repeated >= distinct);

        // A patient's rows follow each other, in the table or by the names of the files. Equal ages and sizes do not.
        let mut by_file: Vec<_> = values.iter().collect();
        by_file.sort();
        let runs = |rows: &[&(PathBuf, String)]| rows.chunk_by(|a, b| a.1 == b.1).count();
        let adjacent = 4 * runs(&by_file).min(runs(&Vec::from_iter(&values))) <= 5 * distinct;
        let words = all(|value| !value.contains(char::is_numeric));
        let plain =
            2 * repeated >= distinct && (small_groups && adjacent || many && (adjacent || words && small_groups));
        // A few words, such as diagnoses, are often sorted too.
        let plain = plain && distinct >= MANY_VALUES / 2;
        (coded || plain).then(|| Self { table: table.into(), heading: heading.into(), coded, values })
    }
}
