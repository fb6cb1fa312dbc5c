//! What a model promises from one step to the next.

use d2hu::backend::cpu::{Cpu, Float};
use d2hu::backend::{Augmentation, Call, Expansion, IGNORED, Phase};
use d2hu::engine::{Blueprint, Model, Optimizer, Snapshot};
use d2hu::nets::{Architecture, BatchShape, D2huNet, DoubleUnetPlus, EfficientNet, NetworkSpec, Purpose};

use crate::{assert_close, generate, generate_labels};

const SHAPE: BatchShape = BatchShape { batch: 2, depth: 1, height: 64, width: 64 };
const PIXELS: usize = 2 * 64 * 64;
const D2HU: Architecture = Architecture::D2hu(D2huNet { max_width: 64, ..D2huNet::PAPER });

const DOUBLE: Architecture =
    Architecture::DoubleUnetPlus(DoubleUnetPlus::with(EfficientNet { variant: 0, tensorflow: true }));
const TRAIN: Purpose = Purpose::Train(Optimizer::Adam { weight_decay: 1e-4 });
const MUON: Purpose = Purpose::TrainAveraging(Optimizer::Muon { weight_decay: 1e-2 });

fn blueprint<T: Float>(architecture: Architecture, purpose: Purpose) -> Blueprint {
    NetworkSpec { channels: 1, classes: 1, architecture }
        .blueprint(SHAPE, purpose, Box::new(Cpu::<T>::default()))
        .unwrap()
}

fn model<T: Float>(architecture: Architecture, seed: u64) -> Model {
    blueprint::<T>(architecture, TRAIN).build(seed).unwrap()
}

fn step(model: &mut Model, batch: &str) -> f64 {
    let outcome = model
        .step(&generate(batch, PIXELS), &generate_labels(batch, PIXELS, 1), &[Augmentation::NONE; 2], 1e-3)
        .unwrap();
    assert!(outcome.applied);
    outcome.loss
}

#[test]
fn the_number_of_threads_changes_no_bit() {
    let [one, many] = [1, 5].map(|threads| {
        rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap().install(|| {
            let mut model = model::<f32>(D2HU, 3);
            (["a", "b"].map(|batch| step(&mut model, batch)), model.weights::<f32>().unwrap())
        })
    });
    assert!(one == many);
}

#[test]
fn first_weights_follow_from_the_seed_and_the_name_alone() {
    let small = D2huNet { max_width: 32, ..D2huNet::PAPER };
    let first = |net, seed| model::<f32>(Architecture::D2hu(net), seed).weights::<f32>().unwrap();
    let [whole, ablated, reseeded] = [first(small, 0), first(D2huNet { msaf: false, ..small }, 0), first(small, 1)];
    assert!(ablated.len() < whole.len() && ablated["heads.0.weight"] == whole["heads.0.weight"]);
    assert!(whole["heads.0.weight"] != whole["heads.1.weight"]);
    assert!(whole["heads.0.weight"] != reseeded["heads.0.weight"]);
}

#[test]
fn setting_weights_starts_their_average_anew_whatever_it_held() {
    let mut model = blueprint::<f32>(D2HU, MUON).build(0).unwrap();
    let (sound, mut broken) = (model.weights::<f32>().unwrap(), model.weights::<f32>().unwrap());
    broken.values_mut().for_each(|array| array.values.fill(f32::NAN));
    [&broken, &sound].into_iter().for_each(|weights| model.set_weights(weights).unwrap());
    assert!(model.inference_weights().unwrap() == sound);
}

#[test]
fn a_restored_model_goes_on_as_the_original_does() {
    [TRAIN, MUON].into_iter().for_each(restore_and_go_on);
}

#[test]
fn a_snapshot_holds_the_arrays_of_its_moment_and_can_be_used_again() {
    let (mut model, mut snapshot) = (blueprint::<f32>(D2HU, MUON).build(0).unwrap(), Snapshot::default());
    for with_optimizer in [false, true, false] {
        let mut expected = if with_optimizer { model.weights() } else { model.inference_weights() }.unwrap();
        expected.extend(model.optimizer_state().unwrap().into_iter().filter(|_| with_optimizer));
        let expected: Vec<_> =
            expected.iter().map(|(name, own)| (&name[..], &own.shape[..], &own.values[..])).collect();
        model.snapshot(with_optimizer, &mut snapshot).unwrap();
        step(&mut model, "a");
        assert!(snapshot.arrays() == expected);
        assert!(snapshot.arrays() == expected);
    }
}

#[test]
fn part_of_a_batch_gets_the_same_logits_and_keeps_them_through_later_passes() {
    let mut model = blueprint::<f32>(D2HU, Purpose::Infer).build(0).unwrap();
    let images: Vec<f32> = (0..PIXELS).map(|at| (at % 13) as f32 / 13.0).collect();
    let whole = model.logits(&images).unwrap();
    let [second, first] = [&images[PIXELS / 2..], &images[..PIXELS / 2]].map(|one| model.start_logits(one).unwrap());
    assert!([first.wait().unwrap(), second.wait().unwrap()].concat() == whole);
}

fn restore_and_go_on(purpose: Purpose) {
    let [mut original, mut restored] = [0, 1].map(|seed| blueprint::<f32>(D2HU, purpose).build(seed).unwrap());
    assert!(original.weights::<f32>().unwrap() != restored.weights().unwrap());
    step(&mut original, "a");
    restored.set_weights(&original.weights::<f32>().unwrap()).unwrap();
    restored.set_optimizer_state(&original.optimizer_state().unwrap()).unwrap();
    original.logits(&[0.5; PIXELS]).unwrap();
    assert_eq!(step(&mut original, "b"), step(&mut restored, "b"));
    assert!(original.weights::<f32>().unwrap() == restored.weights().unwrap());
    assert!(original.optimizer_state().unwrap() == restored.optimizer_state().unwrap());
}

#[test]
fn a_step_that_is_not_finite_changes_nothing() {
    [TRAIN, MUON].into_iter().for_each(poison_a_step);
}

fn poison_a_step(purpose: Purpose) {
    let [mut hit, mut spared] = [0, 0].map(|seed| blueprint::<f32>(D2HU, purpose).build(seed).unwrap());
    for poison in [f64::NAN, f64::INFINITY, 1e30] {
        let mut images = generate("a", PIXELS);
        images[100] = poison;
        assert!(!hit.step(&images, &[0; PIXELS], &[Augmentation::NONE; 2], 1e-3).unwrap().applied, "{poison}");
    }
    assert_eq!(step(&mut hit, "b"), step(&mut spared, "b"));
    assert!(hit.weights::<f32>().unwrap() == spared.weights().unwrap());
    assert!(hit.optimizer_state().unwrap() == spared.optimizer_state().unwrap());
}

#[test]
fn ignored_pixels_give_no_gradient() {
    let mut model = model::<f32>(D2HU, 0);
    let outcome = model.step(&generate("a", PIXELS), &[IGNORED; PIXELS], &[Augmentation::NONE; 2], 1e-3).unwrap();
    // With nothing to count, each of the six heads has a cross-entropy of 0 and a Dice of 0.
    assert_eq!((outcome.loss, outcome.applied), (6.0, true));
    assert!(model.gradients::<f32>().unwrap().values().all(|array| array.values.iter().all(|&value| value == 0.0)));
}

/// A first step amplifies rounding, so whole networks are compared by their outputs and not by their gradients.
#[test]
fn f32_agrees_with_f64() {
    for architecture in [D2HU, DOUBLE] {
        let [narrow, wide] = [model::<f32>(architecture, 0), model::<f64>(architecture, 0)].map(|mut model| {
            model.feed(&generate("a", PIXELS), &[0; PIXELS], &[Augmentation::NONE; 2]).unwrap();
            (model.infer().unwrap(), step(&mut model, "a"))
        });
        assert_close("the logits", &narrow.0, &wide.0, 1e-5);
        assert_close("the loss", &[narrow.1], &[wide.1], 1e-4);
    }
}

#[test]
fn weights_that_do_not_fit_are_refused_by_name() {
    let mut model = model::<f32>(D2HU, 0);
    let mut weights = model.weights::<f32>().unwrap();
    weights.get_mut("heads.0.weight").unwrap().shape.swap(0, 1);
    assert!(
        model.set_weights(&weights).unwrap_err().to_string().starts_with("heads.0.weight has the shape [32, 1, 1, 1]")
    );
    weights.remove("encoders.0.merge.weight");
    assert_eq!(model.set_weights(&weights).unwrap_err().to_string(), "encoders.0.merge.weight is missing");
}

#[test]
fn the_planner_leaves_no_copy_and_no_pass_for_batch_statistics() {
    let model = model::<f32>(D2HU, 0);
    let forward = model.blueprint().plan().steps.iter().filter(|step| step.label.phase == Phase::Forward);
    let passes: Vec<_> = forward.filter(|step| matches!(step.call, Call::ChannelSums(_) | Call::Combine(_))).collect();
    // All that is left is each MSAF's one pass over its two gated inputs.
    assert_eq!(passes.len(), 5);
    assert!(
        passes
            .iter()
            .all(|step| matches!(&step.call, Call::Combine(call) if call.terms.iter().all(|term| term.gate.is_some())))
    );
}

#[test]
fn the_planner_joins_a_norms_gradient_and_takes_means_where_maps_are_written() {
    let model = model::<f32>(DOUBLE, 0);
    let in_backbone: Vec<_> =
        model.blueprint().plan().steps.iter().filter(|step| step.label.layer.starts_with("backbone")).collect();
    let count = |wanted: fn(&Call) -> bool| in_backbone.iter().filter(|step| wanted(&step.call)).count();
    // B0 is cut after 11 blocks, each with one squeeze-excitation.
    assert_eq!(count(|call| call.means().is_some()), 11);
    assert_eq!(count(|call| matches!(call, Call::BatchNormGradient(call) if call.dy.scale.is_some())), 11);
    assert_eq!(count(|call| matches!(call, Call::ChannelSums(_) | Call::NormGradient(_))), 0);
}

#[test]
fn the_gradients_of_heads_and_poolings_are_never_stored() {
    let model = model::<f32>(D2HU, 0);
    let expansions = model.blueprint().plan().steps.iter().filter_map(|step| match &step.call {
        Call::BatchNormGradient(call) => Some(call.dy.expansion(call.x.shape)),
        _ => None,
    });
    let count = |wanted| expansions.clone().filter(|&expansion| expansion == wanted).count();
    assert_eq!([Expansion::Broadcast, Expansion::Unpooled].map(count), [6, 5]);
}

#[test]
fn no_gate_takes_a_call_for_its_sigmoid() {
    let model = model::<f32>(DOUBLE, 0);
    let steps = model.blueprint().plan().steps.iter();
    // The first network's mask comes from a feature map.
    assert_eq!(steps.filter(|step| matches!(step.call, Call::Activate(_))).count(), 1);
}

#[test]
fn recomputing_saves_memory_and_changes_no_bit() {
    for architecture in [D2HU, DOUBLE] {
        let [full, smallest] =
            [u64::MAX, 0].map(|budget| blueprint::<f32>(architecture, TRAIN).within(budget).footprint().bytes);
        let between = full.midpoint(smallest);
        let [roomy, tight, least] = [full, between, 0].map(|budget| {
            let blueprint = blueprint::<f32>(architecture, TRAIN).within(budget);
            let (footprint, mut model) = (blueprint.footprint(), blueprint.build(0).unwrap());
            (footprint, (["a", "b"].map(|batch| step(&mut model, batch)), model.weights::<f32>().unwrap()))
        });
        assert!(roomy.0.recomputed == 0.0 && tight.0.recomputed > 0.0, "{architecture:?}");
        assert!(between < full && tight.0.bytes <= between && least.0.bytes <= between, "{:?} {:?}", tight.0, least.0);
        assert!(roomy.1 == tight.1 && roomy.1 == least.1, "{architecture:?}");
    }
}

#[test]
fn a_model_for_inference_alone_follows_its_weights() {
    for architecture in [D2HU, DOUBLE] {
        let (mut trained, images) = (model::<f32>(architecture, 0), [0.5; PIXELS]);
        let mut inferring = blueprint::<f32>(architecture, Purpose::Infer).build(0).unwrap();
        assert!(inferring.logits(&images).unwrap() == trained.logits(&images).unwrap());
        step(&mut trained, "a");
        inferring.set_weights(&trained.weights::<f32>().unwrap()).unwrap();
        for _ in 0..2 {
            assert!(inferring.logits(&images).unwrap() == trained.logits(&images).unwrap());
        }
    }
}
