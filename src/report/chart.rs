//! Charts as SVG that stands by itself: its text takes the page's colour, and is black in a file of its own.

use maud::{Markup, html};

use crate::metrics::{Agreement, deviation, mean};

const WIDTH: f64 = 400.0;
const HEIGHT: f64 = 260.0;
const LEFT: f64 = 66.0;
const RIGHT: f64 = WIDTH - 20.0;
const TOP: f64 = 44.0;
const BOTTOM: f64 = HEIGHT - 36.0;
/// Okabe and Ito's colours, which colour-blind readers can tell apart.
const COLOURS: [&str; 6] = ["#2b7bd6", "#e07b00", "#009e73", "#cc79a7", "#56b4e9", "#999999"];
/// A chart shows no more points than this, so that its size has a bound.
const MOST_POINTS: usize = 500;

/// A named curve of (step, value) points.
pub struct Series {
    pub name: String,
    pub points: Vec<(f64, f64)>,
}

/// A range with round ends, and round ticks within it.
struct Axis {
    first: f64,
    step: f64,
    steps: usize,
}

impl Axis {
    fn around(values: impl Iterator<Item = f64> + Clone, least_step: f64) -> Self {
        let (low, high) = (values.clone().fold(f64::INFINITY, f64::min), values.fold(f64::NEG_INFINITY, f64::max));
        let rough = ((high - low) / 5.0).max(least_step);
        let decade = 10f64.powf(rough.log10().floor());
        let step = decade * [1.0, 2.0, 5.0].into_iter().find(|factor| factor * decade >= rough).unwrap_or(10.0);
        let first = (low / step).floor() * step;
        Self { first, step, steps: (((high - first) / step).ceil() as usize).max(1) }
    }

    /// Where `value` falls between the positions `from` and `to`, to a tenth of a pixel.
    fn place(&self, value: f64, from: f64, to: f64) -> f64 {
        let fraction = (value - self.first) / (self.step * self.steps as f64);
        (10.0 * (from + fraction * (to - from))).round() / 10.0
    }

    fn ticks(&self) -> impl Iterator<Item = (f64, String)> {
        let decimals = (-self.step.log10().floor()).max(0.0) as usize;
        let label = move |at: f64| {
            if self.step >= 1e4 && at != 0.0 { format!("{}k", at / 1e3) } else { format!("{at:.decimals$}") }
        };
        (0..=self.steps).map(|i| self.first + i as f64 * self.step).map(move |at| (at, label(at)))
    }
}

/// The axes of a chart.
struct Plot {
    across: Axis,
    up: Axis,
}

impl Plot {
    fn x(&self, value: f64) -> f64 {
        self.across.place(value, LEFT, RIGHT)
    }

    fn y(&self, value: f64) -> f64 {
        self.up.place(value, BOTTOM, TOP)
    }

    /// The chart with `marks` on it. `legend` is the text of the line under its title.
    fn draw(&self, title: &str, legend: Markup, [across, up]: [&str; 2], marks: Markup) -> Markup {
        let title: String = title.chars().filter(|c| !c.is_control()).take(56).collect();
        html! {
            svg xmlns="http://www.w3.org/2000/svg" viewBox={ "0 0 " (WIDTH) " " (HEIGHT) } role="img" aria-label=(title)
                font-family="sans-serif" font-size="11" fill="currentColor" {
                text x="2" y="14" font-size="13" font-weight="bold" { (title) }
                text x="2" y="30" { (legend) }
                @for (value, label) in self.up.ticks() {
                    line x1=(LEFT) x2=(RIGHT) y1=(self.y(value)) y2=(self.y(value)) stroke="currentColor" opacity="0.15" {}
                    text x=(LEFT - 6.0) y=(self.y(value) + 4.0) text-anchor="end" { (label) }
                }
                @for (value, label) in self.across.ticks() {
                    text x=(self.x(value)) y=(BOTTOM + 16.0) text-anchor="middle" { (label) }
                }
                text x=((LEFT + RIGHT) / 2.0) y=(HEIGHT - 4.0) text-anchor="middle" { (across) }
                text transform={ "translate(12 " ((TOP + BOTTOM) / 2.0) ") rotate(-90)" } text-anchor="middle" { (up) }
                (marks)
            }
        }
    }
}

/// Evenly spread over `points`, with the first and the last.
fn thinned<T: Copy>(points: &[T]) -> impl Iterator<Item = T> {
    let count = points.len().min(MOST_POINTS);
    (0..count).map(move |at| points[at * (points.len() - 1) / (count - 1).max(1)])
}

/// The curves of those of `series` that have points, if any has.
pub fn curves(title: &str, series: &[Series]) -> Option<Markup> {
    let series: Vec<&Series> = series.iter().filter(|series| !series.points.is_empty()).collect();
    let points = series.iter().flat_map(|series| &series.points);
    points.clone().next()?;
    let plot = Plot {
        across: Axis::around(points.clone().map(|point| point.0).chain([0.0]), 1.0),
        up: Axis::around(points.map(|point| point.1), 0.01),
    };
    let coloured = || series.iter().zip(COLOURS.iter().cycle());
    let legend = html! { @for (series, colour) in coloured() { tspan fill=(colour) { "● " } (series.name) " " } };
    let marks = html! {
        @for (Series { points, .. }, colour) in coloured() {
            polyline fill="none" stroke=(colour) stroke-width="1.75" stroke-linejoin="round"
                points={ @for (step, value) in thinned(points) { (plot.x(step)) "," (plot.y(value)) " " } } {}
            @for &(step, value) in points.iter().filter(|_| points.len() <= 50) {
                circle cx=(plot.x(step)) cy=(plot.y(value)) r="2.5" fill=(colour) {
                    title { "step " (step) ": " (format!("{value:.4}")) }
                }
            }
        }
    };
    Some(plot.draw(title, legend, ["step", ""], marks))
}

/// The distribution of Dice scores, if there are any.
pub fn histogram(title: &str, dice: &[f64], colour: &str) -> Option<Markup> {
    const BINS: usize = 20;
    let mut counts = [0usize; BINS];
    dice.iter().for_each(|dice| counts[((dice * BINS as f64) as usize).min(BINS - 1)] += 1);
    let plot = Plot {
        across: Axis::around([0.0, 1.0].into_iter(), 0.1),
        up: Axis::around(counts.iter().map(|&count| count as f64).chain([0.0]), 1.0),
    };
    let marks = html! {
        @for (bin, &count) in counts.iter().enumerate().filter(|(_, count)| **count > 0) {
            // One failure among thousands of cases must still show.
            @let top = plot.y(count as f64).min(BOTTOM - 2.0);
            rect x=(plot.x(bin as f64 / BINS as f64)) y=(top) width="14.5" height=(format!("{:.1}", BOTTOM - top)) fill=(colour) {
                title { (count) }
            }
        }
    };
    let spread = deviation(dice.iter().copied()).map(|spread| format!(" ± {spread:.3}")).unwrap_or_default();
    let legend = format!("mean {:.3}{spread}, n = {}", mean(dice.iter().copied())?, dice.len());
    Some(plot.draw(title, html! { (legend) }, ["Dice", "cases"], marks))
}

/// Bland and Altman's plot of true and predicted `volumes`. Among too many, those with the extreme errors stay.
pub fn bland_altman(title: &str, volumes: &[[f64; 2]], agreement: Agreement, colour: &str) -> Markup {
    let mut points: Vec<_> = volumes.iter().map(|[truth, found]| (truth.midpoint(*found), found - truth)).collect();
    points.sort_by(|a, b| a.1.total_cmp(&b.1));
    let Agreement { bias, limits: [low, high], unit } = agreement;
    let plot = Plot {
        across: Axis::around(points.iter().map(|point| point.0), 0.01),
        up: Axis::around(points.iter().map(|point| point.1).chain([low, high, 0.0]), 0.01),
    };
    let marks = html! {
        g fill=(colour) fill-opacity="0.65" {
            @for (size, error) in thinned(&points) { circle cx=(plot.x(size)) cy=(plot.y(error)) r="2.5" {} }
        }
        @for (level, dashes) in [(bias, "none"), (low, "5 4"), (high, "5 4")] {
            line x1=(LEFT) x2=(RIGHT) y1=(plot.y(level)) y2=(plot.y(level)) stroke="currentColor" stroke-dasharray=(dashes) {}
        }
    };
    let labels = [format!("mean of predicted and true ({unit})"), format!("predicted − true ({unit})")];
    plot.draw(title, html! { (agreement) }, labels.each_ref().map(String::as_str), marks)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ticks_are_round_and_span_the_values() {
        let labels = |values: &[f64], least| {
            Axis::around(values.iter().copied(), least).ticks().map(|(_, label)| label).collect::<Vec<_>>().join(" ")
        };
        assert_eq!(labels(&[0.13, 0.92], 0.01), "0.0 0.2 0.4 0.6 0.8 1.0");
        assert_eq!(labels(&[0.0, 200.0], 1.0), "0 50 100 150 200");
        assert_eq!(labels(&[0.0, 0.0], 0.01), "0.00 0.01");
        assert_eq!(labels(&[-30e3, 45e3], 0.01), "-40k -20k 0 20k 40k 60k");
    }
}
