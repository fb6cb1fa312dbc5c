//! The weights that a new run starts from.

mod encoder;
mod hub;

use anyhow::Result;

use super::{ModelName, ModelOptions, Options, describe};
use crate::checkpoint::Checkpoint;
use crate::data::{Dataset, Preprocessing, Samples, Split};
use crate::engine::Model;
use crate::messages::usage;
use crate::nets::{Architecture, DoubleUnetPlus};
use encoder::Encoder;

pub enum Start {
    Random,
    /// `--init`.
    Run(Box<Checkpoint>),
    /// `--encoder-weights`.
    Encoder(Encoder),
}

impl Start {
    /// Loads what `options` name, and finds the network that both describe.
    pub fn load(options: &Options) -> Result<(Self, Architecture)> {
        if let Some(run) = &options.init {
            let checkpoint = Checkpoint::of_run(run)?;
            let own = checkpoint.header.network.architecture;
            let remedy = "leave out the flags that choose a network";
            let same = options.network.architecture(own)? == own;
            usage(same, format!("{} is {}; {remedy}", run.display(), describe(own)))?;
            return Ok((Self::Run(checkpoint.into()), own));
        }
        let architecture = options.network.architecture(Architecture::default())?;
        let Some(source) = &options.encoder_weights else { return Ok((Self::Random, architecture)) };
        let ModelOptions { model, backbone, .. } = options.network;
        usage(model == Some(ModelName::DoubleUnetPlus), "--encoder-weights needs --model double-unet-plus")?;
        let encoder = Encoder::load(source, backbone.map(|backbone| backbone as usize))?;
        let architecture =
            Architecture::DoubleUnetPlus(DoubleUnetPlus { backbone: encoder.backbone, stride: architecture.stride() });
        Ok((Self::Encoder(encoder), architecture))
    }

    /// The preprocessing of `split`, adapted to these weights.
    pub fn preprocessing(&self, dataset: &Dataset, split: &Split) -> Result<Preprocessing> {
        let mut preprocessing = dataset.preprocessing(split)?;
        match self {
            Self::Random => {}
            // Grey images can feed a network that was trained on colour, which saves its first layer.
            Self::Run(run) if (preprocessing.channels, run.header.network.channels) == (1, 3) => {
                (preprocessing.channels, preprocessing.normalization) = (3, preprocessing.normalization.repeat(3));
            }
            Self::Run(_) => {}
            Self::Encoder(encoder) => {
                let scan = dataset.cases()[split.train[0]].image.read()?;
                encoder.adapt(&mut preprocessing, matches!(scan.samples, Samples::U8(_)))?;
            }
        }
        Ok(preprocessing)
    }

    /// Gives `model` each tensor that has its name and shape, and says how many those were. The others, such as the
    /// heads for other classes, stay random.
    pub fn apply(&self, model: &mut Model) -> Result<Option<String>> {
        let given = match self {
            Self::Random => return Ok(None),
            Self::Run(checkpoint) => &checkpoint.arrays,
            Self::Encoder(encoder) => &encoder.arrays,
        };
        let (mut weights, mut taken) = (model.weights::<f32>()?, 0);
        for (name, array) in &mut weights {
            if let Some(given) = given.get(name).filter(|given| given.shape == array.shape) {
                array.values.copy_from_slice(&given.values);
                taken += 1;
            }
        }
        model.set_weights(&weights)?;
        Ok(Some(format!("{taken} of {} tensors start from the given weights", weights.len())))
    }
}
