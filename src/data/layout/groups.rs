//! Finds each case's patient, so that a split can keep a patient on one side.

use anyhow::{Context, Result, ensure};
use regex_lite::Regex;

use super::Pair;
use crate::data::options::DataOptions;

/// Names that give their patient away: `patient001_frame01`, `sub-07/...`, or `case0005_slice012` with its volume.
const PATIENT: &str = r"(?i)(?:^|[^a-z])(?:patient|subject|sub)[-_ ]?0*(\d+)";
const SLICE: &str = r"(?i)[-_ /](?:slice|frame)[-_ ]?\d+$";

/// Call this while the names are still whole paths. `has_column` is whether a table has given the groups.
pub fn assign(options: &DataOptions, has_column: bool, pairs: &mut [Pair]) -> Result<()> {
    let Some(pattern) = options.group.as_deref().filter(|_| !has_column) else {
        let [patient, slice] = [PATIENT, SLICE].map(|pattern| Regex::new(pattern).expect("the pattern is valid"));
        for pair in pairs.iter_mut().filter(|pair| pair.group.is_none()) {
            let name = &pair.image.name;
            let volume = slice.find(name).map(|found| &name[..found.start()]);
            // The folder is left out, or a volume's slices in `train/` and in `test/` would not be seen to be one.
            let volume =
                volume.and_then(|volume| volume.rsplit('/').next()).filter(|stem| stem.ends_with(char::is_numeric));
            pair.group =
                patient.captures(name).map(|found| format!("patient {}", &found[1])).or(volume.map(str::to_owned));
        }
        let sliced: std::collections::HashSet<String> = pairs.iter().filter_map(|pair| pair.group.clone()).collect();
        for pair in pairs.iter_mut().filter(|pair| pair.group.is_none()) {
            pair.group = pair.image.name.rsplit('/').next().filter(|stem| sliced.contains(*stem)).map(str::to_owned);
        }
        return Ok(());
    };
    let regex = Regex::new(pattern)
        .with_context(|| format!("--group {pattern} is neither a column nor a regular expression"))?;
    let mut unmatched = Vec::new();
    for pair in pairs.iter_mut() {
        // A pattern is written for the file's name, or else for its path.
        let name = &pair.image.name;
        let found = name.rsplit('/').next().and_then(|stem| regex.captures(stem)).or_else(|| regex.captures(name));
        pair.group = found.and_then(|found| found.get(1).or(found.get(0))).map(|part| part.as_str().to_owned());
        unmatched.extend(pair.group.is_none().then(|| name.clone()));
    }
    let (count, examples) = (unmatched.len(), unmatched[..unmatched.len().min(3)].join(", "));
    ensure!(
        count == 0,
        "--group {pattern} is no column of a manifest, and does not match {count} cases, such as {examples}"
    );
    Ok(())
}
