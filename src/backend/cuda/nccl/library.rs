//! Finds NCCL at run time, and binds the few functions of `nccl.h` that d2hu calls.
//!
//! cudarc's own loader is of no use here: it never tries `libnccl.so.2`, the only name that pip's packages have.

use std::env;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use cudarc::driver::sys::CUstream;

/// Names the library's file, in place of the search.
const VARIABLE: &str = "D2HU_NCCL";
const FILE: &str = "libnccl.so.2";
const REMEDY: &str = "Run `pip install nvidia-nccl-cu12` (or nvidia-nccl-cu13, under a driver for CUDA 13) in an \
                      active environment, or set D2HU_NCCL to the path of libnccl.so.2";

/// `ncclResult_t`. It stays an integer, since later releases add codes.
pub type Status = c_int;
/// `ncclComm_t`.
pub type Handle = *mut c_void;

pub const SUCCESS: Status = 0;
pub const IN_PROGRESS: Status = 7;
pub const SUM: c_int = 0;
pub const UINT8: c_int = 1;
pub const FLOAT32: c_int = 7;
pub const FLOAT64: c_int = 8;

/// `ncclUniqueId`.
#[repr(C)]
pub struct UniqueId(pub [c_char; 128]);

macro_rules! functions {
    ($($field:ident = $symbol:ident($($argument:ty),*) -> $result:ty;)*) => {
        pub struct Library {
            $(pub $field: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl Library {
            /// The library is never unloaded, since NCCL's threads may outlive any owner.
            fn bind(library: libloading::Library) -> Result<Self> {
                let library = Box::leak(Box::new(library));
                // SAFETY: the signatures are those of nccl.h, which NCCL 2 has never changed.
                Ok(Self { $($field: *unsafe { library.get(stringify!($symbol)) }?,)* })
            }
        }
    };
}

functions! {
    version = ncclGetVersion(*mut c_int) -> Status;
    unique_id = ncclGetUniqueId(*mut UniqueId) -> Status;
    join = ncclCommInitRank(*mut Handle, c_int, UniqueId, c_int) -> Status;
    destroy = ncclCommDestroy(Handle) -> Status;
    group_start = ncclGroupStart() -> Status;
    group_end = ncclGroupEnd() -> Status;
    all_reduce = ncclAllReduce(*const c_void, *mut c_void, usize, c_int, c_int, Handle, CUstream) -> Status;
    broadcast = ncclBroadcast(*const c_void, *mut c_void, usize, c_int, c_int, Handle, CUstream) -> Status;
    async_error = ncclCommGetAsyncError(Handle, *mut Status) -> Status;
    error_name = ncclGetErrorString(Status) -> *const c_char;
    last_error = ncclGetLastError(Handle) -> *const c_char;
}

impl Library {
    pub fn load() -> Result<Self> {
        let given = env::var_os(VARIABLE).filter(|path| !path.is_empty()).map(PathBuf::from);
        let path = given.or_else(|| environments().find_map(|root| installed_in(&root))).unwrap_or(FILE.into());
        // SAFETY: this loads NVIDIA's library, whose initializers ask nothing of the caller.
        let library = unsafe { libloading::Library::new(&path) };
        let library = library.with_context(|| format!("several GPUs need NCCL, which cannot be loaded. {REMEDY}"))?;
        Self::bind(library).with_context(|| format!("{} is not NCCL 2.13 or later. {REMEDY}", path.display()))
    }

    /// Such as `2.27.5`.
    pub fn release(&self) -> Result<String> {
        let mut code = 0;
        // SAFETY: it writes one integer.
        self.check(unsafe { (self.version)(&mut code) })?;
        Ok(format!("{}.{}.{}", code / 10_000, code / 100 % 100, code % 100))
    }

    pub fn check(&self, status: Status) -> Result<()> {
        // SAFETY: both return strings that the library owns, and the second ignores its argument.
        let words = || unsafe {
            let texts = [(self.error_name)(status), (self.last_error)(std::ptr::null_mut())];
            texts.map(|text| CStr::from_ptr(text).to_string_lossy()).join(". ")
        };
        ensure!(status == SUCCESS, "NCCL failed: {}", words().trim_end_matches([' ', '.', '\n']));
        Ok(())
    }
}

/// The Python or conda environment that holds this program, then those on the path.
fn environments() -> impl Iterator<Item = PathBuf> {
    let own = env::current_exe().ok().and_then(|program| Some(program.parent()?.to_owned()));
    let on_path: Vec<_> = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect();
    own.into_iter().chain(on_path).filter(|bin| bin.is_absolute()).filter_map(|bin| Some(bin.parent()?.to_owned()))
}

/// Where pip has put the library in an environment.
fn installed_in(environment: &Path) -> Option<PathBuf> {
    let pythons = environment.join("lib").read_dir().ok()?.flatten();
    let pythons = pythons.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"python"));
    pythons.map(|python| python.path().join("site-packages/nvidia/nccl/lib").join(FILE)).find(|path| path.exists())
}
