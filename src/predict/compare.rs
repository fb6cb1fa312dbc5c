//! Scores any tool's mask files against the true ones.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use rayon::prelude::*;

use super::{case_scores, class_names, folder};
use crate::data::{Classes, DataOptions, Grid, Label, LabelMode, LabelOptions, LabelRule, Mask, Source, find_scans};
use crate::data::{MAX_CLASSES, MaskSet, NoPairs, TrueMasks, Undrawn, all_or_refuse, declared_labels};
use crate::messages::say;
use crate::metrics::{CaseScores, Evaluation};

/// What tools add to a case's name to say what a file is, after `_` or `-`.
const ENDINGS: [&str; 11] =
    ["mask", "segmentation", "seg", "label", "labels", "gt", "truth", "pred", "prediction", "predicted", "0000"];
/// The values that files of 1, 8 and 16 bits give to "yes".
const FULL_SCALES: [i32; 3] = [1, 255, 65535];

/// How to compare.
pub struct Comparison {
    /// How the truth is read.
    pub reading: DataOptions,
    /// Whether cases without a prediction are left out. They are an error otherwise.
    pub subset: bool,
    /// That of surface Dice.
    pub tolerance: f64,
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
            Ok((case_scores(&names[case], &found, &truth, classes.count(), self.tolerance), undrawn))
        };
        let scores = all_or_refuse("these cases cannot be scored", pairs.par_iter().map(score).collect())?;
        let (scores, undrawn): (Vec<_>, Vec<_>) = scores.into_iter().unzip();
        let undrawn = pairs.iter().zip(undrawn).filter_map(|(&(case, _), own)| Some((truth.path(case), own?)));
        Undrawn::ask(undrawn, truth.classes())?;
        Ok(Evaluation::new(&scores, &class_names(&classes), self.tolerance))
    }

    /// Each true case with its prediction: the one of the same name, or else the only one with the same [`key`].
    fn pairs<'a>(&self, names: &[String], predicted: &'a [Source]) -> Result<Vec<(usize, &'a Source)>> {
        let (by_name, truths) = (index(predicted, |file| file.name.clone()), index(names, String::clone));
        // `predict` writes overlays and probabilities under the mask's name, in subfolders.
        let is_free = |file: &&Source| !truths.contains_key(&file.name) && !super::files::is_extra(&file.name);
        let unclaimed: Vec<&Source> = predicted.iter().filter(is_free).collect();
        let (by_key, true_keys) = (index(&unclaimed, |file| key(&file.name)), index(names, |name| key(name)));
        let (mut pairs, mut missing) = (Vec::new(), Vec::new());
        for (case, name) in names.iter().enumerate() {
            ensure!(truths[name].len() == 1, "the truth has several files named {name}; keep one");
            let similar: Vec<&Source> =
                by_key.get(&key(name)).into_iter().flatten().take(2).map(|file| **file).collect();
            match by_name.get(name).unwrap_or(&similar)[..] {
                [] => missing.push(name.as_str()),
                [file] if file.name == *name || true_keys[&key(name)].len() == 1 => pairs.push((case, file)),
                [file] => bail!("{} could be the prediction of several cases; name it {name}", file.path().display()),
                [a, b, ..] => bail!(
                    "{} and {} could both be the prediction of {name}; keep one",
                    a.path().display(),
                    b.path().display()
                ),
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
            say(format!("left out: {count} cases without a prediction, and {spare} predictions without a true mask"));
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

fn masks_at(path: &Path) -> Result<Vec<Source>> {
    let masks = find_scans(path, 0)?;
    ensure!(!masks.is_empty(), "{} holds no mask in a format that can be read", path.display());
    if let Some(series) = masks.iter().find(|mask| mask.paths.len() > 1) {
        bail!("{} is part of a DICOM series, which cannot be scored; save the masks as NIfTI", series.path().display());
    }
    Ok(masks)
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

fn index<T>(items: &[T], key: impl Fn(&T) -> String) -> HashMap<String, Vec<&T>> {
    let mut index = HashMap::<String, Vec<&T>>::new();
    items.iter().for_each(|item| index.entry(key(item)).or_default().push(item));
    index
}

/// A name without its folders, its letter case, and an ending such as `_mask`.
fn key(name: &str) -> String {
    let name = name.rsplit('/').next().unwrap_or(name).to_lowercase();
    let split = name.rsplit_once(['_', '-']).filter(|(_, ending)| ENDINGS.contains(ending));
    split.map_or(&*name, |(start, _)| start).to_owned()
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
    if !values.is_empty() && predicted.values().iter().all(known) {
        return predicted.rule(&LabelOptions { foreground: values, ..exact });
    }
    match predicted.rule(&exact) {
        Ok(rule) if is_yes(truth) && is_yes(&rule.classes) => Ok(rule),
        _ => predicted
            .rule(&LabelOptions { rule: chosen.rule, foreground: chosen.foreground, ..LabelOptions::default() })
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

/// Whether there is one class, with a value that stands for "yes".
fn is_yes(classes: &Classes) -> bool {
    classes.count() == 1 && classes.foreground[0].value.as_number().is_some_and(|value| FULL_SCALES.contains(&value))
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
