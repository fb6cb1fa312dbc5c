//! Masks that name their own classes may number them differently from file to file. Each name gets one value.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::census::Census;
use super::runs::RawMask;
use super::{Label, LabelOptions, LabelRule};
use crate::data::all_or_refuse;
use crate::data::table::read_text;

/// The names of classes, by their values.
pub type Names = BTreeMap<Label, String>;

/// The file in which labelme lists the names of a mask's values, one a line.
pub fn names_file(mask: &Path) -> Option<PathBuf> {
    Some(mask.with_file_name("label_names.txt")).filter(|path| path.is_file())
}

/// The names that a mask gives its values: those `inside` it, or else those of its [`names_file`].
pub(super) fn own_names(mask: &Path, mut inside: BTreeMap<i32, String>) -> Result<Names> {
    if let Some(path) = names_file(mask).filter(|_| inside.is_empty()) {
        let text = read_text(&path).with_context(|| format!("cannot read {}", path.display()))?;
        inside = (0..).zip(text.lines().map(str::to_owned)).collect();
    }
    // Until a segment is renamed, Slicer calls it by the order in which it was made.
    let says_nothing =
        |name: &str| name.is_empty() || name.strip_prefix("Segment_").is_some_and(|rest| rest.parse::<u32>().is_ok());
    let named = inside.into_iter().filter(|(value, name)| *value != 0 && !says_nothing(name.trim()));
    Ok(named.filter_map(|(value, name)| Some((Label::number(value.into())?, name.trim().to_owned()))).collect())
}

/// One value for each name in a set of masks. Letter case is no part of a name.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Legend {
    pub names: Names,
    /// The values that mean different things in different masks.
    disputed: BTreeSet<Label>,
    /// The names for masks that have none of their own.
    assumed: Names,
}

impl Legend {
    /// `uses` counts the masks that give each name each value. A name keeps the value that it has in `fixed`, or else
    /// its commonest one if that is free.
    fn new(uses: &BTreeMap<(String, Label), usize>, fixed: &Names, assumed: Names) -> Self {
        let mut values: BTreeMap<String, Label> =
            fixed.iter().map(|(value, name)| (name.to_lowercase(), *value)).collect();
        // Names that never meet are two vocabularies for the same values.
        if !uses.keys().any(|(name, _)| values.contains_key(&name.to_lowercase())) {
            values.clear();
        }
        let mut ranked: Vec<_> = uses.iter().collect();
        ranked.sort_by_key(|(_, count)| Reverse(**count));
        let (mut taken, mut names) = (BTreeSet::from_iter(values.values().copied()), Names::new());
        let wanted = ranked.iter().map(|((name, value), _)| (name, Some(*value)));
        for (name, value) in wanted.chain(ranked.iter().map(|((name, _), _)| (name, None))) {
            let value =
                value.or_else(|| (1..).map(Label).find(|free| !taken.contains(free))).expect("numbers do not run out");
            if !values.contains_key(&name.to_lowercase()) && taken.insert(value) {
                values.insert(name.to_lowercase(), value);
            }
            if let Some(&value) = values.get(&name.to_lowercase()) {
                names.entry(value).or_insert_with(|| name.clone());
            }
        }
        let moves = uses.keys().map(|(name, value)| [*value, values[&name.to_lowercase()]]);
        Self { names, disputed: moves.filter(|[from, to]| from != to).flatten().collect(), assumed }
    }

    fn names_of<'a>(&'a self, mask: &'a RawMask) -> &'a Names {
        if mask.names.is_empty() { &self.assumed } else { &mask.names }
    }

    /// Gives each of a mask's classes the value of its name.
    pub(super) fn renumber(&self, mask: &mut RawMask, path: &Path) -> Result<()> {
        if self.disputed.is_empty() {
            return Ok(());
        }
        let values: BTreeMap<String, Label> =
            self.names.iter().map(|(value, name)| (name.to_lowercase(), *value)).collect();
        let named =
            self.names_of(mask).iter().filter_map(|(own, name)| Some((*own, *values.get(&name.to_lowercase())?)));
        let table: BTreeMap<Label, Label> = named.collect();
        for run in &mut mask.runs {
            let own = run.label();
            ensure!(
                table.contains_key(&own) || !self.disputed.contains(&own),
                "{}: it does not name its value {own}, which stands for different classes in the other masks; name its classes as they do",
                path.display()
            );
            run.set_label(table.get(&own).copied().unwrap_or(own));
        }
        Ok(())
    }
}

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
            let add = |path: &P| intake.add(&mut RawMask::read(path.as_ref())?, path.as_ref());
            all_or_refuse("these masks cannot be read", masks.par_iter().map(add).collect())
        };
        Ok(Self::gather(fixed, assumed, pass)?.0)
    }

    /// `pass` adds every mask. It runs a second time if the masks turn out to disagree on their values.
    pub(in crate::data) fn gather<T>(
        fixed: &Names,
        assumed: Names,
        pass: impl Fn(&Intake) -> Result<T>,
    ) -> Result<(Self, T)> {
        let mut intake =
            Intake { legend: Legend { assumed: assumed.clone(), ..Legend::default() }, ..Intake::default() };
        let mut result = pass(&intake)?;
        let legend = Legend::new(intake.uses.get_mut().expect("counting does not panic"), fixed, assumed);
        if !legend.disputed.is_empty() {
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
