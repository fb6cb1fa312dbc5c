//! `d2hu train`

use std::path::PathBuf;

use anyhow::Result;

use crate::messages::{print, say};
use crate::train::{Company, Options, Outcome, train_among};

#[derive(clap::Args)]
pub struct Args {
    /// The run folder, which must be new or empty [default: runs/DATASET]
    #[arg(long, short, value_name = "RUN")]
    out: Option<PathBuf>,
    /// Continue the run in that folder, with its own settings. A higher --epochs extends it
    #[arg(long)]
    resume: bool,
    /// Take settings from a file, such as the config.toml of a run to repeat. Flags override it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where the processes that srun, mpirun or torchrun started meet: rank 0's machine, and a free port there
    /// [default: MASTER_ADDR, and the port after MASTER_PORT]
    #[arg(long, value_name = "HOST:PORT")]
    rendezvous: Option<String>,
    #[command(flatten)]
    options: Options,
}

pub fn run(Args { out, resume, config, rendezvous, mut options }: Args) -> Result<()> {
    if let Some(config) = config {
        options = options.or(Options::read(&config)?)?;
    }
    let outcome = train_among(Company::Found { rendezvous }, options, out, resume)?;
    let Some(Outcome { run, val_dice, test }) = outcome else { return Ok(()) };
    say(format!("the weights, scores and report.html are in {}", run.display()));
    let show = |dice: Option<f64>| dice.map_or("undefined".into(), |dice| format!("{dice:.4}"));
    match test {
        Some(test) => print(format!("{test}test Dice {}", show(test.overall.mean.dice))),
        None => print(format!("validation Dice {}; the split has no cases to test on", show(val_dice))),
    }
}
