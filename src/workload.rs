//! Whether a job fits in a device's memory, found before any of it is taken.

use anyhow::{Result, bail};
use indicatif::HumanBytes;

use crate::backend::Device;
use crate::backend::cuda::STAGING_BYTES;
use crate::data::Size;
use crate::engine::Blueprint;
use crate::messages::Usage;
use crate::nets::{BatchShape, NetworkSpec, Purpose};

/// Copies of the parameters that saving a checkpoint holds in main memory: weights and two moments for `last`,
/// weights for a `best` that is being written, and for one that waits. An average is one more.
const CHECKPOINT_COPIES: u64 = 5;
/// The share of free memory that a model may take. The rest is for the driver's graphs, or for batches and scans.
const USABLE_SHARE: f64 = 0.95;

/// A network at one input size on one device. The batch size is still open.
#[derive(Clone, Copy)]
pub struct Workload<'a> {
    pub network: NetworkSpec,
    pub window: Size,
    /// The slices of a sample.
    pub depth: usize,
    pub purpose: Purpose,
    pub device: &'a Device,
    /// The most bytes to take, if that is less than the device has free.
    pub memory: Option<u64>,
}

impl Workload<'_> {
    /// The plan for `batch`, which recomputes activations if it must, or a refusal that names a batch size that would fit.
    pub fn blueprint(&self, batch: usize) -> Result<Blueprint> {
        let room = self.room()?;
        let (blueprint, needed) = self.plan(batch, room)?;
        if needed <= room {
            return Ok(blueprint);
        }
        let remedy = match self.largest_batch(batch)? {
            0 => "even a batch of 1 would not fit, so choose a smaller --size or network".to_owned(),
            fitting => format!("--batch {fitting} would fit"),
        };
        let limit =
            if self.memory == Some(room) { "--memory allows".to_owned() } else { format!("{} can spare", self.device) };
        let (window, needed, room) = (self.input(), HumanBytes(needed), HumanBytes(room));
        bail!("a batch of {batch} at {window} needs {needed} of memory, and {limit} {room}; {remedy}")
    }

    /// The largest batch up to `most` that fits, or 0.
    pub fn largest_batch(&self, most: usize) -> Result<usize> {
        let (room, mut fits, mut too_large, mut trial) = (self.room()?, 0, most + 1, most);
        while fits + 1 < too_large {
            let (_, needed) = self.plan(trial, room)?;
            *(if needed <= room { &mut fits } else { &mut too_large }) = trial;
            trial = fits.midpoint(too_large);
        }
        Ok(fits)
    }

    /// The size of a sample, for people.
    pub fn input(&self) -> String {
        if self.depth > 1 { format!("{}x{}", self.window, self.depth) } else { self.window.to_string() }
    }

    fn room(&self) -> Result<u64> {
        Ok(((USABLE_SHARE * self.device.free_bytes()? as f64) as u64).min(self.memory.unwrap_or(u64::MAX)))
    }

    /// The plan that comes nearest to `room`, and the bytes that a run with it needs.
    fn plan(&self, batch: usize, room: u64) -> Result<(Blueprint, u64)> {
        // A search may try fewer samples than there are ranks, where each still needs room for one.
        let batch = if self.purpose == Purpose::Infer { batch } else { batch.max(self.device.rank().count) };
        let shape = BatchShape { batch, depth: self.depth, height: self.window.height, width: self.window.width };
        // Planning fails only for a setting that is out of range.
        let whole = self.network.blueprint(shape, self.purpose, self.device.backend()?).map_err(Usage::from)?;
        let copy = (whole.parameters() * size_of::<f32>()) as u64;
        let besides = match (self.device.is_gpu(), self.purpose) {
            (true, _) => STAGING_BYTES as u64,
            (false, Purpose::Infer) => 0,
            (false, Purpose::Train(_)) => CHECKPOINT_COPIES * copy,
            (false, Purpose::TrainAveraging(_)) => (CHECKPOINT_COPIES + 1) * copy,
        };
        let blueprint = whole.within(room.saturating_sub(besides));
        let needed = blueprint.bytes() as u64 + besides;
        Ok((blueprint, needed))
    }
}
