//! `report.html`: one offline page with a run's curves, scores, worst cases and settings, and its figures as files.
//!
//! Every piece of text goes through maud's escaping. The page's policy forbids outside requests, and any script but the
//! one that sorts tables.

mod chart;
pub(crate) mod picture;
mod sheet;
mod tables;

pub use chart::Series;
pub use sheet::contact_sheet;

use base64::prelude::{BASE64_STANDARD, Engine};
use maud::{DOCTYPE, Markup, PreEscaped, html};
use sha2::{Digest, Sha256};

use crate::metrics::{ClassName, Evaluation};

const SCRIPT: &str = include_str!("sort.js");
/// With more classes than this, the charts are of all classes together.
const MOST_CHARTED_CLASSES: usize = 16;

/// One case with its truth and its prediction drawn on it.
pub struct Example {
    /// "worst-01" and on, or "best".
    pub rank: String,
    pub name: String,
    pub dice: f64,
    /// Whether the picture has three planes of a volume.
    pub is_wide: bool,
    pub png: Vec<u8>,
}

/// How some weights did on one split.
pub struct Results {
    /// "Test", "Validation" or "Out-of-fold".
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
    pub results: Vec<&'a Results>,
    /// A paragraph for a paper, or none.
    pub methods: &'a str,
    /// The text of `config.toml`, or none.
    pub config: &'a str,
}

impl Report<'_> {
    pub fn to_html(&self) -> String {
        let body = html! {
            p { (self.status) }
            dl { @for (name, value) in self.facts { dt { (name) } dd { (value) } } }
            .row { @for (_, svg) in self.curves() { (svg) } }
            @for results in &self.results { (results.to_markup()) }
            @if !self.methods.is_empty() { h2 { "Methods" } blockquote { (self.methods) } }
            @if !self.config.is_empty() {
                h2 { "Settings" }
                p { "To repeat this run: " code { "d2hu train --config config.toml" } }
                pre { (self.config) }
            }
        };
        page(self.title, body)
    }

    /// Each chart as SVG and each picture as PNG, with its file's name.
    pub fn figures(&self) -> Vec<(String, Vec<u8>)> {
        let mut files = Vec::from_iter(self.curves().map(svg_file));
        for results in self.results.iter() {
            let pictures = results.examples.iter().map(|own| (format!("{}.png", own.rank), own.png.clone()));
            let own = results.charts().into_iter().map(svg_file).chain(pictures);
            files.extend(own.map(|(name, bytes)| (format!("{}-{name}", results.split.to_lowercase()), bytes)));
        }
        files
    }

    fn curves(&self) -> impl Iterator<Item = (String, Markup)> {
        let named = |(title, series): &(&str, Vec<Series>)| {
            Some((title.to_lowercase().replace(' ', "-"), chart::curves(title, series)?))
        };
        self.charts.iter().filter_map(named)
    }
}

fn svg_file((name, svg): (String, Markup)) -> (String, Vec<u8>) {
    (format!("{name}.svg"), svg.into_string().into())
}

impl Results {
    fn to_markup(&self) -> Markup {
        let Self { split, weights, evaluation, examples } = self;
        html! {
            h2 { (split) " scores" }
            p.faint {
                (evaluation.case_count) " cases at their own resolution, with " (weights) ". "
                "Each cell has the mean, its standard deviation and its 95% interval. "
                "Pooled figures are over the voxels of all cases together. Structures: " (evaluation.overall.counts()) "."
            }
            (tables::summaries(evaluation))
            h3 { "Detection" }
            p.faint { "A structure or a lesion is detected if the prediction overlaps it. A lesion is a connected component." }
            (tables::detection(evaluation))
            @if !evaluation.groups.is_empty() { h3 { "Groups" } (tables::groups(evaluation)) }
            h3 { "Dice and size" }
            .row { @for (_, svg) in self.charts() { (svg) } }
            @if !examples.is_empty() {
                h3 { "The worst cases, each where it is most wrong" }
                p { (outline_key(evaluation.classes.iter().map(|own| &own.class))) }
                .gallery {
                    @for Example { rank, name, dice, is_wide, png } in examples {
                        figure.wide[*is_wide] {
                            (outlines(png, name))
                            figcaption { b { (rank) } ", Dice " (format!("{dice:.4}")) br; span.faint { (name) } }
                        }
                    }
                }
            }
            h3 { "All cases" }
            (tables::cases(evaluation))
        }
    }

    /// The distribution of Dice and the agreement of sizes, with the stem of each one's file.
    fn charts(&self) -> Vec<(String, Markup)> {
        let evaluation = &self.evaluation;
        let is_charted =
            |index: usize| (index < evaluation.classes.len()) == (evaluation.classes.len() <= MOST_CHARTED_CLASSES);
        let mut charts = Vec::new();
        for (index, (name, summary)) in evaluation.summaries().enumerate().filter(|(index, _)| is_charted(*index)) {
            let class = evaluation.classes.get(index).map(|own| &own.class);
            let own = || evaluation.cases.iter().filter(|row| class.is_none_or(|class| row.class.value == class.value));
            let (colour, stem) = match class.filter(|_| evaluation.classes.len() > 1) {
                Some(class) => (css(class.colour), format!("-{}", class.value.to_string().trim_matches(['"', '#']))),
                None => ("#2b7bd6".into(), String::new()),
            };
            let title = |what: &str| if stem.is_empty() { what.to_owned() } else { format!("{what}: {name}") };
            let dice = Vec::from_iter(own().filter_map(|row| row.scores.metrics.dice));
            charts.extend(chart::histogram(&title("Dice"), &dice, &colour).map(|svg| (format!("dice{stem}"), svg)));
            let volumes = Vec::from_iter(own().map(|row| [row.true_volume, row.predicted_volume]));
            let plot = |agreement| chart::bland_altman(&title("Bland-Altman"), &volumes, agreement, &colour);
            charts.extend(summary.volume_agreement.map(|agreement| (format!("bland-altman{stem}"), plot(agreement))));
        }
        charts
    }
}

/// A whole offline page around `body`.
pub fn page(title: &str, body: Markup) -> String {
    let script = BASE64_STANDARD.encode(Sha256::digest(SCRIPT));
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy"
                    content={ "default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'sha256-" (script) "'" };
                title { (title) }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body {
                h1 { (title) }
                (body)
                p.faint { "d2hu " (env!("CARGO_PKG_VERSION")) ". For research: this is not a medical device." }
                script { (PreEscaped(SCRIPT)) }
            }
        }
    };
    page.into_string()
}

fn css([red, green, blue]: [u8; 3]) -> String {
    format!("#{red:02x}{green:02x}{blue:02x}")
}

fn swatch(colour: [u8; 3]) -> Markup {
    html! { span.swatch style={ "background:" (css(colour)) } {} }
}

/// What the colours in the pictures of cases with these classes mean.
pub fn outline_key<'a>(classes: impl ExactSizeIterator<Item = &'a ClassName>) -> Markup {
    html! {
        @if classes.len() == 1 {
            span.key { (swatch(picture::TRUTH_COLOUR)) "truth, shaded" }
            span.key { (swatch(picture::PREDICTION_COLOUR)) "prediction, outlined" }
        } @else {
            span.key { "The truth is shaded, and the prediction outlined." } " "
            @for class in classes { span.key { (swatch(class.colour)) (class.name) } " " }
        }
    }
}

/// The picture of the case `name`, inside the page.
pub fn outlines(png: &[u8], name: &str) -> Markup {
    html! { img src={ "data:image/png;base64," (BASE64_STANDARD.encode(png)) } alt={ "Outlines on " (name) }; }
}
