//! The images that some weights have learned from, so that a run that starts from them is not tested on those.

use std::collections::{BTreeMap, HashMap};
use std::num::ParseIntError;
use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::sides::{Split, read_sides};
use crate::data::cases::Subset;
use crate::data::dataset::contents::Dataset;

/// The images that some weights were trained or validated on, by a hash of their values, which survives moving and
/// renaming. A checkpoint carries them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "BySide", into = "BySide")]
pub struct SeenImages(BTreeMap<u64, Subset>);

/// Hashes are written as text, since JSON readers round large numbers.
type BySide = BTreeMap<Subset, Vec<String>>;

impl TryFrom<BySide> for SeenImages {
    type Error = ParseIntError;

    fn try_from(sides: BySide) -> Result<Self, ParseIntError> {
        let images = sides.iter().flat_map(|(&side, hashes)| hashes.iter().map(move |hash| (hash, side)));
        images.map(|(hash, side)| Ok((u64::from_str_radix(hash, 16)?, side))).collect::<Result<_, _>>().map(Self)
    }
}

impl From<SeenImages> for BySide {
    fn from(images: SeenImages) -> Self {
        let mut sides = Self::new();
        images.0.into_iter().for_each(|(hash, side)| sides.entry(side).or_default().push(format!("{hash:016x}")));
        sides
    }
}

/// What a run, and the runs that it started from, trained or validated on. The default is nothing.
#[derive(Clone, Debug, Default)]
pub struct Seen {
    pub images: SeenImages,
    /// The same for the cases of the dataset at hand, with their copies and the other cases of their patients.
    cases: HashMap<usize, Subset>,
}

impl Seen {
    /// Reads what [`Seen::to_json`] gave.
    pub fn read_json(path: &Path, dataset: &Dataset) -> Result<Self> {
        let read = || anyhow::Ok(serde_json::from_slice(&std::fs::read(path)?)?);
        Ok(Self::new(read().with_context(|| format!("cannot read {}", path.display()))?, dataset))
    }

    /// From a run's `split.csv`, which has names alone. `data` is where that run's dataset was: a case that has another
    /// file there is another case.
    pub fn read_csv(path: &Path, data: Option<&Path>, dataset: &Dataset) -> Result<Self> {
        let (mut sides, _) = read_sides(path, dataset).with_context(|| format!("cannot read {}", path.display()))?;
        let folder = data.map(|data| data.parent().filter(|_| data.is_file()).unwrap_or(data));
        let size = |path: &Path| std::fs::metadata(path).ok().map(|file| file.len());
        for (side, case) in sides.iter_mut().zip(dataset.cases()) {
            let own = case.image.path();
            let old = folder.zip(own.strip_prefix(&dataset.0.folder).ok()).map(|(folder, file)| folder.join(file));
            let differs = |old: &Path| size(old) != size(own) || std::fs::read(old).ok() != std::fs::read(own).ok();
            side.take_if(|_| old.is_some_and(|old| old != own && old.exists() && differs(&old)));
        }
        Ok(Self::default().with(&Split::from_subsets(&sides), dataset))
    }

    /// These images, and those that a run on `split` learns from.
    pub fn with(&self, split: &Split, dataset: &Dataset) -> Self {
        let mut images = self.images.clone();
        for side in [Subset::Train, Subset::Val] {
            for image in split.cases(side).iter().filter_map(|&case| dataset.content(case)) {
                images.0.entry(image).and_modify(|known| *known = side.min(*known)).or_insert(side);
            }
        }
        Self::new(images, dataset)
    }

    pub fn to_json(&self) -> Result<Vec<u8>> {
        Ok(serde_json::to_vec(&self.images)?)
    }

    /// Whether the weights were trained on a case, or only validated on it.
    pub fn side_of(&self, case: usize) -> Option<Subset> {
        self.cases.get(&case).copied()
    }

    /// Finds these `images` among the cases of `dataset`.
    pub fn new(images: SeenImages, dataset: &Dataset) -> Self {
        let (mut sets, mut cases) = (dataset.copy_sets(), HashMap::new());
        sets.join_by(|case| dataset.0.layout.pairs[case].group.as_ref());
        for set in sets.members() {
            if let Some(&side) = set.iter().filter_map(|&case| images.0.get(&dataset.content(case)?)).min() {
                cases.extend(set.into_iter().map(|case| (case, side)));
            }
        }
        Self { images, cases }
    }
}
