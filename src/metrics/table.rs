//! An evaluation as text and as CSV.

use std::collections::HashMap;
use std::fmt;

use anyhow::Result;

use super::{Agreement, CaseScores, ClassName, Evaluation, Scores, Summary};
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
pub const COLUMNS: [Column; 14] = [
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
    column("specificity", "Specificity", false),
    column("accuracy", "Accuracy", false),
    column("auc", "AUC", false),
    column("cl_dice", "clDice", false),
];
/// So many of [`COLUMNS`] come before `unit` in CSV, whose columns keep their places, and are in the table of cases.
const MAIN_COLUMNS: usize = 10;

pub(super) fn number_cell(value: Option<f64>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

impl ClassName {
    /// The CSV cells `name`, `class` and `class_name`.
    pub(super) fn cells(&self, case: &str) -> [String; 3] {
        let value = self.value.as_str().map_or_else(|| self.value.to_string().into(), csv_safe);
        [csv_safe(case), value, csv_safe(&self.name)].map(String::from)
    }
}

impl fmt::Display for Agreement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { bias, limits: [low, high], unit } = self;
        write!(f, "bias {bias:+.1} {unit}, 95% limits of agreement {low:+.1} to {high:+.1}")
    }
}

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
    /// The metrics to show, with their places in [`COLUMNS`]: all but those that were not computed.
    pub fn columns(&self) -> impl Iterator<Item = (usize, &'static Column)> + Clone {
        COLUMNS.iter().enumerate().filter(|&(index, _)| index < MAIN_COLUMNS || self.mean.to_array()[index].is_some())
    }

    /// For each metric: its heading, "mean ± deviation", and the 95% interval.
    fn lines(&self, unit: &str) -> impl Iterator<Item = [String; 3]> {
        self.columns().map(move |(index, column)| {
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
        let Self { scored, missed, misplaced, invented, absent, .. } = self;
        format!(
            "{scored} scored, of which {missed} missed, {misplaced} misplaced and {invented} invented; {absent} absent from both"
        )
    }

    /// The figures over the voxels of all cases together, with their titles.
    pub fn pooled(&self) -> impl Iterator<Item = (&'static str, Option<f64>)> {
        let auc = self.pooled_auc.map(|auc| ("AUC", Some(auc)));
        let (specificity, accuracy) = (("specificity", self.pooled_specificity), ("accuracy", self.pooled_accuracy));
        [("Dice", self.pooled_dice), ("recall", self.pooled_recall), specificity, accuracy].into_iter().chain(auc)
    }

    /// The figures of detection, with their titles.
    pub fn detection(&self) -> [(&'static str, String); 4] {
        let share = |part: usize, whole: usize, interval: Option<[f64; 2]>| {
            let interval = interval.map(|[low, high]| format!(", 95% interval {low:.2} to {high:.2}"));
            match whole {
                0 => "-".to_owned(),
                _ => format!("{part} of {whole} ({:.3}{})", part as f64 / whole as f64, interval.unwrap_or_default()),
            }
        };
        let (cases, lesions) = (self.by_case, self.by_lesion.counts);
        let rate = self.by_lesion.false_positives_per_case.unwrap_or(0.0);
        [
            ("Cases detected", share(cases.detected, cases.positives, cases.sensitivity_ci95)),
            ("Correct normals", share(cases.correct_normals, cases.normals, cases.specificity_ci95)),
            ("Lesions detected", share(lesions.detected, lesions.truth, None)),
            ("False lesions", format!("{} ({rate:.2} a case)", lesions.false_positives)),
        ]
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
            let pooled = summary.pooled().map(|(title, value)| format!("{title} {}", COLUMNS[0].show(value)));
            let pooled = ("Pooled", pooled.collect::<Vec<_>>().join(", "));
            let sizes = summary.volume_agreement.map(|agreement| ("Size", agreement.to_string()));
            for (title, text) in [pooled].into_iter().chain(summary.detection()).chain(sizes) {
                writeln!(f, "  {title:<18}{text}")?;
            }
            writeln!(f)?;
        }
        if !self.groups.is_empty() {
            writeln!(f, "{}", aligned(&self.group_table(), 1))?;
        }
        Ok(())
    }
}

/// Lines of cells in columns, of which the first `texts` are aligned left and the others right.
fn aligned(lines: &[Vec<String>], texts: usize) -> String {
    let widest = |index: usize| lines.iter().map(|cells| cells[index].chars().count()).max().unwrap_or(0);
    let widths: Vec<usize> = (0..lines[0].len()).map(widest).collect();
    let pad = |(index, cell): (usize, &String)| match index < texts {
        true => format!("{cell:<0$}", widths[index]),
        false => format!("{cell:>0$}", widths[index]),
    };
    lines.iter().map(|cells| cells.iter().enumerate().map(pad).collect::<Vec<_>>().join("  ") + "\n").collect()
}

impl Evaluation {
    /// Each structure with its case and class. A correct normal is there with every class, and no scores.
    pub fn rows(&self) -> impl Iterator<Item = (&CaseScores, &ClassName, Option<&Scores>)> {
        self.scores.iter().flat_map(|case| {
            let is_normal = case.dice().is_none();
            let own = case.classes.iter().zip(&self.classes).filter(move |(scores, _)| is_normal || scores.is_some());
            own.map(move |(scores, class)| (case, &class.class, scores.as_ref()))
        })
    }

    /// A line of headings, and one with the main figures of each group.
    pub fn group_table(&self) -> Vec<Vec<String>> {
        let by = format!("By {}", self.grouped_by.as_deref().unwrap_or("group"));
        let hd95 = COLUMNS[6].heading(self.unit);
        let headings = [&by, "Cases", "Dice", "95% interval", &hd95, "Detected", "Correct normals"].map(String::from);
        let lines = self.groups.iter().map(|group| {
            let Summary { mean, ci95, by_case, .. } = &group.overall;
            vec![
                group.name.clone(),
                group.cases.len().to_string(),
                COLUMNS[0].show(mean.dice),
                ci95.dice.map_or("-".into(), |ends| COLUMNS[0].show_range(ends)),
                COLUMNS[6].show(mean.hd95),
                format!("{} of {}", by_case.detected, by_case.positives),
                format!("{} of {}", by_case.correct_normals, by_case.normals),
            ]
        });
        [headings.to_vec()].into_iter().chain(lines).collect()
    }

    /// One aligned line for each of [`Evaluation::rows`], under a line of headings.
    pub fn case_table(&self) -> String {
        let columns = &COLUMNS[..MAIN_COLUMNS];
        let headings =
            ["Case", "Class"].map(String::from).into_iter().chain(columns.iter().map(|c| c.heading(self.unit)));
        let mut lines: Vec<Vec<String>> = vec![headings.collect()];
        for (case, class, scores) in self.rows() {
            let values = columns.iter().enumerate().map(|(index, column)| match scores {
                None if index == 0 => "normal".to_owned(),
                _ => column.show(scores.and_then(|own| own.metrics.to_array()[index])),
            });
            lines.push([case.name.clone(), class.name.clone()].into_iter().chain(values).collect());
        }
        aligned(&lines, 2)
    }

    /// One record for each of [`Evaluation::rows`].
    pub fn to_csv(&self) -> Result<Vec<u8>> {
        let groups: HashMap<&String, &str> =
            self.groups.iter().flat_map(|group| group.cases.iter().map(|case| (case, group.name.as_str()))).collect();
        let (mut csv, keys) = (csv::Writer::from_writer(Vec::new()), COLUMNS.map(|column| column.key));
        let (main, further) = keys.split_at(MAIN_COLUMNS);
        let volumes = ["true_volume", "predicted_volume", "volume_unit"];
        let rest = ["lesions", "lesions_detected", "false_positives", "group"];
        csv.write_record([&["name", "class", "class_name"], main, &["unit"], further, &volumes, &rest].concat())?;
        for (case, class, scores) in self.rows() {
            let metrics = scores.map_or([None; COLUMNS.len()], |own| own.metrics.to_array()).map(number_cell);
            let lesions = scores.map(|own| own.lesions).unwrap_or_default();
            let cells: [&[String]; 8] = [
                &class.cells(&case.name),
                &metrics[..MAIN_COLUMNS],
                &[case.unit.into()],
                &metrics[MAIN_COLUMNS..],
                &scores.map_or([0.0; 2], |own| case.volumes(own)).map(|volume| volume.to_string()),
                &[case.voxel.unit.into()],
                &[lesions.truth, lesions.detected, lesions.false_positives].map(|count| count.to_string()),
                &[csv_safe(groups.get(&case.name).unwrap_or(&"")).into()],
            ];
            csv.write_record(cells.concat())?;
        }
        Ok(csv.into_inner()?)
    }
}
