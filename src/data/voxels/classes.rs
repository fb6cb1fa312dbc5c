//! The values in mask files, and the classes that they stand for.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::size::NumberOrText;

/// The most foreground classes.
pub const MAX_CLASSES: usize = 254;

/// A value in a mask file: a whole number such as `117`, or a colour such as `#ff0000`. A grey is its number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "NumberOrText", into = "NumberOrText")]
pub struct Label(pub(crate) i32);

impl Label {
    /// Numbers stay below this, where floats are still exact. Colours are counted from it.
    pub(crate) const FIRST_COLOUR: i32 = 1 << 24;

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
    pub(crate) fn parts(self) -> [i32; 3] {
        let [_, colour @ ..] = self.0.to_be_bytes();
        self.as_number().map_or(colour.map(i32::from), |number| [number; 3])
    }

    /// The largest difference in any of red, green and blue.
    pub(crate) fn distance(self, other: Self) -> i32 {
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

/// The names of classes, by their values.
pub type Names = BTreeMap<Label, String>;

/// What the class numbers of a [`Mask`](crate::data::Mask) stand for.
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
