//! Whole training steps of small networks.

use d2hu::backend::cpu::Cpu;
use d2hu::backend::{Backend, Distortion};
use d2hu::engine::{Model, Optimizer};
use d2hu::nets::{Architecture, BatchShape, D2huNet, DoubleUnetPlus, EfficientNet, Network, Purpose};
use d2hu::verify::Checked;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::emulator::Path;
use crate::target::Target;

const SIDE: usize = 64;

struct Job {
    architecture: Architecture,
    batch: usize,
    optimizer: Optimizer,
    /// Runs of the step as one graph, whose launches the emulator shuffles.
    graph_runs: u64,
}

const D2HU: Job = Job {
    architecture: Architecture::D2hu(D2huNet { width: 32, max_width: 32, dml: true, shallow: true, msaf: true }),
    batch: 2,
    optimizer: Optimizer::Muon { weight_decay: 1e-2 },
    graph_runs: 2,
};
const DOUBLE_UNET_PLUS: Job = Job {
    architecture: Architecture::DoubleUnetPlus(DoubleUnetPlus {
        backbone: EfficientNet { variant: 0, tensorflow: false },
    }),
    batch: 1,
    optimizer: Optimizer::Adam { weight_decay: 1e-4 },
    graph_runs: 1,
};

impl Job {
    fn model(&self, purpose: Purpose, backend: Box<dyn Backend>) -> Model {
        let network = Network { channels: 3, classes: 2, architecture: self.architecture };
        network
            .blueprint(BatchShape { batch: self.batch, height: SIDE, width: SIDE }, purpose, backend)
            .unwrap()
            .build(0)
            .unwrap()
    }

    /// Takes one step, and returns its loss.
    fn step(&self, backend: Box<dyn Backend>) -> (Model, f64) {
        let mut model = self.model(Purpose::Train(self.optimizer), backend);
        let (mut random, pixels) = (ChaCha8Rng::seed_from_u64(0), self.batch * SIDE * SIDE);
        let images: Vec<f32> = (0..3 * pixels).map(|_| random.random_range(-2.0..2.0)).collect();
        let labels: Vec<u8> = (0..pixels).map(|_| random.random_range(0..3)).collect();
        let warps = [[0.8, -0.4, 0.0, 0.4, 0.8, 0.0], [-0.9, 0.1, 0.0, 0.1, 0.9, 0.0]]
            .map(|affine| Distortion { affine, ..Distortion::NONE });
        let outcome =
            model.step(&images, &labels, &warps[..self.batch], 1e-3).unwrap_or_else(|error| panic!("{error:#}"));
        assert!(outcome.applied);
        (model, outcome.loss)
    }

    /// A first step amplifies rounding, so each call is compared on its own inputs, and of the whole only the loss.
    fn check(&self, target: Target) {
        let (mut model, loss) = self.step(Box::new(Checked::new(target.backend(0))));
        let (_, wanted) = self.step(Box::new(Cpu::<f32>::default()));
        assert!((loss / wanted - 1.0).abs() < 0.005, "the loss is {loss}, and {wanted} on the CPU");
        let images = vec![0.5; 3 * self.batch * SIDE * SIDE];
        let logits = model.logits(&images).unwrap_or_else(|error| panic!("{error:#}"));
        // A model that only predicts packs its kernels ahead of time.
        let mut inferring = self.model(Purpose::Infer, target.backend(0));
        inferring.set_weights(&model.weights::<f32>().unwrap()).unwrap();
        assert!(inferring.logits(&images).unwrap() == logits);

        let in_order = (loss, bits(&mut model));
        for seed in 1..=self.graph_runs {
            let (mut model, loss) = self.step(target.backend(seed));
            assert!((loss, bits(&mut model)) == in_order, "the graph gave other bits at seed {seed}");
        }
    }
}

fn bits(model: &mut Model) -> Vec<u32> {
    let arrays = [model.weights::<f32>().unwrap(), model.optimizer_state().unwrap()];
    arrays.into_iter().flatten().flat_map(|(_, array)| array.values).map(f32::to_bits).collect()
}

/// Nothing runs here. The emulator checks the grids, the tensor maps and the edges as it prepares the launches.
#[test]
fn full_size_steps_stay_within_the_hardware_limits() {
    let d2hu = Architecture::D2hu(D2huNet { width: 32, max_width: 512, dml: true, shallow: true, msaf: true });
    let backbone = EfficientNet { variant: 7, tensorflow: true };
    for (architecture, job, [batch, side]) in [
        (d2hu, D2HU, [16, 512]),
        (Architecture::DoubleUnetPlus(DoubleUnetPlus { backbone }), DOUBLE_UNET_PLUS, [4, 256]),
    ] {
        for target in [Path::Hopper, Path::Sm80].map(Target::Emulated) {
            let (network, shape) =
                (Network { channels: 3, classes: 1, architecture }, BatchShape { batch, height: side, width: side });
            let blueprint = network.blueprint(shape, Purpose::Train(job.optimizer), target.backend(2)).unwrap();
            target.backend(2).load(blueprint.plan()).unwrap_or_else(|error| panic!("{error:#}"));
        }
    }
}

mod d2hu_net_step {
    on_every_target!(|target| super::D2HU.check(target));
}

mod double_unet_plus_step {
    on_every_target!(|target| super::DOUBLE_UNET_PLUS.check(target));
}
