//! ImageNet weights, in timm's names, for DoubleU-NetPlus's encoder.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::hub;
use crate::checkpoint::{float_arrays, refuse_non_finite};
use crate::data::{Normalization, Preprocessing};
use crate::engine::Arrays;
use crate::nets::{Architecture, BatchShape, DoubleUnetPlus, EfficientNet, NetworkSpec};

const PREFIX: &str = "backbone.";
/// The stages that the encoder has whole. It stops inside the next one.
const WHOLE_STAGES: usize = 5;

/// The part of timm's `config.json` that says how the weights are used.
#[derive(Deserialize)]
struct Config {
    architecture: String,
    pretrained_cfg: Input,
}

/// Of values from 0 to 1.
#[derive(Clone, Copy, Deserialize)]
struct Input {
    mean: [f32; 3],
    std: [f32; 3],
}

const IMAGENET: Input = Input { mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225] };

/// Weights that fit an encoder.
pub struct Encoder {
    pub backbone: EfficientNet,
    /// Under the network's own names.
    pub arrays: Arrays,
    input: Input,
}

impl Encoder {
    /// Reads a file, a model's folder or a hub name. Without a `variant`, it is the one that the weights fit.
    pub fn load(source: &Path, variant: Option<usize>) -> Result<Self> {
        let load = || {
            let (weights, config) = files(source)?;
            let config = config.map(|path| -> Result<Config> {
                serde_json::from_slice(&fs::read(&path)?).with_context(|| format!("{} is not timm's", path.display()))
            });
            let config = config.transpose()?;
            // A bare file can show that it is one of timm's `tf_` models only by its name.
            let name =
                config.as_ref().map_or_else(|| weights.to_string_lossy(), |config| (&config.architecture).into());
            let tensorflow = name.contains("tf_efficientnet");
            let arrays = float_arrays(&fs::read(&weights)?).context("it is not a whole safetensors file")?;
            let arrays: Arrays = arrays.into_iter().map(|(name, array)| (format!("{PREFIX}{name}"), array)).collect();
            refuse_non_finite(&arrays)?;
            let fits = |variant: &usize| check(&arrays, EfficientNet { variant: *variant, tensorflow }).is_ok();
            let variant = variant.or_else(|| (0..EfficientNet::VARIANTS).find(fits));
            let backbone =
                EfficientNet { variant: variant.unwrap_or(DoubleUnetPlus::default().backbone.variant), tensorflow };
            check(&arrays, backbone).with_context(|| format!("they do not fit --backbone b{}", backbone.variant))?;
            anyhow::Ok(Self { backbone, arrays, input: config.map_or(IMAGENET, |config| config.pretrained_cfg) })
        };
        load().with_context(|| format!("cannot use the encoder weights {}", source.display()))
    }

    /// Gives the network three channels, and `eight_bit` pictures the normalization that the weights were trained with.
    /// CT and MRI have no scale in common with photographs, and keep their own.
    pub fn adapt(&self, preprocessing: &mut Preprocessing, eight_bit: bool) -> Result<()> {
        let channels = preprocessing.channels;
        ensure!(
            [1, 3].contains(&channels),
            "--encoder-weights needs grey or colour scans, and these have {channels} channels"
        );
        let rule = |channel: usize| match preprocessing.normalization[channel % channels] {
            Normalization::Fixed { window: None, .. } if eight_bit => Normalization::Fixed {
                mean: 255.0 * self.input.mean[channel],
                std: 255.0 * self.input.std[channel],
                window: None,
            },
            own => own,
        };
        (preprocessing.normalization, preprocessing.channels) = ((0..3).map(rule).collect(), 3);
        Ok(())
    }
}

/// The weights, and the `config.json` that belongs to them.
fn files(source: &Path) -> Result<(PathBuf, Option<PathBuf>)> {
    const NAMES: [&str; 2] = ["model.safetensors", "config.json"];
    if let Some(name) = source.to_str().filter(|name| !source.exists() && hub::is_name(name)) {
        let config = hub::fetch(name, NAMES[1])?;
        return Ok((hub::fetch(name, NAMES[0])?, Some(config)));
    }
    let weights = if source.is_dir() { source.join(NAMES[0]) } else { source.to_owned() };
    let config = weights.with_file_name(NAMES[1]);
    let paired = weights.ends_with(NAMES[0]) && config.exists();
    Ok((weights, paired.then_some(config)))
}

/// Names the first tensor in which `arrays` differ from the encoder.
fn check(arrays: &Arrays, backbone: EfficientNet) -> Result<()> {
    let network = NetworkSpec {
        channels: 3,
        classes: 1,
        architecture: Architecture::DoubleUnetPlus(DoubleUnetPlus::with(backbone)),
    };
    let parameters = network.trace(BatchShape { batch: 1, depth: 1, height: 64, width: 64 })?.graph.parameters;
    let short = |name: &str| name[PREFIX.len()..].to_owned();
    for wanted in parameters.iter().filter(|parameter| parameter.name.starts_with(PREFIX)) {
        let (name, dims) = (short(&wanted.name), &wanted.dims);
        let shape = &arrays.get(&wanted.name).with_context(|| format!("{name} is missing"))?.shape;
        ensure!(shape == dims, "{name} has the shape {shape:?}, where the encoder has {dims:?}");
    }
    // B1 holds all of B0's tensors, and more blocks.
    let in_whole_stage =
        |name: &&String| (0..WHOLE_STAGES).any(|stage| name.starts_with(&format!("{PREFIX}blocks.{stage}.")));
    for name in arrays.keys().filter(in_whole_stage) {
        ensure!(parameters.iter().any(|parameter| parameter.name == *name), "the encoder has no {}", short(name));
    }
    Ok(())
}
