//! A set of masks that is read once, so that one rule can be decided for all of them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Mutex;

use anyhow::Result;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::census::Census;
use super::legend::Legend;
use super::options::LabelOptions;
use super::rule::LabelRule;
use super::runs::RawMask;
use crate::data::formats::Wanted;
use crate::data::refusal::all_or_refuse;
use crate::data::voxels::{Label, Names};

/// What is known of the values of a set of masks, after each has been renumbered by its names.
#[derive(Default, Serialize, Deserialize)]
pub struct MaskSet {
    census: Census,
    legend: Legend,
}

/// Takes in the masks of a [`MaskSet`] from many threads.
#[derive(Default)]
pub struct Intake {
    legend: Legend,
    census: Mutex<Census>,
    uses: Mutex<BTreeMap<(String, Label), usize>>,
}

impl Intake {
    /// Renumbers a mask and counts it.
    pub fn add(&self, mask: &mut RawMask, path: &Path) -> Result<()> {
        for (value, name) in self.legend.names_of(mask) {
            *self.uses.lock().expect("counting does not panic").entry((name.clone(), *value)).or_default() += 1;
        }
        self.legend.renumber(mask, path)?;
        let own = Census::of(mask, path)?;
        self.census.lock().expect("counting does not panic").add(&own);
        Ok(())
    }
}

impl MaskSet {
    /// Reads every file, and fails with every unreadable one named. Classes with a name in `fixed` get its value there.
    /// Masks that name no class are taken to have the `assumed` names.
    pub fn read<P: AsRef<Path> + Sync>(masks: &[P], fixed: &Names, assumed: Names) -> Result<Self> {
        let pass = |intake: &Intake| {
            let add = |path: &P| intake.add(&mut RawMask::read(path.as_ref(), Wanted::default())?, path.as_ref());
            all_or_refuse("these masks cannot be read", masks.par_iter().map(add).collect())
        };
        Ok(Self::gather(fixed, assumed, pass)?.0)
    }

    /// `pass` adds every mask. It runs a second time if the masks turn out to disagree on their values.
    pub(crate) fn gather<T>(fixed: &Names, assumed: Names, pass: impl Fn(&Intake) -> Result<T>) -> Result<(Self, T)> {
        let mut intake = Intake { legend: Legend::assuming(assumed.clone()), ..Intake::default() };
        let mut result = pass(&intake)?;
        let legend = Legend::new(intake.uses.get_mut().expect("counting does not panic"), fixed, assumed);
        if legend.renumbers() {
            intake = Intake { legend: legend.clone(), ..Intake::default() };
            result = pass(&intake)?;
        }
        Ok((Self { census: intake.census.into_inner().expect("counting does not panic"), legend }, result))
    }

    /// Every value that some mask holds.
    pub fn values(&self) -> BTreeSet<Label> {
        self.census.two_level.keys().chain(self.census.others.keys()).copied().collect()
    }

    /// The rule for these masks. Fails with the flag to give where the values are ambiguous.
    pub fn rule(&self, options: &LabelOptions) -> Result<LabelRule> {
        LabelRule::from_census(&self.census, &self.legend, options)
    }
}

impl LabelRule {
    /// Reads every file once and decides the rule for all of them. Fails with every unreadable file named, or with the
    /// flag to give where the values are ambiguous. Masks that are all empty give no class.
    pub fn decide<P: AsRef<Path> + Sync>(masks: &[P], options: &LabelOptions) -> Result<Self> {
        MaskSet::read(masks, &options.names_by_value()?, Names::new())?.rule(options)
    }
}
