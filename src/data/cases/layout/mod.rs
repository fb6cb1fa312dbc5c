//! Finds which files are images, which are masks, and which belong together. No pixel is read here.
//!
//! A [`manifest`] lists the pairs. Without one, [`pairing`] finds them by the [`names`] of files and folders, or
//! [`annotated`] by what the annotations say. Then [`nnunet`] adds what such a folder says of itself, and [`groups`] finds the patients.

mod annotated;
mod columns;
mod drawings;
mod endings;
mod groups;
mod kinds;
mod manifest;
mod names;
mod nnunet;
mod pairing;
pub mod pairs;
mod references;

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use regex_lite::Regex;

use super::options::DataOptions;
use super::source::{Parts, Source, list_files, relative, scans_among};
use super::subset::Subset;
use crate::data::formats::{self, Format, composed, unescaped};
pub use names::{case_keys, mask_keys};
pub use nnunet::declared_labels;
pub use pairing::masks_among;
use pairs::{Layout, NoPairs, Pair};

/// The extensions of annotations that are not read: those of ImageJ, QuPath, ASAP, CVAT, Pascal VOC, MATLAB and meshes.
const OTHER_ANNOTATIONS: &[&str] = &["xml", "geojson", "roi", "qpdata", "ndpa", "mat", "stl", "vtk"];
const UNREAD_ANNOTATION: &str =
    "if it is an annotation, it is in a format that cannot be read; export it as masks, COCO JSON or DICOM SEG";

fn has_ending(path: &Path, endings: &[&str]) -> bool {
    path.extension().is_some_and(|own| endings.iter().any(|ending| own.eq_ignore_ascii_case(ending)))
}

/// `path` is `folder` itself, or a manifest in it.
pub(crate) fn discover(path: &Path, folder: &Path, options: &DataOptions) -> Result<Layout> {
    let (mut layout, options) = (Layout::default(), &nnunet::with_numbered_channels(options, folder)?);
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
        let sources = scans_among(&files, folder);
        // Annotations are often kept beside the masks that were made from them, and those may have been corrected.
        let may_be_annotated = |path: &PathBuf| has_ending(path, &["json", "csv", "tsv", "txt"]);
        if (files.iter().any(may_be_annotated) || sources.iter().any(|own| own.parts == Parts::Annotation))
            && masks_among(&sources).iter().all(|mask| mask.parts != Parts::File)
        {
            annotated::add_pairs(&files, &sources, folder, options, &mut layout)?;
        }
        if layout.pairs.is_empty() {
            pairing::add_pairs(sources, folder, options, &mut layout)?;
        }
        sheets.annotate(folder, &mut layout)?;
    }
    note_unused(&files, folder, &sheets, &mut layout);
    if layout.pairs.is_empty() {
        let examples: String = layout.left_out.iter().take(5).map(|file| format!("\n  {file}")).collect();
        let is_unread = |path: &&PathBuf| {
            has_ending(path, OTHER_ANNOTATIONS) || has_ending(path, &["json"]) && !path.ends_with("dataset.json")
        };
        let is_named = |path: &&PathBuf| {
            layout.left_out.iter().any(|own| own.reason != UNREAD_ANNOTATION && folder.join(&own.file) == **path)
        };
        let unread = files.iter().filter(is_unread).take(5).find(|path| !is_named(path));
        let unread =
            unread.map(|path| format!(". {}: {UNREAD_ANNOTATION}", relative(path, folder))).unwrap_or_default();
        bail!(NoPairs(format!(
            "{} holds no image with a mask. Put them in images/ and masks/ under equal names, name the masks' folder or \
             suffix with --masks, or list them in a manifest.csv with the columns image and mask{unread}{examples}",
            path.display()
        )));
    }

    choose_grid_channel(&mut layout);
    layout.patient_doubts = sheets.patient_doubts(folder, &layout.pairs, options);
    groups::assign(options, sheets.has_group_column(), &mut layout.pairs)?;
    if options.are_of_first_release() {
        layout.pairs.iter_mut().for_each(|pair| pair.image.name = name_in_first_release(&pair.image, folder));
    }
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

/// Where the channels of a case lie on different grids, they are brought to the one that the masks were drawn on.
fn choose_grid_channel(layout: &mut Layout) {
    /// The headers of this many cases are read for it.
    const SAMPLED: usize = 8;
    let fitting = |pair: &Pair| {
        let Parts::Channels(channels, _) = &pair.image.parts else { return None };
        let mask = formats::grid(&pair.masks[0].path)?;
        channels.iter().position(|own| {
            own.grid().is_some_and(|grid| mask.axes_onto(&grid).is_ok() || mask.lookup_from(&grid).is_some())
        })
    };
    // A case whose channels share a grid gives the first, and says nothing.
    layout.grid_channel = layout.pairs.iter().take(SAMPLED).filter_map(fitting).max().unwrap_or(0);
    layout.pairs.iter_mut().for_each(|pair| pair.image.set_grid_channel(layout.grid_channel));
}

/// Lists the files that nothing has accounted for, other than notes and settings.
fn note_unused(files: &[PathBuf], folder: &Path, sheets: &manifest::Sheets, layout: &mut Layout) {
    const NOTES: [&str; 12] =
        ["names", "csv", "tsv", "json", "toml", "txt", "md", "pdf", "xlsx", "yaml", "yml", "html"];
    let used: HashSet<PathBuf> = layout.pairs.iter().flat_map(Pair::files).collect();
    let listed: HashSet<PathBuf> = layout.left_out.iter().map(|left| folder.join(&left.file)).collect();
    for path in files.iter().filter(|path| !used.contains(*path) && !listed.contains(*path)) {
        match Format::of(path) {
            Some(_) if sheets.list_masks() => {
                layout.leave_out(folder, path, format!("it is not in {}", sheets.names()))
            }
            None if has_ending(path, OTHER_ANNOTATIONS) => layout.leave_out(folder, path, UNREAD_ANNOTATION),
            None if path.extension().is_some() && !has_ending(path, &NOTES) => {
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

/// A stopped run knows its cases by their names. Release 0.1.0 kept the `.ome` of `.ome.tif` in them, and had a
/// replacement character for bytes that are not UTF-8.
fn name_in_first_release(image: &Source, folder: &Path) -> String {
    let path = image.path();
    let ending = Format::by_path(path).map_or("", |(_, ending)| ending);
    let name =
        if ending.starts_with(".ome.") { relative(&path.with_extension(""), folder) } else { image.name.clone() };
    let bytes = if path.to_str().is_some() { name.into_bytes() } else { unescaped(&name) };
    composed(&String::from_utf8_lossy(&bytes))
}
