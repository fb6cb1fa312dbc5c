//! CSV files, as spreadsheets save and open them.

use std::borrow::Cow;
use std::path::Path;

use anyhow::{Context, Result};

use super::text::{read_text, simplified};

fn runs_as_formula(text: &str) -> bool {
    text.trim_start_matches('\'').starts_with(['=', '+', '-', '@', '\t', '\r'])
}

/// Puts an apostrophe before text that a spreadsheet would run as a formula.
pub fn csv_safe(text: &str) -> Cow<'_, str> {
    if runs_as_formula(text) { format!("'{text}").into() } else { text.into() }
}

/// Undoes [`csv_safe`].
pub fn csv_unsafe(cell: &str) -> &str {
    cell.strip_prefix('\'').filter(|text| runs_as_formula(text)).unwrap_or(cell)
}

pub(crate) struct Table {
    /// As they are written.
    pub headings: Vec<String>,
    pub rows: Vec<Row>,
}

pub(crate) struct Row {
    pub line: u64,
    cells: csv::StringRecord,
}

impl Row {
    pub fn cell(&self, column: usize) -> &str {
        csv_unsafe(self.cells.get(column).unwrap_or(""))
    }
}

impl Table {
    /// The header is the first row of several cells in which `is_heading` accepts one, [`simplified`]. Titles above it and
    /// empty rows are skipped. The separator is whichever of comma, semicolon and tab gives such a row.
    /// Failing that, the table has one column.
    pub fn read(path: &Path, is_heading: impl Fn(&str) -> bool) -> Result<Self> {
        let text = read_text(path)?;
        let parse = |separator: u8, columns: usize| -> Option<Self> {
            let mut reader = csv::ReaderBuilder::new();
            let reader = reader.has_headers(false).flexible(true).delimiter(separator).from_reader(text.as_bytes());
            let mut records =
                reader.into_records().flatten().filter(|cells| cells.iter().any(|cell| !cell.trim().is_empty()));
            let filled = |cells: &csv::StringRecord| cells.iter().filter(|cell| !cell.is_empty()).count();
            let header = records
                .find(|cells| filled(cells) >= columns && cells.iter().any(|cell| is_heading(&simplified(cell))))?;
            let row = |cells: csv::StringRecord| Row { line: cells.position().map_or(0, csv::Position::line), cells };
            let rows = records.filter(|cells| *cells != header).map(row).collect();
            Some(Self { headings: header.iter().map(|cell| cell.trim().to_owned()).collect(), rows })
        };
        let table = b",;\t".iter().find_map(|&separator| parse(separator, 2)).or_else(|| parse(b',', 1));
        table.context("it has no header row such as image,mask,split")
    }

    /// The first column in which every row passes `test`.
    pub fn column_where(&self, test: impl Fn(&str) -> bool) -> Option<usize> {
        (0..self.headings.len())
            .find(|&column| !self.rows.is_empty() && self.rows.iter().all(|row| test(row.cell(column))))
    }

    /// The column under the first of `names` that the table has.
    pub fn column(&self, names: &[&str]) -> Option<usize> {
        // A pattern such as `^([^_]+)` simplifies to nothing, and is not the unnamed index column that pandas writes.
        let mut names = names.iter().map(|name| simplified(name)).filter(|name| !name.is_empty());
        names.find_map(|name| self.headings.iter().position(|heading| simplified(heading) == name))
    }
}
