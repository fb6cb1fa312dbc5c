//! From a folder of scans and masks to training batches, and from logits back to masks.
//!
//! ```text
//! voxels ─► formats ─► cases ─► dataset ─► batches ─► inspect
//! ```
//!
//! Each of these folders imports only from those before it.
//!
//! Training:
//!
//! ```no_run
//! # use d2hu::data::*;
//! # fn main() -> anyhow::Result<()> {
//! let dataset = Dataset::open("kvasir-seg".as_ref(), &DataOptions::default())?;
//! let split = dataset.split(Ratios::new(7, 1, 2), 0)?;
//! let preprocessing = dataset.preprocessing(&split)?;
//! eprintln!("{}", Summary::new(&dataset, &split, &preprocessing));
//! let sampler = Sampler::new(&dataset, &split.train, &preprocessing, 16)?;
//! let mut batch = Batch::default();
//! for step in 0..sampler.steps_per_epoch() {
//!     sampler.fill(0, 0, step, &mut batch)?;
//! }
//! # Ok(()) }
//! ```
//!
//! Prediction needs the [`Preprocessing`] alone. Validation is the same, with [`Dataset::slices`] for the input and
//! [`Dataset::truth`] to score against.
//!
//! ```no_run
//! # use d2hu::data::*;
//! # fn network(_: &[f32]) -> Vec<f32> { Vec::new() }
//! # fn predict(preprocessing: &Preprocessing) -> anyhow::Result<()> {
//! for source in find_scans("new-scans".as_ref(), preprocessing.channel_files)? {
//!     let slices = preprocessing.checked_slices(&source.read()?, &Given::default())?;
//!     let mut prediction = slices.prediction(false);
//!     for index in 0..slices.count() {
//!         prediction.set_slice(index, &network(&slices.get(index)?));
//!     }
//!     let name = format!("{}.{}", source.name, preprocessing.classes.mask_extension(&prediction.mask.grid));
//!     prediction.mask.write(name.as_ref(), &preprocessing.classes)?;
//! }
//! # Ok(()) }
//! ```

mod batches;
mod cases;
mod dataset;
mod demo;
mod formats;
mod inspect;
mod refusal;
mod voxels;

pub use crate::backend::IGNORED;
pub(crate) use batches::resize_logits;
pub use batches::{Augment, Augmenter, Batch, Domain, Given, Prediction, Preprocessing, Sampler, Slices};
pub use cases::{
    DataOptions, Fit, LabelMode, LabelOptions, LabelRule, LeftOut, MAX_DOWNSAMPLE, MaskOrientation, MaskSet, NoPairs,
    RECIPES, Renaming, RleOrder, Source, Subset, case_keys, declared_labels, find_scans, mask_keys, masks_among, stem,
};
pub(crate) use cases::{RESULTS_MARKER, Undrawn};
pub use dataset::{
    Case, Caveats, Dataset, Depth, Ratios, Seen, SeenImages, Sizing, Split, Survey, Thickness, TrueMasks,
};
pub use demo::write_demo;
pub(crate) use formats::dicom::SourceImages;
pub use formats::{csv_safe, csv_unsafe};
pub use inspect::{Section, Summary};
pub(crate) use refusal::all_or_refuse;
pub use voxels::{
    Affine, Class, Classes, Grid, Label, MAX_CHANNELS, MAX_CLASSES, MAX_PIXELS, MAX_VOXELS, Mask, Modality, Names,
    Normalization, Orientation, Plane, Samples, Scan, Size,
};
