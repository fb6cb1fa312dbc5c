//! What a run's `report.html` shows, and the observer that renews it.

use anyhow::Result;

use super::write_queue::WriteQueue;
use crate::backend::Device;
use crate::data::Split;
use crate::metrics::Evaluation;
use crate::predict::{Predictor, Scoring, Test, TestScores, save_figures};
use crate::report::{Report, Results, Series};
use crate::train::folder::{REPORT, RunFolder, TEST};
use crate::train::{Config, Event, Job, Observer, Row, State, describe, methods, spelling, splits};

/// The parts of the report that outlive a row of the history.
pub struct Page {
    title: String,
    pub facts: Vec<(&'static str, String)>,
    pub results: Vec<Results>,
    methods: String,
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
        Self {
            title: format!("Training on {}{fold}", config.data_name()),
            facts,
            results: Vec::new(),
            methods: String::new(),
        }
    }

    /// Scores the test cases, if there are any, and keeps their masks and `test.json`. `steps` has each model's.
    #[allow(clippy::too_many_arguments, reason = "a cross-validation has no one state that holds them")]
    pub fn test(
        &mut self,
        folder: &RunFolder,
        predictor: &mut Predictor,
        job: &Job,
        config: &Config,
        split: &Split,
        steps: &[usize],
        weights: String,
    ) -> Result<Option<Evaluation>> {
        self.methods = methods::paragraph(job, config, split, steps, &weights, predictor);
        let (start, dataset) = (splits::note_on_start(job, split)?.inspect(|note| log::info!("{note}")), &job.dataset);
        if split.test.is_empty() {
            self.facts.extend(dataset.caveats(split).notes.into_iter().chain(start).map(|note| ("note", note)));
            return Ok(None);
        }
        let test = Test::new(dataset, &split.test, dataset.classes(), &Scoring::default())?;
        let mut test = test.writing_to(folder.path(), Test::MASKS)?;
        test.run(predictor, &split.test)?;
        let (evaluation, examples) = test.finish()?;
        let mut scores = TestScores::new(&evaluation, dataset, dataset.caveats(split));
        let comparison = scores.comparison().inspect(|line| log::info!("{line}"));
        scores.notes.extend(start.into_iter().chain(comparison));
        folder.write(TEST, serde_json::to_vec_pretty(&scores)?)?;
        self.facts.extend(scores.notes.into_iter().map(|note| ("note", note)));
        self.results.insert(0, Results { split: "Test", weights, evaluation: evaluation.clone(), examples });
        Ok(Some(evaluation))
    }

    /// Writes the page of a cross-validation, with the history of each fold so far.
    pub fn write(&self, folder: &RunFolder, status: &str, config: &Config, folds: &[Vec<Row>]) -> Result<()> {
        let curves = |value| {
            Vec::from_iter(folds.iter().zip(1..).map(|(rows, fold)| series(&format!("fold {fold}"), rows, value)))
        };
        let charts = vec![("Training loss", curves(|row| row.loss)), ("Validation Dice", curves(|row| row.val_dice))];
        self.save(folder, &self.report(status, &config.to_toml()?, charts, None))
    }

    /// Writes that of one model.
    pub fn write_for(&self, folder: &RunFolder, status: &str, state: &State) -> Result<()> {
        self.save(folder, &self.report_for(status, &state.config.to_toml()?, state))
    }

    /// Figures are saved once there is nothing more to add to them, which is when the methods are known.
    fn save(&self, folder: &RunFolder, report: &Report) -> Result<()> {
        folder.write(REPORT, report.to_html())?;
        if self.methods.is_empty() { Ok(()) } else { save_figures(report, folder.path()) }
    }

    fn report_for<'a>(&'a self, status: &'a str, config: &'a str, state: &'a State) -> Report<'a> {
        let rows = state.history();
        let charts = vec![
            ("Loss", vec![series("training", rows, |row| row.loss), series("validation", rows, |row| row.val_loss)]),
            ("Validation Dice", vec![series("validation", rows, |row| row.val_dice)]),
        ];
        self.report(status, config, charts, state.results.as_ref())
    }

    /// The scores of a `validation` stand in until there are others.
    fn report<'a>(
        &'a self,
        status: &'a str,
        config: &'a str,
        charts: Vec<(&'static str, Vec<Series>)>,
        validation: Option<&'a Results>,
    ) -> Report<'a> {
        let Self { title, facts, results, methods } = self;
        let results = results.iter().chain(validation.filter(|_| results.is_empty())).collect();
        Report { title, status, facts, charts, results, methods, config }
    }
}

fn series(name: &str, rows: &[Row], value: fn(&Row) -> Option<f64>) -> Series {
    Series { name: name.into(), points: rows.iter().filter_map(|row| Some((row.step as f64, value(row)?))).collect() }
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
                if matches!(event, Event::Start) {
                    Test::remove_files(self.folder.path(), Test::MASKS)?;
                }
                let status = format!("Training, {}.", state.place());
                let html = self.page.report_for(&status, &state.config.to_toml()?, state).to_html();
                self.queue.write(REPORT, html.into())
            }
            Event::End => self.queue.flush(),
            _ => Ok(()),
        }
    }
}
