//! Writes a checkpoint as an ONNX model, by translating the graph that the engine itself runs.

mod builder;
mod ops;
mod proto;
mod tiles;

use anyhow::{Context, Result, ensure};
use prost::Message;
use serde_json::json;

use super::Postprocessing;
use crate::checkpoint::{Checkpoint, Header};
use crate::data::{Fit, Normalization, Plane, Preprocessing, Sizing};
use crate::nets::BatchShape;
use builder::Builder;
use proto::ValueInfo;
use tiles::{Slabs, Tiles};

const INPUT: &str = "images";
const OUTPUTS: [&str; 2] = ["probabilities", "logits"];
/// ONNX 1.13, of 2022: the first with an antialiased resize.
const IR_VERSION: i64 = 8;
const OPSET: i64 = 18;
/// The axes along which each of the mirrored views is flipped, counted from that of the rows.
const VIEWS: [&[usize]; 4] = [&[], &[1], &[0], &[0, 1]];

/// The model from `images`, `[batch, channels, height, width]` of any size and in the scans' own units, to
/// `probabilities` and `logits`, `[batch, classes, height, width]`. It resizes, or slides its window, and mirrors as
/// prediction does. Several checkpoints, such as a run's folds, become their ensemble. To a 3D network, the batch is
/// the slices of one volume.
pub fn export(checkpoints: &[Checkpoint]) -> Result<Vec<u8>> {
    let preprocessing = &checkpoints.first().context("there is no checkpoint to export")?.header.preprocessing;
    let Preprocessing { sizing, channels, classes, plane, .. } = preprocessing;
    let headers = || checkpoints.iter().map(|checkpoint| &checkpoint.header);
    let is_alike = |own: &Preprocessing| {
        (&own.sizing, &own.channels, &own.classes, &own.plane) == (sizing, channels, classes, plane)
    };
    ensure!(
        headers().all(|header| is_alike(&header.preprocessing)),
        "these models differ in their sizes, planes or classes, so they cannot share an ONNX file; export each by itself"
    );

    let (mut onnx, mirror) = (Builder::default(), headers().all(|header| header.mirror));
    let (own_size, size) = (onnx.shape(INPUT, 2..4), onnx.sizes(&[sizing.size.height, sizing.size.width]));
    let resizes = sizing.fit == Fit::Resize;
    let images = if resizes { onnx.resize(INPUT, &size, true) } else { INPUT.to_owned() };
    let mut members = Vec::new();
    for checkpoint in checkpoints {
        let images = normalized(&mut onnx, &images, &checkpoint.header.preprocessing.normalization);
        members.push(if resizes {
            logits_of(&mut onnx, checkpoint, &images, &size, mirror)?
        } else {
            let tiles = Tiles::new(&mut onnx, &images, sizing.window());
            let (patches, size) = tiles.cut(&mut onnx, &images);
            let slabs = sizing.volume.map(|depth| Slabs::new(&mut onnx, &images, depth.slices));
            let (patches, size) =
                slabs.as_ref().map_or((patches.clone(), size), |slabs| slabs.cut(&mut onnx, &patches));
            let logits = logits_of(&mut onnx, checkpoint, &patches, &size, mirror)?;
            let logits = slabs.map_or(logits.clone(), |slabs| slabs.blend(&mut onnx, &logits));
            tiles.blend(&mut onnx, &logits)
        });
    }
    let logits = onnx.mean(&members);
    let logits = if resizes { onnx.resize(&logits, &own_size, false) } else { logits };
    onnx.named_node(OUTPUTS[0], "Sigmoid", &[&logits], &[]);
    onnx.named_node(OUTPUTS[1], "Identity", &[&logits], &[]);

    let outputs = OUTPUTS.map(|name| ValueInfo::images(name, classes.count()));
    let entries = [
        ("preprocessing", serde_json::to_string(preprocessing)?),
        (
            "d2hu",
            instructions(preprocessing, Postprocessing::of_ensemble(headers().map(|header| header.postprocessing)))
                .to_string(),
        ),
    ];
    let model = proto::Model {
        ir_version: IR_VERSION,
        producer_name: "d2hu".into(),
        producer_version: env!("CARGO_PKG_VERSION").into(),
        graph: Some(onnx.finish(ValueInfo::images(INPUT, *channels), outputs.into())),
        opset_import: vec![proto::OperatorSet { version: OPSET }],
        metadata_props: entries.map(|(key, value)| proto::Entry { key: key.into(), value }).into(),
    };
    ensure!(i32::try_from(model.encoded_len()).is_ok(), "an ONNX file holds at most 2 GiB, and this model is larger");
    Ok(model.encode_to_vec())
}

/// All that is left to the caller. `docs/onnx.md` explains each key.
fn instructions(preprocessing: &Preprocessing, postprocessing: Postprocessing) -> serde_json::Value {
    let Preprocessing { sizing: Sizing { fit, spacing, downsample, volume, .. }, classes, plane, .. } = preprocessing;
    let orientation = match plane {
        Some(Plane::Sagittal) => "PIL",
        Some(Plane::Coronal) => "LIP",
        _ => "LPI",
    };
    let values = [classes.background].into_iter().chain(classes.foreground.iter().map(|class| class.value));
    json!({
        "orientation": (preprocessing.oriented() != Some(false)).then_some(orientation),
        "spacing": spacing.filter(|_| *fit == Fit::Patches),
        "downsample": if *fit == Fit::Patches { *downsample } else { 1.0 },
        "depth": volume.map(|depth| json!({ "spacing": depth.spacing, "downsample": depth.downsample })),
        "values": Vec::from_iter(values),
        "names": Vec::from_iter(classes.foreground.iter().map(|class| &class.name)),
        "threshold": postprocessing.threshold,
        "min_size": postprocessing.min_size,
        "largest_component": postprocessing.largest_component,
    })
}

/// The logits of normalized `images`, whose sides are in the vector `size` and fit the network's window.
fn logits_of(onnx: &mut Builder, checkpoint: &Checkpoint, images: &str, size: &str, mirror: bool) -> Result<String> {
    let Header { network, preprocessing, .. } = &checkpoint.header;
    let (window, depth) = (preprocessing.window(), preprocessing.sizing.depth());
    let traced = network.trace(BatchShape { batch: 1, depth, height: window.height, width: window.width })?;
    let sides = &[depth, window.height, window.width][usize::from(preprocessing.sizing.volume.is_none())..];
    let [given, wanted] = [preprocessing.channels, preprocessing.classes.count()].map(|c| [&[c], sides].concat());
    let views = VIEWS.map(|axes| Vec::from_iter(axes.iter().map(|axis| sides.len() + axis)));
    let views = &views[..if mirror { VIEWS.len() } else { 1 }];

    // Smaller images lie in the middle of the window.
    let (whole, two, axes) = (onnx.sizes(sides), onnx.sizes(&[2]), onnx.sizes(&[2, 3, 4][..sides.len()]));
    let margin = onnx.node("Sub", &[&whole, size], &[]);
    let before = onnx.node("Div", &[&margin, &two], &[]);
    let (after, ends) = (onnx.node("Sub", &[&margin, &before], &[]), onnx.node("Add", &[&before, size], &[]));
    let flipped: Vec<String> = views.iter().map(|axes| onnx.flip(images, axes)).collect();
    let (stacked, pads) =
        (onnx.join(&flipped.iter().map(String::as_str).collect::<Vec<_>>()), onnx.join(&[&before, &after]));
    let padded = onnx.node("Pad", &[&stacked, &pads, "", &axes], &[]);

    let network = |onnx: &mut Builder, x: &str| {
        // As in the engine, a volume's slices lie one below the other.
        let tall = onnx.reshape_each(x, &[preprocessing.channels, depth * window.height, window.width]);
        let logits = ops::translate(onnx, &traced.graph, &checkpoint.arrays, &tall, traced.heads[0])?;
        Ok(onnx.reshape_each(&logits, &wanted))
    };
    // The patches of a whole scan would not fit in memory as one batch.
    let logits = if ops::needs_single_samples(&traced.graph) || preprocessing.sizing.fit == Fit::Patches {
        onnx.each_sample(&padded, [&given, &wanted], network)?
    } else {
        network(onnx, &padded)?
    };
    let parts = onnx.unstack(&logits, views.len(), &wanted);
    let restore = |(part, flips): (&String, &Vec<usize>)| {
        let cropped = onnx.node("Slice", &[part, &before, &ends, &axes], &[]);
        onnx.flip(&cropped, flips)
    };
    let restored: Vec<String> = parts.iter().zip(views).map(restore).collect();
    Ok(onnx.mean(&restored))
}

/// `images` after each channel's rule. A scan that is normalized by itself is taken to be the whole batch.
fn normalized(onnx: &mut Builder, images: &str, rules: &[Normalization]) -> String {
    let channel = |(index, rule): (usize, &Normalization)| {
        let mut x = onnx.slice(images, [1], [index], [index + 1]);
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
