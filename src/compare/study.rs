//! A comparison's folder: the settings and the split that all its runs share, and the runs themselves.

use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::Entrant;
use crate::CancellationToken;
use crate::data::{DataOptions, Dataset, Ratios, Split};
use crate::messages::usage;
use crate::train::folder::{CONFIG, RunFolder, SPLIT, TEST};
use crate::train::{Job, ModelOptions, Observer, Options, ProcessGroup, spelling};

const RECORD: &str = "comparison.toml";
/// Raise this when a key changes its meaning, and keep reading every older version.
const VERSION: u32 = 3;
/// Settings that decide where a run takes place, and nothing about its result.
const PLACES: [&str; 5] = ["data", "split", "device", "memory", "save-every"];
/// Settings that only some networks have. They are checked against each run, so that a new network can bring its own.
const NETWORK: [&str; 10] =
    ["model", "without", "width", "max-width", "levels", "stride", "experts", "backbone", "volume", "encoder-weights"];

/// What a comparison began with.
#[derive(Serialize, Deserialize)]
struct Record {
    version: u32,
    /// [`Dataset::fingerprint`], as text since TOML's numbers are signed.
    dataset: String,
    /// As they were given: the defaults differ from network to network.
    settings: Options,
}

/// A comparison whose runs are all known to be possible.
pub struct Study {
    pub folder: RunFolder,
    /// Each network once, with the plan of its first run.
    pub entrants: Vec<(Entrant, Job)>,
    pub seeds: Range<u64>,
    pub split: Split,
    shared: Options,
}

impl Study {
    /// Plans every network before any is trained, so that no refusal comes hours into the work.
    pub fn open(
        out: &Path,
        mut shared: Options,
        wanted: &[Entrant],
        seeds: u64,
        token: &CancellationToken,
    ) -> Result<Self> {
        usage(!wanted.is_empty() && seeds > 0, "a comparison needs a network and a seed")?;
        usage(shared.folds.or(shared.fold).is_none(), "compare uses one split, not --folds; --seeds repeats the runs")?;
        usage(shared.init.is_none(), "--init fits one network only, so compare does not take it")?;
        shared.check()?;
        let first = *shared.seed.get_or_insert(0);
        usage(i64::try_from(first.saturating_add(seeds - 1)).is_ok(), "--seed is too large to count up from")?;
        shared.recipe.get_or_insert_default();

        let folder = RunFolder::take_marked(out, RECORD, "comparison", true)?;
        let mut record = folder.file(RECORD).exists().then(|| Record::read(&folder.file(RECORD))).transpose()?;
        if let Some(record) = &mut record {
            if record.version == 2 {
                [&mut record.settings, &mut shared].into_iter().for_each(Options::keep_second_recipe);
            }
            refuse_changes(out, shared.changes_from(&record.settings, &[&PLACES[..], &NETWORK].concat())?)?;
        }
        let mut entrants: Vec<(Entrant, Job)> = Vec::new();
        for &entrant in wanted {
            if entrants.iter().all(|(known, _)| *known != entrant) {
                let earlier = entrants
                    .iter()
                    .find(|(known, _)| known.is_related(entrant))
                    .map(|(_, job)| job.config.options())
                    .transpose()?;
                let earlier = stored_relative(&folder, entrant, first)?.or(earlier);
                let job = with_plan(entrant.options(&shared), earlier.as_ref())
                    .and_then(|own| Job::new(own, &folder, &ProcessGroup::alone(token)));
                entrants.push((entrant, job.with_context(|| format!("cannot train {}", entrant.title()))?));
            }
        }

        let Job { dataset, splits, .. } = &entrants[0].1;
        let fingerprint = format!("{:016x}", dataset.fingerprint());
        ensure!(
            record.as_ref().is_none_or(|record| record.dataset == fingerprint),
            "the dataset has changed since the comparison in {} began; restore the files, or choose another --out",
            out.display()
        );
        // A job reads a split that is there already. Its own new one would depend on its recipe.
        let is_given = shared.split.is_some() || folder.file(SPLIT).exists();
        let split = if is_given { splits[0].clone() } else { dataset.split(Ratios::default(), first)? };
        ensure!(!split.test.is_empty(), "the split has no test cases to compare on; add some, or give --resplit");

        let study = Self { folder, entrants, seeds: first..first + seeds, split, shared };
        study.check_runs()?;
        if record.is_none() {
            let record = Record { version: VERSION, dataset: fingerprint, settings: study.shared.clone() };
            study.folder.write(RECORD, toml::to_string(&record)?)?;
        }
        study.folder.write(SPLIT, study.split.to_csv(study.dataset())?)?;
        Ok(study)
    }

    /// The cases and classes, which are the same at every network's input size.
    pub fn dataset(&self) -> &Dataset {
        &self.entrants[0].1.dataset
    }

    pub fn run_folder(&self, entrant: Entrant, seed: u64) -> PathBuf {
        run_folder(&self.folder, entrant, seed)
    }

    /// Starts or continues each run that has no test scores yet.
    pub fn train(&self, observer: &mut dyn Observer) -> Result<()> {
        let count = self.runs().count();
        for (index, (entrant, job, seed)) in self.runs().enumerate() {
            job.group.token().check()?;
            let name = format!("{}, seed {seed}", entrant.title());
            let folder = RunFolder::take(&self.run_folder(entrant, seed), true)?;
            if folder.file(TEST).exists() {
                log::info!("run {} of {count}: {name}, is finished", index + 1);
                continue;
            }
            log::info!("\nrun {} of {count}: {name}", index + 1);
            let (seed, split) = (Some(seed), Some(self.folder.file(SPLIT)));
            let planned = with_plan(entrant.options(&self.shared), Some(&job.config.options()?))?;
            Job::new(Options { seed, split, ..planned }, &folder, &job.group)
                .and_then(|own| own.run(&folder, observer))
                .with_context(|| format!("cannot train {name}"))?;
        }
        Ok(())
    }

    /// Seed by seed, so that a comparison that is stopped early has some runs of every network.
    fn runs(&self) -> impl Iterator<Item = (Entrant, &Job, u64)> {
        self.seeds.clone().flat_map(|seed| self.entrants.iter().map(move |(entrant, job)| (*entrant, job, seed)))
    }

    /// Refuses runs that are there with another network, reading of the data or split than this command would give them.
    fn check_runs(&self) -> Result<()> {
        let resolved = |own: &Options| Options {
            reading: own.reading.clone(),
            network: own.network.clone(),
            encoder_weights: own.encoder_weights.clone(),
            ..Options::default()
        };
        for (entrant, job, seed) in self.runs() {
            let run = self.run_folder(entrant, seed);
            if run.join(CONFIG).exists() {
                let stored = Options::read(&run.join(CONFIG))?;
                refuse_changes(&run, resolved(&job.config.options()?).changes_from(&resolved(&stored), &[])?)?;
            }
            ensure!(
                !run.join(SPLIT).exists() || Split::read_stored(&run.join(SPLIT), self.dataset())? == self.split,
                "{} has another split than the comparison; move that run away to have it trained again",
                run.display()
            );
        }
        Ok(())
    }
}

fn run_folder(folder: &RunFolder, entrant: Entrant, seed: u64) -> PathBuf {
    folder.file(&format!("{}-seed-{seed}", spelling(&entrant)))
}

/// The settings of the run of `entrant` that is there already, or else of a related network's.
fn stored_relative(folder: &RunFolder, entrant: Entrant, seed: u64) -> Result<Option<Options>> {
    let related =
        [entrant].into_iter().chain(Entrant::value_variants().iter().copied()).filter(|own| own.is_related(entrant));
    let stored = related.map(|own| run_folder(folder, own, seed).join(CONFIG)).find(|path| path.exists());
    stored.map(|path| Options::read(&path)).transpose()
}

/// `own`, with the plan of an `earlier` run for what it leaves open. Seeds and ablations then differ in nothing else,
/// whatever release or timing made that plan. Steps are left out, so that each network gets the same time.
fn with_plan(own: Options, earlier: Option<&Options>) -> Result<Options> {
    let Some(&Options { ref network, ref reading, batch, epochs, validate_every, .. }) = earlier else {
        return Ok(own);
    };
    let &DataOptions { size, fit, downsample, dimensions, depth, plane, ref channels, .. } = reading;
    let planned = Options {
        network: ModelOptions { model: None, without: Vec::new(), ..network.clone() },
        reading: DataOptions {
            size,
            fit,
            downsample,
            dimensions,
            depth,
            plane,
            channels: channels.clone(),
            ..DataOptions::default()
        },
        batch,
        epochs,
        validate_every,
        ..Options::default()
    };
    Options { steps: own.steps.filter(|_| epochs.is_none()), ..own }.or(planned)
}

impl Record {
    fn read(path: &Path) -> Result<Self> {
        let read = || -> Result<Self> {
            let record: Self = toml::from_str(&std::fs::read_to_string(path)?)?;
            let remedy = "a higher one needs a later release of d2hu";
            ensure!((2..=VERSION).contains(&record.version), "this release reads versions 2 to {VERSION}; {remedy}");
            Ok(record)
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }
}

fn refuse_changes(folder: &Path, changes: Vec<String>) -> Result<()> {
    let remedy = "repeat the flags that it began with, or choose another --out";
    usage(changes.is_empty(), format!("{} cannot change {}; {remedy}", folder.display(), changes.join(", ")))
}
