//! Compiles each `cuda/*.cu` to a fatbin, and lists them in `kernels.rs` for the driver to embed.

#[path = "build/bindings.rs"]
mod bindings;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::{env, fs, thread};

/// Machine code for Ampere, Ada and Hopper, and PTX that the driver compiles for later chips. Only the PTX for
/// compute_90 lets a kernel start early.
/// `tools/check_kernels.py` reads the log that `-v` gives.
const FLAGS: [&str; 9] = [
    "-fatbin",
    "-std=c++17",
    "-O3",
    "-lineinfo",
    "-Xptxas=-v",
    "-Xfatbin=-compress-all",
    "-gencode=arch=compute_80,code=[sm_80,compute_80]",
    "-gencode=arch=compute_90,code=compute_90",
    "-gencode=arch=compute_90a,code=sm_90a",
];

fn main() {
    println!("cargo::rerun-if-changed=build.rs"); // tools/get-nvcc touches it
    println!("cargo::rerun-if-env-changed=NVCC");
    let out = PathBuf::from(env::var_os("OUT_DIR").unwrap());
    println!("cargo::rerun-if-changed=cuda");
    let sources = [files_ending_in("cuh"), files_ending_in("cu")].concat();
    fs::write(out.join("bindings.rs"), bindings::generate(&sources)).unwrap();
    let (mut version, mut images) = (None, Vec::new());
    // Clippy has a build folder of its own and makes no binary, so it need not wait for the kernels.
    if !env::var("RUSTC_WORKSPACE_WRAPPER").is_ok_and(|wrapper| wrapper.contains("clippy-driver")) {
        if let Some(nvcc) = find_nvcc() {
            println!("cargo::rerun-if-changed={}", nvcc.display());
            let banner = run(Command::new(&nvcc).arg("--version"));
            version = Some(release(&banner));
            images = compile_all(&nvcc, &banner, &out);
        } else {
            println!("cargo::rerun-if-env-changed=PATH");
            println!("cargo::rerun-if-env-changed=CUDA_HOME");
            println!(
                "cargo::warning=no nvcc, so this binary is CPU-only. For a GPU, build again with nvcc on the PATH or in NVCC (docs/install.md)."
            );
        }
    }
    let images: String = images.iter().map(|path| format!("include_bytes!({path:?}), ")).collect();
    let source =
        format!("const NVCC_RELEASE: Option<(i32, i32)> = {version:?};\nstatic FATBINS: &[&[u8]] = &[{images}];\n");
    fs::write(out.join("kernels.rs"), source).unwrap();
}

fn find_nvcc() -> Option<PathBuf> {
    if let Some(named) = env::var_os("NVCC").filter(|name| !name.is_empty()) {
        return Some(named.into());
    }
    let mut folders: Vec<_> = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect();
    folders.extend(env::var_os("CUDA_HOME").map(|home| Path::new(&home).join("bin")));
    folders.push(".tools/cuda/bin".into());
    let name = format!("nvcc{}", env::consts::EXE_SUFFIX);
    // nvcc finds its headers from its own path, so links are resolved.
    folders.iter().find_map(|folder| folder.join(&name).canonicalize().ok())
}

/// The major and minor version in a line such as "Cuda compilation tools, release 13.0, V13.0.88".
fn release(banner: &str) -> (i32, i32) {
    let parse = || {
        let (major, minor) = banner.split_once("release ")?.1.split_once(',')?.0.split_once('.')?;
        Some((major.parse().ok()?, minor.parse().ok()?))
    };
    match parse() {
        Some(release) if release.0 >= 12 => release,
        _ => panic!("the kernels need nvcc 12 or later. Name one with NVCC=/path/to/nvcc. This one says:\n{banner}"),
    }
}

fn files_ending_in(extension: &str) -> Vec<PathBuf> {
    let all = fs::read_dir("cuda").unwrap().map(|entry| entry.unwrap().path());
    let mut paths: Vec<_> = all.filter(|path| path.extension().is_some_and(|found| found == extension)).collect();
    paths.sort();
    paths
}

/// Returns the fatbins. A file is compiled again only when it, a header, the flags or nvcc changed.
fn compile_all(nvcc: &Path, banner: &str, out: &Path) -> Vec<PathBuf> {
    // nvcc 12.0, which Ubuntu 24.04 has, crashes on line information for sm_90a.
    let flags: Vec<_> = FLAGS.into_iter().filter(|&flag| flag != "-lineinfo" || release(banner) != (12, 0)).collect();
    let mut common = DefaultHasher::new();
    (banner, &flags).hash(&mut common);
    for header in files_ending_in("cuh") {
        fs::read(header).unwrap().hash(&mut common);
    }
    let image_of = |source: &PathBuf| out.join(source.file_name().unwrap()).with_extension("fatbin");
    let compile = |source: &PathBuf| {
        let (image, mut hasher) = (image_of(source), common.clone());
        fs::read(source).unwrap().hash(&mut hasher);
        let (stamp, digest) = (image.with_extension("stamp"), hasher.finish().to_string());
        if fs::read_to_string(&stamp).is_ok_and(|found| found == digest) {
            return;
        }
        fs::write(&stamp, "").unwrap();
        let log = run(Command::new(nvcc).args(&flags).arg(source).arg("-o").arg(&image));
        fs::write(image.with_extension("log"), log).unwrap();
        fs::write(stamp, digest).unwrap();
    };

    let sources = files_ending_in("cu");
    let queue = Mutex::new(sources.iter());
    let next = || queue.lock().unwrap().next();
    thread::scope(|scope| {
        for _ in 0..env::var("NUM_JOBS").unwrap().parse().unwrap() {
            scope.spawn(|| std::iter::from_fn(next).for_each(compile));
        }
    });
    sources.iter().map(image_of).collect()
}

/// Returns all that the command printed, or stops the build with it.
fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{command:?} failed:\n{printed}");
    printed
}
