//! Damaged files give an error that names them: never a panic, a hang or a huge allocation.

use std::fs;
use std::path::PathBuf;

use d2hu::data::*;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed};

use crate::folder::*;

fn fixtures() -> Vec<PathBuf> {
    let files = fs::read_dir(fixture("")).unwrap().map(|entry| entry.unwrap().path());
    let mut files: Vec<_> = files.filter(|path| stem(path) != path.file_name().unwrap().to_str().unwrap()).collect();
    files.sort();
    files
}

/// The most memory that this process has held, where the system says.
fn peak_gib() -> f64 {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let kib =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim_end_matches("kB").trim().parse::<f64>().ok());
    kib.unwrap_or(0.0) / f64::from(1 << 20)
}

/// Reads `bytes` under the name of `original`, as an image and as a mask.
fn read_as(original: &std::path::Path, bytes: &[u8]) -> Result<Scan, String> {
    let (folder, name) = (Folder::new(), original.file_name().unwrap().to_str().unwrap());
    let partners = ["detached.raw", "split.raw", "pair.img", "pair.hdr", "analyze.img", "analyze.hdr"];
    for partner in partners.iter().filter(|partner| fixture(partner).file_stem() == original.file_stem()) {
        folder.copy(partner, partner);
    }
    let path = folder.write(name, bytes);
    let as_mask = LabelRule::decide(&[&path], &LabelOptions::default()).and_then(|rule| rule.read(&path));
    let as_image = Scan::read(&path).map_err(|error| format!("{error:#}"));
    for error in as_mask.err().map(|error| format!("{error:#}")).iter().chain(as_image.as_ref().err()) {
        assert!(!error.contains("its decoder gave up"), "{name} made its decoder panic");
    }
    as_image.inspect_err(|error| assert_mentions(error, &[name]))
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Config::default() })]

    /// Each case damages one file of every kind in turn, so `PROPTEST_CASES` is the count for each reader.
    #[test]
    fn changed_bytes_give_a_scan_or_an_error(
        pick: Index,
        changes in prop::collection::vec((any::<Index>(), prop_oneof![any::<u8>(), Just(0), Just(255), Just(b'9')], 1..5usize), 1..6),
    ) {
        let files = fixtures();
        let mut endings: Vec<_> = files.iter().map(|path| path.extension()).collect();
        endings.sort();
        endings.dedup();
        for ending in endings {
            let kind: Vec<_> = files.iter().filter(|path| path.extension() == ending).collect();
            let mut bytes = fs::read(kind[pick.index(kind.len())]).unwrap();
            for (at, value, length) in &changes {
                let at = at.index(bytes.len());
                bytes[at..].iter_mut().take(*length).for_each(|byte| *byte = *value);
            }
            if let Ok(scan) = read_as(kind[pick.index(kind.len())], &bytes) {
                prop_assert_eq!(scan.samples.into_f32().len(), scan.grid.voxels() * scan.channels); }
assert!(peak_gib() < 1.5, "a small file took gigabytes: {:?}", kind[pick.index(kind.len())]);
        }
    }
}

#[test]
fn a_truncated_file_is_refused_unless_every_pixel_is_there() {
    for path in fixtures() {
        let (bytes, whole) = (fs::read(&path).unwrap(), Scan::read(&path).unwrap());
        let mask = |path: &std::path::Path| {
            let one_class = options(&["--labels", "threshold"]).labels;
            LabelRule::decide(&[path], &one_class).and_then(|rule| rule.read(path)).ok()
        };
        let (folder, whole_mask) = (Folder::new(), mask(&path));
        for length in (0..24).map(|step| bytes.len() * step / 24).chain((1..12).map(|cut| bytes.len() - cut)) {
            let cut_mask = mask(&folder.write(path.file_name().unwrap().to_str().unwrap(), &bytes[..length]));
            assert!(cut_mask.is_none() || cut_mask == whole_mask, "{} was misread as a mask", path.display());
            if let Ok(scan) = read_as(&path, &bytes[..length]) {
                assert!(scan.samples == whole.samples, "{} was misread from {length} bytes", path.display());
            }
        }
    }
}

#[test]
fn headers_that_claim_too_much_are_refused_by_the_limit() {
    let patched = |name: &str, old: &[u8], new: &[u8]| {
        let bytes = fs::read(fixture(name)).unwrap();
        let at = bytes.windows(old.len()).position(|found| found == old).expect(name);
        read_as(&fixture(name), &[&bytes[..at], new, &bytes[at + old.len()..]].concat()).unwrap_err()
    };
    let mut png = Vec::new();
    drop(png::Encoder::new(&mut png, 100_000, 100_000).write_header().unwrap());
    for error in [
        read_as(&fixture("grey.png"), &png).unwrap_err(),
        patched("grey.jpg", &[8, 0, 18, 0, 20], &[8, 250, 0, 250, 0]),
        patched("grey.gif", b"a\x06\0\x05\0", b"a\xff\xff\xff\xff"),
        patched("grey.bmp", &[6, 0, 0, 0, 5, 0, 0, 0], &[0, 99, 0, 0, 0, 99, 0, 0]),
        patched("grey.tif", &[0, 1, 4, 0, 1, 0, 0, 0, 6, 0, 0, 0], &[0, 1, 4, 0, 1, 0, 0, 0, 0, 0, 0, 9]),
        patched("slope-0.nii", &[6, 0, 5, 0, 4, 0], &[0, 40, 0, 40, 0, 40]),
        patched("raw.nrrd", b"sizes: 6 5 4", b"sizes: 9999 9999 99999999999"),
        patched("raw.mha", b"DimSize = 6 5 4", b"DimSize = 9999 9999 9999"),
        patched("rgb.npy", b"(5, 6, 3), }        ", b"(99999, 99999, 3), }"),
        patched("enhanced.dcm", b"IS\x02\x004 ", b"IS\x08\x0099999999"),
    ] {
        assert_mentions(&error, &["the limit is"]);
    }
}

#[test]
fn an_oversized_tiff_is_refused_without_reading_its_pixels() {
    let mut bytes = fs::read(fixture("grey.tif")).unwrap();
    let width = bytes.windows(8).position(|entry| entry == [0, 1, 4, 0, 1, 0, 0, 0]).unwrap() + 8;
    bytes[width + 3] = 64;
    let folder = Folder::new();
    let path = folder.write("huge.tif", bytes);
    fs::File::options().write(true).open(&path).unwrap().set_len(5 << 30).unwrap();
    assert_mentions(&message(Scan::read(&path)), &["the limit is"]);
    assert!(peak_gib() < 1.5);
}

#[test]
fn every_unusable_file_is_named_at_once() {
    let folder = Folder::new();
    folder.pairs(["good", "cut-one", "cut-two", "small"]);
    for name in ["images/cut-one.png", "masks/cut-two.png"] {
        folder.write(name, &fs::read(folder.path(name)).unwrap()[..60]);
    }
    folder.save("masks/small.png", grey(8, 16, |_, _| 0));
    for (name, spacing, value) in [("nan", 1.0, f32::NAN), ("spacing", 2.0, 5.0)] {
        folder.nifti(&format!("images/{name}.nii"), [4, 4, 2], [1.0; 3], |[x, ..]| if x == 0 { value } else { 0.0 });
        folder.nifti(&format!("masks/{name}.nii"), [4, 4, 2], [spacing; 3], |_| 0.0);
    }
    folder.nifti("images/moved.nii", [6, 5, 4], [0.5, 0.75, 2.0], |_| 0.0);
    let moved = Mask { grid: Scan::read(&fixture("raw.mha")).unwrap().grid, classes: vec![0; 120] };
    let classes = LabelRule::decide(&[folder.path("masks/good.png")], &LabelOptions::default()).unwrap().classes;
    moved.write(&folder.path("masks/moved.nii"), &classes).unwrap();

    let error = message(folder.try_open(&[]));
    assert_mentions(
        &error,
        &["cut-one.png", "cut-two.png", "8x16, not 16x16", "8 of its values are NaN", "its spacing is", "mm away"],
    );
    assert_eq!(error.lines().count(), 7, "{error}");
    assert_eq!(folder.open(&["--exclude", "cut|small|nii"]).cases().len(), 1);
}
