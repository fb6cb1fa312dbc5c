//! Checks autograd and fusion by finite differences, on graphs that the two networks do not contain.

use d2hu::backend::cpu::{Cpu, Float};
use d2hu::backend::{Activation, Augmentation, Geometry, IGNORED, Planes, Resampling, Shape};
use d2hu::engine::ops::ConvOptions;
use d2hu::engine::{Blueprint, Graph, Init, Model, Objective, Optimizer, Scope, Tensor};
use d2hu::nets::layers::{conv, mlp, pointwise};

use crate::{assert_close, generate, generate_labels};

/// A model after one step at a rate of 0. Its input is a parameter too.
fn stepped<T: Float>(shape: Shape, network: impl for<'g> Fn(&Scope<'g>, Tensor<'g>) -> Tensor<'g>) -> Model {
    let graph = Graph::default();
    let x =
        graph.root().parameter("x", &[shape.count()], Init::FanIn(1)).reshaped([shape.n, shape.c, shape.h, shape.w]);
    let logits = network(&graph.root(), x.to_map());
    let size = Shape { c: 1, ..logits.shape };
    let mut labels = generate_labels("labels", size.count(), logits.shape.c);
    labels.iter_mut().step_by(7).for_each(|label| *label = IGNORED);
    let objective = Objective {
        loss: logits.bce_dice(graph.batch(size).1, 0.7).id,
        optimizer: Optimizer::Adam { weight_decay: 0.0 },
        watched: Vec::new(),
    };
    let mut model =
        Blueprint::new(graph.finish().unwrap(), &[], Some(objective), Box::new(Cpu::<T>::default())).build(1).unwrap();
    model.step(&vec![0.0; size.count()], &labels, &vec![Augmentation::NONE; size.n], 0.0).unwrap();
    model
}

/// Compares each gradient with the loss's slope along a random direction, and with the f32 kernels' gradient.
fn check(shape: Shape, network: impl for<'g> Fn(&Scope<'g>, Tensor<'g>) -> Tensor<'g>) {
    const NUDGE: f64 = 1e-6;
    let (mut model, in_f32) = (stepped::<f64>(shape, &network), stepped::<f32>(shape, &network).gradients().unwrap());
    let weights = model.weights::<f64>().unwrap();
    for (name, gradient) in model.gradients::<f64>().unwrap() {
        assert_close(&name, &in_f32[&name].values, &gradient.values, 1e-5);
        let direction = generate(&name, gradient.values.len());
        let [before, after] = [-NUDGE, NUDGE].map(|nudge| {
            let mut nudged = weights.clone();
            nudged
                .get_mut(&name)
                .unwrap()
                .values
                .iter_mut()
                .zip(&direction)
                .for_each(|(value, step)| *value += nudge * step);
            model.set_weights(&nudged).unwrap();
            model.start_step(0.0).unwrap();
            model.finish_step().unwrap().loss
        });
        let (slope, expected) = (
            gradient.values.iter().zip(&direction).map(|(g, step)| g * step).sum::<f64>(),
            (after - before) / (2.0 * NUDGE),
        );
        assert!(
            expected.abs() > 1e-8 && (slope - expected).abs() < 1e-9 + 1e-6 * expected.abs(),
            "{name}: {slope}, not {expected}"
        );
    }
}

const ODD: Shape = Shape::new(2, 11, 7, 9);
const EVEN: Shape = Shape::new(3, 16, 6, 10);

#[test]
fn convolutions_of_every_geometry() {
    let lopsided = Geometry { size: 3, stride: 2, dilation: 1, padding: [0, 1], is_3d: false };
    let plain = [1, 3, 5, 7].map(Geometry::same).into_iter().chain([Geometry::dilated(3, 2), Geometry::dilated(3, 8)]);
    for geometry in plain.chain([Geometry::halving(1, 0), Geometry::halving(2, 0), Geometry::halving(4, 1), lopsided]) {
        for transposed in [false, true] {
            check(ODD, |net, x| {
                let routing = Some(mlp(&net.at("router"), x.mean(), 6, 3));
                let kernel = net.kernel(3, if transposed { [x.shape.c, 5] } else { [5, x.shape.c] }, geometry.size);
                x.conv(
                    kernel,
                    geometry,
                    ConvOptions { routing, bias: Some(net.parameter("bias", &[5], Init::FanIn(1))), transposed },
                )
            });
        }
    }
}

#[test]
fn convolutions_over_many_bands_and_slabs() {
    for (shape, channels) in [(Shape::new(2, 70, 41, 37), 13), (Shape::new(1, 3, 50, 70), 150)] {
        check(shape, |net, x| conv(net, x, channels, Geometry::same(3)));
    }
}

#[test]
fn depthwise_convolutions() {
    let lopsided = Geometry { size: 5, stride: 2, dilation: 1, padding: [1, 2], is_3d: false };
    for geometry in [Geometry::same(3), Geometry::same(5), Geometry::halving(3, 1), lopsided] {
        check(ODD, |net, x| x.depthwise(net.depthwise_kernel(x.shape.c, geometry.size), geometry));
    }
}

#[test]
fn norms_of_sums_and_with_unused_parts() {
    for activation in [Activation::Identity, Activation::Relu, Activation::Sigmoid, Activation::Silu] {
        check(ODD, |net, x| (x + x.activated(activation)).batch_norm(&net.at("bn"), activation) + x);
        check(EVEN, |_, x| x.normalized::<2>(None, activation)[1]);
    }
}

#[test]
fn resampling() {
    for mode in [Resampling::MaxPool, Resampling::AveragePool, Resampling::Bilinear] {
        check(EVEN, |_, x| x.resampled(mode) + x.activated(Activation::Silu).resampled(mode));
    }
}

#[test]
fn gates_in_every_order() {
    fn by_planes(x: Tensor) -> Tensor {
        x.gated(x.max_and_mean().map(|plane| Some(plane.channel_mix(1, |_, j| 0.5 + j as f64))))
    }
    check(ODD, |_, x| by_planes(by_planes(x)));
    check(ODD, |_, x| {
        by_planes(x.scaled(x.mean())).scaled(by_planes(x).mean()).scaled(x.mean().activated(Activation::Sigmoid))
    });
    check(ODD, |net, x| {
        x.gated(Planes { pixels: Some(x.max_and_mean().pixels.plane_conv(net)), ..Planes::default() }) + x + x
    });
}

#[test]
fn tensors_in_several_concatenations() {
    check(EVEN, |net, x| {
        let y = conv(&net.at("conv"), x, 8, Geometry::same(3));
        let inner = Tensor::concat(&[y, x, y]);
        pointwise(&net.at("head"), Tensor::concat(&[x, inner + inner, inner]), 2)
    });
}
