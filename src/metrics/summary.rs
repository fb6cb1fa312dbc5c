//! From the scores of single cases to the figures that a paper prints.

use std::collections::BTreeMap;
use std::ops::Range;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rayon::prelude::*;
use serde::Serialize;

use super::{CaseDetection, LesionDetection, Metrics, Overlap, Scores, VoxelSize, mean, quantile};
use crate::data::{Class, Classes};

const RESAMPLES: usize = 2000;

/// One case's scores, for each class in order.
#[derive(Clone, Debug)]
pub struct CaseScores {
    pub name: String,
    /// "mm" where the spacing is known, and "px" otherwise.
    pub unit: &'static str,
    pub voxel: VoxelSize,
    /// Those that are not ignored.
    pub voxels: u64,
    pub classes: Vec<Option<Scores>>,
}

impl CaseScores {
    /// The mean over the classes that are in either map.
    pub fn dice(&self) -> Option<f64> {
        mean(self.classes.iter().flatten().filter_map(|scores| scores.metrics.dice))
    }

    /// The true and the predicted volume of a structure of this case.
    pub fn volumes(&self, scores: &Scores) -> [f64; 2] {
        [scores.voxels.truth, scores.voxels.predicted].map(|voxels| voxels as f64 * self.voxel.size)
    }
}

/// A class as the user knows it.
#[derive(Clone, Debug, Serialize)]
pub struct ClassName {
    /// Its value in the masks: a number, or a colour as text.
    #[serde(rename = "class")]
    pub value: serde_json::Value,
    #[serde(rename = "class_name")]
    pub name: String,
    #[serde(skip)]
    pub colour: [u8; 3],
}

impl ClassName {
    /// Those of the foreground classes.
    pub fn all(classes: &Classes) -> Vec<Self> {
        let name = |class: &Class| Self {
            value: serde_json::json!(class.value),
            name: class.name.clone(),
            colour: class.colour,
        };
        classes.foreground.iter().map(name).collect()
    }
}

/// One class in one case.
#[derive(Clone, Debug, Serialize)]
pub struct Row {
    pub name: String,
    #[serde(flatten)]
    pub class: ClassName,
    #[serde(flatten)]
    pub scores: Scores,
    pub unit: &'static str,
    pub true_volume: f64,
    pub predicted_volume: f64,
    pub volume_unit: &'static str,
}

/// Bland and Altman's figures for the predicted volumes less the true ones.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Agreement {
    pub bias: f64,
    /// The bias, less and plus 1.96 standard deviations.
    pub limits: [f64; 2],
    pub unit: &'static str,
}

impl Agreement {
    /// `None` for fewer than two structures, or for sizes in different units.
    fn new(cases: &[CaseScores], classes: Range<usize>) -> Option<Self> {
        let unit = cases
            .first()
            .map(|case| case.voxel.unit)
            .filter(|&unit| cases.iter().all(|case| case.voxel.unit == unit))?;
        let volumes =
            cases.iter().flat_map(|case| case.classes[classes.clone()].iter().flatten().map(|own| case.volumes(own)));
        let errors = volumes.map(|[truth, predicted]| predicted - truth);
        let (bias, reach) = (mean(errors.clone())?, 1.96 * deviation(errors)?);
        Some(Self { bias, limits: [bias - reach, bias + reach], unit })
    }
}

/// The figures of one class, or of all.
#[derive(Clone, Debug, Serialize)]
pub struct Summary {
    pub mean: Metrics<Option<f64>>,
    /// The sample standard deviation.
    pub std: Metrics<Option<f64>>,
    /// The percentile bootstrap's 95% interval of the mean, from resampling whole cases.
    pub ci95: Metrics<Option<[f64; 2]>>,
    /// Dice of the voxel counts summed over cases.
    pub pooled_dice: Option<f64>,
    /// These three are also over the voxels of all cases together, with those of the normal ones.
    pub pooled_recall: Option<f64>,
    pub pooled_specificity: Option<f64>,
    pub pooled_accuracy: Option<f64>,
    /// So is this, where there were probabilities. A part of an evaluation has none.
    pub pooled_auc: Option<f64>,
    pub scored: usize,
    /// In the truth alone. These are among the scored.
    pub missed: usize,
    /// In both, with no voxel in common. These are among the scored.
    pub misplaced: usize,
    /// In the prediction alone. These are among the scored.
    pub invented: usize,
    /// In neither, and left out.
    pub absent: usize,
    pub by_case: CaseDetection,
    pub by_lesion: LesionDetection,
    pub volume_agreement: Option<Agreement>,
}

impl Summary {
    fn new(whole: &[CaseScores], classes: Range<usize>) -> Self {
        let cases = &whole.iter().map(|case| &case.classes[classes.clone()]).collect::<Vec<_>>();
        let scored: Vec<&Scores> = cases.iter().copied().flatten().flatten().collect();
        let column = |metric: usize| scored.iter().filter_map(move |scores| scores.metrics.to_array()[metric]);
        let means = std::array::from_fn(|metric| mean(column(metric)));
        let deviations = std::array::from_fn(|metric| deviation(column(metric)));
        let pooled = scored.iter().map(|scores| scores.voxels).sum::<Overlap>();
        let voxels = whole.iter().map(|case| case.voxels).sum::<u64>() * classes.len() as u64;
        let absent = cases.len() * classes.len() - scored.len();
        Self {
            mean: Metrics::from_array(means),
            std: Metrics::from_array(deviations),
            ci95: Metrics::from_array(std::array::from_fn(|metric| interval_of_mean(cases, metric))),
            pooled_dice: pooled.dice(),
            pooled_recall: (pooled.truth > 0).then(|| pooled.both as f64 / pooled.truth as f64),
            pooled_specificity: pooled.specificity(voxels),
            pooled_accuracy: pooled.accuracy(voxels),
            pooled_auc: None,
            scored: scored.len(),
            missed: scored.iter().filter(|scores| scores.voxels.predicted == 0).count(),
            misplaced: scored
                .iter()
                .map(|own| own.voxels)
                .filter(|own| own.both == 0 && own.predicted.min(own.truth) > 0)
                .count(),
            invented: scored.iter().filter(|scores| scores.voxels.truth == 0).count(),
            absent,
            by_case: CaseDetection::new(&scored, absent),
            by_lesion: LesionDetection::new(&scored, cases.len()),
            volume_agreement: Agreement::new(whole, classes),
        }
    }
}

/// The classes of one case are not independent, so a case is drawn with all of them.
fn interval_of_mean(cases: &[&[Option<Scores>]], metric: usize) -> Option<[f64; 2]> {
    let add = |(sum, count): (f64, f64), (value, weight): (f64, f64)| (sum + value, count + weight);
    let totals: Vec<(f64, f64)> = (cases.iter())
        .map(|classes| classes.iter().flatten().filter_map(|scores| scores.metrics.to_array()[metric]))
        .map(|values| values.map(|value| (value, 1.0)).fold((0.0, 0.0), add))
        .filter(|&(_, count)| count > 0.0)
        .collect();
    bootstrap(totals.len(), |drawn| {
        let (sum, count) = drawn.iter().map(|&case| totals[case]).fold((0.0, 0.0), add);
        Some(sum / count)
    })
}

/// The 95% percentile interval of `statistic` over seeded resamples of the indices below `count`, which must be 2 or
/// more. Resamples for which it is undefined are passed over.
pub fn bootstrap(count: usize, statistic: impl Fn(&[usize]) -> Option<f64> + Sync) -> Option<[f64; 2]> {
    if count < 2 {
        return None;
    }
    let mut values: Vec<f64> = (0..RESAMPLES)
        .into_par_iter()
        .filter_map(|resample| {
            let mut random = ChaCha8Rng::seed_from_u64(resample as u64);
            statistic(&(0..count).map(|_| random.random_range(0..count)).collect::<Vec<_>>())
        })
        .collect();
    values.sort_by(f64::total_cmp);
    (!values.is_empty()).then(|| [quantile(&values, 0.025), quantile(&values, 0.975)])
}

/// The sample standard deviation, or `None` of fewer than two values.
pub fn deviation(values: impl Iterator<Item = f64> + Clone) -> Option<f64> {
    let (centre, count) = (mean(values.clone())?, values.clone().count());
    let squares: f64 = values.map(|value| (value - centre).powi(2)).sum();
    (count > 1).then(|| (squares / (count - 1) as f64).sqrt())
}

/// One class's summary.
#[derive(Clone, Debug, Serialize)]
pub struct ClassSummary {
    #[serde(flatten)]
    pub class: ClassName,
    #[serde(flatten)]
    pub summary: Summary,
}

/// The figures of the cases that share a site, a diagnosis or the like.
#[derive(Clone, Debug, Serialize)]
pub struct Group {
    pub name: String,
    #[serde(flatten)]
    pub overall: Summary,
    pub classes: Vec<ClassSummary>,
    /// The names of its cases.
    pub cases: Vec<String>,
}

/// A set of cases, scored. As JSON this is `test.json` and the output of `eval --json`.
#[derive(Clone, Debug, Serialize)]
pub struct Evaluation {
    /// Over every row of `cases`.
    #[serde(flatten)]
    pub overall: Summary,
    pub case_count: usize,
    /// The unit of distances, or "mm or px" where cases differ.
    pub unit: &'static str,
    pub tolerance: f64,
    pub classes: Vec<ClassSummary>,
    pub cases: Vec<Row>,
    /// The cases that have no class in either map, and so no row in `cases`.
    pub correct_normals: Vec<String>,
    /// What [`Evaluation::group_by`] was told that the groups are.
    pub grouped_by: Option<String>,
    pub groups: Vec<Group>,
    /// What all the rest was made from.
    #[serde(skip)]
    pub scores: Vec<CaseScores>,
}

impl Evaluation {
    /// Summarizes cases that were scored with the surface tolerance `tolerance`.
    pub fn new(cases: &[CaseScores], classes: &[ClassName], tolerance: f64) -> Self {
        let rows = cases.iter().flat_map(|case| {
            case.classes.iter().zip(classes).filter_map(|(scores, class)| {
                let (scores, name, class) = ((*scores)?, case.name.clone(), class.clone());
                let ([true_volume, predicted_volume], volume_unit) = (case.volumes(&scores), case.voxel.unit);
                Some(Row { name, class, scores, unit: case.unit, true_volume, predicted_volume, volume_unit })
            })
        });
        let summarize = |(index, class): (usize, &ClassName)| ClassSummary {
            class: class.clone(),
            summary: Summary::new(cases, index..index + 1),
        };
        let summaries: Vec<ClassSummary> = classes.iter().enumerate().map(summarize).collect();
        let unit = cases.first().map_or("px", |case| case.unit);
        Self {
            overall: match &summaries[..] {
                [only] => only.summary.clone(),
                _ => Summary::new(cases, 0..classes.len()),
            },
            case_count: cases.len(),
            unit: if cases.iter().all(|case| case.unit == unit) { unit } else { "mm or px" },
            tolerance,
            classes: summaries,
            cases: rows.collect(),
            correct_normals: cases.iter().filter(|case| case.dice().is_none()).map(|case| case.name.clone()).collect(),
            grouped_by: None,
            groups: Vec::new(),
            scores: cases.to_vec(),
        }
    }

    /// The evaluation of those cases whose names `keep` accepts.
    pub fn part(&self, keep: impl Fn(&str) -> bool) -> Self {
        self.of(&self.scores.iter().filter(|case| keep(&case.name)).cloned().collect::<Vec<_>>())
    }

    fn of(&self, cases: &[CaseScores]) -> Self {
        Self::new(cases, &self.classes.iter().map(|own| own.class.clone()).collect::<Vec<_>>(), self.tolerance)
    }

    /// Adds the figures of each group. `groups` names that of each case in order, and `by` says what they are.
    pub fn group_by(&mut self, by: &str, groups: impl IntoIterator<Item = String>) {
        let mut members = BTreeMap::<String, Vec<CaseScores>>::new();
        groups
            .into_iter()
            .zip(&self.scores)
            .for_each(|(name, case)| members.entry(name).or_default().push(case.clone()));
        let group = |(name, cases): (String, Vec<CaseScores>)| {
            let Self { overall, classes, .. } = self.of(&cases);
            Group { name, overall, classes, cases: cases.into_iter().map(|case| case.name).collect() }
        };
        (self.groups, self.grouped_by) = (members.into_iter().map(group).collect(), Some(by.to_owned()));
    }

    /// Each class's name and summary, and then the overall one if there are several classes.
    pub fn summaries(&self) -> impl Iterator<Item = (&str, &Summary)> {
        let overall = (self.classes.len() != 1).then_some(("all classes", &self.overall));
        self.classes.iter().map(|class| (class.class.name.as_str(), &class.summary)).chain(overall)
    }
}
