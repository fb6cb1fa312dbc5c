//! `report.html`: one offline page with a run's curves, scores, example cases and settings.
//!
//! Every piece of text goes through maud's escaping, and the page's policy forbids scripts and outside requests.

mod chart;

pub use chart::Series;

use base64::prelude::{BASE64_STANDARD, Engine};
use maud::{DOCTYPE, Markup, PreEscaped, html};

use crate::metrics::{COLUMNS, Evaluation};

/// The colours of the outlines in an [`Example`], which colour-blind readers can tell apart.
pub const TRUTH_COLOUR: [u8; 3] = [0, 200, 255];
pub const PREDICTION_COLOUR: [u8; 3] = [255, 200, 0];

/// One case with the truth and the prediction outlined.
pub struct Example {
    /// "Best", "Median" or "Worst".
    pub rank: &'static str,
    pub name: String,
    pub dice: f64,
    pub png: Vec<u8>,
}

/// How some weights did on one split.
pub struct Results {
    /// "Test" or "Validation".
    pub split: &'static str,
    /// Completes "scored with ...".
    pub weights: String,
    pub evaluation: Evaluation,
    pub examples: Vec<Example>,
}

/// What the page shows.
pub struct Report<'a> {
    pub title: &'a str,
    pub status: &'a str,
    pub facts: &'a [(&'static str, String)],
    pub charts: Vec<(&'static str, Vec<Series>)>,
    pub results: Option<&'a Results>,
    /// The text of `config.toml`.
    pub config: &'a str,
}

impl Report<'_> {
    pub fn to_html(&self) -> String {
        let body = html! {
            p { (self.status) }
            dl { @for (name, value) in self.facts { dt { (name) } dd { (value) } } }
            .row { @for (title, series) in &self.charts { (chart::chart(title, series)) } }
            @if let Some(results) = self.results { (scores(results)) (examples(results)) }
            h2 { "Settings" }
            p { "To repeat this run: " code { "d2hu train --config config.toml" } }
            pre { (self.config) }
        };
        page(self.title, body)
    }
}

/// A whole offline page around `body`.
pub fn page(title: &str, body: Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy"
                    content="default-src 'none'; img-src data:; style-src 'unsafe-inline'";
                title { (title) }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body {
                h1 { (title) }
                (body)
                p.faint { "d2hu " (env!("CARGO_PKG_VERSION")) ". For research: this is not a medical device." }
            }
        }
    };
    page.into_string()
}

/// What the colours of the outlines mean.
pub fn outline_key() -> Markup {
    let key = |name, [r, g, b]: [u8; 3]| html! { span.key style=(format!("--series: rgb({r} {g} {b})")) { (name) } };
    html! { small { (key("truth", TRUTH_COLOUR)) (key("prediction", PREDICTION_COLOUR)) } }
}

/// The picture of the case `name`, inside the page.
pub fn outlines(png: &[u8], name: &str) -> Markup {
    html! { img src={ "data:image/png;base64," (BASE64_STANDARD.encode(png)) } alt={ "Outlines on " (name) }; }
}

fn scores(Results { split, weights, evaluation, .. }: &Results) -> Markup {
    html! {
        h2 { (split) " scores" }
        p.faint {
            (evaluation.case_count) " cases at their own resolution, with " (weights) ". "
            "Each cell has the mean, its standard deviation and its 95% interval. "
            "Structures: " (evaluation.overall.counts()) "."
        }
        .scroll {
            table {
                tr {
                    th { "Class" }
                    @for column in &COLUMNS { th { (column.heading(evaluation.unit)) } }
                }
                @for (name, summary) in evaluation.summaries() {
                    tr {
                        th title=(summary.counts()) { (name) small { "pooled Dice " (COLUMNS[0].show(summary.pooled_dice)) } }
                        @for (index, column) in COLUMNS.iter().enumerate() {
                            td {
                                (column.show(summary.mean.to_array()[index]))
                                @if let Some(std) = summary.std.to_array()[index] { small { "± " (column.show(Some(std))) } }
                                @if let Some(ends) = summary.ci95.to_array()[index] { small { (column.show_range(ends)) } }
                            }
                        }
                    }
                }
            }
        }
    }
}

fn examples(results: &Results) -> Markup {
    html! {
        h2 { (results.split) " cases" (outline_key()) }
        .row {
            @for Example { rank, name, dice, png } in &results.examples {
                figure {
                    (outlines(png, name))
                    figcaption { b { (rank) } ", Dice " (format!("{dice:.4}")) br; span.faint { (name) } }
                }
            }
        }
    }
}
