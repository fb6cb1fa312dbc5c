//! Where a scan's voxels lie, and the turns and flips that carry one storage order into another.

use std::fmt;

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

/// The most pixels in a picture, or in one slice of a volume.
pub const MAX_PIXELS: usize = 1 << 27;
/// The most values in one scan, channels included.
pub const MAX_VOXELS: usize = 1 << 30;
/// The most channels in one scan.
pub const MAX_CHANNELS: usize = 16;

/// The rows of the matrix from voxel indices `(x, y, z, 1)` to millimetres right, anterior and superior, as in NIfTI.
pub type Affine = [[f64; 4]; 3];

/// The voxels of a scan or mask. Data on a grid is stored `[z][y][x]`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Grid {
    /// Width, height and depth. A picture has depth 1.
    pub shape: [usize; 3],
    /// Millimetres between voxels along x, y and z, where the file says.
    pub spacing: Option<[f64; 3]>,
    /// The position in the patient, where the file says.
    pub affine: Option<Affine>,
}

impl Grid {
    /// A grid with no spacing or position.
    pub fn plain(shape: [usize; 3]) -> Self {
        Self { shape, spacing: None, affine: None }
    }

    /// Sets the spacing, unless it is zero or not finite, as it is in files that do not know theirs.
    pub fn with_spacing(self, spacing: [f64; 3]) -> Self {
        let spacing = [0, 1, 2].map(|axis| match spacing[axis].abs() {
            step if step.is_normal() => step,
            _ if self.shape[axis] == 1 => 1.0,
            _ => f64::NAN,
        });
        Self { spacing: spacing.iter().all(|step| step.is_finite()).then_some(spacing), ..self }
    }

    /// Sets the position and the spacing that it implies, unless the matrix is degenerate.
    pub fn with_affine(self, affine: Affine) -> Self {
        let spacing = [0, 1, 2].map(|axis| length(column(&affine, axis)));
        let usable = spacing.iter().all(|step| step.is_normal()) && affine.iter().all(|row| row[3].is_finite());
        if usable { Self { spacing: Some(spacing), affine: Some(affine), ..self } } else { self }
    }

    pub fn voxels(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn is_volume(&self) -> bool {
        self.shape[2] > 1
    }

    /// The format that can hold this grid: `png`, or `nii.gz` for a volume or anything with a position.
    pub fn mask_extension(&self) -> &'static str {
        if self.is_volume() || self.affine.is_some() { "nii.gz" } else { "png" }
    }

    /// For each voxel axis, the patient axis that it mostly follows, and whether it runs the same way.
    fn directions(&self) -> Option<[(usize, bool); 3]> {
        let (affine, spacing) = (self.affine?, self.spacing?);
        let orders = [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]];
        let fit = |order: &[usize; 3]| (0..3).map(|axis| affine[order[axis]][axis].abs() / spacing[axis]).sum::<f64>();
        let order = orders.into_iter().max_by(|a, b| fit(a).total_cmp(&fit(b)))?;
        Some([0, 1, 2].map(|axis| (order[axis], affine[order[axis]][axis] > 0.0)))
    }

    /// The order in which the networks see this grid: slices across the coarsest axis (axial on a tie), each turned as
    /// radiologists view it, however the file stores it.
    pub(super) fn slicing(&self) -> Axes {
        if !self.is_volume() {
            return Axes::SAME;
        }
        let directions = self.directions().unwrap_or([(0, false), (1, false), (2, false)]);
        let spacing = self.spacing.unwrap_or([1.0; 3]);
        let coarseness = |axis: usize| if self.shape[axis] == 1 { f64::INFINITY } else { spacing[axis] };
        let coarsest = (0..3).map(coarseness).fold(0.0, f64::max);
        let across = (0..3).filter(|&axis| coarseness(axis) >= 0.95 * coarsest).max_by_key(|&axis| directions[axis].0);
        let mut from = [0, 1, 2];
        from.sort_by_key(|&axis| (Some(axis) == across, directions[axis].0));
        Axes { from, flip: from.map(|axis| directions[axis].1) }
    }

    /// The same voxels, stored in another order.
    pub(super) fn reordered(&self, axes: Axes) -> Self {
        let affine = self.affine.map(|affine| {
            affine.map(|row| {
                let mut turned = row;
                for (axis, from) in axes.from.into_iter().enumerate() {
                    turned[axis] = if axes.flip[axis] { -row[from] } else { row[from] };
                    if axes.flip[axis] {
                        turned[3] += row[from] * (self.shape[from] - 1) as f64;
                    }
                }
                turned
            })
        });
        Self { shape: axes.pick(self.shape), spacing: self.spacing.map(|spacing| axes.pick(spacing)), affine }
    }

    /// The reordering that lays this grid on `target`. Fails, saying how, if the two are not the same voxels.
    pub(super) fn axes_onto(&self, target: &Grid) -> Result<Axes> {
        let mut axes = Axes::SAME;
        if let (Some(own), Some(wanted)) = (self.directions(), target.directions()) {
            for (axis, (world, forward)) in wanted.into_iter().enumerate() {
                axes.from[axis] = own.iter().position(|&(other, _)| other == world).unwrap_or(axis);
                axes.flip[axis] = own[axes.from[axis]].1 != forward;
            }
        }
        let turned = self.reordered(axes);
        ensure!(turned.shape == target.shape, "its size is {self}, not {target}");
        if let (Some(own), Some(wanted)) = (turned.spacing, target.spacing) {
            let differs = |axis: usize| target.shape[axis] > 1 && (own[axis] / wanted[axis] - 1.0).abs() > 0.01;
            ensure!(!(0..3).any(differs), "its spacing is {own:.3?} mm, not {wanted:.3?} mm");
        }
        if let (Some(own), Some(wanted), Some(spacing)) = (turned.affine, target.affine, target.spacing) {
            let apart = |corner: usize| {
                let index = [0, 1, 2].map(|axis| ((corner >> axis & 1) * (target.shape[axis] - 1)) as f64);
                let at = |row: [f64; 4]| row[0] * index[0] + row[1] * index[1] + row[2] * index[2] + row[3];
                length([0, 1, 2].map(|world| at(own[world]) - at(wanted[world])))
            };
            let apart = (0..8).map(apart).fold(0.0, f64::max);
            if apart > 0.5 * spacing.into_iter().fold(f64::INFINITY, f64::min) {
                bail!("it lies up to {apart:.1} mm away in the patient (origin or direction differs)");
            }
        }
        Ok(axes)
    }
}

impl fmt::Display for Grid {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [width, height, depth] = self.shape;
        if self.is_volume() { write!(f, "{width}x{height}x{depth}") } else { write!(f, "{width}x{height}") }
    }
}

fn column(affine: &Affine, axis: usize) -> [f64; 3] {
    affine.map(|row| row[axis])
}

pub(super) fn length(vector: [f64; 3]) -> f64 {
    vector.iter().map(|part| part * part).sum::<f64>().sqrt()
}

/// The number of values that a header claims. Every reader asks this before it allocates.
pub(super) fn checked_count(shape: [usize; 3], channels: usize) -> Result<usize> {
    let grid = Grid::plain(shape);
    ensure!(channels > 0 && !shape.contains(&0), "it holds no pixels");
    ensure!(channels <= MAX_CHANNELS, "it claims {channels} channels, and the limit is {MAX_CHANNELS}");
    let pixels = shape[0].saturating_mul(shape[1]);
    ensure!(pixels <= MAX_PIXELS, "it claims {grid} pixels, and the limit is {MAX_PIXELS} a slice; cut it into tiles");
    let count = pixels.saturating_mul(shape[2]).saturating_mul(channels);
    ensure!(count <= MAX_VOXELS, "it claims {grid} voxels, and the limit is {MAX_VOXELS} values; crop or split it");
    Ok(count)
}

/// A reordering: new axis `i` is old axis `from[i]`, backwards if `flip[i]`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Axes {
    pub from: [usize; 3],
    pub flip: [bool; 3],
}

impl Axes {
    pub const SAME: Self = Self { from: [0, 1, 2], flip: [false; 3] };

    pub fn pick<T: Copy>(self, values: [T; 3]) -> [T; 3] {
        self.from.map(|axis| values[axis])
    }

    /// The old positions of the voxels of new row `y` in new slice `z`. `shape` is the old shape.
    pub fn row(self, shape: [usize; 3], y: usize, z: usize) -> impl Iterator<Item = usize> {
        let (sides, strides) = (self.pick(shape), self.pick([1, shape[0], shape[0] * shape[1]]));
        let offset =
            move |axis: usize, at: usize| strides[axis] * if self.flip[axis] { sides[axis] - 1 - at } else { at };
        let start = offset(1, y) + offset(2, z);
        (0..sides[0]).map(move |x| start + offset(0, x))
    }

    /// New slice `z` of `data`, whose channels are interleaved.
    pub fn slice<T: Copy>(self, data: &[T], shape: [usize; 3], channels: usize, z: usize) -> std::borrow::Cow<'_, [T]> {
        let [width, height, _] = self.pick(shape);
        let size = width * height * channels;
        if self == Self::SAME {
            return data[z * size..][..size].into();
        }
        let mut slice = Vec::with_capacity(size);
        for y in 0..height {
            match channels {
                1 => slice.extend(self.row(shape, y, z).map(|at| data[at])),
                _ => self.row(shape, y, z).for_each(|at| slice.extend(&data[at * channels..][..channels])),
            }
        }
        slice.into()
    }

    /// All of `data` in the new order.
    pub fn apply<T: Copy>(self, data: Vec<T>, shape: [usize; 3], channels: usize) -> Vec<T> {
        if self == Self::SAME {
            return data;
        }
        let mut turned = Vec::with_capacity(data.len());
        (0..self.pick(shape)[2]).for_each(|z| turned.extend_from_slice(&self.slice(&data, shape, channels, z)));
        turned
    }
}
