//! Which cases are on which side, and the `split.csv` that stores it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::data::cases::Subset;
use crate::data::dataset::contents::Dataset;
use crate::data::formats::{Table, csv_safe, text_of};
use crate::data::refusal::refuse_all;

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

    pub(super) fn from_subsets(subsets: &[Option<Subset>]) -> Self {
        let [train, val, test] =
            Subset::ALL.map(|wanted| (0..subsets.len()).filter(|&case| subsets[case] == Some(wanted)).collect());
        Self { train, val, test }
    }

    /// Those of `sets` that lie on more than one side.
    pub(super) fn parted(&self, sets: Vec<Vec<usize>>) -> impl Iterator<Item = Vec<usize>> {
        sets.into_iter().filter(|cases| {
            let mut sides = cases.iter().filter_map(|&case| self.subset_of(case));
            sides.next().is_some_and(|first| sides.any(|side| side != first))
        })
    }

    /// The run folder's `split.csv`, with the columns `case`, `image` and `split`.
    pub fn to_csv(&self, dataset: &Dataset) -> Result<String> {
        let mut csv = csv::Writer::from_writer(Vec::new());
        csv.write_record(["case", "image", "split"])?;
        for (index, case) in dataset.cases().iter().enumerate() {
            let image = case.image.path().strip_prefix(&dataset.0.folder).unwrap_or(case.image.path());
            let image: PathBuf = image.iter().map(text_of).collect();
            if let Some(subset) = self.subset_of(index) {
                csv.write_record([&*csv_safe(&case.name), &*csv_safe(&image.to_string_lossy()), subset.name()])?;
            }
        }
        Ok(String::from_utf8(csv.into_inner()?)?)
    }

    /// Reads what [`Split::to_csv`] gave, unchecked, for a run that has begun on this split.
    pub fn read_stored(path: &Path, dataset: &Dataset) -> Result<Self> {
        let read = || {
            let (subsets, missing) = read_sides(path, dataset)?;
            refuse_all("the dataset no longer has these cases", missing).map(|()| Self::from_subsets(&subsets))
        };
        read().with_context(|| format!("cannot use the split in {}", path.display()))
    }
}

/// Each case's side in a `split.csv`, and the names there that are no case.
pub(super) fn read_sides(path: &Path, dataset: &Dataset) -> Result<(Vec<Option<Subset>>, Vec<String>)> {
    let table = Table::read(path, |cell| cell == "split")?;
    let (name, subset) =
        table.column(&["case"]).zip(table.column(&["split"])).context("it needs the columns case and split")?;
    let (mut subsets, mut missing) = (vec![None; dataset.cases().len()], Vec::new());
    for row in &table.rows {
        match dataset.cases().binary_search_by(|case| case.name.as_str().cmp(row.cell(name))) {
            Ok(case) => subsets[case] = Some(row.subset(subset)?),
            Err(_) => missing.push(row.cell(name).to_owned()),
        }
    }
    Ok((subsets, missing))
}
