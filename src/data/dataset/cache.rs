//! Files of decoded data in the user's cache folder, mapped into memory.
//!
//! A store is its records, then a JSON index, then a footer that points to the index. It is written under another name
//! and renamed when whole, so a kill leaves no half store. Its name is a hash of all that it was made from. Every record
//! carries a checksum, which catches what a power cut or a bad disk leaves behind.

use std::cmp::Reverse;
use std::fs::{self, File};
use std::io::{Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, bail};
use memmap2::Mmap;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::atomic;

/// Raise this whenever decoding, resizing or an index changes.
const VERSION: u32 = 14;
/// How many stores of one kind a dataset keeps, such as one for each size.
const KEPT: usize = 3;
/// A store that has not been opened for this long is removed.
const UNUSED: Duration = Duration::from_secs(30 * 24 * 3600);
const LOCK: &str = "lock";
/// The file that holds the path of a cache's dataset.
const ORIGIN: &str = "d2hu-origin";
/// Records start at multiples of this, so that they can be read in place as floats.
const ALIGNMENT: u64 = 16;

/// The folder that `D2HU_CACHE` names, or else `d2hu` in the user's cache folder.
pub(crate) fn default_root() -> Result<PathBuf> {
    let chosen = std::env::var_os("D2HU_CACHE").filter(|path| !path.is_empty()).map(PathBuf::from);
    chosen.or_else(|| Some(dirs::cache_dir()?.join("d2hu"))).context("there is no cache folder; set D2HU_CACHE to one")
}

/// The state of a file.
pub(crate) struct Stamp {
    /// Changes whenever the file is replaced or written to.
    pub hash: u64,
    /// When that last happened.
    pub changed: SystemTime,
}

pub(crate) fn stamp(path: &Path) -> Stamp {
    let facts = fs::metadata(path).ok().map(|file| {
        let modified = file.modified().unwrap_or(UNIX_EPOCH);
        // Copies and archives keep the modification time, but nothing can keep the time of the last change.
        #[cfg(unix)]
        let changed = {
            use std::os::unix::fs::MetadataExt;
            UNIX_EPOCH + Duration::new(file.ctime().max(0) as u64, file.ctime_nsec() as u32)
        };
        #[cfg(not(unix))]
        let changed = modified;
        (file.len(), modified, changed)
    });
    let hash = stable_hash(&(path.as_os_str().as_encoded_bytes(), format!("{facts:?}")));
    Stamp { hash, changed: facts.map_or(UNIX_EPOCH, |facts| facts.2) }
}

/// Where some bytes lie in a store.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Record(u64, u64, u64, u64);

/// Appends records from many threads.
pub(crate) struct Writer {
    /// The file, its length, and the number of records.
    state: Mutex<(File, u64, u64)>,
    folder: PathBuf,
    failure: Mutex<Option<std::io::Error>>,
}

impl Writer {
    /// A failed write is reported once, when the store is finished, and not as a fault of each scan.
    pub fn put(&self, bytes: &[u8]) -> Record {
        let checksum = xxh3_64(bytes);
        let (file, end, count) = &mut *self.state.lock().expect("writing does not panic");
        let record = Record(*count, end.next_multiple_of(ALIGNMENT), bytes.len() as u64, checksum);
        if let Err(error) = file.seek(SeekFrom::Start(record.1)).and_then(|_| file.write_all(bytes)) {
            self.failure.lock().expect("writing does not panic").get_or_insert(error);
        }
        (*end, *count) = (record.1 + record.2, *count + 1);
        record
    }

    fn finish(self, index: &impl Serialize) -> Result<()> {
        let index = self.put(&serde_json::to_vec(index)?);
        self.put(bytemuck::bytes_of(&index));
        let failure = self.failure.into_inner().expect("writing does not panic");
        failure.map_or(Ok(()), Err).with_context(|| cannot_write(&self.folder))
    }
}

fn cannot_write(folder: &Path) -> String {
    format!("cannot write the cache in {}; free some space, or set D2HU_CACHE to another folder", folder.display())
}

/// A finished store.
pub(crate) struct Store {
    map: Mmap,
    path: PathBuf,
    verified: Vec<AtomicBool>,
}

impl Store {
    pub fn get(&self, Record(number, start, length, checksum): Record) -> Result<&[u8]> {
        let bytes = self.map.get(start as usize..).and_then(|rest| rest.get(..length as usize));
        if let (Some(bytes), Some(verified)) = (bytes, self.verified.get(number as usize))
            && (verified.load(Relaxed) || xxh3_64(bytes) == checksum)
        {
            verified.store(true, Relaxed);
            return Ok(bytes);
        }
        fs::remove_file(&self.path).ok();
        bail!("the cache file {} was damaged and has been removed; run the command again", self.path.display())
    }

    fn open<I: DeserializeOwned>(path: &Path) -> Result<(Self, I)> {
        let file = File::open(path)?;
        // SAFETY: a store is never written once it has its final name; it is only ever unlinked.
        let map = unsafe { Mmap::map(&file)? };
        let footer = map.last_chunk::<{ size_of::<Record>() }>().context("the store is cut short")?;
        let index: Record = bytemuck::pod_read_unaligned(footer);
        // A damaged footer may claim any number of records.
        let verified = (0..=index.0.min(map.len() as u64)).map(|_| AtomicBool::new(false)).collect();
        let store = Self { map, path: path.into(), verified };
        let index = serde_json::from_slice(store.get(index)?)?;
        file.set_modified(SystemTime::now()).ok();
        Ok((store, index))
    }
}

fn lock(folder: &Path) -> std::io::Result<File> {
    File::create(folder.join(LOCK)).and_then(|file| file.lock().map(|()| file))
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// When a store was last opened.
fn last_used(path: &Path) -> SystemTime {
    fs::metadata(path).and_then(|file| file.modified()).unwrap_or_else(|_| SystemTime::now())
}

/// Removes the caches of datasets that have been moved or deleted, and whatever has long gone unused. A run that has a
/// store open keeps its contents.
fn remove_stale(root: &Path, own: &Path) {
    let is_old = |path: &PathBuf| last_used(path).elapsed().is_ok_and(|age| age > UNUSED);
    for folder in entries(root).filter(|folder| folder != own) {
        let Ok(dataset) = fs::read_to_string(folder.join(ORIGIN)) else { continue };
        if matches!(fs::exists(dataset), Ok(false)) {
            fs::remove_dir_all(folder).ok();
        } else {
            let stores = entries(&folder).filter(|path| !path.ends_with(ORIGIN) && !path.ends_with(LOCK));
            stores.filter(is_old).for_each(|path| drop(fs::remove_file(path)));
        }
    }
}

/// The stores of one dataset.
pub(crate) struct Cache {
    pub folder: PathBuf,
    /// When any of the dataset's files last changed.
    changed: SystemTime,
}

impl Cache {
    pub fn new(root: &Path, dataset: &Path, changed: SystemTime) -> Result<Self> {
        let name = dataset.file_name().unwrap_or_default().to_string_lossy();
        let name: String = name.chars().filter(|c| c.is_alphanumeric() || *c == '-').take(40).collect();
        let folder = root.join(format!("{name}-{:016x}", stable_hash(&dataset.to_string_lossy())));
        remove_stale(root, &folder);
        if !folder.join(ORIGIN).exists() {
            // Written whole, as another run must not read half a path and find that there is no such folder.
            let note = || -> Result<()> {
                fs::create_dir_all(&folder)?;
                let _lock = lock(&folder)?;
                atomic::write(&folder.join(ORIGIN), dataset.as_os_str().as_encoded_bytes())
            };
            note().with_context(|| cannot_write(root))?;
        }
        Ok(Self { folder, changed })
    }

    /// The store of this `kind` that was made from `inputs`, with its index. `build` makes it if there is none.
    pub fn load_or_build<I: Serialize + DeserializeOwned>(
        &self,
        kind: &str,
        inputs: &impl Serialize,
        build: impl FnOnce(&Writer) -> Result<I>,
    ) -> Result<(Store, I)> {
        let path = self.folder.join(format!("{}{:016x}.{kind}", version(), stable_hash(inputs)));
        if let Ok(found) = Store::open(&path) {
            return Ok(found);
        }
        // Runs that start together wait for the first, and then use its work.
        let _lock = lock(&self.folder).with_context(|| cannot_write(&self.folder))?;
        if let Ok(found) = Store::open(&path) {
            return Ok(found);
        }
        self.remove_outdated(kind);
        atomic::replace(&path, "", |partial| {
            let file = File::create(partial).with_context(|| cannot_write(&self.folder))?;
            let writer =
                Writer { state: Mutex::new((file, 0, 0)), folder: self.folder.clone(), failure: Mutex::default() };
            let index = build(&writer)?;
            writer.finish(&index)
        })?;
        Store::open(&path)
    }

    /// Makes room for a new store. No command can use one that another version wrote, or one from before a file changed.
    fn remove_outdated(&self, kind: &str) {
        let leftovers = entries(&self.folder).filter(|path| path.to_string_lossy().ends_with(atomic::PARTIAL));
        leftovers.for_each(|path| drop(fs::remove_file(path)));
        let mut stores: Vec<PathBuf> =
            entries(&self.folder).filter(|path| path.extension().is_some_and(|end| end == kind)).collect();
        stores.sort_by_cached_key(|path| Reverse(last_used(path)));
        let is_current = |path: &Path| {
            path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(&version()))
                && last_used(path) > self.changed
        };
        let outdated = stores.iter().enumerate().filter(|(at, path)| at + 1 >= KEPT || !is_current(path));
        outdated.for_each(|(_, path)| drop(fs::remove_file(path)));
    }
}

/// How the names of this release's stores start.
fn version() -> String {
    format!("{}-{VERSION}-", env!("CARGO_PKG_VERSION"))
}

/// A hash of anything that serializes. It is the same on every machine and in every release.
pub(crate) fn stable_hash(value: &impl serde::Serialize) -> u64 {
    xxhash_rust::xxh3::xxh3_64(&serde_json::to_vec(value).expect("keys are plain data"))
}
