//! The splits of a run: new ones, those that its folder has, and what it records of them.

use std::path::Path;

use anyhow::{Context, Result};

use super::folder::{CONFIG, RunFolder, SEEN, SPLIT};
use super::{Config, Job, Options};
use crate::checkpoint::{Checkpoint, fold_folder};
use crate::data::{Dataset, Seen, Split, Subset};
use crate::messages::usage;

/// One split, or one for each fold that is to be trained. A run that has begun keeps its own, unchecked: a later release
/// may deal the cases differently, or refuse what this one took.
pub fn choose(config: &Config, dataset: &Dataset, run: &Path) -> Result<Vec<Split>> {
    let (seed, ratios) = (config.seed, config.ratios());
    let stored = |home: &Path| {
        let path = Some(home.join(SPLIT)).filter(|path| path.exists());
        path.map(|path| Split::read_stored(&path, dataset).context("cannot resume")).transpose()
    };
    // An own split with validation cases is taken as it is, also if it has no test cases.
    let is_free = |share: f64| !dataset.has_own(Subset::Test) && (share == 0.0 || !dataset.has_own(Subset::Val));
    let is_free = config.split.is_some() || config.test_share.is_none_or(is_free);
    usage(is_free, "the dataset's own split decides its test cases; add --resplit, or leave out --test-share")?;
    let new_folds = |count| match &config.split {
        Some(path) => {
            let folds =
                dataset.folds_within(&Split::read_stored(path, dataset)?, &seen_before(config, dataset)?, count, seed);
            folds.with_context(|| format!("cannot use the split in {}", path.display()))
        }
        None => dataset.folds_after(&seen_before(config, dataset)?, count, ratios, seed),
    };
    if let (Some(count), None) = (config.folds, config.fold) {
        let begun: Vec<_> = (1..=count).map(|fold| stored(&fold_folder(run, fold))).collect::<Result<_>>()?;
        let folds = complete_folds(&begun, || new_folds(count), dataset, seed)?;
        // Or the ensemble would be tested on cases that a fold has trained on.
        let agree = folds.iter().all(|split| split.test == folds[0].test);
        usage(agree, format!("the folds in {} began with other test cases; choose another --out", run.display()))?;
        return Ok(folds);
    }
    let split = match (stored(run)?, &config.split, config.folds.zip(config.fold)) {
        (Some(own), given, _) => {
            // The run goes on even if the file that it was given is gone.
            if let Some(path) = given.as_ref().filter(|path| path.exists()) {
                let problem = format!("{} began with another split than {}", run.display(), path.display());
                let given = Split::read_stored(path, dataset)?;
                let agree = if config.fold.is_some() { given.test == own.test } else { given == own };
                usage(agree, format!("{problem}; choose another --out"))?;
            }
            own
        }
        (None, _, Some((count, fold))) => new_folds(count)?.swap_remove(fold - 1),
        (None, Some(path), None) => {
            let given = Split::read_stored(path, dataset)?;
            let checked = dataset.check_split(&given, &seen_before(config, dataset)?);
            checked.map(|()| given).with_context(|| format!("cannot use the split in {}", path.display()))?
        }
        (None, None, None) => dataset.split_after(&seen_before(config, dataset)?, ratios, seed)?,
    };
    Ok(vec![split])
}

/// The `new` folds, if those that have `begun` are among them. Otherwise the others are dealt around those.
fn complete_folds(
    begun: &[Option<Split>],
    new: impl Fn() -> Result<Vec<Split>>,
    dataset: &Dataset,
    seed: u64,
) -> Result<Vec<Split>> {
    let kept: Vec<&Split> = begun.iter().flatten().collect();
    let agree =
        |folds: &Vec<Split>| begun.iter().zip(folds).all(|(own, new)| own.as_ref().is_none_or(|own| own == new));
    let mut rest = match begun.len() - kept.len() {
        0 => Vec::new(),
        _ if kept.is_empty() => return new(),
        missing => match new().ok().filter(agree) {
            Some(folds) => return Ok(folds),
            None => dataset.remaining_folds(&kept, missing, seed)?,
        },
    };
    Ok(begun.iter().filter_map(|own| own.clone().or_else(|| rest.pop())).collect())
}

/// The images that the weights of the run in `folder` will have seen.
pub fn will_see(job: &Job, split: &Split, folder: &RunFolder) -> Result<Seen> {
    // On resuming, the run that this one started from may be gone.
    match folder.file(SEEN) {
        own if own.exists() => Seen::read_json(&own, &job.dataset),
        _ => Ok(seen_before(&job.config, &job.dataset)?.with(split, &job.dataset)),
    }
}

/// Writes the split into a run's folder, and what [`will_see`] gave.
pub fn record(job: &Job, split: &Split, seen: &Seen, folder: &RunFolder) -> Result<()> {
    folder.write(SEEN, seen.to_json()?)?;
    folder.write(SPLIT, split.to_csv(&job.dataset)?)
}

/// What a reader of the scores must know about the weights of `--init`.
pub fn note_on_start(job: &Job, split: &Split) -> Result<Option<String>> {
    let Some(init) = job.config.init.as_deref().filter(|init| init.exists()) else { return Ok(None) };
    let Some(seen) = seen_by(init, &job.dataset)? else {
        let note = "the weights of --init do not say what they were trained on, which may include the test cases";
        return Ok(Some(note.into()));
    };
    let [train, val, test] =
        Subset::ALL.map(|side| split.cases(side).iter().filter(|&&case| seen.side_of(case).is_some()).count());
    let note = format!("the weights of --init have seen {train} training, {val} validation and {test} test cases");
    Ok((train + val + test > 0).then_some(note))
}

/// What the weights of a run or a checkpoint have learned from. `None` for a checkpoint from before they said so
/// themselves, once it has left its run's folder.
pub fn seen_by(run: &Path, dataset: &Dataset) -> Result<Option<Seen>> {
    if let Some(images) = Checkpoint::of_run(run).ok().and_then(|checkpoint| checkpoint.header.seen) {
        return Ok(Some(Seen::new(images, dataset)));
    }
    let home = run.parent().filter(|_| run.is_file()).unwrap_or(run);
    match [SEEN, SPLIT].map(|file| home.join(file)) {
        [seen, _] if seen.exists() => Seen::read_json(&seen, dataset).map(Some),
        [_, split] if split.exists() => {
            let data = Options::read(&home.join(CONFIG)).ok().and_then(|options| options.data);
            Seen::read_csv(&split, data.as_deref(), dataset).map(Some)
        }
        _ => Ok(None),
    }
}

/// What the weights of `--init` have learned from.
fn seen_before(config: &Config, dataset: &Dataset) -> Result<Seen> {
    Ok(config.init.as_deref().map(|init| seen_by(init, dataset)).transpose()?.flatten().unwrap_or_default())
}
