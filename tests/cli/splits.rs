//! What a run does about its split: with `--init`, on resuming, and in its scores.

use std::fs;

use crate::sandbox::{Sandbox, TINY};

fn tested(sandbox: &Sandbox, run: &str) -> Vec<String> {
    let split = sandbox.text(&format!("{run}/split.csv"));
    split.lines().filter(|line| line.ends_with(",test")).map(str::to_owned).collect()
}

#[test]
fn fine_tuning_tests_on_no_case_that_the_weights_have_seen() {
    let sandbox = Sandbox::with_data();
    sandbox.run(&format!("train data --out first {TINY} --steps 1"));
    fs::copy(sandbox.path("first/best.safetensors"), sandbox.path("moved.safetensors")).unwrap();
    sandbox.run("train data --out second --init moved.safetensors --seed 1 --steps 1 --batch 2");
    // Runs of earlier releases have their split alone.
    fs::remove_file(sandbox.path("first/seen.json")).unwrap();
    let mut older = sandbox.checkpoint("first/best.safetensors");
    older.header.seen = None;
    older.write(&sandbox.path("first/best.safetensors")).unwrap();
    sandbox.run("train data --out third --init first --seed 2 --steps 1 --batch 2");
    assert!(["second", "third"].iter().all(|run| tested(&sandbox, run) == tested(&sandbox, "first")));

    let swapped = sandbox.text("first/split.csv").replacen(",train", ",test", 1);
    fs::write(sandbox.path("swapped.csv"), swapped).unwrap();
    sandbox.refuses("train data --out fourth --init second --split swapped.csv", 1, "on 1 of the test cases");
}

#[test]
fn scores_are_given_without_near_frames_and_a_stored_split_is_never_refused() {
    let sandbox = Sandbox::with_data();
    let first = image::open(sandbox.path("data/images/case00.png")).unwrap().into_rgb8();
    let panned = image::RgbImage::from_fn(64, 64, |x, y| first[((x + 2).min(63), y)]);
    panned.save(sandbox.path("data/images/case11.png")).unwrap();
    fs::write(sandbox.path("data/test.csv"), "image\ncase10\ncase11\n").unwrap();
    fs::write(sandbox.path("data/val.csv"), "image\ncase09\n").unwrap();
    sandbox.run(&format!("train data --out run {TINY} --steps 1"));
    let scores = sandbox.json("run/test.json");
    assert_eq!(scores["near_training"], serde_json::json!(["case11"]));
    assert_eq!(scores["without_near_training"]["case_count"], 1);
    assert_eq!(scores["without_near_training"]["mean"]["dice"], scores["cases"][0]["dice"]);
    for text in [scores["notes"].to_string(), sandbox.text("run/report.html")] {
        assert!(text.contains("each file was taken as one patient") && text.contains("with them, and"), "{text}");
    }

    // The split now has a patient on two sides.
    let rows: String = (0..12).map(|case| format!("case{case:02},{}\n", case % 10)).collect();
    fs::write(sandbox.path("data/patients.csv"), format!("image,patient\n{rows}")).unwrap();
    sandbox.refuses(&format!("train data --out new {TINY} --steps 1"), 1, "leaks");
    sandbox.run("train run --resume");
}
