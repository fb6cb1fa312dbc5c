//! CSV files that list the cases, or give the split or the patients of cases that are found by name.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use unicode_normalization::UnicodeNormalization;

use super::columns::{IdColumn, PatientDoubts};
use super::endings::Endings;
use super::pairs::{Layout, MaskFile, NoPairs, Pair};
use crate::data::cases::channels::channel_and_case;
use crate::data::cases::options::DataOptions;
use crate::data::cases::source::{Source, relative};
use crate::data::cases::subset::Subset;
use crate::data::formats::{Format, Row, Table, simplified};
use crate::data::refusal::refuse_all;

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
    /// The name and the column of each channel, where there are several or they are chosen. `image` is then the first.
    channels: Vec<(String, usize)>,
    mask: Option<usize>,
    split: Option<usize>,
    group: Option<usize>,
    /// The side that the file's name gives, as `train.csv` does.
    side: Option<Subset>,
    meant: bool,
}

impl Sheet {
    fn read(path: &Path, meant: bool, options: &DataOptions) -> Result<Self> {
        let table = Table::read(path, |heading| IMAGE.contains(&heading));
        let table = table.or_else(|error| Table::read(path, |heading| MASK.contains(&heading)).map_err(|_| error))?;
        // A column called `label` may as well hold diagnoses.
        let mask =
            MASK.iter().filter_map(|heading| table.column(&[heading])).find(|&column| names_files(&table, column));
        let channels =
            if mask.is_some() { channel_columns(&table, path.parent().unwrap_or(path), options)? } else { Vec::new() };
        let image =
            channels.first().map(|own| own.1).or(table.column(IMAGE)).context("it has no column named image")?;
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
        let group = group.filter(|&column| table.rows.iter().any(|row| !row.cell(column).trim().is_empty()));
        let side =
            path.file_stem().and_then(|stem| stem.to_string_lossy().split(['_', '-']).find_map(Subset::from_word));
        let is_used = mask.or(split).or(group).is_some() || side.is_some();
        ensure!(is_used || !meant, "it has no column named mask, split or group");
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        Ok(Self { name, table, image, channels, mask, split, group, side, meant })
    }

    fn subset_and_group(&self, row: &Row) -> Result<(Option<Subset>, Option<String>)> {
        let subset = self.split.map(|column| row.subset(column)).transpose().with_context(|| self.name.clone())?;
        let group = self.group.map(|column| patient_id(row.cell(column))).filter(|group| !group.is_empty());
        Ok((subset.or(self.side), group))
    }

    /// An empty cell may mean "as above" or "unknown". A published test set may name no patients at all.
    fn question_on_gaps(&self, column: usize, pairs: &[Pair]) -> Option<String> {
        let named: BTreeSet<_> = pairs.iter().filter(|pair| pair.group.is_some()).map(|pair| pair.subset).collect();
        let gaps: Vec<_> = pairs.iter().filter(|pair| pair.group.is_none() && named.contains(&pair.subset)).collect();
        Some(format!(
            "the column {:?} of {} gives no patient for {} of the cases, such as {}. Fill in every row, also where cells \
             were merged, and give a case whose patient is unknown a value of its own; or name the patients with \
             --group PATTERN",
            self.table.headings[column],
            self.name,
            gaps.len(),
            gaps.first()?.image.name
        ))
    }
}

/// Letter case and the kind of space, such as a no-break one, do not tell two patients apart.
fn patient_id(cell: &str) -> String {
    Vec::from_iter(cell.split_whitespace()).join(" ").to_lowercase()
}

fn names_files(table: &Table, column: usize) -> bool {
    table.rows.iter().any(|row| Format::by_name(row.cell(column).trim()).is_some())
}

/// The columns of a manifest that are channels, with their names. Beside a column of images, those that are called
/// `image_pet` or the like are. Without one, all are that name files and no masks.
fn channel_columns(table: &Table, folder: &Path, options: &DataOptions) -> Result<Vec<(String, usize)>> {
    let name = |column: usize| {
        let heading = &table.headings[column];
        let rest = heading.split_once(['_', ' ', '-']).filter(|(first, _)| first.eq_ignore_ascii_case("image"));
        rest.map_or(heading.clone(), |(_, rest)| rest.to_owned())
    };
    if let Some(names) = options.channels.as_deref() {
        let column = |own: &String| {
            table
                .column(&[own, &format!("image {own}")])
                .with_context(|| format!("it has no column for the channel {own}"))
        };
        return names.iter().map(|own| Ok((own.clone(), column(own)?))).collect();
    }
    let Some(first) = table.rows.first() else { return Ok(Vec::new()) };
    let file = |column: usize| locate(folder, first.cell(column)).filter(|path| path.exists());
    let (image, mut seen) = (table.column(IMAGE).filter(|&column| file(column).is_some()), HashSet::new());
    let is_channel = |&column: &usize| {
        let heading = simplified(&table.headings[column]);
        let is_image =
            Some(column) == image || heading.starts_with("image") || image.is_none() && names_files(table, column);
        // Two columns may name one file.
        is_image
            && !MASK.iter().any(|word| heading.contains(word))
            && file(column).is_some_and(|path| seen.insert(path))
    };
    let columns: Vec<usize> = (0..table.headings.len()).filter(is_channel).collect();
    Ok(columns.iter().filter(|_| columns.len() > 1 || image.is_none()).map(|&column| (name(column), column)).collect())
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

    pub fn into_tables(self) -> Vec<(Table, usize)> {
        self.0.into_iter().map(|sheet| (sheet.table, sheet.image)).collect()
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
                let scan = |path: &Path| match path.is_dir() {
                    true => {
                        anyhow::Ok(Source { name: relative(path, folder), ..Source::at(path).context(line.clone())? })
                    }
                    false => Ok(Source::below(folder, path)),
                };
                let mut scans = vec![scan(&image)?];
                for (name, column) in sheet.channels.iter().skip(1) {
                    let path = locate(folder, row.cell(*column)).filter(|path| path.exists());
                    scans.push(scan(
                        &path.with_context(|| format!("{line}: there is no file for the channel {name}"))?,
                    )?);
                }
                let names = Vec::from_iter(sheet.channels.iter().map(|own| own.0.clone()));
                let case = channel_and_case(&scans[0].name, &names).map_or(scans[0].name.clone(), |own| own.1);
                let source = Source::of_channels(case, scans);
                layout.channel_names = names;
                let pair = pairs.entry(image).or_insert(Pair {
                    image: source,
                    masks: Vec::new(),
                    group,
                    likely_group: None,
                    subset,
                });
                ensure!(pair.subset == subset, "{line}: {} is on two sides of the split", pair.image.name);
                if !pair.masks.iter().any(|known| known.path == mask) {
                    pair.masks.push(MaskFile::at(&mask));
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
        let Some(names) = self
            .0
            .iter()
            .any(|sheet| sheet.mask.is_none())
            .then(|| Endings::of(layout.pairs.iter().map(|pair| &pair.image)))
        else {
            return Ok(());
        };
        let (mut sides, mut faults) = (vec![None; layout.pairs.len()], Vec::new());
        for sheet in self.0.iter().filter(|sheet| sheet.mask.is_none()) {
            for row in &sheet.table.rows {
                let line = format!("{}: line {}: {}", sheet.name, row.line, row.cell(sheet.image).trim());
                let at = match *names.find(row.cell(sheet.image)) {
                    [at] => at,
                    [_, _, ..] if sheet.meant => {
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

    /// Call this while the names are still whole paths, and only the tables have given groups.
    pub fn patient_doubts(&self, folder: &Path, pairs: &[Pair], options: &DataOptions) -> PatientDoubts {
        match self.0.iter().find_map(|sheet| Some((sheet, sheet.group?))) {
            Some((sheet, column)) => PatientDoubts { gaps: sheet.question_on_gaps(column, pairs), unused: Vec::new() },
            None if options.group.is_some() => PatientDoubts::default(),
            None => PatientDoubts { gaps: None, unused: self.id_columns(folder, pairs) },
        }
    }

    /// Columns of one heading are taken together, as `train.csv` and `test.csv` may each have a part.
    fn id_columns(&self, folder: &Path, pairs: &[Pair]) -> Vec<IdColumn> {
        let names = std::cell::LazyCell::new(|| Endings::of(pairs.iter().map(|pair| &pair.image)));
        let mut columns = BTreeMap::<&str, (&str, Vec<(PathBuf, String)>)>::new();
        for sheet in &self.0 {
            let is_unused = |column: &usize| ![Some(sheet.image), sheet.mask, sheet.split].contains(&Some(*column));
            let unused: Vec<usize> = (0..sheet.table.headings.len()).filter(is_unused).collect();
            let mut listed = HashSet::new();
            for row in sheet.table.rows.iter().filter(|_| !unused.is_empty()) {
                let image = match sheet.mask {
                    Some(_) => locate(folder, row.cell(sheet.image)),
                    None => names.find(row.cell(sheet.image)).first().map(|&at| pairs[at].image.path().to_owned()),
                };
                // An image with several masks has several rows.
                let Some(image) = image.filter(|image| listed.insert(image.clone())) else { continue };
                for &column in unused.iter().filter(|&&column| !row.cell(column).trim().is_empty()) {
                    let (_, values) = columns.entry(&sheet.table.headings[column]).or_insert((&sheet.name, Vec::new()));
                    values.push((image.clone(), patient_id(row.cell(column))));
                }
            }
        }
        // A column without a heading cannot be given to --group.
        columns.remove("");
        columns
            .into_iter()
            .filter_map(|(heading, (table, values))| IdColumn::recognize(table, heading, values))
            .collect()
    }
}

impl Layout {
    /// Each case's cell under `heading`, or an empty one.
    pub fn column(&self, heading: &str, folder: &Path) -> Result<Vec<String>> {
        let Self { pairs, tables, .. } = self;
        let sheets: Vec<_> =
            tables.iter().filter_map(|(table, image)| Some((table, *image, table.column(&[heading])?))).collect();
        let known: BTreeSet<&String> = tables.iter().flat_map(|(table, _)| &table.headings).collect();
        ensure!(!sheets.is_empty(), "no table of the dataset has the column {heading:?}; their columns are {known:?}");
        let places: HashMap<&Path, usize> = pairs.iter().map(|pair| pair.image.path()).zip(0..).collect();
        // The names of the cases have been shortened since the tables were first matched with them.
        let (names, mut cells) =
            (Endings::of_renamed(pairs.iter().map(|pair| &pair.image)), vec![String::new(); pairs.len()]);
        for (table, image, column) in sheets {
            for row in &table.rows {
                let by_path = locate(folder, row.cell(image)).and_then(|path| places.get(&*path).copied());
                let by_name = Some(names.find(row.cell(image))).filter(|cases| cases.len() == 1);
                if let Some(case) = by_path.or(by_name.map(|cases| cases[0])) {
                    cells[case] = row.cell(column).trim().to_owned();
                }
            }
        }
        Ok(cells)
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
