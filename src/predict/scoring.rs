//! What `eval` and `test` share: where in each case to score, and how to group the cases.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::pairing;
use crate::data::{IGNORED, LabelMode, LabelOptions, LabelRule, Mask};
use crate::metrics::{Evaluation, ScoreOptions};

/// What [`Scoring::by`] calls the first folder in a case's name.
const FOLDER: &str = "folder";
/// More folders than this are patients, and not kinds of case.
const MOST_FOLDERS: usize = 12;

/// How cases are scored.
#[derive(clap::Args, Clone, Debug, Default)]
#[command(about = None, long_about = None)]
pub struct Scoring {
    #[command(flatten)]
    pub metrics: ScoreOptions,
    /// Score only inside a field of view: a folder with a mask for each case, or one mask for all
    #[arg(long, value_name = "PATH")]
    pub fov: Option<PathBuf>,
    /// Also give the scores of each group of cases, by a column of the dataset's table or by their first folder
    #[arg(long, value_name = "COLUMN|folder")]
    pub by: Option<String>,
}

/// The groups of some cases: what they are, and each case's by its name.
pub(super) struct Groups(String, HashMap<String, String>);

impl Groups {
    pub fn add_to(&self, evaluation: &mut Evaluation) {
        let groups: Vec<String> = evaluation.scores.iter().map(|case| self.1[&case.name].clone()).collect();
        evaluation.group_by(&self.0, groups);
    }
}

impl Scoring {
    /// The groups of the cases `names`, for which `column` gives a table's cells. Unasked, cases that are sorted into a
    /// few folders are grouped by those.
    pub(super) fn groups(
        &self,
        names: &[String],
        column: impl FnOnce(&str) -> Result<Vec<String>>,
    ) -> Result<Option<Groups>> {
        let by = self.by.as_deref().unwrap_or(FOLDER);
        let folders =
            || names.iter().map(|name| name.split_once('/').map_or("", |(folder, _)| folder).into()).collect();
        let groups: Vec<String> = if by == FOLDER { folders() } else { column(by)? };
        let count = BTreeSet::from_iter(&groups).len();
        let is_telling = (2..=MOST_FOLDERS).contains(&count) && names.len() > count * count.max(3);
        let named = groups.into_iter().map(|group| if group.is_empty() { "(none)".into() } else { group });
        Ok((self.by.is_some() || is_telling).then(|| Groups(by.into(), names.iter().cloned().zip(named).collect())))
    }

    /// Finds the field of view of each of the cases `names`, if one was asked for.
    pub(super) fn fields_of_view(&self, names: &[String]) -> Result<Option<FieldsOfView>> {
        let Some(path) = &self.fov else { return Ok(None) };
        let files = pairing::masks_at(path)?;
        let found = if path.is_file() {
            vec![files.first(); names.len()]
        } else {
            pairing::by_name(names, &files, "field of view")?
        };
        let of_case = |(name, file): (&String, Option<&crate::data::Source>)| {
            let file = file.with_context(|| format!("{} has no field of view for {name}", path.display()))?;
            Ok((name.clone(), file.path().to_owned()))
        };
        let files: HashMap<String, PathBuf> = names.iter().zip(found).map(of_case).collect::<Result<_>>()?;
        let paths = Vec::from_iter(files.values().map(PathBuf::as_path).collect::<BTreeSet<&Path>>());
        let rule =
            LabelRule::decide(&paths, &LabelOptions { rule: Some(LabelMode::Threshold), ..LabelOptions::default() })?;
        Ok(Some(FieldsOfView { files, rule }))
    }
}

pub(super) struct FieldsOfView {
    files: HashMap<String, PathBuf>,
    rule: LabelRule,
}

impl FieldsOfView {
    /// Marks what lies outside as ignored, in the truth of the case `name`.
    pub fn apply(&self, name: &str, truth: &mut Mask) -> Result<()> {
        let path = &self.files[name];
        let inside = self
            .rule
            .read(path)?
            .onto(&truth.grid)
            .with_context(|| format!("{} does not fit {name}", path.display()))?;
        truth
            .classes
            .iter_mut()
            .zip(inside.classes)
            .filter(|(_, inside)| *inside == 0)
            .for_each(|(class, _)| *class = IGNORED);
        Ok(())
    }
}
