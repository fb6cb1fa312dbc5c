//! What else lies in a folder of predictions, or would be harmed by them.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use crate::atomic;
use crate::data::{Classes, Names, Source, case_keys, mask_keys, stem};

const CLASSES: &str = ".d2hu-classes.json";

/// Whether there is one class, with a value that files of 1, 8 or 16 bits give to "yes".
pub(super) fn is_yes(classes: &Classes) -> bool {
    classes.count() == 1
        && classes.foreground[0].value.as_number().is_some_and(|value| [1, 255, 65535].contains(&value))
}

/// Notes the names of the classes beside the masks, so that `eval` can match them with a truth that numbers them
/// differently.
pub(super) fn note_classes(out: &Path, classes: &Classes) -> Result<()> {
    let (path, names) = (out.join(CLASSES), classes.names());
    match (names.is_empty(), path.exists()) {
        (true, false) => Ok(()),
        _ => atomic::write(&path, serde_json::to_vec(&Vec::from_iter(names))?),
    }
}

/// What [`note_classes`] wrote for the masks at `path`, a file or a folder.
pub(super) fn noted_classes(path: &Path) -> Result<Names> {
    let path = if path.is_dir() { path.join(CLASSES) } else { path.with_file_name(CLASSES) };
    if !path.exists() {
        return Ok(Names::new());
    }
    let read = || anyhow::Ok(serde_json::from_slice::<Vec<_>>(&fs::read(&path)?)?.into_iter().collect());
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// Refuses a folder that holds masks of these scans under other file names than the results will have. Later commands
/// would join the two, and take the result for the truth. `is_own` knows the inputs and the results.
pub(super) fn refuse_other_masks(out: &Path, jobs: &[(Source, String)], is_own: impl Fn(&Path) -> bool) -> Result<()> {
    let mut folders = HashMap::<PathBuf, HashMap<String, &Source>>::new();
    for (source, name) in jobs {
        let (folder, name) = name.rsplit_once('/').unwrap_or(("", name));
        folders.entry(out.join(folder)).or_default().extend(case_keys(name).into_iter().map(|key| (key, source)));
    }
    let mut found = Vec::new();
    for (folder, scans) in &folders {
        let files = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
        let is_scan = |path: &PathBuf| path.file_name().is_some_and(|name| *name != *stem(path)) && !is_own(path);
        let with_scan = |path: PathBuf| Some((*mask_keys(&stem(&path)).iter().find_map(|key| scans.get(key))?, path));
        found.extend(files.filter(is_scan).filter_map(with_scan));
    }
    if let Some((scan, mask)) = found.iter().min_by_key(|(_, mask)| mask) {
        bail!(other_mask(mask, scan.path()));
    }
    Ok(())
}

pub(super) fn other_mask(mask: &Path, scan: &Path) -> String {
    format!(
        "{} may be the true mask of {}, and a prediction beside it would later be joined with it; choose another --out",
        mask.display(),
        scan.display()
    )
}

/// Refuses an input that has one more `_0000`, `_0001` file than the model has channels.
pub(super) fn refuse_more_channels(source: &Source, channel_files: usize) -> Result<()> {
    let (file, own) = (source.path().file_name().unwrap_or_default().to_string_lossy(), stem(source.path()));
    let Some((case, number)) = own.rsplit_once("_00").filter(|_| channel_files > 0) else { return Ok(()) };
    let sibling = |at: usize| source.path().with_file_name(format!("{case}_{at:04}{}", &file[own.len()..]));
    let numbers: HashSet<_> = [0, channel_files].into_iter().filter(|&at| sibling(at).exists()).collect();
    if number.len() == 2 && numbers.len() == 2 {
        let wanted = crate::messages::counted(channel_files, "channel");
        bail!("{} is one more channel of it, and the model was trained on {wanted}", sibling(channel_files).display());
    }
    Ok(())
}

/// Whether no other file could be written either.
pub(super) fn is_disk_full(error: &anyhow::Error) -> bool {
    error.chain().any(|cause| {
        // The PNG encoder does not list its cause.
        let io = match cause.downcast_ref() {
            Some(png::EncodingError::IoError(io)) => Some(io),
            _ => cause.downcast_ref::<std::io::Error>(),
        };
        io.is_some_and(|io| matches!(io.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_disk_is_known_through_any_writer() {
        let full = || std::io::Error::from(ErrorKind::StorageFull);
        for error in [anyhow::Error::from(full()), png::EncodingError::from(full()).into()] {
            assert!(is_disk_full(&error.context("cannot write a.png")));
        }
        assert!(!is_disk_full(&std::io::Error::from(ErrorKind::PermissionDenied).into()));
    }
}
