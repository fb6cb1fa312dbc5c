//! Loads the compiled kernels, and calls the C++ runtime.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use d2hu::backend::cuda::gpu::{Chip, Launch};
use libloading::Library;
use rayon::prelude::*;

use super::compile;

/// `Kernel` in intrinsics.h.
#[repr(C)]
pub struct Entry {
    name: *const c_char,
    pub argument_bytes: u32,
    pub most_threads: u32,
    functions: [usize; 2],
}

// SAFETY: an entry is constant data in a library that stays loaded.
unsafe impl Sync for Entry {}

/// `Request` in runtime/machine.h.
#[repr(C)]
struct Request<'a> {
    kernel: &'a Entry,
    args: *const u8,
    readable: *const [u64; 2],
    readable_count: usize,
    writable: *const [u64; 2],
    writable_count: usize,
    seed: u64,
    grid: [u32; 3],
    threads: u32,
    dynamic_shared_bytes: u32,
    most_shared_bytes: u32,
    has_wgmma: bool,
}

/// `Fault` in runtime/machine.h.
#[repr(C)]
struct Fault {
    code_offset: usize,
    message: [u8; 512],
}

/// The kernels of one folder.
pub struct Kernels {
    by_name: BTreeMap<String, (&'static Entry, PathBuf)>,
    launch: unsafe extern "C" fn(&Request, &mut Fault),
}

impl Kernels {
    pub fn compile(folder: &Path) -> Result<Self> {
        let runtime = compile::runtime()?;
        let sources = compile::files_in(folder, "cu")?;
        // A pool of its own: a test that waits for this may be a thread of the global one.
        let libraries: Result<Vec<_>> = rayon::ThreadPoolBuilder::new().build()?.install(|| {
            sources.par_iter().with_max_len(1).map(|source| compile::kernel_file(source, &runtime)).collect()
        });
        let mut by_name = BTreeMap::new();
        for library in libraries? {
            // SAFETY: compile.rs wrote this table, and ended it with a null name.
            unsafe {
                let mut entry = *load(&library)?.get::<*const Entry>(b"emulator_kernels")?;
                while !(*entry).name.is_null() {
                    let name = CStr::from_ptr((*entry).name).to_str()?;
                    ensure!(
                        by_name.insert(name.into(), (&*entry, library.clone())).is_none(),
                        "two kernels are {name}"
                    );
                    entry = entry.add(1);
                }
            }
        }
        // SAFETY: this is its signature in runtime/scheduler.cpp.
        Ok(Self { by_name, launch: *unsafe { load(&runtime)?.get(b"emulator_launch") }? })
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.by_name.keys().map(String::as_str)
    }

    pub fn entry(&self, name: &str) -> Result<&Entry> {
        Ok(self.by_name.get(name).context("there is no such kernel")?.0)
    }

    /// # Safety
    /// The launch has passed `limits::check_launch`, and its ranges are memory that nothing else uses meanwhile.
    pub unsafe fn run(&self, launch: &Launch, chip: &Chip, seed: u64) -> Result<()> {
        let (kernel, library) = &self.by_name[&launch.kernel];
        let (readable, writable) = (merged(launch.reads.iter().chain(&launch.writes)), merged(launch.writes.iter()));
        let request = Request {
            kernel,
            args: launch.args.as_ptr(),
            readable: readable.as_ptr(),
            readable_count: readable.len(),
            writable: writable.as_ptr(),
            writable_count: writable.len(),
            seed,
            grid: launch.grid,
            threads: launch.threads,
            dynamic_shared_bytes: launch.shared_bytes,
            most_shared_bytes: chip.shared_bytes,
            has_wgmma: chip.has_wgmma,
        };
        let mut fault = Fault { code_offset: 0, message: [0; 512] };
        // SAFETY: the runtime stops a kernel before it touches anything outside these ranges.
        unsafe { (self.launch)(&request, &mut fault) };
        match CStr::from_bytes_until_nul(&fault.message)?.to_str()? {
            "" => Ok(()),
            message if fault.code_offset == 0 => bail!("{message}"),
            message => bail!("{message}, at {}", compile::source_lines(library, fault.code_offset)?),
        }
    }
}

fn load(path: &Path) -> Result<&'static Library> {
    // SAFETY: compile.rs built it, and it has no initializer that does anything.
    Ok(Box::leak(Box::new(unsafe { Library::new(path) }?)))
}

/// Sorted, with ranges that touch made one.
pub fn merged<'a>(ranges: impl Iterator<Item = &'a Range<u64>>) -> Vec<[u64; 2]> {
    let mut ranges: Vec<_> = ranges.filter(|range| !range.is_empty()).map(|range| [range.start, range.end]).collect();
    ranges.sort_unstable();
    ranges.dedup_by(|next, kept| {
        let touches = next[0] <= kept[1];
        kept[1] = if touches { kept[1].max(next[1]) } else { kept[1] };
        touches
    });
    ranges
}
