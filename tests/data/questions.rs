//! Masks that may not mean what they are taken for stop a new run with a question.

use d2hu::data::*;

use crate::folder::*;

fn split(folder: &Folder, flags: &[&str]) -> anyhow::Result<Split> {
    folder.open(flags).split(Ratios::default(), 0)
}

/// Eight cases. `value` gives that of each of 16 squares in a case.
fn squares(value: fn(u32, u32) -> u32) -> Folder {
    let folder = Folder::new();
    for case in 0..8 {
        folder.image(&format!("images/c{case}.png"));
        folder.save(&format!("masks/c{case}.png"), grey(16, 16, |x, y| value(case, x / 4 + y / 4 * 4) as u8));
    }
    folder
}

#[test]
fn numbered_instances_get_a_question_and_organs_do_not() {
    let counted = squares(|case, at| if at < 4 + case { at + 1 } else { 0 });
    let serial = squares(|case, at| if at < 5 { 5 * case + at + 1 } else { 0 });
    for folder in [counted, serial] {
        assert_mentions(&message(split(&folder, &[])), &["number instances", "masks/c", "--labels nonzero"]);
        assert!(split(&folder, &["--labels", "nonzero"]).is_ok());
    }
    // Three patients lack their last organs.
    assert!(split(&squares(|case, at| if at < 12 + case.min(3) { at + 1 } else { 0 }), &[]).is_ok());
}

#[test]
fn a_volume_drawn_on_every_nth_slice_gets_a_question() {
    let volumes = |value: fn([usize; 3]) -> u8| {
        let folder = Folder::new();
        for case in 0..3 {
            folder.nifti(&format!("images/c{case}.nii"), [16; 3], [1.0; 3], |[x, ..]| (x + case) as f32);
            folder.nifti(&format!("masks/c{case}.nii"), [16; 3], [1.0; 3], |at| value(at).into());
        }
        folder
    };
    for (folder, pattern) in [
        (volumes(|[x, _, z]| u8::from(x < 8 && z % 4 == 1)), "c0.nii: class 1 is on every 4th slice"),
        (
            volumes(|[x, y, _]| if y < 8 { 1 + u8::from(y < 4 && x % 2 == 0) } else { 0 }),
            "class 2 is on every 2nd slice",
        ),
    ] {
        assert_mentions(&message(split(&folder, &[])), &[pattern, "--ignore", "--labels exact"]);
        assert!(split(&folder, &["--labels", "exact"]).is_ok());
    }
    let marked = volumes(|[x, _, z]| if z % 4 == 1 { u8::from(x < 8) } else { 9 });
    assert!(split(&marked, &["--ignore", "9"]).is_ok());
    let scattered_lesions = volumes(|[x, y, z]| u8::from(z % 4 == 1 && x / 4 == z / 4 && y < 4));
    assert!(split(&scattered_lesions, &[]).is_ok());
}

/// Scores the masks in the dataset's folder `found` against `truth`.
fn mean_dice(folder: &Folder, truth: &str, flags: &[&str]) -> anyhow::Result<f64> {
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_d2hu"));
    command.current_dir(folder.root()).env("D2HU_CACHE", folder.cache());
    let done = command.args(["eval", "found", truth, "--json"]).args(flags).output()?;
    anyhow::ensure!(done.status.success(), "{}", String::from_utf8_lossy(&done.stderr));
    Ok(serde_json::from_slice::<serde_json::Value>(&done.stdout)?["mean"]["dice"].as_f64().unwrap())
}

#[test]
fn scoring_asks_about_truth_drawn_on_every_nth_slice() {
    let folder = Folder::new();
    let volume = |name: &str, value: fn([usize; 3]) -> u8| folder.nifti(name, [16; 3], [1.0; 3], |at| value(at).into());
    volume("found/a.nii", |[x, ..]| u8::from(x < 8));
    volume("set/images/a.nii", |[x, ..]| x as u8);
    volume("set/masks/a.nii", |[x, _, z]| u8::from(x < 8 && z % 4 == 1));
    for truth in ["set", "set/masks"] {
        assert_mentions(&message(mean_dice(&folder, truth, &[])), &["masks/a.nii: class 1 is on every 4th slice"]);
        assert_eq!(mean_dice(&folder, truth, &["--labels", "exact"]).unwrap(), 2.0 / 5.0);
    }
    volume("marked/a.nii", |[x, _, z]| if z % 4 == 1 { u8::from(x < 8) } else { 9 });
    assert_eq!(mean_dice(&folder, "marked", &["--ignore", "9"]).unwrap(), 1.0);
}

#[test]
fn regions_of_several_values_get_a_question() {
    let folder = squares(|_, at| if at < 8 { 1 + at / 4 } else { 0 });
    folder.write("dataset.json", r#"{"labels": {"background": 0, "whole": [1, 2], "core": [2]}}"#);
    let question = ["dataset.json", r#""whole" of 1, 2"#, "--labels exact", "--labels nonzero"];
    assert_mentions(&message(split(&folder, &[])), &question);
    for (flags, classes) in [(["--labels", "exact"], 2), (["--labels", "nonzero"], 1), (["--foreground", "2"], 1)] {
        assert!(split(&folder, &flags).is_ok());
        assert_eq!(folder.open(&flags).classes().count(), classes);
    }
    for case in 0..8 {
        folder.mask(&format!("found/c{case}.png"), 0..8);
    }
    assert_mentions(&message(mean_dice(&folder, "masks", &[])), &question);
    assert_eq!(mean_dice(&folder, "masks", &["--labels", "nonzero"]).unwrap(), 1.0);
}

/// A PNG with an EXIF orientation. 3 is a half turn, and 6 a quarter turn.
fn photograph(picture: &image::GrayImage, orientation: u8) -> Vec<u8> {
    let exif = [&b"MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0"[..], &[orientation], &[0; 6]].concat();
    let mut bytes = Vec::new();
    let mut writer = png::Encoder::new(&mut bytes, picture.width(), picture.height()).write_header().unwrap();
    writer.write_chunk(png::chunk::ChunkType(*b"eXIf"), &exif).unwrap();
    writer.write_image_data(picture).unwrap();
    writer.finish().unwrap();
    bytes
}

#[test]
fn a_half_turn_is_decided_by_outlines_or_by_other_masks_and_else_asked_about() {
    use image::imageops::{rotate90, rotate180};
    let stored = grey(16, 12, |x, y| u8::from((2..7).contains(&x) && (1..5).contains(&y)));
    let upright = rotate180(&stored);
    let shown = grey(16, 12, |x, y| 150 * stored[(x, y)][0] + (x + y) as u8);
    let ramp = grey(16, 12, |x, y| (5 * x + 3 * y) as u8);
    let truth = |picture, mask: &image::GrayImage, quarter: Option<image::GrayImage>, flags: &[&str]| {
        let folder = Folder::new();
        folder.write("images/half.png", photograph(picture, 3));
        folder.save("masks/half.png", mask.clone());
        if let Some(mask) = quarter {
            folder.write("images/quarter.png", photograph(&shown, 6));
            folder.save("masks/quarter.png", mask);
        }
        let dataset = folder.open(flags);
        dataset.split(Ratios::default(), 0).map(|_| dataset.truth(0).unwrap().classes)
    };
    for (mask, quarter, flag) in [(&stored, stored.clone(), "stored"), (&upright, rotate90(&stored), "upright")] {
        assert_eq!(truth(&shown, mask, None, &[]).unwrap(), *upright);
        assert_eq!(truth(&ramp, mask, Some(quarter), &[]).unwrap(), *upright);
        assert_mentions(&message(truth(&ramp, mask, None, &[])), &["half.png", "EXIF", "--mask-orientation"]);
        assert_eq!(truth(&ramp, mask, None, &["--mask-orientation", flag]).unwrap(), *upright);
    }
    assert_mentions(&message(truth(&shown, &upright, Some(stored.clone()), &[])), &["--mask-orientation"]);
}
