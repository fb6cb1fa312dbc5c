//! Whole training steps of small networks.

use d2hu::backend::cpu::Cpu;
use d2hu::backend::cuda::Cuda;
use d2hu::engine::{Blueprint, Model};
use d2hu::nets::{Architecture, BatchShape, D2huNet, DoubleUnetPlus, EfficientNet, NetworkSpec, Purpose, Volume};
use d2hu::verify::{Trial, checked};

use crate::emulator::Path;
use crate::target::Target;

/// Compares each call on its own inputs, and then runs the step as one graph, whose launches the emulator shuffles.
fn check(trial: &Trial, target: Target, graph_runs: u64) -> anyhow::Result<()> {
    let (mut model, loss) = trial.step(checked(target.backend(0)))?;
    trial.compare_loss(loss, Box::new(Cpu::<f32>::default()))?;
    let logits = model.logits(&trial.images())?;
    // A model that only predicts packs its kernels ahead of time.
    let mut inferring = trial.model(Purpose::Infer, target.backend(0))?;
    inferring.set_weights(&model.weights::<f32>()?)?;
    assert!(inferring.logits(&trial.images())? == logits);

    let in_order = (loss, bits(&mut model));
    for seed in 1..=graph_runs {
        let (mut model, loss) = trial.step(target.backend(seed))?;
        assert!((loss, bits(&mut model)) == in_order, "the graph gave other bits at seed {seed}");
    }
    Ok(())
}

fn bits(model: &mut Model) -> Vec<u32> {
    let arrays = [model.weights::<f32>().unwrap(), model.optimizer_state().unwrap()];
    arrays.into_iter().flatten().flat_map(|(_, array)| array.values).map(f32::to_bits).collect()
}

/// Nothing runs here. The emulator checks the grids, the tensor maps and the edges as it prepares the launches.
#[test]
fn full_size_steps_stay_within_the_hardware_limits() {
    let d2hu = Architecture::D2hu(D2huNet::PAPER);
    let volume = Some(Volume { planar: 0, halvings: 5 });
    let backbone = EfficientNet { variant: 7, tensorflow: true };
    for (architecture, trial, [batch, depth, side]) in [
        (d2hu, Trial::D2HU, [16, 1, 512]),
        (Architecture::D2hu(D2huNet { volume, ..D2huNet::PAPER }), Trial::D2HU, [2, 128, 128]),
        (Architecture::DoubleUnetPlus(DoubleUnetPlus::with(backbone)), Trial::DOUBLE_UNET_PLUS, [4, 1, 256]),
    ] {
        for target in [Path::Hopper, Path::Sm80].map(Target::Emulated) {
            let (network, shape) = (
                NetworkSpec { channels: 3, classes: 1, architecture },
                BatchShape { batch, depth, height: side, width: side },
            );
            let blueprint = network.blueprint(shape, Purpose::Train(trial.optimizer), target.backend(2)).unwrap();
            target.backend(2).load(blueprint.plan()).unwrap_or_else(|error| panic!("{error:#}"));
        }
    }
}

fn planned(shape: BatchShape, purpose: Purpose) -> anyhow::Result<Blueprint> {
    let network = NetworkSpec { channels: 3, classes: 1, architecture: Architecture::D2hu(D2huNet::default()) };
    network.blueprint(shape, purpose, Box::new(Cuda::planning_for_h100()))
}

#[test]
fn the_bytes_that_let_launches_overlap_give_way_to_a_budget() {
    for (batch, side, purpose) in [(2, 512, Purpose::Train(Trial::D2HU.optimizer)), (1, 1024, Purpose::Infer)] {
        let roomy = planned(BatchShape { batch, depth: 1, height: side, width: side }, purpose).unwrap();
        let budget = roomy.footprint().bytes / 8 * 7;
        let tight = roomy.within(budget).footprint();
        assert!(tight.bytes <= budget && tight.recomputed == 0.0, "{tight:?} for {budget}");
    }
}

#[test]
fn a_batch_past_what_kernels_can_count_is_refused() {
    let refusal =
        planned(BatchShape { batch: 128, depth: 1, height: 4096, width: 4096 }, Purpose::Infer).err().unwrap();
    assert!(refusal.to_string().contains("choose a smaller batch"), "{refusal}");
}

mod d2hu_net_step {
    on_every_target!(|target| super::check(&super::Trial::D2HU, target, 2).unwrap());
}

/// With a stem, a head that enlarges, and fewer channels and experts than the paper's.
mod small_d2hu_net_step {
    use super::*;

    const NET: D2huNet = D2huNet { width: 16, max_width: 48, levels: 3, stride: 4, experts: 3, ..D2huNet::PAPER };
    const SMALL: Trial = Trial { architecture: Architecture::D2hu(NET), ..Trial::D2HU };
    on_every_target!(|target| check(&SMALL, target, 1).unwrap());
}

mod volume_step {
    on_every_target!(|target| super::check(&super::Trial::VOLUME, target, 1).unwrap());
}

mod double_unet_plus_step {
    on_every_target!(|target| super::check(&super::Trial::DOUBLE_UNET_PLUS, target, 1).unwrap());
}
