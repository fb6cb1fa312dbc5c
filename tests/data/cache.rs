//! The cache, and `d2hu inspect`, which fills it.

use std::fs;
use std::path::{Path, PathBuf};

use d2hu::data::*;

use crate::folder::*;

fn files(folder: &Path) -> Vec<PathBuf> {
    let entries = walkdir::WalkDir::new(folder).into_iter().map(|entry| entry.unwrap().into_path());
    let mut files: Vec<_> = entries.filter(|path| path.is_file()).collect();
    files.sort();
    files
}

fn first_slice(folder: &Folder) -> anyhow::Result<Vec<f32>> {
    let (dataset, preprocessing) = folder.prepare(&["--modality", "mri"]);
    dataset.slices(0, &preprocessing)?.get(0)
}

#[test]
fn a_changed_file_is_noticed_even_with_its_old_size_and_time() {
    let folder = Folder::new();
    folder.nifti("images/a.nii", [4, 4, 2], [1.0; 3], |[x, ..]| x as f32);
    let mask = folder.nifti("masks/a.nii", [4, 4, 2], [1.0; 3], |[x, ..]| f32::from(x < 1));
    let (before, time) = (folder.open(&[]), fs::metadata(&mask).unwrap().modified().unwrap());
    assert_eq!(folder.open(&[]).fingerprint(), before.fingerprint());
    // File times move in ticks of a few milliseconds.
    std::thread::sleep(std::time::Duration::from_millis(30));
    folder.nifti("masks/a.nii", [4, 4, 2], [1.0; 3], |[x, ..]| f32::from(x < 3));
    fs::File::options().write(true).open(&mask).unwrap().set_modified(time).unwrap();
    let after = folder.open(&[]);
    assert_eq!([&before, &after].map(|dataset| count(&dataset.truth(0).unwrap(), 1)), [8, 24]);
    assert_ne!(after.fingerprint(), before.fingerprint());
}

#[test]
fn a_cut_or_damaged_cache_is_never_used() {
    let folder = Folder::new();
    folder.pairs(["a", "b"]);
    let (right, dataset_files) = (first_slice(&folder).unwrap(), files(&folder.root()));
    let store =
        || files(&folder.cache()).into_iter().find(|path| path.extension().is_some_and(|end| end == "images")).unwrap();
    let whole = fs::read(store()).unwrap();

    // What a kill leaves behind, and what a power cut may.
    fs::rename(store(), store().with_file_name("partial")).unwrap();
    assert_eq!(first_slice(&folder).unwrap(), right);
    fs::write(store(), &whole[..whole.len() / 2]).unwrap();
    assert_eq!(first_slice(&folder).unwrap(), right);
    let index = whole.windows(8).position(|bytes| bytes == b"[{\"grid\"").unwrap();
    fs::write(store(), [&vec![0; index], &whole[index..]].concat()).unwrap();
    assert_mentions(&message(first_slice(&folder)), &["damaged", "run the command again"]);
    assert_eq!(first_slice(&folder).unwrap(), right);
    assert_eq!(files(&folder.root()), dataset_files, "the dataset's folder is left alone");
}

#[test]
fn old_stores_are_removed_and_runs_can_start_together() {
    let folder = Folder::new();
    folder.pairs(["a", "b"]);
    let (root, cache) = (&folder.root(), &folder.cache());
    std::thread::scope(|scope| {
        for size in ["8", "8", "9", "10", "11", "12"] {
            scope.spawn(move || {
                Dataset::open_with_cache(root, &options(&["--size", size]), cache).unwrap().truth(1).unwrap()
            });
        }
    });
    assert_eq!(files(cache).iter().filter(|path| path.extension().is_some_and(|end| end == "images")).count(), 3);
}

#[test]
fn the_cache_of_a_deleted_dataset_goes_and_nothing_else_does() {
    let folders = [(); 3].map(|()| Folder::new());
    let cache = folders[0].cache();
    let open = |folder: &Folder| {
        folder.pairs(["a"]);
        Dataset::open_with_cache(&folder.root(), &options(&[]), &cache).unwrap().cache_folder().to_owned()
    };
    let (kept, orphan) = (open(&folders[0]), open(&folders[1]));
    fs::create_dir(cache.join("other")).unwrap();
    fs::remove_dir_all(folders[1].root()).unwrap();
    open(&folders[2]);
    assert_eq!([kept, orphan, cache.join("other")].map(|folder| folder.exists()), [true, false, true]);
}

#[test]
fn inspect_prints_json_and_draws_the_masks() {
    let folder = Folder::new();
    folder.pairs(["a", "b", "c"]);
    folder.image("images/alone.png");
    let inspect = |arguments: &[&str]| {
        let mut command = assert_cmd::cargo::cargo_bin_cmd!("d2hu");
        command
            .env("D2HU_CACHE", folder.cache())
            .current_dir(folder.root())
            .args(["inspect", "."])
            .args(arguments)
            .assert()
    };
    let json: serde_json::Value = serde_json::from_slice(&inspect(&["--json"]).success().get_output().stdout).unwrap();
    assert_eq!([&json["cases"], &json["classes"][0]["value"], &json["classes"][0]["pixels"]], [3, 255, 3 * 64]);
    assert_eq!(json["left_out"][0]["file"], "images/alone.png");

    let text = String::from_utf8(inspect(&[]).success().get_output().stdout.clone()).unwrap();
    assert_mentions(
        &text,
        &["3 pictures", "images/alone.png: it has no mask", "192 pixels (25.00%)", "1 train, 1 val, 1 test"],
    );
    let sheet = image::open(text.lines().last().unwrap().trim_start_matches("sheet").trim()).unwrap().to_rgb8();
    let is_grey = |y: u32| sheet[(100, y)][0] == sheet[(100, y)][1];
    assert!(!is_grey(30) && is_grey(200), "only the top quarter is tinted");
    inspect(&["--sheet", "masks/a.png"]).code(1);
}

#[test]
fn stores_of_changed_files_and_long_unused_ones_go() {
    let (folder, idle) = (Folder::new(), Folder::new());
    let stores = |cache: &Path| files(cache).into_iter().filter(|path| path.extension().is_some()).collect::<Vec<_>>();
    idle.pairs(["a"]);
    let idle_cache =
        Dataset::open_with_cache(&idle.root(), &options(&[]), &folder.cache()).unwrap().cache_folder().to_owned();
    for name in ["a", "b", "c"] {
        folder.pairs([name]);
        assert_eq!([folder.open(&[]).cache_folder(), &idle_cache].map(|cache| stores(cache).len()), [4, 4]);
        std::thread::sleep(std::time::Duration::from_millis(30));
    }
    let long_ago = std::time::SystemTime::now() - std::time::Duration::from_secs(31 * 24 * 3600);
    stores(&idle_cache).iter().for_each(|store| fs::File::open(store).unwrap().set_modified(long_ago).unwrap());
    folder.open(&[]);
    assert!(stores(&idle_cache).is_empty());
}

#[test]
fn slices_that_are_larger_than_any_input_are_cached() {
    let folder = Folder::new();
    folder.save("images/a.png", grey(9000, 2, |x, _| x as u8));
    folder.save("masks/a.png", grey(9000, 2, |x, _| u8::from(x < 50)));
    let (dataset, preprocessing) = folder.prepare(&["--fit", "patches", "--size", "64"]);
    assert_eq!(dataset.slices(0, &preprocessing).unwrap().size(), Size { width: 9000, height: 2 });
}
