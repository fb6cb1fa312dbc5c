//! Runs whose network, size and length are left to the planner.

use std::fs;

use crate::sandbox::{Sandbox, finish};

fn config(sandbox: &Sandbox, run: &str) -> toml::Table {
    sandbox.text(&format!("{run}/config.toml")).parse().unwrap()
}

#[test]
fn a_plan_comes_first_is_stored_whole_and_does_not_depend_on_the_threads() {
    let sandbox = Sandbox::with_data();
    let printed = sandbox.run("train data --out run --steps 40 --device cpu");
    let topics = ["plan       D2HU-Net", "\nexpected   about ", "\ncases ", "\ntime ", "step 40/40"];
    let places =
        topics.map(|topic| printed.err.find(topic).unwrap_or_else(|| panic!("no {topic:?} in\n{}", printed.err)));
    assert!(places.is_sorted(), "{}", printed.err);
    let stored = config(&sandbox, "run");
    for key in ["width", "max-width", "levels", "stride", "experts", "size", "fit", "batch", "steps", "test-mirror"] {
        assert!(stored.contains_key(key), "{key}");
    }
    assert_eq!(sandbox.column("run", "step"), Vec::from_iter((1..=20).map(|row| (2 * row).to_string())));
    assert!(!sandbox.column("run", "val_dice").contains(&String::new()));
    assert_eq!(sandbox.column("run", "rate")[19], "0.0");
    let [best, last] = ["best", "last"].map(|name| sandbox.checkpoint(&format!("run/{name}.safetensors")).arrays);
    assert!(best.iter().all(|(name, array)| last[name] == *array), "a finished schedule keeps its last weights");

    finish(sandbox.d2hu("train data --out again --steps 40 --device cpu").env("RAYON_NUM_THREADS", "5"), 0);
    assert!(sandbox.bytes("again/best.safetensors") == sandbox.bytes("run/best.safetensors"));
}

#[test]
fn flags_that_are_given_stay_and_a_maximum_width_names_the_papers_network() {
    let sandbox = Sandbox::with_data();
    sandbox
        .run("train data --out own --steps 1 --width 8 --levels 3 --stride 2 --size 24x16 --downsample 1.5 --batch 3");
    sandbox.run("train data --out named --steps 1 --max-width 32 --device cpu");
    for (run, expected) in [
        ("own", "width = 8\nlevels = 3\nstride = 2\nsize = '24x16'\nfit = 'patches'\ndownsample = 1.5\nbatch = 3"),
        ("named", "width = 32\nmax-width = 32\nlevels = 6\nstride = 1\nexperts = 8\ntest-mirror = false"),
    ] {
        let stored = config(&sandbox, run);
        for (key, value) in expected.parse::<toml::Table>().unwrap() {
            assert_eq!(stored[&key], value, "{key} of {run}");
        }
    }
}

#[test]
fn a_run_that_was_fitted_to_a_time_limit_is_repeated_by_its_config() {
    let sandbox = Sandbox::with_data();
    for (run, flags, weights) in [("one", "", "best.safetensors"), ("folds", "--folds 2", "fold-2/best.safetensors")] {
        let printed = sandbox.run(&format!("train data --out {run} --time-limit 3s --device cpu {flags}"));
        assert!(
            printed.err.contains("Finished") && !config(&sandbox, run).contains_key("time-limit"),
            "{}",
            printed.err
        );
        sandbox.run(&format!("train --config {run}/config.toml --out {run}-again"));
        assert!(
            sandbox.bytes(&format!("{run}/{weights}")) == sandbox.bytes(&format!("{run}-again/{weights}")),
            "{run}"
        );
    }
    sandbox.run("train --config folds/config.toml --fold 2 --out second");
    assert!(sandbox.bytes("second/best.safetensors") == sandbox.bytes("folds/fold-2/best.safetensors"));
    let before = sandbox.text("folds/config.toml");
    sandbox.refuses("train folds --resume --steps 1", 2, "cannot be less");
    assert!(sandbox.text("folds/config.toml") == before && sandbox.path("folds/test.json").exists());
    sandbox.run("train one --resume --time-limit 3s");
    assert!(!config(&sandbox, "one").contains_key("time-limit"));

    // A finished run can be made longer, and another length drops the pacing.
    let steps = config(&sandbox, "one")["steps"].as_integer().unwrap() + 3;
    sandbox.run(&format!("train one --resume --steps {steps}"));
    assert!(!config(&sandbox, "one").contains_key("pacing"));
    assert_eq!(sandbox.column("one", "step").last(), Some(&steps.to_string()));
}

#[test]
fn predict_gives_the_masks_that_were_tested_with_mirrored_views_or_from_coarse_patches() {
    let sandbox = Sandbox::new();
    sandbox.write_dataset("data", [90, 70], &[255]);
    for (run, flags) in [("whole", "--fit resize"), ("patches", "--downsample 2 --size 24")] {
        sandbox
            .run(&format!("train data --out {run} --steps 120 --rate 0.01 --width 8 --batch 4 --device cpu {flags}"));
        sandbox.run(&format!("predict {run} data/images --out {run}-masks --probabilities --device cpu"));
        let tested = sandbox.json(&format!("{run}/test.json"));
        let all = sandbox.run_json(&format!("eval {run}-masks data/masks --json --probabilities"));
        assert!(tested["cases"].as_array().unwrap().iter().all(|row| all["cases"].as_array().unwrap().contains(row)));
        assert!(all["mean"]["dice"].as_f64().unwrap() > 0.8, "{run}: {}", all["mean"]);
    }
    let maps = ["--mirror", "--no-mirror"].map(|flag| {
        sandbox.run(&format!("predict whole data/images --out m{flag} --probabilities --device cpu {flag}"));
        sandbox.bytes(&format!("m{flag}/probabilities/255/case00.png"))
    });
    assert_eq!(maps.map(|map| map == sandbox.bytes("whole-masks/probabilities/255/case00.png")), [true, false]);
}

#[test]
fn validation_cases_without_a_lesion_choose_no_weights() {
    let sandbox = Sandbox::with_data();
    let side = |case: usize| ["val", "test", "train", "train", "train", "train"][case / 2];
    let rows: String = (0..12).map(|n| format!("images/case{n:02}.png,masks/case{n:02}.png,{}\n", side(n))).collect();
    fs::write(sandbox.path("data/list.csv"), format!("image,mask,split\n{rows}")).unwrap();
    for case in 0..2 {
        image::GrayImage::new(64, 64).save(sandbox.path(&format!("data/masks/case{case:02}.png"))).unwrap();
    }
    sandbox.run("train data --out run --steps 20 --keep best --width 8 --device cpu");
    assert!(sandbox.column("run", "val_dice").iter().all(String::is_empty));
    assert_eq!(sandbox.checkpoint("run/best.safetensors").header.step, 20);
}
