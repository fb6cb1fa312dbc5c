//! What is found in a folder: its pairs of image and masks, and the files that are left out.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Serialize;

use super::columns::PatientDoubts;
use crate::data::cases::labels::options::LabelOptions;
use crate::data::cases::labels::runs::{RawMask, names_file};
use crate::data::cases::options::DataOptions;
use crate::data::cases::source::{Source, relative};
use crate::data::cases::subset::Subset;
use crate::data::formats::annotations::Drawing;
use crate::data::formats::{self, Table, Wanted};
use crate::data::voxels::{Grid, Modality, Scan};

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
pub struct NoPairs(pub(super) String);

impl fmt::Display for NoPairs {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for NoPairs {}

pub(crate) struct MaskFile {
    pub path: PathBuf,
    /// The class of all its foreground, where each kind of mask is a class.
    pub class: Option<u8>,
    /// What an annotation file draws on this image.
    pub drawing: Option<Drawing>,
}

impl MaskFile {
    pub fn at(path: &Path) -> Self {
        Self { path: path.into(), class: None, drawing: None }
    }

    /// Its values, on the `grid` of its `image` if it is drawn on that or was cropped from it.
    pub fn read(&self, image: &Source, grid: Option<&Grid>, options: &DataOptions) -> Result<RawMask> {
        let wanted = Wanted(&options.labels.classes);
        let mask = match &self.drawing {
            Some(drawing) => {
                let known = grid.cloned().or(drawing.size.map(|[width, height]| Grid::plain([width, height, 1])));
                let grid = known.map_or_else(|| image.read().map(|scan| scan.grid), Ok)?;
                drawing.paint(&grid, wanted).with_context(|| format!("{}, for {}", self.path.display(), image.name))?
            }
            None => formats::read_mask(&self.path, grid, wanted)?,
        };
        let mask = match grid {
            Some(grid) if options.ignore_mask_geometry && mask.grid.shape == grid.shape => {
                Scan { grid: grid.clone(), ..mask }
            }
            Some(grid) => mask.spread_over(grid),
            None => mask,
        };
        RawMask::of(mask, &self.path)
    }
}

/// An image and its masks. The image's name is the case's.
pub(crate) struct Pair {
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
pub(crate) struct Layout {
    /// Completes "1000 pictures, ...".
    pub description: String,
    /// Sorted by name.
    pub pairs: Vec<Pair>,
    pub left_out: Vec<LeftOut>,
    /// The dataset's own splits: for each fold, the subset of each pair.
    pub splits: Vec<Vec<Option<Subset>>>,
    pub patient_doubts: PatientDoubts,
    /// What the dataset's own description says of its labels and channels.
    pub labels: LabelOptions,
    pub modalities: Vec<Modality>,
    pub channel_files: usize,
    /// Where channels are files with names, and not with numbers.
    pub channel_names: Vec<String>,
    /// The channel on whose grid the masks lie.
    pub grid_channel: usize,
    /// The names of the classes, where each kind of mask is one.
    pub class_per_mask: Vec<String>,
    /// Each table about the cases, with the column that names them.
    pub tables: Vec<(Table, usize)>,
}

impl Layout {
    pub fn leave_out(&mut self, folder: &Path, path: &Path, reason: impl Into<String>) {
        self.left_out.push(LeftOut { file: relative(path, folder), reason: reason.into() });
    }
}
