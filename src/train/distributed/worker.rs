//! All that a rank other than 0 does.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::heartbeat::{Finished, Heartbeat, Synchronized};
use super::{Command, ProcessGroup, update_bn};
use crate::data::{Dataset, Preprocessing};
use crate::train::Config;
use crate::train::prefetch::Prefetch;

/// What rank 0 has decided about one model.
#[derive(Serialize, Deserialize)]
pub struct Assignment {
    pub config: Config,
    pub preprocessing: Preprocessing,
    pub data: PathBuf,
    pub fingerprint: u64,
    /// Those to train on.
    pub cases: Vec<usize>,
    /// The step of the run to begin with.
    pub first: usize,
}

impl ProcessGroup {
    /// Works for rank 0 until that has finished.
    pub fn work(&self) -> Result<()> {
        let Some(heartbeat) = self.heartbeat() else { return Ok(()) };
        let mut next = heartbeat.barrier(&[], |all| match command(all)? {
            Command::Assign(assignment) => Ok(*assignment),
            _ => bail!("rank 0 has sent no model to train"),
        });
        loop {
            next = match next {
                Ok(assignment) => self.train(heartbeat, assignment),
                Err(error) if error.is::<Finished>() => return Ok(()),
                Err(error) => return Err(error.context(format!("rank {}", heartbeat.collective().rank().index))),
            }
        }
    }

    /// Takes steps until another assignment comes.
    fn train(&self, heartbeat: &Heartbeat, assignment: Assignment) -> Result<Assignment> {
        let Assignment { config, preprocessing, data, fingerprint, cases, first } = assignment;
        let remedy = "every machine must have the same data at the same path";
        let dataset = Dataset::open_planned(&data, &config.reading, |_, _| Ok((preprocessing.sizing, String::new())))
            .context(remedy)?;
        ensure!(dataset.fingerprint() == fingerprint, "{} is not what rank 0 has there; {remedy}", data.display());
        let device = self.device(None)?;
        let sampler = Arc::new(config.sampler(&dataset, &cases, &preprocessing, &device)?);
        let mut batches = Prefetch::start(sampler.clone(), config.seed, first);
        let mut model = self.build(config.workload(&preprocessing, &device).blueprint(config.batch)?, config.seed)?;
        self.broadcast_state(&mut model, first)?;
        batches.advance()?.feed(&mut model)?;
        loop {
            let (command, is_cancelled) = heartbeat.barrier(&[], |all| {
                let command = command(all)?;
                match command {
                    Command::Step { rate } if !all.is_cancelled => model.start_step(rate)?,
                    Command::UpdateBn { batches } => update_bn(&mut model, &sampler, config.seed, batches, None)?,
                    _ => {}
                }
                Ok((command, all.is_cancelled))
            })?;
            match command {
                Command::Assign(next) => return Ok(*next),
                Command::Step { .. } if is_cancelled => {}
                Command::Step { .. } => {
                    batches.advance()?.feed(&mut model)?;
                    model.finish_step()?;
                }
                Command::UpdateBn { .. } => batches.feed(&mut model)?,
            }
        }
    }
}

fn command(all: &Synchronized) -> Result<Command> {
    serde_json::from_slice(&all.message).context("rank 0 runs another release of d2hu, or other networks")
}
