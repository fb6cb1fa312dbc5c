//! From the values in mask files to classes, and back.
//!
//! [`runs`] holds a mask as it was saved, [`legend`] renumbers those that name their classes, [`census`] counts how each
//! value behaves over a set of masks, [`levels`] finds from that which values were meant, and [`rule`] makes classes of them.

pub(super) mod census;
mod instances;
pub(super) mod legend;
mod levels;
pub(super) mod rule;
pub(super) mod runs;
pub(super) mod undrawn;

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::options::NumberOrText;
pub use legend::{MaskSet, Names};
pub use rule::LabelRule;

/// The class of pixels that losses and scores leave out.
pub const IGNORED: u8 = 255;
/// The most foreground classes.
pub const MAX_CLASSES: usize = 254;

/// A value in a mask file: a whole number such as `117`, or a colour such as `#ff0000`. A grey is its number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "NumberOrText", into = "NumberOrText")]
pub struct Label(i32);

impl Label {
    /// Numbers stay below this, where floats are still exact. Colours are counted from it.
    const FIRST_COLOUR: i32 = 1 << 24;

    pub fn number(value: i64) -> Option<Self> {
        (value.unsigned_abs() < Self::FIRST_COLOUR as u64).then_some(Self(value as i32))
    }

    pub fn colour([red, green, blue]: [u8; 3]) -> Self {
        Self(if red == green && green == blue { red.into() } else { i32::from_be_bytes([1, red, green, blue]) })
    }

    pub fn as_number(self) -> Option<i32> {
        (self.0 < Self::FIRST_COLOUR).then_some(self.0)
    }

    /// Red, green and blue. A number is a grey.
    pub(super) fn parts(self) -> [i32; 3] {
        let [_, colour @ ..] = self.0.to_be_bytes();
        self.as_number().map_or(colour.map(i32::from), |number| [number; 3])
    }

    /// The largest difference in any of red, green and blue.
    fn distance(self, other: Self) -> i32 {
        self.parts().into_iter().zip(other.parts()).map(|(own, other)| (own - other).abs()).max().unwrap_or(0)
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.as_number() {
            Some(number) => number.fmt(f),
            None => f.pad(&format!("#{:06x}", self.0 - Self::FIRST_COLOUR)),
        }
    }
}

impl FromStr for Label {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let label = match text.trim().strip_prefix('#') {
            Some(digits) => u32::from_str_radix(digits, 16).ok().filter(|_| digits.len() == 6).map(|colour| {
                let [_, colour @ ..] = colour.to_be_bytes();
                Self::colour(colour)
            }),
            None => text.trim().trim_end_matches(".0").parse().ok().and_then(Self::number),
        };
        label.with_context(|| format!("{text:?} is neither a label value such as 255 nor a colour such as #ff0000"))
    }
}

impl TryFrom<NumberOrText> for Label {
    type Error = anyhow::Error;

    fn try_from(value: NumberOrText) -> Result<Self> {
        value.to_string().parse()
    }
}

impl From<Label> for NumberOrText {
    fn from(label: Label) -> Self {
        label.as_number().map_or_else(|| Self::Text(label.to_string()), |number| Self::Number(number.into()))
    }
}

/// A foreground class.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Class {
    /// What the user's masks hold for it, and what predictions will hold.
    pub value: Label,
    /// The user's name for it, or else its value.
    pub name: String,
    /// Its colour in the user's masks, or else one that sets it apart in an overlay.
    pub colour: [u8; 3],
}

/// What the class numbers of a [`Mask`](super::Mask) stand for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Classes {
    /// The value written for class 0.
    pub background: Label,
    /// Class `k` is `foreground[k - 1]`.
    pub foreground: Vec<Class>,
    /// Whether the values are palette indices, so that masks are written with a palette too.
    #[serde(default)]
    pub paletted: bool,
}

impl Classes {
    /// The number of foreground classes, which is the number of the network's outputs.
    pub fn count(&self) -> usize {
        self.foreground.len()
    }

    /// The names of those classes that have one.
    pub fn names(&self) -> Names {
        let named = self.foreground.iter().filter(|class| class.name != class.value.to_string());
        named.map(|class| (class.value, class.name.clone())).collect()
    }
}

/// Which values are classes.
#[derive(clap::ValueEnum, Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum LabelMode {
    /// Every value is a class
    Exact,
    /// One class: everything from half of the highest value up
    Threshold,
    /// One class: everything but 0, as for numbered instances
    Nonzero,
}

/// How to read masks. Whatever is left unset is decided from the masks themselves.
#[derive(clap::Args, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[command(about = None, long_about = None)]
#[serde(default, deny_unknown_fields)]
pub struct LabelOptions {
    /// Which mask values are classes [default: all but the greys of soft edges]
    #[arg(long = "labels", value_name = "RULE")]
    pub rule: Option<LabelMode>,
    /// The values or #rrggbb colours that are classes; the rest is background [default: all but 0]
    #[arg(long, value_name = "VALUE", value_delimiter = ',', allow_negative_numbers = true)]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub foreground: Vec<Label>,
    /// Values that mark unlabelled pixels, which are left out of the loss and the scores
    #[arg(long, value_name = "VALUE", value_delimiter = ',', allow_negative_numbers = true)]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ignore: Vec<Label>,
    /// The names of the classes, by value.
    #[arg(skip)]
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub names: BTreeMap<String, String>,
    /// The structures that a `dataset.json` makes of several values, by name. A class has one value, so they get a question.
    #[arg(skip)]
    #[serde(skip)]
    pub regions: BTreeMap<String, Vec<Label>>,
}

impl LabelOptions {
    /// [`LabelOptions::names`], with the values read.
    pub fn names_by_value(&self) -> Result<Names> {
        let entry = |(value, name): (&String, &String)| Ok((value.parse()?, name.clone()));
        self.names.iter().map(entry).collect::<Result<_>>().context("in the names of the classes")
    }

    fn question_on_regions(&self) -> Option<String> {
        let region = |(name, values): (&String, &Vec<Label>)| {
            format!("{name:?} of {}", values.iter().map(Label::to_string).collect::<Vec<_>>().join(", "))
        };
        let regions: Vec<String> = self.regions.iter().map(region).collect();
        (!regions.is_empty()).then(|| {
            format!(
                "dataset.json makes regions of several values ({}), and a class can have only one. Give --labels exact \
                 to make each value a class, or --labels nonzero to make one class of them all",
                regions.join("; ")
            )
        })
    }

    /// These options, with whatever they leave unset taken from `other`.
    pub fn or(self, other: Self) -> Self {
        let either = |own: Vec<Label>, other| if own.is_empty() { other } else { own };
        let chooses_classes = self.rule.is_some() || !self.foreground.is_empty();
        Self {
            regions: if chooses_classes { self.regions } else { other.regions },
            rule: self.rule.or(other.rule),
            foreground: either(self.foreground, other.foreground),
            ignore: either(self.ignore, other.ignore),
            names: other.names.into_iter().chain(self.names).collect(),
        }
    }
}
