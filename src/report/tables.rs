//! The tables of an evaluation. Each has few enough columns for a narrow window, and a bounded number of rows.

use maud::{Markup, html};

use super::swatch;
use crate::metrics::{COLUMNS, CaseScores, Column, Evaluation, Scores, Summary};

/// `cases.csv` has the rest.
const MOST_ROWS: usize = 500;
const MOST_GROUPS: usize = 50;
/// The metrics of the second table. The first has the others.
const SHAPE: [&str; 6] = ["ravd", "abs_ravd", "assd", "mssd", "hd95", "surface_dice"];
const OF_EACH_CASE: [&str; 5] = ["dice", "precision", "recall", "assd", "hd95"];

/// A table with a row for each class, and one for all.
fn by_class(evaluation: &Evaluation, headings: Vec<String>, cells: impl Fn(&Summary) -> Markup) -> Markup {
    html! {
        table {
            thead { tr { th { "Class" } @for heading in headings { th { (heading) } } } }
            @for (index, (name, summary)) in evaluation.summaries().enumerate() {
                tr {
                    th title=(summary.counts()) {
                        @if let Some(own) = evaluation.classes.get(index) { (swatch(own.class.colour)) }
                        (name)
                    }
                    (cells(summary))
                }
            }
        }
    }
}

pub fn summaries(evaluation: &Evaluation) -> Markup {
    let table = |of_shape: bool| {
        let columns = || evaluation.overall.columns().filter(|(_, column)| SHAPE.contains(&column.key) == of_shape);
        let cell = |summary: &Summary, (index, column): (usize, &Column)| {
            html! {
                td {
                    (column.show(summary.mean.to_array()[index]))
                    @if let Some(std) = summary.std.to_array()[index] { small { "± " (column.show(Some(std))) } }
                    @if let Some(ends) = summary.ci95.to_array()[index] { small { (column.show_range(ends)) } }
                }
            }
        };
        let headings = columns().map(|(_, column)| column.heading(evaluation.unit)).collect();
        by_class(evaluation, headings, |summary| html! { @for column in columns() { (cell(summary, column)) } })
    };
    let pooled = evaluation.overall.pooled().map(|(title, _)| format!("Pooled {title}")).collect();
    let pooled = by_class(
        evaluation,
        pooled,
        |own| html! { @for (_, value) in own.pooled() { td { (COLUMNS[0].show(value)) } } },
    );
    html! { (table(false)) (table(true)) (pooled) }
}

pub fn detection(evaluation: &Evaluation) -> Markup {
    let headings = evaluation.overall.detection().map(|(title, _)| title.to_owned()).into();
    by_class(evaluation, headings, |summary| {
        html! {
            @for (_, text) in summary.detection() {
                @let (counts, shares) = text.split_once(" (").unwrap_or((&text, ""));
                td { (counts) small { (shares.trim_end_matches(')')) } }
            }
        }
    })
}

pub fn groups(evaluation: &Evaluation) -> Markup {
    let lines = evaluation.group_table();
    html! {
        table {
            thead { tr { @for heading in &lines[0] { th { (heading) } } } }
            @for cells in lines[1..].iter().take(MOST_GROUPS) {
                tr { th { (cells[0]) } @for cell in &cells[1..] { td { (cell) } } }
            }
        }
        @if evaluation.groups.len() > MOST_GROUPS {
            p.faint { "These are the first " (MOST_GROUPS) " of " (evaluation.groups.len()) " groups. The JSON file has them all." }
        }
    }
}

/// The cases from the lowest Dice up, and then the correct normals.
pub fn cases(evaluation: &Evaluation) -> Markup {
    let mut rows: Vec<_> = evaluation.rows().collect();
    let dice = |scores: Option<&Scores>| scores.and_then(|own| own.metrics.dice).unwrap_or(f64::INFINITY);
    rows.sort_by(|a, b| dice(a.2).total_cmp(&dice(b.2)));
    let columns = OF_EACH_CASE
        .map(|key| COLUMNS.iter().enumerate().find(|(_, column)| column.key == key).expect("it is a metric"));
    let (several, unit) = (evaluation.classes.len() > 1, evaluation.overall.volume_agreement.map(|own| own.unit));
    let sizes = |case: &CaseScores, scores: &Scores| {
        let own_unit = if unit.is_some() { String::new() } else { format!(" {}", case.voxel.unit) };
        case.volumes(scores).map(|size| format!("{size:.*}{own_unit}", usize::from(size.fract() != 0.0)))
    };
    html! {
        p.faint {
            "Click a heading to sort by it."
            @if rows.len() > MOST_ROWS { " These are the worst " (MOST_ROWS) " of " (rows.len()) " rows, and cases.csv has them all." }
        }
        .tall {
            table.sortable {
                thead {
                    tr {
                        th { button { "Case" } }
                        @if several { th { button { "Class" } } }
                        @for (_, column) in columns { th { button { (column.heading(evaluation.unit)) } } }
                        @for title in ["True", "Predicted"] {
                            th { button { (title) " size" @if let Some(unit) = unit { " (" (unit) ")" } } }
                        }
                        @for title in ["Missed lesions", "False lesions"] { th { button { (title) } } }
                    }
                }
                tbody {
                    @for &(case, class, scores) in rows.iter().take(MOST_ROWS) {
                        tr {
                            th { (case.name) }
                            @if several { td.text { (swatch(class.colour)) (class.name) } }
                            @if let Some(scores) = scores {
                                @for (index, column) in columns { td { (column.show(scores.metrics.to_array()[index])) } }
                                @for size in sizes(case, scores) { td { (size) } }
                                td { (scores.lesions.truth - scores.lesions.detected) }
                                td { (scores.lesions.false_positives) }
                            } @else {
                                td.faint colspan="9" { "correct normal" }
                            }
                        }
                    }
                }
            }
        }
    }
}
