//! What is decided once for a dataset, and the scans that are held to it.

use d2hu::data::*;

use crate::folder::*;

const SHAPE: [usize; 3] = [16, 16, 6];
const MM: [f32; 3] = [0.8, 0.8, 3.0];

fn organ([x, y, _]: [usize; 3]) -> bool {
    (6..10).contains(&x) && (5..9).contains(&y)
}

/// Air, fat, soft tissue and an organ, in Hounsfield units.
fn ct(at: [usize; 3]) -> f32 {
    let noise = ((at[0] * 7 + at[1] * 13 + at[2] * 5) % 21) as f32 - 10.0;
    noise + if organ(at) { 120.0 } else { [-1000.0, -90.0, 20.0][(at[0] / 2).min(2)] }
}

fn mri(at: [usize; 3]) -> f32 {
    (ct(at) + 1000.0).max(0.0) * 0.4 + 500.0 * f32::from(organ(at))
}

fn add(folder: &Folder, name: &str, spacing: [f32; 3], value: impl Fn([usize; 3]) -> f32) {
    folder.nifti(&format!("images/{name}.nii"), SHAPE, spacing, value);
    folder.nifti(&format!("masks/{name}.nii"), SHAPE, spacing, |at| f32::from(organ(at)));
}

fn three(spacing: [f32; 3], value: fn([usize; 3]) -> f32) -> Folder {
    let folder = Folder::new();
    ["a", "b", "c"].into_iter().for_each(|name| add(&folder, name, spacing, value));
    folder
}

fn volume(spacing: [f32; 3], value: impl Fn([usize; 3]) -> f32) -> Scan {
    Scan::read(&Folder::new().nifti("v.nii", SHAPE, spacing, value)).unwrap()
}

/// What a checkpoint carries.
fn trained(folder: &Folder, flags: &[&str]) -> Preprocessing {
    serde_json::from_value(serde_json::to_value(folder.prepare(flags).1).unwrap()).unwrap()
}

fn checked(model: &Preprocessing, scan: &Scan) -> anyhow::Result<Slices> {
    model.checked_slices(scan, &Given::default())
}

fn planes(slices: anyhow::Result<Slices>) -> Vec<Vec<f32>> {
    let slices = slices.unwrap();
    (0..slices.count()).map(|index| slices.get(index).unwrap()).collect()
}

#[test]
fn one_plane_serves_every_scan_and_a_model_without_one_leaves_axial_only_for_thick_slices() {
    let folder = three([1.0; 3], mri);
    let (model, count) = (trained(&folder, &[]), |model: &Preprocessing, spacing| {
        checked(model, &volume(spacing, mri)).unwrap().count()
    });
    assert_eq!([[1.08, 1.0, 1.0], [4.0, 1.0, 1.0]].map(|spacing| count(&model, spacing)), [6, 6]);
    let first_format = Preprocessing { plane: None, domain: None, ..model };
    assert_eq!(
        [[1.9, 1.0, 1.0], [1.0, 1.0, 0.4], [1.0, 2.0, 1.0]].map(|spacing| count(&first_format, spacing)),
        [6, 6, 16]
    );

    assert_eq!(trained(&three([0.9, 0.9, 0.4], ct), &[]).plane, Some(Plane::Axial));
    let (dataset, coronal) = folder.prepare(&["--plane", "coronal"]);
    assert_eq!(planes(dataset.slices(0, &coronal)), planes(checked(&coronal, &volume([1.0; 3], mri))));
    assert_eq!((count(&coronal, [1.0; 3]), dataset.resolved_options().plane), (16, Some(Plane::Coronal)));
    let summary = Summary::new(&dataset, &dataset.split(Ratios::default(), 0).unwrap(), &coronal);
    assert_mentions(&summary.to_string(), &["coronal slices (as chosen)"]);
    assert_eq!(dataset.fingerprint(), folder.open(&[]).fingerprint());
}

#[test]
fn stopped_runs_know_their_data_and_their_slices_from_before_there_was_a_plane() {
    let folder = Folder::new();
    for (case, name) in ["a", "b", "c"].into_iter().enumerate() {
        add(&folder, name, [0.9, 0.9, 0.4], |at| ct(at) + case as f32);
    }
    // As a checkpoint of format 1 has it for these volumes, whose slices were coronal.
    assert_eq!(folder.open(&[]).fingerprint(), 0x0355_a48f_7eee_a3f7);
    let stored: DataOptions = toml::from_str("plane = 'coarsest'").unwrap();
    let dataset = Dataset::open_with_cache(&folder.root(), &stored, &folder.cache()).unwrap();
    let model = dataset.preprocessing(&Split { train: vec![0], ..Split::default() }).unwrap();
    assert_eq!((model.plane, dataset.slices(0, &model).unwrap().count()), (None, 16));
}

#[test]
fn a_volume_with_no_orientation_is_asked_about_and_then_sliced_alike() {
    let (model, oriented) = (trained(&three(MM, ct), &[]), volume(MM, ct));
    // As `numpy.save` stores nibabel's array: x is the slowest axis.
    let values = (0..16 * 16 * 6).map(|at| ct([at / 96, at / 6 % 16, at % 6])).collect();
    let array = Scan::new(Grid::plain([6, 16, 16]), 1, Samples::F32(values)).unwrap();
    assert_mentions(&message(checked(&model, &array)), &["no orientation", "--orientation", "--spacing"]);
    let mut given = Given { orientation: Some("SAR".parse().unwrap()), ..Given::default() };
    assert_mentions(&message(model.checked_slices(&array, &given)), &["no spacing"]);
    given.spacing = vec![3.0, 0.8, 0.8];
    assert_eq!(planes(model.checked_slices(&array, &given)), planes(checked(&model, &oriented)));
    assert_eq!(model.checked_slices(&array, &given).unwrap().prediction(false).mask.grid, array.grid);

    let arrays = Folder::new();
    for (name, value) in [("images/a.npy", ct as fn([usize; 3]) -> f32), ("masks/a.npy", |at| f32::from(organ(at)))] {
        let header = format!("{:<117}\n", "{'descr': '<f4', 'fortran_order': False, 'shape': (16, 16, 6), }");
        let values = (0..16 * 16 * 6).flat_map(|at| value([at / 96, at / 6 % 16, at % 6]).to_le_bytes());
        arrays
            .write(name, Vec::from_iter(b"\x93NUMPY\x01\0\x76\0".iter().copied().chain(header.bytes()).chain(values)));
    }
    let model = trained(&arrays, &[]);
    assert_mentions(&message(checked(&model, &oriented)), &["training volumes had none", "--orientation"]);
    given.spacing.clear();
    assert_eq!(planes(model.checked_slices(&oriented, &given)), planes(checked(&model, &array)));
}

#[test]
fn a_ct_model_refuses_other_units_and_takes_other_sites() {
    let model = trained(&three(MM, ct), &[]);
    let windowed = |at| (ct(at).clamp(-160.0, 240.0) + 160.0) / 400.0;
    let refused = [
        (volume(MM, |at| ct(at) + 1024.0), "intercept"),
        (volume(MM, windowed), "windowed or normalized"),
        (volume(MM, |at| (255.0 * windowed(at)).round()), "windowed or normalized"),
        (volume(MM, |at| ct(at) / 400.0), "windowed or normalized"),
        (volume(MM, |at| 4.0 * mri(at)), "MRI"),
        (volume(MM.map(|mm| mm / 1000.0), ct), "metres"),
    ];
    for (scan, cause) in refused {
        assert_mentions(&message(checked(&model, &scan)), &[cause, "--unchecked"]);
        assert!(model.slices(&scan).is_ok());
    }
    let padded = |at: [usize; 3]| {
        if at[1] == 0 {
            -3024.0
        } else if at == [9; 3].map(|side| side / 2) {
            30000.0
        } else {
            ct(at)
        }
    };
    for scan in [volume([0.4, 0.4, 0.6], padded), volume([2.0; 3], |at| ct(at).clamp(-160.0, 240.0) + 15.0)] {
        checked(&model, &scan).unwrap();
    }
    let stacked = Scan::new(volume(MM, ct).grid, 3, Samples::F32(volume(MM, ct).samples.into_f32().repeat(3))).unwrap();
    assert_mentions(&message(checked(&model, &stacked)), &["3 channels"]);

    let model = trained(&three(MM, mri), &[]);
    assert_mentions(&message(checked(&model, &volume(MM, ct))), &["Hounsfield"]);
    checked(&model, &volume(MM, |at| 1e4 * mri(at))).unwrap();
}

#[test]
fn a_picture_model_refuses_other_bit_depths_and_takes_any_exposure() {
    let folder = Folder::new();
    folder.pairs(["a", "b"]);
    let model = trained(&folder, &[]);
    let scaled = |channels: usize, top: f32| {
        let values = (0..256 * channels).map(|at| (at % 200) as f32 * top / 200.0).collect();
        checked(&model, &Scan::new(Grid::plain([16, 16, 1]), channels, Samples::F32(values)).unwrap())
    };
    for top in [1.0, 1023.0, 65535.0, -200.0] {
        assert_mentions(&message(scaled(1, top)), &["bit depth"]);
    }
    assert!([(1, 0.0), (1, 12.0), (1, 255.0), (3, 255.0)].iter().all(|&(channels, top)| scaled(channels, top).is_ok()));
}

#[test]
fn training_names_the_cases_that_are_unlike_the_others() {
    type Values = fn([usize; 3]) -> f32;
    let odd: [(_, Values, _); 4] = [
        (MM.map(|mm| mm / 1000.0), ct, "units"),
        ([1.0; 3], ct, "exactly 1 mm"),
        (MM, |at| ct(at) + 1024.0, "intercept"),
        (MM, |at| 4.0 * mri(at), "--modality mri"),
    ];
    for (spacing, value, cause) in odd {
        let folder = three(MM, ct);
        add(&folder, "other-site", [0.5, 0.5, 5.0], |at| ct(at) + 30.0);
        folder.open(&[]).check_alike().unwrap();
        add(&folder, "odd", spacing, value);
        let refusal = message(folder.open(&[]).check_alike());
        assert_mentions(&refusal, &["odd.nii", cause]);
        assert_eq!(refusal.lines().count(), 2, "{refusal}");
        folder.open(&["--unchecked"]).check_alike().unwrap();
        assert_eq!(folder.open(&["--modality", "mri"]).check_alike().is_ok(), spacing == MM);
    }
}

#[test]
fn a_channel_of_mri_beside_one_of_ct_gets_no_window() {
    for ct_channel in [0, 1] {
        let folder = Folder::new();
        folder.nifti(&format!("imagesTr/a_000{ct_channel}.nii"), SHAPE, MM, ct);
        folder.nifti(&format!("imagesTr/a_000{}.nii", 1 - ct_channel), SHAPE, MM, mri);
        folder.nifti("labelsTr/a.nii", SHAPE, MM, |at| f32::from(organ(at)));
        let rules = trained(&folder, &[]).normalization;
        assert!(matches!(rules[ct_channel], Normalization::Fixed { window: Some(_), .. }));
        assert_eq!(rules[1 - ct_channel], Normalization::PerScan);
    }
}

#[test]
fn a_no_data_value_moves_no_normalization() {
    let lowest = |at: [usize; 3]| if at == [0; 3] { 0.0 } else { mri(at) };
    let marked = |at: [usize; 3]| if at == [0; 3] { -1e9 } else { mri(at) };
    for modality in ["picture", "mri"] {
        let [(clean, model), (dirty, other)] =
            [three(MM, lowest), three(MM, marked)].map(|own| own.prepare(&["--modality", modality]));
        assert_eq!(model, other);
        assert_eq!(planes(clean.slices(0, &model)), planes(dirty.slices(0, &model)));
        assert_eq!(planes(clean.slices(0, &model)), planes(checked(&model, &volume(MM, marked))));
    }
}

#[test]
fn three_modalities_are_no_colours_to_a_model_of_either_format() {
    let (model, one) = (trained(&three(MM, mri), &[]), volume(MM, mri));
    let values = (0..one.grid.voxels()).flat_map(|at| [1.0, 0.5, 0.3].map(|scale| scale * (at % 200) as f32));
    let stacked = Scan::new(one.grid.clone(), 3, Samples::F32(values.collect())).unwrap();
    for model in [model.clone(), Preprocessing { plane: None, domain: None, ..model }] {
        checked(&model, &one).unwrap();
        assert_mentions(&message(checked(&model, &stacked)), &["3 channels", "trained on one"]);
    }
}
