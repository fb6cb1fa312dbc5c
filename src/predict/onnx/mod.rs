//! Writes a checkpoint as an ONNX model, by translating the graph that the engine itself runs.

mod builder;
mod ops;
mod proto;

use anyhow::{Result, ensure};
use prost::Message;

use crate::checkpoint::{Checkpoint, Header};
use crate::data::Normalization;
use crate::nets::BatchShape;
use builder::Builder;
use proto::{Attribute, ValueInfo};

const INPUT: &str = "images";
const OUTPUT: &str = "probabilities";
/// ONNX 1.12, of 2022, which every current runtime reads.
const IR_VERSION: i64 = 8;
const OPSET: i64 = 17;
/// The axes along which each of the mirrored views is flipped.
const VIEWS: [&[usize]; 4] = [&[], &[3], &[2], &[2, 3]];

/// The model from `images`, `[batch, channels, height, width]` in the scans' own units, to `probabilities`,
/// `[batch, classes, height, width]`. The size is that of the resized images, or of a patch. A model that
/// predicts with mirrored views has them inside.
pub fn export(checkpoint: &Checkpoint) -> Result<Vec<u8>> {
    let Header { network, preprocessing, mirror, .. } = &checkpoint.header;
    let (size, window) = (preprocessing.sizing.size, preprocessing.window());
    let traced = network.trace(BatchShape { batch: 1, height: window.height, width: window.width })?;
    let (top, left) = ((window.height - size.height) / 2, (window.width - size.width) / 2);

    let mut onnx = Builder::default();
    let mut images = normalized(&mut onnx, &preprocessing.normalization);
    if *mirror {
        let views = VIEWS.map(|axes| onnx.flip(&images, axes));
        images = onnx.node("Concat", &views.each_ref().map(String::as_str), &[Attribute::int("axis", 0)]);
    }
    if size != window {
        images = onnx.pad(&images, [top, left, window.height - size.height - top, window.width - size.width - left]);
    }
    let mut logits = ops::translate(&mut onnx, &traced.graph, &checkpoint.arrays, &images, traced.heads[0])?;
    if size != window {
        logits = onnx.slice(&logits, [2, 3], [top, left], [top + size.height, left + size.width]);
    }
    if *mirror {
        let stacked = onnx.unstack(&logits, VIEWS.len(), &[network.classes, size.height, size.width]);
        let views: Vec<_> = stacked.iter().zip(VIEWS).map(|(view, axes)| onnx.flip(view, axes)).collect();
        logits = onnx.node("Mean", &views.iter().map(String::as_str).collect::<Vec<_>>(), &[]);
    }
    onnx.named_node(OUTPUT, "Sigmoid", &[&logits], &[]);

    let [input, output] = [(INPUT, network.channels), (OUTPUT, network.classes)]
        .map(|(name, channels)| ValueInfo::batch_of(name, &[channels, size.height, size.width]));
    let model = proto::Model {
        ir_version: IR_VERSION,
        producer_name: "d2hu".into(),
        producer_version: env!("CARGO_PKG_VERSION").into(),
        graph: Some(onnx.finish(input, output, OUTPUT)),
        opset_import: vec![proto::OperatorSet { version: OPSET }],
        metadata_props: vec![proto::Entry {
            key: "preprocessing".into(),
            value: serde_json::to_string(preprocessing)?,
        }],
    };
    ensure!(i32::try_from(model.encoded_len()).is_ok(), "an ONNX file holds at most 2 GiB, and this network is larger");
    Ok(model.encode_to_vec())
}

/// The input after each channel's rule. A scan that is normalized by itself is taken to be the whole batch.
fn normalized(onnx: &mut Builder, rules: &[Normalization]) -> String {
    let channel = |(index, rule): (usize, &Normalization)| {
        let mut x = onnx.slice(INPUT, [1], [index], [index + 1]);
        match *rule {
            Normalization::Fixed { mean, std, window } => {
                if let Some(window) = window {
                    let [low, high] = window.map(|end| onnx.floats(&[], &[end]));
                    x = onnx.node("Clip", &[&x, &low, &high], &[]);
                }
                let [mean, std] = [mean, std].map(|value| onnx.floats(&[], &[value]));
                let centred = onnx.node("Sub", &[&x, &mean], &[]);
                onnx.node("Div", &[&centred, &std], &[])
            }
            Normalization::PerScan => {
                let mean = mean_of_all(onnx, &x);
                let centred = onnx.node("Sub", &[&x, &mean], &[]);
                let squares = onnx.node("Mul", &[&centred, &centred], &[]);
                let (variance, least) = (mean_of_all(onnx, &squares), onnx.floats(&[], &[f32::MIN_POSITIVE]));
                let variance = onnx.node("Max", &[&variance, &least], &[]);
                let std = onnx.node("Sqrt", &[&variance], &[]);
                onnx.node("Div", &[&centred, &std], &[])
            }
        }
    };
    let channels: Vec<String> = rules.iter().enumerate().map(channel).collect();
    onnx.concat(&channels)
}

/// One axis at a time, since one sum over a whole volume would lose digits in single precision.
fn mean_of_all(onnx: &mut Builder, x: &str) -> String {
    [3, 2, 0].into_iter().fold(x.to_owned(), |x, axis| onnx.reduce("ReduceMean", &x, &[axis]))
}
