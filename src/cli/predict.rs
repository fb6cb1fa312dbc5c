//! `d2hu predict`

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use crate::backend::{Device, DeviceChoice};
use crate::checkpoint;
use crate::data::Given;
use crate::messages::{counted, print, say, usage};
use crate::predict::{Counts, Member, Outputs, Predictor, predict_files};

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
    /// Average with another run of the same classes. Repeat it for more
    #[arg(long, value_name = "RUN")]
    ensemble: Vec<PathBuf>,
    /// Average over four mirrored views, at four times the cost [default: as the run was tested]
    #[arg(long, visible_alias = "tta")]
    mirror: bool,
    /// Predict from one view
    #[arg(long, conflicts_with = "mirror")]
    no_mirror: bool,
    /// Images or windows in one pass [default: as suits the device]
    #[arg(long, value_name = "N")]
    batch: Option<NonZeroUsize>,
    /// auto, cpu, cuda or cuda:N
    #[arg(long, default_value_t)]
    device: DeviceChoice,
}

pub fn run(args: Args) -> Result<()> {
    super::eval::check_spacing(&args.given.spacing)?;
    let runs = [&args.run].into_iter().chain(&args.ensemble).map(|run| checkpoint::find(run));
    let (paths, device) = (runs.collect::<Result<Vec<_>>>()?.concat(), Device::open(args.device)?);
    let members = &mut Member::load_all(&paths, &device, args.batch.map(usize::from))?;
    usage(
        !args.mirror || members.iter().all(|member| member.preprocessing.mirror),
        "this model was trained without mirroring, which could swap its left and right classes; leave out --mirror",
    )?;
    say(format!("device     {device}"));
    paths.iter().for_each(|path| say(format!("model      {}", path.display())));
    let predictor = &mut Predictor::new(members);
    predictor.mirror = args.mirror || predictor.mirror && !args.no_mirror;
    let Counts { written, empty, skipped, failed } =
        predict_files(predictor, &args.inputs, &args.given, &args.outputs)?;
    if skipped > 0 {
        say(format!("skipped    {} whose results were there already", counted(skipped, "scan")));
    }
    if written > 0 {
        say(format!("empty      {empty} of {}", counted(written, "mask")));
    }
    let out = args.outputs.out.display();
    ensure!(failed == 0, "{failed} of the inputs failed; masks written to {out}: {written}");
    print(format!("wrote {} to {out}", counted(written, "mask")))
}
