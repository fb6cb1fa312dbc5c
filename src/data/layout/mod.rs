//! Finds which files are images, which are masks, and which belong together. No pixel is read here.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use super::intensity::Modality;
use super::labels::LabelOptions;
use super::options::DataOptions;
use super::source::{Source, find_scans, stem};
use super::split::Subset;
use super::table::Table;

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
    /// What the dataset's own description says of its labels and channels.
    pub labels: LabelOptions,
    pub modalities: Vec<Modality>,
    pub channel_files: usize,
    /// The names of the classes, where each kind of mask is one.
    pub class_per_mask: Vec<String>,
}

pub(super) fn discover(path: &Path, _options: &DataOptions) -> Result<Layout> {
    let mut layout = Layout { description: "in images/ and masks/".into(), ..Layout::default() };
    let masks = find_scans(&path.join("masks"), 0)?;
    for image in find_scans(&path.join("images"), 0)? {
        match masks.binary_search_by(|mask| mask.name.cmp(&image.name)) {
            Ok(at) => layout.pairs.push(Pair {
                image,
                masks: vec![MaskFile { path: masks[at].path().into(), class: None }],
                group: None,
            }),
            Err(_) => layout.left_out.push(LeftOut { file: image.name, reason: "it has no mask".into() }),
        }
    }
    ensure!(!layout.pairs.is_empty(), "{} holds no image with a mask", path.display());
    if path.join("split.csv").is_file() {
        let table = Table::read(&path.join("split.csv"), |cell| cell == "split")?;
        let (image, split) =
            table.column(&["image"]).zip(table.column(&["split"])).context("split.csv needs image and split")?;
        let mut subsets = vec![None; layout.pairs.len()];
        for row in &table.rows {
            if let Ok(at) = layout.pairs.binary_search_by(|pair| pair.image.name.cmp(&stem(row.cell(image).as_ref()))) {
                subsets[at] = Some(row.subset(split)?);
            }
        }
        layout.splits.push(subsets);
    }
    Ok(layout)
}
