//! Whether structures were found at all: by case, and by lesion.

use serde::Serialize;

use super::{Components, Scores};

/// The components of one class in one case.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Lesions {
    pub truth: usize,
    /// The true ones that the prediction overlaps.
    pub detected: usize,
    pub predicted: usize,
    /// The predicted ones that overlap no true one.
    pub false_positives: usize,
}

impl Lesions {
    /// Those of classes 1 to `classes`.
    pub(crate) fn count(predicted: &[u8], truth: &[u8], shape: [usize; 3], classes: usize) -> Vec<Self> {
        let all_and_overlapped = |own: &[u8], other: &[u8]| {
            let mut counts = [[0; 2]; 256];
            Components::of(own, shape).for_each(|class, _, runs| {
                let [all, overlapped] = &mut counts[usize::from(class)];
                *all += 1;
                *overlapped += usize::from(runs.iter().any(|run| other[run.clone()].contains(&class)));
            });
            counts
        };
        let (of_truth, of_prediction) =
            rayon::join(|| all_and_overlapped(truth, predicted), || all_and_overlapped(predicted, truth));
        let lesions = |class: usize| {
            let ([truth, detected], [predicted, right]) = (of_truth[class], of_prediction[class]);
            Self { truth, detected, predicted, false_positives: predicted - right }
        };
        (1..=classes).map(lesions).collect()
    }
}

/// Detection by case. A structure is detected if the prediction overlaps it.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct CaseDetection {
    /// The cases that have the structure.
    pub positives: usize,
    pub detected: usize,
    /// The cases that do not have it.
    pub normals: usize,
    /// Those of them in which none is predicted.
    pub correct_normals: usize,
    pub sensitivity: Option<f64>,
    pub sensitivity_ci95: Option<[f64; 2]>,
    pub specificity: Option<f64>,
    pub specificity_ci95: Option<[f64; 2]>,
}

impl CaseDetection {
    /// `absent` counts the structures that are in neither map.
    pub(super) fn new(scored: &[&Scores], absent: usize) -> Self {
        let positives = scored.iter().filter(|scores| scores.voxels.truth > 0).count();
        let detected = scored.iter().filter(|scores| scores.voxels.both > 0).count();
        let normals = scored.len() - positives + absent;
        Self {
            positives,
            detected,
            normals,
            correct_normals: absent,
            sensitivity: ratio(detected, positives),
            sensitivity_ci95: wilson_interval(detected, positives),
            specificity: ratio(absent, normals),
            specificity_ci95: wilson_interval(absent, normals),
        }
    }
}

/// Detection by lesion, over all cases.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct LesionDetection {
    #[serde(flatten)]
    pub counts: Lesions,
    pub sensitivity: Option<f64>,
    pub precision: Option<f64>,
    /// Normal cases count too.
    pub false_positives_per_case: Option<f64>,
}

impl LesionDetection {
    pub(super) fn new(scored: &[&Scores], cases: usize) -> Self {
        let sum = |part: fn(&Lesions) -> usize| scored.iter().map(|scores| part(&scores.lesions)).sum();
        let counts = Lesions {
            truth: sum(|own| own.truth),
            detected: sum(|own| own.detected),
            predicted: sum(|own| own.predicted),
            false_positives: sum(|own| own.false_positives),
        };
        Self {
            counts,
            sensitivity: ratio(counts.detected, counts.truth),
            precision: ratio(counts.predicted - counts.false_positives, counts.predicted),
            false_positives_per_case: ratio(counts.false_positives, cases),
        }
    }
}

fn ratio(part: usize, whole: usize) -> Option<f64> {
    (whole > 0).then(|| part as f64 / whole as f64)
}

/// Wilson's 95% interval of a proportion. A bootstrap would give 12 of 12 an interval of no width.
fn wilson_interval(successes: usize, trials: usize) -> Option<[f64; 2]> {
    const Z: f64 = 1.959963984540054;
    let (p, n) = (ratio(successes, trials)?, trials as f64);
    let (centre, reach) = (p + Z * Z / (2.0 * n), Z * (p * (1.0 - p) / n + Z * Z / (4.0 * n * n)).sqrt());
    Some([centre - reach, centre + reach].map(|end| (end / (1.0 + Z * Z / n)).clamp(0.0, 1.0)))
}
