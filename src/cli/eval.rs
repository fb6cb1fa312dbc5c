//! `d2hu eval`

use std::path::PathBuf;

use anyhow::Result;

use super::terminal::print;
use crate::data::{DataOptions, LabelOptions, MaskOrientation, RleOrder};
use crate::messages::usage;
use crate::metrics::Evaluation;
use crate::predict::{Comparison, Scoring};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    eval: EvalArgs,
    /// Print JSON, with every case and the summary
    #[arg(long)]
    json: bool,
    /// Print CSV, with one row for each case and class
    #[arg(long, conflicts_with = "json")]
    csv: bool,
}

/// What to score, and how.
#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct EvalArgs {
    /// A predicted mask, or a folder of them
    predictions: PathBuf,
    /// The true mask, a folder of them, or a dataset as `train` takes it
    truth: PathBuf,
    /// Score only the cases that have a prediction, such as a test set
    #[arg(long)]
    subset: bool,
    #[command(flatten)]
    scoring: Scoring,
    /// Also give the AUC, from the maps that `predict --probabilities` wrote beside the masks
    #[arg(long)]
    probabilities: bool,
    /// The mm between pixels, for files that do not say
    #[arg(long, value_name = "X,Y[,Z]", value_delimiter = ',')]
    spacing: Vec<f64>,
    #[command(flatten)]
    reading: ReadingArgs,
}

/// Those of [`DataOptions`] that say what the true masks are.
#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub(super) struct ReadingArgs {
    /// Where the dataset has several kinds of mask, such as one for each observer: the kinds to use
    #[arg(long, visible_alias = "observer", value_name = "NAME", value_delimiter = ',')]
    masks: Vec<String>,
    /// Make each kind of mask a class of its own, numbered from 1 as in training
    #[arg(long)]
    class_per_mask: bool,
    /// The scans of a case that are its channels, as in training
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    channels: Option<Vec<String>>,
    /// How the dataset's masks were drawn on photographs that an EXIF tag turns
    #[arg(long, value_name = "HOW")]
    mask_orientation: Option<MaskOrientation>,
    /// Lay the dataset's masks on their images voxel by voxel, whatever their headers say
    #[arg(long)]
    ignore_mask_geometry: bool,
    /// How the pixels in the dataset's table of run lengths are counted
    #[arg(long, value_name = "ORDER")]
    rle_order: Option<RleOrder>,
    /// Leave out files whose path inside the dataset matches this regular expression
    #[arg(long, value_name = "PATTERN")]
    exclude: Option<String>,
    /// Read the dataset with the options in a file, or with the built-in recipe of a public dataset
    #[arg(long, value_name = "NAME|FILE")]
    dataset: Option<String>,
    #[command(flatten)]
    labels: LabelOptions,
}

impl From<ReadingArgs> for DataOptions {
    fn from(args: ReadingArgs) -> Self {
        Self {
            masks: args.masks,
            class_per_mask: args.class_per_mask,
            channels: args.channels,
            mask_orientation: args.mask_orientation,
            ignore_mask_geometry: args.ignore_mask_geometry,
            rle_order: args.rle_order,
            exclude: args.exclude,
            dataset: args.dataset,
            labels: args.labels,
            ..Self::default()
        }
    }
}

pub fn check_spacing(spacing: &[f64]) -> Result<()> {
    let positive = spacing.iter().all(|step| step.is_finite() && *step > 0.0);
    usage(positive && [0, 2, 3].contains(&spacing.len()), "--spacing takes two or three numbers above 0")
}

impl EvalArgs {
    pub fn evaluate(self) -> Result<Evaluation> {
        let Self { predictions, truth, subset, scoring, probabilities, spacing, reading } = self;
        check_spacing(&spacing)?;
        Comparison { reading: reading.into(), subset, scoring, probabilities, spacing }.evaluate(&predictions, &truth)
    }
}

pub fn run(args: Args) -> Result<()> {
    let evaluation = args.eval.evaluate()?;
    if args.json {
        print(serde_json::to_string_pretty(&evaluation)?)
    } else if args.csv {
        print(String::from_utf8(evaluation.to_csv()?)?)
    } else {
        print(format!("{}\n{evaluation}", evaluation.case_table()))
    }
}
