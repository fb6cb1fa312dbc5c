//! `test.json`: the test scores, with what qualifies them.

use std::collections::HashSet;

use serde::Serialize;

use crate::data::{Dataset, Split};
use crate::messages::counted;
use crate::metrics::Evaluation;

#[derive(Serialize)]
pub struct TestScores<'a> {
    #[serde(flatten)]
    evaluation: &'a Evaluation,
    pub notes: Vec<String>,
    /// The test cases that are nearly equal to a training case, or may be of its patient.
    near_training: Vec<&'a str>,
    /// The scores of the others, where there are both kinds.
    without_near_training: Option<Evaluation>,
}

impl<'a> TestScores<'a> {
    /// `evaluation` is that of the test cases of `split`.
    pub fn new(evaluation: &'a Evaluation, dataset: &'a Dataset, split: &Split) -> Self {
        let (caveats, name) = (dataset.caveats(split), |case: &usize| dataset.cases()[*case].name.as_str());
        let (near, others): (Vec<usize>, Vec<usize>) =
            split.test.iter().partition(|case| caveats.near_training.binary_search(case).is_ok());
        let others: HashSet<&str> = others.iter().map(name).collect();
        let without = (!near.is_empty() && !others.is_empty()).then(|| evaluation.part(|name| others.contains(name)));
        Self {
            evaluation,
            notes: caveats.notes,
            near_training: near.iter().map(name).collect(),
            without_near_training: without,
        }
    }

    /// A sentence with Dice for all test cases and for those that are not near a training case, if the two differ.
    pub fn comparison(&self) -> Option<String> {
        let dice =
            |scores: &Evaluation| scores.overall.mean.dice.map_or("undefined".into(), |dice| format!("{dice:.4}"));
        let near = counted(self.near_training.len(), "test case");
        let near = format!("{near} of {} may share an image or a patient with training", self.evaluation.case_count);
        match &self.without_near_training {
            Some(rest) => {
                Some(format!("{near}: Dice is {} with them, and {} without", dice(self.evaluation), dice(rest)))
            }
            None => (!self.near_training.is_empty()).then(|| format!("{near}, so no score is free of them")),
        }
    }
}
