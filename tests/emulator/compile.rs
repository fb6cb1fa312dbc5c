//! Compiles the runtime and kernel files for the host with GCC. Libraries are cached by content.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};

const COMMON_FLAGS: [&str; 7] =
    ["-std=c++17", "-march=native", "-shared", "-fPIC", "-fno-plt", "-fno-strict-aliasing", "-Wno-psabi"];
const RUNTIME_FLAGS: [&str; 5] = ["-O3", "-Wall", "-Werror", "-fno-semantic-interposition", "-flto"];
/// See runtime/memory.cpp for the sanitizers. `-nodefaultlibs` keeps their own libraries out.
const KERNEL_FLAGS: [&str; 11] = [
    "-O1",
    "-g1",
    "-fno-math-errno",
    "-fno-exceptions",
    "-fno-gnu-unique",
    "-fsanitize=thread,alignment,bounds-strict,integer-divide-by-zero,shift-exponent,signed-integer-overflow",
    "--param=tsan-instrument-func-entry-exit=0",
    "-ftrivial-auto-var-init=pattern",
    "-nodefaultlibs",
    "-Wl,--no-undefined",
    "-Wl,-Bsymbolic",
];

/// Without `__launch_bounds__` a thread may take 255 registers, and a block has 65,536.
const MOST_THREADS_WITHOUT_BOUND: &str = "256";

pub fn project_path(relative: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(relative)
}

pub fn files_in(folder: &Path, extension: &str) -> Result<Vec<PathBuf>> {
    let mut paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    paths.retain(|path| path.extension().is_some_and(|found| found == extension));
    paths.sort();
    Ok(paths)
}

pub fn runtime() -> Result<PathBuf> {
    let folder = project_path("tests/emulator/runtime");
    let sources = files_in(&folder, "cpp")?;
    let inputs = [sources.clone(), files_in(&folder, "h")?, vec![project_path("tests/emulator/intrinsics.h")]].concat();
    cached("runtime", &inputs, |library| {
        run(compiler().args(RUNTIME_FLAGS).args(&sources).arg("-o").arg(library)).map(drop)
    })
}

/// The library exports `emulator_kernels`, a table that ends with a null name.
pub fn kernel_file(source: &Path, runtime: &Path) -> Result<PathBuf> {
    let device = project_path("tests/emulator/device.h");
    let headers = files_in(source.parent().unwrap(), "cuh")?;
    let inputs = [vec![source.to_owned(), device.clone(), runtime.to_owned()], headers].concat();
    let with_source = || {
        let mut command = compiler();
        command.arg("-I").arg(project_path("cuda")).arg("-include").arg(&device).arg("-include").arg(source);
        command
    };
    cached(&source.file_stem().unwrap().to_string_lossy(), &inputs, |library| {
        let marked = run(with_source().args(["-DEMULATOR_LIST_KERNELS", "-E", "-P", "-xc++", "/dev/null"]))?;
        let entries = marked.split("@kernel@").skip(1).map(table_entry).collect::<Option<String>>();
        let entries = entries.context("a kernel is not of the form `name(const __grid_constant__ Args args)`")?;
        let table = library.with_extension("cpp");
        fs::write(&table, format!("extern \"C\" const emulator::Kernel emulator_kernels[] = {{\n{entries}{{}}}};\n"))?;
        run(with_source().args(KERNEL_FLAGS).arg(table).arg(runtime).args(["-lm", "-lc", "-lgcc", "-o"]).arg(library))
            .map(drop)
    })
    .with_context(|| format!("cannot compile {} for the emulator", source.display()))
}

/// From the text after `__global__`, with the marks of device.h.
fn table_entry(declaration: &str) -> Option<String> {
    let head = declaration.split_once("@args@")?.0;
    let name = head.rsplit_once('(')?.0.split_whitespace().last()?;
    let most_threads = head.split("@bound@").nth(1).unwrap_or(MOST_THREADS_WITHOUT_BOUND);
    Some(format!("emulator::describe<{name}>(\"{name}\", {most_threads}),\n"))
}

/// The source lines of an instruction, innermost first.
pub fn source_lines(library: &Path, offset: usize) -> Result<String> {
    let lines = run(Command::new("addr2line").arg("-sie").arg(library).arg(format!("{offset:#x}")))?;
    let places = lines.lines().filter_map(|line| line.split(' ').next()).filter(|place| place.contains(".cu"));
    Ok(places.collect::<Vec<_>>().join(", from "))
}

fn compiler() -> Command {
    let mut command = Command::new("g++");
    command.args(COMMON_FLAGS);
    command
}

fn cached(name: &str, inputs: &[PathBuf], build: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    // The predefined macros tell the compiler's version and what `-march=native` means here.
    static MACROS: LazyLock<Option<String>> =
        LazyLock::new(|| run(compiler().args(["-dM", "-E", "-xc++", "/dev/null"])).ok());
    let mut hasher = DefaultHasher::new();
    (MACROS.as_ref().context("the emulator needs g++ 12 or later")?, RUNTIME_FLAGS, KERNEL_FLAGS).hash(&mut hasher);
    for input in inputs {
        (input, fs::read(input)?).hash(&mut hasher);
    }
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("emulator");
    let library = folder.join(format!("{name}-{:016x}.so", hasher.finish()));
    fs::create_dir_all(&folder)?;
    // Test processes that run side by side build each library once, and never see half of one.
    let lock = fs::File::create(folder.join(format!("{name}.lock")))?;
    lock.lock()?;
    if !library.exists() {
        let partial = folder.join(format!("{name}.partial"));
        build(&partial)?;
        fs::rename(partial, &library)?;
    }
    Ok(library)
}

fn run(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {:?}", command.get_program()))?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
