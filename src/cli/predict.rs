//! `d2hu predict`

use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::model::ModelArgs;
use super::terminal::print;
use crate::data::Given;
use crate::messages::counted;
use crate::predict::{Counts, Outputs, predict_files};

#[derive(clap::Args)]
pub struct Args {
    /// A run folder or a checkpoint. A cross-validated run predicts with all its folds
    run: PathBuf,
    /// Pictures, volumes, DICOM series, or folders of them
    #[arg(required = true, value_name = "INPUT")]
    inputs: Vec<PathBuf>,
    #[command(flatten)]
    outputs: Outputs,
    #[command(flatten)]
    given: Given,
    #[command(flatten)]
    model: ModelArgs,
}

pub fn run(args: Args) -> Result<()> {
    super::eval::check_spacing(&args.given.spacing)?;
    let members = &mut args.model.load(&args.model.checkpoints(&args.run)?)?;
    let predictor = &mut args.model.predictor(members);
    let Counts { written, empty, skipped, failed } =
        predict_files(predictor, &args.inputs, &args.given, &args.outputs)?;
    if skipped > 0 {
        log::info!("skipped    {} whose results were there already", counted(skipped, "scan"));
    }
    if written > 0 {
        log::info!("empty      {empty} of {}", counted(written, "mask"));
    }
    let out = args.outputs.out.display();
    ensure!(failed == 0, "{failed} of the inputs failed; masks written to {out}: {written}");
    print(format!("wrote {} to {out}", counted(written, "mask")))
}
