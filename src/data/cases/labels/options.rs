//! The choices that say which mask values are classes.

use std::collections::BTreeMap;
use std::str::FromStr;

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

/// A value in the masks and the one that it is to be taken for, written `17=1`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Renaming {
    pub old: Label,
    pub new: Label,
}

impl FromStr for Renaming {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (old, new) = text.split_once('=').with_context(|| format!("{text:?} is not a renaming such as 17=1"))?;
        Ok(Self { old: old.parse()?, new: new.parse()? })
    }
}

impl TryFrom<String> for Renaming {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Renaming> for String {
    fn from(Renaming { old, new }: Renaming) -> Self {
        format!("{old}={new}")
    }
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
    /// The named structures that are classes, in this order; the rest is background [default: all]
    #[arg(long, value_name = "NAME", value_delimiter = ',', conflicts_with = "foreground")]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub classes: Vec<String>,
    /// Rename values in the masks, as in 17=1,53=2. Values with one new value are one class
    #[arg(long, value_name = "OLD=NEW", value_delimiter = ',', allow_hyphen_values = true)]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub map: Vec<Renaming>,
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

    /// The value that `--map` gives one in the masks.
    pub fn renamed(&self, value: Label) -> Label {
        self.map.iter().find(|own| own.old == value).map_or(value, |own| own.new)
    }

    /// Whether they say which values are classes, so that nothing is left to ask.
    pub(super) fn choose_classes(&self) -> bool {
        self.rule.is_some() || !self.foreground.is_empty() || !self.classes.is_empty() || !self.map.is_empty()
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
        fn either<T>(own: Vec<T>, other: Vec<T>) -> Vec<T> {
            if own.is_empty() { other } else { own }
        }
        // The two are ways to say one thing.
        let picks = !self.foreground.is_empty() || !self.classes.is_empty();
        Self {
            regions: if self.choose_classes() { self.regions } else { other.regions },
            rule: self.rule.or(other.rule),
            foreground: if picks { self.foreground } else { other.foreground },
            classes: if picks { self.classes } else { other.classes },
            map: either(self.map, other.map),
            ignore: either(self.ignore, other.ignore),
            names: other.names.into_iter().chain(self.names).collect(),
        }
    }
}
