//! `d2hu compare`, on the smallest networks.

use std::collections::HashMap;
use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use serde_json::json;

use crate::sandbox::{Sandbox, finish};

const QUICK: &str = "--max-width 32 --batch 2 --epochs 1 --device cpu";

/// The records of `comparison.csv`, by their headings.
fn records(sandbox: &Sandbox, folder: &str) -> Vec<HashMap<String, String>> {
    let path = sandbox.path(&format!("{folder}/comparison.csv"));
    csv::Reader::from_path(path).unwrap().deserialize().map(Result::unwrap).collect()
}

#[track_caller]
fn assert_near(record: &HashMap<String, String>, key: &str, expected: f64, tolerance: f64) {
    let found: f64 = record[key].parse().unwrap();
    assert!((found - expected).abs() <= tolerance, "{key} is {found}, not {expected}");
}

#[test]
fn runs_share_one_split_and_more_can_be_added() {
    let sandbox = Sandbox::with_data();
    // This recipe has another split for each architecture.
    let compare = format!("compare data {QUICK} --recipe paper --size 64");
    let out = "runs/data-compare";
    sandbox.run(&format!("{compare} --models unet"));
    let weights = sandbox.path(&format!("{out}/unet-seed-0/last.safetensors"));
    let written = fs::metadata(&weights).unwrap().modified().unwrap();
    sandbox.run(&format!("{compare} --models double-unet-plus,unet --backbone b0"));
    assert_eq!(
        records(&sandbox, out).iter().map(|own| &own["model"]).collect::<Vec<_>>(),
        ["double-unet-plus", "unet"]
    );
    let printed = sandbox.run(&format!("{compare} --models unet,unet --seeds 2"));
    assert_eq!(printed.out, sandbox.text(&format!("{out}/comparison.md")));
    assert_eq!(fs::metadata(&weights).unwrap().modified().unwrap(), written);
    for run in ["unet-seed-0", "unet-seed-1", "double-unet-plus-seed-0"] {
        assert_eq!(sandbox.text(&format!("{out}/{run}/split.csv")), sandbox.text(&format!("{out}/split.csv")));
    }

    let [record] = &records(&sandbox, out)[..] else { panic!("one network has one record") };
    let tests = [0, 1].map(|seed| sandbox.json(&format!("{out}/unet-seed-{seed}/test.json")));
    for metric in ["dice", "iou", "ravd", "assd", "mssd"] {
        let [[a, b], [c, d]] =
            ["mean", "std"].map(|key| tests.each_ref().map(|own| own[key][metric].as_f64().unwrap()));
        assert_near(record, metric, a.midpoint(b), 1e-9);
        assert_near(record, &format!("{metric}_sd_cases"), c.midpoint(d), 1e-9);
        assert_near(record, &format!("{metric}_sd_seeds"), (a - b).abs() / 2f64.sqrt(), 1e-9);
    }
    let bench = sandbox.run_json("bench --model unet --max-width 32 --size 64 --batch 1 --infer --device cpu --json");
    assert_near(record, "parameters", bench["parameters"].as_f64().unwrap(), 0.0);
    assert_near(record, "gflops", bench["gflop"].as_f64().unwrap(), 0.0);

    // A run is an ordinary one, which its own settings repeat.
    sandbox.run(&format!("train --config {out}/unet-seed-1/config.toml --out again"));
    let best = |run: &str| sandbox.bytes(&format!("{run}/best.safetensors"));
    assert!(
        best("again") == best(&format!("{out}/unet-seed-1")) && best("again") != best(&format!("{out}/unet-seed-0"))
    );

    let compare = format!("{compare} --models unet");
    sandbox.refuses(&format!("{compare} --rate 0.1"), 2, "rate from unset to 0.1");
    sandbox.refuses(&compare.replace("--max-width 32", "--max-width 64"), 2, "max-width from 32 to 64");
    sandbox.refuses(&format!("{compare} --out again"), 1, "holds no comparison");
    fs::write(sandbox.path("data/dataset.toml"), "mirror = false").unwrap();
    sandbox.refuses(&compare, 2, "mirror from unset to false");
    fs::remove_file(sandbox.path("data/dataset.toml")).unwrap();
    sandbox.copy("data/masks/case01.png", "data/masks/case00.png");
    sandbox.refuses(&compare, 1, "dataset has changed");
}

#[test]
fn a_comparison_of_version_2_gives_new_runs_the_recipe_of_its_old_ones() {
    let (sandbox, compare) = (Sandbox::with_data(), format!("compare data --out out --models unet {QUICK}"));
    sandbox.run(&format!("{compare} --schedule cosine --keep best"));
    let record = sandbox.text("out/comparison.toml").replace("version = 3", "version = 2");
    let lines: Vec<_> =
        record.lines().filter(|line| !["schedule", "keep"].iter().any(|key| line.starts_with(key))).collect();
    fs::write(sandbox.path("out/comparison.toml"), lines.join("\n")).unwrap();
    sandbox.run(&format!("{compare} --seeds 2"));
    let [old, new] = [0, 1].map(|seed| sandbox.text(&format!("out/unet-seed-{seed}/config.toml")));
    assert_eq!(old.replace("seed = 0", "seed = 1"), new);
}

#[test]
fn a_refusal_comes_before_any_training_and_leaves_nothing() {
    let sandbox = Sandbox::with_data();
    for (flags, words) in [
        ("--model unet", "--models"),
        ("--models unet --folds 3", "one split"),
        ("--models unet --backbone b0", "need double-unet-plus"),
        ("--models double-unet-plus,unet --backbone b0 --max-width 33", "cannot train U-Net"),
        ("--seeds 0", "--seeds"),
    ] {
        sandbox.refuses(&format!("compare data --out out --device cpu {flags}"), 2, words);
        assert!(!sandbox.path("out").exists(), "{flags}");
    }
}

#[test]
fn ctrl_c_stops_the_whole_comparison_and_the_same_command_finishes_it() {
    let sandbox = Sandbox::with_data();
    let compare = format!("compare data --out out --models unet --ablations {QUICK}");
    let mut child = sandbox.d2hu(&compare).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
    lines.find(|line| line.starts_with("run 2 of 4"));
    finish(sandbox.program("sh").args(["-c", &format!("kill -INT {}", child.id())]), 0);
    assert!(lines.any(|line| line.ends_with("the same command continues")));
    assert_eq!(child.wait().unwrap().code(), Some(0));
    assert!(!sandbox.path("out/comparison.md").exists());

    assert!(sandbox.run(&compare).err.contains("U-Net, seed 0, is finished"));
    for (run, without) in [
        ("unet-dml", r#"["shallow", "msaf"]"#),
        ("unet-double-branch", r#"["dml", "msaf"]"#),
        ("d2hu-without-msaf", r#"["msaf"]"#),
    ] {
        assert!(sandbox.text(&format!("out/{run}-seed-0/config.toml")).contains(&format!("without = {without}")));
    }
    // Two test cases, by four networks.
    assert_eq!(sandbox.text("out/comparison.html").matches("<img").count(), 8);
}

#[test]
fn intervals_are_paired_and_draw_whole_patients_and_names_stay_text() {
    let sandbox = Sandbox::new();
    let (data, class) = (r"<b>50%_a|b", r"=\input{x}&*y*--$");
    sandbox.write_dataset(data, [64, 64], &[1, 2]);
    // Four test patients, with two cases each.
    let subset = |case: usize| ["test", "test", "test", "test", "val", "train"][case / 2];
    let rows: String =
        (0..12).map(|n| format!("images/case{n:02}.png,masks/case{n:02}.png,p{},{}\n", n / 2, subset(n))).collect();
    fs::write(sandbox.path(&format!("{data}/manifest.csv")), format!("image,mask,patient,split\n{rows}")).unwrap();
    fs::write(sandbox.path(&format!("{data}/dataset.toml")), format!("[labels.names]\n2 = '{class}'\n")).unwrap();
    let compare = format!("compare {data} --out out --models unet,unet-double-branch --group patient {QUICK}");
    sandbox.run(&compare);

    // Patients differ widely, but the second network gains 0.1 in class 1 of each, and 0.4 in class 2 of the first alone.
    let template = sandbox.json("out/unet-seed-0/test.json");
    let mut names: Vec<_> = template["cases"].as_array().unwrap().iter().map(|row| row["name"].clone()).collect();
    names.dedup();
    for (run, gain) in [("unet", 0.0), ("unet-double-branch", 1.0)] {
        let rows = (0..8).flat_map(|case| [(case, 1, 0.1), (case, 2, if case < 2 { 0.4 } else { 0.0 })]);
        let rows = rows.map(|(case, class, by): (usize, u8, f64)| {
            let mut row = template["cases"][0].clone();
            (row["name"], row["class"]) = (names[case].clone(), json!(class));
            row["dice"] = json!(0.1 * case as f64 + gain * by);
            row
        });
        let mut scores = template.clone();
        scores["cases"] = rows.collect();
        fs::write(sandbox.path(&format!("out/{run}-seed-0/test.json")), scores.to_string()).unwrap();
    }
    sandbox.run(&compare);
    // The first patient is drawn Binomial(4, 1/4) times: never with probability 0.32, up to twice with 0.949, and up to
    // three times with 0.996. So the interval runs from 0 to 3/4 of that patient's gain.
    let records = records(&sandbox, "out");
    for (index, expected) in [(1, [0.1, 0.05, 0.2]), (3, [0.1, 0.1, 0.1]), (5, [0.1, 0.0, 0.3])] {
        for (ending, expected) in ["", "_low", "_high"].into_iter().zip(expected) {
            assert_near(&records[index], &format!("dice_difference{ending}"), expected, 1e-12);
        }
    }

    assert_eq!(records[5]["class"], format!("'{class}"));
    for (file, expected) in [
        ("md", [r"\<b\>50%\_a\|b", r"=\\input{x}\&\*y\*--\$", "+0.1000 (0.0000 to 0.3000)"]),
        (
            "tex",
            [
                r"\textless{}b\textgreater{}50\%\_a\textbar{}b",
                r"=\textbackslash{}input\{x\}\&*y*-{}-\$",
                r"0.3500 $\pm$ 0.2449",
            ],
        ),
        ("html", ["&lt;b&gt;50%_a|b", r"=\input{x}&amp;*y*--$", "over the 4 test patients"]),
    ] {
        let text = sandbox.text(&format!("out/comparison.{file}"));
        assert!(expected.iter().all(|words| text.contains(words)) && !text.contains("<b>50"), "{file}: {text:.3000}");
    }
}
