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
pub mod pairs;

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use regex_lite::Regex;

use super::options::DataOptions;
use super::source::{list_files, relative};
use super::subset::Subset;
use crate::data::formats;
use crate::data::formats::composed;
pub use names::{case_keys, mask_keys};
pub use nnunet::declared_labels;
pub use pairing::masks_among;
use pairs::{Layout, NoPairs, Pair};

/// `path` is `folder` itself, or a manifest in it.
pub(crate) fn discover(path: &Path, folder: &Path, options: &DataOptions) -> Result<Layout> {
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
    Ok(Layout { tables: sheets.into_tables(), ..layout })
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
