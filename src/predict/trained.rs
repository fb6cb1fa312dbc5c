//! What programs predict with.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::{Counts, Member, Outputs, Predictor, onnx, predict_files};
use crate::backend::{Device, DeviceChoice};
use crate::checkpoint::{self, Checkpoint};
use crate::data::Given;
use crate::{CancellationToken, atomic};

/// A trained network, or the ensemble of a run's folds, on a device.
pub struct TrainedModel {
    run: PathBuf,
    members: Vec<Member>,
    token: CancellationToken,
}

impl TrainedModel {
    /// Loads a run folder or a checkpoint.
    pub fn load(run: &Path, device: DeviceChoice) -> Result<Self> {
        let members = Member::load_all(&checkpoint::find(run)?, &Device::open(device)?, None)?;
        Ok(Self { run: run.into(), members, token: CancellationToken::default() })
    }

    /// Makes predictions fail with [`Cancelled`](crate::Cancelled) once `token` is cancelled.
    pub fn cancel_with(&mut self, token: &CancellationToken) {
        self.token = token.clone();
    }

    /// Writes a mask into the folder `out` for each scan of `inputs`, which are files or folders, as `d2hu predict` does.
    pub fn predict_files(&mut self, inputs: &[PathBuf], out: &Path) -> Result<Counts> {
        let predictor = &mut Predictor::new(&mut self.members).cancelled_by(&self.token);
        predict_files(predictor, inputs, &Given::default(), &Outputs { out: out.into(), ..Outputs::default() })
    }

    /// Writes the ONNX file that `d2hu export` writes.
    pub fn export_onnx(&self, path: &Path) -> Result<()> {
        let checkpoints = checkpoint::find(&self.run)?.into_iter().map(|path| Checkpoint::read(&path));
        atomic::write(path, onnx::export(&checkpoints.collect::<Result<Vec<_>>>()?)?)
    }
}
