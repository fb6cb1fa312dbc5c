//! From a folder of scans and masks to training batches, and from logits back to masks.
//!
//! ```text
//! layout ─ pairs ─► formats ─ scans ─► labels ─ classes ─► cache ─► Dataset ─► Split ─► Sampler ─► Batch
//! ```
//!
//! Training:
//!
//! ```no_run
//! # use d2hu::data::*;
//! # fn main() -> anyhow::Result<()> {
//! let dataset = Dataset::open("kvasir-seg".as_ref(), &DataOptions::default().or_resize_to(512))?;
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

mod augment;
mod batch;
mod cache;
mod copies;
mod dataset;
mod defaults;
mod demo;
mod domain;
mod examples;
mod formats;
mod grid;
mod intensity;
mod labels;
mod lattice;
mod layout;
mod mask;
mod odd_cases;
mod options;
mod outliers;
mod plane;
mod prediction;
mod prepare;
mod preprocessing;
mod recipes;
mod resize;
mod scan;
mod sets;
mod sheet;
mod source;
mod space;
mod split;
mod summary;
mod survey;
mod table;
mod truth;

pub use augment::{Augment, Augmentation};
pub use batch::{Batch, Sampler};
pub use dataset::{Case, Dataset};
pub use demo::write_demo;
pub use domain::{Domain, Given};
pub use grid::{Affine, Grid, MAX_CHANNELS, MAX_PIXELS, MAX_VOXELS};
pub use intensity::{Modality, Normalization};
pub(crate) use labels::undrawn::Undrawn;
pub use labels::{Class, Classes, IGNORED, Label, LabelMode, LabelOptions, LabelRule, MAX_CLASSES, MaskSet, Names};
pub use layout::{LeftOut, NoPairs, case_keys, declared_labels, mask_keys, masks_among};
pub use mask::Mask;
pub use options::{DataOptions, Fit, MAX_DOWNSAMPLE, Size};
pub use plane::{Orientation, Plane};
pub use prediction::Prediction;
pub use preprocessing::{Preprocessing, Sizing, Slices};
pub use recipes::RECIPES;
pub use scan::{Samples, Scan};
pub use source::{Source, find_scans, stem};
pub use split::{Caveats, Ratios, Seen, Split, Subset};
pub use summary::Summary;
pub use survey::{Survey, Thickness};
pub use table::{csv_safe, csv_unsafe};
pub use truth::TrueMasks;

use std::fmt::Display;

/// Fails with `heading` and one line for each problem, unless there is none.
fn refuse_all(heading: &str, problems: impl IntoIterator<Item = impl Display>) -> anyhow::Result<()> {
    let lines: String = problems.into_iter().map(|problem| format!("\n  {problem:#}")).collect();
    anyhow::ensure!(lines.is_empty(), "{heading}:{lines}");
    Ok(())
}

/// Every value, or one error that names every failure.
pub(crate) fn all_or_refuse<T>(heading: &str, results: Vec<anyhow::Result<T>>) -> anyhow::Result<Vec<T>> {
    refuse_all(heading, results.iter().filter_map(|result| result.as_ref().err()))?;
    results.into_iter().collect()
}

/// The upper median.
fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}

/// A hash of anything that serializes. It is the same on every machine and in every release.
fn stable_hash(value: &impl serde::Serialize) -> u64 {
    xxhash_rust::xxh3::xxh3_64(&serde_json::to_vec(value).expect("keys are plain data"))
}
