//! Brings a scan onto another grid by their affines, as a PET onto its CT.

use anyhow::{Context, Result, ensure};
use nalgebra::Vector3;
use rayon::prelude::*;

use super::grid::Grid;
use super::scan::Scan;
use super::space::Space;

/// Scans of one patient and session share at least this much of the smaller one.
const LEAST_OVERLAP: f64 = 0.25;

/// The values of a grey scan at the voxels of `grid`, interpolated linearly as ITK does. Those beyond it get its lowest.
pub fn resampled(scan: Scan, grid: &Grid) -> Result<Vec<f32>> {
    let misfit = match scan.grid.axes_onto(grid) {
        Ok(axes) => return Ok(scan.reordered(axes).samples.into_f32()),
        Err(misfit) => misfit,
    };
    // Converters write 1 mm at the origin where they have lost the position.
    let placed = |grid: &Grid| {
        grid.affine.map(Space::from).filter(|space| grid.spacing != Some([1.0; 3]) || space.origin != Vector3::zeros())
    };
    let same_size = scan.grid.shape == grid.shape;
    let spaces = [&scan.grid, grid].map(|own| if same_size { placed(own) } else { own.affine.map(Space::from) });
    let [Some(own), Some(target)] = spaces else { return Err(misfit) };
    let inverse = own.axes.try_inverse().context("its axes lie in one plane")?;
    let (steps, start) = (inverse * target.axes, inverse * (target.origin - own.origin));

    let (from, values, [width, height, _]) = (scan.grid, scan.samples.into_f32(), grid.shape);
    let mut resampled = vec![values.iter().copied().fold(f32::MAX, f32::min); grid.voxels()];
    let fill_row = |(row, line): (usize, &mut [f32])| {
        let z = grid.stated.heights.get(row / height).copied().unwrap_or((row / height) as f64);
        let found = line.iter_mut().enumerate().filter_map(|(x, value)| {
            let index = from.among_slices(start + steps * Vector3::new(x as f64, (row % height) as f64, z));
            interpolated(&values, from.shape, index).map(|own| *value = own)
        });
        found.count()
    };
    let covered: usize = resampled.par_chunks_mut(width).enumerate().map(fill_row).sum();
    let smaller = f64::min(grid.voxels() as f64, from.voxels() as f64 / steps.determinant().abs());
    ensure!(covered as f64 >= LEAST_OVERLAP * smaller, "the two hardly overlap in the patient; register them first");
    Ok(resampled)
}

fn interpolated(values: &[f32], shape: [usize; 3], index: Vector3<f64>) -> Option<f32> {
    let mut taps = [[(0, 0.0); 2]; 3];
    for (axis, stride) in [1, shape[0], shape[0] * shape[1]].into_iter().enumerate() {
        let last = shape[axis] - 1;
        let at = Some(index[axis]).filter(|at| (-0.5..last as f64 + 0.5).contains(at))?.clamp(0.0, last as f64);
        let (low, weight) = (at as usize, (at - (at as usize) as f64) as f32);
        taps[axis] = [(low * stride, 1.0 - weight), (last.min(low + 1) * stride, weight)];
    }
    let along = |taps: [(usize, f32); 2], value: &dyn Fn(usize) -> f32| {
        taps[0].1 * value(taps[0].0) + taps[1].1 * value(taps[1].0)
    };
    Some(along(taps[2], &|z| along(taps[1], &|y| along(taps[0], &|x| values[x + y + z]))))
}
