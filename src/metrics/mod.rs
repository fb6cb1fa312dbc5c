//! Scores a predicted label map against the true one. `docs/metrics.md` has the definitions.
//!
//! Label maps hold class indices: 0 is background, and [`IGNORED`] in the truth is left out of every score.

mod components;
mod detection;
mod distance;
mod measure;
mod roc;
mod scorer;
mod skeleton;
mod summary;
mod surface;
mod table;

pub(crate) use components::Components;
pub use detection::{CaseDetection, LesionDetection, Lesions};
pub use measure::{Measurement, VoxelSize};
pub use scorer::{ScoreOptions, Scorer};
pub use summary::{
    Agreement, CaseScores, ClassName, ClassSummary, Evaluation, Group, Row, Summary, bootstrap, deviation,
};
pub use table::{COLUMNS, Column};

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::data::{Grid, IGNORED};
use surface::Voxel;

/// Surface Dice's default tolerance, in the grid's unit.
pub const DEFAULT_TOLERANCE: f64 = 1.0;

/// Where a label map's voxels lie. The last axis is contiguous, and a picture has one axis of length 1.
#[derive(Clone, Copy, Debug)]
pub struct Lattice {
    pub shape: [usize; 3],
    pub spacing: [f64; 3],
}

impl Lattice {
    /// With steps of 1 where the grid has no spacing.
    pub fn of(grid: &Grid) -> Self {
        let ([width, height, depth], [dx, dy, dz]) = (grid.shape, grid.spacing.unwrap_or([1.0; 3]));
        Self { shape: [depth, height, width], spacing: [dz, dy, dx] }
    }

    fn diagonal(&self) -> f64 {
        let extents = self.shape.iter().zip(self.spacing).filter(|(n, _)| **n > 1).map(|(&n, step)| n as f64 * step);
        extents.map(|extent| extent * extent).sum::<f64>().sqrt()
    }
}

/// One class's voxel counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Overlap {
    pub predicted: u64,
    pub truth: u64,
    pub both: u64,
}

impl Overlap {
    /// The counts of classes 1 to `classes`.
    pub fn count(predicted: &[u8], truth: &[u8], classes: usize) -> Vec<Self> {
        assert_eq!(predicted.len(), truth.len(), "label maps of different sizes");
        const RUN: usize = 64;
        let mut counts = [Self::default(); 256];
        for (predicted, truth) in predicted.chunks(RUN).zip(truth.chunks(RUN)) {
            if is_background(predicted) && is_background(truth) {
                continue;
            }
            for (&p, &t) in predicted.iter().zip(truth).filter(|(_, t)| **t != IGNORED) {
                counts[usize::from(p)].predicted += 1;
                counts[usize::from(t)].truth += 1;
                counts[usize::from(t)].both += u64::from(p == t);
            }
        }
        counts[1..=classes].to_vec()
    }

    /// `None` where the class is in neither map.
    pub fn dice(&self) -> Option<f64> {
        let total = self.predicted + self.truth;
        (total > 0).then(|| 2.0 * self.both as f64 / total as f64)
    }

    /// Among `voxels` in all. `None` where they are all of the class.
    fn specificity(&self, voxels: u64) -> Option<f64> {
        (voxels > self.truth).then(|| 1.0 - (self.predicted - self.both) as f64 / (voxels - self.truth) as f64)
    }

    fn accuracy(&self, voxels: u64) -> Option<f64> {
        (voxels > 0).then(|| 1.0 - (self.predicted + self.truth - 2 * self.both) as f64 / voxels as f64)
    }
}

impl std::iter::Sum for Overlap {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |sum, part| Self {
            predicted: sum.predicted + part.predicted,
            truth: sum.truth + part.truth,
            both: sum.both + part.both,
        })
    }
}

/// Most of a scan is background. With no early exit, this test is a few vector instructions.
fn is_background(labels: &[u8]) -> bool {
    labels.iter().fold(0, |any, label| any | label) == 0
}

/// One `T` for each metric.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Metrics<T> {
    pub dice: T,
    pub iou: T,
    pub ravd: T,
    pub abs_ravd: T,
    pub assd: T,
    pub mssd: T,
    pub hd95: T,
    pub surface_dice: T,
    pub precision: T,
    pub recall: T,
    pub specificity: T,
    pub accuracy: T,
    pub auc: T,
    pub cl_dice: T,
}

impl<T: Copy> Metrics<T> {
    /// The values in the order of [`COLUMNS`].
    pub fn to_array(self) -> [T; COLUMNS.len()] {
        let Self {
            dice,
            iou,
            ravd,
            abs_ravd,
            assd,
            mssd,
            hd95,
            surface_dice,
            precision,
            recall,
            specificity,
            accuracy,
            auc,
            cl_dice,
        } = self;
        [
            dice,
            iou,
            ravd,
            abs_ravd,
            assd,
            mssd,
            hd95,
            surface_dice,
            precision,
            recall,
            specificity,
            accuracy,
            auc,
            cl_dice,
        ]
    }

    fn from_array(values: [T; COLUMNS.len()]) -> Self {
        let [
            dice,
            iou,
            ravd,
            abs_ravd,
            assd,
            mssd,
            hd95,
            surface_dice,
            precision,
            recall,
            specificity,
            accuracy,
            auc,
            cl_dice,
        ] = values;
        Self {
            dice,
            iou,
            ravd,
            abs_ravd,
            assd,
            mssd,
            hd95,
            surface_dice,
            precision,
            recall,
            specificity,
            accuracy,
            auc,
            cl_dice,
        }
    }
}

/// The scores of one class in one case.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Scores {
    /// A metric is `None` where it would divide by zero, as the RAVD of an invented structure does, or was not asked for.
    #[serde(flatten)]
    pub metrics: Metrics<Option<f64>>,
    pub voxels: Overlap,
    pub lesions: Lesions,
}

/// The scores of classes 1 to `classes`, with `None` for a class that is in neither map.
///
/// `tolerance` is the distance up to which surface Dice takes two surfaces to agree.
pub fn score(predicted: &[u8], truth: &[u8], lattice: Lattice, classes: usize, tolerance: f64) -> Vec<Option<Scores>> {
    score_with(predicted, truth, lattice, classes, ScoreOptions { tolerance, cl_dice: false })
}

fn score_with(
    predicted: &[u8],
    truth: &[u8],
    lattice: Lattice,
    classes: usize,
    options: ScoreOptions,
) -> Vec<Option<Scores>> {
    assert_eq!(truth.len(), lattice.shape.iter().product::<usize>(), "a label map that does not fill its lattice");
    let masked: Vec<u8>;
    let ignored = truth.iter().filter(|&&class| class == IGNORED).count();
    let predicted = if ignored > 0 {
        masked = predicted.iter().zip(truth).map(|(&p, &t)| if t == IGNORED { 0 } else { p }).collect();
        &masked
    } else {
        predicted
    };
    let surfaces = |labels| surface::surfaces(labels, lattice.shape, classes);
    let ((overlaps, lesions), (ours, theirs)) = rayon::join(
        || (Overlap::count(predicted, truth, classes), Lesions::count(predicted, truth, lattice.shape, classes)),
        || rayon::join(|| surfaces(predicted), || surfaces(truth)),
    );
    let counted = (truth.len() - ignored) as u64;
    (0..classes, overlaps, lesions, ours, theirs)
        .into_par_iter()
        .map(|(index, voxels, lesions, ours, theirs)| {
            let dice = voxels.dice()?;
            let [assd, mssd, hd95, surface_dice] = surface_metrics(&ours, &theirs, lattice, options.tolerance);
            let share_of = |whole: u64| voxels.both as f64 / whole.max(1) as f64;
            let ravd = (voxels.truth > 0).then(|| voxels.predicted as f64 / voxels.truth as f64 - 1.0);
            let metrics = Metrics {
                dice: Some(dice),
                iou: Some(share_of(voxels.predicted + voxels.truth - voxels.both)),
                ravd,
                abs_ravd: ravd.map(f64::abs),
                assd: Some(assd),
                mssd: Some(mssd),
                hd95: Some(hd95),
                surface_dice: Some(surface_dice),
                precision: Some(share_of(voxels.predicted)),
                recall: Some(share_of(voxels.truth)),
                specificity: voxels.specificity(counted),
                accuracy: voxels.accuracy(counted),
                auc: None,
                cl_dice: options
                    .cl_dice
                    .then(|| skeleton::cl_dice([(predicted, &ours), (truth, &theirs)], lattice.shape, index as u8 + 1)),
            };
            Some(Scores { metrics, voxels, lesions })
        })
        .collect()
}

/// ASSD, MSSD, HD95 and surface Dice, each from the distances of both directions together.
fn surface_metrics(predicted: &[Voxel], truth: &[Voxel], lattice: Lattice, tolerance: f64) -> [f64; 4] {
    if predicted.is_empty() || truth.is_empty() {
        let worst = lattice.diagonal();
        return [worst, worst, worst, 0.0];
    }
    let mut distances = distance::to_nearest(predicted, truth, lattice.spacing);
    distances.extend(distance::to_nearest(truth, predicted, lattice.spacing));
    distances.par_sort_unstable_by(f64::total_cmp);
    let count = distances.len() as f64;
    // Files store spacing in single precision, so five steps of 0.2 mm come to a little over 1 mm.
    let within = distances.partition_point(|&distance| distance <= tolerance * (1.0 + 1e-6));
    [
        distances.iter().sum::<f64>() / count,
        quantile(&distances, 1.0),
        quantile(&distances, 0.95),
        within as f64 / count,
    ]
}

/// Interpolates linearly between the two nearest ranks, as NumPy does by default.
fn quantile(sorted: &[f64], fraction: f64) -> f64 {
    let rank = fraction * (sorted.len() - 1) as f64;
    let (below, above) = (sorted[rank.floor() as usize], sorted[rank.ceil() as usize]);
    below + (above - below) * rank.fract()
}

/// The mean, or `None` of no values.
pub fn mean(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let (sum, count) = values.into_iter().fold((0.0, 0), |(sum, count), value| (sum + value, count + 1));
    (count > 0).then(|| sum / f64::from(count))
}
