//! Copies and nearly equal frames are found by content, and cases that merely look alike stay apart.

use d2hu::data::*;
use image::imageops::{self, FilterType};
use image::{DynamicImage, GrayImage};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::folder::*;

/// Random greys from 0 to 63, blurred into blotches of about `grain` pixels.
fn texture(seed: u64, [width, height]: [u32; 2], grain: u32) -> GrayImage {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let coarse = GrayImage::from_fn(width / grain, height / grain, |_, _| [random.random_range(0..64)].into());
    imageops::resize(&coarse, width, height, FilterType::Triangle)
}

/// Everyone has the same bright body and ribs, and a texture of their own.
fn patient(seed: u64) -> GrayImage {
    let own = texture(seed, [64, 64], 2);
    grey(64, 64, |x, y| {
        let inside = (x as f32 - 30.0).hypot(y as f32 - 33.0) < 26.0;
        own[(x, y)][0] + if inside { 100 + 12 * (y / 4 % 2) as u8 } else { 0 }
    })
}

fn add(folder: &Folder, file: &str, image: impl Into<DynamicImage>) {
    let (image, name) = (image.into(), file.rsplit_once('.').unwrap().0);
    folder.save(&format!("masks/{name}.png"), grey(image.width(), image.height(), |x, _| 255 * u8::from(x < 9)));
    folder.save(&format!("images/{file}"), image);
}

fn units(dataset: &Dataset) -> Vec<Vec<&str>> {
    let names = |unit: Vec<usize>| unit.into_iter().map(|case| dataset.cases()[case].name.as_str()).collect();
    dataset.units().into_iter().map(names).collect()
}

type Change = fn(GrayImage) -> DynamicImage;
const CHANGES: [(&str, Change); 8] = [
    ("png", |image| imageops::flip_horizontal(&image).into()),
    ("png", |image| imageops::rotate90(&image).into()),
    ("png", |image| imageops::flip_vertical(&imageops::rotate270(&image)).into()),
    ("png", |image| imageops::resize(&image, 48, 48, FilterType::CatmullRom).into()),
    ("png", |image| imageops::resize(&image, 150, 100, FilterType::Triangle).into()),
    ("png", |image| grey(64, 64, |x, y| (f32::from(image[(x, y)][0]) * 1.3 + 15.0) as u8).into()),
    ("png", |image| DynamicImage::from(image).into_rgb16().into()),
    ("jpg", |image| image.into()),
];

#[test]
fn each_kind_of_copy_joins_its_original_and_nothing_else() {
    // Few cases are all compared with each other, and many go through the index.
    for patients in [8, 300] {
        let folder = Folder::new();
        for at in 0..patients {
            let (ending, change) = CHANGES[at % CHANGES.len()];
            add(&folder, &format!("a{at:03}.png"), patient(at as u64));
            add(&folder, &format!("b{at:03}.{ending}"), change(patient(at as u64)));
        }
        assert_eq!(folder.open(&[]).units(), Vec::from_iter((0..patients).map(|at| vec![at, at + patients])));
    }
}

#[test]
fn a_case_with_dozens_of_copies_keeps_them_all() {
    let folder = Folder::new();
    for at in 0..240 {
        let (ending, change) = CHANGES[[0, 3, 7][at / 80]];
        add(&folder, &format!("c{at:03}.{ending}"), change(patient(at as u64 % 6)));
    }
    assert_eq!(folder.open(&[]).units(), Vec::from_iter((0..6).map(|at| Vec::from_iter((at..240).step_by(6)))));
}

#[test]
fn a_volume_is_known_with_other_values_and_its_axes_exchanged() {
    let folder = Folder::new();
    let write = |name: &str, shape: [usize; 3], value: &dyn Fn([usize; 3]) -> f32| {
        folder.nifti(&format!("images/{name}.nii"), shape, [1.0; 3], value);
        folder.nifti(&format!("masks/{name}.nii"), shape, [1.0; 3], |[x, ..]| f32::from(x < 2));
    };
    let volume = |seed: u64| {
        let slices = texture(seed, [40, 48 * 6], 2);
        move |[x, y, z]: [usize; 3]| f32::from(slices[(x as u32, (y + 48 * z) as u32)][0])
    };
    (0..5).for_each(|seed| write(&format!("v{seed}"), [40, 48, 6], &volume(seed)));
    let (first, second) = (volume(0), volume(1));
    write("x", [40, 48, 6], &|[x, y, z]| 0.01 * first([39 - x, y, 5 - z]) - 7.0);
    write("y", [6, 48, 40], &|[x, y, z]| second([z, y, x]));
    assert_eq!(units(&folder.open(&[])), [&["v0", "x"][..], &["v1", "y"], &["v2"], &["v3"], &["v4"]]);
}

fn with_given_split(test: impl Into<DynamicImage>, ending: &str) -> Folder {
    let folder = Folder::new();
    (0..8).for_each(|at| add(&folder, &format!("p{at}.png"), patient(at)));
    add(&folder, &format!("x.{ending}"), test);
    folder.write("test.csv", "image\np7\nx\n");
    folder.write("val.csv", "image\np6\n");
    folder
}

#[test]
fn a_given_split_is_refused_for_a_copy() {
    for (ending, change) in CHANGES {
        let folder = with_given_split(change(patient(2)), ending);
        let error = message(folder.open(&[]).split(Ratios::default(), 0));
        assert_mentions(&error, &["leaks", "copies of one image: p2 (train), x (test)"]);
        // A run that began on it goes on.
        let stored = folder.write("../stored.csv", "case,split\np2,train\nx,test\n");
        assert!(Split::read_csv(&stored, &folder.open(&[])).is_err());
        assert_eq!(Split::read_stored(&stored, &folder.open(&[])).unwrap().test, [8]);
    }
}

#[test]
fn a_given_split_is_followed_across_nearly_equal_frames_which_are_counted() {
    let frame = patient(2);
    let panned = grey(64, 64, |x, y| frame[((x + 3).min(63), y.max(1) - 1)][0]);
    let with_tool = grey(64, 64, |x, y| if (24..34).contains(&x) && y > 50 { 255 } else { frame[(x, y)][0] });
    for next in [panned, with_tool] {
        let folder = with_given_split(next, "png");
        let dataset = folder.open(&[]);
        let split = dataset.split(Ratios::default(), 0).unwrap();
        let caveats = dataset.caveats(&split);
        assert_eq!((split.test, caveats.near_training), (vec![7, 8], vec![8]));
        assert_mentions(&caveats.notes.join("\n"), &["1 test case", "x to p2", "each file was taken as one"]);
        assert!(units(&folder.open(&["--resplit"])).contains(&vec!["p2", "x"]));
    }
}

/// Each slice shares half of its texture with the next, and nothing with those further on.
fn slice(stack: u64, at: u64) -> GrayImage {
    let [own, next] = [at, at + 1].map(|at| texture(1000 * stack + at, [64, 64], 2));
    grey(64, 64, |x, y| own[(x, y)][0] + next[(x, y)][0])
}

#[test]
fn stacks_under_running_numbers_stay_together() {
    let folder = Folder::new();
    (0..160).for_each(|at| add(&folder, &format!("s{at:03}.png"), slice(at / 8, at % 8)));
    assert_eq!(folder.open(&[]).units(), Vec::from_iter((0..20).map(|at| Vec::from_iter(8 * at..8 * at + 8))));
}

#[test]
fn one_chain_is_split_in_blocks_whatever_its_names() {
    let scene = texture(0, [64 + 30, 64], 6);
    let slow_pan = |at: u64| imageops::crop_imm(&scene, at as u32, 0, 64, 64).to_image();
    let chains: [(u64, &dyn Fn(u64) -> GrayImage); 3] =
        [(1, &|at| slice(0, at)), (7, &|at| slice(0, at)), (1, &slow_pan)];
    for (stride, frame) in chains {
        let (folder, name) = (Folder::new(), |at: u64| (at * stride % 30).to_string());
        (0..30).for_each(|at| add(&folder, &format!("{}.png", name(at)), frame(at)));
        let dataset = folder.open(&[]);
        let case = |at: u64| dataset.cases().iter().position(|case| case.name == name(at)).unwrap();
        let blocks = |split: &Split| {
            let sides: Vec<Subset> = (0..30).map(|at| split.subset_of(case(at)).unwrap()).collect();
            let mut sizes: Vec<usize> = sides.chunk_by(|a, b| a == b).map(<[_]>::len).collect();
            sizes.sort();
            sizes
        };
        for seed in 0..3 {
            let split = dataset.split(Ratios::default(), seed).unwrap();
            assert_eq!(blocks(&split), [3, 6, 21]);
            assert_mentions(&dataset.caveats(&split).notes.join("\n"), &["30 cases form one chain", "in blocks"]);
        }
        let folds = dataset.folds(4, Ratios::default(), 0).unwrap();
        for fold in &folds {
            assert!(fold.val.len() == 6 && blocks(fold).len() <= 4, "{stride}: {:?}", blocks(fold));
        }
    }
}
