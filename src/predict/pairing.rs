//! Finds each case's file, such as its prediction, by its name.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Result, bail, ensure};

use super::files::is_extra;
use crate::data::{Source, find_scans};

/// What tools add to a case's name to say what a file is, after `_`, `-` or `.`.
const ENDINGS: [&str; 12] =
    ["mask", "segmentation", "seg", "label", "labels", "gt", "truth", "pred", "prediction", "predicted", "fov", "0000"];

pub fn masks_at(path: &Path) -> Result<Vec<Source>> {
    let masks = find_scans(path, 0)?;
    ensure!(!masks.is_empty(), "{} holds no mask in a format that can be read", path.display());
    if let Some(series) = masks.iter().find(|mask| mask.paths.len() > 1) {
        bail!("{} is part of a DICOM series, which cannot be scored; save the masks as NIfTI", series.path().display());
    }
    Ok(masks)
}

/// For each of `names`: the file of that name, or else the only one with the same [`key`]. `kind` says what the files are.
pub fn by_name<'a>(names: &[String], files: &'a [Source], kind: &str) -> Result<Vec<Option<&'a Source>>> {
    let (by_name, cases) = (index(files, |file| file.name.clone()), index(names, String::clone));
    // `predict` writes overlays and probabilities under the mask's name, in subfolders.
    let unclaimed: Vec<&Source> =
        files.iter().filter(|file| !cases.contains_key(&file.name) && !is_extra(&file.name)).collect();
    let (by_key, case_keys) = (index(&unclaimed, |file| key(&file.name)), index(names, |name| key(name)));
    let find = |name: &String| {
        ensure!(cases[name].len() == 1, "the truth has several files named {name}; keep one");
        let similar: Vec<&Source> = by_key.get(&key(name)).into_iter().flatten().take(2).map(|file| **file).collect();
        match by_name.get(name).unwrap_or(&similar)[..] {
            [] => Ok(None),
            [file] if file.name == *name || case_keys[&key(name)].len() == 1 => Ok(Some(file)),
            [file] => bail!("{} could be the {kind} of several cases; name it {name}", file.path().display()),
            [a, b, ..] => {
                bail!("{} and {} could both be the {kind} of {name}; keep one", a.path().display(), b.path().display())
            }
        }
    };
    names.iter().map(find).collect()
}

fn index<T>(items: &[T], key: impl Fn(&T) -> String) -> HashMap<String, Vec<&T>> {
    let mut index = HashMap::<String, Vec<&T>>::new();
    items.iter().for_each(|item| index.entry(key(item)).or_default().push(item));
    index
}

/// A name without its folders, its letter case, and an ending such as `_mask`.
fn key(name: &str) -> String {
    let name = name.rsplit('/').next().unwrap_or(name).to_lowercase();
    let split = name.rsplit_once(['_', '-', '.']).filter(|(_, ending)| ENDINGS.contains(ending));
    split.map_or(&*name, |(start, _)| start).to_owned()
}
