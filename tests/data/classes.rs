//! Classes that go by name, overlap, or were stored as fractions.

use d2hu::data::*;

use crate::folder::*;

/// Each class's name and its pixels in all cases.
fn pixels(dataset: &Dataset) -> Vec<(String, usize)> {
    let total = |class: u8| (0..dataset.cases().len()).map(|case| count(&dataset.truth(case).unwrap(), class)).sum();
    (1..).zip(&dataset.classes().foreground).map(|(class, own)| (own.name.clone(), total(class))).collect()
}

#[test]
fn slicers_segments_go_by_name() {
    let folder = Folder::new();
    for (case, [liver, tumour]) in [[1, 2], [2, 1], [1, 7]].into_iter().enumerate() {
        folder.image(&format!("images/{case}.png"));
        let header = format!(
            "NRRD0004\ntype: uint8\ndimension: 2\nsizes: 16 16\nencoding: raw\nSegment0_Name:=liver\n\
             Segment0_LabelValue:={liver}\nSegment1_Name:={}\nSegment1_LabelValue:={tumour}\n\n",
            ["tumour", "Tumour"][case % 2]
        );
        folder.write(
            &format!("masks/{case}.seg.nrrd"),
            [header.as_bytes(), &[liver; 96], &[tumour; 32], &[0; 128]].concat(),
        );
    }
    let found: Vec<_> =
        pixels(&folder.open(&[])).into_iter().map(|(name, pixels)| (name.to_lowercase(), pixels)).collect();
    assert_eq!(found, [("liver".into(), 288), ("tumour".into(), 96)]);

    folder.image("images/3.png");
    folder.save("masks/3.png", grey(16, 16, |_, y| u8::from(y < 4)));
    assert_mentions(&message(folder.try_open(&[])), &["3.png", "does not name its value 1"]);
}

#[test]
fn labelmes_folders_go_by_name_and_follow_an_edit_of_the_names() {
    let folder = Folder::new();
    for (case, names) in ["polyp", "polyp", "tool\npolyp"].into_iter().enumerate() {
        folder.image(&format!("f{case}_json/img.png"));
        let (polyp, tool) = if case == 2 { (2, 1) } else { (1, 0) };
        folder.save(&format!("f{case}_json/label.png"), grey(16, 16, |_, y| [polyp, polyp, tool, 0][y as usize / 4]));
        folder.write(&format!("f{case}_json/label_names.txt"), format!("_background_\n{names}\n"));
    }
    assert_eq!(pixels(&folder.open(&[])), [("polyp".into(), 384), ("tool".into(), 64)]);
    folder.write("f2_json/label_names.txt", "_background_\r\npolyp\r\ntool");
    assert_eq!(pixels(&folder.open(&[])), [("polyp".into(), 320), ("tool".into(), 128)]);
}

#[test]
fn the_smaller_structure_wins_whatever_the_files_are_called() {
    let folder = Folder::new();
    for case in ["p1", "p2"] {
        folder.image(&format!("{case}/ct.png"));
        for (name, rows) in [("lesion", 4..6), ("liver", 2..12), ("vessel", 8..9)] {
            folder.mask(&format!("{case}/segmentations/{name}.png"), rows);
        }
    }
    let expected = [("lesion", 2), ("liver", 7), ("vessel", 1)].map(|(name, rows)| (name.into(), 2 * 16 * rows));
    assert_eq!(pixels(&folder.open(&["--class-per-mask"])), expected);
}

#[test]
fn labels_that_were_scaled_to_eight_bits_round() {
    for (top, labels) in [(2.0, [0.0, 1.0, 2.0]), (2.0, [0.0, 1.0, 1.0]), (117.0, [0.0, 5.0, 60.0f32])] {
        let folder = Folder::new();
        let stored = |[x, ..]: [usize; 3]| (labels[x / 4] * 255.0 / top).round() * top / 255.0;
        let rule = LabelRule::decide(&[folder.nifti("m.nii", [12, 8, 2], [1.0; 3], stored)], &LabelOptions::default());
        let found: Vec<_> =
            rule.unwrap().classes.foreground.iter().map(|class| class.value.as_number().unwrap() as f32).collect();
        let mut expected = labels[1..].to_vec();
        expected.dedup();
        assert_eq!(found, expected);
    }
}

#[test]
fn values_are_renamed_and_joined() {
    let folder = Folder::new();
    folder.image("images/a.png");
    folder.save("masks/a.png", grey(16, 16, |x, _| [0, 17, 53, 54][x as usize / 4]));
    let read = |flags: &[&str]| {
        let dataset = folder.open(flags);
        let values: Vec<String> = dataset.classes().foreground.iter().map(|class| class.value.to_string()).collect();
        (values.join(","), [0, 4, 8, 12].map(|x| dataset.truth(0).unwrap().classes[x]))
    };
    assert_eq!(read(&["--map", "17=2,53=1,54=1"]), ("1,2".into(), [0, 2, 1, 1]));
    assert_eq!(read(&["--map", "17=53,53=17,54=0"]), ("17,53".into(), [0, 2, 1, 0]));
    assert_eq!(read(&["--map", "17=1,53=9", "--ignore", "9", "--foreground", "1"]), ("1".into(), [0, 1, IGNORED, 0]));
    assert_mentions(&message(folder.try_open(&["--map", "17=1,17=2"])), &["17 two new values"]);
    let given = options(&["--map", "-1=0,#ff0000=2"]);
    assert_eq!(toml::from_str::<DataOptions>(&toml::to_string(&given).unwrap()).unwrap(), given);
}

#[test]
fn layers_and_one_hot_channels_become_one_label_map() {
    let (organ, lesion) = (|x: u8| (2..7).contains(&x), |x: u8| x == 4);
    let segments = "Segment0_Name:=lesion\nSegment0_Layer:=1\nSegment1_Name:=liver\nSegment1_Layer:=0\n";
    let layered: fn(bool, bool) -> Vec<bool> = |organ, lesion| vec![organ, lesion];
    for (voxel, fields, [of_organ, of_lesion]) in [
        (layered, segments, [2, 1]),
        (layered, "", [1, 2]),
        (|organ, lesion| vec![!organ, organ && !lesion, lesion], "", [1, 2]),
    ] {
        let values: Vec<u8> = (0..9).flat_map(|x| voxel(organ(x), lesion(x))).map(u8::from).collect();
        let sizes = format!("sizes: {} 9 1 1\nkinds: list domain domain domain", values.len() / 9);
        let header = format!("NRRD0004\ntype: uchar\ndimension: 4\n{sizes}\nencoding: raw\n{fields}\n");
        let folder = Folder::new();
        let path = folder.write("a.nrrd", [header.as_bytes(), &values].concat());
        let mask = LabelRule::decide(&[&path], &LabelOptions::default()).unwrap().read(&path).unwrap();
        assert_eq!(mask.classes, [0, 0, of_organ, of_organ, of_lesion, of_organ, of_organ, 0, 0]);
    }
}
