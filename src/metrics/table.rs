//! An evaluation as text and as CSV.

use std::fmt;

use anyhow::Result;

use super::{Evaluation, Summary};
use crate::data::csv_safe;

/// How a metric is named and printed.
pub struct Column {
    /// Its name in JSON and CSV.
    pub key: &'static str,
    title: &'static str,
    is_distance: bool,
}

const fn column(key: &'static str, title: &'static str, is_distance: bool) -> Column {
    Column { key, title, is_distance }
}

/// Every metric, in the order of [`super::Metrics::to_array`].
pub const COLUMNS: [Column; 10] = [
    column("dice", "Dice", false),
    column("iou", "IoU", false),
    column("ravd", "RAVD", false),
    column("abs_ravd", "|RAVD|", false),
    column("assd", "ASSD", true),
    column("mssd", "MSSD", true),
    column("hd95", "HD95", true),
    column("surface_dice", "Surface Dice", false),
    column("precision", "Precision", false),
    column("recall", "Recall", false),
];

impl Column {
    /// The title, with `unit` if this is a distance.
    pub fn heading(&self, unit: &str) -> String {
        if self.is_distance { format!("{} ({unit})", self.title) } else { self.title.to_owned() }
    }

    /// A value at this metric's precision, or a dash.
    pub fn show(&self, value: Option<f64>) -> String {
        value.map_or("-".to_owned(), |value| format!("{value:.*}", if self.is_distance { 2 } else { 4 }))
    }

    /// An interval at this metric's precision.
    pub fn show_range(&self, ends: [f64; 2]) -> String {
        ends.map(|end| self.show(Some(end))).join(" to ")
    }
}

impl Summary {
    /// For each metric: its heading, "mean ± deviation", and the 95% interval.
    fn lines(&self, unit: &str) -> impl Iterator<Item = [String; 3]> {
        COLUMNS.iter().enumerate().map(move |(index, column)| {
            let mut mean = column.show(self.mean.to_array()[index]);
            if let Some(deviation) = self.std.to_array()[index] {
                mean = format!("{mean} ± {}", column.show(Some(deviation)));
            }
            let ends = self.ci95.to_array()[index].map(|ends| column.show_range(ends));
            [column.heading(unit), mean, ends.unwrap_or("-".to_owned())]
        })
    }

    /// What was counted, in words.
    pub fn counts(&self) -> String {
        let Self { scored, missed, invented, absent, .. } = self;
        format!("{scored} scored, of which {missed} missed and {invented} invented; {absent} absent from both")
    }
}

impl fmt::Display for Evaluation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (name, summary) in self.summaries() {
            writeln!(f, "Scores for {name}: {}", summary.counts())?;
            writeln!(f, "  {:<16}{:>20}{:>22}", "", "mean ± sd", "95% interval")?;
            for [heading, mean, interval] in summary.lines(self.unit) {
                writeln!(f, "  {heading:<16}{mean:>20}{interval:>22}")?;
            }
            writeln!(f, "  {:<16}{:>20}\n", "Pooled Dice", COLUMNS[0].show(summary.pooled_dice))?;
        }
        Ok(())
    }
}

impl Evaluation {
    /// One aligned line for each case and class, under a line of headings.
    pub fn case_table(&self) -> String {
        let headings =
            ["Case", "Class"].map(String::from).into_iter().chain(COLUMNS.iter().map(|c| c.heading(self.unit)));
        let mut lines: Vec<Vec<String>> = vec![headings.collect()];
        for row in &self.cases {
            let values = COLUMNS.iter().zip(row.scores.metrics.to_array()).map(|(column, value)| column.show(value));
            lines.push([row.name.clone(), row.class.name.clone()].into_iter().chain(values).collect());
        }
        let widest = |index: usize| lines.iter().map(|cells| cells[index].chars().count()).max().unwrap_or(0);
        let widths: Vec<usize> = (0..lines[0].len()).map(widest).collect();
        let pad = |(index, cell): (usize, &String)| match index {
            0 | 1 => format!("{cell:<0$}", widths[index]),
            _ => format!("{cell:>0$}", widths[index]),
        };
        lines.iter().map(|cells| cells.iter().enumerate().map(pad).collect::<Vec<_>>().join("  ") + "\n").collect()
    }

    /// One record for each case and class.
    pub fn to_csv(&self) -> Result<Vec<u8>> {
        let mut csv = csv::Writer::from_writer(Vec::new());
        csv.write_record(["name", "class", "class_name"].into_iter().chain(COLUMNS.map(|c| c.key)).chain(["unit"]))?;
        for row in &self.cases {
            let value = row.class.value.as_str().map_or_else(|| row.class.value.to_string().into(), csv_safe);
            let numbers = row.scores.metrics.to_array().map(|value| value.map(|v| v.to_string()).unwrap_or_default());
            let names = [csv_safe(&row.name), value, csv_safe(&row.class.name)].map(String::from);
            csv.write_record(names.into_iter().chain(numbers).chain([row.unit.to_owned()]))?;
        }
        Ok(csv.into_inner()?)
    }
}
