//! From the scores of single cases to the figures that a paper prints.

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rayon::prelude::*;
use serde::Serialize;

use super::{Metrics, Overlap, Scores, mean, quantile};

const RESAMPLES: usize = 2000;

/// One case's scores, for each class in order.
#[derive(Clone, Debug)]
pub struct CaseScores {
    pub name: String,
    /// "mm" where the spacing is known, and "px" otherwise.
    pub unit: &'static str,
    pub classes: Vec<Option<Scores>>,
}

impl CaseScores {
    /// The mean over the classes that are in either map.
    pub fn dice(&self) -> Option<f64> {
        mean(self.classes.iter().flatten().filter_map(|scores| scores.metrics.dice))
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
    pub scored: usize,
    /// In the truth alone. These are among the scored.
    pub missed: usize,
    /// In the prediction alone. These are among the scored.
    pub invented: usize,
    /// In neither, and left out.
    pub absent: usize,
}

impl Summary {
    fn new(cases: &[&[Option<Scores>]]) -> Self {
        let scored: Vec<&Scores> = cases.iter().copied().flatten().flatten().collect();
        let column = |metric: usize| scored.iter().filter_map(move |scores| scores.metrics.to_array()[metric]);
        let means = std::array::from_fn(|metric| mean(column(metric)));
        let deviations = std::array::from_fn(|metric| deviation(column(metric)));
        Self {
            mean: Metrics::from_array(means),
            std: Metrics::from_array(deviations),
            ci95: Metrics::from_array(std::array::from_fn(|metric| interval_of_mean(cases, metric))),
            pooled_dice: scored.iter().map(|scores| scores.voxels).sum::<Overlap>().dice(),
            scored: scored.len(),
            missed: scored.iter().filter(|scores| scores.voxels.predicted == 0).count(),
            invented: scored.iter().filter(|scores| scores.voxels.truth == 0).count(),
            absent: cases.iter().map(|classes| classes.len()).sum::<usize>() - scored.len(),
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
}

impl Evaluation {
    /// Summarizes cases that were scored with the surface tolerance `tolerance`.
    pub fn new(cases: &[CaseScores], classes: &[ClassName], tolerance: f64) -> Self {
        let summarize = |range: std::ops::Range<usize>| {
            Summary::new(&cases.iter().map(|case| &case.classes[range.clone()]).collect::<Vec<_>>())
        };
        let rows = cases.iter().flat_map(|case| {
            case.classes.iter().zip(classes).filter_map(|(scores, class)| {
                Some(Row { name: case.name.clone(), class: class.clone(), scores: (*scores)?, unit: case.unit })
            })
        });
        let unit = cases.first().map_or("px", |case| case.unit);
        Self {
            overall: summarize(0..classes.len()),
            case_count: cases.len(),
            unit: if cases.iter().all(|case| case.unit == unit) { unit } else { "mm or px" },
            tolerance,
            classes: (classes.iter().enumerate())
                .map(|(index, class)| ClassSummary { class: class.clone(), summary: summarize(index..index + 1) })
                .collect(),
            cases: rows.collect(),
        }
    }

    /// Each class's name and summary, and then the overall one if there are several classes.
    pub fn summaries(&self) -> impl Iterator<Item = (&str, &Summary)> {
        let overall = (self.classes.len() != 1).then_some(("all classes", &self.overall));
        self.classes.iter().map(|class| (class.class.name.as_str(), &class.summary)).chain(overall)
    }
}
