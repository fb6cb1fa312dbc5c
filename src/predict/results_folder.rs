//! A folder of a test's masks or figures. Its marker file lists what was written, so that the next test removes exactly
//! that, and makes the search for a dataset's files pass it over.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result};

use crate::data::RESULTS_MARKER;

pub struct ResultsFolder {
    path: PathBuf,
    list: File,
}

impl ResultsFolder {
    pub fn replace(path: &Path) -> Result<Self> {
        let marker = path.join(RESULTS_MARKER);
        for name in fs::read_to_string(&marker).unwrap_or_default().split_terminator('\0') {
            // It may have been deleted already.
            let _ = fs::remove_file(inside(path, name));
        }
        let list = fs::create_dir_all(path)
            .and_then(|()| fs::write(&marker, ""))
            .and_then(|()| File::options().append(true).open(&marker));
        Ok(Self { path: path.to_owned(), list: list.with_context(|| format!("cannot write in {}", path.display()))? })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Where to write the file `name`, which may have folders.
    pub fn add(&self, name: &str) -> Result<PathBuf> {
        let path = inside(&self.path, name);
        let listed = (&self.list).write_all(format!("{name}\0").as_bytes());
        let ready = listed.and_then(|()| fs::create_dir_all(path.parent().unwrap_or(&self.path)));
        ready.with_context(|| format!("cannot write {}", path.display())).map(|()| path)
    }
}

/// A manifest may name cases outside its own folder, with `..` or from the root.
fn inside(folder: &Path, name: &str) -> PathBuf {
    folder.join(Path::new(name).components().filter(|part| matches!(part, Component::Normal(_))).collect::<PathBuf>())
}
