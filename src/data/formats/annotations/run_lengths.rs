//! Kaggle's tables of run lengths: a row for each object or class, with `start length start length ...` in one cell.
//! Pixels are counted from 1.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::drawing::{Drawing, Object, Shape};
use crate::data::formats::table::Table;

/// Each list of headings is in order of preference.
const RUNS: &[&str] =
    &["encodedpixels", "rle", "rlemask", "maskrle", "encoding", "segmentation", "annotation", "pixels", "mask"];
const IMAGE: &[&str] = &["imageid", "image", "img", "id", "filename", "imageidclassid", "imagelabel"];
const CLASS: &[&str] = &["classid", "class", "classname", "categoryid", "category", "label"];

/// Each image's name and drawing. `None` for a table without run lengths.
pub fn read(path: &Path) -> Result<Option<Vec<(String, Drawing)>>> {
    let Ok(table) = Table::read(path, |heading| RUNS.contains(&heading)) else { return Ok(None) };
    let holds_runs =
        |&column: &usize| table.rows.iter().any(|row| runs(row.cell(column)).is_ok_and(|runs| !runs.is_empty()));
    let Some(column) = RUNS.iter().filter_map(|heading| table.column(&[heading])).find(holds_runs) else {
        return Ok(None);
    };
    let image = table.column(IMAGE).context("it has run lengths, and no column named image or id")?;
    // Some tables have one column for both, as in `0002cc93b.jpg_1`.
    let (class, joined) = (table.column(CLASS), table.column(&IMAGE[IMAGE.len() - 2..]) == Some(image));
    let mut rows = Vec::new();
    for row in &table.rows {
        let (name, class) = match row.cell(image).trim().rsplit_once('_').filter(|_| joined) {
            Some(both) => both,
            None => (row.cell(image).trim(), class.map_or("", |class| row.cell(class).trim())),
        };
        rows.push((name, class, runs(row.cell(column)).with_context(|| format!("line {}", row.line))?));
    }
    let classes: BTreeSet<&str> = rows.iter().filter(|row| !row.2.is_empty()).map(|row| row.1).collect();
    let own_numbers: Option<Vec<i32>> =
        classes.iter().map(|class| Some(class.parse::<u16>().ok().filter(|&own| own > 0)?.into())).collect();
    let values: BTreeMap<&str, i32> =
        classes.iter().copied().zip(own_numbers.unwrap_or_else(|| (1..).take(classes.len()).collect())).collect();
    let mut drawings = BTreeMap::<String, Drawing>::new();
    for (name, class, runs) in rows {
        let objects = &mut drawings.entry(name.into()).or_default().objects;
        objects.extend((!runs.is_empty()).then(|| Object {
            name: class.into(),
            value: values[class],
            shape: Shape::Runs(runs),
        }));
    }
    Ok(Some(drawings.into_iter().collect()))
}

fn runs(cell: &str) -> Result<Vec<[usize; 2]>> {
    if ["-1", "nan", "na"].contains(&cell.trim().to_lowercase().as_str()) {
        return Ok(Vec::new());
    }
    let numbers: Vec<usize> = cell
        .split_whitespace()
        .map(str::parse)
        .collect::<Result<_, _>>()
        .context("its run lengths are not whole numbers")?;
    let (runs, odd) = numbers.as_chunks::<2>();
    ensure!(odd.is_empty(), "its last run has no length; a spreadsheet may have cut the cell short");
    let in_order = runs.windows(2).all(|pair| pair[0][0].saturating_add(pair[0][1]) <= pair[1][0]);
    ensure!(
        in_order && runs.iter().all(|run| run[0] > 0),
        "its runs do not start at 1 or later and follow each other. Those that count from 0, or from the run before, \
         cannot be read; save the masks as PNG"
    );
    Ok(runs.iter().map(|&[start, length]| [start - 1, length]).collect())
}
