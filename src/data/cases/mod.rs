//! From a folder to cases: which files make a scan, which masks go with it, and what their values mean.

pub mod channels;
mod labels;
pub mod layout;
mod options;
pub mod recipes;
mod source;
mod subset;

pub use labels::options::{LabelMode, LabelOptions, Renaming};
pub use labels::rule::LabelRule;
pub(crate) use labels::rule::overlay_colour;
pub(crate) use labels::set::Intake;
pub use labels::set::MaskSet;
pub(crate) use labels::undrawn::Undrawn;
pub(crate) use layout::pairs::{Layout, Pair};
pub use layout::pairs::{LeftOut, NoPairs};
pub use layout::{case_keys, declared_labels, mask_keys, masks_among};
pub use options::{DataOptions, Fit, MAX_DOWNSAMPLE, MaskOrientation, RleOrder};
pub use recipes::RECIPES;
pub(crate) use source::RESULTS_MARKER;
pub(crate) use source::join_slices;
pub use source::{Source, find_scans, stem};
pub use subset::Subset;
