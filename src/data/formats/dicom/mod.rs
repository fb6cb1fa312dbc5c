//! DICOM files, and series of them.

mod pixels;
mod tags;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use dicom_dictionary_std::tags as tag;

use super::{Role, raw, without_panics};
use crate::data::all_or_refuse;
use crate::data::grid::{Grid, checked_count, length};
use crate::data::intensity::Modality;
use crate::data::scan::{Samples, Scan};
use tags::Attributes;
pub use tags::has_signature;

type Vector = [f64; 3];

/// Where the frames of one file lie in the patient.
struct Placement {
    /// The directions of a row and of a column.
    directions: Option<[Vector; 2]>,
    /// The first pixel of each frame.
    positions: Vec<Vector>,
    /// Between columns, between rows and between slices. 0 where unknown.
    spacing: Vector,
}

impl Placement {
    fn of(file: &Attributes) -> Self {
        let pair = [tag::PIXEL_SPACING, tag::IMAGER_PIXEL_SPACING].into_iter().find_map(|tag| file.decimals(tag).pop());
        let [between_rows, between_columns] = pair.unwrap_or([0.0; 2]);
        let gap =
            [tag::SPACING_BETWEEN_SLICES, tag::SLICE_THICKNESS].into_iter().find_map(|tag| file.decimals(tag).pop());
        let directions = file.decimals::<6>(tag::IMAGE_ORIENTATION_PATIENT).pop();
        Self {
            directions: directions.map(|[a, b, c, d, e, f]| [[a, b, c], [d, e, f]]),
            positions: file.decimals(tag::IMAGE_POSITION_PATIENT),
            spacing: [between_columns, between_rows, gap.map_or(0.0, |[gap]| gap.abs())],
        }
    }

    /// The grid of frames of this `shape`, and the frame that comes at each place on it.
    fn arrange(&self, shape: [usize; 3]) -> Result<(Grid, Vec<usize>)> {
        let (grid, mut order) = (Grid::plain(shape).with_spacing(self.spacing), Vec::from_iter(0..shape[2]));
        let Some([along, down]) = self.directions.filter(|_| self.positions.len() == shape[2]) else {
            return Ok((grid, order));
        };
        let normal = [(1, 2), (2, 0), (0, 1)].map(|(a, b)| along[a] * down[b] - along[b] * down[a]);
        let height = |frame: usize| (0..3).map(|axis| self.positions[frame][axis] * normal[axis]).sum::<f64>();
        order.sort_by(|&a, &b| height(a).total_cmp(&height(b)));
        let (first, last, gaps) = (self.positions[order[0]], self.positions[order[shape[2] - 1]], shape[2] - 1);
        let step = match gaps {
            0 => normal.map(|part| part * if self.spacing[2] > 0.0 { self.spacing[2] } else { 1.0 }),
            _ => [0, 1, 2].map(|axis| (last[axis] - first[axis]) / gaps as f64),
        };
        for pair in order.windows(2) {
            let gap = [0, 1, 2].map(|axis| self.positions[pair[1]][axis] - self.positions[pair[0]][axis]);
            let (uneven, gap) = (length([0, 1, 2].map(|axis| gap[axis] - step[axis])), length(gap));
            ensure!(gap > 1e-4, "two of its slices lie at one position; keep one phase or echo, and remove copies");
            let mean = length(step);
            ensure!(
                uneven <= 0.1 * mean,
                "its slices are not evenly spaced ({gap:.2} mm where the mean is {mean:.2}); is one missing?"
            );
        }
        let axes = [along.map(|part| part * self.spacing[0]), down.map(|part| part * self.spacing[1]), step];
        Ok((grid.with_affine(raw::from_lps(axes, first)), order))
    }
}

fn decode(path: &Path, role: Role) -> Result<(Scan, Placement)> {
    let file = Attributes::read(path, true)?;
    let modality = match file.text(tag::MODALITY).as_str() {
        "CT" => Some(Modality::Ct),
        "MR" => Some(Modality::Mri),
        _ => None,
    };
    Ok((Scan { modality, ..pixels::decode(&file, role)? }, Placement::of(&file)))
}

/// Puts the frames of `scan` in their order in the patient.
fn placed(scan: Scan, placement: &Placement) -> Result<Scan> {
    let (grid, order) = placement.arrange(scan.grid.shape)?;
    let size = scan.samples.len() / order.len();
    let samples = match order.is_sorted() {
        true => scan.samples,
        false => scan.samples.gather(order.iter().flat_map(|frame| frame * size..(frame + 1) * size)),
    };
    Ok(Scan { grid, samples, ..scan })
}

pub(super) fn read(path: &Path, role: Role) -> Result<Scan> {
    let (scan, placement) = decode(path, role)?;
    placed(scan, &placement)
}

/// What the slices of one volume have in common and where this one lies, or `None` for a file that stands by itself.
///
/// Radiographs and ultrasound stills share a series without having a position, and a localizer has another direction.
pub fn series_of(path: &Path) -> Result<Option<(String, Vector)>> {
    let file = without_panics(|| Attributes::read(path, false))?;
    // Reports and contours have no rows. A slice that has none has been cut short.
    let sliced = ["", "CT", "MR", "PT"].contains(&file.text(tag::MODALITY).as_str());
    ensure!(file.short(tag::ROWS).is_some() || !sliced, super::DAMAGED);
    let placement = Placement::of(&file);
    let directions = placement.directions.filter(|_| placement.positions.len() == 1);
    let rounded = directions.map(|pair| pair.map(|vector| vector.map(|part| (part * 100.0).round() as i32)));
    Ok(rounded.map(|rounded| (format!("{} {rounded:?}", file.text(tag::SERIES_INSTANCE_UID)), placement.positions[0])))
}

/// Reads slices in any order into one volume. An error names the folder or the files.
pub fn read_series(paths: &[PathBuf]) -> Result<Scan> {
    let folder = paths[0].parent().unwrap_or(&paths[0]).display();
    let read =
        |path: &PathBuf| without_panics(|| decode(path, Role::Image)).with_context(|| path.display().to_string());
    let mut volume: Option<(Scan, Placement)> = None;
    let mut values = Vec::new();
    let mut add = |path: &PathBuf| -> Result<()> {
        let (slice, own) = read(path)?;
        let (first, placement) =
            volume.get_or_insert_with(|| (slice.clone(), Placement { positions: Vec::new(), ..own }));
        let [width, height, _] = first.grid.shape;
        checked_count([width, height, paths.len()], first.channels).with_context(|| folder.to_string())?;
        let alike = slice.grid.shape == [width, height, 1] && slice.channels == first.channels;
        ensure!(alike, "{}: it differs in size or colour from the other slices", path.display());
        placement.positions.extend(own.positions);
        values.extend(slice.samples.into_f32());
        Ok(())
    };
    all_or_refuse(&format!("the series in {folder} cannot be read"), paths.iter().map(&mut add).collect())?;
    let (first, placement) = volume.context("a series has slices")?;
    let grid = Grid::plain([first.grid.shape[0], first.grid.shape[1], paths.len()]);
    let stack = Scan { modality: first.modality, ..Scan::new(grid, first.channels, Samples::F32(values))? };
    placed(stack, &placement).with_context(|| format!("the series in {folder}"))
}
