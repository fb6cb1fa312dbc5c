//! Trains and runs networks for medical image segmentation. [`prelude`] has what most programs need.

// Some items are only used by the tests and benchmarks, which reach private modules through the feature `internals`.
// The lints run with that feature, and so still find what nothing uses.
#![cfg_attr(not(feature = "internals"), allow(dead_code, unused_imports))]

mod atomic;
pub mod backend;
mod cancel;
#[cfg(feature = "internals")]
pub mod checkpoint;
#[cfg(not(feature = "internals"))]
mod checkpoint;
pub mod cli;
#[cfg(feature = "internals")]
pub mod compare;
#[cfg(not(feature = "internals"))]
mod compare;
#[cfg(feature = "internals")]
pub mod data;
#[cfg(not(feature = "internals"))]
mod data;
pub mod engine;
mod merge;
mod messages;
#[cfg(feature = "internals")]
pub mod metrics;
#[cfg(not(feature = "internals"))]
mod metrics;
pub mod nets;
mod postprocess;
#[cfg(feature = "internals")]
pub mod predict;
#[cfg(not(feature = "internals"))]
mod predict;
pub mod prelude;
#[cfg(feature = "python")]
mod python;
#[cfg(feature = "internals")]
pub mod report;
#[cfg(not(feature = "internals"))]
mod report;
mod stopwatch;
pub mod train;
#[cfg(feature = "internals")]
pub mod verify;
#[cfg(not(feature = "internals"))]
mod verify;
mod workload;

pub use cancel::{CancellationToken, Cancelled};
pub use predict::{Counts, TrainedModel};

/// How a dataset is read, and what is known about it.
pub mod dataset {
    pub use crate::data::{
        Augment, Class, Classes, DataOptions, Fit, Grid, Label, LabelMode, LabelOptions, MaskOrientation, Modality,
        Plane, Renaming, RleOrder, SeenImages, Size, Subset,
    };
}

/// The scores of a test.
pub mod scores {
    pub use crate::metrics::{
        Agreement, CaseDetection, CaseScores, ClassName, ClassSummary, Column, Evaluation, Group, LesionDetection,
        Lesions, Metrics, Overlap, Row, Scores, Summary, VoxelSize,
    };
}
