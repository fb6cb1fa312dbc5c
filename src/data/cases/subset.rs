//! The sides of a split, as folders and tables name them.

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::data::formats::Row;

/// One side of a split.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Subset {
    Train,
    Val,
    Test,
}

impl Subset {
    pub const ALL: [Self; 3] = [Self::Train, Self::Val, Self::Test];

    pub fn name(self) -> &'static str {
        ["train", "val", "test"][self as usize]
    }

    /// Understands the usual spellings, in any letter case.
    pub(crate) fn from_word(word: &str) -> Option<Self> {
        match word.trim().to_lowercase().as_str() {
            "train" | "training" | "trainset" | "traindataset" => Some(Self::Train),
            "val" | "valid" | "validation" | "validate" | "valset" | "dev" => Some(Self::Val),
            "test" | "testing" | "testset" | "testdataset" => Some(Self::Test),
            _ => None,
        }
    }
}

impl Row {
    pub fn subset(&self, column: usize) -> Result<Subset> {
        let (line, word) = (self.line, self.cell(column));
        Subset::from_word(word).with_context(|| format!("line {line}: the split {word:?} should be train, val or test"))
    }
}
