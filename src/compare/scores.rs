//! From the runs' `test.json` to each network's figures, and to its paired differences from another network.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::Value;

use crate::metrics::{Metrics, bootstrap, deviation, mean};

/// Dice, IoU, RAVD, ASSD and MSSD, the five of the D2HU-Net paper, as places in [`crate::metrics::COLUMNS`].
pub const METRICS: [usize; 5] = [0, 1, 2, 4, 5];

/// What a comparison needs of an [`Evaluation`](crate::metrics::Evaluation).
#[derive(Deserialize)]
pub struct RunScores {
    pub unit: String,
    pub cases: Vec<Structure>,
}

/// One class in one case.
#[derive(Deserialize)]
pub struct Structure {
    pub name: String,
    pub class: Value,
    #[serde(flatten)]
    pub metrics: Metrics<Option<f64>>,
}

impl RunScores {
    pub fn read(path: &Path) -> Result<Self> {
        let read = || -> Result<Self> { Ok(serde_json::from_slice(&std::fs::read(path)?)?) };
        read().with_context(|| format!("cannot read {}; delete it to have that run tested again", path.display()))
    }
}

/// The test cases, in the groups that a bootstrap draws whole: one patient's cases are not independent.
pub struct Patients<'a> {
    pub count: usize,
    of_case: HashMap<&'a str, usize>,
}

impl<'a> Patients<'a> {
    pub fn new(groups: Vec<Vec<&'a str>>) -> Self {
        let cases = groups.iter().enumerate().flat_map(|(patient, names)| names.iter().map(move |&n| (n, patient)));
        Self { count: groups.len(), of_case: cases.collect() }
    }
}

/// One network's values of one metric: for each run and each patient, those of the structures that have one.
pub struct Sample(Vec<Vec<Vec<f64>>>);

/// One network's figures for one metric.
#[derive(Clone, Copy, Debug)]
pub struct Figure {
    /// Each run's mean, averaged over the seeds.
    pub mean: Option<f64>,
    /// Each run's sample standard deviation over the test structures, averaged over the seeds.
    pub over_cases: Option<f64>,
    /// The sample standard deviation of the runs' means.
    pub over_seeds: Option<f64>,
    /// `mean`, less that of the first network.
    pub difference: Option<f64>,
    /// Its 95% interval.
    pub interval: Option<[f64; 2]>,
}

impl Sample {
    /// The values of one `class`, or of all.
    pub fn new(runs: &[RunScores], class: Option<&Value>, metric: usize, patients: &Patients) -> Result<Self> {
        let by_patient = |run: &RunScores| {
            let mut values = vec![Vec::new(); patients.count];
            for own in run.cases.iter().filter(|own| class.is_none_or(|class| *class == own.class)) {
                let patient = patients.of_case.get(own.name.as_str());
                let patient = patient.with_context(|| format!("a run scored {}, which is no test case", own.name))?;
                values[*patient].extend(own.metrics.to_array()[metric]);
            }
            Ok(values)
        };
        runs.iter().map(by_patient).collect::<Result<_>>().map(Self)
    }

    /// With a `baseline`, both networks are scored on the same resamples of the patients, so that a patient who is hard
    /// for both widens the interval by nothing.
    pub fn figure(&self, baseline: Option<&Self>) -> Figure {
        let runs = || self.0.iter().map(|run| run.iter().flatten().copied());
        let everyone: Vec<usize> = (0..self.0[0].len()).collect();
        let difference = |drawn: &[usize]| Some(self.mean_of(drawn)? - baseline?.mean_of(drawn)?);
        Figure {
            mean: self.mean_of(&everyone),
            over_cases: mean(runs().filter_map(deviation)),
            over_seeds: deviation(runs().filter_map(mean)),
            difference: difference(&everyone),
            interval: baseline.and_then(|_| bootstrap(everyone.len(), difference)),
        }
    }

    fn mean_of(&self, patients: &[usize]) -> Option<f64> {
        mean(self.0.iter().filter_map(|run| mean(patients.iter().flat_map(|&patient| run[patient].iter().copied()))))
    }
}
