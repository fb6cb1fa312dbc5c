//! Finds which files are images, which are masks, and which belong together. No pixel is read here.
//!
//! A [`manifest`] lists the pairs. Without one, [`pairing`] finds them by the [`names`] of files and folders. Then
//! [`nnunet`] adds what such a folder says of itself, and [`groups`] finds the patients.

mod columns;
mod groups;
mod manifest;
mod names;
mod nnunet;
mod pairing;

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use regex_lite::Regex;
use serde::Serialize;

pub use names::{case_keys, mask_keys};
pub use nnunet::declared_labels;
pub use pairing::masks_among;

use super::formats;
use super::intensity::Modality;
use super::labels::LabelOptions;
use super::labels::legend::names_file;
use super::options::DataOptions;
use super::source::{Source, composed, list_files, relative};
use super::split::Subset;

/// A file that is not part of any case.
#[derive(Clone, Debug, Serialize)]
pub struct LeftOut {
    /// Its path inside the dataset's folder.
    pub file: String,
    pub reason: String,
}

impl fmt::Display for LeftOut {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}: {}", self.file, self.reason)
    }
}

/// The error for a path that is no dataset at all, as opposed to a dataset with a fault.
#[derive(Debug)]
pub struct NoPairs(String);

impl fmt::Display for NoPairs {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for NoPairs {}

pub(super) struct MaskFile {
    pub path: PathBuf,
    /// The class of all its foreground, where each kind of mask is a class.
    pub class: Option<u8>,
}

/// An image and its masks. The image's name is the case's.
pub(super) struct Pair {
    pub image: Source,
    pub masks: Vec<MaskFile>,
    /// The patient.
    pub group: Option<String>,
    /// Failing that, what its name suggests. It shapes a new split, but is too weak a ground to refuse a given one.
    pub likely_group: Option<String>,
    /// Its side of the dataset's own split.
    pub subset: Option<Subset>,
}

impl Pair {
    /// Every file that is read for it.
    pub fn files(&self) -> impl Iterator<Item = PathBuf> {
        let files = |path: &PathBuf| [Some(path.clone()), formats::data_file(path), names_file(path)];
        let masks = self.masks.iter().flat_map(move |mask| files(&mask.path));
        self.image.files().into_iter().chain(masks.flatten())
    }
}

#[derive(Default)]
pub(super) struct Layout {
    /// Completes "1000 pictures, ...".
    pub description: String,
    /// Sorted by name.
    pub pairs: Vec<Pair>,
    pub left_out: Vec<LeftOut>,
    /// The dataset's own splits: for each fold, the subset of each pair.
    pub splits: Vec<Vec<Option<Subset>>>,
    pub patient_doubts: columns::PatientDoubts,
    /// What the dataset's own description says of its labels and channels.
    pub labels: LabelOptions,
    pub modalities: Vec<Modality>,
    pub channel_files: usize,
    /// The names of the classes, where each kind of mask is one.
    pub class_per_mask: Vec<String>,
}

impl Layout {
    fn leave_out(&mut self, folder: &Path, path: &Path, reason: impl Into<String>) {
        self.left_out.push(LeftOut { file: relative(path, folder), reason: reason.into() });
    }
}

/// `path` is `folder` itself, or a manifest in it.
pub(super) fn discover(path: &Path, folder: &Path, options: &DataOptions) -> Result<Layout> {
    let mut layout = Layout::default();
    let exclude =
        options.exclude.as_deref().map(Regex::new).transpose().context("--exclude is not a regular expression")?;
    let excluded = |path: &Path| exclude.as_ref().is_some_and(|pattern| pattern.is_match(&relative(path, folder)));
    // A manifest that is named may lie in a folder of much else, which is then no business of ours.
    let files = if path == folder { list_files(folder)? } else { vec![path.to_owned()] };
    let (unwanted, files): (Vec<_>, Vec<_>) = files.into_iter().partition(|path| excluded(path));
    unwanted.iter().for_each(|path| layout.leave_out(folder, path, "it matches --exclude"));

    let sheets = manifest::Sheets::find(&files, folder, path != folder, options)?;
    if sheets.list_masks() {
        sheets.add_pairs(folder, &excluded, &mut layout)?;
    } else {
        pairing::add_pairs(&files, folder, options, &mut layout)?;
        sheets.annotate(folder, &mut layout)?;
    }
    note_unused(&files, folder, &sheets, &mut layout);
    if layout.pairs.is_empty() {
        let examples: String = layout.left_out.iter().take(5).map(|file| format!("\n  {file}")).collect();
        bail!(NoPairs(format!(
            "{} holds no image with a mask. Put them in images/ and masks/ under equal names, name the masks' folder or \
             suffix with --masks, or list them in a manifest.csv with the columns image and mask{examples}",
            path.display()
        )));
    }

    layout.patient_doubts = sheets.patient_doubts(folder, &layout.pairs, options);
    groups::assign(options, sheets.has_group_column(), &mut layout.pairs)?;
    shorten_names(&mut layout.pairs, folder);
    layout.pairs.sort_by(|a, b| a.image.name.cmp(&b.image.name));
    let subsets: Vec<_> = layout.pairs.iter().map(|pair| Some(pair.subset.unwrap_or(Subset::Train))).collect();
    // A folder that is called `train` or `test` as a whole is no split.
    if subsets.iter().any(|subset| *subset != subsets[0]) {
        layout.splits.push(subsets);
    }
    nnunet::describe(folder, &mut layout)?;
    layout.left_out.sort_by(|a, b| a.file.cmp(&b.file));
    layout.left_out.dedup_by(|a, b| a.file == b.file);
    Ok(layout)
}

/// Lists the files that nothing has accounted for, other than notes and settings.
fn note_unused(files: &[PathBuf], folder: &Path, sheets: &manifest::Sheets, layout: &mut Layout) {
    const NOTES: [&str; 11] = ["csv", "tsv", "json", "toml", "txt", "md", "pdf", "xlsx", "yaml", "yml", "html"];
    let used: HashSet<PathBuf> = layout.pairs.iter().flat_map(Pair::files).collect();
    let listed: HashSet<PathBuf> = layout.left_out.iter().map(|left| folder.join(&left.file)).collect();
    for path in files.iter().filter(|path| !used.contains(*path) && !listed.contains(*path)) {
        let ending = path.extension().map(|ending| ending.to_string_lossy().to_lowercase());
        match formats::Format::of(path) {
            Some(_) if sheets.list_masks() => {
                layout.leave_out(folder, path, format!("it is not in {}", sheets.names()))
            }
            None if ending.is_some_and(|ending| !NOTES.contains(&ending.as_str())) => {
                layout.leave_out(folder, path, "its format is unknown");
            }
            _ => {}
        }
    }
}

/// Takes from each name the folders that say nothing: those that all share, and those called `images` or the like.
fn shorten_names(pairs: &mut [Pair], folder: &Path) {
    let shared = names::shared_folders(pairs.iter().map(|pair| pair.image.name.as_str()));
    let short: Vec<String> = pairs.iter().map(|pair| names::case_name(&pair.image.name, shared)).collect();
    let mut uses = HashMap::<&str, usize>::new();
    short.iter().for_each(|name| *uses.entry(name).or_default() += 1);
    for (pair, name) in pairs.iter_mut().zip(&short) {
        pair.image.name =
            if uses[name.as_str()] == 1 { name.clone() } else { composed(&relative(pair.image.path(), folder)) };
    }
}
