//! Where scans lie, which masks lie on them, and where written masks lie.

use std::path::{Path, PathBuf};

use d2hu::data::*;

use crate::folder::*;

fn classes() -> Classes {
    let label = |value| Label::number(value).unwrap();
    let foreground = (1..=254).map(|value| Class { value: label(value), name: String::new(), colour: [0; 3] });
    Classes { background: label(0), foreground: foreground.collect(), paletted: false }
}

/// Writes a mask for `scan` whose value is its slice's number, from 1.
fn write_mask(scan: &Path, path: PathBuf) -> PathBuf {
    let grid = Scan::read(scan).unwrap().grid;
    let classes_of = (0..grid.voxels()).map(|at| 1 + (at / (grid.shape[0] * grid.shape[1])) as u8);
    Mask { classes: classes_of.collect(), grid }.write(&path, &classes()).unwrap();
    path
}

fn floats(path: &Path, offset: usize, count: usize) -> Vec<f32> {
    let bytes = std::fs::read(path).unwrap();
    bytes[offset..][..4 * count].as_chunks().0.iter().map(|&float| f32::from_le_bytes(float)).collect()
}

#[track_caller]
fn assert_close(own: &[f32], wanted: &[f32]) {
    assert!(own.len() == wanted.len() && own.iter().zip(wanted).all(|(a, b)| (a - b).abs() < 1e-4), "{own:?}");
}

/// A 4x4x3 volume with an unturned qform at the origin. The offsets are those of `nifti1.h`.
fn nifti(folder: &Folder, name: &str, pixdim: [f32; 3], codes: [i16; 2], sform: [[f32; 4]; 3]) -> PathBuf {
    let mut bytes = std::fs::read(folder.nifti(name, [4, 4, 3], pixdim, |[x, ..]| (x / 2) as f32)).unwrap();
    bytes[252..256].copy_from_slice(bytemuck::cast_slice(&codes));
    bytes[256..280].fill(0);
    bytes[280..328].copy_from_slice(bytemuck::cast_slice(&sform));
    folder.write(name, bytes)
}

fn diagonal([x, y, z]: [f32; 3], shift: f32) -> [[f32; 4]; 3] {
    [[x, 0.0, 0.0, shift], [0.0, y, 0.0, 0.0], [0.0, 0.0, z, 0.0]]
}

/// 4x4 slices of 0.8 mm pixels at these heights, turned about x by `tilt` degrees. Each is filled with its number.
fn series(folder: &Folder, name: &str, heights: &[f64], tilt: f64) -> PathBuf {
    let (sine, cosine) = tilt.to_radians().sin_cos();
    for (at, height) in heights.iter().enumerate() {
        let text = |text: String| format!("{text:width$}", width = text.len().next_multiple_of(2)).into_bytes();
        // The directions straddle a rounding boundary.
        let wobble = if tilt == 0.0 { 0.0 } else { 1e-6 * (at % 2) as f64 };
        let attributes: [([u16; 2], Vec<u8>); 10] = [
            ([0x08, 0x16], b"1.2\0".into()),
            ([0x08, 0x60], b"CT".into()),
            ([0x20, 0x0e], b"1.23".into()),
            ([0x20, 0x32], text(format!("-20\\-30\\{height}"))),
            ([0x20, 0x37], text(format!("1\\0\\0\\0\\{cosine:.7}\\{:.7}", wobble - sine))),
            ([0x28, 0x10], vec![4, 0]),
            ([0x28, 0x11], vec![4, 0]),
            ([0x28, 0x30], text("0.8\\0.8".into())),
            ([0x28, 0x100], vec![8, 0]),
            ([0x7fe0, 0x10], vec![at as u8; 16]),
        ];
        let encoded = attributes.map(|(tag, value)| {
            [tag.map(u16::to_le_bytes).as_flattened(), &(value.len() as u32).to_le_bytes(), &value].concat()
        });
        folder.write(&format!("{name}/{at:03}.dcm"), encoded.concat());
    }
    folder.path(name)
}

fn drifting() -> Vec<f64> {
    (0..=40).map(|at| 2.5 * f64::from(at) + 0.5 * f64::from(at - 20).max(0.0)).collect()
}

#[test]
fn pixdim_gives_the_spacing_where_the_sform_contradicts_it() {
    let folder = Folder::new();
    // SimpleITK takes the qform for the first, and the sform's directions and origin for the others.
    for (codes, shift) in [([1, 2], 0.0), ([0, 2], 7.0), ([1, 1], 7.0)] {
        let path = nifti(&folder, "a.nii", [1.5, 1.5, 10.0], codes, diagonal([1.0; 3], 7.0));
        let wanted = diagonal([1.5, 1.5, 10.0], shift).map(|row| row.map(f64::from));
        assert_eq!(Scan::read(&path).unwrap().grid, Grid::plain([4, 4, 3]).with_affine(wanted));
    }
}

#[test]
fn a_mask_copies_the_geometry_of_a_nifti_header() {
    let folder = Folder::new();
    for (codes, units, axes) in [([1, 2], 2, 3), ([0, 4], 3, 4), ([2, 0], 1, 3), ([0, 0], 0, 3)] {
        let path = nifti(&folder, "a.nii", [1.0, 1.0, 3.0], codes, diagonal([1.0, -1.0, 2.0], 40.0));
        let mut scan = std::fs::read(path).unwrap();
        (scan[123], scan[40]) = (units, axes);
        let mask = std::fs::read(write_mask(&folder.write("a.nii", &scan), folder.path("mask.nii"))).unwrap();
        for field in [40..56, 76..108, 123..124, 252..328] {
            assert_eq!(mask[field.clone()], scan[field]);
        }
    }
}

#[test]
fn a_tilted_series_gets_its_true_sform_and_a_qform_without_shear() {
    let folder = Folder::new();
    let mask = write_mask(&series(&folder, "ct", &[0.0, 3.0, 6.0], 15.0), folder.path("mask.nii"));
    let (sine, cosine) = 15f32.to_radians().sin_cos();
    assert_eq!(std::fs::read(&mask).unwrap()[252..256], [1, 0, 1, 0]);
    assert_close(&floats(&mask, 76, 4), &[1.0, 0.8, 0.8, 3.0]);
    assert_close(&floats(&mask, 280, 12), &[-0.8, 0., 0., 20., 0., -0.8 * cosine, 0., 30., 0., -0.8 * sine, 3., 0.]);
    // A half turn about the axis that lies 7.5 degrees from z, in either sense.
    let ((sine, cosine), qform) = (7.5f32.to_radians().sin_cos(), floats(&mask, 256, 6));
    assert_close(&qform, &[0.0, -sine * qform[2].signum(), cosine * qform[2].signum(), 20.0, 30.0, 0.0]);
}

#[test]
fn pictures_and_unnamed_spaces_keep_their_axes_and_their_place() {
    let folder = Folder::new();
    let nrrd = |fields: &str| format!("NRRD0004\ntype: uchar\nencoding: raw\n{fields}\n\nabcd");
    let flat = "sizes: 2 2\nspace dimension: 2\nspace directions: (0.3,0) (0,0.4)\nspace origin: (5,6)";
    let deep = "sizes: 2 1 2\nspace dimension: 3\nspace directions: (0.3,0,0) (0,0.4,0) (0,0,1)\nspace origin: (5,6,0)";
    let mha =
        "DimSize = 2 2\nElementSpacing = 0.3 0.4\nOffset = 5 6\nElementType = MET_UCHAR\nElementDataFile = LOCAL\nabcd";
    for (name, file, axes) in [("a.nrrd", nrrd(flat), 2), ("b.nrrd", nrrd(deep), 3), ("c.mha", mha.into(), 2)] {
        let scan = folder.write(name, file);
        assert_eq!(Scan::read(&scan).unwrap().grid.mask_extension(), "nii.gz");
        let mask = write_mask(&scan, folder.path("mask.nii"));
        assert_eq!(std::fs::read(&mask).unwrap()[40], axes);
        assert_close(&floats(&mask, 280, 12), &[-0.3, 0., 0., -5., 0., -0.4, 0., -6., 0., 0., 1., 0.]);
    }
}

#[test]
fn rounded_and_jittered_positions_are_even() {
    let rounded: Vec<f64> = (0..8).map(|at| (f64::from(at) * 6.25).round() / 10.0).collect();
    for heights in [rounded, vec![0.0, 1.15, 1.85, 3.1, 3.9, 5.0]] {
        let folder = Folder::new();
        // The sine of this tilt is 0.005.
        let mask = write_mask(&series(&folder, "ct", &heights, 0.286_490), folder.path("mask.nii"));
        let grid = Scan::read(&mask).unwrap().grid;
        assert_eq!(grid.shape[2], heights.len());
        assert_close(
            &[grid.spacing.unwrap()[2] as f32],
            &[(heights[heights.len() - 1] / (heights.len() - 1) as f64) as f32],
        );
    }
}

#[test]
fn each_slice_of_an_uneven_series_is_written_where_it_lies() {
    let thick_then_thin = vec![0.0, 5.0, 10.0, 15.0, 16.0, 17.0, 18.0, 19.0, 20.0];
    for heights in [drifting(), thick_then_thin] {
        let folder = Folder::new();
        let mask =
            Scan::read(&write_mask(&series(&folder, "images/a", &heights, 0.0), folder.path("masks/a.nii"))).unwrap();
        let ([.., step, start], values) = (mask.grid.affine.unwrap()[2], mask.samples.into_f32());
        for (at, height) in heights.iter().enumerate() {
            assert_eq!(values[16 * ((height - start) / step).round() as usize], (at + 1) as f32);
        }
        // It is a true mask of that series too.
        let truth = folder.open(&["--labels", "exact", "--foreground", "2,9"]).truth(0).unwrap();
        let wanted = (0..16 * heights.len())
            .map(|at| [1, 8].iter().position(|&z| z == at / 16).map_or(0, |class| class as u8 + 1));
        assert!(truth.classes.into_iter().eq(wanted));
    }
}

#[test]
fn a_lost_slice_is_not_taken_for_an_uneven_series() {
    let folder = Folder::new();
    let heights: Vec<f64> = (0..30).filter(|&at| at != 14).map(f64::from).collect();
    assert_mentions(&message(Scan::read(&series(&folder, "ct", &heights, 0.0))), &["after slice 14", "missing"]);
}

#[test]
fn a_mask_may_lie_where_itk_or_nibabel_put_its_image() {
    let folder = Folder::new();
    let (sine, cosine) = 15f32.to_radians().sin_cos();
    series(&folder, "images/tilted", &[0.0, 3.0, 6.0], 15.0);
    let upright = [[-0.8, 0., 0., 20.], [0., -0.8 * cosine, -3. * sine, 30.], [0., -0.8 * sine, 3. * cosine, 0.]];
    nifti(&folder, "masks/tilted.nii", [0.8, 0.8, 3.0], [0, 1], upright);
    for (name, shift) in [("itk", 0.0), ("nibabel", 40.0)] {
        nifti(&folder, &format!("images/{name}.nii"), [1.0; 3], [1, 2], diagonal([1.0; 3], 40.0));
        nifti(&folder, &format!("masks/{name}.nii"), [1.0; 3], [0, 1], diagonal([1.0; 3], shift));
    }
    assert_eq!(folder.open(&[]).cases().len(), 3);
    nifti(&folder, "masks/itk.nii", [1.0; 3], [0, 1], diagonal([1.0; 3], 20.0));
    assert_mentions(&message(folder.try_open(&[])), &["itk.nii", "mm away"]);
}

#[test]
fn a_cropped_mask_is_padded_and_any_other_smaller_one_refused() {
    let open = |origin: &str, more: &str| {
        let folder = Folder::new();
        folder.nifti("images/a.nii", [4, 3, 2], [1.0, 1.0, 3.0], |[x, ..]| x as f32);
        let place = format!("space: RAS\nspace directions: (-1,0,0) (0,1,0) (0,0,3)\nspace origin: ({origin})");
        folder.write(
            "masks/a.nrrd",
            format!("NRRD0004\ntype: uchar\nencoding: raw\nsizes: 2 2 1\n{place}{more}\n\n\x01\0\x01\0"),
        );
        let mask = folder.try_open(&[])?.truth(0)?;
        assert_eq!(mask.grid.shape, [4, 3, 2]);
        anyhow::Ok((0..24).filter(|&at| mask.classes[at] == 1).collect::<Vec<_>>())
    };
    let slicer = "\nSegment0_Name:=liver";
    assert_eq!(open("2,1,3", "").unwrap(), [18, 22]);
    assert_eq!(open("1,0,0", slicer).unwrap(), [1, 5]);
    assert_eq!(open("0,0,0", slicer).unwrap(), [0, 4], "only background lies outside");
    // At the image's own first voxel, off its lattice, and with labels outside it.
    for (origin, more) in [("1,0,0", ""), ("2.5,1,3", slicer), ("4,0,0", slicer)] {
        assert_mentions(&message(open(origin, more)), &["its size is 2x2"]);
    }
}

#[test]
fn an_analyze_mask_has_itks_reading_as_its_qform_and_nibabels_as_its_sform() {
    let folder = Folder::new();
    let mask = write_mask(&fixture("analyze.hdr"), folder.path("mask.nii"));
    assert_eq!(std::fs::read(&mask).unwrap()[252..256], [1, 0, 2, 0]);
    assert_close(&floats(&mask, 76, 4), &[1.0, 0.5, 0.75, 2.0]);
    assert_close(&floats(&mask, 256, 6), &[0., 0., 1., 0., 0., 0.]);
    assert_close(&floats(&mask, 280, 12), &[-0.5, 0., 0., 1.25, 0., 0.75, 0., -1.5, 0., 0., 2., -3.]);
}

#[test]
fn a_private_sequence_of_implicit_elements_is_passed_over() {
    let bytes = std::fs::read(fixture("series/IM1")).unwrap();
    let pixels = bytes.windows(4).position(|tag| tag == b"\xe0\x7f\x10\0").unwrap();
    // PS3.5 6.2.2: an unknown sequence of undefined length, with one item that holds a position.
    let sequence: [&[u8]; 5] = [
        b"\x05\x20\x0f\x14UN\0\0\xff\xff\xff\xff",
        b"\xfe\xff\0\xe0\xff\xff\xff\xff",
        b"\x20\0\x32\0\x06\0\0\x001\\2\\3 ",
        b"\xfe\xff\x0d\xe0\0\0\0\0",
        b"\xfe\xff\xdd\xe0\0\0\0\0",
    ];
    let folder = Folder::new();
    let path = folder.write("a.dcm", [&bytes[..pixels], &sequence.concat(), &bytes[pixels..]].concat());
    let [own, plain] = [path, fixture("series/IM1")].map(|path| Scan::read(&path).unwrap());
    assert_eq!((own.grid, own.samples), (plain.grid, plain.samples));
}

#[test]
fn the_fingerprint_follows_the_sform_and_no_assumed_space() {
    let of_nifti = |pixdim| {
        let folder = Folder::new();
        for name in ["images/a.nii", "masks/a.nii"] {
            nifti(&folder, name, pixdim, [1, 2], diagonal([-1.0, 1.0, 1.0], 0.0));
        }
        folder.open(&[]).fingerprint()
    };
    assert_eq!(of_nifti([1.5, 1.5, 10.0]), of_nifti([1.0; 3]));
    let of_nrrd = |place: &str| {
        let folder = Folder::new();
        let file = format!("NRRD0004\ntype: uchar\nencoding: raw\nsizes: 2 2 2\n{place}\n\n\x01\0\0\0\0\0\0\0");
        for name in ["images/a.nrrd", "masks/a.nrrd"] {
            folder.write(name, &file);
        }
        folder.open(&[]).fingerprint()
    };
    assert_eq!(of_nrrd("space dimension: 3\nspace directions: (1,0,0) (0,1,0) (0,0,3)"), of_nrrd("spacings: 1 1 3"));
}

#[test]
fn a_mask_that_has_lost_its_geometry_is_laid_voxel_by_voxel_when_asked() {
    let folder = Folder::new();
    folder.nifti("images/a.nii", [6, 5, 4], [-0.7, 0.7, 5.0], |[x, ..]| x as f32);
    folder.nifti("masks/a.nii", [6, 5, 4], [1.0; 3], |[x, ..]| f32::from(x < 2));
    assert_mentions(&message(folder.try_open(&[])), &["masks/a.nii", "--ignore-mask-geometry"]);
    let dataset = folder.open(&["--ignore-mask-geometry"]);
    let truth = dataset.truth(0).unwrap();
    assert_eq!((&truth.grid, &truth.classes[..6]), (&dataset.cases()[0].grid, &[1, 1, 0, 0, 0, 0][..]));
    folder.nifti("masks/a.nii", [5, 6, 4], [1.0; 3], |_| 1.0);
    assert_mentions(&message(folder.try_open(&["--ignore-mask-geometry"])), &["its size is 5x6x4"]);
}
