//! Scans and masks in memory: their grids, their values and their classes. Nothing here opens a file.

mod classes;
mod depth;
mod grid;
mod intensity;
mod lattice;
mod mask;
mod outliers;
pub mod outline;
mod plane;
mod resample;
pub mod resize;
mod scan;
mod size;
mod space;
mod statistics;

pub use classes::{Class, Classes, Label, MAX_CLASSES, Names};
pub use depth::DepthResampling;
pub(crate) use grid::{Axes, checked_count};
pub use grid::{Grid, MAX_CHANNELS, MAX_PIXELS, MAX_VOXELS};
pub use intensity::Normalization;
pub(crate) use intensity::{Intensities, Moments, Scaling, Values};
pub use mask::Mask;
pub(crate) use mask::{class_runs, foreground_runs, stretches};
pub(crate) use outliers::Outliers;
pub use plane::{Orientation, Plane};
pub(crate) use resample::resampled;
pub use scan::{Modality, Samples, Scan};
pub use size::Size;
pub use space::Affine;
pub(crate) use space::{LPS, Space};
pub(crate) use statistics::{bounds, median, quantiles};
