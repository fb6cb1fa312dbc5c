//! Where the frames of a file or a series lie in the patient, and the grid that they make.

use anyhow::{Result, ensure};
use dicom_dictionary_std::tags;
use nalgebra::Vector3;

use super::tags::Attributes;
use crate::data::voxels::{Grid, LPS, Space};

/// A slice lies on the even grid if it is within this share of a gap of its place. That allows for positions that are
/// rounded or that jitter, and keeps each slice well inside its own voxels.
const SLACK: f64 = 0.25;

#[derive(Clone, Copy)]
pub struct Frame {
    /// Of its first pixel.
    pub position: Vector3<f64>,
    /// Its file's InstanceNumber.
    number: Option<f64>,
}

pub struct Placement {
    /// The directions of a row and of a column.
    pub directions: Option<[Vector3<f64>; 2]>,
    pub frames: Vec<Frame>,
    /// Between columns, between rows and between slices. 0 where unknown.
    pub spacing: [f64; 3],
}

impl Placement {
    pub fn of(file: &Attributes) -> Self {
        let pair =
            [tags::PIXEL_SPACING, tags::IMAGER_PIXEL_SPACING].into_iter().find_map(|tag| file.decimals(tag).pop());
        let [between_rows, between_columns] = pair.unwrap_or([0.0; 2]);
        let gap =
            [tags::SPACING_BETWEEN_SLICES, tags::SLICE_THICKNESS].into_iter().find_map(|tag| file.decimals(tag).pop());
        let directions = file.decimals::<6>(tags::IMAGE_ORIENTATION_PATIENT).pop();
        let number = file.decimals(tags::INSTANCE_NUMBER).first().map(|&[number]| number);
        let frame = |position: [f64; 3]| Frame { position: position.into(), number };
        Self {
            directions: directions.map(|[a, b, c, d, e, f]| [Vector3::new(a, b, c), Vector3::new(d, e, f)]),
            frames: file.of_frames(tags::IMAGE_POSITION_PATIENT).into_iter().map(frame).collect(),
            spacing: [between_columns, between_rows, gap.map_or(0.0, |[gap]| gap.abs())],
        }
    }

    /// The grid of frames of this `shape`, and the frame that comes at each place on it.
    pub fn arrange(&self, shape: [usize; 3]) -> Result<(Grid, Vec<usize>)> {
        let (grid, mut order) = (Grid::plain(shape).with_spacing(self.spacing), Vec::from_iter(0..shape[2]));
        let Some([along, down]) = self.directions.filter(|_| self.frames.len() == shape[2]) else {
            return Ok((grid, order));
        };
        let normal = along.cross(&down);
        let height = |frame: usize| self.frames[frame].position.dot(&normal);
        order.sort_by(|&a, &b| height(a).total_cmp(&height(b)));
        let frames: Vec<Frame> = order.iter().map(|&frame| self.frames[frame]).collect();
        let (first, gaps) = (frames[0].position, shape[2] - 1);
        let step = match gaps {
            0 => normal * if self.spacing[2] > 0.0 { self.spacing[2] } else { 1.0 },
            _ => (frames[gaps].position - first) / gaps as f64,
        };
        let heights = if gaps == 0 { Vec::new() } else { self.uneven_heights(&frames, step)? };

        let axes = [along * self.spacing[0], down * self.spacing[1], step];
        let space = Space::from_lps(axes.map(Into::into), first.into());
        let mut grid = grid.with_affine(space.into());
        if grid.affine.is_some() {
            grid.stated.other = Some(space.without_shear())
                .filter(|other| space.is_sheared() && other.is_usable())
                .map(|other| Box::new(other.into()));
            grid.stated.heights = heights;
        }
        Ok((grid, order))
    }

    /// The place of each of the sorted `frames` in mean `step`s, or none if they are evenly spaced.
    fn uneven_heights(&self, frames: &[Frame], step: Vector3<f64>) -> Result<Vec<f64>> {
        /// An uneven series is written with its narrowest gap throughout, which must not multiply its size.
        const MOST_GROWTH: f64 = 10.0;
        let mean = step.norm();
        let offsets = || frames.iter().map(|frame| frame.position - frames[0].position);
        let heights: Vec<f64> = offsets().map(|offset| offset.dot(&step) / step.norm_squared()).collect();
        let gaps: Vec<f64> = heights.windows(2).map(|pair| (pair[1] - pair[0]) * mean).collect();
        ensure!(
            gaps.iter().all(|&gap| gap > mean / MOST_GROWTH && gap > 1e-4),
            "two of its slices lie at one position, or nearly; keep one phase or echo, and remove copies"
        );
        let aside =
            offsets().zip(&heights).map(|(offset, &height)| (offset - step * height).norm()).fold(0.0, f64::max);
        ensure!(
            aside <= (SLACK * mean).max(self.spacing[0]),
            "its slices do not lie in one stack (one is {aside:.1} mm aside); put each stack in a folder of its own"
        );
        refuse_missing_slices(frames, &gaps)?;
        let even = heights.iter().enumerate().all(|(at, height)| (height - at as f64).abs() <= SLACK);
        Ok(if even { Vec::new() } else { heights })
    }
}

/// The indices on `grid` of a position in DICOM's millimetres.
pub fn index_at(grid: &Grid, position: Vector3<f64>) -> Option<Vector3<f64>> {
    Some(grid.among_slices(Space::from(grid.affine?).index_of(position.component_mul(&Vector3::from(LPS)))?.into()))
}

/// A series that changes its gap keeps the new one for a while, and numbers its files without a break. A wide gap that
/// does neither is a file that was lost.
fn refuse_missing_slices(frames: &[Frame], gaps: &[f64]) -> Result<()> {
    let mut sorted = gaps.to_vec();
    sorted.sort_by(f64::total_cmp);
    let usual = sorted[(sorted.len() - 1) / 2];
    let counted = |at: usize| Some((frames[at + 1].number? - frames[at].number?).abs());
    let numbered_in_order = 2 * (0..gaps.len()).filter(|&at| counted(at) == Some(1.0)).count() >= gaps.len();
    for (at, &gap) in gaps.iter().enumerate().filter(|(_, gap)| **gap > 1.6 * usual) {
        let alone =
            [at.wrapping_sub(1), at + 1].into_iter().filter_map(|at| gaps.get(at)).all(|other| gap > 1.4 * other);
        ensure!(
            !(alone || (numbered_in_order && counted(at) > Some(1.0))),
            "its slices are not evenly spaced ({gap:.2} mm after slice {}, where {usual:.2} is usual); is one missing?",
            at + 1
        );
    }
    Ok(())
}
