//! The choices that say how a folder is read, from the command line or a `dataset.toml`.

use serde::{Deserialize, Serialize};

use super::labels::options::LabelOptions;
use crate::data::voxels::{Modality, Plane, Size};

/// The most that `--downsample` takes.
pub const MAX_DOWNSAMPLE: f64 = 64.0;

/// How to read a dataset. Whatever is left unset comes from its `dataset.toml`, or else from the data.
#[derive(clap::Args, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[command(next_help_heading = "Data", about = None, long_about = None)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct DataOptions {
    /// Take these options from a file, or from the built-in recipe of a public dataset [default: DATA/dataset.toml]
    #[arg(long, value_name = "NAME|FILE")]
    pub dataset: Option<String>,
    /// The size of the resized images, or of a patch [default: from the data]
    #[arg(long, value_name = "N|WxH")]
    pub size: Option<Size>,
    /// Resize whole images, or train on patches of them [default: from the data]
    #[arg(long)]
    pub fit: Option<Fit>,
    /// Make scans this many times smaller before patches are cut [default: from the data]
    #[arg(long, value_name = "FACTOR")]
    pub downsample: Option<f64>,
    /// Train on slices, or on 3D patches [default: from the spacing, the shapes and the time]
    #[arg(long, value_name = "2|3")]
    pub dimensions: Option<usize>,
    /// The slices in a 3D patch [default: from the data]
    #[arg(long, value_name = "N")]
    pub depth: Option<usize>,
    /// The mm between columns, rows and slices, for files that do not say
    #[arg(long, value_name = "X,Y[,Z]", value_delimiter = ',')]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub spacing: Vec<f64>,
    /// The plane in which volumes are sliced [default: axial, unless most have thick slices in another]
    #[arg(long)]
    pub plane: Option<Plane>,
    /// The scans of a case that are its channels, in order, by the ends of their names or their folders, as in t1,flair
    /// [default: those that all cases have beside one mask]
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub channels: Option<Vec<String>>,
    /// Where an image has several kinds of mask, such as one for each observer: the kinds to use
    #[arg(long, visible_alias = "observer", value_name = "NAME", value_delimiter = ',')]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub masks: Vec<String>,
    /// Make each kind of mask a class of its own (liver.nii.gz, spleen.nii.gz) instead of joining them
    #[arg(long)]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub class_per_mask: bool,
    /// How masks were drawn on photographs that an EXIF tag turns [default: from the data]
    #[arg(long, value_name = "HOW")]
    pub mask_orientation: Option<MaskOrientation>,
    /// Lay masks of their image's size on it voxel by voxel, whatever their headers say of spacing and position
    #[arg(long)]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub ignore_mask_geometry: bool,
    /// How the pixels in a table of run lengths are counted [default: from the data]
    #[arg(long, value_name = "ORDER")]
    pub rle_order: Option<RleOrder>,
    /// Leave out files whose path inside DATA matches this regular expression
    #[arg(long, value_name = "PATTERN")]
    pub exclude: Option<String>,
    /// Keep a patient's cases on one side of the split: a manifest column, or a regular expression on case names
    #[arg(long, value_name = "COLUMN|PATTERN")]
    pub group: Option<String>,
    /// Make a new split even if the dataset brings one
    #[arg(long)]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub resplit: bool,
    /// What the scans are, which decides how intensities are normalized [default: from the data]
    #[arg(long)]
    pub modality: Option<Modality>,
    /// Whether images may be mirrored [default: unless classes are told apart by their side]
    #[arg(long, value_name = "true|false")]
    pub mirror: Option<bool>,
    /// Also use scans whose values, spacing, orientation or channels are unlike those of the others
    #[arg(long)]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub unchecked: bool,
    #[command(flatten)]
    pub labels: LabelOptions,
}

impl DataOptions {
    /// Whether these are the options of a run that release 0.1.0 began. Only those slice each volume in its own plane.
    pub(crate) fn are_of_first_release(&self) -> bool {
        self.plane == Some(Plane::Coarsest)
    }
}

/// How a drawing program showed a photograph that has an EXIF orientation.
#[derive(clap::ValueEnum, Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum MaskOrientation {
    /// Turned as the tag says, as photo viewers show it
    Upright,
    /// As its pixels are stored, without regard to the tag
    Stored,
}

/// The order of the pixels that run lengths count.
#[derive(clap::ValueEnum, Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RleOrder {
    /// Down each column, from left to right
    Columns,
    /// Along each row, from top to bottom
    Rows,
}

/// How images meet the network's input size.
#[derive(clap::ValueEnum, Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Fit {
    /// Each image or slice is resized as a whole
    Resize,
    /// Images keep their scale; training cuts patches and prediction slides a window
    Patches,
}
