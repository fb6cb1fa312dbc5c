//! Where a scan's voxels lie, and the turns and flips that carry one storage order into another.

use std::fmt;

use anyhow::{Result, bail, ensure};
use nifti::NiftiHeader;
use serde::{Deserialize, Serialize};

use super::space::{Affine, Space};

/// The most pixels in a picture, or in one slice of a volume.
pub const MAX_PIXELS: usize = 1 << 27;
/// The most values in one scan, channels included.
pub const MAX_VOXELS: usize = 1 << 30;
/// The most channels in one scan.
pub const MAX_CHANNELS: usize = 16;

/// The voxels of a scan or mask. Data on a grid is stored `[z][y][x]`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Grid {
    /// Width, height and depth. A picture has depth 1.
    pub shape: [usize; 3],
    /// Millimetres between voxels along x, y and z, where the file says.
    pub spacing: Option<[f64; 3]>,
    /// The position in the patient, where the file says.
    pub affine: Option<Affine>,
    #[serde(default, skip_serializing_if = "Stated::is_plain")]
    pub(crate) stated: Stated,
}

/// What a file says of its place that one affine cannot hold.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Stated {
    /// Where other programs take the file to lie, if they differ. A mask that was made in one of them lies there.
    pub other: Option<Box<Affine>>,
    /// For an uneven series, the true place of each slice along z, in the affine's even steps.
    pub heights: Vec<f64>,
    /// Whether it is a mask that its program crops to the labels, as Slicer does.
    pub cropped: bool,
    /// The header for its masks, so that every program lays them on the file.
    #[serde(skip)]
    pub header: Option<Box<NiftiHeader>>,
    /// The grid that orders its voxels in a dataset's fingerprint, if that is another. Stopped runs know their data by
    /// the fingerprint, so it must not follow a better reading of the same file.
    #[serde(skip)]
    pub hashed_as: Option<Box<Grid>>,
}

impl Stated {
    fn is_plain(&self) -> bool {
        self.other.is_none() && self.heights.is_empty() && !self.cropped
    }
}

/// Grids are equal if their voxels lie alike, however their files say so.
impl PartialEq for Grid {
    fn eq(&self, other: &Self) -> bool {
        (self.shape, self.spacing, self.affine) == (other.shape, other.spacing, other.affine)
            && self.stated.heights == other.stated.heights
    }
}

impl Grid {
    /// A grid with no spacing or position.
    pub fn plain(shape: [usize; 3]) -> Self {
        Self { shape, spacing: None, affine: None, stated: Stated::default() }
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
        let space = Space::from(affine);
        if space.is_usable() { Self { spacing: Some(space.spacing()), affine: Some(affine), ..self } } else { self }
    }

    pub fn voxels(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn is_volume(&self) -> bool {
        self.shape[2] > 1
    }

    /// The format that can hold this grid: `png`, or `nii.gz` for a volume or anything else with a geometry.
    pub fn mask_extension(&self) -> &'static str {
        if self.is_volume() || self.affine.is_some() || self.stated.header.is_some() { "nii.gz" } else { "png" }
    }

    /// For each voxel axis, the patient axis that it mostly follows, and whether it runs the same way.
    pub(crate) fn directions(&self) -> Option<[(usize, bool); 3]> {
        let (affine, spacing) = (self.affine?, self.spacing?);
        let orders = [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]];
        let fit = |order: &[usize; 3]| (0..3).map(|axis| affine[order[axis]][axis].abs() / spacing[axis]).sum::<f64>();
        let order = orders.into_iter().max_by(|a, b| fit(a).total_cmp(&fit(b)))?;
        Some([0, 1, 2].map(|axis| (order[axis], affine[order[axis]][axis] > 0.0)))
    }

    /// The same voxels, stored in another order.
    pub(crate) fn reordered(&self, axes: Axes) -> Self {
        if axes == Axes::SAME {
            return self.clone();
        }
        let turn = |affine: Affine| {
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
        };
        let other = self.stated.other.as_deref().map(|&other| Box::new(turn(other)));
        Self {
            shape: axes.pick(self.shape),
            spacing: self.spacing.map(|spacing| axes.pick(spacing)),
            affine: self.affine.map(turn),
            stated: Stated { other, cropped: self.stated.cropped, ..Stated::default() },
        }
    }

    /// Its affine, and then the one that other programs read from its file.
    pub(crate) fn readings(&self) -> impl Iterator<Item = Affine> {
        self.affine.into_iter().chain(self.stated.other.as_deref().copied())
    }

    /// The indices of its eight corners.
    pub(crate) fn corners(&self) -> impl Iterator<Item = [f64; 3]> {
        (0..8).map(|corner| [0, 1, 2].map(|axis| ((corner >> axis & 1) * (self.shape[axis] - 1)) as f64))
    }

    /// The reordering after which its axes run as those of `target` do.
    pub(crate) fn axes_towards(&self, target: &Grid) -> Axes {
        let mut axes = Axes::SAME;
        if let (Some(own), Some(wanted)) = (self.directions(), target.directions()) {
            for (axis, (world, forward)) in wanted.into_iter().enumerate() {
                axes.from[axis] = own.iter().position(|&(other, _)| other == world).unwrap_or(axis);
                axes.flip[axis] = own[axes.from[axis]].1 != forward;
            }
        }
        axes
    }

    /// The reordering that lays this grid on `target`. Fails, saying how, if the two are not the same voxels in any
    /// program's reading.
    pub(crate) fn axes_onto(&self, target: &Grid) -> Result<Axes> {
        let other = |grid: &Grid| Some(Grid::plain(grid.shape).with_affine(**grid.stated.other.as_ref()?));
        self.axes_exactly_onto(target).or_else(|error| {
            let made_elsewhere = other(target).and_then(|target| self.axes_exactly_onto(&target).ok());
            made_elsewhere.or_else(|| other(self)?.axes_exactly_onto(target).ok()).ok_or(error)
        })
    }

    fn axes_exactly_onto(&self, target: &Grid) -> Result<Axes> {
        let axes = self.axes_towards(target);
        let turned = self.reordered(axes);
        ensure!(turned.shape == target.shape, "its size is {self}, not {target}");
        if let (Some(own), Some(wanted)) = (turned.spacing, target.spacing) {
            let differs = |axis: usize| target.shape[axis] > 1 && (own[axis] / wanted[axis] - 1.0).abs() > 0.01;
            ensure!(!(0..3).any(differs), "its spacing is {own:.3?} mm, not {wanted:.3?} mm");
        }
        if let (Some(own), Some(wanted), Some(spacing)) = (turned.affine, target.affine, target.spacing) {
            let (own, wanted) = (Space::from(own), Space::from(wanted));
            let apart = target.corners().map(|corner| (own.at(corner) - wanted.at(corner)).norm()).fold(0.0, f64::max);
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

/// The number of values that a header claims. Every reader asks this before it allocates.
pub(crate) fn checked_count(shape: [usize; 3], channels: usize) -> Result<usize> {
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
pub(crate) struct Axes {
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
