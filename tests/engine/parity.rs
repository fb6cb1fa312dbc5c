//! Compares the engine in f64 with PyTorch, through the digests that `tools/reference/digests.py` writes.

use std::collections::BTreeMap;

use d2hu::backend::cpu::Cpu;
use d2hu::backend::{Augmentation, Layout, Shape};
use d2hu::engine::{Blueprint, Graph, Model, Objective, Optimizer};
use d2hu::nets::{
    Architecture, BatchShape, D2huNet, DoubleUnetPlus, EfficientNet, NetworkSpec, Purpose, Traced, Volume,
};

use crate::{generate, generate_labels};

/// Of an array's length as a vector.
const TOLERANCE: f64 = 1e-8;
/// Some gradients are truly zero, and rounding is all that either side has.
const FLOOR: f64 = 1e-12;

type Results = BTreeMap<String, Vec<f64>>;

fn compare(results: &Results, digests: &str) {
    let mut wrong = Vec::new();
    for line in digests.lines() {
        let [name, expected, length] = line.split(' ').collect::<Vec<_>>()[..] else { panic!("bad line {line}") };
        let [expected, length] = [expected, length].map(|number| number.parse::<f64>().unwrap());
        let values = results.get(name).unwrap_or_else(|| panic!("the engine has no {name}"));
        let product: f64 = values.iter().zip(generate(name, values.len())).map(|(value, factor)| value * factor).sum();
        let close = (product - expected).abs() <= TOLERANCE * length + FLOOR;
        if !close {
            wrong.push(format!("{name}: {product:e}, where PyTorch has {expected:e} of a length of {length:e}"));
        }
    }
    assert!(
        wrong.is_empty(),
        "{} of {} differ:\n{}",
        wrong.len(),
        results.len(),
        wrong[..wrong.len().min(30)].join("\n")
    );
    assert_eq!(results.len(), digests.lines().count(), "the engine has arrays that PyTorch lacks");
}

fn set_first_values(model: &mut Model) {
    let mut weights = model.weights::<f64>().unwrap();
    for (name, array) in weights.iter_mut().filter(|(name, _)| !name.contains("running_")) {
        let (scale, shift) = match array.shape[..] {
            [_] => (0.3, f64::from(name.ends_with("weight"))),
            [_, inputs] => ((inputs as f64).sqrt().recip(), 0.0),
            [.., inputs, height, width] => (((inputs * height * width) as f64).sqrt().recip(), 0.0),
            [] => unreachable!(),
        };
        array.values = generate(name, array.values.len()).iter().map(|value| value * scale + shift).collect();
    }
    model.set_weights(&weights).unwrap();
}

fn train_and_infer(architecture: Architecture, shape: [usize; 4], classes: usize) -> Results {
    train_with(Optimizer::Adam { weight_decay: 1e-4 }, architecture, shape, classes)
}

fn train_with(optimizer: Optimizer, architecture: Architecture, [n, c, h, w]: [usize; 4], classes: usize) -> Results {
    train_on(Shape::new(n, c, h, w), optimizer, architecture, classes)
}

fn train_on(shape: Shape, optimizer: Optimizer, architecture: Architecture, classes: usize) -> Results {
    let (batch, channels, [depth, height, width]) = (shape.n, shape.c, shape.sides());
    let Traced { graph, heads, loss } =
        NetworkSpec { channels, classes, architecture }.trace(BatchShape { batch, depth, height, width }).unwrap();
    let objective = Objective { loss, optimizer, watched: heads.clone() };
    let mut model = Blueprint::new(graph, &heads, Some(objective), Box::new(Cpu::<f64>::default())).build(0).unwrap();

    set_first_values(&mut model);

    let (pixels, warps, mut results) = (batch * shape.area(), vec![Augmentation::NONE; batch], Results::new());
    for step in 0..3 {
        let images = generate(&format!("images {step}"), pixels * channels);
        let outcome =
            model.step(&images, &generate_labels(&format!("labels {step}"), pixels, classes), &warps, 3e-4).unwrap();
        results.insert(format!("loss/{step}"), vec![outcome.loss]);
        if step == 0 {
            results.extend(heads.iter().enumerate().map(|(i, &head)| (format!("head/{i}"), model.get(head).unwrap())));
            results
                .extend(model.gradients().unwrap().into_iter().map(|(name, a)| (format!("gradient/{name}"), a.values)));
        }
    }
    results.extend(model.weights().unwrap().into_iter().map(|(name, array)| (format!("trained/{name}"), array.values)));
    model.feed(&generate("images", pixels * channels), &vec![0; pixels], &warps).unwrap();
    model.infer::<f64>().unwrap();
    results.extend(heads.iter().enumerate().map(|(i, &head)| (format!("inference/{i}"), model.get(head).unwrap())));
    results
}

fn d2hu(max_width: usize, without: &str) -> Architecture {
    let [dml, shallow, msaf] = ["dml", "shallow", "msaf"].map(|module| !without.contains(module));
    Architecture::D2hu(D2huNet { max_width, dml, shallow, msaf, ..D2huNet::PAPER })
}

fn double_unet_plus(variant: usize) -> Architecture {
    Architecture::DoubleUnetPlus(DoubleUnetPlus::with(EfficientNet { variant, tensorflow: false }))
}

const SMALL: [usize; 4] = [2, 3, 64, 64];

/// At this size the finest level folds DML's 1×1 convolutions, and the others do not.
#[test]
fn d2hu_net() {
    compare(&train_and_infer(d2hu(64, ""), [3, 3, 64, 96], 2), include_str!("digests/d2hu.txt"));
}

#[test]
fn narrow_shallow_and_strided() {
    let net = |width, max_width, levels, stride, experts| {
        Architecture::D2hu(D2huNet { width, max_width, levels, stride, experts, ..D2huNet::PAPER })
    };
    compare(&train_and_infer(net(16, 48, 3, 2, 2), [6, 1, 96, 120], 2), include_str!("digests/stride-2.txt"));
    compare(&train_and_infer(net(24, 32, 4, 4, 3), SMALL, 1), include_str!("digests/stride-4.txt"));
}

/// The first folds DML's 1×1 convolutions at its finest level. The second starts planar, and its depth stops halving early.
#[test]
fn volumes_of_cubic_voxels_and_of_thick_slices() {
    let net = |levels, stride, planar, halvings| {
        let volume = Some(Volume { planar, halvings });
        Architecture::D2hu(D2huNet { width: 16, max_width: 32, levels, stride, experts: 2, volume, ..D2huNet::PAPER })
    };
    let (adam, muon) = (Optimizer::Adam { weight_decay: 1e-4 }, Optimizer::Muon { weight_decay: 1e-2 });
    compare(
        &train_on(Shape::volume(2, 1, [16, 24, 24]), adam, net(3, 1, 0, 2), 2),
        include_str!("digests/isotropic.txt"),
    );
    compare(
        &train_on(Shape::volume(3, 2, [6, 32, 48]), muon, net(4, 2, 2, 1), 1),
        include_str!("digests/anisotropic.txt"),
    );
    let Architecture::D2hu(strided) = net(3, 2, 0, 3) else { unreachable!() };
    let unet = Architecture::D2hu(D2huNet { dml: false, shallow: false, msaf: false, ..strided });
    compare(&train_on(Shape::volume(2, 1, [16, 16, 24]), adam, unet, 3), include_str!("digests/unet-3d.txt"));
}

#[test]
fn without_msaf() {
    compare(&train_and_infer(d2hu(32, "msaf"), [2, 1, 64, 64], 1), include_str!("digests/without-msaf.txt"));
}

#[test]
fn without_shallow() {
    compare(&train_and_infer(d2hu(32, "shallow"), SMALL, 1), include_str!("digests/without-shallow.txt"));
}

#[test]
fn without_dml() {
    compare(&train_and_infer(d2hu(32, "dml"), SMALL, 1), include_str!("digests/without-dml.txt"));
}

#[test]
fn without_dml_and_msaf() {
    compare(&train_and_infer(d2hu(32, "dml,msaf"), SMALL, 1), include_str!("digests/without-dml-msaf.txt"));
}

#[test]
fn unet() {
    compare(&train_and_infer(d2hu(64, "dml,shallow,msaf"), SMALL, 9), include_str!("digests/unet.txt"));
}

#[test]
fn double_unet_plus_b0() {
    compare(&train_and_infer(double_unet_plus(0), [2, 3, 64, 96], 2), include_str!("digests/double-unet-plus.txt"));
}

#[test]
fn strided_double_unet_plus() {
    let net = DoubleUnetPlus { backbone: EfficientNet { variant: 0, tensorflow: false }, stride: 4 };
    let results = train_and_infer(Architecture::DoubleUnetPlus(net), [2, 3, 64, 96], 2);
    compare(&results, include_str!("digests/strided-double-unet-plus.txt"));
}

/// D2HU-Net has experts, and DoubleU-NetPlus has kernels with more rows than columns.
#[test]
fn muon() {
    let muon = Optimizer::Muon { weight_decay: 1e-2 };
    compare(&train_with(muon, d2hu(32, "shallow"), SMALL, 1), include_str!("digests/muon-d2hu.txt"));
    compare(&train_with(muon, double_unet_plus(0), SMALL, 1), include_str!("digests/muon-double-unet-plus.txt"));
}

#[test]
fn averaged_weights_and_their_statistics() {
    let (network, shape) = (
        NetworkSpec { channels: 3, classes: 1, architecture: d2hu(32, "dml,shallow,msaf") },
        BatchShape { batch: 2, depth: 1, height: 64, width: 64 },
    );
    let purpose = Purpose::TrainAveraging(Optimizer::Adam { weight_decay: 0.0 });
    let mut model = network.blueprint(shape, purpose, Box::new(Cpu::<f64>::default())).unwrap().build(0).unwrap();
    set_first_values(&mut model);
    let (pixels, warps) = (2 * 64 * 64, [Augmentation::NONE; 2]);
    let feed =
        |model: &mut Model, name: &str| model.feed(&generate(name, 3 * pixels), &vec![0; pixels], &warps).unwrap();
    for step in 1..=82 {
        let labels = generate_labels(&format!("labels {step}"), pixels, 1);
        model.step(&generate(&format!("images {step}"), 3 * pixels), &labels, &warps, 3e-5).unwrap();
        // An `update_bn` on the way must leave no trace in the training, or in the next one.
        (step == 70).then(|| model.update_bn(0).unwrap());
    }
    for index in 0..3 {
        feed(&mut model, &format!("calibration {index}"));
        model.update_bn(index).unwrap();
    }
    // Nor may a batch that is not finite.
    model.feed(&vec![f64::NAN; 3 * pixels], &vec![0; pixels], &warps).unwrap();
    model.update_bn(3).unwrap();

    let mut results: Results =
        model.inference_weights().unwrap().into_iter().map(|(name, a)| (name, a.values)).collect();
    feed(&mut model, "images");
    results.insert("inference".into(), model.infer().unwrap());
    compare(&results, include_str!("digests/averaged.txt"));
}

#[test]
fn every_backbone_has_the_references_names_and_shapes() {
    let digest = |variant| {
        let network = NetworkSpec { channels: 3, classes: 1, architecture: double_unet_plus(variant) };
        let graph = network.trace(BatchShape { batch: 1, depth: 1, height: 64, width: 64 }).unwrap().graph;
        let mut lines: Vec<_> = graph.parameters.iter().map(|p| format!("{} {:?}", p.name, p.dims)).collect();
        lines.sort();
        (format!("b{variant}"), generate(&lines.join("\n"), 1))
    };
    compare(&(0..EfficientNet::VARIANTS).map(digest).collect(), include_str!("digests/names.txt"));
}

#[test]
fn parameter_counts_are_the_references() {
    let counts = [
        (d2hu(512, ""), 167_865_734),
        (d2hu(32, ""), 2_803_822),
        (d2hu(512, "dml,shallow"), 25_848_357),
        (double_unet_plus(7), 23_104_570),
    ];
    for (architecture, count) in counts {
        let (network, shape) = (
            NetworkSpec { channels: 3, classes: 1, architecture },
            BatchShape { batch: 1, depth: 1, height: 64, width: 64 },
        );
        let blueprint = network.blueprint(shape, Purpose::Infer, Box::new(Cpu::<f32>::default())).unwrap();
        assert_eq!(blueprint.footprint().parameters, count, "{architecture:?}");
    }
}

#[test]
fn augmentations_are_the_references() {
    compare(&augmented(Shape::new(4, 11, 20, 28)), include_str!("digests/warp.txt"));
    compare(&augmented(Shape::volume(4, 3, [7, 10, 12])), include_str!("digests/warp-3d.txt"));
}

fn augmented(shape: Shape) -> Results {
    let graph = Graph::default();
    let (images, labels) = graph.batch(shape);
    let logits = graph.input(Layout::Contiguous, labels.shape);
    let (images, loss, logits) = (images.to_dense().id, logits.to_map().bce_dice(labels, 1.0).id, logits.id);
    let objective = Objective { loss, optimizer: Optimizer::Adam { weight_decay: 0.0 }, watched: vec![images] };
    let mut model = Blueprint::new(graph.finish().unwrap(), &[], Some(objective), Box::new(Cpu::<f64>::default()))
        .build(0)
        .unwrap();

    let pixels = shape.n * shape.area();
    let augmentation = |(n, values): (usize, &[f64])| {
        let mut drawn: Augmentation =
            bytemuck::cast_slice(&values.iter().map(|&value| value as f32).collect::<Vec<_>>())[0];
        (drawn.affine[2], drawn.affine[5]) = (4.0 * drawn.affine[2], 4.0 * drawn.affine[5]);
        let plain = Augmentation { affine: drawn.affine, depth: drawn.depth, ..Augmentation::NONE };
        if n == 0 { plain } else { Augmentation { gamma: drawn.gamma.abs(), seed: 1000.0 * n as f32, ..drawn } }
    };
    let warps: Vec<_> = generate("warps", shape.n * Augmentation::LEN)
        .chunks(Augmentation::LEN)
        .enumerate()
        .map(augmentation)
        .collect();
    model.set(logits, &generate("logits", pixels)).unwrap();
    let outcome =
        model.step(&generate("images", shape.count()), &generate_labels("labels", pixels, 1), &warps, 0.0).unwrap();
    let results = [("images".into(), model.get(images).unwrap()), ("loss".into(), vec![outcome.loss])];
    results.into()
}
