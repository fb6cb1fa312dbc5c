//! The size of a picture or a slice.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::nets::MAX_SIDE;

/// A width and a height in pixels, written `256` or `384x256`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "NumberOrText", into = "String")]
pub struct Size {
    pub width: usize,
    pub height: usize,
}

impl Size {
    pub fn square(side: usize) -> Self {
        Self { width: side, height: side }
    }

    pub fn pixels(self) -> usize {
        self.width * self.height
    }

    /// The smallest size that holds this one and whose sides are multiples of `multiple`, and at least twice that.
    pub fn padded(self, multiple: usize) -> Self {
        let pad = |side: usize| side.next_multiple_of(multiple).max(2 * multiple);
        Self { width: pad(self.width), height: pad(self.height) }
    }
}

impl FromStr for Size {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (width, height) = text.split_once(['x', 'X', '×']).unwrap_or((text, text));
        let side = |side: &str| -> Result<usize> {
            let side =
                side.trim().parse().ok().with_context(|| format!("{text:?} is not a size like 256 or 384x256"))?;
            ensure!((1..=MAX_SIDE).contains(&side), "a side must be from 1 to {MAX_SIDE}");
            Ok(side)
        };
        Ok(Self { width: side(width)?, height: side(height)? })
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}x{}", self.width, self.height)
    }
}

impl From<Size> for String {
    fn from(size: Size) -> Self {
        size.to_string()
    }
}

impl TryFrom<NumberOrText> for Size {
    type Error = anyhow::Error;

    fn try_from(value: NumberOrText) -> Result<Self> {
        value.to_string().parse()
    }
}

/// A setting that files may give with or without quotes.
#[derive(Serialize, Deserialize)]
#[serde(untagged, expecting = "a whole number or a quoted text")]
pub(crate) enum NumberOrText {
    Number(i64),
    Text(String),
}

impl fmt::Display for NumberOrText {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Text(text) => text.fmt(f),
        }
    }
}
