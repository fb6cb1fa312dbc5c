//! What a run's `report.html` shows.

use anyhow::Result;

use super::folder::{REPORT, RunFolder, TEST};
use super::history::{History, Row};
use crate::data::Dataset;
use crate::metrics::Evaluation;
use crate::predict::Predictor;
use crate::report::{Report, Results, Series};

/// The parts of the report that outlive a row of the history.
pub struct Page {
    pub title: String,
    pub facts: Vec<(&'static str, String)>,
    pub config: String,
    pub results: Option<Results>,
}

impl Page {
    /// Scores the test `cases`, if there are any, for this page and for `test.json`.
    pub fn finish(
        &mut self,
        folder: &RunFolder,
        predictor: &mut Predictor,
        dataset: &Dataset,
        cases: &[usize],
        weights: String,
    ) -> Result<Option<Evaluation>> {
        if cases.is_empty() {
            return Ok(None);
        }
        let (evaluation, examples) = predictor.assess(dataset, cases)?;
        folder.write(TEST, serde_json::to_vec_pretty(&evaluation)?)?;
        self.results = Some(Results { split: "Test", weights, evaluation: evaluation.clone(), examples });
        Ok(Some(evaluation))
    }

    pub fn write(&self, folder: &RunFolder, status: &str, history: &History) -> Result<()> {
        folder.write(REPORT, self.to_html(status, history))
    }

    pub fn to_html(&self, status: &str, history: &History) -> String {
        let series = |name, value: fn(&Row) -> Option<f64>| Series {
            name,
            points: history.0.iter().filter_map(|row| Some((row.step as f64, value(row)?))).collect(),
        };
        let charts = vec![
            ("Loss", vec![series("training", |row| row.loss), series("validation", |row| row.val_loss)]),
            ("Validation Dice", vec![series("validation", |row| row.val_dice)]),
        ];
        let Self { title, facts, config, results } = self;
        Report { title, status, facts, charts, results: results.as_ref(), config }.to_html()
    }
}
