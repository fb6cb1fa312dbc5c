//! The flags that choose a network.

use anyhow::Result;
use clap::ValueEnum;
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use serde::{Deserialize, Serialize};

use crate::messages::usage;
use crate::nets::{Architecture, D2huNet, DoubleUnetPlus, EfficientNet, Registered, Volume};

/// What `--model` names.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ModelName {
    /// D2HU-Net.
    D2hu,
    /// DoubleU-NetPlus.
    DoubleUnetPlus,
    /// D2HU-Net without dml, shallow and msaf.
    Unet,
    /// A network of your own.
    #[serde(untagged)]
    Custom(Registered),
}

impl ModelName {
    /// Takes the built-in names, and those that have been registered by the time that flags are parsed.
    fn parser() -> impl TypedValueParser<Value = Self> {
        let built_in = [
            ("d2hu", "D2HU-Net"),
            ("double-unet-plus", "DoubleU-NetPlus"),
            ("unet", "D2HU-Net without dml, shallow and msaf"),
        ];
        let built_in = built_in.map(|(name, help)| PossibleValue::new(name).help(help));
        let custom = Registered::all().into_iter().map(|own| PossibleValue::new(own.name()));
        PossibleValuesParser::new(built_in.into_iter().chain(custom)).try_map(|name| toml::Value::from(name).try_into())
    }
}

/// A part of D2HU-Net that its paper's ablations leave out.
#[derive(ValueEnum, Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Part {
    /// The dynamic multi-scale layered modules
    Dml,
    /// The shallow decoder
    Shallow,
    /// The attention that fuses skips
    Msaf,
}

/// An EfficientNet.
#[allow(missing_docs, reason = "they are the sizes")]
#[derive(ValueEnum, Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Backbone {
    B0,
    B1,
    B2,
    B3,
    B4,
    B5,
    B6,
    B7,
}

/// Which network. What is left unset is planned, or as in its paper.
#[derive(clap::Args, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[command(next_help_heading = "Network", about = None, long_about = None)]
#[serde(default, rename_all = "kebab-case")]
pub struct ModelOptions {
    /// The network [default: d2hu]
    #[arg(long, value_parser = ModelName::parser())]
    pub model: Option<ModelName>,
    /// Parts of D2HU-Net to leave out
    #[arg(long, value_name = "PARTS", value_delimiter = ',')]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub without: Vec<Part>,
    /// D2HU-Net's channels at its first level, a multiple of 8. They double with each level [default: planned; the paper's is 32]
    #[arg(long, value_name = "N")]
    pub width: Option<usize>,
    /// Where that doubling stops. The rest of the network is then the paper's, and 512 is all of it [default: planned]
    #[arg(long, value_name = "N")]
    pub max_width: Option<usize>,
    /// Levels of D2HU-Net's encoder, from 3 to 6 [default: planned; the paper's is 6]
    #[arg(long, value_name = "N")]
    pub levels: Option<usize>,
    /// How many times smaller than the image the first level is: 1, 2 or 4 [default: planned; the papers' is 1]
    #[arg(long, value_name = "N")]
    pub stride: Option<usize>,
    /// The kernels that each dynamic convolution mixes, from 2 to 8 [default: planned; the paper's is 8]
    #[arg(long, value_name = "N")]
    pub experts: Option<usize>,
    /// DoubleU-NetPlus's EfficientNet encoder. The rest of the network is then the paper's [default: planned; the paper's is b7]
    #[arg(long)]
    pub backbone: Option<Backbone>,
    /// How a 3D network treats the axis across slices. The planner sets it from the spacing and the depth of a patch.
    #[arg(skip)]
    pub volume: Option<Volume>,
}

impl ModelOptions {
    /// The network that these options describe, where `base` gives whatever they leave unset.
    pub fn architecture(&self, base: Architecture) -> Result<Architecture> {
        let base = match (self.model, base) {
            (None, _) | (Some(ModelName::DoubleUnetPlus), Architecture::DoubleUnetPlus(_)) => base,
            (Some(ModelName::DoubleUnetPlus), _) => Architecture::DoubleUnetPlus(DoubleUnetPlus::default()),
            (Some(ModelName::Custom(network)), _) => Architecture::Custom { network },
            (Some(name), _) => {
                let (full, own) = (
                    name == ModelName::D2hu,
                    if let Architecture::D2hu(net) = base { net } else { D2huNet::default() },
                );
                Architecture::D2hu(D2huNet { dml: full, shallow: full, msaf: full, ..own })
            }
        };
        Ok(match base {
            Architecture::Custom { network } => {
                let is_plain = *self == Self { model: self.model, ..Self::default() };
                usage(is_plain, format!("the flags that shape a network are not for {}", network.name()))?;
                base
            }
            Architecture::D2hu(net) => {
                usage(self.backbone.is_none(), "--backbone needs --model double-unet-plus")?;
                let (width, keeps) = (self.width.unwrap_or(net.width), |part| !self.without.contains(&part));
                let (max_width, shallow) =
                    (self.max_width.unwrap_or(net.max_width.max(width)), net.shallow && keeps(Part::Shallow));
                let (dml, msaf) = (net.dml && keeps(Part::Dml), net.msaf && shallow && keeps(Part::Msaf));
                let levels = self.levels.unwrap_or(net.levels);
                let (stride, experts) = (self.stride.unwrap_or(net.stride), self.experts.unwrap_or(net.experts));
                Architecture::D2hu(D2huNet {
                    width,
                    max_width,
                    levels,
                    stride,
                    experts,
                    dml,
                    shallow,
                    msaf,
                    volume: self.volume.or(net.volume),
                })
            }
            Architecture::DoubleUnetPlus(DoubleUnetPlus { backbone, stride }) => {
                let plain =
                    self.without.is_empty() && self.width.or(self.max_width).or(self.levels).or(self.experts).is_none();
                usage(
                    plain,
                    "--without, --width, --max-width, --levels and --experts are not for double-unet-plus; --backbone sets its size",
                )?;
                let variant = self.backbone.map_or(backbone.variant, |chosen| chosen as usize);
                Architecture::DoubleUnetPlus(DoubleUnetPlus {
                    backbone: EfficientNet { variant, ..backbone },
                    stride: self.stride.unwrap_or(stride),
                })
            }
        })
    }

    /// The options that spell out `architecture`.
    pub fn of(architecture: Architecture) -> Self {
        match architecture {
            Architecture::Custom { network } => Self { model: Some(ModelName::Custom(network)), ..Self::default() },
            Architecture::D2hu(net) => {
                let parts = [(Part::Dml, net.dml), (Part::Shallow, net.shallow), (Part::Msaf, net.msaf)];
                let without: Vec<Part> = parts.into_iter().filter(|(_, kept)| !kept).map(|(part, _)| part).collect();
                let (model, without) = if without.len() == parts.len() {
                    (ModelName::Unet, Vec::new())
                } else {
                    (ModelName::D2hu, without)
                };
                Self {
                    model: Some(model),
                    without,
                    width: Some(net.width),
                    max_width: Some(net.max_width),
                    levels: Some(net.levels),
                    stride: Some(net.stride),
                    experts: Some(net.experts),
                    backbone: None,
                    volume: net.volume,
                }
            }
            Architecture::DoubleUnetPlus(net) => Self {
                model: Some(ModelName::DoubleUnetPlus),
                backbone: Backbone::value_variants().get(net.backbone.variant).copied(),
                stride: Some(net.stride),
                ..Self::default()
            },
        }
    }
}

/// A flag's value as the user types it.
pub fn spelling(value: &impl ValueEnum) -> String {
    value.to_possible_value().map_or_else(String::new, |value| value.get_name().to_owned())
}

/// A network's name and size, for people.
pub fn describe(architecture: Architecture) -> String {
    let stride = if architecture.stride() > 1 { format!(", stride {}", architecture.stride()) } else { String::new() };
    match architecture {
        Architecture::Custom { network } => network.name().into(),
        Architecture::D2hu(net) => {
            let ModelOptions { model, without, .. } = ModelOptions::of(architecture);
            let name = if model == Some(ModelName::Unet) { "U-Net" } else { "D2HU-Net" };
            let without: Vec<String> = without.iter().map(spelling).collect();
            let ablation =
                if without.is_empty() { String::new() } else { format!(" without {}", without.join(" and ")) };
            let unusual = |own, papers, noun| if own == papers { String::new() } else { format!(", {own} {noun}") };
            let levels = unusual(net.levels, D2huNet::PAPER.levels, "levels");
            let experts = if net.dml { unusual(net.experts, D2huNet::PAPER.experts, "experts") } else { String::new() };
            let volume = if net.volume.is_some() { " in 3D" } else { "" };
            format!("{name}{ablation}{volume}, widths {} to {}{levels}{experts}{stride}", net.width, net.max_width)
        }
        Architecture::DoubleUnetPlus(net) => {
            format!("DoubleU-NetPlus with EfficientNet-B{}{stride}", net.backbone.variant)
        }
    }
}
