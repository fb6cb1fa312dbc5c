//! The metrics against SciPy, scikit-learn and scikit-image (see expected.py) and against hand calculations.

mod report;

use std::collections::BTreeMap;

use d2hu::data::{Class, Classes, Grid, IGNORED, Label, Mask};
use d2hu::metrics::{CaseScores, ClassName, Evaluation, Measurement, ScoreOptions, Scorer};
use serde::Deserialize;
use serde_json::json;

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

fn numbered(count: usize) -> Classes {
    let class = |value| Class { value: Label::number(value).unwrap(), name: format!("@organ {value}"), colour: [0; 3] };
    Classes { background: Label::colour([0; 3]), foreground: (1..=count as i64).map(class).collect(), paletted: false }
}

fn mask(classes: Vec<u8>, [depth, height, width]: [usize; 3], [z, y, x]: [f64; 3]) -> Mask {
    Mask { grid: Grid::plain([width, height, depth]).with_spacing([x, y, z]), classes }
}

#[test]
fn every_metric_agrees_with_python() {
    let cases: Vec<Expected> = serde_json::from_str(include_str!("expected.json")).unwrap();
    assert_eq!(cases.len(), 3);
    for Expected { shape, spacing, tolerance, classes } in cases {
        let [predicted, truth] = [2, 0].map(|shift| mask(labels(shape, shift), shape, spacing));
        let scorer = Scorer::new(&numbered(3), ScoreOptions { tolerance, cl_dice: true });
        let mut scores = scorer.score("a", &predicted, &truth);
        for index in 0..3 {
            let level =
                |(at, &class): (usize, &u8)| 20000 * u16::from(class == index + 1) + (at * at % 41 * 1000) as u16;
            let probabilities: Vec<u16> = predicted.classes.iter().enumerate().map(level).collect();
            scorer.add_auc(&mut scores, index.into(), &probabilities, &truth);
        }
        let rows = scorer.finish(&[scores]).cases;
        let sizes = Measurement::all("a", &predicted, &ClassName::all(&numbered(3)));
        for (index, expected) in classes.into_iter().enumerate() {
            let (row, sizes) = (json!(rows[index]), json!(sizes[index]));
            for (name, expected) in expected {
                let found = row.pointer(&format!("/{name}")).unwrap_or(&sizes[&name]).as_f64().unwrap();
                assert!((found - expected).abs() < 1e-9, "{name} on {shape:?} is {found}, not {expected}");
            }
        }
    }
}

/// A row of pixels 0.5 mm apart.
fn case(name: &str, predicted: &[u8], truth: &[u8], classes: usize) -> CaseScores {
    let [predicted, truth] = [predicted, truth].map(|row| mask(row.to_vec(), [1, 1, row.len()], [9.0, 9.0, 0.5]));
    Scorer::new(&numbered(classes), ScoreOptions::default()).score(name, &predicted, &truth)
}

fn evaluate(cases: &[CaseScores]) -> Evaluation {
    Evaluation::new(cases, &ClassName::all(&numbered(cases[0].classes.len())), 1.0)
}

#[test]
fn detection_counts_overlaps_and_correct_normals_get_a_row() {
    let mut all = evaluate(&[
        case("found", &[1, 0, 0, 0, 1], &[1, 1, 0, 1, 0], 1),
        case("misplaced", &[1, 0, 0, 0, 0], &[0, 0, 1, 0, 0], 1),
        case("missed", &[0; 5], &[0, 0, 1, 0, 0], 1),
        case("alarm", &[1, 0, 1, 0, 0], &[0; 5], 1),
        case("normal", &[0; 5], &[0; 5], 1),
    ]);
    let summary = json!(all.overall);
    let (cases, lesions) = (&summary["by_case"], &summary["by_lesion"]);
    assert_eq!(json!([summary["missed"], summary["misplaced"], summary["invented"]]), json!([1, 1, 1]));
    assert_eq!(json!([cases["sensitivity"], cases["specificity"]]), json!([1.0 / 3.0, 0.5]));
    assert_eq!(
        json!([lesions["sensitivity"], lesions["precision"], lesions["false_positives_per_case"]]),
        json!([0.25, 0.2, 0.8])
    );
    assert_eq!(json!([summary["pooled_specificity"], summary["pooled_recall"]]), json!([0.8, 0.2]));
    // scipy.stats.binomtest(1, 3).proportion_ci(method="wilson")
    let [low, high] = all.overall.by_case.sensitivity_ci95.unwrap();
    assert!((low - 0.06149194472039621).abs() < 1e-12 && (high - 0.7923403991979522).abs() < 1e-12, "{low} {high}");
    // The errors are -1, 0, -1 and 2 pixels of 4.5 mm².
    let agreement = all.overall.volume_agreement.unwrap();
    assert!(agreement.bias == 0.0 && (agreement.limits[1] - 1.96 * 4.5 * 2f64.sqrt()).abs() < 1e-12);

    all.group_by("kind", ["ill", "ill", "ill", "well", "well"].map(String::from));
    assert_eq!(Vec::from_iter(all.groups.iter().map(|own| own.overall.mean.dice)), [Some(0.4 / 3.0), Some(0.0)]);
    let csv = String::from_utf8(all.to_csv().unwrap()).unwrap();
    assert!(
        all.correct_normals == ["normal"]
            && csv.ends_with("\nnormal,1,'@organ 1,,,,,,,,,,,mm,,,,,0,0,mm2,0,0,0,well\n"),
        "{csv}"
    );
}

#[test]
fn pooled_auc_ranks_the_voxels_of_all_cases_together_and_leaves_out_the_ignored() {
    let scorer = Scorer::new(&numbered(1), ScoreOptions::default());
    let cases = [([1, 0, IGNORED], [5, 1, 9]), ([0, 0, 0], [5, 7, 0])].map(|(truth, probabilities)| {
        let truth = mask(truth.to_vec(), [1, 1, 3], [1.0; 3]);
        let mut scores = scorer.score("", &mask(vec![0; 3], [1, 1, 3], [1.0; 3]), &truth);
        scorer.add_auc(&mut scores, 0, &probabilities, &truth);
        scores
    });
    let summary = scorer.finish(&cases).overall;
    assert_eq!((summary.mean.auc, summary.pooled_auc), (Some(1.0), Some(2.5 / 4.0)));
}

#[test]
fn the_voxels_of_a_tilted_series_are_measured_as_sheared() {
    let grid = Grid::plain([1, 1, 2]).with_affine([[0.5, 0.0, 0.0, 0.0], [0.0, 0.5, 3.0, 0.0], [0.0, 0.0, 4.0, 0.0]]);
    let sizes = Measurement::all("a", &Mask { grid, classes: vec![1, 1] }, &ClassName::all(&numbered(1)));
    assert!((sizes[0].volume_mm3.unwrap() - 2.0).abs() < 1e-12 && sizes[0].area_mm2.is_none());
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
