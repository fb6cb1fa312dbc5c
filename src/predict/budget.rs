//! Whether a job fits in a device's memory, found before any of it is taken.

use anyhow::{Result, bail};
use indicatif::HumanBytes;

use crate::backend::Device;
use crate::data::Size;
use crate::engine::{Blueprint, Footprint};
use crate::messages::Usage;
use crate::nets::{BatchShape, Network, Purpose};

/// Copies of the parameters that saving a checkpoint holds in main memory: weights and two moments for `last`,
/// weights for a `best` that is still queued, and one in transit.
const CHECKPOINT_COPIES: u64 = 5;

/// A network at one input size on one device. The batch size is still open.
#[derive(Clone, Copy)]
pub struct Workload<'a> {
    pub network: Network,
    pub window: Size,
    pub purpose: Purpose,
    pub device: &'a Device,
}

impl Workload<'_> {
    /// The plan for `batch`, or a refusal that names a batch size that would fit.
    pub fn blueprint(&self, batch: usize) -> Result<Blueprint> {
        let (blueprint, free) = (self.plan(batch)?, self.device.free_bytes()?);
        let needed = self.needs(blueprint.footprint());
        if needed <= free {
            return Ok(blueprint);
        }
        let remedy = match self.largest_batch(batch, free)? {
            0 => "even a batch of 1 would not fit, so choose a smaller --size or network".to_owned(),
            fitting => format!("--batch {fitting} would fit"),
        };
        let (window, device, needed, free) = (self.window, self.device, HumanBytes(needed), HumanBytes(free));
        bail!("a batch of {batch} at {window} needs {needed} of memory, and {device} has {free} free; {remedy}")
    }

    /// The largest batch up to `most` that needs no more than `bytes`, or 0.
    pub fn largest_batch(&self, most: usize, bytes: u64) -> Result<usize> {
        let (mut fits, mut too_large, mut trial) = (0, most + 1, most);
        while fits + 1 < too_large {
            if self.needs(self.plan(trial)?.footprint()) <= bytes {
                fits = trial;
            } else {
                too_large = trial;
            }
            trial = fits.midpoint(too_large);
        }
        Ok(fits)
    }

    fn plan(&self, batch: usize) -> Result<Blueprint> {
        let shape = BatchShape { batch, height: self.window.height, width: self.window.width };
        // Planning fails only for a setting that is out of range.
        self.network
            .blueprint(shape, self.purpose, self.device.backend()?)
            .map_err(|error| Usage(error.to_string()).into())
    }

    fn needs(&self, footprint: Footprint) -> u64 {
        let saves_here = self.purpose != Purpose::Infer && !self.device.is_gpu();
        footprint.bytes + u64::from(saves_here) * CHECKPOINT_COPIES * (footprint.parameters * size_of::<f32>()) as u64
    }
}
