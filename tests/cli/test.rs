use std::fs;

use serde_json::json;

use crate::sandbox::{Sandbox, TINY};

#[test]
fn a_test_knows_the_training_cases_and_gives_the_scores_of_train_and_of_eval() {
    let sandbox = Sandbox::with_data();
    sandbox.run(&format!("train data --out run {TINY} --epochs 4"));
    let (own, printed) = (sandbox.json("run/test.json"), sandbox.run("test run data --device cpu"));
    let (all, tested) = (sandbox.json("run/test-data/test.json"), own["case_count"].as_u64().unwrap());
    assert_eq!(json!([all["case_count"], all["near_training"].as_array().unwrap().len()]), json!([12, 12 - tested]));
    assert!(printed.err.contains("the run was trained on") && all["without_near_training"]["mean"] == own["mean"]);

    let unseen = sandbox.run_json("test run data --unseen --json --device cpu");
    assert!(unseen["cases"] == own["cases"] && own["mean"]["auc"].as_f64().unwrap() > 0.9, "{}", own["mean"]);
    // The masks of the first test have gone.
    let again = sandbox.run_json("eval run/test-data/test-masks data --subset --json");
    assert_eq!(json!([again["case_count"], again["mean"]["hd95"]]), json!([tested, own["mean"]["hd95"]]));
    for table in ["measurements.csv", "cases.csv"] {
        assert_eq!(sandbox.text(&format!("run/test-data/{table}")).lines().count() as u64, 1 + tested);
    }
    roxmltree::Document::parse(&sandbox.text("run/test-data/figures/test-bland-altman.svg")).unwrap();
    assert_eq!(sandbox.grey("run/test-data/figures/test-worst-01.png").width(), 448);
    sandbox.refuses("test run data --out data", 1, "choose another --out");
}

#[test]
fn results_inside_a_dataset_are_no_part_of_it() {
    let sandbox = Sandbox::with_data();
    for _ in 0..2 {
        let scores = sandbox.run_json("test fixture data --out data/scores --json");
        assert!(scores["case_count"] == 12 && scores["notes"][0].as_str().unwrap().contains("are not known"));
    }
    sandbox.refuses("test fixture data --unseen", 1, "leave out --unseen");
}

#[test]
fn other_data_is_read_by_the_runs_options_and_its_classes_meet_by_name() {
    let sandbox = Sandbox::new();
    let dataset = |folder: &str, values: [u8; 3], names: &str| {
        sandbox.write_dataset(folder, [64, 64], &values);
        fs::write(sandbox.path(&format!("{folder}/masks/label_names.txt")), names).unwrap();
    };
    dataset("data", [1, 2, 9], "\nliver\ntumour");
    dataset("swapped", [2, 1, 9], "\ntumour\nliver");
    dataset("other", [1, 2, 9], "\nliver\nspleen");
    sandbox.run(&format!("train data --out run {TINY} --epochs 4 --ignore 9"));
    let [own, swapped] = ["data", "swapped"].map(|data| sandbox.run_json(&format!("test run {data} --json")));
    assert!(own["classes"] == swapped["classes"] && own["mean"]["dice"].as_f64().unwrap() > 0.3, "{}", own["mean"]);
    sandbox.refuses("test run other", 1, "(spleen), and the model's classes are 1 (liver), 2 (tumour)");

    for case in 0..12 {
        let path = sandbox.path(&format!("swapped/images/case{case:02}.png"));
        image::open(&path).unwrap().to_rgb16().save(path).unwrap();
    }
    sandbox.refuses("test run swapped", 1, "bit depth");
    assert!(!sandbox.path("run/test-swapped/test.json").exists());
}

#[test]
fn post_processing_that_helps_on_validation_is_stored_and_used() {
    let sandbox = Sandbox::with_data();
    // The discs are drawn too large in the two training cases, so a higher threshold is better on the others.
    for case in ["00", "01"] {
        let path = sandbox.path(&format!("data/masks/case{case}.png"));
        let mut mask = image::imageops::blur(&image::open(&path).unwrap().into_luma8(), 2.0);
        mask.iter_mut().for_each(|value| *value = if *value > 10 { 255 } else { 0 });
        mask.save(path).unwrap();
    }
    let side = |case: usize| ["train", "val", "val", "val", "val", "test"][case / 2];
    let rows: String = (0..12).map(|case| format!("case{case:02},{}\n", side(case))).collect();
    fs::write(sandbox.path("data/split.csv"), format!("image,split\n{rows}")).unwrap();
    let dice = |run: &str, flags: &str| {
        sandbox.run(&format!("train data --out {run} {TINY} --steps 24 --rate 0.01 {flags}"));
        sandbox.json(&format!("{run}/test.json"))["mean"]["dice"].clone()
    };
    let (tuned, plain) = (dice("tuned", ""), dice("plain", "--postprocess false"));
    let chosen = sandbox.checkpoint("tuned/best.safetensors").header.postprocessing;
    assert!(chosen.threshold > 0.5 && tuned.as_f64() > plain.as_f64(), "{chosen}: {tuned} against {plain}");
    let tested =
        |flags: &str| sandbox.run_json(&format!("test tuned data --unseen --json {flags}"))["mean"]["dice"].clone();
    assert_eq!([tested(""), tested("--threshold 0.5")], [tuned.clone(), plain]);
    assert_eq!(sandbox.run_json("eval tuned/test-masks data --subset --json")["mean"]["dice"], tuned);
    let report = sandbox.text("tuned/report.html");
    for words in
        ["2 were used for training, 8 for validation", "24 steps in batches of 2", "as chosen on the validation"]
    {
        assert!(report.contains(words), "{words}");
    }
}

#[test]
fn folds_cover_every_case_or_keep_a_given_test_set() {
    let sandbox = Sandbox::with_data();
    sandbox.run(&format!("train data --out all {TINY} --epochs 1 --folds 2 --test-share 0"));
    sandbox.run("train all --resume --epochs 2");
    let (validation, again) =
        (sandbox.json("all/validation.json"), sandbox.run_json("eval all/out-of-fold/masks data --json"));
    assert!(validation["case_count"] == 12 && again["mean"]["dice"] == validation["mean"]["dice"]);
    let report = sandbox.text("all/report.html");
    assert!(
        report.contains("Out-of-fold scores") && report.contains("fold 2") && !sandbox.path("all/test.json").exists()
    );

    fs::write(
        sandbox.path("given.csv"),
        (0..12).fold("case,split".to_owned(), |rows, case| {
            format!("{rows}\ncase{case:02},{}", ["test", "train", "val", "train", "train", "train"][case % 6])
        }),
    )
    .unwrap();
    sandbox.run(&format!("train data --out given {TINY} --epochs 1 --folds 2 --split given.csv"));
    sandbox.run("train given --resume");
    let tested = sandbox.json("given/test.json");
    assert_eq!(
        json!([tested["cases"][0]["name"], tested["cases"][1]["name"], tested["case_count"]]),
        json!(["case00", "case06", 2])
    );
    assert_eq!(sandbox.json("given/validation.json")["case_count"], 10);
    sandbox.copy("given.csv", "data/split.csv");
    sandbox.refuses(&format!("train data --out none {TINY} --test-share 0"), 2, "--resplit");
}
