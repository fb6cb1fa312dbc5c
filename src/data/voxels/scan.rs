//! A decoded picture or volume.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::grid::{Axes, Grid, checked_count};

/// The kinds of scan that are normalized differently.
#[derive(clap::ValueEnum, Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Modality {
    /// Absolute units: clipped to the range of the labelled tissue, then normalized over the training cases
    Ct,
    /// Arbitrary units: each scan is normalized by itself
    Mri,
    /// Photographs, microscopy, ultrasound and the rest: normalized over the training images
    Picture,
}

/// Values in `[z][y][x][channel]` order. Anything deeper than 8 bits is held as floats, and so never clipped.
#[derive(Clone, Debug, PartialEq)]
pub enum Samples {
    U8(Vec<u8>),
    F32(Vec<f32>),
}

impl Samples {
    pub fn into_f32(self) -> Vec<f32> {
        match self {
            Self::U8(values) => values.into_iter().map(f32::from).collect(),
            Self::F32(values) => values,
        }
    }

    pub(crate) fn at(&self, index: usize) -> f32 {
        match self {
            Self::U8(values) => values[index].into(),
            Self::F32(values) => values[index],
        }
    }

    /// The values at these positions.
    pub(crate) fn gather(&self, positions: impl Iterator<Item = usize>) -> Self {
        match self {
            Self::U8(values) => Self::U8(positions.map(|at| values[at]).collect()),
            Self::F32(values) => Self::F32(positions.map(|at| values[at]).collect()),
        }
    }

    pub(crate) fn len(&self) -> usize {
        match self {
            Self::U8(values) => values.len(),
            Self::F32(values) => values.len(),
        }
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        match self {
            Self::U8(values) => values,
            Self::F32(values) => bytemuck::cast_slice(values),
        }
    }
}

/// A picture or a volume, with its values as the file means them: rescaled, upright, without alpha.
#[derive(Clone, Debug)]
pub struct Scan {
    pub grid: Grid,
    /// A picture that is grey in content has one channel, however it was saved.
    pub channels: usize,
    pub samples: Samples,
    /// What the file says that it is.
    pub modality: Option<Modality>,
    /// The name of each label value, where a mask file names its own classes, as Slicer's `.seg.nrrd` does.
    pub class_names: BTreeMap<i32, String>,
    /// The EXIF rotation that has been applied.
    pub(crate) turned: Axes,
    /// The colours, where a mask's values are palette indices.
    pub(crate) palette: Vec<[u8; 3]>,
    /// Whether compression has changed the values.
    pub(crate) lossy: bool,
}

impl Scan {
    /// A scan from values in memory.
    pub fn new(grid: Grid, channels: usize, samples: Samples) -> Result<Self> {
        let count = checked_count(grid.shape, channels)?;
        ensure!(samples.len() == count, "it holds {} values where {count} are needed", samples.len());
        Ok(Self {
            grid,
            channels,
            samples,
            modality: None,
            class_names: BTreeMap::new(),
            turned: Axes::SAME,
            palette: Vec::new(),
            lossy: false,
        })
    }

    pub(crate) fn reordered(self, axes: Axes) -> Self {
        let samples = match self.samples {
            Samples::U8(values) => Samples::U8(axes.apply(values, self.grid.shape, self.channels)),
            Samples::F32(values) => Samples::F32(axes.apply(values, self.grid.shape, self.channels)),
        };
        Self { grid: self.grid.reordered(axes), samples, ..self }
    }

    /// A mask on the grid of its `image`, if it was cropped from it or written for its uneven slices. Any other stays.
    pub(crate) fn spread_over(self, image: &Grid) -> Self {
        let samples = self.grid.lookup_from(image).and_then(|lookup| match &self.samples {
            Samples::U8(values) => lookup.apply(values, self.channels).map(Samples::U8),
            Samples::F32(values) => lookup.apply(values, self.channels).map(Samples::F32),
        });
        match samples {
            Some(samples) => Self { grid: image.clone(), samples, ..self },
            None => self,
        }
    }
}
