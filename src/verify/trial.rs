//! Small networks whose training steps, between them, make every kind of call.

use anyhow::{Result, ensure};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::backend::{Augmentation, Backend};
use crate::engine::{Model, Optimizer};
use crate::nets::{Architecture, BatchShape, D2huNet, DoubleUnetPlus, EfficientNet, NetworkSpec, Purpose, Volume};

const SIDE: usize = 64;
const CHANNELS: usize = 3;
/// The share by which bf16 feature maps may move a first step's loss.
const LOSS_TOLERANCE: f64 = 0.005;

/// A network, with a fixed batch of noise to take a step on.
pub struct Trial {
    pub name: &'static str,
    pub architecture: Architecture,
    /// At most 2.
    pub batch: usize,
    pub optimizer: Optimizer,
}

impl Trial {
    pub const D2HU: Self = Self {
        name: "D2HU-Net",
        architecture: Architecture::D2hu(D2huNet { max_width: 32, ..D2huNet::PAPER }),
        batch: 2,
        optimizer: Optimizer::Muon { weight_decay: 1e-2 },
    };
    /// It starts planar, and then halves its slices once.
    pub const VOLUME: Self = Self {
        name: "3D D2HU-Net",
        architecture: Architecture::D2hu(D2huNet {
            width: 16,
            max_width: 16,
            levels: 3,
            experts: 2,
            volume: Some(Volume { planar: 1, halvings: 1 }),
            ..D2huNet::PAPER
        }),
        ..Self::D2HU
    };
    pub const DOUBLE_UNET_PLUS: Self = Self {
        name: "DoubleU-NetPlus",
        architecture: Architecture::DoubleUnetPlus(DoubleUnetPlus::with(EfficientNet {
            variant: 0,
            tensorflow: false,
        })),
        batch: 1,
        optimizer: Optimizer::Adam { weight_decay: 1e-4 },
    };

    /// The network with its first weights.
    pub fn model(&self, purpose: Purpose, backend: Box<dyn Backend>) -> Result<Model> {
        let network = NetworkSpec { channels: CHANNELS, classes: 2, architecture: self.architecture };
        // A volume has as many voxels as a picture has pixels.
        let (depth, side) = if self.architecture.depth_multiple().is_some() { (4, SIDE / 2) } else { (1, SIDE) };
        network
            .blueprint(BatchShape { batch: self.batch, depth, height: side, width: side }, purpose, backend)?
            .build(0)
    }

    /// Noise, in which a value that is read from the wrong place shows.
    pub fn images(&self) -> Vec<f32> {
        let mut random = ChaCha8Rng::seed_from_u64(1);
        (0..CHANNELS * self.batch * SIDE * SIDE).map(|_| random.random_range(-2.0..2.0)).collect()
    }

    /// Takes one step, and returns its loss.
    pub fn step(&self, backend: Box<dyn Backend>) -> Result<(Model, f64)> {
        let mut model = self.model(Purpose::Train(self.optimizer), backend)?;
        let (mut random, pixels) = (ChaCha8Rng::seed_from_u64(0), self.batch * SIDE * SIDE);

        let labels: Vec<u8> = (0..pixels).map(|_| random.random_range(0..3)).collect();
        // The shifts keep every pixel off the middle between two labels, where rounding would choose.
        let warps = [[0.8, -0.4, 0.05, 0.4, 0.8, 0.05], [-0.9, 0.1, 0.05, 0.1, 0.9, 0.05]]
            .map(|affine| Augmentation { affine, ..Augmentation::NONE });
        let outcome = model.step(&self.images(), &labels, &warps[..self.batch], 1e-3)?;
        ensure!(outcome.applied, "a step's loss or gradients are not finite");
        Ok((model, outcome.loss))
    }

    /// A first step amplifies rounding, so of the whole step only the loss can be compared.
    pub fn compare_loss(&self, loss: f64, reference: Box<dyn Backend>) -> Result<f64> {
        let (_, wanted) = self.step(reference)?;
        ensure!((loss / wanted - 1.0).abs() < LOSS_TOLERANCE, "a step's loss is {loss}, and should be {wanted}");
        Ok(wanted)
    }
}
