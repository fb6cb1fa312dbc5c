//! The choices that say which mask values are classes.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::data::voxels::{Label, Names};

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

    pub(super) fn question_on_regions(&self) -> Option<String> {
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
