use std::fs;

use crate::sandbox::{Sandbox, TINY, largest_difference};

#[test]
fn the_demo_learns_and_says_that_it_is_synthetic() {
    let sandbox = Sandbox::new();
    let printed = sandbox.run("train --demo");
    for topic in ["synthetic", "\ndevice ", "\nparameters 2,803,822", "\nmemory ", "\ntime ", "images/s", "val Dice"] {
        assert!(printed.err.contains(topic), "no {topic:?} in\n{}", printed.err);
    }
    let dice = sandbox.json("runs/demo/test.json")["mean"]["dice"].as_f64().unwrap();
    assert!(dice >= 0.85, "{dice}");
    assert!(printed.out.ends_with(&format!("test Dice {dice:.4}\n")), "{}", printed.out);
}

#[test]
fn the_test_scores_are_those_of_predict_and_eval_in_the_users_labels() {
    let sandbox = Sandbox::new();
    sandbox.write_dataset("data", [90, 70], &[5, 117]);
    sandbox.run(&format!("train data --out run {TINY} --size 64 --fit resize --epochs 20 --rate 0.01"));
    sandbox.run("predict run data/images --out masks --probabilities --device cpu");
    assert_eq!(sandbox.grey("masks/case00.png").dimensions(), (90, 70));
    let (tested, all) =
        (sandbox.json("run/test.json"), sandbox.run_json("eval masks data/masks --json --probabilities"));
    assert_eq!(tested["cases"].as_array().unwrap().len(), 4);
    assert!(tested["cases"].as_array().unwrap().iter().all(|row| all["cases"].as_array().unwrap().contains(row)));
    for (class, value) in all["classes"].as_array().unwrap().iter().zip([5, 117]) {
        assert!(class["class"] == value && class["mean"]["dice"].as_f64().unwrap() > 0.7, "{class}");
    }
}

#[test]
fn the_config_repeats_a_run_bit_for_bit_and_another_seed_does_not() {
    let sandbox = Sandbox::with_data();
    sandbox.run(&format!("train data {TINY} --epochs 2 --seed 7"));
    sandbox.run("train --config runs/data/config.toml");
    sandbox.run("train --config runs/data/config.toml --seed 8");
    let [first, again, other] =
        ["data", "data-2", "data-3"].map(|run| sandbox.bytes(&format!("runs/{run}/best.safetensors")));
    assert!(first == again && first != other);
}

#[test]
fn the_paper_recipe_is_the_papers() {
    let sandbox = Sandbox::with_data();
    sandbox.run(&format!("train data --out run {TINY} --recipe paper --size 64 --epochs 7"));
    let validated: Vec<bool> = sandbox.column("run", "val_dice").iter().map(|dice| !dice.is_empty()).collect();
    assert_eq!(validated, [false, false, false, false, true, false, true]);
    assert_eq!(sandbox.column("run", "rate"), ["0.0003"; 7]);
    assert!(sandbox.text("run/config.toml").contains("weight-decay = 0.0001\n"));

    sandbox.run("train data --out double --model double-unet-plus --backbone b0 --recipe paper --size 64 --epochs 1");
    for line in ["batch = 4\n", "rate = 0.0001\n", "schedule = \"plateau\"\n", "weight-decay = 0.0\n"] {
        assert!(sandbox.text("double/config.toml").contains(line), "{line}");
    }
    assert!(sandbox.column("double", "val_loss")[0].parse::<f64>().unwrap() > 0.0);
    assert_eq!(sandbox.text("double/split.csv").matches(",test").count(), 1);
}

#[test]
fn wrong_usage_has_status_2_and_leaves_nothing_behind() {
    let sandbox = Sandbox::with_data();
    for (arguments, words) in [
        ("", "--demo"),
        ("data --epochs 0", "--epochs"),
        ("data --rate nan", "--rate"),
        ("data --backbone b0", "--model double-unet-plus"),
        ("data --model double-unet-plus --width 64", "--backbone"),
        ("data --width 12", "multiple of 8"),
        ("data --levels 70", "from 3 to 6"),
        ("data --fit resize --downsample 2", "--fit patches"),
        ("data --stride 3", "1, 2 or 4"),
        ("data --downsample nan", "--downsample"),
        ("data --batch 5000", "batch size"),
        ("data --fold 2", "--folds"),
        ("data --time-limit soon", "--time-limit"),
        ("data --encoder-weights x", "--model double-unet-plus"),
        ("--resume", "no run to resume"),
    ] {
        sandbox.refuses(&format!("train --out run {arguments}"), 2, words);
        assert!(!sandbox.path("run").exists(), "{arguments}");
    }
    sandbox.refuses("train nowhere --out run", 1, "nowhere");
    sandbox.refuses("train data --out data/run", 1, "inside the dataset");
    fs::write(sandbox.path("typo.toml"), "epocs = 3").unwrap();
    sandbox.refuses("train data --config typo.toml", 1, "epocs");
}

#[test]
fn a_job_that_cannot_fit_is_refused_with_a_batch_that_would() {
    let sandbox = Sandbox::with_data();
    let message = sandbox.refuses(
        "train data --out run --model unet --max-width 512 --size 512 --batch 1024 --device cpu",
        1,
        "would fit",
    );
    assert!(message.contains("--batch ") && !sandbox.path("run").exists(), "{message}");
}

#[test]
fn no_folder_is_overwritten() {
    let sandbox = Sandbox::with_data();
    let before = sandbox.bytes("fixture/best.safetensors");
    sandbox.refuses(&format!("train data --out fixture {TINY}"), 1, "--resume");
    fs::write(sandbox.fresh("notes/report.html"), "mine").unwrap();
    for flag in ["", "--resume"] {
        sandbox.refuses(&format!("train data --out notes {TINY} {flag}"), 1, "not empty");
    }
    assert!(sandbox.bytes("fixture/best.safetensors") == before);
    assert_eq!(fs::read_dir(sandbox.path("notes")).unwrap().count(), 1);
}

#[test]
fn a_run_that_diverges_fails_and_keeps_finite_weights() {
    let sandbox = Sandbox::with_data();
    sandbox.refuses(
        &format!("train data --out run {TINY} --rate 1e30 --schedule constant --save-every 0s"),
        1,
        "lower --rate",
    );
    let last = sandbox.checkpoint("run/last.safetensors").arrays;
    assert!(last.values().flat_map(|array| &array.values).all(|value| value.is_finite()));
}

#[test]
fn patience_stops_a_run_that_has_stopped_improving() {
    let sandbox = Sandbox::with_data();
    let printed = sandbox.run(&format!("train data --out run {TINY} --rate 1e-12 --patience 2 --epochs 500"));
    assert!(printed.err.contains("lack of progress") && printed.out.contains("test Dice"));
    let dice: Vec<f64> = sandbox.column("run", "val_dice").iter().map(|dice| dice.parse().unwrap()).collect();
    let first_best = (0..dice.len()).rev().max_by(|&a, &b| dice[a].total_cmp(&dice[b])).unwrap();
    assert_eq!(dice.len(), first_best + 3, "{dice:?}");
}

#[test]
fn a_time_limit_ends_in_a_tested_model() {
    let sandbox = Sandbox::with_data();
    let printed = sandbox.run(&format!("train data --out cut {TINY} --epochs 1000000 --time-limit 1s"));
    assert!(printed.err.contains("at the time limit") && printed.out.contains("test Dice"));
    assert!(
        sandbox.run(&format!("train data --out fitted {TINY} --time-limit 1ms")).err.contains("after 2 of 2 steps")
    );
}

#[test]
fn fine_tuning_onto_other_classes_keeps_all_but_the_heads() {
    let sandbox = Sandbox::new();
    sandbox.write_dataset("data", [64, 64], &[1, 2]);
    sandbox.refuses("train data --out run --init fixture --model d2hu", 2, "U-Net");
    sandbox.run("train data --out run --init fixture --epochs 1 --rate 1e-9");
    let (old, new) =
        (sandbox.checkpoint("fixture/best.safetensors").arrays, sandbox.checkpoint("run/best.safetensors").arrays);
    for (name, array) in new.iter().filter(|(name, _)| !name.contains("running")) {
        if name.starts_with("heads.") {
            assert_eq!(array.shape[0], 2);
        } else {
            assert!(largest_difference(&array.values, &old[name].values) < 1e-6, "{name}");
        }
    }
    fs::remove_dir_all(sandbox.path("fixture")).unwrap();
    sandbox.run("train run --resume --epochs 2");
}

#[test]
fn folds_validate_each_case_once_and_predict_as_an_ensemble() {
    let sandbox = Sandbox::with_data();
    sandbox.run(&format!("train data --out run {TINY} --epochs 3 --folds 3"));
    let names = |file: &str| -> Vec<String> {
        sandbox.json(file)["cases"].as_array().unwrap().iter().map(|row| row["name"].to_string()).collect()
    };
    let mut all = [names("run/validation.json"), names("run/test.json")].concat();
    all.sort();
    assert_eq!(all, (0..12).map(|case| format!("\"case{case:02}\"")).collect::<Vec<_>>());

    assert_eq!(sandbox.run("predict run data/images --out masks").err.matches("best.safetensors").count(), 3);
    sandbox.run("export run --onnx model.onnx");
    // A fold can be trained by itself, as on another GPU, and a finished run resumes to the same scores.
    sandbox.run("train --config run/fold-2/config.toml --out second");
    assert!(sandbox.bytes("second/best.safetensors") == sandbox.bytes("run/fold-2/best.safetensors"));
    let scores = sandbox.text("run/test.json");
    sandbox.run("train run --resume");
    assert_eq!(sandbox.text("run/test.json"), scores);
}

#[test]
fn names_stay_text_in_the_report_and_it_needs_no_other_file() {
    let sandbox = Sandbox::with_data();
    for (folder, case) in ["images", "masks"].into_iter().flat_map(|folder| (0..12).map(move |case| (folder, case))) {
        let path = |name: &str| sandbox.path(&format!("data/{folder}/{name}{case:02}.png"));
        fs::rename(path("case"), path("=<i a='\">")).unwrap();
    }
    fs::write(sandbox.path("data/dataset.toml"), "[labels.names]\n255 = '<u>polyp'").unwrap();
    sandbox.run(&format!("train data --out run {TINY} --epochs 1"));
    let report = sandbox.text("run/report.html");
    assert!(report.contains("=&lt;i a='&quot;&gt;") && report.contains("&lt;u&gt;polyp"));
    assert!(!report.contains("<i ") && !report.contains("<u>") && !report.contains("href"));
    assert_eq!([report.matches("src=").count(), report.matches("src=\"data:").count()], [2, 2]);
    assert!(sandbox.text("run/split.csv").lines().skip(1).all(|line| line.starts_with("\"'=")));
}
