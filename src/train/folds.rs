//! Cross-validation: one run for each fold, and then their ensemble.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::folder::{CONFIG, RunFolder, TEST, VALIDATION};
use super::history::History;
use super::job::Job;
use super::session::Session;
use super::timeline::Pacing;
use super::{Options, Outcome};
use crate::checkpoint::{self, BEST, fold_folder};
use crate::messages::say;
use crate::metrics::{DEFAULT_TOLERANCE, Evaluation};
use crate::predict::{Member, Predictor, class_names};

/// Trains or continues every fold, scores each case by the fold that validated on it, and tests the ensemble.
pub fn cross_validate(job: &Job, folder: &RunFolder) -> Result<Outcome> {
    let (mut page, count, mut validated) = (job.page(&job.options)?, job.splits.len(), Vec::new());
    if !folder.file(CONFIG).exists() {
        folder.write(CONFIG, &page.config)?;
    }
    // All at once, so that an ensemble of a stopped run is refused and not quietly smaller.
    let folders = (1..=count).map(|fold| RunFolder::take(&fold_folder(folder.path(), fold), true));
    let folders: Vec<RunFolder> = folders.collect::<Result<_>>()?;
    let (mut options, mut pacing) = (job.options.clone(), job.options.pacing.clone());
    pacing.resize(if pacing.is_empty() { 0 } else { count }, pacing.first().copied().unwrap_or_default());
    let of_fold = |index: usize, pacing: &[Pacing]| {
        let mut own = Options { fold: Some(index + 1), ..job.options.clone() };
        pacing.get(index).into_iter().for_each(|&ends| own.record_pacing(vec![ends]));
        own
    };
    for (index, own) in folders.iter().enumerate().filter(|(_, own)| !own.file(CONFIG).exists()) {
        own.write(CONFIG, of_fold(index, &pacing).to_toml()?)?;
    }

    let mut owed = Duration::ZERO;
    for (index, (split, own)) in job.splits.iter().zip(&folders).enumerate() {
        let status = format!("Training fold {} of {count}. Each fold's folder has its own report.", index + 1);
        say(format!("\n{status}"));
        // The ensemble's test takes about what the folds' own tests do, so each leaves as much time again.
        let (now, later) = (Instant::now(), (count - index) as u32);
        let deadline = job.deadline.map(|end| now + end.saturating_duration_since(now).saturating_sub(owed) / later);
        catch_up(&mut pacing, index, own)?;
        let session = Session::open(job, of_fold(index, &pacing), split, own, deadline)?;
        // Only now, so that a refusal to resume changes nothing.
        folder.write(CONFIG, &page.config)?;
        [TEST, VALIDATION].into_iter().try_for_each(|stale| folder.remove(stale))?;
        page.write(folder, &status, &History::default())?;
        let outcome = session.run()?;
        if catch_up(&mut pacing, index, own)? {
            options.record_pacing(pacing.clone());
            page.config = options.to_toml()?;
            folder.write(CONFIG, &page.config)?;
        }
        let scoring = Instant::now();
        let dice = outcome.val_dice.map_or("no validation".into(), |dice| format!("validation Dice {dice:.4}"));
        page.facts.push(("fold", format!("{}: {dice}", index + 1)));
        let members = &mut Member::load_all(&[own.file(BEST)], &job.device, None)?;
        validated.extend(Predictor::new(members).score(&job.dataset, &split.val)?);
        owed += scoring.elapsed().mul_f64(split.test.len() as f64 / split.val.len().max(1) as f64);
    }
    validated.sort_by(|a, b| a.name.cmp(&b.name));
    let validation = Evaluation::new(&validated, &class_names(job.dataset.classes()), DEFAULT_TOLERANCE);
    folder.write(VALIDATION, serde_json::to_vec_pretty(&validation)?)?;

    let members = &mut Member::load_all(&checkpoint::find(folder.path())?, &job.device, None)?;
    let (mut ensemble, weights) = (Predictor::new(members), format!("the ensemble of {count} folds"));
    let test = page.finish(folder, &mut ensemble, job, &job.splits[0], weights)?;
    let val_dice = validation.overall.mean.dice;
    let status =
        val_dice.map_or("Finished.".into(), |dice| format!("Over all {count} folds, validation Dice is {dice:.4}."));
    say(format!("\n{status}"));
    page.write(folder, &status, &History::default())?;
    Ok(Outcome { run: folder.path().into(), val_dice, test })
}

/// Takes the pacing of fold `index` from its own settings, which are the first to have it. Returns whether there is one.
fn catch_up(pacing: &mut [Pacing], index: usize, fold: &RunFolder) -> Result<bool> {
    let own = Options::read(&fold.file(CONFIG))?.pacing;
    Ok(pacing.get_mut(index).zip(own.first()).map(|(known, own)| *known = *own).is_some())
}
