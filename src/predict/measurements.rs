//! `measurements.csv`. Rows are appended as masks are written, so a call that is cut short loses none.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, ensure};

use crate::atomic;
use crate::metrics::Measurement;

pub const MEASUREMENTS: &str = "measurements.csv";

/// Each mask's rows, by its name.
type Rows = BTreeMap<String, Vec<Vec<String>>>;

pub struct MeasurementsFile {
    path: PathBuf,
    rows: Mutex<Rows>,
}

impl MeasurementsFile {
    /// Keeps the rows of earlier calls, whose masks are still in `folder`.
    pub fn open(folder: &Path) -> Result<Self> {
        let (path, mut rows) = (folder.join(MEASUREMENTS), Rows::new());
        if path.exists() {
            let bytes = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
            let mut csv = csv::Reader::from_reader(&bytes[..]);
            let is_ours = csv.headers().is_ok_and(|headings| headings == Measurement::HEADINGS[..]);
            ensure!(is_ours, "{} is not as d2hu wrote it; move it, or choose another --out", path.display());
            // A last row that was cut short has too few cells, and is dropped.
            for record in csv.records().flatten() {
                let own = rows.entry(record[0].to_owned()).or_default();
                own.retain(|earlier| earlier[1] != record[1]);
                own.push(record.iter().map(String::from).collect());
            }
        }
        Self::with_rows(path, rows)
    }

    /// Replaces any earlier file.
    pub fn create(folder: &Path) -> Result<Self> {
        Self::with_rows(folder.join(MEASUREMENTS), Rows::new())
    }

    fn with_rows(path: PathBuf, rows: Rows) -> Result<Self> {
        let file = Self { path, rows: Mutex::new(rows) };
        file.rewrite().map(|()| file)
    }

    /// Adds those of one mask, in place of any that an earlier mask of its name had.
    pub fn add(&self, measurements: &[Measurement]) -> Result<()> {
        let own: Vec<_> = measurements.iter().map(Measurement::cells).collect();
        let (text, mut rows) = (to_csv(&own)?, self.rows.lock().unwrap_or_else(PoisonError::into_inner));
        rows.extend(own.first().map(|row| row[0].clone()).map(|name| (name, own)));
        let appended = File::options().append(true).open(&self.path).and_then(|mut file| file.write_all(&text));
        appended.with_context(|| format!("cannot write {}", self.path.display()))
    }

    /// Writes the rows in the order of their names, and none that was replaced.
    pub fn rewrite(&self) -> Result<()> {
        let (headings, rows) = (
            Measurement::HEADINGS.map(String::from).to_vec(),
            self.rows.lock().unwrap_or_else(PoisonError::into_inner),
        );
        atomic::write(&self.path, to_csv([&headings].into_iter().chain(rows.values().flatten()))?)
    }
}

fn to_csv<'a>(rows: impl IntoIterator<Item = &'a Vec<String>>) -> Result<Vec<u8>> {
    let mut csv = csv::Writer::from_writer(Vec::new());
    rows.into_iter().try_for_each(|row| csv.write_record(row))?;
    Ok(csv.into_inner()?)
}
