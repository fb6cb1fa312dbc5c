use std::fs;

use d2hu::data::{Fit, Label, Samples, Scan};
use image::{RgbImage, imageops};

use crate::sandbox::{Sandbox, TINY, largest_difference};

fn image(sandbox: &Sandbox) -> RgbImage {
    image::open(sandbox.path("fixture/image.png")).unwrap().into_rgb8()
}

/// The fixture, changed, as the checkpoint `name`.
fn variant(sandbox: &Sandbox, name: &str, change: impl FnOnce(&mut d2hu::checkpoint::Checkpoint)) {
    let mut checkpoint = sandbox.checkpoint("fixture/best.safetensors");
    change(&mut checkpoint);
    checkpoint.write(&sandbox.path(name)).unwrap();
}

#[test]
fn one_unreadable_input_fails_the_status_and_the_others_are_written() {
    let sandbox = Sandbox::new();
    ["in/a.png", "in/deep/c.png"].into_iter().for_each(|name| sandbox.copy("fixture/image.png", name));
    fs::write(sandbox.path("in/b.png"), &sandbox.bytes("fixture/image.png")[..500]).unwrap();
    let message = sandbox.refuses("predict fixture absent.png in --out masks --overlays", 1, "2 of the inputs failed");
    assert!(message.contains("in/b.png") && message.contains("absent.png"), "{message}");
    assert_eq!(sandbox.grey("masks/a.png"), sandbox.grey("masks/deep/c.png"));
    assert!(sandbox.grey("masks/a.png").iter().all(|value| [0, 255].contains(value)));
    assert_eq!(sandbox.grey("masks/overlays/a.png").dimensions(), (512, 512));
}

#[test]
fn inputs_with_one_name_each_get_their_own_mask() {
    let sandbox = Sandbox::new();
    for (name, width) in [("left/a.png", 50), ("right/a.png", 60), ("right/b.png", 70), ("right/b.jpg", 80)] {
        imageops::resize(&image(&sandbox), width, 40, imageops::Triangle).save(sandbox.fresh(name)).unwrap();
    }
    assert!(sandbox.run("predict fixture left right ./left/a.png --out masks").out.contains("wrote 4 masks"));
    let widths = ["left/a.png", "right/a.png", "b.png.png", "b.jpg.png"]
        .map(|name| sandbox.grey(&format!("masks/{name}")).width());
    assert_eq!(widths, [50, 60, 70, 80]);
}

#[test]
fn no_input_is_ever_replaced_and_no_other_file_unasked() {
    let sandbox = Sandbox::with_data();
    let before = ["data/images/case00.png", "data/masks/case00.png"].map(|file| sandbox.bytes(file));
    sandbox.refuses("predict fixture data/images --out data/masks/../images --overwrite", 1, "would replace the input");
    sandbox.refuses("predict fixture data/images --out data/masks", 1, "--overwrite");
    sandbox.refuses("predict fixture data --out data/masks --overwrite", 1, "inside the input");
    assert!(before == ["data/images/case00.png", "data/masks/case00.png"].map(|file| sandbox.bytes(file)));
    sandbox.run("predict fixture data/images --out data/masks --overwrite");
    assert_ne!(before[1], sandbox.bytes("data/masks/case00.png"));
}

#[test]
fn the_masks_in_a_datasets_folder_are_not_predicted_on() {
    let sandbox = Sandbox::new();
    let scans = ["images/a", "b", "p7/t1", "label_free", "b_later", "segmentation_study/c"];
    for name in scans.iter().chain(&["masks/a", "b_mask", "p7/seg"]) {
        sandbox.copy("fixture/image.png", &format!("data/{name}.png"));
    }
    let printed = sandbox.run("predict fixture data --out found");
    assert!(printed.out.contains("wrote 6 masks") && printed.err.contains("left out   3 masks"), "{}", printed.err);
    assert!(scans.iter().all(|name| sandbox.path(&format!("found/{name}.png")).exists()));
    assert!(sandbox.run("predict fixture data/masks data/b_mask.png --out named").out.contains("wrote 2 masks"));
}

#[test]
fn label_values_that_no_png_holds_are_written_as_nifti() {
    let sandbox = Sandbox::new();
    sandbox.run("predict fixture fixture/image.png --out plain");
    for value in [-3, 70_000] {
        variant(&sandbox, "odd", |own| {
            own.header.preprocessing.classes.foreground[0].value = Label::number(value).unwrap()
        });
        sandbox.run("predict odd fixture/image.png --out masks --probabilities --overwrite");
        let wanted = sandbox.grey("plain/image.png").iter().map(|&grey| f32::from(grey / 255) * value as f32).collect();
        assert!(Scan::read(&sandbox.path("masks/image.nii.gz")).unwrap().samples == Samples::F32(wanted));
        assert!(sandbox.path(&format!("masks/probabilities/{value}/image.png")).exists());
    }
}

#[test]
fn the_sliding_window_finds_every_copy_of_a_blob_at_any_batch_size() {
    let sandbox = Sandbox::new();
    variant(&sandbox, "patches", |checkpoint| checkpoint.header.preprocessing.sizing.fit = Fit::Patches);
    let tile = image(&sandbox);
    RgbImage::from_fn(203, 150, |x, y| tile[(x % 64, y % 64)]).save(sandbox.path("large.png")).unwrap();
    sandbox.run("predict patches large.png fixture/image.png --out one --batch 1");
    sandbox.run("predict patches large.png --out five --batch 5");
    let (large, small) = (sandbox.grey("one/large.png"), sandbox.grey("one/image.png"));
    let differing = large.enumerate_pixels().filter(|&(x, y, label)| *label != small[(x % 64, y % 64)]).count();
    let foreground = large.iter().filter(|&&label| label != 0).count();
    assert!(large.dimensions() == (203, 150) && differing * 10 < foreground, "{differing} of {foreground}");
    assert_eq!(large, sandbox.grey("five/large.png"));

    sandbox.run("predict patches large.png --out largest --largest-component");
    let kept = sandbox.grey("largest/large.png").iter().filter(|&&label| label != 0).count();
    assert!(kept > 0 && kept * 5 < foreground, "{kept} of {foreground}");
}

#[test]
fn the_threshold_and_the_least_size_shape_the_masks_and_their_measurements() {
    let sandbox = Sandbox::new();
    ["in/a.png", "in/=b.png"].into_iter().for_each(|name| sandbox.copy("fixture/image.png", name));
    sandbox.run("predict fixture in --out masks --threshold 0.7 --probabilities --spacing 0.5,3");
    let (mask, probabilities) = (sandbox.grey("masks/a.png"), sandbox.probabilities("masks/probabilities/255/a.png"));
    assert!(probabilities.iter().any(|own| (0.5..0.7).contains(own)));
    assert!(mask.iter().zip(&probabilities).all(|(&label, &own)| (label != 0) == (own > 0.7)));
    let pixels = mask.iter().filter(|&&label| label != 0).count();
    let row = format!("'=b,255,255,{pixels},,{0},1,{pixels},,{0}", pixels as f64 * 1.5);
    assert_eq!(sandbox.text("masks/measurements.csv").lines().nth(1).unwrap(), row);

    // A later call replaces its own rows, and keeps the others.
    sandbox.run(&format!("predict fixture in/a.png --out masks --overwrite --threshold 0.7 --min-size {}", pixels + 1));
    assert!(sandbox.text("masks/measurements.csv").ends_with(&format!("largest_mm2\n{row}\na,255,255,0,,,0,0,,\n")));
    fs::write(sandbox.fresh("mine/measurements.csv"), "my,table\n").unwrap();
    sandbox.refuses("predict fixture in --out mine", 1, "measurements.csv is not as d2hu wrote it");
    sandbox.refuses("predict fixture in --out none --threshold 1", 2, "between 0 and 1");
}

#[test]
fn mirroring_makes_the_prediction_of_a_mirrored_image_the_mirrored_prediction() {
    let sandbox = Sandbox::new();
    imageops::rotate180(&image(&sandbox)).save(sandbox.path("turned.png")).unwrap();
    let asymmetry = |out: &str, flag: &str| {
        sandbox.run(&format!("predict fixture fixture/image.png turned.png --out {out} --probabilities {flag}"));
        let [own, mut turned] =
            ["image", "turned"].map(|name| sandbox.probabilities(&format!("{out}/probabilities/255/{name}.png")));
        turned.reverse();
        largest_difference(&own, &turned)
    };
    assert!(asymmetry("plain", "") > 0.01 && asymmetry("mirrored", "--mirror") < 1e-4);
    variant(&sandbox, "sided", |checkpoint| checkpoint.header.preprocessing.mirror = false);
    sandbox.refuses("predict sided turned.png --out masks --mirror", 2, "left and right");
}

#[test]
fn an_ensemble_averages_logits_and_needs_the_same_classes() {
    let sandbox = Sandbox::new();
    for (name, shift) in [("higher", 1.0), ("lower", -1.0)] {
        variant(&sandbox, name, |checkpoint| checkpoint.arrays.get_mut("heads.0.bias").unwrap().values[0] += shift);
    }
    sandbox.run("predict higher fixture/image.png --ensemble lower --out masks --probabilities --device cpu");
    let [found, expected] =
        ["masks/probabilities/255/image.png", "fixture/pytorch.png"].map(|map| sandbox.probabilities(map));
    assert!(largest_difference(&found, &expected) < 1e-4);

    variant(&sandbox, "larger", |checkpoint| checkpoint.header.preprocessing.sizing.size = "96x70".parse().unwrap());
    sandbox.run("predict fixture fixture/image.png --ensemble larger --out sizes");
    let dice = sandbox.run_json("eval sizes masks/image.png --json")["mean"]["dice"].as_f64().unwrap();
    assert!(dice > 0.9, "{dice}");

    variant(&sandbox, "other", |checkpoint| {
        checkpoint.header.preprocessing.classes.foreground[0].value = "7".parse().unwrap()
    });
    sandbox.refuses("predict fixture fixture/image.png --ensemble other --out none", 1, "cannot form an ensemble");

    for (run, names) in [("one", ["liver", "tumour"]), ("swapped", ["tumour", "liver"])] {
        sandbox.write_dataset(run, [64, 64], &[1, 2]);
        fs::write(sandbox.path(&format!("{run}/masks/label_names.txt")), ["", names[0], names[1]].join("\n")).unwrap();
        sandbox.run(&format!("train {run} --out {run}-run {TINY} --epochs 1"));
    }
    sandbox.refuses(
        "predict one-run fixture/image.png --ensemble swapped-run --out none",
        1,
        "differ in their classes",
    );
}

#[test]
fn sixteen_bits_are_refused_by_a_model_that_was_trained_on_eight() {
    let sandbox = Sandbox::with_data();
    image::open(sandbox.path("data/images/case00.png")).unwrap().to_rgb16().save(sandbox.path("deep.png")).unwrap();
    sandbox.refuses("predict fixture deep.png data/images/case00.png --out masks --device cpu", 1, "bit depth");
    assert!(sandbox.path("masks/case00.png").exists() && !sandbox.path("masks/deep.png").exists());
}

#[test]
fn a_folder_of_true_masks_gets_no_prediction_under_any_name() {
    for truth in ["a.bmp", "A.tif", "a.nii.gz", "a_segmentation.png"] {
        let sandbox = Sandbox::new();
        ["in/a.png", "in/b.png", &format!("truth/{truth}")]
            .iter()
            .for_each(|name| sandbox.copy("fixture/image.png", name));
        sandbox.refuses("predict fixture in --out truth", 1, truth);
        assert_eq!(fs::read_dir(sandbox.path("truth")).unwrap().count(), 1);
        sandbox.refuses("predict fixture in --out truth --overwrite", 1, "true mask");
        assert!(!sandbox.path("truth/a.png").exists());
    }
}

#[test]
fn a_call_that_was_cut_short_goes_on_and_empty_masks_are_counted() {
    let sandbox = Sandbox::new();
    ["in/a.png", "in/b.png"].into_iter().for_each(|name| sandbox.copy("fixture/image.png", name));
    fs::write(sandbox.fresh("masks/a.png"), "corrected").unwrap();
    sandbox.refuses("predict fixture in --out masks", 1, "--skip-existing");
    let printed = sandbox.run("predict fixture in --out masks --skip-existing");
    assert!(printed.out.contains("wrote 1 mask") && printed.err.contains("empty      0 of 1"), "{}", printed.err);
    sandbox.run("predict fixture in --out masks --skip-existing --overlays");
    assert!(sandbox.text("masks/a.png") == "corrected" && sandbox.path("masks/overlays/a.png").exists());

    variant(&sandbox, "blind", |checkpoint| checkpoint.arrays.get_mut("heads.0.bias").unwrap().values[0] = -1e4);
    assert!(sandbox.run("predict blind in --out none").err.contains("empty      2 of 2"));
}

#[test]
fn more_channel_files_than_the_model_has_are_refused() {
    let sandbox = Sandbox::new();
    variant(&sandbox, "one", |checkpoint| checkpoint.header.preprocessing.channel_files = 1);
    ["a_0000", "a_0001", "b_0000"].iter().for_each(|name| sandbox.copy("fixture/image.png", &format!("in/{name}.png")));
    sandbox.refuses("predict one in --out masks", 1, "a_0001.png is one more channel");
    assert!(sandbox.path("masks/b.png").exists() && !sandbox.path("masks/a.png").exists());
}

#[test]
fn scoring_needs_none_of_the_datasets_files_and_its_memory_is_known_before() {
    use d2hu::backend::{Device, DeviceChoice};
    use d2hu::data::{DataOptions, Dataset};
    use d2hu::predict::{Member, Predictor, check_scoring_memory};

    let sandbox = Sandbox::with_data();
    let device = Device::open(DeviceChoice::Cpu).unwrap();
    let members = &mut Member::load_all(&[sandbox.path("fixture/best.safetensors")], &device, None).unwrap();
    let dataset =
        Dataset::open_with_cache(&sandbox.path("data"), &DataOptions::default(), &sandbox.path("cache")).unwrap();
    let check = |reserved| check_scoring_memory(&dataset, &[3], &members[0].preprocessing, 1, reserved);
    assert!(check(0).is_ok() && check(u64::MAX).unwrap_err().to_string().contains("case03.png"));

    let mut predictor = Predictor::new(members);
    let before = predictor.pictures(&dataset, &[0, 1, 2]).unwrap();
    fs::remove_dir_all(sandbox.path("data")).unwrap();
    let (evaluation, examples) = predictor.assess(&dataset, &[0, 1, 2]).unwrap();
    assert!(evaluation.case_count == 3 && examples.len() == 3 && examples.iter().all(|own| before.contains(&own.png)));
    assert!(examples.is_sorted_by(|a, b| a.dice <= b.dice));
}
