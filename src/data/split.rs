//! Divides cases into training, validation and test sets that share no patient and no image.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::dataset::Dataset;
use super::layout::Pair;
use super::table::{Table, csv_safe};
use super::{refuse_all, stable_hash};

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
    pub(super) fn from_word(word: &str) -> Option<Self> {
        match word.trim().to_lowercase().as_str() {
            "train" | "training" | "trainset" | "traindataset" => Some(Self::Train),
            "val" | "valid" | "validation" | "validate" | "valset" | "dev" => Some(Self::Val),
            "test" | "testing" | "testset" | "testdataset" => Some(Self::Test),
            _ => None,
        }
    }
}

/// The proportions of training, validation and test cases, such as 7:1:2.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ratios {
    pub train: u32,
    pub val: u32,
    pub test: u32,
}

impl Ratios {
    pub const fn new(train: u32, val: u32, test: u32) -> Self {
        Self { train, val, test }
    }
}

impl Default for Ratios {
    fn default() -> Self {
        Self::new(7, 1, 2)
    }
}

/// Indices into [`Dataset::cases`], each list in rising order.
///
/// `test` is empty where the dataset's own split has none or there are fewer than three patients, and `val` where there
/// is only one patient to train on.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Split {
    pub train: Vec<usize>,
    pub val: Vec<usize>,
    pub test: Vec<usize>,
}

impl Split {
    pub fn cases(&self, subset: Subset) -> &[usize] {
        [&self.train, &self.val, &self.test][subset as usize]
    }

    pub fn subset_of(&self, case: usize) -> Option<Subset> {
        Subset::ALL.into_iter().find(|&subset| self.cases(subset).binary_search(&case).is_ok())
    }

    fn from_subsets(subsets: &[Option<Subset>]) -> Self {
        let [train, val, test] =
            Subset::ALL.map(|wanted| (0..subsets.len()).filter(|&case| subsets[case] == Some(wanted)).collect());
        Self { train, val, test }
    }

    /// The run folder's `split.csv`, with the columns `case`, `image` and `split`.
    pub fn to_csv(&self, dataset: &Dataset) -> Result<String> {
        let mut csv = csv::Writer::from_writer(Vec::new());
        csv.write_record(["case", "image", "split"])?;
        for (index, case) in dataset.cases().iter().enumerate() {
            let image = case.image.path().strip_prefix(&dataset.0.folder).unwrap_or(case.image.path());
            if let Some(subset) = self.subset_of(index) {
                csv.write_record([&*csv_safe(&case.name), &*csv_safe(&image.to_string_lossy()), subset.name()])?;
            }
        }
        Ok(String::from_utf8(csv.into_inner()?)?)
    }

    /// Reads what [`Split::to_csv`] gave. Cases that the file does not list are in no subset.
    pub fn read_csv(path: &Path, dataset: &Dataset) -> Result<Self> {
        let read = || {
            let table = Table::read(path, |cell| cell == "split")?;
            let (name, subset) =
                table.column(&["case"]).zip(table.column(&["split"])).context("it needs the columns case and split")?;
            let (mut subsets, mut missing) = (vec![None; dataset.cases().len()], Vec::new());
            for row in &table.rows {
                match dataset.cases().binary_search_by(|case| case.name.as_str().cmp(row.cell(name))) {
                    Ok(case) => subsets[case] = Some(row.subset(subset)?),
                    Err(_) => missing.push(row.cell(name)),
                }
            }
            refuse_all("the dataset no longer has these cases", missing)?;
            dataset.refuse_leaks(&subsets)?;
            anyhow::Ok(Self::from_subsets(&subsets))
        };
        read().with_context(|| format!("cannot use the split in {}", path.display()))
    }
}

impl Dataset {
    /// The dataset's own split if it brings one, and else a seeded one in the given proportions. An own split without
    /// validation cases gives up some of its training cases for that. One that leaks is refused.
    pub fn split(&self, ratios: Ratios, seed: u64) -> Result<Split> {
        let mut subsets = self.given_subsets(0)?;
        let has = |subsets: &[Option<Subset>], wanted| subsets.contains(&Some(wanted));
        if !has(&subsets, Subset::Val) {
            let test = if has(&subsets, Subset::Test) { 0 } else { ratios.test };
            let mut units = self.shuffled_units(&subsets, seed);
            let (cases, parts) = (units.iter().map(Vec::len).sum::<usize>(), ratios.train + ratios.val + test);
            ensure!(ratios.train > 0, "the share of training cases cannot be 0");
            // Validation gets its one patient before the test does.
            for (subset, share, reserved) in
                [(Subset::Test, test, 1 + usize::from(ratios.val > 0)), (Subset::Val, ratios.val, 1)]
            {
                let (wanted, mut taken) = (cases as f64 * f64::from(share) / f64::from(parts), 0);
                while share > 0 && units.len() > reserved {
                    let size = units[units.len() - 1].len();
                    if taken > 0 && taken as f64 + size as f64 / 2.0 > wanted {
                        break;
                    }
                    taken += size;
                    units.pop().into_iter().flatten().for_each(|case| subsets[case] = Some(subset));
                }
            }
        }
        Ok(Split::from_subsets(&subsets))
    }

    /// Splits for cross-validation. They share the test cases of [`Dataset::split`], and each other case is validated on
    /// in exactly one. nnU-Net's `splits_final.json` is followed if it has this many folds.
    pub fn folds(&self, count: usize, ratios: Ratios, seed: u64) -> Result<Vec<Split>> {
        if self.0.layout.splits.len() == count && count > 1 && !self.0.options.resplit {
            return (0..count).map(|fold| Ok(Split::from_subsets(&self.given_subsets(fold)?))).collect();
        }
        let split = self.split(ratios, seed)?;
        let pooled =
            |case| split.subset_of(case).map(|subset| if subset == Subset::Val { Subset::Train } else { subset });
        let subsets: Vec<_> = (0..self.cases().len()).map(pooled).collect();
        let mut units = self.shuffled_units(&subsets, seed);
        ensure!(
            (2..=units.len()).contains(&count),
            "{} patients outside the test set cannot make {count} folds",
            units.len()
        );
        units.sort_by_key(|unit| std::cmp::Reverse(unit.len()));
        let mut folds = vec![Vec::new(); count];
        for unit in units {
            folds.iter_mut().min_by_key(|fold| fold.len()).expect("there are folds").extend(unit);
        }
        let fold = |val: Vec<usize>| {
            let mut subsets = subsets.clone();
            val.into_iter().for_each(|case| subsets[case] = Some(Subset::Val));
            Split::from_subsets(&subsets)
        };
        Ok(folds.into_iter().map(fold).collect())
    }

    /// Whether the dataset brings a split that is used.
    pub(super) fn has_own_split(&self) -> bool {
        !self.0.layout.splits.is_empty() && !self.0.options.resplit
    }

    fn given_subsets(&self, fold: usize) -> Result<Vec<Option<Subset>>> {
        if !self.has_own_split() {
            return Ok(vec![Some(Subset::Train); self.cases().len()]);
        }
        let subsets = self.0.layout.splits[fold].clone();
        self.refuse_leaks(&subsets)?;
        if !subsets.contains(&Some(Subset::Train)) {
            bail!("the dataset's own split has no training case; give --resplit to make a new one");
        }
        Ok(subsets)
    }

    /// The sets of cases that must stay together: those of one patient, and those with identical images.
    pub fn units(&self) -> Vec<Vec<usize>> {
        self.units_by(|pair| pair.group.as_ref().or(pair.likely_group.as_ref()))
    }

    fn units_by(&self, patient: impl Fn(&Pair) -> Option<&String>) -> Vec<Vec<usize>> {
        let mut parents: Vec<usize> = (0..self.cases().len()).collect();
        fn root(parents: &mut [usize], mut case: usize) -> usize {
            while parents[case] != case {
                parents[case] = parents[parents[case]];
                case = parents[case];
            }
            case
        }
        let (mut patients, mut images) = (HashMap::new(), HashMap::new());
        for (case, pair) in self.0.layout.pairs.iter().enumerate() {
            let patient = patient(pair).map(|group| *patients.entry(group).or_insert(case));
            // Blank slices give nothing away, and would tie all patients together.
            let (content, [low, high]) = (self.prepared(case).content, self.prepared(case).intensities.range);
            let copy = (low < high).then(|| *images.entry(content).or_insert(case));
            for other in patient.into_iter().chain(copy) {
                let (own, other) = (root(&mut parents, case), root(&mut parents, other));
                parents[own.max(other)] = own.min(other);
            }
        }
        let mut units = BTreeMap::<usize, Vec<usize>>::new();
        (0..parents.len()).for_each(|case| units.entry(root(&mut parents, case)).or_default().push(case));
        units.into_values().collect()
    }

    /// The training cases' units, in an order that depends on the seed and the names alone.
    fn shuffled_units(&self, subsets: &[Option<Subset>], seed: u64) -> Vec<Vec<usize>> {
        let mut units = self.units();
        units.iter_mut().for_each(|unit| unit.retain(|&case| subsets[case] == Some(Subset::Train)));
        units.retain(|unit| !unit.is_empty());
        units.sort_by_cached_key(|unit| stable_hash(&(seed, &self.cases()[unit[0]].name)));
        units
    }

    fn refuse_leaks(&self, subsets: &[Option<Subset>]) -> Result<()> {
        let leak = |unit: Vec<usize>| {
            let placed: Vec<(usize, Subset)> = unit.iter().filter_map(|&case| Some((case, subsets[case]?))).collect();
            placed.iter().find(|(_, subset)| *subset != placed[0].1)?;
            let identical = unit.iter().all(|&case| self.prepared(case).content == self.prepared(unit[0]).content);
            let names: Vec<_> = placed
                .iter()
                .map(|&(case, subset)| format!("{} ({})", self.cases()[case].name, subset.name()))
                .collect();
            Some(format!("{}: {}", if identical { "identical images" } else { "one patient" }, names.join(", ")))
        };
        let heading = "the given split leaks. Correct it, give --resplit to make a new one, or say with --group who the patients \
            are. On more than one side are";
        refuse_all(heading, self.units_by(|pair| pair.group.as_ref()).into_iter().filter_map(leak))
    }
}
