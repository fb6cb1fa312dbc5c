//! Cross-validation: one run for each fold, and then their ensemble.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::folder::{CONFIG, OUT_OF_FOLD, RunFolder, TEST, VALIDATION};
use super::observers::Page;
use super::run::Run;
use super::{Config, Job, Observer, Options, Outcome};
use crate::checkpoint::{self, BEST, fold_folder};
use crate::predict::{Member, Predictor, Scoring, Test};
use crate::report::Results;

/// Trains or continues every fold, scores each case by the fold that validated on it, and tests the ensemble.
pub fn cross_validate(job: &Job, folder: &RunFolder, observer: &mut dyn Observer) -> Result<Outcome> {
    let (mut config, count, token) = (job.config.clone(), job.splits.len(), job.group.token());
    let (mut page, mut histories, mut owed) = (Page::new(&config, &job.device), Vec::new(), Duration::ZERO);
    if let Some(&first) = config.pacing.first() {
        config.pacing.resize(count, first);
    }
    let begin = |folder: &RunFolder, config: &Config| {
        if folder.file(CONFIG).exists() { Ok(()) } else { folder.write(CONFIG, config.to_toml()?) }
    };
    begin(folder, &config)?;
    // All at once, so that an ensemble of a stopped run is refused and not quietly smaller.
    let take = |fold| {
        let own = RunFolder::take(&fold_folder(folder.path(), fold), true)?;
        begin(&own, &config.of_fold(fold)).map(|()| own)
    };
    let folders: Vec<RunFolder> = (1..=count).map(take).collect::<Result<_>>()?;
    let validated = Vec::from_iter(job.splits.iter().flat_map(|split| &split.val).copied());
    let mut out_of_fold = Test::new(&job.dataset, &validated, job.dataset.classes(), &Scoring::default())?;

    for ((split, own), fold) in job.splits.iter().zip(&folders).zip(1..) {
        let status = format!("Training fold {fold} of {count}. Each fold's folder has its own report.");
        log::info!("\n{status}");
        // The ensemble's test takes about what the folds' own tests do, so each leaves as much time again.
        let (now, later) = (Instant::now(), (count + 1 - fold) as u32);
        let deadline = job.deadline.map(|end| now + end.saturating_duration_since(now).saturating_sub(owed) / later);
        take_pacing(&mut config, fold, own)?;
        let run = Run::open(job, config.of_fold(fold), split, own, deadline)?;
        // Only now, so that a refusal to resume changes nothing.
        folder.write(CONFIG, config.to_toml()?)?;
        [TEST, VALIDATION].into_iter().try_for_each(|stale| folder.remove(stale))?;
        Test::remove_files(folder.path(), Test::MASKS)?;
        if fold == 1 {
            out_of_fold = out_of_fold.writing_to(&folder.file(OUT_OF_FOLD), "masks")?;
        }
        page.write(folder, &status, &config, &histories)?;
        let outcome = run.finish(observer)?;
        take_pacing(&mut config, fold, own)?;
        folder.write(CONFIG, config.to_toml()?)?;

        let scoring = Instant::now();
        let dice = outcome.val_dice.map_or("no validation".into(), |dice| format!("validation Dice {dice:.4}"));
        page.facts.push(("fold", format!("{fold}: {dice}")));
        let members = &mut Member::load_all(&[own.file(BEST)], &job.device, None)?;
        // The fold's post-processing was chosen on these very cases, and would flatter.
        members[0].postprocessing = Default::default();
        out_of_fold.run(&mut Predictor::new(members).cancelled_by(token), &split.val)?;
        histories.push(outcome.history);
        owed += scoring.elapsed().mul_f64(split.test.len() as f64 / split.val.len().max(1) as f64);
    }
    let (evaluation, examples) = out_of_fold.finish()?;
    folder.write(VALIDATION, serde_json::to_vec_pretty(&evaluation)?)?;
    let (val_dice, weights) =
        (evaluation.overall.mean.dice, "the fold that did not train on each, and no post-processing".into());
    page.results.push(Results { split: "Out-of-fold", weights, evaluation, examples });

    let members = &mut Member::load_all(&checkpoint::find(folder.path())?, &job.device, None)?;
    let (mut ensemble, weights) =
        (Predictor::new(members).cancelled_by(token), format!("the ensemble of {count} folds"));
    let steps = Vec::from_iter(histories.iter().map(|rows| rows.last().map_or(0, |row| row.step)));
    let test = page.test(folder, &mut ensemble, job, &config, &job.splits[0], &steps, weights)?;
    let status =
        val_dice.map_or("Finished.".into(), |dice| format!("Over all {count} folds, validation Dice is {dice:.4}."));
    log::info!("\n{status}");
    page.write(folder, &status, &config, &histories)?;
    Ok(Outcome { run: folder.path().into(), val_dice, test, history: Vec::new() })
}

/// Takes a fold's pacing from its `own` settings, which are the first to have it.
fn take_pacing(config: &mut Config, fold: usize, own: &RunFolder) -> Result<()> {
    let (mut all, own) = (config.pacing.clone(), Options::read(&own.file(CONFIG))?.pacing);
    if let Some((known, own)) = all.get_mut(fold - 1).zip(own.first()) {
        *known = *own;
        config.set_pacing(all);
    }
    Ok(())
}
