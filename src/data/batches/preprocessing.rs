//! Everything between a scan and the network's input. A checkpoint carries it.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::domain::Domain;
use super::prediction::Prediction;
use crate::data::dataset::{Record, Sizing, Store};
use crate::data::voxels::{
    Axes, Classes, DepthResampling, Grid, Moments, Normalization, Plane, Samples, Scaling, Scan, Size, resize,
};

/// How scans become network inputs, and what the network's outputs mean.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Preprocessing {
    /// The network's input channels.
    pub channels: usize,
    /// How many `_0000`, `_0001` files make up one scan, as in nnU-Net. 0 where names carry no such ending.
    #[serde(default)]
    pub channel_files: usize,
    /// The names of the files that make up one scan, such as `t1` and `flair`. None where it is one file, or numbered ones.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub channel_names: Vec<String>,
    /// Where the files of a scan lie on different grids: the channel on whose grid the others are laid, and its mask.
    #[serde(default)]
    pub grid_channel: usize,
    pub classes: Classes,
    /// One for each channel.
    pub normalization: Vec<Normalization>,
    pub sizing: Sizing,
    /// Whether a mirrored image has the mirrored mask. False where classes are told apart by their side.
    pub mirror: bool,
    /// In which volumes are sliced. Where there is none, each is axial unless it has thick slices in another plane.
    #[serde(default)]
    pub plane: Option<Plane>,
    /// Checkpoints of format 1 have none.
    #[serde(default)]
    pub domain: Option<Domain>,
}

impl Preprocessing {
    /// [`Sizing::window`]
    pub fn window(&self) -> Size {
        self.sizing.window()
    }

    /// The slices of a scan whose voxels are taken to lie on `placed`.
    pub(super) fn resized(&self, scan: &Scan, placed: &Grid) -> Result<Slices> {
        let grey;
        let scan = if (scan.channels, self.channels) == (3, 1) {
            grey = to_grey(scan)?;
            &grey
        } else {
            scan
        };
        ensure!(
            scan.channels == self.channels
                || (scan.channels, self.channels) == (1, 3) && self.channel_files.max(self.channel_names.len()) < 2,
            "the scan has {} channels, and the model was trained on {}",
            scan.channels,
            self.channels
        );
        let slicing = placed.sliced_in(self.plane);
        let (size, depth) = self.sizing.slices_of(placed, slicing)?;
        let planes: Vec<Samples> = depth.images(|old| resize::scan_slice(scan, slicing, old, size)).collect();
        let mut moments = vec![Moments::default(); scan.channels];
        if self.normalization.contains(&Normalization::PerScan) {
            planes.iter().for_each(|plane| Moments::add_channels(&mut moments, plane));
        }
        Ok(self.slices_from(&scan.grid, slicing, size, &moments, Planes::Memory(planes)))
    }

    /// `moments` are those of all the slices, one for each of the scan's own channels.
    pub(super) fn slices_from(
        &self,
        grid: &Grid,
        slicing: Axes,
        size: Size,
        moments: &[Moments],
        planes: Planes,
    ) -> Slices {
        let scaling = |(channel, rule): (usize, &Normalization)| rule.scaling(|| moments[channel % moments.len()]);
        let scalings = self.normalization.iter().enumerate().map(scaling).collect();
        Slices { size, grid: grid.clone(), slicing, classes: self.classes.count(), scalings, planes }
    }
}

/// ITU-R 601 luma, as Pillow's mode `L`.
fn to_grey(scan: &Scan) -> Result<Scan> {
    let luma =
        |at: usize| [0.299, 0.587, 0.114].iter().zip(3 * at..).map(|(share, at)| share * scan.samples.at(at)).sum();
    Scan::new(scan.grid.clone(), 1, Samples::F32((0..scan.grid.voxels()).map(luma).collect()))
}

/// Resized slices that are not yet normalized, with interleaved channels.
pub(super) enum Planes {
    Memory(Vec<Samples>),
    Cached { store: Arc<Store>, records: Vec<Record>, eight_bit: bool },
}

/// The 2D inputs of one scan: one for a picture, and one for each slice of a volume.
pub struct Slices {
    size: Size,
    grid: Grid,
    slicing: Axes,
    classes: usize,
    scalings: Vec<Scaling>,
    planes: Planes,
}

/// A part of a slice, and where it goes in a buffer of `[channel][y][x]`.
pub(super) struct Cut {
    pub columns: Range<usize>,
    pub rows: Range<usize>,
    pub target: Size,
    /// The index of the part's first pixel in one channel of the target.
    pub start: usize,
}

impl Cut {
    /// For each row, its pixels in a slice of `width` and in one channel of the target.
    pub fn lines(&self, width: usize) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        self.rows.clone().enumerate().map(move |(line, row)| {
            let (from, to) = (row * width + self.columns.start, self.start + line * self.target.width);
            (from..from + self.columns.len(), to..to + self.columns.len())
        })
    }
}

impl Slices {
    pub fn count(&self) -> usize {
        match &self.planes {
            Planes::Memory(planes) => planes.len(),
            Planes::Cached { records, .. } => records.len(),
        }
    }

    /// From the scan's own slices to these. Only a 3D network's differ in number.
    pub fn depth_resampling(&self) -> DepthResampling {
        DepthResampling { from: self.slicing.pick(self.grid.shape)[2], to: self.count(), is_nearest: false }
    }

    /// The size of each slice. It may be smaller or larger than [`Preprocessing::window`].
    pub fn size(&self) -> Size {
        self.size
    }

    /// The scan's own grid.
    pub fn grid(&self) -> &Grid {
        &self.grid
    }

    /// Whether `other` has the same slices of the same scan, at whatever size.
    pub fn is_cut_as(&self, other: &Self) -> bool {
        self.slicing == other.slicing
    }

    /// One normalized slice, `[channel][y][x]`.
    pub fn get(&self, index: usize) -> Result<Vec<f32>> {
        let mut slice = vec![0.0; self.scalings.len() * self.size.pixels()];
        let whole = Cut { columns: 0..self.size.width, rows: 0..self.size.height, target: self.size, start: 0 };
        self.copy(index, &whole, &mut slice)?;
        Ok(slice)
    }

    /// An empty prediction on the scan's own grid, to be filled slice by slice. `probabilities` keeps those too.
    pub fn prediction(&self, probabilities: bool) -> Prediction {
        Prediction::new(&self.grid, self.slicing, self.size, self.classes, probabilities)
    }

    pub(super) fn copy(&self, index: usize, cut: &Cut, target: &mut [f32]) -> Result<()> {
        let (bytes, eight_bit) = match &self.planes {
            Planes::Memory(planes) => (planes[index].bytes(), matches!(planes[index], Samples::U8(_))),
            Planes::Cached { store, records, eight_bit } => (store.get(records[index])?, *eight_bit),
        };
        if eight_bit {
            self.normalize(bytes, cut, target);
        } else {
            self.normalize::<f32>(bytemuck::cast_slice(bytes), cut, target);
        }
        Ok(())
    }

    fn normalize<T: Copy + Into<f32>>(&self, values: &[T], cut: &Cut, target: &mut [f32]) {
        let stored = values.len() / self.size.pixels();
        for (channel, (plane, scaling)) in target.chunks_mut(cut.target.pixels()).zip(&self.scalings).enumerate() {
            for (from, to) in cut.lines(self.size.width) {
                let (line, targets) = (&values[from.start * stored..from.end * stored], plane[to].iter_mut());
                let put = |(target, value): (&mut f32, &T)| *target = scaling.apply((*value).into());
                // Strides known at compile time vectorize. A grey picture fills all three channels.
                match stored {
                    1 => targets.zip(line).for_each(put),
                    3 => targets.zip(line.as_chunks::<3>().0.iter().map(|pixel| &pixel[channel])).for_each(put),
                    _ => targets.zip(line[channel..].iter().step_by(stored)).for_each(put),
                }
            }
        }
    }
}
