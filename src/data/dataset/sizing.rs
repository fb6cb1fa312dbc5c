//! How slices meet the network's input size.

use std::fmt;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::data::cases::Fit;
use crate::data::voxels::{Axes, Grid, Size, checked_count};

/// How slices meet the network's input size.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sizing {
    pub fit: Fit,
    /// The size of a resized slice, or of a patch.
    pub size: Size,
    /// With patches: the millimetres between columns and between rows to which slices are resampled.
    pub spacing: Option<[f64; 2]>,
    /// With patches: slices are then made this many times smaller along both axes.
    #[serde(default = "Sizing::full_resolution")]
    pub downsample: f64,
    /// The network takes sides that are multiples of this, and at least twice this.
    #[serde(default = "Sizing::papers_multiple")]
    pub multiple: usize,
}

impl Sizing {
    fn full_resolution() -> f64 {
        1.0
    }

    pub(crate) fn papers_multiple() -> usize {
        32
    }

    /// The network's input size: that of a training batch, and of the sliding window. Slices that are smaller are to
    /// be padded with zeros.
    pub fn window(&self) -> Size {
        self.size.padded(self.multiple)
    }

    /// The size of the slices of a scan on `grid`, and their number.
    pub(crate) fn slices_of(&self, grid: &Grid, slicing: Axes) -> Result<(Size, usize)> {
        let sliced = grid.reordered(slicing);
        let side = |axis: usize| {
            let (own, wanted) = sliced.spacing.zip(self.spacing).map_or((1.0, 1.0), |(a, b)| (a[axis], b[axis]));
            ((sliced.shape[axis] as f64 * own / (wanted * self.downsample)).round() as usize).max(1)
        };
        let (size, count) = match self.fit {
            Fit::Resize => (self.size, sliced.shape[2]),
            Fit::Patches => (Size { width: side(0), height: side(1) }, sliced.shape[2]),
        };
        let within_limits = checked_count([size.width, size.height, count], 1).is_ok();
        ensure!(within_limits, "it would be resampled to {count} slices of {size}; is its spacing right?");
        Ok((size, count))
    }
}

impl fmt::Display for Sizing {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { size, downsample, .. } = *self;
        match (self.fit, self.spacing) {
            (Fit::Resize, _) => write!(f, "resized to {size}"),
            (_, Some([x, y])) => write!(f, "patches of {size} at {:.3}x{:.3} mm", x * downsample, y * downsample),
            _ if downsample == 1.0 => write!(f, "patches of {size} at full resolution"),
            _ => write!(f, "patches of {size} at 1/{downsample} of the resolution"),
        }
    }
}
