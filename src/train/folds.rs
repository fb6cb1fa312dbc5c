//! Cross-validation: one run for each fold, and then their ensemble.

use std::time::Instant;

use anyhow::Result;

use super::folder::{CONFIG, RunFolder, TEST, VALIDATION};
use super::history::History;
use super::job::Job;
use super::session::Session;
use super::{Options, Outcome};
use crate::checkpoint::{self, BEST, fold_folder};
use crate::messages::say;
use crate::metrics::{DEFAULT_TOLERANCE, Evaluation};
use crate::predict::{Member, Predictor, class_names};

/// Trains or continues every fold, scores each case by the fold that validated on it, and tests the ensemble.
pub fn cross_validate(job: &Job, folder: &RunFolder) -> Result<Outcome> {
    let (mut page, count, mut validated) = (job.page(&job.options)?, job.splits.len(), Vec::new());
    folder.write(CONFIG, &page.config)?;
    [TEST, VALIDATION].into_iter().try_for_each(|stale| folder.remove(stale))?;
    // All at once, so that an ensemble of a stopped run is refused and not quietly smaller.
    let folders = (1..=count).map(|fold| RunFolder::take(&fold_folder(folder.path(), fold), true));
    let folders: Vec<RunFolder> = folders.collect::<Result<_>>()?;
    let options = |index: usize| Options { fold: Some(index + 1), ..job.options.clone() };
    for (index, own) in folders.iter().enumerate().filter(|(_, own)| !own.file(CONFIG).exists()) {
        own.write(CONFIG, options(index).to_toml()?)?;
    }

    for (index, (split, own)) in job.splits.iter().zip(&folders).enumerate() {
        let status = format!("Training fold {} of {count}. Each fold's folder has its own report.", index + 1);
        say(format!("\n{status}"));
        page.write(folder, &status, &History::default())?;
        let now = Instant::now();
        let deadline = job.deadline.map(|end| now + end.saturating_duration_since(now) / (count - index) as u32);
        let outcome = Session::open(job, &options(index), split, own, deadline)?.run()?;
        let dice = outcome.val_dice.map_or("no validation".into(), |dice| format!("validation Dice {dice:.4}"));
        page.facts.push(("fold", format!("{}: {dice}", index + 1)));
        let members = &mut Member::load_all(&[own.file(BEST)], &job.device, None)?;
        validated.extend(Predictor { members, mirror: false }.score(&job.dataset, &split.val)?);
    }
    validated.sort_by(|a, b| a.name.cmp(&b.name));
    let validation = Evaluation::new(&validated, &class_names(job.dataset.classes()), DEFAULT_TOLERANCE);
    folder.write(VALIDATION, serde_json::to_vec_pretty(&validation)?)?;

    let members = &mut Member::load_all(&checkpoint::find(folder.path())?, &job.device, None)?;
    let (mut ensemble, weights) = (Predictor { members, mirror: false }, format!("the ensemble of {count} folds"));
    let test = page.finish(folder, &mut ensemble, &job.dataset, &job.splits[0].test, weights)?;
    let val_dice = validation.overall.mean.dice;
    let status =
        val_dice.map_or("Finished.".into(), |dice| format!("Over all {count} folds, validation Dice is {dice:.4}."));
    say(format!("\n{status}"));
    page.write(folder, &status, &History::default())?;
    Ok(Outcome { run: folder.path().into(), val_dice, test })
}
