//! `d2hu test`

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::eval::{ReadingArgs, check_spacing};
use super::model::ModelArgs;
use super::terminal::print;
use crate::atomic;
use crate::data::{Caveats, DataOptions, Dataset, Given, Preprocessing, RESULTS_MARKER, Subset};
use crate::merge::merge;
use crate::messages::counted;
use crate::predict::{Scoring, Test, TestScores, check_scoring_memory, save_figures};
use crate::report::{Report, Results};
use crate::train::folder::{CONFIG, REPORT, TEST};
use crate::train::{Options, seen_by};

#[derive(clap::Args)]
pub struct Args {
    /// A run folder or a checkpoint. A cross-validated run predicts with all its folds
    run: PathBuf,
    /// A folder of scans and masks, or a CSV manifest
    data: PathBuf,
    /// The folder for the masks, the scores and the report [default: RUN/test-NAME, after DATA]
    #[arg(long, short, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Leave out the cases that the run was trained or validated on
    #[arg(long)]
    unseen: bool,
    /// Print test.json in place of the summary
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    scoring: Scoring,
    #[command(flatten)]
    given: Given,
    #[command(flatten)]
    reading: ReadingArgs,
    #[command(flatten)]
    model: ModelArgs,
}

pub fn run(args: Args) -> Result<()> {
    check_spacing(&args.given.spacing)?;
    let checkpoints = args.model.checkpoints(&args.run)?;
    let data = args.data.canonicalize().with_context(|| format!("cannot open the dataset {}", args.data.display()))?;
    let name = data.file_stem().unwrap_or_default().to_string_lossy();
    let home = args.run.parent().filter(|_| args.run.is_file()).unwrap_or(&args.run);
    let out = args.out.unwrap_or_else(|| home.join(format!("test-{name}")));
    let is_free =
        out.join(RESULTS_MARKER).exists() || fs::read_dir(&out).map_or(true, |mut files| files.next().is_none());
    ensure!(is_free, "{} holds other files than an earlier test's; choose another --out", out.display());

    let members = &mut args.model.load(&checkpoints)?;
    let preprocessing = members[0].preprocessing.clone();
    let dataset = open(&data, args.reading.into(), settings_of(&checkpoints[0])?, &preprocessing)?;
    let (cases, caveats) = choose_cases(&dataset, &checkpoints, args.unseen)?;
    check_scoring_memory(&dataset, &cases, &preprocessing, members.len(), 0)?;
    let test = Test::new(&dataset, &cases, &preprocessing.classes, &args.scoring)?.checking(&args.given);

    let marked = fs::create_dir_all(&out).and_then(|()| fs::write(out.join(RESULTS_MARKER), ""));
    marked.with_context(|| format!("cannot write in {}", out.display()))?;
    // An earlier test's scores must not stay beside these masks, if this one fails.
    [TEST, REPORT].iter().for_each(|stale| drop(fs::remove_file(out.join(stale))));
    let (mut test, predictor) = (test.writing_to(&out, Test::MASKS)?, &mut args.model.predictor(members));
    test.run(predictor, &cases)?;
    let (evaluation, examples) = test.finish()?;

    let mut scores = TestScores::new(&evaluation, &dataset, caveats);
    scores.notes.extend(scores.comparison());
    let (json, notes) = (serde_json::to_string_pretty(&scores)?, scores.notes);
    atomic::write(&out.join(TEST), &json)?;
    let mut facts = Vec::from_iter(checkpoints.iter().map(|path| ("model", path.display().to_string())));
    facts.extend([("data", data.display().to_string()), ("masks", format!("at {}", predictor.postprocessing))]);
    facts.extend(notes.iter().map(|note| ("note", note.clone())));
    let results =
        Results { split: "Test", weights: format!("the weights of {}", args.run.display()), evaluation, examples };
    let title = format!("Test on {name}");
    let report = Report {
        title: &title,
        status: "",
        facts: &facts,
        charts: Vec::new(),
        results: vec![&results],
        methods: "",
        config: "",
    };
    atomic::write(&out.join(REPORT), report.to_html())?;
    save_figures(&report, &out)?;

    print(if args.json { json } else { results.evaluation.to_string() })?;
    notes.iter().for_each(|note| log::info!("note       {note}"));
    log::info!("report     {}", out.join(REPORT).display());
    Ok(())
}

/// Those of the run in whose folder a checkpoint lies, if it does.
fn settings_of(checkpoint: &Path) -> Result<Options> {
    let config = checkpoint.with_file_name(CONFIG);
    if config.exists() { Options::read(&config) } else { Ok(Options::default()) }
}

/// Reads `data` as the run read its own, except where `given` says otherwise.
fn open(data: &Path, given: DataOptions, run: Options, model: &Preprocessing) -> Result<Dataset> {
    let is_own = run.data.and_then(|own| own.canonicalize().ok()).is_some_and(|own| own == data);
    let channels = run.reading.channels.clone().or(Some(model.channel_names.clone()));
    let mut inherited = DataOptions { channels, dataset: None, plane: model.plane, ..run.reading };
    if !is_own {
        // These are about the run's own files, and could silently leave out or misread those of another dataset.
        inherited = DataOptions {
            exclude: None,
            group: None,
            mask_orientation: None,
            ignore_mask_geometry: false,
            rle_order: None,
            spacing: Vec::new(),
            ..inherited
        };
    }
    let open = |inherited: DataOptions| {
        let dataset =
            Dataset::open_planned(data, &merge(&given, &inherited)?, |_, _| Ok((model.sizing, String::new())))?;
        dataset.ask_about_masks().map(|()| dataset)
    };
    // Other data need not have the run's kinds of mask, such as its observer.
    match open(inherited.clone()) {
        Err(_) if !is_own && !inherited.masks.is_empty() => open(DataOptions { masks: Vec::new(), ..inherited }),
        dataset => dataset,
    }
}

/// The cases to score, and which of those any of the models has learned from.
fn choose_cases(dataset: &Dataset, checkpoints: &[PathBuf], unseen_only: bool) -> Result<(Vec<usize>, Caveats)> {
    let (mut sides, mut caveats) = (vec![None::<Subset>; dataset.cases().len()], Caveats::default());
    for checkpoint in checkpoints {
        let Some(seen) = seen_by(checkpoint, dataset)? else {
            let unknown = format!(
                "{} is of an older release and lies in no run's folder, so its training cases are not known",
                checkpoint.display()
            );
            ensure!(!unseen_only, "{unknown}; leave out --unseen");
            caveats.notes.push(unknown);
            continue;
        };
        sides
            .iter_mut()
            .enumerate()
            .for_each(|(case, side)| *side = side.iter().copied().chain(seen.side_of(case)).min());
    }
    let (seen, unseen): (Vec<usize>, Vec<usize>) = (0..sides.len()).partition(|&case| sides[case].is_some());
    let trained = sides.iter().filter(|&&side| side == Some(Subset::Train)).count();
    let counts = format!(
        "the run was trained on {trained} of these {}, and validated on {}",
        counted(sides.len(), "case"),
        seen.len() - trained
    );
    if unseen_only {
        ensure!(!unseen.is_empty(), "{counts}, so --unseen leaves none");
        caveats.notes.extend((!seen.is_empty()).then(|| format!("{counts}; those are left out")));
        return Ok((unseen, caveats));
    }
    caveats.notes.extend((!seen.is_empty()).then(|| format!("{counts}; --unseen leaves those out")));
    Ok(((0..sides.len()).collect(), Caveats { near_training: seen, ..caveats }))
}
