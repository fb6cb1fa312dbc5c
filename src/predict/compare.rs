//! Scores any tool's mask files against the true ones.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use rayon::prelude::*;

use super::files::probability_folder;
use super::folder::is_yes;
use super::pairing::{by_name, masks_at};
use super::{Scoring, folder};
use crate::data::{Class, Samples, Scan, stem};
use crate::data::{Classes, DataOptions, Grid, Label, LabelMode, LabelOptions, LabelRule, Mask, Source};
use crate::data::{MAX_CLASSES, MaskSet, NoPairs, TrueMasks, Undrawn, all_or_refuse, declared_labels};
use crate::metrics::{CaseScores, Evaluation, Scorer};

/// How to compare.
pub struct Comparison {
    /// How the truth is read.
    pub reading: DataOptions,
    /// Whether cases without a prediction are left out. They are an error otherwise.
    pub subset: bool,
    pub scoring: Scoring,
    /// Whether to read the probabilities that lie among the predictions, for the AUC.
    pub probabilities: bool,
    /// Millimetres along x, y and perhaps z for files that have none, or empty.
    pub spacing: Vec<f64>,
}

/// The true masks, by their index.
enum Truth {
    Dataset(Box<TrueMasks>),
    Files(Vec<Source>, Box<LabelRule>),
}

impl Comparison {
    pub fn evaluate(&self, predictions: &Path, truth: &Path) -> Result<Evaluation> {
        let mut predicted = masks_at(predictions)?;
        // Only a dataset's layout knows which of its files are masks, and which belong together.
        let dataset = match TrueMasks::open(truth, &self.reading) {
            Err(error) if !error.is::<NoPairs>() => return Err(error),
            dataset => dataset,
        };
        if let Ok(dataset) = &dataset {
            name_after_cases(&mut predicted, dataset);
        }
        let files = if dataset.is_ok() { Vec::new() } else { masks_at(truth)? };
        let names: Vec<String> = match &dataset {
            Ok(dataset) => dataset.images().map(|image| image.name.clone()).collect(),
            Err(_) => files.iter().map(|file| file.name.clone()).collect(),
        };
        let one_pair = predictions.is_file() && truth.is_file() && dataset.is_err();
        let pairs = if one_pair { Ok(vec![(0, &predicted[0])]) } else { self.pairs(&names, &predicted) };
        let (labels, truth) = match dataset {
            Ok(dataset) => (dataset.label_options(), Truth::Dataset(dataset.into())),
            Err(error) if holds_images(&names) => return Err(error),
            Err(_) => {
                pairs.as_ref().map_err(|error| anyhow::anyhow!("{error}"))?;
                let labels = self.reading.labels.clone().or(declared_labels(truth)?);
                let rule = LabelRule::decide(&files.iter().map(Source::path).collect::<Vec<_>>(), &labels)?;
                (LabelOptions { rule: self.reading.labels.rule, ..labels }, Truth::Files(files, rule.into()))
            }
        };
        let pairs = pairs?;
        match &truth {
            Truth::Dataset(dataset) => dataset.confirm()?,
            Truth::Files(_, rule) => rule.confirm()?,
        }
        let paths: Vec<&Path> = pairs.iter().map(|(_, file)| file.path()).collect();
        let true_names = labels.names_by_value()?.into_iter().chain(truth.classes().names()).collect();
        let found = MaskSet::read(&paths, &true_names, folder::noted_classes(predictions)?)?;
        let is_exact = labels.rule == Some(LabelMode::Exact);
        let rule = prediction_rule(&found, truth.classes(), labels)?;
        let (classes, table) = joined_classes(truth.classes(), &rule.classes)?;
        if !is_exact {
            check_values_meet(truth.classes(), &rule.classes, &table)?;
        }

        let scored: Vec<String> = pairs.iter().map(|&(case, _)| names[case].clone()).collect();
        let column = |heading: &str| match &truth {
            Truth::Dataset(dataset) => {
                dataset.column(heading).map(|all| pairs.iter().map(|&(case, _)| all[case].clone()).collect())
            }
            Truth::Files(..) => {
                bail!("--by {heading} needs a dataset with a table as the truth, and not its masks alone")
            }
        };
        let (groups, fields) = (self.scoring.groups(&scored, column)?, self.scoring.fields_of_view(&scored)?);
        let scorer = Scorer::new(&classes, self.scoring.metrics);
        let ranked = if self.probabilities { &rule.classes.foreground[..] } else { &[] };
        let score = |&(case, file): &(usize, &Source)| -> Result<(CaseScores, Option<Undrawn>)> {
            let mut found = rule.read(file.path())?;
            let mut truth = truth.mask(case, &found.grid)?;
            let undrawn = if is_exact { None } else { Undrawn::find(&truth) };
            found.classes.iter_mut().for_each(|class| *class = table[usize::from(*class)]);
            truth = truth.spread_over(&found.grid);
            let shown = file.path().display();
            // NIfTI must give a spacing, so a volume that has none is written with ones and no position.
            let is_known = found.grid.affine.is_some() || found.grid.spacing != Some([1.0; 3]);
            let own_spacing = found.grid.spacing.filter(|_| is_known && found.grid.shape == truth.grid.shape);
            let found = found.onto(&truth.grid).with_context(|| format!("{shown} does not fit its true mask"))?;
            if truth.grid.spacing.or(own_spacing).is_none() && truth.grid.is_volume() {
                ensure!(self.spacing.len() != 2, "{shown} is a volume, so --spacing needs three numbers");
            }
            let given = (!self.spacing.is_empty())
                .then(|| [0, 1, 2].map(|axis| self.spacing.get(axis).copied().unwrap_or(1.0)));
            truth.grid.spacing = truth.grid.spacing.or(given).or(own_spacing);
            fields.iter().try_for_each(|fields| fields.apply(&names[case], &mut truth))?;
            let mut scores = scorer.score(&names[case], &found, &truth);
            for (own, &class) in ranked.iter().zip(&table[1..]) {
                let (grid, probabilities) = read_probabilities(own, predictions, file.path())?;
                let laid = truth
                    .evened()
                    .into_owned()
                    .onto(&Grid::plain(grid.shape).with_affine(grid.affine.unwrap_or_default()));
                let laid = laid.with_context(|| format!("the probabilities of {shown} do not fit its true mask"))?;
                scorer.add_auc(&mut scores, usize::from(class) - 1, &probabilities, &laid);
            }
            Ok((scores, undrawn))
        };
        let scores = all_or_refuse("these cases cannot be scored", pairs.par_iter().map(score).collect())?;
        let (scores, undrawn): (Vec<_>, Vec<_>) = scores.into_iter().unzip();
        let undrawn = pairs.iter().zip(undrawn).filter_map(|(&(case, _), own)| Some((truth.path(case), own?)));
        Undrawn::ask(undrawn, truth.classes())?;
        let mut evaluation = scorer.finish(&scores);
        groups.inspect(|groups| groups.add_to(&mut evaluation));
        Ok(evaluation)
    }

    /// Each true case with its prediction.
    fn pairs<'a>(&self, names: &[String], predicted: &'a [Source]) -> Result<Vec<(usize, &'a Source)>> {
        let (mut pairs, mut missing) = (Vec::new(), Vec::new());
        for (case, file) in by_name(names, predicted, "prediction")?.into_iter().enumerate() {
            match file {
                Some(file) => pairs.push((case, file)),
                None => missing.push(names[case].as_str()),
            }
        }
        let (count, listed) = (
            missing.len(),
            missing[..missing.len().min(10)].join(", ") + if missing.len() > 10 { ", ..." } else { "" },
        );
        ensure!(!pairs.is_empty(), "no prediction has the name of a true mask: {listed}");
        ensure!(
            self.subset || count == 0,
            "{count} of {} cases have no prediction: {listed}; --subset scores only the others",
            names.len()
        );
        let spare =
            predicted.iter().filter(|file| !super::files::is_extra(&file.name)).count().saturating_sub(pairs.len());
        if count + spare > 0 {
            log::info!("left out: {count} cases without a prediction, and {spare} predictions without a true mask");
        }
        Ok(pairs)
    }
}

impl Truth {
    fn classes(&self) -> &Classes {
        match self {
            Self::Dataset(dataset) => dataset.classes(),
            Self::Files(_, rule) => &rule.classes,
        }
    }

    fn path(&self, case: usize) -> &Path {
        match self {
            Self::Dataset(dataset) => dataset.path(case),
            Self::Files(files, _) => files[case].path(),
        }
    }

    fn mask(&self, case: usize, grid: &Grid) -> Result<Mask> {
        match self {
            Self::Dataset(dataset) => dataset.mask(case, grid),
            Self::Files(files, rule) => rule.read(files[case].path()),
        }
    }
}

/// The probabilities of `class` that go with `mask`, which is or lies below `predictions`. 65535 stands for 1.
fn read_probabilities(class: &Class, predictions: &Path, mask: &Path) -> Result<(Grid, Vec<u16>)> {
    let folder = predictions.parent().filter(|_| predictions.is_file()).unwrap_or(predictions);
    let own = probability_folder(folder, class).join(mask.strip_prefix(folder)?);
    let named = |ending: &str| own.with_file_name(format!("{}.{ending}", stem(mask)));
    let path = [own.clone(), named("png"), named("nii.gz")].into_iter().find(|path| path.exists());
    let path =
        path.with_context(|| format!("{} is missing; predict every case with --probabilities", own.display()))?;
    let scan = Scan::read(&path)?;
    let one = match scan.samples {
        Samples::U8(_) => 255.0,
        _ if path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("png")) => 65535.0,
        _ => 1.0,
    };
    let values = scan.samples.into_f32();
    let is_map = scan.channels == 1 && values.iter().all(|value| (0.0..=one).contains(value));
    ensure!(is_map, "{} does not hold one probability from 0 to 1 for each voxel", path.display());
    Ok((scan.grid, values.into_iter().map(|value| (value / one * 65535.0).round() as u16).collect()))
}

/// `predict` names a mask after its image's path, such as `p1/ct` for the case `p1`. Where every prediction is named so,
/// each takes its case's name. Any other file among them could mean that these are copies of the images.
fn name_after_cases(predicted: &mut [Source], dataset: &TrueMasks) {
    let mut owners = HashMap::<String, Vec<&str>>::new();
    for image in dataset.images() {
        image.possible_names().into_iter().for_each(|name| owners.entry(name).or_default().push(&image.name));
    }
    let masks: Vec<_> = predicted.iter_mut().filter(|file| !super::files::is_extra(&file.name)).collect();
    if masks.iter().all(|file| owners.get(&file.name).is_some_and(|cases| cases.len() == 1)) {
        masks.into_iter().for_each(|file| file.name = owners[&file.name][0].to_owned());
    }
}

/// Whether a folder that could not be read as a dataset is one all the same, so that its images would pass for masks.
fn holds_images(names: &[String]) -> bool {
    let all: HashSet<&str> = names.iter().map(String::as_str).collect();
    let beside_image = |name: &str| {
        name.rsplit_once(['_', '-']).is_some_and(|(image, kind)| all.contains(image) && kind.parse::<u64>().is_err())
    };
    let among_images = |name: &str| name.rsplit('/').skip(1).any(|folder| folder.to_lowercase().starts_with("image"));
    names.iter().any(|name| beside_image(name))
        || names.iter().any(|name| among_images(name)) && !names.iter().all(|name| among_images(name))
}

/// Predictions that hold only the truth's values are read as they are, however speckled. Others are read as any masks.
fn prediction_rule(predicted: &MaskSet, truth: &Classes, chosen: LabelOptions) -> Result<LabelRule> {
    let values: Vec<Label> = truth.foreground.iter().map(|class| class.value).collect();
    let known = |value: &Label| values.contains(value) || *value == truth.background || chosen.ignore.contains(value);
    let exact = LabelOptions { rule: Some(LabelMode::Exact), ..LabelOptions::default() };
    let foreground = if chosen.classes.is_empty() { chosen.foreground } else { values.clone() };
    if !values.is_empty() && predicted.values().iter().all(known) {
        return predicted.rule(&LabelOptions { foreground: values, ..exact });
    }
    match predicted.rule(&exact) {
        Ok(rule) if is_yes(truth) && is_yes(&rule.classes) => Ok(rule),
        _ => predicted
            .rule(&LabelOptions { rule: chosen.rule, foreground, map: chosen.map, ..LabelOptions::default() })
            .context("in the predictions"),
    }
}

/// Refuses predictions that share no class with the truth. That is a difference in notation, and would score 0.
fn check_values_meet(truth: &Classes, predicted: &Classes, table: &[u8; 256]) -> Result<()> {
    let places = &table[1..=predicted.count()];
    let listed = |classes: &Classes| {
        classes.foreground.iter().take(12).map(|class| class.value.to_string()).collect::<Vec<_>>().join(", ")
    };
    ensure!(
        truth.count() == 0 || places.is_empty() || places.iter().any(|&place| usize::from(place) <= truth.count()),
        "the predictions hold the values {} and the true masks {}, so no class is in both. Give --labels nonzero to \
         compare all foreground as one class, save the predictions with the truth's values, or give --labels exact if \
         they do mean other classes",
        listed(predicted),
        listed(truth)
    );
    Ok(())
}

/// The truth's classes and then any that only the predictions have, and for each predicted class its place there.
fn joined_classes(truth: &Classes, predicted: &Classes) -> Result<(Classes, [u8; 256])> {
    let (mut joined, mut table) = (truth.clone(), [0; 256]);
    for (class, place) in predicted.foreground.iter().zip(&mut table[1..]) {
        // A mask of 0 and 1 is the same as one of 0 and 255.
        let same =
            truth.foreground.iter().position(|own| own.value == class.value || is_yes(truth) && is_yes(predicted));
        joined.foreground.extend(same.is_none().then(|| class.clone()));
        ensure!(joined.count() <= MAX_CLASSES, "the masks have over {MAX_CLASSES} classes together");
        *place = same.map_or(joined.count(), |index| index + 1) as u8;
    }
    Ok((joined, table))
}
