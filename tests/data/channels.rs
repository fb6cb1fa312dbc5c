//! Scans whose channels are files of their own.

use std::path::PathBuf;

use d2hu::data::*;

use crate::folder::*;

const CASES: [&str; 3] = ["01", "02", "03"];

/// A scan whose values start at `level`.
fn scan(folder: &Folder, name: &str, level: usize) -> PathBuf {
    folder.nifti(name, [6, 4, 2], [1.0, 1.0, 3.0], |[x, y, z]| (level + x + 6 * y + 24 * z) as f32)
}

fn mask(folder: &Folder, name: &str) {
    folder.nifti(name, [6, 4, 2], [1.0, 1.0, 3.0], |[x, ..]| f32::from(x < 2));
}

/// Three cases, whose numbers replace the `#` of these names. The n-th scan starts at 100 times n.
fn cases(scans: &[&str], mask_name: &str) -> Folder {
    let folder = Folder::new();
    for (number, case) in CASES.iter().enumerate() {
        for (name, at) in scans.iter().zip(1..) {
            scan(&folder, &name.replace('#', case), 100 * at + number);
        }
        mask(&folder, &mask_name.replace('#', case));
    }
    folder
}

fn first_voxel(image: &Source) -> Vec<f32> {
    let scan = image.read().unwrap();
    scan.samples.into_f32()[..scan.channels].to_vec()
}

#[test]
fn the_scans_beside_one_mask_are_its_channels_in_training_and_prediction() {
    for (scans, mask, case) in [
        (["S_#/S_#_flair.nii", "S_#/S_#_t1ce.nii"], "S_#/S_#_seg.nii", "S_01"),
        (["B-#-000/B-#-000-t1c.nii", "B-#-000/B-#-000-t2w.nii"], "B-#-000/B-#-000-seg.nii", "B-01-000"),
        (["p#/CT.nii", "p#/PET.nii"], "p#/SEG.nii", "p01"),
        (["imagesTr/S-#__CT.nii", "imagesTr/S-#__PT.nii"], "labelsTr/S-#.nii", "S-01"),
        (["t1/p#.nii", "t2/p#.nii"], "masks/p#.nii", "p01"),
        (["sub-#/dwi/sub-#_adc.nii", "sub-#/anat/sub-#_FLAIR.nii"], "derivatives/sub-#/sub-#_msk.nii", "sub-01"),
    ] {
        let folder = cases(&scans, mask);
        let (dataset, preprocessing) = folder.prepare(&[]);
        assert!(dataset.cases().len() == 3 && dataset.left_out().is_empty(), "{mask}: {:?}", dataset.left_out());
        assert_eq!((&*dataset.cases()[0].name, first_voxel(&dataset.cases()[0].image)), (case, vec![100.0, 200.0]));
        dataset.check_alike().unwrap();
        let again = Dataset::open_with_cache(&folder.root(), &dataset.resolved_options(), &folder.cache()).unwrap();
        assert_eq!(again.fingerprint(), dataset.fingerprint());

        let files = ["01", "02"].map(|case| scans.map(|name| folder.path(&name.replace('#', case))));
        let found = files.as_flattened()[..3].iter().flat_map(|path| find_scans(path, 0).unwrap()).rev().collect();
        let (mut assembled, _) = preprocessing.assemble(found);
        assert_mentions(
            &message(assembled.pop().unwrap()),
            &["02", "lacks the channel", &preprocessing.channel_names[1]],
        );
        let whole = assembled.pop().unwrap().unwrap();
        assert_eq!((&*whole.name, first_voxel(&whole)), (case, vec![100.0, 200.0]));
    }
}

#[test]
fn channels_are_picked_and_ordered_and_a_case_that_lacks_one_is_left_out() {
    let folder = cases(&["p#_t1.nii", "p#_t1_ce.nii", "p#_t2.nii"], "p#_seg.nii");
    std::fs::remove_file(folder.path("p03_t2.nii")).unwrap();
    let dataset = folder.open(&["--channels", "T2,t1_ce"]);
    assert_eq!((dataset.cases().len(), first_voxel(&dataset.cases()[1].image)), (2, vec![301.0, 201.0]));
    assert!(dataset.left_out().iter().any(|own| own.reason.contains("lacks the channel T2")));
    assert_eq!(first_voxel(&folder.open(&["--channels", "t1"]).cases()[2].image), [102.0]);

    let folder = cases(&["imagesTr/p#_0000.nii", "imagesTr/p#_0001.nii"], "labelsTr/p#.nii");
    folder.write("dataset.json", r#"{"channel_names": {"0": "CT", "1": "PET"}}"#);
    let (dataset, preprocessing) = folder.prepare(&["--channels", "PET,CT"]);
    assert_eq!(first_voxel(&dataset.cases()[0].image), [200.0, 100.0]);
    assert!(matches!(preprocessing.normalization[..], [Normalization::PerScan, Normalization::Fixed { .. }]));
}

#[test]
fn a_manifest_may_have_a_column_for_each_channel() {
    let folder = cases(&["a#.nii", "b#.nii"], "m#.nii");
    for (headings, flags, wanted) in [
        ("id,t2,adc,mask", &[][..], &[100.0, 200.0][..]),
        ("id,t2,adc,mask", &["--channels", "adc,t2"], &[200.0, 100.0]),
        ("id,image,image_pet,mask", &[], &[100.0, 200.0]),
        ("id,image,overlay,mask", &[], &[100.0]),
    ] {
        let rows: String = CASES.map(|case| format!("{case},a{case}.nii,b{case}.nii,m{case}.nii\n")).concat();
        folder.write("manifest.csv", format!("{headings}\n{rows}"));
        assert_eq!(first_voxel(&folder.open(flags).cases()[0].image), wanted, "{headings}");
    }
}

#[test]
fn what_only_looks_like_channels_is_not_joined() {
    let own_masks = cases(&["p#_ED.nii", "p#_ES.nii"], "p#_ED_gt.nii");
    CASES.iter().for_each(|case| mask(&own_masks, &format!("p{case}_ES_gt.nii")));
    let made_from_them = cases(&["images/p#.nii", "denoised/p#.nii"], "masks/p#.nii");
    for (folder, count) in [(own_masks, 6), (made_from_them, 3)] {
        let (dataset, preprocessing) = folder.prepare(&[]);
        assert_eq!((dataset.cases().len(), preprocessing.channels), (count, 1));
    }
    let folder = cases(&["p#/ct.nii"], "p#/seg.nii");
    CASES.iter().for_each(|case| mask(&folder, &format!("p{case}/liver.nii")));
    assert_mentions(&message(folder.open(&[]).check_alike()), &["liver", "seem to be masks", "--channels"]);
    // As a run that began with the CT alone has stored it.
    let stored = DataOptions { channels: Some(Vec::new()), ..DataOptions::default() };
    let dataset = Dataset::open_with_cache(&folder.root(), &stored, &folder.cache()).unwrap();
    assert_eq!(first_voxel(&dataset.cases()[0].image), [100.0]);
}

#[test]
fn a_channel_is_resampled_to_the_grid_of_the_mask() {
    let folder = cases(&["p#/CT.nii"], "p#/SEG.nii");
    for case in CASES {
        folder.nifti(&format!("p{case}/PET.nii"), [2, 2, 2], [2.5, 2.0, 3.0], |[x, y, _]| (5 + 10 * x + 40 * y) as f32);
    }
    let (dataset, preprocessing) = folder.prepare(&["--channels", "PET,CT"]);
    let (assembled, _) = preprocessing.assemble(find_scans(&folder.path("p01"), 0).unwrap());
    for image in [&dataset.cases()[0].image, assembled[0].as_ref().unwrap()] {
        let scan = image.read().unwrap();
        assert_eq!(scan.grid, dataset.truth(0).unwrap().grid);
        // The second row lies halfway between the PET's. Its last voxel ends at 3.75 mm, and beyond is its lowest value.
        let pet = scan.samples.into_f32().into_iter().step_by(2).skip(6);
        assert!(pet.zip([25.0, 29.0, 33.0, 35.0, 5.0, 5.0]).all(|(own, wanted)| (own - wanted).abs() < 1e-4));
    }
    folder.copy("raw.mha", "p01/PET.mha");
    std::fs::remove_file(folder.path("p01/PET.nii")).unwrap();
    assert_mentions(&message(folder.try_open(&[])), &["PET.mha", "hardly overlap"]);
}

#[test]
fn slices_that_are_named_one_by_one_are_one_series() {
    let (_, preprocessing) = cases(&["images/p#.nii"], "masks/p#.nii").prepare(&[]);
    let files = ["series/IM3", "rle.dcm", "series/IM1", "series/IM4", "series/IM2", "series/IM1"];
    let found = files.iter().flat_map(|name| find_scans(&fixture(name), 0).unwrap()).collect();
    let scans: Vec<Source> = preprocessing.assemble(found).0.into_iter().map(Result::unwrap).collect();
    assert_eq!(scans, ["rle.dcm", "series"].map(|name| find_scans(&fixture(name), 0).unwrap().remove(0)));
}
