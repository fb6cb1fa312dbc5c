//! A training step in f64, where rounding is too small to hide a missing sum.

use d2hu::backend::cpu::Cpu;
use d2hu::backend::cuda::Cuda;
use d2hu::backend::{Augmentation, Backend, Call, Collective, IGNORED, InProcess, Rank};
use d2hu::engine::{Arrays, Blueprint, Optimizer, Outcome};
use d2hu::nets::{Architecture, BatchShape, D2huNet, DoubleUnetPlus, EfficientNet, NetworkSpec, Purpose, Volume};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::on_ranks;

const SIDE: usize = 64;
const D2HU: Architecture = Architecture::D2hu(D2huNet { max_width: 32, ..D2huNet::PAPER });
const VOLUME: Option<Volume> = Some(Volume { planar: 0, halvings: 2 });
const D2HU_3D: Architecture =
    Architecture::D2hu(D2huNet { max_width: 32, levels: 3, volume: VOLUME, ..D2huNet::PAPER });
const DOUBLE: Architecture =
    Architecture::DoubleUnetPlus(DoubleUnetPlus::with(EfficientNet { variant: 0, tensorflow: true }));
const TRAIN: Purpose = Purpose::Train(Optimizer::Adam { weight_decay: 1e-4 });

fn blueprint(architecture: Architecture, batch: usize, backend: Box<dyn Backend>) -> anyhow::Result<Blueprint> {
    // A volume has as many voxels as a picture has pixels.
    let (depth, side) = if architecture.depth_multiple().is_some() { (SIDE / 4, SIDE / 4) } else { (1, SIDE) };
    let shape = BatchShape { batch, depth, height: side, width: side };
    NetworkSpec { channels: 1, classes: 2, architecture }.blueprint(shape, TRAIN, backend)
}

fn cpu() -> Box<dyn Backend> {
    Box::new(Cpu::<f64>::default())
}

#[derive(PartialEq)]
struct Stepped {
    outcome: Outcome,
    gradients: Arrays<f64>,
    weights: Arrays<f64>,
}

/// One step on a rank's part of a batch, whose last pixel is `last`. The samples differ in their brightness and in how
/// much of them is ignored, so that no rank's statistics are near the whole batch's.
fn step(blueprint: Blueprint, rank: Rank, batch: usize, last: f64) -> Stepped {
    let (mut random, area) = (ChaCha8Rng::seed_from_u64(0), SIDE * SIDE);
    let mut images: Vec<f64> =
        (0..batch * area).map(|at| random.random_range(-1.0..1.0) + (at / area) as f64).collect();
    images[batch * area - 1] = last;
    let label = |at: usize| if at % area < 500 * (at / area) { IGNORED } else { random.random_range(0..3) };
    let labels: Vec<u8> = (0..batch * area).map(label).collect();
    let (own, mut model) = (rank.samples(batch), blueprint.build(1).unwrap());
    let (pixels, warps) = (own.start * area..own.end * area, vec![Augmentation::NONE; own.len()]);
    let outcome = model.step(&images[pixels.clone()], &labels[pixels], &warps, 1e-3).unwrap();
    Stepped { outcome, gradients: model.gradients().unwrap(), weights: model.weights().unwrap() }
}

/// Each rank gets its memory budget from `budget`.
fn shared_step(architecture: Architecture, [batch, count]: [usize; 2], last: f64, budget: fn(Rank) -> u64) -> Stepped {
    let mut all = on_ranks(count, |end| {
        let rank = end.rank();
        step(blueprint(architecture, batch, end.around(cpu())).unwrap().within(budget(rank)), rank, batch, last)
    });
    let first = all.remove(0);
    assert!(all.iter().all(|other| other.weights == first.weights && other.outcome.applied == first.outcome.applied));
    first
}

fn length(values: impl Iterator<Item = f64>) -> f64 {
    values.map(|value| value * value).sum::<f64>().sqrt()
}

fn matches_one_rank(architecture: Architecture, batch: usize) {
    let alone = step(blueprint(architecture, batch, cpu()).unwrap(), Rank { index: 0, count: 1 }, batch, 0.0);
    for count in [2, 3] {
        let shared = shared_step(architecture, [batch, count], 0.0, |_| u64::MAX);
        assert!(shared.outcome.applied && (shared.outcome.loss / alone.outcome.loss - 1.0).abs() < 1e-11);
        let statistics = alone.weights.iter().filter(|(name, _)| name.contains("running_"));
        let statistics = statistics.map(|(name, array)| (name, array, &shared.weights[name]));
        let gradients = alone.gradients.iter().map(|(name, array)| (name, array, &shared.gradients[name]));
        for (name, wanted, found) in gradients.chain(statistics) {
            let error = length(wanted.values.iter().zip(&found.values).map(|(a, b)| a - b));
            // A bias that a batch norm follows has a gradient of zero, and so of rounding alone.
            let allowed = 1e-8 * length(wanted.values.iter().copied()) + 1e-11;
            assert!(error < allowed, "on {count} ranks, {name} is off by {error:e}, where {allowed:e} is allowed");
        }
    }
}

/// Five samples are enough for DML to fold its first level, and no rank's share of them is.
#[test]
fn d2hu_net_has_the_gradients_of_one_rank() {
    matches_one_rank(D2HU, 5);
}

#[test]
fn a_3d_network_has_the_gradients_of_one_rank() {
    matches_one_rank(D2HU_3D, 3);
}

#[test]
fn double_unet_plus_has_the_gradients_of_one_rank() {
    matches_one_rank(DOUBLE, 3);
}

#[test]
fn a_rank_that_recomputes_changes_no_bit() {
    let roomy = shared_step(D2HU, [3, 2], 0.0, |_| u64::MAX);
    assert!(shared_step(D2HU, [3, 2], 0.0, |rank| if rank.index == 0 { 0 } else { u64::MAX }) == roomy);
}

#[test]
fn all_ranks_skip_a_step_that_is_not_finite_on_one() {
    assert!(!shared_step(D2HU, [2, 2], f64::NAN, |_| u64::MAX).outcome.applied);
}

#[test]
fn fewer_samples_than_ranks_are_refused() {
    let refusal = blueprint(D2HU, 2, InProcess::group(3).remove(0).around(cpu())).err().unwrap();
    assert_eq!(refusal.to_string(), "a batch of 2 cannot be shared among 3 ranks");
}

/// With `--nocapture`, this prints the counts that docs/many-gpus.md gives.
#[test]
fn at_full_size_uneven_ranks_make_the_same_sums_during_the_backward_pass() {
    let double = Architecture::DoubleUnetPlus(DoubleUnetPlus::default());
    for (architecture, batch, side) in [(Architecture::D2hu(D2huNet::default()), 16, 512), (double, 4, 256)] {
        let sums_of = |end: std::sync::Arc<InProcess>| {
            let (network, shape) = (
                NetworkSpec { channels: 3, classes: 1, architecture },
                BatchShape { batch, depth: 1, height: side, width: side },
            );
            let blueprint = network.blueprint(shape, TRAIN, end.around(Box::new(Cuda::planning_for_h100()))).unwrap();
            let sums = blueprint.plan().steps.iter().filter_map(|step| match &step.call {
                Call::AllReduce(call) => {
                    Some((call.parts.is_empty(), call.sums.iter().map(|sum| sum.stored_len()).collect::<Vec<_>>()))
                }
                _ => None,
            });
            (sums.collect::<Vec<_>>(), blueprint.footprint().parameters)
        };
        let ranks: Vec<_> = InProcess::group(3).into_iter().map(sums_of).collect();
        assert!(ranks.iter().all(|other| *other == ranks[0]));
        let (sums, parameters) = &ranks[0];
        let tally = |sums: &[(bool, Vec<usize>)], bucket: bool| {
            let own = sums.iter().filter(|(is_bucket, _)| *is_bucket == bucket);
            (own.clone().count(), own.flat_map(|(_, lens)| lens).sum::<usize>())
        };
        let ((buckets, gradients), (small, values)) = (tally(sums, true), tally(sums, false));
        println!("{buckets} buckets of {} bytes in all, and {small} sums of {} bytes", 4 * gradients, 4 * values);
        assert!((*parameters..parameters + parameters / 1000).contains(&gradients));
        let early = tally(&sums[..sums.iter().rposition(|(is_bucket, _)| !is_bucket).unwrap()], true).1;
        assert!(early > gradients / 10 * 8, "only {early} of {gradients} gradients leave before the last batch norm");
    }
}
