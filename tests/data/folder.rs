//! A temporary dataset, and ways to fill it.

use std::cell::Cell;
use std::fs;
use std::path::{Path, PathBuf};

use clap::Parser;
use d2hu::data::*;
use image::{DynamicImage, GrayImage};

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/fixtures").join(name)
}

/// The options that these flags give.
pub fn options(flags: &[&str]) -> DataOptions {
    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        options: DataOptions,
    }
    Flags::parse_from(["d2hu"].iter().chain(flags)).options
}

pub fn grey(width: u32, height: u32, value: impl Fn(u32, u32) -> u8) -> GrayImage {
    GrayImage::from_fn(width, height, |x, y| [value(x, y)].into())
}

/// The whole message of an error.
#[track_caller]
pub fn message<T>(result: anyhow::Result<T>) -> String {
    format!("{:#}", result.err().expect("this should be refused"))
}

#[track_caller]
pub fn assert_mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is missing from: {text}");
    }
}

pub fn count(mask: &Mask, class: u8) -> usize {
    mask.classes.iter().filter(|&&other| other == class).count()
}

pub struct Folder {
    temporary: tempfile::TempDir,
    images: Cell<u32>,
}

impl Folder {
    pub fn new() -> Self {
        let folder = Self { temporary: tempfile::tempdir().unwrap(), images: Cell::new(0) };
        fs::create_dir(folder.root()).unwrap();
        folder
    }

    pub fn root(&self) -> PathBuf {
        self.temporary.path().join("data")
    }

    pub fn cache(&self) -> PathBuf {
        self.temporary.path().join("cache")
    }

    /// The path of a file, whose folder then exists.
    pub fn path(&self, name: &str) -> PathBuf {
        let path = self.root().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
        fs::write(self.path(name), bytes).unwrap();
        self.path(name)
    }

    pub fn copy(&self, fixture_name: &str, name: &str) -> PathBuf {
        self.write(name, fs::read(fixture(fixture_name)).unwrap())
    }

    /// A name with no extension of a picture still gets a PNG, which is read by its content.
    pub fn save(&self, name: &str, picture: impl Into<DynamicImage>) -> PathBuf {
        let format = image::ImageFormat::from_path(name).ok().filter(|format| format.writing_enabled());
        let format = format.filter(|format| *format != image::ImageFormat::Gif).unwrap_or(image::ImageFormat::Png);
        picture.into().save_with_format(self.path(name), format).unwrap();
        self.path(name)
    }

    /// A 16x16 image unlike any other in the folder.
    pub fn image(&self, name: &str) {
        let number = self.images.replace(self.images.get() + 1);
        self.save(name, grey(16, 16, |x, y| if y < 8 { (x * 9) as u8 } else { (number * 3) as u8 }));
    }

    /// A 16x16 mask whose foreground is these whole rows.
    pub fn mask(&self, name: &str, rows: std::ops::Range<u32>) {
        self.save(name, grey(16, 16, |_, y| if rows.contains(&y) { 255 } else { 0 }));
    }

    /// `images/NAME.png` and `masks/NAME.png` for each name.
    pub fn pairs<S: AsRef<str>>(&self, names: impl IntoIterator<Item = S>) {
        for name in names {
            self.image(&format!("images/{}.png", name.as_ref()));
            self.mask(&format!("masks/{}.png", name.as_ref()), 0..4);
        }
    }

    /// A float NIfTI file with an sform. The offsets are those of `nifti1.h`.
    pub fn nifti(
        &self,
        name: &str,
        shape: [usize; 3],
        spacing: [f32; 3],
        value: impl Fn([usize; 3]) -> f32,
    ) -> PathBuf {
        let mut bytes = fs::read(fixture("slope-0.nii")).unwrap()[..352].to_vec();
        let mut put = |at: usize, part: &[u8]| bytes[at..at + part.len()].copy_from_slice(part);
        put(42, bytemuck::cast_slice(&shape.map(|side| side as i16)));
        put(70, bytemuck::cast_slice(&[16i16, 32]));
        put(80, bytemuck::cast_slice(&spacing));
        put(280, bytemuck::cast_slice(&[[spacing[0], 0., 0., 0.], [0., spacing[1], 0., 0.], [0., 0., spacing[2], 0.]]));
        let index = |at: usize| [at % shape[0], at / shape[0] % shape[1], at / shape[0] / shape[1]];
        bytes.extend((0..shape.iter().product()).flat_map(|at| value(index(at)).to_le_bytes()));
        self.write(name, bytes)
    }

    pub fn try_open(&self, flags: &[&str]) -> anyhow::Result<Dataset> {
        Dataset::open_with_cache(&self.root(), &options(flags), &self.cache())
    }

    #[track_caller]
    pub fn open(&self, flags: &[&str]) -> Dataset {
        self.try_open(flags).unwrap()
    }

    /// The dataset, and its preprocessing with every case trained on.
    #[track_caller]
    pub fn prepare(&self, flags: &[&str]) -> (Dataset, Preprocessing) {
        let dataset = self.open(flags);
        let split = Split { train: (0..dataset.cases().len()).collect(), ..Split::default() };
        let preprocessing = dataset.preprocessing(&split).unwrap();
        (dataset, preprocessing)
    }
}
