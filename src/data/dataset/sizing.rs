//! How slices meet the network's input size.

use std::fmt;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::data::cases::Fit;
use crate::data::voxels::{Axes, DepthResampling, Grid, Size, checked_count};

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
    /// For a 3D network.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub volume: Option<Depth>,
}

/// How volumes meet a 3D network, across their slices.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Depth {
    /// In a patch.
    pub slices: usize,
    /// The millimetres between slices to which volumes are resampled.
    pub spacing: Option<f64>,
    /// They then get this many times fewer slices.
    pub downsample: f64,
}

/// Slices count as thick from this many times the width of a pixel on, as in nnU-Net.
pub(crate) const THICK: f64 = 3.0;

/// How many times thicker than a pixel is wide the slices are. Without a spacing, voxels count as cubes.
pub(crate) fn anisotropy(planar: Option<[f64; 2]>, across: Option<f64>) -> f64 {
    planar.zip(across).map_or(1.0, |([x, y], z)| z / (x * y).sqrt())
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

    /// The slices that the network takes at once.
    pub fn depth(&self) -> usize {
        self.volume.map_or(1, |depth| depth.slices)
    }

    /// For a 3D network, how many times thicker than wide the voxels of a patch are.
    pub fn anisotropy(&self) -> Option<f64> {
        self.volume.map(|depth| anisotropy(self.spacing, depth.spacing) * depth.downsample / self.downsample)
    }

    /// The size of the slices of a scan on `grid`, and how their number changes.
    pub(crate) fn slices_of(&self, grid: &Grid, slicing: Axes) -> Result<(Size, DepthResampling)> {
        let sliced = grid.reordered(slicing);
        let side = |axis: usize| {
            let (own, wanted) = sliced.spacing.zip(self.spacing).map_or((1.0, 1.0), |(a, b)| (a[axis], b[axis]));
            ((sliced.shape[axis] as f64 * own / (wanted * self.downsample)).round() as usize).max(1)
        };
        let size = match self.fit {
            Fit::Resize => self.size,
            Fit::Patches => Size { width: side(0), height: side(1) },
        };
        let (from, own) = (sliced.shape[2], sliced.spacing.map(|spacing| spacing[2]));
        let count = self.volume.filter(|_| from > 1).map_or(from, |Depth { spacing, downsample, .. }| {
            let scale = own.zip(spacing).map_or(1.0, |(own, wanted)| own / wanted);
            ((from as f64 * scale / downsample).round() as usize).max(1)
        });
        let within_limits = checked_count([size.width, size.height, count], 1).is_ok();
        ensure!(within_limits, "it would be resampled to {count} slices of {size}; is its spacing right?");
        let is_nearest = anisotropy(sliced.spacing.map(|[x, y, _]| [x, y]), own) >= THICK && count > from;
        Ok((size, DepthResampling { from, to: count, is_nearest }))
    }
}

impl fmt::Display for Sizing {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { size, downsample, volume, .. } = *self;
        let size = volume.map_or(size.to_string(), |depth| format!("{size}x{}", depth.slices));
        let across =
            volume.and_then(|depth| Some(format!("x{:.3}", depth.spacing? * depth.downsample))).unwrap_or_default();
        match (self.fit, self.spacing) {
            (Fit::Resize, _) => write!(f, "resized to {size}"),
            (_, Some([x, y])) => {
                write!(f, "patches of {size} at {:.3}x{:.3}{across} mm", x * downsample, y * downsample)
            }
            _ if downsample == 1.0 => write!(f, "patches of {size} at full resolution"),
            _ => write!(f, "patches of {size} at 1/{downsample} of the resolution"),
        }
    }
}
