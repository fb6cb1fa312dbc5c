//! What a run's `report.html` shows, and the observer that renews it.

use anyhow::Result;

use super::write_queue::WriteQueue;
use crate::backend::Device;
use crate::data::Split;
use crate::metrics::Evaluation;
use crate::predict::Predictor;
use crate::report::{Report, Results, Series};
use crate::train::folder::{REPORT, RunFolder, TEST};
use crate::train::test_scores::TestScores;
use crate::train::{Config, Event, Job, Observer, Row, State, describe, spelling, splits};

/// The parts of the report that outlive a row of the history.
pub struct Page {
    title: String,
    pub facts: Vec<(&'static str, String)>,
    test: Option<Results>,
}

impl Page {
    /// With the facts that hold for every fold.
    pub fn new(config: &Config, device: &Device) -> Self {
        let Config { optimizer, rate, weight_decay, batch, .. } = config;
        let fold = config.fold.map_or(String::new(), |fold| format!(", fold {fold}"));
        let (name, schedule) = (spelling(&config.recipe), spelling(&config.schedule));
        let average = if config.average { ", weights averaged" } else { "" };
        let recipe =
            format!("{name}: {optimizer:?} at {rate} ({schedule}), decay {weight_decay}, batch {batch}{average}");
        let facts =
            vec![("device", device.to_string()), ("network", describe(config.architecture)), ("recipe", recipe)];
        Self { title: format!("Training on {}{fold}", config.data_name()), facts, test: None }
    }

    /// Scores the test cases, if there are any, for this page and for `test.json`.
    pub fn test(
        &mut self,
        folder: &RunFolder,
        predictor: &mut Predictor,
        job: &Job,
        split: &Split,
        weights: String,
    ) -> Result<Option<Evaluation>> {
        let start = splits::note_on_start(job, split)?.inspect(|note| log::info!("{note}"));
        if split.test.is_empty() {
            self.facts.extend(job.dataset.caveats(split).notes.into_iter().chain(start).map(|note| ("note", note)));
            return Ok(None);
        }
        let (evaluation, examples) = predictor.assess(&job.dataset, &split.test)?;
        let mut scores = TestScores::new(&evaluation, &job.dataset, split);
        let comparison = scores.comparison().inspect(|line| log::info!("{line}"));
        scores.notes.extend(start.into_iter().chain(comparison));
        folder.write(TEST, serde_json::to_vec_pretty(&scores)?)?;
        self.facts.extend(scores.notes.into_iter().map(|note| ("note", note)));
        self.test = Some(Results { split: "Test", weights, evaluation: evaluation.clone(), examples });
        Ok(Some(evaluation))
    }

    /// Writes the page of a cross-validation, which has no history of its own.
    pub fn write(&self, folder: &RunFolder, status: &str, config: &Config) -> Result<()> {
        folder.write(REPORT, self.to_html(status, config, &[], None)?)
    }

    /// Writes that of one model.
    pub fn write_for(&self, folder: &RunFolder, status: &str, state: &State) -> Result<()> {
        folder.write(REPORT, self.to_html(status, &state.config, state.history(), state.results.as_ref())?)
    }

    fn to_html(&self, status: &str, config: &Config, history: &[Row], validation: Option<&Results>) -> Result<String> {
        let series = |name, value: fn(&Row) -> Option<f64>| Series {
            name,
            points: history.iter().filter_map(|row| Some((row.step as f64, value(row)?))).collect(),
        };
        let charts = vec![
            ("Loss", vec![series("training", |row| row.loss), series("validation", |row| row.val_loss)]),
            ("Validation Dice", vec![series("validation", |row| row.val_dice)]),
        ];
        let (Self { title, facts, test }, config) = (self, &config.to_toml()?);
        Ok(Report { title, status, facts, charts, results: test.as_ref().or(validation), config }.to_html())
    }
}

/// Renews the report after each row.
pub struct Reporter<'a> {
    folder: &'a RunFolder,
    page: &'a Page,
    queue: WriteQueue,
}

impl<'a> Reporter<'a> {
    pub fn new(folder: &'a RunFolder, page: &'a Page) -> Self {
        Self { folder, page, queue: WriteQueue::new(folder.path()) }
    }
}

impl Observer for Reporter<'_> {
    fn observe(&mut self, event: &mut Event, state: &State) -> Result<()> {
        match event {
            Event::Start | Event::Row(_) if state.ending().is_none() => {
                // Scores of a shorter run must not pass for those of this one.
                self.folder.remove(TEST)?;
                let status = format!("Training, {}.", state.place());
                let html = self.page.to_html(&status, &state.config, state.history(), state.results.as_ref())?;
                self.queue.write(REPORT, html.into())
            }
            Event::End => self.queue.flush(),
            _ => Ok(()),
        }
    }
}
