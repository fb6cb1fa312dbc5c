//! The run folder: the names of its files, and the lock that keeps it to one process.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::atomic;

pub const CONFIG: &str = "config.toml";
pub const SPLIT: &str = "split.csv";
/// Hashes of the images that the weights have been trained or validated on, for `--init`.
pub const SEEN: &str = "seen.json";
pub const HISTORY: &str = "history.csv";
pub const TEST: &str = "test.json";
pub const REPORT: &str = "report.html";
/// A cross-validated run's scores of every case by the fold that did not train on it.
pub const VALIDATION: &str = "validation.json";
/// The folder with the masks and tables that go with those scores.
pub const OUT_OF_FOLD: &str = "out-of-fold";
/// Where `--demo` puts its images.
pub const DEMO_DATA: &str = "synthetic";
pub const LOCK: &str = ".lock";

/// A run folder that this process holds. The system frees the lock however the process ends.
pub struct RunFolder {
    path: PathBuf,
    /// The file that shows the folder to be in use.
    marker: &'static str,
    _lock: File,
}

impl RunFolder {
    /// Takes `path`, which must be new or empty unless it holds a run to `resume`.
    pub fn take(path: &Path, resume: bool) -> Result<Self> {
        Self::take_marked(path, CONFIG, "run", resume)
    }

    /// [`RunFolder::take`] for any `kind` of work, whose first file is `marker`.
    pub fn take_marked(path: &Path, marker: &'static str, kind: &str, resume: bool) -> Result<Self> {
        // Checked first so that no lock file is left in a stranger's folder, and again once no one else can write.
        if !path.join(LOCK).exists() {
            check_free(path, marker, kind, resume)?;
        }
        let lock = fs::create_dir_all(path).and_then(|()| File::create(path.join(LOCK)));
        let lock = lock.with_context(|| format!("cannot write in {}", path.display()))?;
        match lock.try_lock() {
            Ok(()) => check_free(path, marker, kind, resume)?,
            Err(TryLockError::WouldBlock) => {
                bail!("{} is in use by another d2hu process; stop that one, or choose another --out", path.display())
            }
            Err(TryLockError::Error(error)) => {
                bail!("cannot lock {}: {error}; choose an --out on a file system with locks", path.display())
            }
        }
        Ok(Self { path: path.to_owned(), marker, _lock: lock })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> Result<()> {
        atomic::write(&self.file(name), contents)
    }

    pub fn remove(&self, name: &str) -> Result<()> {
        let path = self.file(name);
        path.exists()
            .then(|| fs::remove_file(&path))
            .transpose()
            .with_context(|| format!("cannot remove {}", path.display()))?;
        Ok(())
    }
}

impl Drop for RunFolder {
    /// A job that was refused before it began leaves nothing behind.
    fn drop(&mut self) {
        if !self.file(self.marker).exists() {
            let _ = fs::remove_dir_all(self.file(DEMO_DATA));
            let _ = fs::remove_file(self.file(LOCK)).and_then(|()| fs::remove_dir(&self.path));
        }
    }
}

/// Refuses a folder whose contents a run would overwrite.
fn check_free(path: &Path, marker: &str, kind: &str, resume: bool) -> Result<()> {
    let shown = path.display();
    if path.join(marker).exists() {
        ensure!(resume, "{shown} already holds a {kind}; add --resume to continue it, or choose another --out");
    } else if path.exists() {
        for entry in fs::read_dir(path).with_context(|| format!("cannot use {shown} as a {kind} folder"))? {
            let name = entry?.file_name();
            let ours = name == LOCK
                || (name == DEMO_DATA && path.join(LOCK).exists())
                || name.to_string_lossy().ends_with(atomic::PARTIAL);
            ensure!(ours, "{shown} is not empty and holds no {kind}; choose a new folder for --out");
        }
    }
    Ok(())
}

/// The first of `base`, `base-2`, `base-3`... that does not exist, or to `resume`, the last that does.
pub fn numbered(base: &Path, resume: bool) -> PathBuf {
    let name =
        |number: usize| if number == 1 { base.to_owned() } else { format!("{}-{number}", base.display()).into() };
    let taken = (1..).take_while(|&number| name(number).exists()).count();
    name(if resume { taken.max(1) } else { taken + 1 })
}

/// `runs/DATASET`, here, or beside the dataset where here is inside it. The demo has no `data`.
pub fn default_for(data: Option<&Path>) -> PathBuf {
    let Some(data) = data else { return Path::new("runs").join("demo") };
    let data = data.canonicalize().unwrap_or_else(|_| data.into());
    let inside = std::env::current_dir().is_ok_and(|here| here.starts_with(&data));
    let name = if data.is_file() { data.file_stem() } else { data.file_name() };
    data.parent().filter(|_| inside).unwrap_or(Path::new("")).join("runs").join(name.unwrap_or("run".as_ref()))
}
