//! `d2hu train`

use std::path::PathBuf;

use anyhow::Result;

use super::launcher::Place;
use super::progress::ProgressDisplay;
use super::signals;
use super::terminal::print;
use crate::backend::DeviceChoice;
use crate::train::{Event, Observer, Options, Outcome, ProcessGroup, State, Training};
use crate::{CancellationToken, Cancelled};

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
        options = options.with_absolute_paths()?.or(Options::read(&config)?)?;
    }
    let (token, device) = (CancellationToken::default(), options.device);
    let mut training = out.into_iter().fold(Training::new(options), Training::out).resume(resume);
    // The children are declared first, so that the group tells them to end before they are waited for.
    let (_children, group) = match Place::find(device, training.stored_device(), rendezvous)? {
        Some(place) => {
            let (collective, children) = place.join()?;
            (Some(children), ProcessGroup::new(collective, DeviceChoice::Cuda(place.gpu), &token))
        }
        None => (None, ProcessGroup::alone(&token)),
    };
    if !group.is_rank_0() {
        return signals::listen(&token, false).and_then(|()| group.work());
    }
    let Outcome { run, val_dice, test, .. } = match training.among(group).observer(Console::new(&token)).run() {
        Err(error) if error.is::<Cancelled>() => return Ok(()),
        outcome => outcome?,
    };
    log::info!("the weights, scores and report.html are in {}", run.display());
    let show = |dice: Option<f64>| dice.map_or("undefined".into(), |dice| format!("{dice:.4}"));
    match test {
        Some(test) => print(format!("{test}test Dice {}", show(test.overall.mean.dice))),
        None => print(format!("validation Dice {}; the split has no cases to test on", show(val_dice))),
    }
}

/// Shows a run's progress. Until there is a run to save, a signal simply ends the process.
pub struct Console(CancellationToken, ProgressDisplay);

impl Console {
    pub fn new(token: &CancellationToken) -> Self {
        Self(token.clone(), ProgressDisplay::default())
    }
}

impl Observer for Console {
    fn observe(&mut self, event: &mut Event, state: &State) -> Result<()> {
        signals::listen(&self.0, true).and_then(|()| self.1.observe(event, state))
    }
}
