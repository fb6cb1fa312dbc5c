//! What a run's `report.html` shows.

use anyhow::Result;

use super::folder::{REPORT, RunFolder, TEST};
use super::history::{History, Row};
use super::job::Job;
use super::splits;
use super::verdict::Verdict;
use crate::data::Split;
use crate::messages::say;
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
    /// Scores the test cases, if there are any, for this page and for `test.json`.
    pub fn finish(
        &mut self,
        folder: &RunFolder,
        predictor: &mut Predictor,
        job: &Job,
        split: &Split,
        weights: String,
    ) -> Result<Option<Evaluation>> {
        let start = splits::note_on_start(job, split)?;
        start.iter().for_each(say);
        if split.test.is_empty() {
            self.facts.extend(job.dataset.caveats(split).notes.into_iter().chain(start).map(|note| ("note", note)));
            return Ok(None);
        }
        let (evaluation, examples) = predictor.assess(&job.dataset, &split.test)?;
        let mut verdict = Verdict::new(&evaluation, &job.dataset, split);
        let comparison = verdict.comparison().inspect(|line| say(line));
        verdict.notes.extend(start.into_iter().chain(comparison));
        folder.write(TEST, serde_json::to_vec_pretty(&verdict)?)?;
        self.facts.extend(verdict.notes.into_iter().map(|note| ("note", note)));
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
