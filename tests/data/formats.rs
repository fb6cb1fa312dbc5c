//! Each reader against files that the format's own library wrote, and the writers against the readers.

use d2hu::data::*;
use image::{Rgb, RgbImage};

use crate::folder::*;

const AFFINE: Affine = [[0.4, -0.45, 0.0, 10.0], [0.3, 0.6, 0.0, -20.0], [0.0, 0.0, 2.0, 30.0]];

fn is_at_the_affine(grid: &Grid) -> bool {
    let close = |own: &[f64], wanted: &[f64]| own.iter().zip(wanted).all(|(a, b)| (a - b).abs() < 1e-5);
    grid.affine.is_some_and(|own| close(own.as_flattened(), AFFINE.as_flattened()))
        && grid.spacing.is_some_and(|own| close(&own, &[0.5, 0.75, 2.0]))
}

#[test]
fn every_fixture_decodes_to_its_pattern() {
    type Row = (String, [usize; 3], usize, f32, f32, f32, bool);
    let mut table = csv::Reader::from_path(fixture("expected.csv")).unwrap();
    let rows: Vec<Row> = table.records().map(|row| row.unwrap().deserialize(None).unwrap()).collect();
    assert!(rows.len() > 60);
    let check = |(name, shape, channels, gain, offset, tolerance, placed): &Row| -> anyhow::Result<()> {
        let scan = Scan::read(&fixture(name))?;
        anyhow::ensure!((scan.grid.shape, scan.channels) == (*shape, *channels), "{} x {}", scan.grid, scan.channels);
        anyhow::ensure!(!placed || is_at_the_affine(&scan.grid), "{:?}", scan.grid);
        for (at, value) in scan.samples.into_f32().into_iter().enumerate() {
            let (voxel, channel) = (at / channels, at % channels);
            let (x, y, z) = (voxel % shape[0], voxel / shape[0] % shape[1], voxel / shape[0] / shape[1]);
            let wanted = gain * (x + 3 * y + 20 * z + 40 * channel) as f32 + offset;
            anyhow::ensure!((value - wanted).abs() <= *tolerance, "{value} for {wanted} at {x},{y},{z},{channel}");
        }
        Ok(())
    };
    let faults: Vec<String> =
        rows.iter().filter_map(|row| Some(format!("{}: {:#}", row.0, check(row).err()?))).collect();
    assert!(faults.is_empty(), "{faults:#?}");
}

fn exact_mask(name: &str) -> (LabelRule, Mask) {
    let rule = LabelRule::decide(&[fixture(name)], &options(&["--labels", "exact"]).labels).unwrap();
    let mask = rule.read(&fixture(name)).unwrap();
    (rule, mask)
}

#[test]
fn masks_of_one_bit_and_of_palettes_are_read_by_index() {
    // tifffile and Pillow both call two of these WhiteIsZero, and only Pillow inverts the bits for it.
    let kinds = ["1-bit", "bool", "white-is-zero", "ccitt", "group3", "group4"].map(|kind| format!("mask-{kind}.tif"));
    for name in kinds.iter().map(String::as_str).chain(["mask-1-bit.png", "mask-1-bit.bmp"]) {
        assert_eq!(exact_mask(name).1.classes, [0, 0, 0, 1, 1, 1].repeat(5), "{name}");
    }
    for name in ["mask-palette.png", "mask-palette.tif"] {
        let (rule, mask) = exact_mask(name);
        assert_eq!(mask.classes, [0, 0, 1, 1, 2, 2].repeat(5), "{name}");
        let classes: Vec<_> =
            rule.classes.foreground.iter().map(|class| (class.value.as_number(), class.colour)).collect();
        assert_eq!(classes, [(Some(1), [250, 0, 0]), (Some(2), [0, 0, 9])]);
        let folder = Folder::new();
        mask.write(&folder.path("out.png"), &rule.classes).unwrap();
        assert_eq!(image::open(folder.path("out.png")).unwrap().to_rgb8()[(2, 0)], Rgb([250, 0, 0]));
        assert_eq!(rule.read(&folder.path("out.png")).unwrap(), mask);
    }
}

#[test]
fn arrays_give_their_label_as_the_mask() {
    // The labels are `pattern > 8` and `pattern > 32`.
    assert_eq!(exact_mask("slice.npz").1.classes[12..18], [0, 0, 0, 1, 1, 1]);
    assert_eq!(exact_mask("volume.npy.h5").1.classes[48..54], [0, 0, 0, 0, 1, 1]);
}

#[test]
fn a_volume_in_another_orientation_is_the_same_volume() {
    let names = ["slope-0.nii", "reoriented.nii.gz"].map(fixture);
    let rule = LabelRule::decide(&names, &options(&["--labels", "exact", "--foreground=-1000,-980,0"]).labels).unwrap();
    let [plain, turned] = names.each_ref().map(|path| rule.read(path).unwrap());
    assert_eq!(turned.grid.shape, [5, 4, 6]);
    assert_eq!(turned.onto(&plain.grid).unwrap(), plain);
    let [plain, turned] = names.map(|path| Scan::read(&path).unwrap());
    assert_eq!(plain.picture(1), turned.picture(1));
}

#[test]
fn written_masks_keep_their_values_and_their_affine() {
    let grid = Grid::plain([3, 1, 2]).with_affine(AFFINE);
    let class = |value: &str| Class { value: value.parse().unwrap(), name: value.into(), colour: [0; 3] };
    let classes = |values: [&str; 2]| Classes {
        background: class("0").value,
        foreground: values.map(class).into(),
        paletted: false,
    };
    let folder = Folder::new();
    for (name, values) in [("a.nii.gz", ["5", "117"]), ("b.nii", ["5", "2035"]), ("c.NII.GZ", ["-1", "70000"])] {
        Mask { grid: grid.clone(), classes: vec![0, 1, 2, 2, IGNORED, 1] }
            .write(&folder.path(name), &classes(values))
            .unwrap();
        let (scan, [one, two]) = (Scan::read(&folder.path(name)).unwrap(), values.map(|value| value.parse().unwrap()));
        assert!(is_at_the_affine(&scan.grid));
        assert_eq!(scan.samples.into_f32(), [0.0, one, two, two, 0.0, one]);
    }
    let flat = Mask { grid: Grid::plain([3, 1, 1]), classes: vec![0, 1, 2] };
    flat.write(&folder.path("deep.png"), &classes(["5", "2035"])).unwrap();
    assert_eq!(image::open(folder.path("deep.png")).unwrap().into_luma16().into_raw(), [0, 5, 2035]);
    flat.write(&folder.path("colour.png"), &classes(["#ff0000", "255"])).unwrap();
    assert_eq!(image::open(folder.path("colour.png")).unwrap().into_bytes(), [0, 0, 0, 255, 0, 0, 255, 255, 255]);
}

#[test]
fn a_photograph_lines_up_with_a_mask_drawn_upright_or_as_stored() {
    // exif-6.jpg is 6x5 when upright, and is stored a quarter turn anticlockwise.
    let upright = grey(6, 5, |x, y| if x < 2 && y < 3 { 255 } else { 0 });
    for mask in [upright.clone(), image::imageops::rotate270(&upright)] {
        let folder = Folder::new();
        folder.copy("exif-6.jpg", "images/a.jpg");
        folder.save("masks/a.png", mask);
        assert_eq!(
            folder.open(&[]).truth(0).unwrap().classes,
            upright.iter().map(|value| value / 255).collect::<Vec<_>>()
        );
    }
}

#[test]
fn a_series_with_a_missing_or_damaged_slice_is_refused() {
    let folder = Folder::new();
    ["IM1", "IM2", "IM3"].iter().for_each(|name| drop(folder.copy(&format!("series/{name}"), name)));
    assert_mentions(&message(Scan::read(&folder.root())), &["not evenly spaced"]);
    let last = std::fs::read(fixture("series/IM3")).unwrap();
    folder.copy("series/IM4", "IM4");
    for length in 132..last.len() {
        folder.write("IM3", &last[..length]);
        let found = find_scans(&folder.root(), 0).unwrap();
        assert_eq!(found.len(), 1, "{length}");
        assert_mentions(&message(found[0].read()), &["IM3"]);
    }
}

#[test]
fn scans_are_found_with_their_series_and_channels() {
    let folder = Folder::new();
    ["IM1", "IM2", "IM3", "IM4"]
        .iter()
        .for_each(|name| drop(folder.copy(&format!("series/{name}"), &format!("ct/{name}"))));
    ["a_0000.PNG", "a_0001.PNG", "._a_0000.PNG"].iter().for_each(|name| drop(folder.save(name, RgbImage::new(2, 2))));
    folder.write("notes.txt", "no scan");
    let copies = Folder::new();
    ["a.dcm", "b.dcm"].iter().for_each(|name| drop(copies.copy("series/IM1", name)));
    assert_eq!(find_scans(&copies.root(), 0).unwrap().len(), 2, "files at one position are no volume");
    let found = |path: &std::path::Path, channel_files| {
        find_scans(path, channel_files)
            .unwrap()
            .into_iter()
            .map(|scan| (scan.name, scan.paths.len()))
            .collect::<Vec<_>>()
    };
    assert_eq!(found(&folder.root(), 0), [("a_0000".into(), 1), ("a_0001".into(), 1), ("ct".into(), 4)]);
    assert_eq!(found(&folder.root(), 2), [("a".into(), 2), ("ct".into(), 4)]);
    assert_eq!(found(&folder.path("a_0001.PNG"), 2), [("a".into(), 2)]);
}

#[test]
fn slicer_segments_bring_their_names_and_layers_are_not_taken_for_colours() {
    let segments = "Segment0_Name:=tumor: core\nSegment0_LabelValue:=2\nSegment1_Name:=liver\nSegment1_LabelValue:=1";
    let file = |axes: &str| format!("NRRD0004\ntype: uchar\nencoding: raw\n{axes}\n{segments}\n\n\0\x01\x02\0\0\0");
    let folder = Folder::new();
    let scan = Scan::read(&folder.write("a.seg.nrrd", file("sizes: 3 2 1"))).unwrap();
    assert_eq!(scan.class_names, [(1, "liver".into()), (2, "tumor: core".into())].into());
    let layered = folder.write("b.seg.nrrd", file("sizes: 3 2 1 1\nkinds: list domain domain domain"));
    let rule = LabelRule::decide(&[&layered], &LabelOptions::default()).unwrap();
    assert_eq!((rule.read(&layered).unwrap().classes, &*rule.classes.foreground[0].name), (vec![1, 0], "liver"));
}

#[test]
fn labels_under_a_slope_are_whole_numbers() {
    let (rule, mask) = exact_mask("mask-scaled.nii");
    let values: Vec<_> = rule.classes.foreground.iter().map(|class| class.value.as_number()).collect();
    assert_eq!((values, mask.classes), (vec![Some(1), Some(2)], [0, 0, 1, 1, 2, 2].repeat(5)));
}

#[test]
fn lzw_tiles_are_read_to_their_last_pixel() {
    let disc = |at: usize| u8::from((at % 256).abs_diff(40).pow(2) + (at / 512).abs_diff(40).pow(2) < 62 * 62);
    assert!(exact_mask("mask-lzw-tile.tif").1.classes.into_iter().eq((0..512 * 256).map(disc)));
}

#[test]
fn pairs_ome_files_and_bare_dicom_are_found_under_their_names() {
    let folder = Folder::new();
    for name in ["analyze.hdr", "analyze.img", "channels.ome.tif"] {
        folder.copy(name, name);
    }
    folder.copy("no-preamble.dcm", "bare");
    folder.copy("grey.png", "alone.img");
    let names = |path| find_scans(path, 0).unwrap().into_iter().map(|scan| scan.name).collect::<Vec<_>>();
    let (root, voxels) = (folder.root(), folder.path("analyze.img"));
    assert_eq!(names(&root), ["analyze", "bare", "channels"]);
    assert_eq!(names(&voxels), ["analyze"]);
    assert_eq!(Scan::read(&voxels).unwrap().samples, Scan::read(&fixture("analyze.hdr")).unwrap().samples);
}

#[cfg(target_os = "linux")]
#[test]
fn names_that_are_not_utf8_stay_distinct() {
    use std::os::unix::ffi::OsStrExt;
    let folder = Folder::new();
    // Two Chinese words in GBK.
    for (rows, name) in [(2, b"\xb8\xce\xd4\xe0"), (5, b"\xc6\xa2\xd4\xe0")] {
        for (kind, ending) in [("images", "_0000.png"), ("images", "_0001.png"), ("masks", ".png")] {
            let plain = format!("{kind}/new.png");
            if kind == "masks" {
                folder.mask(&plain, 0..rows)
            } else {
                folder.image(&plain)
            }
            let (path, name) = (folder.path(&plain), [name, ending.as_bytes()].concat());
            std::fs::rename(&path, path.with_file_name(std::ffi::OsStr::from_bytes(&name))).unwrap();
        }
    }
    let dataset = folder.open(&[]);
    let case = |at: usize| (dataset.cases()[at].name.as_str(), count(&dataset.truth(at).unwrap(), 1));
    assert_eq!([case(0), case(1)], [("%B8%CE%D4%E0", 32), ("%C6%A2%D4%E0", 80)]);
}

#[test]
fn a_valid_file_that_cannot_be_read_is_not_called_damaged() {
    let mut bytes = std::fs::read(fixture("grey.tif")).unwrap();
    let compression = bytes.windows(8).position(|entry| entry == [3, 1, 3, 0, 1, 0, 0, 0]).unwrap() + 8;
    const LZMA: u16 = 34925;
    bytes[compression..][..2].copy_from_slice(&LZMA.to_le_bytes());
    let folder = Folder::new();
    for path in [folder.write("a.tif", bytes), folder.copy("latest-h5", "b.h5")] {
        let error = message(Scan::read(&path));
        assert!(error.contains("cannot") && error.contains("save it") && !error.contains("damaged"), "{error}");
    }
}

#[test]
fn dataset_json_may_name_its_channels_twice_or_in_one_word() {
    for channels in [
        r#""channel_names": {"0": "CT"}, "modality": {"0": "MRI"}"#,
        r#""modality": {"0": "CT"}"#,
        r#""modality": ["CT"]"#,
        r#""modality": "CT""#,
    ] {
        let folder = Folder::new();
        folder.nifti("imagesTr/a_0000.nii", [8, 8, 2], [1.0; 3], |[x, y, _]| (100 * x + y) as f32);
        folder.nifti("labelsTr/a.nii", [8, 8, 2], [1.0; 3], |[x, ..]| (x / 4) as f32);
        folder.write("dataset.json", format!(r#"{{{channels}, "labels": {{"0": "background", "1": "a"}}}}"#));
        let rule = folder.prepare(&[]).1.normalization[0];
        assert!(matches!(rule, Normalization::Fixed { window: Some(_), .. }), "{channels}: {rule:?}");
    }
}

#[test]
fn the_frames_of_an_animation_are_slices() {
    let folder = Folder::new();
    for (levels, depth) in [([10, 90, 200], 3), ([70; 3], 1)] {
        let frames = levels.map(|level| grey(6, 5, |x, _| level + x as u8));
        let (mut gif, mut png) = (Vec::new(), Vec::new());
        let coloured = frames.clone().map(|frame| image::Frame::new(image::DynamicImage::from(frame).into_rgba8()));
        image::codecs::gif::GifEncoder::new(&mut gif).encode_frames(coloured).unwrap();
        let mut encoder = png::Encoder::new(&mut png, 6, 5);
        encoder.set_animated(3, 0).unwrap();
        let mut writer = encoder.write_header().unwrap();
        frames.iter().for_each(|frame| writer.write_image_data(frame).unwrap());
        writer.finish().unwrap();
        for path in [folder.write("film.gif", gif), folder.write("film.png", png)] {
            let scan = Scan::read(&path).unwrap();
            assert_eq!(scan.grid.shape, [6, 5, depth]);
            assert_eq!(scan.samples, Samples::U8(frames[..depth].iter().flat_map(|frame| frame.to_vec()).collect()));
        }
    }
}
