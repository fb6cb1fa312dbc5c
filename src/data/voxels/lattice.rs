//! Grids that share voxels without being the same: a cropped mask and its image, or an uneven series and the even grid
//! on which its mask is written.

use std::borrow::Cow;

use nalgebra::Vector3;

use super::grid::{Axes, Grid};
use super::space::Space;

/// Where each voxel of a grid is found in the data of another.
pub(crate) struct Lookup {
    /// For each index along x, y and z, its share of the position in the data. `None` lies outside.
    offsets: [Vec<Option<usize>>; 3],
    /// Whether the data reaches beyond the grid.
    overhangs: bool,
}

impl Lookup {
    /// `index` gives the index along an axis of `shape`, reordered by `axes`, for each index of `target`.
    fn new(shape: [usize; 3], axes: Axes, target: [usize; 3], index: impl Fn(usize, usize) -> i64) -> Self {
        let (sides, strides) = (axes.pick(shape), axes.pick([1, shape[0], shape[0] * shape[1]]));
        let offset = |axis: usize, at: usize| {
            let at = usize::try_from(index(axis, at)).ok().filter(|&at| at < sides[axis])?;
            Some(strides[axis] * if axes.flip[axis] { sides[axis] - 1 - at } else { at })
        };
        Self {
            offsets: [0, 1, 2].map(|axis| (0..target[axis]).map(|at| offset(axis, at)).collect()),
            overhangs: (0..3).any(|axis| index(axis, 0) > 0 || index(axis, target[axis] - 1) + 1 < sides[axis] as i64),
        }
    }

    /// `data`, whose channels are interleaved, on the other grid. Voxels that it lacks are 0. `None` if anything but 0
    /// would be cut off.
    pub fn apply<T: Copy + Default + PartialEq>(&self, data: &[T], channels: usize) -> Option<Vec<T>> {
        let [columns, rows, slices] = &self.offsets;
        let mut values = vec![T::default(); columns.len() * rows.len() * slices.len() * channels];
        let starts = slices.iter().flat_map(|z| rows.iter().map(|y| Some((*z)? + (*y)?)));
        for (row, start) in values.chunks_mut(columns.len() * channels).zip(starts) {
            let Some(start) = start else { continue };
            for (voxel, x) in row.chunks_mut(channels).zip(columns) {
                if let Some(x) = x {
                    voxel.copy_from_slice(&data[(start + x) * channels..][..channels]);
                }
            }
        }
        let marked = |values: &[T]| values.iter().filter(|&&value| value != T::default()).count();
        (!self.overhangs || marked(&values) == marked(data)).then_some(values)
    }
}

impl Grid {
    /// For an uneven series: the even grid from its first slice to its last, with no wider a gap than its narrowest.
    pub(crate) fn even(&self) -> Option<Self> {
        let (heights, mut space) = (&self.stated.heights, Space::from(self.affine?));
        let narrowest = heights.windows(2).map(|pair| pair[1] - pair[0]).reduce(f64::min)?;
        let length = (self.shape[2] - 1) as f64;
        // Positions are rounded, and that is no reason for one more slice.
        let gaps = (length / narrowest - 0.05).ceil();
        space.axes.column_mut(2).scale_mut(length / gaps);
        Some(Self::plain([self.shape[0], self.shape[1], gaps as usize + 1]).with_affine(space.into()))
    }

    /// An index that counts in the affine's even steps, with its z counted in the true slices instead.
    pub(crate) fn among_slices(&self, mut index: Vector3<f64>) -> Vector3<f64> {
        let heights = &self.stated.heights;
        if heights.len() > 1 {
            let below = heights.partition_point(|&height| height <= index.z).clamp(1, heights.len() - 1) - 1;
            index.z = below as f64 + (index.z - heights[below]) / (heights[below + 1] - heights[below]);
        }
        index
    }

    /// `data` on a grid that an affine places truly. That is this grid, unless its slices are unevenly spaced. Each
    /// slice of the even grid is then the nearest real one.
    pub(crate) fn evened<'a, T: Copy>(&'a self, data: &'a [T]) -> (Cow<'a, Self>, Cow<'a, [T]>) {
        let Some(even) = self.even() else { return (Cow::Borrowed(self), data.into()) };
        let (heights, size) = (&self.stated.heights, self.shape[0] * self.shape[1]);
        let borders: Vec<f64> = heights.windows(2).map(|pair| pair[0].midpoint(pair[1])).collect();
        let step = (self.shape[2] - 1) as f64 / (even.shape[2] - 1) as f64;
        let nearest = |z: usize| borders.partition_point(|&border| border < z as f64 * step);
        let slices: Vec<&[T]> = (0..even.shape[2]).map(|z| &data[nearest(z) * size..][..size]).collect();
        (Cow::Owned(even), slices.concat().into())
    }

    /// How a mask on this grid is read on that of `image`, where it is of another size and belongs there all the same.
    pub(crate) fn lookup_from(&self, image: &Grid) -> Option<Lookup> {
        if self.axes_onto(image).is_ok() {
            return None;
        }
        let axes = self.axes_towards(image);
        let turned = self.reordered(axes);
        let own = Space::from(turned.affine?);
        if let Some(even) = image.even().filter(|even| self.axes_onto(even).is_ok()) {
            let scale = (even.shape[2] - 1) as f64 / (image.shape[2] - 1) as f64;
            let slice = |z: usize| (image.stated.heights[z] * scale).round() as i64;
            let index = |axis, at| if axis == 2 { slice(at) } else { at as i64 };
            return Some(Lookup::new(self.shape, axes, image.shape, index));
        }
        let start = image.readings().find_map(|affine| turned.start_on(own, affine.into()))?;
        // Masks of other scans often share a default origin, so a smaller size alone does not show that one was cropped.
        (self.stated.cropped || start != [0; 3])
            .then(|| Lookup::new(self.shape, axes, image.shape, |axis, at| at as i64 - start[axis]))
            .filter(|lookup| self.stated.cropped || !lookup.overhangs)
    }

    /// The index in `whole` of this grid's first voxel, if each of its voxels is one of that lattice.
    fn start_on(&self, own: Space, whole: Space) -> Option<[i64; 3]> {
        let start = whole.index_of(own.origin)?.map(|at| at.round() as i32);
        let on_lattice = |corner: [f64; 3]| {
            let index = whole.index_of(own.at(corner));
            index.is_some_and(|index| {
                (0..3).all(|axis| (index[axis] - corner[axis] - f64::from(start[axis])).abs() < 0.05)
            })
        };
        self.corners().all(on_lattice).then_some(start.map(i64::from))
    }
}
