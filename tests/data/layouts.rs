//! Which files make a case, in the layouts that people have.

use d2hu::data::*;

use crate::folder::*;

/// Each case's name, and how many rows of its mask are foreground.
fn cases(dataset: &Dataset) -> Vec<String> {
    let describe = |(at, case): (usize, &Case)| format!("{} {}", case.name, count(&dataset.truth(at).unwrap(), 1) / 16);
    dataset.cases().iter().enumerate().map(describe).collect()
}

fn left_out(dataset: &Dataset) -> Vec<&str> {
    dataset.left_out().iter().map(|left| left.file.as_str()).collect()
}

fn sides(dataset: &Dataset) -> [Vec<&str>; 3] {
    let split = dataset.split(Ratios::default(), 0).unwrap();
    Subset::ALL.map(|subset| split.cases(subset).iter().map(|&case| dataset.cases()[case].name.as_str()).collect())
}

/// Cases 1 and 2, with `#` standing for the number. A case's mask has that many rows.
fn numbered(image: &str, masks: &[&str]) -> Folder {
    let folder = Folder::new();
    for case in 1..=2 {
        folder.image(&image.replace('#', &case.to_string()));
        for (at, mask) in (0..).zip(masks) {
            folder.mask(&mask.replace('#', &case.to_string()), 4 * at..4 * at + case);
        }
    }
    folder
}

#[test]
fn usual_layouts_pair_each_image_with_its_own_mask() {
    for (image, mask, name) in [
        ("images/#.png", "masks/#.png", "#"),
        ("IMAGES/é 图 (#).JPG", "Labels/É 图 (#).PNG", "é 图 (#)"),
        ("Kvasir-SEG/Original/#.png", "Kvasir-SEG/Ground Truth/#.png", "#"),
        ("JPEGImages/a#.jpg", "SegmentationClass/a#.png", "a#"),
        ("img/img000#.png", "label/label000#.png", "img000#"),
        ("volume-#.png", "segmentation-#.png", "volume-#"),
        ("images/e\u{301}#.png", "masks/é#.png", "é#"),
        ("a#.png", "a#_mask.png", "a#"),
        ("a#.png", "mask_a#.png", "a#"),
        ("a#_img.png", "a#_gt.png", "a#_img"),
        ("a#.png", "a#-tumour.png", "a#"),
        ("images/a#.png", "images/a#_mask.png", "a#"),
        ("images/a#.png", "masks/a#_lesion.png", "a#"),
        ("images/seg_#.png", "masks/seg_#.png", "seg_#"),
        ("a#.png", "masks/a#.png", "a#"),
        ("p#/images/x.png", "p#/masks/x.png", "p#/x"),
        ("case_0#/imaging.png", "case_0#/segmentation.png", "case_0#"),
        ("p#/t2.png", "p#/seg.png", "p#/t2"),
        ("images/a#.png", "masks/a#/object.png", "a#"),
        ("images/site#/x.png", "masks/site#/x.png", "site#/x"),
    ] {
        let dataset = numbered(image, &[mask]).try_open(&[]).unwrap_or_else(|error| panic!("{image}, {mask}: {error}"));
        assert_eq!(cases(&dataset), [1, 2].map(|case| format!("{name} #").replace('#', &case.to_string())), "{mask}");
        assert!(dataset.left_out().is_empty(), "{mask}");
    }
    for (image, mask, flag) in [("a/#.png", "drawn/#.png", "drawn"), ("a#.jpg", "a#.png", "png")] {
        assert_eq!(count(&numbered(image, &[mask]).open(&["--masks", flag]).truth(1).unwrap(), 1), 32);
    }
}

#[test]
fn the_recipes_read_their_layouts() {
    let layouts: [(&str, &str, &[&str], usize); 10] = [
        ("busi", "benign/benign (#).png", &["benign/benign (#)_mask.png", "benign/benign (#)_mask_1.png"], 2),
        ("chase-db1", "Image_0#L.jpg", &["Image_0#L_1stHO.png", "Image_0#L_2ndHO.png"], 1),
        ("chest-xray", "CXR_png/CHNCXR_000#_0.png", &["masks/CHNCXR_000#_0_mask.png"], 1),
        ("cvc-clinicdb", "Original/#.png", &["Ground Truth/#.png"], 1),
        (
            "drive",
            "training/images/2#_training.tif",
            &["training/1st_manual/2#_manual1.gif", "training/mask/2#_training_mask.gif"],
            1,
        ),
        (
            "dsb2018",
            "stage1_train/f#0e/images/f#0e.png",
            &["stage1_train/f#0e/masks/7c#d.png", "stage1_train/f#0e/masks/a#b9-1.png"],
            2,
        ),
        (
            "isic2018",
            "ISIC2018_Task1-2_Training_Input/ISIC_000000#.jpg",
            &[
                "ISIC2018_Task1_Training_GroundTruth/ISIC_000000#_segmentation.png",
                "ISIC2018_Task2_Training_GroundTruth_v3/ISIC_000000#_attribute_streaks.png",
            ],
            1,
        ),
        ("kvasir-seg", "images/cju#gt3.jpg", &["masks/cju#gt3.jpg"], 1),
        ("luna", "2d_images/ID_000#_Z_0142.tif", &["2d_masks/ID_000#_Z_0142.tif"], 1),
        ("isbi2012", "train/image/#.png", &["train/label/#.png"], 7),
    ];
    for (recipe, image, masks, joined) in layouts {
        let dataset = numbered(image, masks)
            .try_open(&["--dataset", recipe])
            .unwrap_or_else(|error| panic!("{recipe}: {error:#}"));
        assert_eq!((dataset.cases().len(), count(&dataset.truth(1).unwrap(), 1)), (2, 32 * joined), "{recipe}");
        assert!(dataset.classes().foreground[0].name.parse::<Label>().is_err(), "{recipe} names its class");
    }
    let folder = Folder::new();
    folder.nifti("Training/img/img0001.nii.gz", [14, 4, 4], [1.0; 3], |[x, ..]| x as f32);
    folder.nifti("Training/label/label0001.nii.gz", [14, 4, 4], [1.0; 3], |[x, ..]| x as f32);
    folder.nifti("Testing/img/img0061.nii.gz", [14, 4, 4], [1.0; 3], |_| 0.0);
    let (dataset, preprocessing) = folder.prepare(&["--dataset", "synapse"]);
    assert_eq!(dataset.truth(0).unwrap().classes[..14], [0, 1, 2, 3, 4, 0, 5, 6, 7, 0, 0, 8, 0, 0]);
    assert!(!preprocessing.mirror && layouts.len() + 1 == RECIPES.len());
}

#[test]
fn kinds_of_mask_stop_until_a_flag_or_a_dataset_toml_decides() {
    for (image, masks, [first, second]) in [
        ("a#.jpg", ["a#_1stHO.png", "a#_2ndHO.png"], ["1stho", "2ndHO"]),
        ("a#.jpg", ["a#_mask_rater1.png", "a#_mask_rater2.png"], ["rater1", "rater2"]),
        ("images/#.png", ["masks/ann/#.png", "masks/bob/#.png"], ["ann", "bob"]),
        ("p#/ct.png", ["p#/segmentations/liver.png", "p#/segmentations/spleen.png"], ["liver", "spleen"]),
    ] {
        let folder = numbered(image, &masks);
        assert_mentions(&message(folder.try_open(&[])), &["2 kinds of mask", "--masks", "--class-per-mask"]);
        let rows = |flags: &[&str]| {
            let truth = folder.open(flags).truth(0).unwrap();
            [truth.classes[0], truth.classes[4 * 16]]
        };
        assert_eq!(rows(&["--observer", second]), [0, 1], "{masks:?}");
        assert_eq!(rows(&["--masks", &format!("{first},{second}")]), [1, 1]);
        assert_eq!(rows(&["--masks", &format!("{second},{first}"), "--class-per-mask"]), [2, 1]);
        assert_mentions(&message(folder.try_open(&["--masks", "nobody"])), &["nobody"]);
        folder.write("dataset.toml", format!("masks = [\"{first}\"]"));
        assert_eq!(rows(&[]), [1, 0]);
        folder.write("dataset.toml", "maks = 1");
        assert_mentions(&message(folder.try_open(&[])), &["dataset.toml", "maks"]);
    }
}

#[test]
fn litter_does_no_harm_and_unpaired_files_are_listed() {
    let folder = numbered("images/#.png", &["masks/#.png"]);
    for litter in ["images/.DS_Store", "images/._1.png", "masks/Thumbs.db", "__MACOSX/images/1.png", "README.md"] {
        folder.write(litter, "litter");
    }
    folder.image("images/3.png");
    ["masks/1_2.png", "masks/4.png", "images/5_mask.png"].iter().for_each(|name| folder.mask(name, 8..16));
    folder.write("images/6.webp", "unknown");
    let dataset = folder.open(&[]);
    assert_eq!(cases(&dataset), ["1 1", "2 2"]);
    assert_eq!(
        left_out(&dataset),
        ["images/3.png", "images/5_mask.png", "images/6.webp", "masks/1_2.png", "masks/4.png"]
    );
}

#[test]
fn a_mask_never_goes_with_the_namesake_of_its_image() {
    for [image, mask] in [["benign/9.png", "malignant/9_mask.png"], ["train/images/9.png", "test/masks/9.png"]] {
        let folder = numbered(&image.replace('9', "#"), &[&image.replace("9.png", "#_mask.png")]);
        folder.image(image);
        folder.mask(mask, 0..4);
        assert_eq!(folder.open(&[]).left_out().len(), 2, "{mask}");
    }
    let folder = numbered("images/#.png", &["masks/#.png"]);
    folder.image("images/1.jpg");
    assert_mentions(&message(folder.try_open(&[])), &["images/1.jpg", "images/1.png", "--exclude"]);
}

#[test]
fn ready_made_splits_are_followed() {
    for (image, mask) in
        [("@/images/#.png", "@/masks/#.png"), ("images/@/#.png", "annotations/@/#.png"), ("@/#.png", "@_masks/#.png")]
    {
        let folder = Folder::new();
        for (side, case, rows) in [("Train", "1", 1), ("Train", "2", 2), ("valid", "1", 3), ("test", "1", 4)] {
            folder.image(&image.replace('@', side).replace('#', case));
            folder.mask(&mask.replace('@', side).replace('#', case), 0..rows);
        }
        let dataset = folder.open(&[]);
        assert_eq!(cases(&dataset), ["Train/1 1", "Train/2 2", "test/1 4", "valid/1 3"]);
        assert_eq!(sides(&dataset), [vec!["Train/1", "Train/2"], vec!["valid/1"], vec!["test/1"]]);
    }
}

#[test]
fn a_manifest_is_read_as_spreadsheets_save_it() {
    let clean = "image,mask,split\nx/a.png,y/3.png,train\nx/b.png,y/2.png,val\nx/c.png,y/1.png,test\n";
    let utf16: Vec<u8> =
        format!("\u{feff}{}", clean.replace(',', "\t")).encode_utf16().flat_map(u16::to_le_bytes).collect();
    let excel = "\u{feff}My study;;\r\n;;\r\nSplit;Image Path;Mask\r\nTraining; x\\a.png ;\"y\\3.png\"\r\n;;\r\nValidation;./x/b.png;y/2.png\r\nTEST;x/c.png;y/1.png";
    let folder = Folder::new();
    for (rows, name) in (1..).zip(["a", "b", "c", "unlisted"]) {
        folder.image(&format!("x/{name}.png"));
        folder.mask(&format!("y/{rows}.png"), 0..rows);
    }
    for text in [clean.as_bytes(), &utf16, excel.as_bytes()] {
        let path = folder.write("Study.CSV", text);
        for dataset in [folder.open(&[]), Dataset::open_with_cache(&path, &options(&[]), &folder.cache()).unwrap()] {
            assert_eq!(cases(&dataset), ["a 3", "b 2", "c 1"]);
            assert_eq!(sides(&dataset), [["a"], ["b"], ["c"]]);
        }
        assert_eq!(left_out(&folder.open(&[])), ["x/unlisted.png", "y/4.png"]);
    }
    folder.write("Study.CSV", clean.replace("a.png", "gone.png").replace("val", "later"));
    assert_mentions(&message(folder.try_open(&[])), &["line 2", "gone.png", "line 3", "\"later\""]);
}

#[test]
fn a_table_without_masks_gives_the_split() {
    let folder = Folder::new();
    folder.pairs(["a", "b", "c", "d"]);
    folder.write("diagnoses.csv", "image,label,group\na.png,benign,x\nb.png,benign,x\n");
    folder.write("split.csv", "case,phase\na,test\nb.png,train\nimages/c.png,val\n");
    let dataset = folder.open(&[]);
    assert_eq!(sides(&dataset), [["b"], ["c"], ["a"]]);
    assert_eq!(left_out(&dataset), ["images/d.png"]);
}

#[test]
fn accents_match_however_they_are_spelled() {
    for (on_disk, typed) in [("é", "e\u{301}"), ("e\u{301}", "é")] {
        let folder = Folder::new();
        folder.pairs([on_disk, "b"]);
        for text in [
            format!("case,split\n{typed},test\nb,train"),
            format!("image,mask,split\nimages/{typed}.png,masks/{typed}.png,test\nimages/b.png,masks/b.png,train"),
        ] {
            folder.write("split.csv", text);
            assert_eq!(sides(&folder.open(&[]))[2], ["é"]);
        }
    }
}

#[test]
fn nnunet_folders_bring_channels_names_and_folds() {
    let folder = Folder::new();
    for (number, (side, case)) in [("Tr", "a_1"), ("Tr", "a_2"), ("Ts", "a_3")].into_iter().enumerate() {
        for channel in 0..2 {
            let value = |[x, ..]: [usize; 3]| (x + number + 100 * channel) as f32;
            folder.nifti(&format!("images{side}/{case}_000{channel}.nii.gz"), [8, 8, 2], [1.0; 3], value);
        }
        folder.nifti(&format!("labels{side}/{case}.nii.gz"), [8, 8, 2], [1.0; 3], |[x, ..]| (x / 2) as f32);
    }
    let labels = r#""labels": {"background": 0, "gland": 1, "lesion": 2, "ignore": 3}"#;
    folder.write("dataset.json", format!(r#"{{"channel_names": {{"0": "CT", "1": "T2"}}, {labels}}}"#));
    folder.write("splits_final.json", r#"[{"train": ["a_2"], "val": ["a_1"]}, {"train": ["a_1"], "val": ["a_2"]}]"#);
    let (dataset, preprocessing) = folder.prepare(&[]);
    assert_eq!(sides(&dataset), [["a_2"], ["a_1"], ["a_3"]]);
    assert_eq!(
        dataset.folds(2, Ratios::default(), 0).unwrap()[1],
        Split { train: vec![0], val: vec![1], test: vec![2] }
    );
    assert_eq!(dataset.classes().foreground.iter().map(|class| &class.name).collect::<Vec<_>>(), ["gland", "lesion"]);
    assert_eq!(dataset.truth(0).unwrap().classes[..8], [0, 0, 1, 1, 2, 2, IGNORED, IGNORED]);
    assert_eq!(preprocessing.channel_files, 2);
    assert!(matches!(
        preprocessing.normalization[..],
        [Normalization::Fixed { window: Some(_), .. }, Normalization::PerScan]
    ));

    folder
        .write("dataset.json", r#"{"modality": {"0": "MRI", "1": "MRI"}, "labels": {"0": "background", "1": "head"}}"#);
    assert_eq!(folder.open(&[]).classes().foreground[0].name, "head");
    folder.write("splits_final.json", r#"[{"train": ["a_1", "a_2"], "val": ["a_1"]}]"#);
    assert_mentions(&message(folder.try_open(&[])), &["splits_final.json", "a_1 is in both"]);
}

#[test]
fn a_dicom_series_pairs_with_a_volume_or_with_a_mask_for_each_slice() {
    let with_series = |place: &str| {
        let folder = Folder::new();
        (1..=4).for_each(|at| drop(folder.copy(&format!("series/IM{at}"), &format!("{place}/IM{at}"))));
        folder
    };
    for (place, mask) in [("images/p1", "masks/p1.nrrd"), ("p1/DICOM", "p1/seg.nrrd")] {
        let folder = with_series(place);
        folder.copy("gzip.nrrd", mask);
        let (dataset, preprocessing) = folder.prepare(&["--labels", "nonzero"]);
        assert_eq!((dataset.cases().len(), dataset.cases()[0].grid.shape), (1, [6, 5, 4]));
        assert!(matches!(preprocessing.normalization[0], Normalization::Fixed { window: Some(_), .. }));
    }
    let folder = with_series("images/p1");
    (1..=4).for_each(|at| drop(folder.copy("mask-1-bit.png", &format!("masks/p1/IM{at}.png"))));
    assert_eq!(sides(&folder.open(&[])).map(|side| side.len()), [4, 0, 0], "one series stays together");
}

#[test]
fn arrays_that_hold_their_masks_are_cases() {
    let folder = Folder::new();
    folder.copy("slice.npz", "train_npz/case0005_slice000.npz");
    folder.copy("volume.npy.h5", "test_vol_h5/case0001.npy.h5");
    folder.copy("fortran.npz", "train_npz/unlabelled.npz");
    let dataset = folder.open(&[]);
    assert_eq!(sides(&dataset), [vec!["train_npz/case0005_slice000"], vec![], vec!["test_vol_h5/case0001"]]);
    folder.copy("slice.npz", "train_npz/case0001_slice007.npz");
    assert_mentions(&message(folder.open(&[]).split(Ratios::default(), 0)), &["leaks", "case0001_slice007"]);
}

#[test]
#[cfg(unix)]
fn a_run_of_the_first_release_finds_its_cases_under_their_old_names() {
    use std::os::unix::ffi::OsStrExt;
    // The second folder's files are called what that release called the cases of the first.
    let names: [[&[u8]; 3]; 2] =
        [[b"a.ome.tif", b"a-b.png", b"caf\xe9%20.png"], [b"a.ome.png", b"a-b.png", "caf\u{fffd}%20.png".as_bytes()]];
    let [real, renamed] = names.map(|names| {
        let folder = Folder::new();
        folder.pairs(["0", "1", "2"]);
        for (part, (at, name)) in
            ["images", "masks"].into_iter().flat_map(|part| names.iter().enumerate().map(move |own| (part, own)))
        {
            let old = folder.path(&format!("{part}/{at}.png"));
            std::fs::rename(&old, old.with_file_name(std::ffi::OsStr::from_bytes(name))).unwrap();
        }
        folder
    });
    let stored = DataOptions { plane: Some(Plane::Coarsest), ..DataOptions::default() };
    let dataset = Dataset::open_with_cache(&real.root(), &stored, &real.cache()).unwrap();
    assert_eq!(dataset.fingerprint(), renamed.open(&[]).fingerprint());
    assert_eq!(dataset.resolved_options().plane, stored.plane, "so that it resumes a second time");
    let split = real.write("../split.csv", "case,split\na-b,train\na.ome,val\ncaf\u{fffd}%20,test\n");
    assert_eq!(Split::read_stored(&split, &dataset).unwrap(), Split { train: vec![0], val: vec![1], test: vec![2] });
    assert_eq!(real.open(&[]).cases()[0].name, "a");
}
