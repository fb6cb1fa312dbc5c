//! `d2hu predict`

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::Result;

use crate::backend::{Device, DeviceChoice};
use crate::checkpoint;
use crate::messages::{counted, print, say, usage};
use crate::predict::{Member, Outputs, Predictor, predict_files};

#[derive(clap::Args)]
pub struct Args {
    /// A run folder or a checkpoint. A cross-validated run predicts with all its folds
    run: PathBuf,
    /// Pictures, volumes, DICOM series, or folders of them
    #[arg(required = true, value_name = "INPUT")]
    inputs: Vec<PathBuf>,
    #[command(flatten)]
    outputs: Outputs,
    /// Average with another run of the same classes. Repeat it for more
    #[arg(long, value_name = "RUN")]
    ensemble: Vec<PathBuf>,
    /// Average over four mirrored views, at four times the cost
    #[arg(long, visible_alias = "tta")]
    mirror: bool,
    /// Images or windows in one pass [default: as suits the device]
    #[arg(long, value_name = "N")]
    batch: Option<NonZeroUsize>,
    /// auto, cpu, cuda or cuda:N
    #[arg(long, default_value_t)]
    device: DeviceChoice,
}

pub fn run(args: Args) -> Result<()> {
    let runs = [&args.run].into_iter().chain(&args.ensemble).map(|run| checkpoint::find(run));
    let (paths, device) = (runs.collect::<Result<Vec<_>>>()?.concat(), Device::open(args.device)?);
    let members = &mut Member::load_all(&paths, &device, args.batch.map(usize::from))?;
    usage(
        !args.mirror || members.iter().all(|member| member.preprocessing.mirror),
        "this model was trained without mirroring, which could swap its left and right classes; leave out --mirror",
    )?;
    say(format!("device     {device}"));
    paths.iter().for_each(|path| say(format!("model      {}", path.display())));
    let written = predict_files(&mut Predictor { members, mirror: args.mirror }, &args.inputs, &args.outputs)?;
    print(format!("wrote {} to {}", counted(written, "mask"), args.outputs.out.display()))
}
