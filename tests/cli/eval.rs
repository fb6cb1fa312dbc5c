use image::{GrayImage, Luma};
use serde_json::json;

use crate::sandbox::Sandbox;

/// A 40x30 mask of 10x10 squares, each given by its left edge and its value.
fn squares(sandbox: &Sandbox, name: &str, squares: &[(u32, u8)]) {
    let value =
        |x: u32, y: u32| squares.iter().find(|(left, _)| (*left..left + 10).contains(&x) && (10..20).contains(&y));
    GrayImage::from_fn(40, 30, |x, y| Luma([value(x, y).map_or(0, |square| square.1)]))
        .save(sandbox.fresh(name))
        .unwrap();
}

#[test]
fn a_shifted_square_scores_as_by_hand_whatever_stands_for_yes() {
    let sandbox = Sandbox::new();
    squares(&sandbox, "truth/A_segmentation.png", &[(5, 255)]);
    squares(&sandbox, "found/a.png", &[(7, 1)]);
    let scores = sandbox.run_json("eval found truth --json");
    let row = &scores["cases"][0];
    assert_eq!(
        json!([row["class"], row["dice"], row["iou"], row["ravd"], row["mssd"]]),
        json!([255, 0.8, 80.0 / 120.0, 0.0, 2.0])
    );
    // Of each outline's 36 pixels, 16 lie on the other, 4 are one pixel from it and 16 are two.
    assert_eq!(
        json!([scores["mean"]["assd"], scores["mean"]["surface_dice"], scores["unit"]]),
        json!([1.0, 20.0 / 36.0, "px"])
    );

    let scaled = sandbox.run_json("eval found/a.png truth/A_segmentation.png --json --spacing 0.5,3");
    assert_eq!(json!([scaled["mean"]["mssd"], scaled["unit"]]), json!([1.0, "mm"]));
    assert!(sandbox.run("eval found truth").out.contains("0.8000"));
    assert!(sandbox.run("eval found truth --csv").out.contains("\nA_segmentation,255,255,0.8,"));
}

#[test]
fn classes_are_matched_by_value_and_none_drops_out() {
    let sandbox = Sandbox::new();
    squares(&sandbox, "truth/a.png", &[(0, 1), (12, 5)]);
    squares(&sandbox, "found/a.png", &[(12, 5), (25, 9)]);
    ["truth/empty.png", "found/empty.png"].into_iter().for_each(|name| squares(&sandbox, name, &[]));
    let scores = sandbox.run_json("eval found truth --json");
    let rows: Vec<_> =
        scores["cases"].as_array().unwrap().iter().map(|row| json!([row["class"], row["dice"], row["hd95"]])).collect();
    assert_eq!(json!(rows), json!([[1, 0.0, 50.0], [5, 1.0, 0.0], [9, 0.0, 50.0]]));
    assert_eq!(json!([scores["missed"], scores["invented"], scores["absent"]]), json!([1, 1, 3]));
    assert_eq!(sandbox.run_json("eval found truth --json --foreground 5")["mean"]["dice"], 1.0);
    assert_eq!(sandbox.run_json("eval found/empty.png truth/a.png --json")["missed"], 2);
    assert_eq!(sandbox.run_json("eval found/empty.png truth/empty.png --json")["scored"], 0);
}

#[test]
fn ignored_pixels_and_a_foreground_of_zero_are_honoured() {
    let sandbox = Sandbox::new();
    squares(&sandbox, "truth.png", &[(0, 1), (20, 255)]);
    squares(&sandbox, "found.png", &[(0, 1), (20, 1)]);
    for found in ["found.png", "truth.png"] {
        let scores = sandbox.run_json(&format!("eval {found} truth.png --json --ignore 255"));
        assert_eq!(json!([scores["mean"]["dice"], scores["classes"].as_array().unwrap().len()]), json!([1.0, 1]));
    }
    squares(&sandbox, "cell.png", &[(0, 255)]);
    squares(&sandbox, "moved.png", &[(5, 255)]);
    assert_eq!(sandbox.run_json("eval moved.png cell.png --json --foreground 0")["mean"]["dice"], 1050.0 / 1100.0);
}

#[test]
fn a_missing_ambiguous_or_misfit_prediction_is_an_error() {
    let sandbox = Sandbox::new();
    ["truth/a.png", "truth/b.png", "found/a.png"].into_iter().for_each(|name| squares(&sandbox, name, &[(0, 255)]));
    sandbox.refuses("eval found truth", 1, "1 of 2 cases have no prediction: b;");
    assert_eq!(sandbox.run_json("eval found truth --subset --json")["case_count"], 1);
    GrayImage::new(30, 40).save(sandbox.path("found/b.png")).unwrap();
    sandbox.refuses("eval found truth", 1, "found/b.png does not fit");
    squares(&sandbox, "found/a.bmp", &[]);
    sandbox.refuses("eval found truth", 1, "could both be");
    sandbox.refuses("eval found truth --spacing 1", 2, "--spacing");
}

#[test]
fn the_truth_can_be_a_dataset_whose_images_are_never_taken_for_masks() {
    let sandbox = Sandbox::with_data();
    let scores = sandbox.run_json("eval data/masks data --json");
    assert_eq!(json!([scores["case_count"], scores["mean"]["dice"]]), json!([12, 1.0]));
    let cached = walkdir::WalkDir::new(sandbox.path(".cache")).into_iter().map(|entry| entry.unwrap().into_path());
    let mut kinds: Vec<_> = cached.filter_map(|path| Some(path.extension()?.to_owned())).collect();
    kinds.sort();
    assert_eq!(kinds, ["masks", "turns"]);
    std::fs::write(sandbox.path("data/masks/case03.png"), "cut short").unwrap();
    sandbox.refuses("eval data/masks data --subset", 1, "case03.png");
}

#[test]
fn two_observers_beside_their_images_are_asked_about() {
    let sandbox = Sandbox::new();
    for (case, left) in [("a", 0), ("b", 20)] {
        squares(&sandbox, &format!("truth/{case}.png"), &[(left, 90), (left + 10, 30)]);
        squares(&sandbox, &format!("truth/{case}_1stHO.png"), &[(left, 255)]);
        squares(&sandbox, &format!("truth/{case}_2ndHO.png"), &[(left + 5, 255)]);
        squares(&sandbox, &format!("found/{case}.png"), &[(left, 255)]);
    }
    sandbox.refuses("eval found truth --subset", 1, "--masks");
    assert_eq!(sandbox.run_json("eval found truth --masks 2ndHO --json")["mean"]["dice"], 0.5);
}

#[test]
fn naming_the_foreground_keeps_a_mask_of_ones_the_same_as_one_of_255() {
    let sandbox = Sandbox::new();
    squares(&sandbox, "full.png", &[(5, 255)]);
    squares(&sandbox, "ones.png", &[(7, 1)]);
    for arguments in ["ones.png full.png --foreground 255", "full.png ones.png --foreground 1"] {
        assert_eq!(sandbox.run_json(&format!("eval {arguments} --json"))["mean"]["dice"], 0.8);
    }
}

#[test]
fn predictions_named_after_the_images_in_case_folders_find_their_cases() {
    let sandbox = Sandbox::new();
    for case in ["p1", "p2"] {
        squares(&sandbox, &format!("truth/{case}/ct.png"), &[(0, 90)]);
        squares(&sandbox, &format!("truth/{case}/masks/liver.png"), &[(0, 255)]);
        squares(&sandbox, &format!("truth/{case}/masks/spleen.png"), &[(20, 255)]);
        squares(&sandbox, &format!("found/{case}/ct.png"), &[(0, 1), (25, 2)]);
    }
    // The images are not scored as true masks.
    sandbox.refuses("eval found truth --subset", 1, "--class-per-mask");
    let scores = sandbox.run_json("eval found truth --class-per-mask --json");
    assert_eq!(json!([scores["cases"][0]["name"], scores["mean"]["dice"]]), json!(["p1", 0.75]));
}

#[test]
fn values_that_never_meet_are_asked_about_and_a_prediction_needs_no_background() {
    let sandbox = Sandbox::new();
    squares(&sandbox, "truth.png", &[(0, 1), (20, 2)]);
    squares(&sandbox, "found.png", &[(0, 127), (20, 255)]);
    sandbox.refuses("eval found.png truth.png", 1, "127, 255 and the true masks 1, 2");
    assert_eq!(sandbox.run_json("eval found.png truth.png --labels nonzero --json")["mean"]["dice"], 1.0);
    assert_eq!(sandbox.run_json("eval found.png truth.png --labels exact --json")["mean"]["dice"], 0.0);
    GrayImage::from_fn(40, 30, |x, _| Luma([1 + u8::from(x >= 10)])).save(sandbox.path("full.png")).unwrap();
    assert_eq!(sandbox.run_json("eval full.png truth.png --json")["mean"]["dice"], (0.5 + 0.2) / 2.0);
}

#[test]
fn a_dataset_json_beside_the_true_masks_names_and_ignores() {
    let sandbox = Sandbox::new();
    squares(&sandbox, "data/labelsTr/a.png", &[(0, 1), (10, 2), (20, 3)]);
    squares(&sandbox, "found/a.png", &[(0, 1), (10, 2), (20, 1)]);
    let labels = json!({"labels": {"background": 0, "organ": 1, "lesion": 2, "ignore": 3}});
    std::fs::write(sandbox.path("data/dataset.json"), labels.to_string()).unwrap();
    let scores = sandbox.run_json("eval found data/labelsTr --json");
    assert_eq!(json!([scores["mean"]["dice"], scores["classes"][1]["class_name"]]), json!([1.0, "lesion"]));
}

#[test]
fn named_classes_meet_whatever_their_values() {
    let sandbox = Sandbox::new();
    for (folder, names, [tool, polyp]) in [("truth", "tool\npolyp", [1, 2]), ("found", "polyp\ntool", [2, 1])] {
        squares(&sandbox, &format!("{folder}/a.png"), &[(0, tool), (20, polyp)]);
        std::fs::write(sandbox.path(&format!("{folder}/label_names.txt")), format!("_background_\n{names}")).unwrap();
    }
    assert_eq!(sandbox.run_json("eval found truth --json")["mean"]["dice"], 1.0);

    // A model's own masks carry its names.
    let mut checkpoint = sandbox.checkpoint("fixture/best.safetensors");
    checkpoint.header.preprocessing.classes.foreground[0].name = "polyp".into();
    checkpoint.write(&sandbox.path("named")).unwrap();
    sandbox.run("predict named fixture/image.png --out masks");
    let mut truth = sandbox.grey("masks/image.png");
    truth.iter_mut().for_each(|value| *value = *value / 255 * 2);
    truth.save(sandbox.path("truth/image.png")).unwrap();
    assert_eq!(sandbox.run_json("eval masks truth --subset --json")["mean"]["dice"], 1.0);
}

#[test]
fn probabilities_give_the_auc_within_a_field_of_view() {
    let sandbox = Sandbox::new();
    squares(&sandbox, "truth/a.png", &[(0, 255)]);
    squares(&sandbox, "found/a.png", &[(5, 255), (30, 255)]);
    squares(&sandbox, "found/probabilities/255/a.png", &[(5, 200), (0, 100), (30, 250)]);
    squares(&sandbox, "fov/a_fov.png", &[(0, 1), (10, 1)]);
    let near = |found: &serde_json::Value, expected: f64| {
        assert!((found.as_f64().unwrap() - expected).abs() < 1e-12, "{found}")
    };
    // Half of the true pixels tie with 50 of the others and the rest lose to those. All lose to 100 more.
    near(&sandbox.run_json("eval found truth --json --probabilities")["pooled_auc"], (950.0 + 12.5) / 1100.0);
    let inside = sandbox.run_json("eval found truth --json --fov fov --cldice --probabilities");
    for (key, expected) in [("auc", 0.625), ("specificity", 0.5), ("accuracy", 0.5), ("dice", 0.5)] {
        near(&inside["mean"][key], expected);
    }
    assert!(inside["mean"]["cl_dice"].is_number());
    std::fs::rename(sandbox.path("fov/a_fov.png"), sandbox.path("fov/b.png")).unwrap();
    sandbox.refuses("eval found truth --fov fov", 1, "no field of view for a");
}

#[test]
fn scores_are_given_by_a_column_or_by_folder() {
    let sandbox = Sandbox::new();
    for (name, left) in [("north/a", 0), ("north/b", 5), ("south/c", 20)] {
        squares(&sandbox, &format!("data/images/{name}.png"), &[(left, 90)]);
        squares(&sandbox, &format!("data/masks/{name}.png"), &[(0, 255)]);
        squares(&sandbox, &format!("found/{name}.png"), &[(left, 255)]);
    }
    std::fs::write(sandbox.path("data/cases.csv"), "image,Scanner\nimages/north/a.png,GE\nc,GE\n").unwrap();
    let groups = |by: &str| {
        let scores = sandbox.run_json(&format!("eval found data --json --by {by}"));
        json!(Vec::from_iter(
            scores["groups"].as_array().unwrap().iter().map(|own| [&own["name"], &own["mean"]["dice"]])
        ))
    };
    assert_eq!(groups("folder"), json!([["north", 0.75], ["south", 0.0]]));
    assert_eq!(groups("scanner"), json!([["(none)", 0.5], ["GE", 0.5]]));
    sandbox.refuses("eval found data --by site", 1, "Scanner");
}

#[test]
fn a_map_renames_the_truth_and_the_predictions_that_need_it() {
    let sandbox = Sandbox::new();
    squares(&sandbox, "atlas.png", &[(0, 17), (20, 53)]);
    squares(&sandbox, "model.png", &[(0, 1), (20, 2)]);
    squares(&sandbox, "swapped.png", &[(0, 2), (20, 1)]);
    for arguments in [
        "model.png atlas.png --map 17=1,53=2",
        "atlas.png model.png --map 17=1,53=2",
        "model.png swapped.png --map 1=2,2=1",
        "model.png swapped.png --map 2=1",
    ] {
        assert_eq!(sandbox.run_json(&format!("eval {arguments} --json"))["mean"]["dice"], 1.0, "{arguments}");
    }
}
