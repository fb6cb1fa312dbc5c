//! Times real steps of a model on made-up data.

use std::time::{Duration, Instant};

use anyhow::Result;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::backend::Augmentation;
use crate::engine::Model;
use crate::nets::Purpose;
use crate::workload::Workload;

/// A model with a batch of noise on its device, which has run once.
pub struct Stopwatch {
    pub model: Model,
    trains: bool,
}

impl Stopwatch {
    pub fn new(workload: Workload, batch: usize) -> Result<Self> {
        let mut model = workload.blueprint(batch)?.build(0)?;
        let (pixels, mut random) = (batch * workload.depth * workload.window.pixels(), ChaCha8Rng::seed_from_u64(0));
        let images: Vec<f32> =
            (0..pixels * workload.network.channels).map(|_| random.random_range(-2.0..2.0)).collect();
        let labels: Vec<u8> = images[..pixels].iter().map(|&value| u8::from(value > 0.5)).collect();
        model.feed(&images, &labels, &vec![Augmentation::NONE; batch])?;
        let mut stopwatch = Self { model, trains: workload.purpose != Purpose::Infer };
        stopwatch.step()?;
        Ok(stopwatch)
    }

    /// The median seconds of `steps` steps, or of as many as start within `patience`.
    pub fn median(&mut self, steps: usize, patience: Duration) -> Result<f64> {
        let (started, mut seconds) = (Instant::now(), vec![self.step()?]);
        while seconds.len() < steps && started.elapsed() < patience {
            seconds.push(self.step()?);
        }
        seconds.sort_by(f64::total_cmp);
        Ok(seconds[(seconds.len() - 1) / 2].midpoint(seconds[seconds.len() / 2]))
    }

    fn step(&mut self) -> Result<f64> {
        let started = Instant::now();
        if self.trains {
            self.model.start_step(3e-4)?;
            self.model.finish_step()?;
        } else {
            self.model.start_inference()?;
            self.model.wait()?;
        }
        Ok(started.elapsed().as_secs_f64())
    }
}
