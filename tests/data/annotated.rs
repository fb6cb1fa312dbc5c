//! Annotations as their tools export them. `make_annotations.py` has written the files, and what their libraries draw.

use std::fs;

use d2hu::data::*;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed};

use crate::folder::*;

const STUDY: &str = "P1/01-01-2000-study-1";

fn annotation(name: &str) -> Vec<u8> {
    fs::read(fixture(&format!("../annotations/{name}"))).unwrap()
}

fn expected(name: &str) -> Vec<u8> {
    let values = Scan::read(&fixture(&format!("../annotations/{name}.npy"))).unwrap().samples.into_f32();
    values.into_iter().map(|value| value as u8).collect()
}

/// Two series on one grid, laid out as TCIA's downloads are. The annotations refer to the second.
fn study(annotations: &[&str]) -> Folder {
    let folder = Folder::new();
    for (series, name) in [("decoy", "1.000-scan-10"), ("ct", "2.000-scan-11")] {
        for slice in 1..=4 {
            folder.write(&format!("{STUDY}/{name}/1-{slice}.dcm"), annotation(&format!("{series}/{slice}.dcm")));
        }
    }
    for (at, name) in annotations.iter().enumerate() {
        folder.write(&format!("{STUDY}/30{at}.000-Segmentation-12/1-1.dcm"), annotation(name));
    }
    folder
}

/// A folder with pictures of the size that the drawings are for.
fn pictures(names: &[&str]) -> Folder {
    let folder = Folder::new();
    for (at, name) in names.iter().enumerate() {
        folder.save(name, grey(40, 30, |x, y| (3 * x + y) as u8 + at as u8));
    }
    folder
}

fn classes(dataset: &Dataset) -> Vec<String> {
    dataset.classes().foreground.iter().map(|class| format!("{} {}", class.value, class.name)).collect()
}

/// Programs differ on the pixels that an outline passes through, and on no others.
#[track_caller]
fn assert_equal_but_for_outlines(found: &[u8], wanted: &[u8]) {
    let around =
        |at: usize| [0, 1, 2, 40, 42, 80, 81, 82].map(|step| wanted.get((at + step).wrapping_sub(41)).copied());
    assert_eq!(found.len(), wanted.len());
    for at in (0..wanted.len()).filter(|&at| found[at] != wanted[at]) {
        assert!(around(at).contains(&Some(found[at])), "at column {} of row {}", at % 40, at / 40);
    }
}

#[test]
fn each_kind_of_seg_finds_its_series_and_equals_highdicom() {
    for kind in ["binary", "implicit", "fractional", "labelmap", "turned"] {
        let folder = study(&[&format!("seg-{kind}.dcm")]);
        let dataset = folder.open(&[]);
        assert!(dataset.cases().len() == 1 && dataset.cases()[0].image.path().to_str().unwrap().contains("scan-11"));
        assert_eq!(classes(&dataset), ["1 lesion", "2 liver"], "{kind}");
        assert_eq!(dataset.truth(0).unwrap().classes, expected("seg"), "{kind}");
        assert_eq!(find_scans(&folder.root(), 0).unwrap().len(), 2, "it is no scan to predict on");
    }
}

#[test]
fn contours_are_filled_with_their_holes_and_chosen_by_name() {
    let folder = study(&["rtstruct.dcm"]);
    let dataset = folder.open(&[]);
    assert_eq!(classes(&dataset), ["1 Körper", "2 GTV"]);
    assert_eq!(dataset.truth(0).unwrap().classes, expected("rtstruct"));
    // The structure that is left out leaves no hole.
    let body: Vec<u8> = expected("rtstruct").into_iter().map(|class| class.min(1)).collect();
    assert_eq!(folder.open(&["--classes", "körper"]).truth(0).unwrap().classes, body);
    assert_eq!(classes(&folder.open(&["--classes", "GTV,Körper"])), ["2 GTV", "1 Körper"]);
    assert_mentions(&message(folder.try_open(&["--classes", "GTV,PTV"])), &["\"PTV\""]);
}

#[test]
fn two_annotations_of_a_series_get_a_question_and_lost_slices_are_noticed() {
    let folder = study(&["seg-binary.dcm", "rtstruct.dcm"]);
    assert_mentions(&message(folder.try_open(&[])), &["2 kinds of mask", "RTSTRUCT", "SEG", "--masks"]);
    assert_eq!(folder.open(&["--masks", "SEG"]).truth(0).unwrap().classes, expected("seg"));
    assert_mentions(&message(study(&["seg-binary.dcm", "seg-implicit.dcm"]).try_open(&[])), &["2 kinds of mask"]);
    fs::remove_file(folder.path(&format!("{STUDY}/2.000-scan-11/1-1.dcm"))).unwrap();
    for kind in ["SEG", "RTSTRUCT"] {
        assert_mentions(&message(folder.try_open(&["--masks", kind])), &["1-1.dcm", "missing"]);
    }
    assert_mentions(&message(folder.try_open(&["--exclude", "scan-11"])), &["refers to are not here"]);
}

#[test]
fn coco_equals_pycocotools() {
    let folder = pictures(&["images/empty.png", "images/polygon.png", "images/runs.png", "images/unlisted.png"]);
    folder.write("annotations/instances.json", annotation("coco.json"));
    let dataset = folder.open(&[]);
    assert_eq!(classes(&dataset), ["3 polyp", "7 tool"]);
    assert!(!dataset.has_foreground(0) && dataset.left_out()[0].file == "images/unlisted.png");
    assert_equal_but_for_outlines(&dataset.truth(1).unwrap().classes, &expected("polygon"));
    assert_eq!(dataset.truth(2).unwrap().classes, expected("runs"));

    folder.save("images/runs.png", grey(20, 15, |x, _| x as u8));
    assert_mentions(&message(folder.try_open(&[])), &["runs.png", "40x30, not 20x15"]);
    folder.mask("masks/unlisted.png", 0..2);
    folder.image("images/unlisted.png");
    assert_eq!(folder.open(&[]).cases().len(), 1, "mask files come first");
}

#[test]
fn coco_files_of_two_sides_each_find_their_own_namesake() {
    let folder = pictures(&["train2017/runs.png", "val2017/runs.png"]);
    folder.save("val2017/runs.png", grey(40, 30, |x, y| (x * y % 251) as u8));
    let text = String::from_utf8(annotation("coco.json")).unwrap();
    folder.write("annotations/instances_train2017.json", &text);
    folder.write("annotations/instances_val2017.json", text.replace("\"image_id\": 1", "\"image_id\": 3"));
    let dataset = folder.open(&[]);
    assert!(dataset.has_foreground(0) && !dataset.has_foreground(1));
    assert_eq!(dataset.split(Ratios::default(), 0).unwrap(), Split { train: vec![0], val: vec![1], test: vec![] });
}

#[test]
fn labelme_shapes_go_by_their_labels() {
    let folder = pictures(&["a.png", "b.png"]);
    folder.write("renamed.json", annotation("labelme.json"));
    let shape = |label: &str, kind: &str, right: u32| {
        format!(r#"{{"label": "{label}", "shape_type": "{kind}", "points": [[0, 0], [{right}, 2]]}}"#)
    };
    let write = |shapes: &[String]| {
        folder.write("b.json", format!(r#"{{"shapes": [{}], "imagePath": "b.jpg"}}"#, shapes.join(",")))
    };
    write(&[shape("tool", "rectangle", 9), shape("__ignore__", "rectangle", 2)]);
    let dataset = folder.open(&[]);
    assert_eq!(classes(&dataset), ["1 polyp", "2 tool"]);
    assert_equal_but_for_outlines(&dataset.truth(0).unwrap().classes, &expected("labelme"));
    assert_eq!([1, 2, IGNORED].map(|class| count(&dataset.truth(1).unwrap(), class)), [0, 14, 4]);

    write(&[shape("ruler", "line", 9)]);
    assert_mentions(&message(folder.try_open(&[])), &["b.json", "\"ruler\" is a line", "--classes"]);
    assert_eq!(classes(&folder.open(&["--classes", "tool"])), ["2 tool"]);
}

const YOLO: &str = "1 0.08 0.083333 0.9175 0.203333 0.76 0.91 0.4875 0.493333 0.1525 0.83\r\n";

#[test]
fn yolo_polygons_are_named_by_the_yaml_file() {
    let folder = pictures(&["images/train/a.png", "images/val/a.png"]);
    folder.write("labels/train/a.txt", YOLO);
    folder.write("labels/val/a.txt", "");
    assert_eq!(classes(&folder.open(&[])), ["2 class 1"]);
    for names in ["names: [tool, 'polyp']", "names:\n  0: tool\n  1: polyp # flat"] {
        folder.write("data.yaml", format!("train: images/train\n{names}\n"));
        let dataset = folder.open(&[]);
        assert!(classes(&dataset) == ["2 polyp"] && !dataset.has_foreground(1));
        assert_equal_but_for_outlines(&dataset.truth(0).unwrap().classes, &expected("polygon"));
    }
    folder.write("labels/val/a.txt", "0 0.1 0.2 0.3 0.4 0.5");
    assert_mentions(&message(folder.try_open(&[])), &["val/a.txt", "line 1"]);
    ["train", "val"].iter().for_each(|side| _ = folder.write(&format!("labels/{side}/a.txt"), "0 0.5 0.5 0.2 0.2"));
    assert_mentions(&message(folder.try_open(&[])), &["boxes", "needs outlines"]);
}

#[test]
fn the_order_of_run_lengths_is_found_from_the_data_or_asked_for() {
    // Columns 2 to 6 of rows 9 to 12, in a picture that is 16 high.
    let inside = |x: u32, y: u32| u8::from((2..7).contains(&x) && (9..13).contains(&y));
    for (width, contrast, is_told) in [(27, 0, true), (16, 100, true), (16, 0, false)] {
        let down: String = (2..7).map(|x| format!("{} 4 ", 16 * x + 10)).collect();
        let across: String = (9..13).map(|y| format!("{} 5 ", width * y + 3)).collect();
        for (order, runs) in [("columns", down), ("rows", across)] {
            let folder = Folder::new();
            folder.save("train/a.png", grey(width, 16, |x, y| contrast * inside(x, y) + (x + y) as u8));
            ["train/b.png", "test/c.png"].iter().for_each(|name| folder.image(name));
            folder.write("train.csv", format!("ImageId,ClassId,EncodedPixels\na.png,3,{runs}\na.png,1,\nb.png,3,\n"));
            folder.write("sample_submission.csv", "ImageId,EncodedPixels\nc.png,1 1\n");
            if !is_told {
                assert_mentions(&message(folder.try_open(&[])), &["train.csv", "--rle-order"]);
            }
            let dataset = folder.open(&["--rle-order", order][..if is_told { 0 } else { 2 }]);
            assert_eq!((dataset.cases().len(), classes(&dataset)), (2, vec!["3 3".into()]));
            assert_eq!(dataset.truth(0).unwrap().classes, grey(width, 16, inside).into_raw(), "{width} {order}");
        }
    }
}

#[test]
fn an_annotation_that_cannot_be_read_is_named() {
    let cut = annotation("coco.json")[..200].to_vec();
    for (name, bytes, words) in [
        ("runs.xml", &b"<annotation/>"[..], "export it as"),
        ("via.json", br#"{"regions": []}"#, "export it as"),
        ("coco.json", &cut, "EOF"),
        ("rle.csv", b"id,rle\nruns,50 3\nruns,90 3 7 2", "line 3"),
        ("rle.csv", b"id,rle\nruns,1200 2", "ends at pixel 1201"),
    ] {
        let folder = pictures(&["runs.png"]);
        folder.write(name, bytes);
        assert_mentions(&message(folder.try_open(&[])), &[name, words]);
    }
}

proptest! {
    #![proptest_config(Config { cases: 64, rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_damaged_annotation_gives_a_dataset_or_an_error(
        changes in prop::collection::vec((any::<Index>(), prop_oneof![any::<u8>(), Just(0), Just(255), b'0'..=b'9']), 1..4),
        cut in prop::option::weighted(0.2, any::<Index>()),
    ) {
        let files = ["seg-binary.dcm", "seg-labelmap.dcm", "rtstruct.dcm", "coco.json", "labelme.json"];
        let texts = [("a.txt", YOLO), ("rle.csv", "id,rle\na,40 3 70 12 1100 50\n")].map(|(name, text)| (name, text.into()));
        for (name, mut bytes) in files.map(|name| (name, annotation(name))).into_iter().chain(texts) {
            for (at, value) in &changes {
                *at.get_mut(&mut bytes) = *value;
            }
            bytes.truncate(cut.map_or(bytes.len(), |cut| cut.index(bytes.len())));
            let folder = if name.ends_with("dcm") { study(&[]) } else { pictures(&["a.png", "runs.png", "polygon.png"]) };
            folder.write(name, bytes);
            let error = folder.try_open(&["--rle-order", "rows"]).err().map(|error| format!("{error:#}"));
            prop_assert!(!error.is_some_and(|error| error.contains("its decoder gave up")), "{name} made its reader panic");
        }
    }
}
