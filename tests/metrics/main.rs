//! The metrics against SciPy (see expected.py) and against hand calculations.

use std::collections::BTreeMap;

use d2hu::data::IGNORED;
use d2hu::metrics::{CaseScores, ClassName, Evaluation, Lattice, score};
use serde::Deserialize;

#[derive(Deserialize)]
struct Expected {
    shape: [usize; 3],
    spacing: [f64; 3],
    tolerance: f64,
    classes: Vec<BTreeMap<String, f64>>,
}

/// The same as `labels` in expected.py.
fn labels([depth, height, width]: [usize; 3], shift: i64) -> Vec<u8> {
    let label = |index: usize| {
        let [z, y, x] = [index / (height * width), index / width % height, index % width].map(|i| i as i64);
        let band = (4 * (z - 5).pow(2) + (y - 15 - shift).pow(2) + (x - 11 - 2 * shift).pow(2)) / (90 + 7 * shift);
        match (31 * z + 17 * y + 7 * x * x + shift) % 97 {
            0 => x % 3 + 1,
            _ if band <= 3 => band,
            _ => 0,
        }
    };
    (0..depth * height * width).map(|index| label(index) as u8).collect()
}

#[test]
fn every_metric_agrees_with_scipy() {
    let cases: Vec<Expected> = serde_json::from_str(include_str!("expected.json")).unwrap();
    assert_eq!(cases.len(), 3);
    for Expected { shape, spacing, tolerance, classes } in cases {
        let scores = score(&labels(shape, 2), &labels(shape, 0), Lattice { shape, spacing }, 3, tolerance);
        for (scores, expected) in scores.into_iter().zip(classes) {
            let found = serde_json::to_value(scores.unwrap().metrics).unwrap();
            for (name, expected) in expected {
                let found = found[&name].as_f64().unwrap();
                assert!((found - expected).abs() < 1e-9, "{name} on {shape:?} is {found}, not {expected}");
            }
        }
    }
}

/// A row of pixels 0.5 mm apart.
fn case(name: &str, predicted: &[u8], truth: &[u8], classes: usize) -> CaseScores {
    let lattice = Lattice { shape: [1, 1, truth.len()], spacing: [9.0, 9.0, 0.5] };
    CaseScores { name: name.into(), unit: "mm", classes: score(predicted, truth, lattice, classes, 1.0) }
}

fn evaluate(cases: &[CaseScores]) -> Evaluation {
    let class = |value: usize| ClassName { value: value.into(), name: format!("@organ {value}") };
    Evaluation::new(cases, &(1..=cases[0].classes.len()).map(class).collect::<Vec<_>>(), 1.0)
}

#[test]
fn missed_and_invented_structures_count_against_the_mean_and_absent_ones_are_left_out() {
    let all = evaluate(&[case("a", &[1, 1, 0, 0, 0, 3], &[1, 1, 0, 2, 0, 0], 4)]);
    let overall = &all.overall;
    assert_eq!([overall.scored, overall.missed, overall.invented, overall.absent], [3, 1, 1, 1]);
    assert_eq!(overall.mean.dice, Some(1.0 / 3.0));
    assert_eq!(overall.mean.hd95, Some(2.0));
    let [missed, invented] = [1, 2].map(|row| all.cases[row].scores.metrics);
    assert_eq!([missed.assd, missed.mssd, invented.assd, invented.hd95], [Some(3.0); 4]);
    assert_eq!([missed.precision, missed.surface_dice, invented.recall, invented.iou], [Some(0.0); 4]);
    assert_eq!([missed.ravd, invented.ravd], [Some(-1.0), None]);
    assert_eq!(all.classes[3].summary.mean.dice, None);
}

#[test]
fn ignored_pixels_count_for_nothing() {
    let scores = case("a", &[1, 1, 1, 1, 2], &[1, 1, IGNORED, IGNORED, IGNORED], 2).classes;
    assert_eq!((scores[0].unwrap().metrics.dice, scores[0].unwrap().metrics.mssd), (Some(1.0), Some(0.0)));
    assert!(scores[1].is_none());
}

#[test]
fn the_summary_matches_a_hand_calculation() {
    let cases = [case("a", &[1, 1, 1, 0], &[1, 0, 0, 0], 1), case("b", &[1, 0, 0, 0], &[1, 1, 0, 0], 1)];
    let summary = evaluate(&cases).overall;
    let near = |found: Option<f64>, expected: f64| assert!((found.unwrap() - expected).abs() < 1e-12, "{found:?}");
    near(summary.mean.dice, (1.0 / 2.0 + 2.0 / 3.0) / 2.0);
    near(summary.std.dice, (1.0 / 6.0) / 2f64.sqrt());
    near(summary.pooled_dice, 4.0 / 7.0);
    near(summary.mean.ravd, (2.0 - 0.5) / 2.0);
    near(summary.mean.abs_ravd, (2.0 + 0.5) / 2.0);
    assert_eq!(summary.ci95.dice, Some([1.0 / 2.0, 2.0 / 3.0]));
}

#[test]
fn the_bootstrap_interval_is_the_binomial_one() {
    // The mean of 100 draws from 50 zeros and 50 ones is Binomial(100, 1/2) / 100: its interval is 0.40 to 0.60.
    let cases: Vec<_> = (0..100).map(|index| case("", &[index % 2, 0], &[1, 0], 1)).collect();
    let [low, high] = evaluate(&cases).overall.ci95.dice.unwrap();
    assert!((low - 0.40).abs() < 0.011 && (high - 0.60).abs() < 0.011, "{low} to {high}");
}

#[test]
fn names_stay_text_in_csv() {
    let csv = evaluate(&[case("=1+1,\"x\"", &[1, 0], &[1, 1], 1)]).to_csv().unwrap();
    let record = csv::Reader::from_reader(csv.as_slice()).records().next().unwrap().unwrap();
    assert_eq!([&record[0], &record[1], &record[2], &record[5]], ["'=1+1,\"x\"", "1", "'@organ 1", "-0.5"]);
}
