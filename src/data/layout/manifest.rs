//! CSV files that list the cases, or give the split or the patients of cases that are found by name.

use std::collections::{BTreeMap, HashMap};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use unicode_normalization::UnicodeNormalization;

use super::{Layout, MaskFile, NoPairs, Pair};
use crate::data::formats::Format;
use crate::data::options::DataOptions;
use crate::data::refuse_all;
use crate::data::source::{Source, relative, stem};
use crate::data::split::Subset;
use crate::data::table::{Row, Table};

/// Each list of headings is in order of preference.
const IMAGE: &[&str] = &[
    "image",
    "imagepath",
    "imagefile",
    "imagefilename",
    "images",
    "img",
    "imgpath",
    "pngimagepath",
    "scan",
    "imagename",
    "filename",
    "file",
    "path",
    "imageid",
    "case",
    "caseid",
    "name",
    "id",
];
const MASK: &[&str] = &[
    "mask",
    "maskpath",
    "maskfile",
    "maskfilename",
    "masks",
    "pngmaskpath",
    "maskname",
    "labelpath",
    "labelfile",
    "label",
    "labels",
    "segmentation",
    "seg",
    "segpath",
    "groundtruth",
    "gt",
    "annotation",
];
const SPLIT: &[&str] = &["split", "subset", "set", "partition"];
const GROUP: &[&str] = &["group", "patient", "patientid", "subject", "subjectid"];
/// A file of one of these names is surely meant for us, so a fault in it is an error. Others may be about anything.
const MEANT: [&str; 4] = ["manifest", "split", "splits", "dataset"];

struct Sheet {
    name: String,
    table: Table,
    image: usize,
    mask: Option<usize>,
    split: Option<usize>,
    group: Option<usize>,
    /// The side that the file's name gives, as `train.csv` does.
    side: Option<Subset>,
    meant: bool,
}

impl Sheet {
    fn read(path: &Path, meant: bool, options: &DataOptions) -> Result<Self> {
        let table = Table::read(path, |heading| IMAGE.contains(&heading))?;
        let image = table.column(IMAGE).context("it has no column named image")?;
        // A column called `label` may as well hold diagnoses.
        let names_files =
            |&column: &usize| table.rows.iter().any(|row| Format::by_name(row.cell(column).trim()).is_some());
        let mask = MASK.iter().filter_map(|heading| table.column(&[heading])).find(names_files);
        let names_sides = |&column: &usize| meant || table.rows.iter().any(|row| row.subset(column).is_ok());
        let split = table
            .column(SPLIT)
            .filter(names_sides)
            .or_else(|| table.column_where(|cell| Subset::from_word(cell).is_some()));
        let group = match &options.group {
            Some(heading) => table.column(&[heading]),
            // In someone else's table, a group is as likely the controls.
            None => table.column(if meant || mask.is_some() { GROUP } else { &GROUP[1..] }),
        };
        let side =
            path.file_stem().and_then(|stem| stem.to_string_lossy().split(['_', '-']).find_map(Subset::from_word));
        ensure!(mask.or(split).or(group).is_some() || side.is_some(), "it has no column named mask, split or group");
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        Ok(Self { name, table, image, mask, split, group, side, meant })
    }

    fn subset_and_group(&self, row: &Row) -> Result<(Option<Subset>, Option<String>)> {
        let subset = self.split.map(|column| row.subset(column)).transpose().with_context(|| self.name.clone())?;
        let group = self.group.map(|column| row.cell(column).trim().to_lowercase()).filter(|group| !group.is_empty());
        Ok((subset.or(self.side), group))
    }
}

/// The tables at the top of a dataset's folder.
pub struct Sheets(Vec<Sheet>);

impl Sheets {
    /// `named` is whether the user gave the only one of `files` as the dataset.
    pub fn find(files: &[PathBuf], folder: &Path, named: bool, options: &DataOptions) -> Result<Self> {
        let mut sheets = Vec::new();
        for path in files.iter().filter(|path| path.parent() == Some(folder)) {
            let lower = |part: Option<&std::ffi::OsStr>| part.unwrap_or_default().to_string_lossy().to_lowercase();
            let is_table = ["csv", "tsv"].contains(&lower(path.extension()).as_str());
            if named && Format::of(path).is_some() {
                bail!(NoPairs(format!("{} is one scan; give the dataset's folder", path.display())));
            }
            let meant = named || MEANT.contains(&lower(path.file_stem()).as_str());
            match (is_table || named).then(|| Sheet::read(path, meant, options)) {
                Some(Ok(sheet)) => sheets.push(sheet),
                Some(Err(error)) if meant => return Err(error.context(format!("cannot use {}", path.display()))),
                _ => {}
            }
        }
        let manifests: Vec<&Sheet> = sheets.iter().filter(|sheet| sheet.mask.is_some()).collect();
        ensure!(!named || manifests.len() == 1, "{} has no column named mask that lists files", files[0].display());
        if let [first, second, ..] = manifests[..]
            && manifests.iter().any(|sheet| sheet.side.is_none())
        {
            bail!(
                "both {} and {} list images and masks; give the one to use in place of the folder",
                first.name,
                second.name
            );
        }
        Ok(Self(sheets))
    }

    pub fn list_masks(&self) -> bool {
        self.0.iter().any(|sheet| sheet.mask.is_some())
    }

    pub fn has_group_column(&self) -> bool {
        self.0.iter().any(|sheet| sheet.group.is_some())
    }

    /// The names of the manifests.
    pub fn names(&self) -> String {
        self.0
            .iter()
            .filter(|sheet| sheet.mask.is_some())
            .map(|sheet| sheet.name.as_str())
            .collect::<Vec<_>>()
            .join(", ")
    }

    /// Adds a pair for each image. Rows that name one image give it several masks.
    pub fn add_pairs(&self, folder: &Path, excluded: &dyn Fn(&Path) -> bool, layout: &mut Layout) -> Result<()> {
        let (mut pairs, mut faults) = (BTreeMap::<PathBuf, Pair>::new(), Vec::new());
        for (sheet, column) in self.0.iter().filter_map(|sheet| Some((sheet, sheet.mask?))) {
            let mut add = |row: &Row| -> Result<()> {
                let (image, mask) = (locate(folder, row.cell(sheet.image)), locate(folder, row.cell(column)));
                let line = format!("{}: line {}", sheet.name, row.line);
                let image = image.with_context(|| format!("{line} names no image"))?;
                let Some(mask) = mask.filter(|mask| !excluded(mask) && !excluded(&image)) else {
                    layout.leave_out(folder, &image, format!("{line} has no mask, or is excluded"));
                    return Ok(());
                };
                for path in [&image, &mask] {
                    ensure!(path.exists(), "{line}: there is no file {}", path.display());
                }
                let (subset, group) = sheet.subset_and_group(row)?;
                let source = match image.is_dir() {
                    true => Source { name: relative(&image, folder), ..Source::at(&image).context(line.clone())? },
                    false => Source::below(folder, &image),
                };
                let pair = pairs.entry(image).or_insert(Pair {
                    image: source,
                    masks: Vec::new(),
                    group,
                    likely_group: None,
                    subset,
                });
                ensure!(pair.subset == subset, "{line}: {} is on two sides of the split", pair.image.name);
                if !pair.masks.iter().any(|known| known.path == mask) {
                    pair.masks.push(MaskFile { path: mask, class: None });
                }
                Ok(())
            };
            faults.extend(sheet.table.rows.iter().filter_map(|row| add(row).err()));
        }
        refuse_all("the manifest cannot be used (its paths start at its own folder)", faults)?;
        layout.pairs = pairs.into_values().collect();
        layout.pairs.iter_mut().for_each(|pair| pair.masks.sort_by(|a, b| a.path.cmp(&b.path)));
        layout.description = format!("listed in {}", self.names());
        self.annotate(folder, layout)
    }

    /// Applies the tables that have no masks. They name a case by its path or by its name, with or without extension.
    pub fn annotate(&self, folder: &Path, layout: &mut Layout) -> Result<()> {
        let mut by_name = HashMap::<String, Vec<usize>>::new();
        for (at, pair) in layout.pairs.iter().enumerate().filter(|_| self.0.iter().any(|sheet| sheet.mask.is_none())) {
            let name = pair.image.name.to_lowercase();
            let endings = [0].into_iter().chain(name.match_indices('/').map(|(at, _)| at + 1));
            endings.for_each(|start| by_name.entry(name[start..].into()).or_default().push(at));
        }
        let (mut sides, mut faults) = (vec![None; layout.pairs.len()], Vec::new());
        for sheet in self.0.iter().filter(|sheet| sheet.mask.is_none()) {
            for row in &sheet.table.rows {
                let cell = row.cell(sheet.image).trim().replace('\\', "/");
                let key = Path::new(cell.trim_start_matches("./")).with_file_name(stem(cell.as_ref()));
                let line = format!("{}: line {}: {cell}", sheet.name, row.line);
                let at = match by_name.get(&key.to_string_lossy().to_lowercase()).map(Vec::as_slice) {
                    Some(&[at]) => at,
                    Some(_) if sheet.meant => {
                        faults.push(format!("{line} could be several cases; give its path"));
                        continue;
                    }
                    _ => continue,
                };
                let (subset, group) = sheet.subset_and_group(row)?;
                if subset.is_some()
                    && std::mem::replace(&mut sides[at], subset).is_some_and(|side| Some(side) != subset)
                {
                    faults.push(format!("{line} is on two sides of the split"));
                }
                layout.pairs[at].group = group.or(layout.pairs[at].group.take());
            }
        }
        refuse_all("the split cannot be used", faults)?;
        if sides.iter().all(Option::is_none) {
            let unused = self.0.iter().find(|sheet| sheet.meant && sheet.mask.is_none() && sheet.split.is_some());
            return unused.map_or(Ok(()), |sheet| bail!("{} names none of the cases that were found", sheet.name));
        }
        // Where only the held-out cases are listed, the others are for training.
        let rest = Some(Subset::Train).filter(|_| !sides.contains(&Some(Subset::Train)));
        for (pair, subset) in std::mem::take(&mut layout.pairs).into_iter().zip(sides) {
            match subset.or(pair.subset).or(rest) {
                None => layout.leave_out(folder, pair.image.path(), "the split does not list it"),
                subset => layout.pairs.push(Pair { subset, ..pair }),
            }
        }
        Ok(())
    }
}

/// The file that a cell names, written on any system and perhaps with stray spaces. `None` for an empty cell.
fn locate(folder: &Path, cell: &str) -> Option<PathBuf> {
    let join =
        |text: &str| folder.join(text).components().filter(|part| *part != Component::CurDir).collect::<PathBuf>();
    let tidied = cell.trim().replace('\\', "/");
    let found = [cell, &tidied, &tidied.nfd().collect::<String>()].map(join).into_iter().find(|path| path.exists());
    (!tidied.is_empty()).then(|| found.unwrap_or_else(|| join(&tidied)))
}
