//! Finds each case's patient, so that a split can keep a patient on one side.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;
use regex_lite::Regex;

use super::names::is_side;
use super::pairs::Pair;
use crate::data::cases::options::DataOptions;
use crate::data::formats::{Format, dicom};

/// Names that give their patient away: `patient001_frame01`, `sub-07/...`, or `case0005_slice012` with its volume.
const PATIENT: &str = r"(?i)(?:^|[^a-z])(?:patient|subject|sub)[-_ ]?0*(\d+)";
const SLICE: &str = r"(?i)[-_ /](?:slice|frame)[-_ ]?\d+$";
/// A part of something larger: `case3_017`, `Smith_slice4_x`.
const PART: &str =
    r"(?i)^((?:.*[^a-z])?(?:case|volume|vol|video|sequence|seq)[-_ ]?\d+)[-_ ].*\d|^(.*[^/])[-_ ]slice[-_ ]?\d";
/// One of a patient's two eyes, or other paired organs: `Image_01L`, `10_left`.
const SIDE: &str = r"(?i)\d([-_ ]?(?:l|r|left|right|od|os))$";
/// Numbered folders that hold many patients.
const COLLECTION: &str =
    r"(?i)^(?:fold|part|batch|set|split|stage|class|grade|type|site|cent(?:er|re)|task|dataset)[-_ ]?\d";
/// Fewer groups than this could not fill a split, and are more likely kinds of case than patients.
const LEAST_GROUPS: usize = 3;
/// Words alone, as in `benign_7`, name kinds of case until there are this many.
const LEAST_NAMED_GROUPS: usize = 10;

/// Call this while the names are still whole paths. `has_column` is whether a table has given the groups.
pub fn assign(options: &DataOptions, has_column: bool, pairs: &mut [Pair]) -> Result<()> {
    let Some(pattern) = options.group.as_deref().filter(|_| !has_column) else {
        guess(has_column, pairs);
        if !has_column {
            guess_by_start(pairs);
            follow_patient_ids(pairs);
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

/// Takes DICOM's PatientID, unless an anonymizer has given everyone the same. What the names said is then only likely.
fn follow_patient_ids(pairs: &mut [Pair]) {
    let id = |path: &Path| (Format::of(path)? == Format::Dicom).then(|| dicom::patient_of(path))?;
    let ids: Vec<Option<String>> = pairs.par_iter().map(|pair| id(pair.image.path())).collect();
    if ids.iter().flatten().collect::<HashSet<_>>().len() > 1 {
        for (pair, id) in pairs.iter_mut().zip(ids).filter(|(_, id)| id.is_some()) {
            pair.likely_group = std::mem::replace(&mut pair.group, id).or(pair.likely_group.take());
        }
    }
}

/// Finds patients by the names of files and folders. A table's word stands, but one patient may have several series.
fn guess(has_column: bool, pairs: &mut [Pair]) {
    let [patient, slice, part, collection] =
        [PATIENT, SLICE, PART, COLLECTION].map(|pattern| Regex::new(pattern).expect("the pattern is valid"));
    let names: Vec<String> = pairs.iter().map(|pair| pair.image.name.clone()).collect();
    let numbered_folder = |name: &str, depth: usize| {
        let end = name.match_indices('/').nth(depth)?.0;
        let folder = name[..end].rsplit('/').next()?;
        (folder.contains(char::is_numeric) && !collection.is_match(folder) && !is_side(folder)).then_some(end)
    };
    let deepest = names.iter().map(|name| name.matches('/').count()).max().unwrap_or(0);
    let folders = (0..deepest).find_map(|depth| prefixes(&names, |name| numbered_folder(name, depth)));
    let wholes = prefixes(&names, |name| Some(part.captures(name)?.iter().skip(1).flatten().next()?.end()));

    for (at, (pair, name)) in pairs.iter_mut().zip(&names).enumerate() {
        if has_column && pair.group.is_some() {
            continue;
        }
        let volume = slice.find(name).map(|found| &name[..found.start()]);
        // The folder is left out, or a volume's slices in `train/` and in `test/` would not be seen to be one.
        let volume =
            volume.and_then(|volume| volume.rsplit('/').next()).filter(|stem| stem.ends_with(char::is_numeric));
        let own = |all: &Option<Vec<Option<&str>>>| all.as_ref()?[at].map(str::to_owned);
        let named = patient.captures(name).map(|found| format!("patient {}", &found[1]));
        // In `P1/t2_slice3`, the folder says more than the volume does.
        let outranked = own(&folders).is_some_and(|folder| folder.rsplit('/').next() != volume);
        let volume = volume.filter(|_| pair.group.is_none() && !outranked).map(str::to_owned);
        pair.group = named.or(volume).or(own(&folders)).or(pair.group.take()).or(own(&wholes));
    }
    let sliced: HashSet<String> = pairs.iter().filter_map(|pair| pair.group.clone()).collect();
    for pair in pairs.iter_mut().filter(|pair| pair.group.is_none()) {
        pair.group = pair.image.name.rsplit('/').next().filter(|stem| sliced.contains(*stem)).map(str::to_owned);
    }
}

/// Takes names such as `12_034` or `smith_034` for a patient and a number. The shortest start that makes enough groups
/// is the patient, so `liver_12_034` and `12_034_tile5` are both of patient 12. Failing that, names that differ only in
/// their side are of one patient.
fn guess_by_start(pairs: &mut [Pair]) {
    let mut open: Vec<&mut Pair> = pairs.iter_mut().filter(|pair| pair.group.is_none()).collect();
    let stems: Vec<String> = open.iter().map(|pair| pair.image.name.rsplit('/').take(1).collect()).collect();
    let ends = |stem: &str| {
        let before_number = &stem[..stem.rfind(char::is_numeric).unwrap_or(0)];
        before_number.match_indices(['_', '-', ' ']).map(|(at, _)| at).collect::<Vec<_>>()
    };
    let starts_at = |depth: usize| {
        let end = |stem: &str| ends(stem).get(depth).copied();
        let numbered = prefixes(&stems, |stem| end(stem).filter(|&end| stem[..end].contains(char::is_numeric)));
        numbered.or_else(|| prefixes(&stems, end).filter(|starts| count_repeated(starts) >= LEAST_NAMED_GROUPS))
    };
    let deepest = stems.iter().map(|stem| ends(stem).len()).max().unwrap_or(0);
    let side = Regex::new(SIDE).expect("the pattern is valid");
    let paired =
        prefixes(&stems, |stem| Some(side.captures(stem)?.get(1)?.start())).filter(|starts| count_repeated(starts) > 0);
    for (pair, start) in open.iter_mut().zip((0..deepest).find_map(starts_at).or(paired).unwrap_or_default()) {
        pair.likely_group = start.map(str::to_owned);
    }
}

fn count_repeated(starts: &[Option<&str>]) -> usize {
    let mut uses = HashMap::<&str, usize>::new();
    starts.iter().flatten().for_each(|start| *uses.entry(start).or_default() += 1);
    uses.values().filter(|&&count| count > 1).count()
}

/// Each name up to its `end`, if that makes enough groups.
fn prefixes(names: &[String], end: impl Fn(&str) -> Option<usize>) -> Option<Vec<Option<&str>>> {
    let prefixes: Vec<_> = names.iter().map(|name| Some(&name[..end(name)?])).collect();
    (prefixes.iter().flatten().collect::<HashSet<_>>().len() >= LEAST_GROUPS).then_some(prefixes)
}
