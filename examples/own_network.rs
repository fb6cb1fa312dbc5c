//! Defines a small network of its own on the engine, and trains it to find noisy discs.
//!
//!     cargo run --release --example own_network

use anyhow::Result;
use d2hu::backend::{Augmentation, Device, DeviceChoice, Geometry, Resampling, Shape};
use d2hu::engine::{Blueprint, Graph, Objective, Optimizer, Scope, Tensor};
use d2hu::nets::layers::{conv_bn, pointwise};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

const BATCH: Shape = Shape::new(8, 1, 32, 32);

/// A U-Net with one level. Calling a layer declares its parameters and records its ops.
fn network<'g>(net: &Scope<'g>, image: Tensor<'g>) -> Tensor<'g> {
    let fine = conv_bn(&net.at("fine"), image, 8, Geometry::same(3));
    let coarse = conv_bn(&net.at("coarse"), fine.resampled(Resampling::MaxPool), 16, Geometry::same(3));
    let both = Tensor::concat(&[fine, coarse.resampled(Resampling::Bilinear)]);
    pointwise(&net.at("head"), conv_bn(&net.at("merge"), both, 8, Geometry::same(3)), 1)
}

fn discs(random: &mut ChaCha8Rng) -> (Vec<f32>, Vec<u8>) {
    let mut labels = Vec::new();
    for _ in 0..BATCH.n {
        let [x, y] = [(); 2].map(|()| random.random_range(8.0..24.0));
        labels.extend(
            (0..BATCH.area()).map(|i| u8::from(f32::hypot((i % BATCH.w) as f32 - x, (i / BATCH.w) as f32 - y) < 7.0)),
        );
    }
    (labels.iter().map(|&label| f32::from(label) + random.random_range(-1.0..1.0)).collect(), labels)
}

fn main() -> Result<()> {
    let graph = Graph::default();
    let (image, labels) = graph.batch(BATCH);
    let logits = network(&graph.root(), image);
    let objective = Objective {
        loss: logits.bce_dice(labels, 0.5).id,
        optimizer: Optimizer::Adam { weight_decay: 0.0 },
        watched: Vec::new(),
    };
    let outputs = [logits.to_dense().id];

    let backend = Device::open(DeviceChoice::Auto)?.backend()?;
    let mut model = Blueprint::new(graph.finish()?, &outputs, Some(objective), backend).build(0)?;
    let mut random = ChaCha8Rng::seed_from_u64(0);
    for step in 1..=200 {
        let (images, labels) = discs(&mut random);
        let outcome = model.step(&images, &labels, &[Augmentation::NONE; BATCH.n], 1e-2)?;
        if step % 40 == 0 {
            println!("step {step}: loss {:.3}", outcome.loss);
        }
    }

    let (images, labels) = discs(&mut random);
    let right =
        model.logits(&images)?.iter().zip(&labels).filter(|&(&logit, &label)| (logit > 0.0) == (label == 1)).count();
    println!("{:.1}% of the pixels of new images are right", 100.0 * right as f64 / labels.len() as f64);
    Ok(())
}
