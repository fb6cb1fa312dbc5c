//! A temporary folder with a small dataset, and ways to run `d2hu` in it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use d2hu::checkpoint::Checkpoint;
use image::{GrayImage, Luma, Rgb, RgbImage};
use serde_json::Value;
use tempfile::TempDir;

/// The smallest network, with four steps to an epoch on [`Sandbox::with_data`].
pub const TINY: &str = "--model unet --max-width 32 --batch 2 --device cpu";
pub const CASES: u32 = 12;

pub struct Sandbox(TempDir);

/// What a command printed.
pub struct Printed {
    pub out: String,
    pub err: String,
}

impl Sandbox {
    /// With the committed checkpoint as the run `fixture`.
    pub fn new() -> Self {
        let sandbox = Self(TempDir::new().unwrap());
        for file in fs::read_dir(repository("tests/cli/fixture")).unwrap().map(Result::unwrap) {
            fs::copy(file.path(), sandbox.fresh(&format!("fixture/{}", file.file_name().display()))).unwrap();
        }
        sandbox
    }

    /// With a dataset of 64x64 images and one class in `data`.
    pub fn with_data() -> Self {
        let sandbox = Self::new();
        sandbox.write_dataset("data", [64, 64], &[255]);
        sandbox
    }

    /// Each class is a disc of its own colour, in a place that depends on the case.
    pub fn write_dataset(&self, folder: &str, [width, height]: [u32; 2], values: &[u8]) {
        for case in 0..CASES {
            let class = |x: u32, y: u32| {
                (0..values.len() as u32).find(|class| {
                    let (cx, cy) = ((case * 29 + class * 23) % (width - 24), (case * 17 + class * 19) % (height - 24));
                    x.abs_diff(cx + 12).pow(2) + y.abs_diff(cy + 12).pow(2) < 130
                })
            };
            let image = RgbImage::from_fn(width, height, |x, y| {
                let noise = |channel: u32| (x * 73 + y * 151 + case * 31 + channel * 17).pow(2) % 41;
                Rgb([0, 1, 2]
                    .map(|channel| (40 + noise(channel) + 150 * u32::from(class(x, y) == Some(channel))) as u8))
            });
            let mask =
                GrayImage::from_fn(width, height, |x, y| Luma([class(x, y).map_or(0, |at| values[at as usize])]));
            image.save(self.fresh(&format!("{folder}/images/case{case:02}.png"))).unwrap();
            mask.save(self.fresh(&format!("{folder}/masks/case{case:02}.png"))).unwrap();
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// The path of a file to write, whose folder now exists.
    pub fn fresh(&self, name: &str) -> PathBuf {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        self.path(name)
    }

    pub fn copy(&self, from: &str, to: &str) {
        fs::copy(self.path(from), self.fresh(to)).unwrap();
    }

    pub fn bytes(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    pub fn text(&self, name: &str) -> String {
        String::from_utf8(self.bytes(name)).unwrap()
    }

    pub fn json(&self, name: &str) -> Value {
        serde_json::from_slice(&self.bytes(name)).unwrap()
    }

    pub fn grey(&self, name: &str) -> GrayImage {
        image::open(self.path(name)).unwrap_or_else(|error| panic!("{name}: {error}")).into_luma8()
    }

    /// The values of a probability map, from 0 to 1.
    pub fn probabilities(&self, name: &str) -> Vec<f32> {
        image::open(self.path(name)).unwrap().to_luma32f().into_raw()
    }

    /// Of a run's `history.csv`.
    pub fn column(&self, run: &str, name: &str) -> Vec<String> {
        let mut csv = csv::Reader::from_path(self.path(&format!("{run}/history.csv"))).unwrap();
        let at = csv.headers().unwrap().iter().position(|heading| heading == name).unwrap();
        csv.records().map(|record| record.unwrap()[at].to_owned()).collect()
    }

    pub fn checkpoint(&self, name: &str) -> Checkpoint {
        Checkpoint::read(&self.path(name)).unwrap()
    }

    /// Any program, to be run in the sandbox.
    pub fn program(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.0.path()).env("D2HU_CACHE", self.path(".cache")).env("HF_HOME", self.path(".hub"));
        // No test may reach the real hub, or send anyone's token anywhere.
        for (name, _) in std::env::vars_os() {
            if name != "HF_HOME" && ["HF_", "HUGGING"].iter().any(|start| name.to_string_lossy().starts_with(start)) {
                command.env_remove(name);
            }
        }
        command.env("HF_HUB_OFFLINE", "1");
        command
    }

    pub fn d2hu(&self, arguments: &str) -> Command {
        let mut command = self.program(env!("CARGO_BIN_EXE_d2hu"));
        command.args(arguments.split_whitespace());
        command
    }

    #[track_caller]
    pub fn run(&self, arguments: &str) -> Printed {
        finish(&mut self.d2hu(arguments), 0)
    }

    #[track_caller]
    pub fn run_json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.run(arguments).out).unwrap()
    }

    /// Expects the exit status `status` and a message that holds `words`.
    #[track_caller]
    pub fn refuses(&self, arguments: &str, status: i32, words: &str) -> String {
        let message = finish(&mut self.d2hu(arguments), status).err;
        assert!(message.contains(words), "`{arguments}` does not say {words:?}:\n{message}");
        message
    }
}

#[track_caller]
pub fn finish(command: &mut Command, status: i32) -> Printed {
    let output = command.output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(output.status.code(), Some(status), "{command:?}\n{out}\n{err}");
    Printed { out, err }
}

pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

pub fn largest_difference(a: &[f32], b: &[f32]) -> f32 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max)
}
