//! The networks that can be compared, and the share of the flags that each one gets.

use anyhow::Result;

use crate::messages::usage;
use crate::train::{ModelName, ModelOptions, Options, Part};

/// A row of the papers' tables.
#[derive(clap::ValueEnum, Clone, Copy, Debug, PartialEq)]
pub enum Entrant {
    D2hu,
    Unet,
    DoubleUnetPlus,
    UnetDml,
    UnetDoubleBranch,
    D2huWithoutMsaf,
}

impl Entrant {
    /// Those of the D2HU-Net paper's tables 5 to 7.
    pub const ABLATIONS: [Self; 3] = [Self::UnetDml, Self::UnetDoubleBranch, Self::D2huWithoutMsaf];

    pub fn title(self) -> &'static str {
        match self {
            Self::D2hu => "D2HU-Net",
            Self::Unet => "U-Net",
            Self::DoubleUnetPlus => "DoubleU-NetPlus",
            Self::UnetDml => "U-Net + DML",
            Self::UnetDoubleBranch => "U-Net + double branch",
            Self::D2huWithoutMsaf => "D2HU-Net without MSAF",
        }
    }

    /// Whether both are D2HU-Net or one of its ablations, or both DoubleU-NetPlus.
    pub fn is_related(self, other: Self) -> bool {
        (self == Self::DoubleUnetPlus) == (other == Self::DoubleUnetPlus)
    }

    /// `shared`, for this network and without the settings that only others have.
    pub fn options(self, shared: &Options) -> Options {
        let (model, without): (_, &[Part]) = match self {
            Self::D2hu => (ModelName::D2hu, &[]),
            Self::Unet => (ModelName::Unet, &[]),
            Self::DoubleUnetPlus => (ModelName::DoubleUnetPlus, &[]),
            Self::UnetDml => (ModelName::D2hu, &[Part::Shallow, Part::Msaf]),
            Self::UnetDoubleBranch => (ModelName::D2hu, &[Part::Dml, Part::Msaf]),
            Self::D2huWithoutMsaf => (ModelName::D2hu, &[Part::Msaf]),
        };
        let mut own = shared.clone();
        // The planner would mirror some networks and not others.
        own.test_mirror.get_or_insert(false);
        own.network = ModelOptions { model: Some(model), without: without.to_vec(), ..own.network };
        if self == Self::DoubleUnetPlus {
            own.network = ModelOptions { width: None, max_width: None, levels: None, experts: None, ..own.network };
        } else {
            (own.network.backbone, own.encoder_weights) = (None, None);
        }
        own
    }

    /// Refuses a flag that none of `entrants` has.
    pub fn check_flags(entrants: &[Self], Options { network, encoder_weights, .. }: &Options) -> Result<()> {
        usage(
            entrants.contains(&Self::DoubleUnetPlus) || network.backbone.is_none() && encoder_weights.is_none(),
            "--backbone and --encoder-weights need double-unet-plus among --models",
        )?;
        usage(
            entrants.iter().any(|&own| own != Self::DoubleUnetPlus)
                || network.width.or(network.max_width).or(network.levels).or(network.experts).is_none(),
            "--width, --max-width, --levels and --experts are not for double-unet-plus; --backbone sets its size",
        )
    }
}
