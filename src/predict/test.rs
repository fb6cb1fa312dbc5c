//! Tests models on labelled cases. `d2hu test` and the end of `d2hu train` are both this.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Result, bail};
use serde::Serialize;

use super::gallery::Gallery;
use super::measurements::{MEASUREMENTS, MeasurementsFile};
use super::results_folder::ResultsFolder;
use super::scoring::{FieldsOfView, Groups};
use super::{Predictor, Scoring, folder};
use crate::atomic;
use crate::data::{Caveats, Class, Classes, Dataset, Given, Mask, Prediction};
use crate::messages::{Progress, counted};
use crate::metrics::{CaseScores, ClassName, Evaluation, Measurement, Scorer};
use crate::report::{Example, Report};

const FIGURES: &str = "figures";
const CASES: &str = "cases.csv";
/// The AUC needs every class's probabilities in memory, and says nothing where nearly all of a large scan is background.
const MOST_PROBABILITIES: usize = 1 << 24;

pub(super) fn probabilities_fit(dataset: &Dataset, cases: &[usize], classes: usize) -> bool {
    cases.iter().all(|&case| dataset.cases()[case].grid.voxels() * classes <= MOST_PROBABILITIES)
}

/// The scoring of some cases of a dataset, by one predictor or by one for each part of them.
pub struct Test<'a> {
    dataset: &'a Dataset,
    /// The model's.
    classes: Classes,
    /// For each class of the dataset, the model's.
    table: [u8; 256],
    scorer: Scorer,
    groups: Option<Groups>,
    fields: Option<FieldsOfView>,
    with_auc: bool,
    given: Option<&'a Given>,
    files: Option<(ResultsFolder, MeasurementsFile)>,
    gallery: Gallery,
    scores: Vec<CaseScores>,
}

impl<'a> Test<'a> {
    /// The usual folder for the masks.
    pub const MASKS: &'static str = "test-masks";

    /// Prepares to score `cases` with models of these `classes`.
    pub fn new(dataset: &'a Dataset, cases: &[usize], classes: &Classes, scoring: &Scoring) -> Result<Self> {
        let names: Vec<String> = cases.iter().map(|&case| dataset.cases()[case].name.clone()).collect();
        let column =
            |heading: &str| dataset.column(heading).map(|all| cases.iter().map(|&case| all[case].clone()).collect());
        Ok(Self {
            dataset,
            classes: classes.clone(),
            table: class_table(dataset.classes(), classes)?,
            scorer: Scorer::new(classes, scoring.metrics),
            groups: scoring.groups(&names, column)?,
            fields: scoring.fields_of_view(&names)?,
            with_auc: probabilities_fit(dataset, cases, classes.count()),
            given: None,
            files: None,
            gallery: Gallery::default(),
            scores: Vec::new(),
        })
    }

    /// For data that the models were not trained on: reads each scan from its files, and checks it as `predict` does.
    pub fn checking(self, given: &'a Given) -> Self {
        Self { given: Some(given), ..self }
    }

    /// Writes `measurements.csv`, `cases.csv` and a folder of `masks` into `out`, in place of any earlier test's.
    pub fn writing_to(self, out: &Path, masks: &str) -> Result<Self> {
        let masks = ResultsFolder::replace(&out.join(masks))?;
        folder::note_classes(masks.path(), &self.classes)?;
        Ok(Self { files: Some((masks, MeasurementsFile::create(out)?)), ..self })
    }

    /// Removes what [`Test::writing_to`] wrote in `out`, if anything.
    pub fn remove_files(out: &Path, masks: &str) -> Result<()> {
        if out.join(masks).exists() {
            // They may have been deleted already.
            [CASES, MEASUREMENTS].iter().for_each(|table| drop(std::fs::remove_file(out.join(table))));
            ResultsFolder::replace(&out.join(masks))?;
        }
        Ok(())
    }

    /// Predicts and scores some of the cases.
    pub fn run(&mut self, predictor: &mut Predictor, cases: &[usize]) -> Result<()> {
        let progress = self.files.as_ref().map(|_| Progress::new("testing", cases.len()));
        let score = |case, prediction: Prediction, truth| {
            self.score(case, prediction, truth).inspect(|_| progress.iter().for_each(|progress| progress.advance(1)))
        };
        let scores = predictor.each(self.dataset, cases, self.given, self.with_auc, score)?;
        self.scores.extend(scores);
        Ok(())
    }

    fn score(
        &self,
        case: usize,
        Prediction { mask: mut found, probabilities, .. }: Prediction,
        mut truth: Mask,
    ) -> Result<CaseScores> {
        let name = &self.dataset.cases()[case].name;
        if let Some((folder, _)) = &self.files {
            found
                .write(&folder.add(&format!("{name}.{}", self.classes.mask_extension(&found.grid)))?, &self.classes)?;
        }
        if let Some(given) = self.given {
            truth.grid = given.spaced(&truth.grid)?;
            found.grid = truth.grid.clone();
        }
        if let Some((_, measurements)) = &self.files {
            measurements.add(&Measurement::all(name, &found, &ClassName::all(&self.classes)))?;
        }
        truth.classes.iter_mut().for_each(|class| *class = self.table[usize::from(*class)]);
        self.fields.iter().try_for_each(|fields| fields.apply(name, &mut truth))?;
        let mut scores = self.scorer.score(name, &found, &truth);
        probabilities.iter().enumerate().for_each(|(index, own)| self.scorer.add_auc(&mut scores, index, own, &truth));
        self.gallery.offer(self.dataset, case, &scores, &found, &truth)?;
        Ok(scores)
    }

    pub(super) fn into_scores(self) -> Vec<CaseScores> {
        self.scores
    }

    /// The scores, and pictures of the worst cases and of the best.
    pub fn finish(mut self) -> Result<(Evaluation, Vec<Example>)> {
        self.files.iter().try_for_each(|(_, measurements)| measurements.rewrite())?;
        self.scores.sort_by(|a, b| a.name.cmp(&b.name));
        let mut evaluation = self.scorer.finish(&self.scores);
        self.groups.inspect(|groups| groups.add_to(&mut evaluation));
        if let Some((masks, _)) = &self.files {
            atomic::write(&masks.path().with_file_name(CASES), evaluation.to_csv()?)?;
        }
        Ok((evaluation, self.gallery.finish(self.dataset, &self.classes)?))
    }
}

/// Classes meet by name where both sides have names, and otherwise by value.
fn class_table(truth: &Classes, model: &Classes) -> Result<[u8; 256]> {
    let is_named = |class: &Class| class.name != class.value.to_string();
    let mut table = std::array::from_fn(|class| class as u8);
    for (class, place) in truth.foreground.iter().zip(&mut table[1..]) {
        let by_name =
            model.foreground.iter().position(|own| is_named(own) && own.name.eq_ignore_ascii_case(&class.name));
        let by_value =
            model.foreground.iter().position(|own| own.value == class.value && !(is_named(own) && is_named(class)));
        let as_yes = (folder::is_yes(truth) && folder::is_yes(model)).then_some(0);
        let Some(index) = by_name.or(by_value).or(as_yes) else {
            let show = |class: &Class| {
                if is_named(class) { format!("{} ({})", class.value, class.name) } else { class.name.clone() }
            };
            bail!(
                "the true masks have the class {}, and the model's classes are {}; choose the values to score with --foreground, \
                 or save the masks with the model's values and names",
                show(class),
                Vec::from_iter(model.foreground.iter().map(show)).join(", ")
            );
        };
        *place = index as u8 + 1;
    }
    Ok(table)
}

/// Writes a report's figures into `out/figures`, in place of any earlier ones.
pub fn save_figures(report: &Report, out: &Path) -> Result<()> {
    let folder = ResultsFolder::replace(&out.join(FIGURES))?;
    report.figures().into_iter().try_for_each(|(name, bytes)| atomic::write(&folder.add(&name)?, bytes))
}

/// `test.json`: the scores, with what qualifies them.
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
    pub fn new(evaluation: &'a Evaluation, dataset: &'a Dataset, caveats: Caveats) -> Self {
        let near_training =
            Vec::from_iter(caveats.near_training.iter().map(|&case| dataset.cases()[case].name.as_str()));
        let near: HashSet<&str> = near_training.iter().copied().collect();
        let has_both = (1..evaluation.case_count).contains(&near.len());
        let without_near_training = has_both.then(|| evaluation.part(|name| !near.contains(name)));
        Self { evaluation, notes: caveats.notes, near_training, without_near_training }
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
