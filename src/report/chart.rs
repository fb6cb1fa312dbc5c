//! A line chart over steps, as inline SVG that takes its colours from the page.

use maud::{Markup, html};

const WIDTH: f64 = 400.0;
const HEIGHT: f64 = 230.0;
const LEFT: f64 = 48.0;
const RIGHT: f64 = WIDTH - 14.0;
const TOP: f64 = 10.0;
const BOTTOM: f64 = HEIGHT - 36.0;

/// A named curve of (step, value) points.
pub struct Series {
    pub name: &'static str,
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
        (0..=self.steps).map(|i| self.first + i as f64 * self.step).map(move |at| (at, format!("{at:.decimals$}")))
    }
}

/// The chart of those of `series` that have points, or nothing if none has.
pub fn chart(title: &str, series: &[Series]) -> Markup {
    let series: Vec<&Series> = series.iter().filter(|series| !series.points.is_empty()).collect();
    if series.is_empty() {
        return html! {};
    }
    let points = series.iter().flat_map(|series| &series.points);
    let along = Axis::around(points.clone().map(|point| point.0).chain([0.0]), 1.0);
    let values = Axis::around(points.map(|point| point.1), 0.01);
    let (x, y) = (|step| along.place(step, LEFT, RIGHT), |value| values.place(value, BOTTOM, TOP));
    html! {
        figure.chart {
            figcaption {
                b { (title) }
                @if series.len() > 1 {
                    @for (index, series) in series.iter().enumerate() { span class={ "key s" (index) } { (series.name) } }
                }
            }
            svg viewBox={ "0 0 " (WIDTH) " " (HEIGHT) } role="img" aria-label={ (title) " by step" } {
                @for (value, label) in values.ticks() {
                    line x1=(LEFT) x2=(RIGHT) y1=(y(value)) y2=(y(value)) {}
                    text x=(LEFT - 6.0) y=(y(value) + 4.0) text-anchor="end" { (label) }
                }
                @for (step, label) in along.ticks() {
                    text x=(x(step)) y=(BOTTOM + 16.0) text-anchor="middle" { (label) }
                }
                text x=((LEFT + RIGHT) / 2.0) y=(HEIGHT - 3.0) text-anchor="middle" { "step" }
                @for (index, Series { points, .. }) in series.iter().enumerate() {
                    g class={ "s" (index) } {
                        polyline points={ @for &(step, value) in points { (x(step)) "," (y(value)) " " } } {}
                        @if points.len() <= 50 {
                            @for &(step, value) in points {
                                circle cx=(x(step)) cy=(y(value)) r="2.5" {
                                    title { "step " (step) ": " (format!("{value:.4}")) }
                                }
                            }
                        }
                    }
                }
            }
        }
    }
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
    }
}
