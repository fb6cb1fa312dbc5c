//! Masks that name their own classes may number them differently from file to file. Each name gets one value.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::runs::RawMask;
use crate::data::voxels::{Label, Names};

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
    pub fn new(uses: &BTreeMap<(String, Label), usize>, fixed: &Names, assumed: Names) -> Self {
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

    /// A legend that changes no value.
    pub fn assuming(assumed: Names) -> Self {
        Self { assumed, ..Self::default() }
    }

    pub fn renumbers(&self) -> bool {
        !self.disputed.is_empty()
    }

    pub fn names_of<'a>(&'a self, mask: &'a RawMask) -> &'a Names {
        if mask.names.is_empty() { &self.assumed } else { &mask.names }
    }

    /// Gives each of a mask's classes the value of its name.
    pub(super) fn renumber(&self, mask: &mut RawMask, path: &Path) -> Result<()> {
        if !self.renumbers() {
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
