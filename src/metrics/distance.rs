//! Exact Euclidean distances from one set of voxels to another.
//!
//! This is the separable distance transform (lower envelopes of parabolas, axis by axis), evaluated only where a
//! distance is wanted. Its time follows the surfaces and not the scan, and its memory is one plane a thread.

use rayon::prelude::*;

use super::surface::Voxel;

/// For each of `from`, in some fixed order, the distance to the nearest of `to`, which is sorted and not empty.
pub fn to_nearest(from: &[Voxel], to: &[Voxel], spacing: [f64; 3]) -> Vec<f64> {
    let slices: Vec<Vec<&[Voxel]>> =
        to.chunk_by(|a, b| a[0] == b[0]).map(|slice| slice.chunk_by(|a, b| a[1] == b[1]).collect()).collect();
    let mut from = from.to_vec();
    from.par_sort_unstable_by_key(|&[z, y, x]| [x, y, z]);
    let planes: Vec<&[Voxel]> = from.chunk_by(|a, b| a[2] == b[2]).collect();
    planes.into_par_iter().flat_map_iter(|plane| in_plane(plane, &slices, spacing)).collect()
}

/// The distances of voxels that share their x, sorted by y and then z. `slices` holds the target's rows.
fn in_plane(plane: &[Voxel], slices: &[Vec<&[Voxel]>], [dz, dy, dx]: [f64; 3]) -> Vec<f64> {
    let x = plane[0][2];
    let columns: Vec<&[Voxel]> = plane.chunk_by(|a, b| a[1] == b[1]).collect();
    let mut envelope = Envelope::default();

    // The squared distance from each column to the target within each slice.
    let mut within_slice = Vec::with_capacity(slices.len() * columns.len());
    for rows in slices {
        envelope.rebuild(rows.iter().map(|row| (f64::from(row[0][1]) * dy, (gap_in_row(row, x) * dx).powi(2))));
        within_slice.extend(envelope.sample(columns.iter().map(|column| f64::from(column[0][1]) * dy)));
    }

    let mut distances = Vec::with_capacity(plane.len());
    for (index, column) in columns.iter().enumerate() {
        let heights = within_slice[index..].iter().step_by(columns.len());
        envelope.rebuild(slices.iter().zip(heights).map(|(rows, &height)| (f64::from(rows[0][0][0]) * dz, height)));
        distances.extend(envelope.sample(column.iter().map(|voxel| f64::from(voxel[0]) * dz)).map(f64::sqrt));
    }
    distances
}

/// How many voxels lie between `x` and the nearest of a row.
fn gap_in_row(row: &[Voxel], x: u32) -> f64 {
    let after = row.partition_point(|voxel| voxel[2] < x);
    let gap = |index: usize| row[index][2].abs_diff(x);
    f64::from(gap(after.saturating_sub(1)).min(gap(after.min(row.len() - 1))))
}

/// `(t - centre)² + height`, which is the lowest of its envelope from `start` on.
#[derive(Clone, Copy)]
struct Parabola {
    centre: f64,
    height: f64,
    start: f64,
}

#[derive(Default)]
struct Envelope(Vec<Parabola>);

impl Envelope {
    /// Takes centres, which must increase, with their heights.
    fn rebuild(&mut self, parabolas: impl Iterator<Item = (f64, f64)>) {
        self.0.clear();
        for (centre, height) in parabolas {
            let mut start = f64::NEG_INFINITY;
            while let Some(last) = self.0.last() {
                let crossing = ((height - last.height) / (centre - last.centre) + centre + last.centre) / 2.0;
                if crossing > last.start {
                    start = crossing;
                    break;
                }
                self.0.pop();
            }
            self.0.push(Parabola { centre, height, start });
        }
    }

    /// The envelope at increasing positions.
    fn sample(&self, positions: impl Iterator<Item = f64>) -> impl Iterator<Item = f64> {
        let mut lowest = 0;
        positions.map(move |position| {
            while self.0.get(lowest + 1).is_some_and(|next| next.start < position) {
                lowest += 1;
            }
            let Parabola { centre, height, .. } = self.0[lowest];
            (position - centre).powi(2) + height
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::btree_set;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn equals_a_search_of_all_pairs(
            from in btree_set([0..6u32, 0..9u32, 0..12u32], 1..60),
            to in btree_set([0..6u32, 0..9u32, 0..12u32], 1..60),
            spacing in [0.1..6f64, 0.1..6f64, 0.1..6f64],
        ) {
            let (from, to) = (Vec::from_iter(from), Vec::from_iter(to));
            let between = |a: &Voxel, b: &Voxel| {
                (0..3).map(|axis| (f64::from(a[axis].abs_diff(b[axis])) * spacing[axis]).powi(2)).sum::<f64>().sqrt()
            };
            let mut expected: Vec<f64> =
                from.iter().map(|a| to.iter().map(|b| between(a, b)).fold(f64::INFINITY, f64::min)).collect();
            let mut found = to_nearest(&from, &to, spacing);
            expected.sort_by(f64::total_cmp);
            found.sort_by(f64::total_cmp);
            prop_assert_eq!(found.len(), expected.len());
            for (found, expected) in found.iter().zip(expected) {
                prop_assert!((found - expected).abs() < 1e-9, "{found} is not {expected}");
            }
        }
    }
}
