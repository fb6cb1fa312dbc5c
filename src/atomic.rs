//! Files that are either whole or absent, whenever the process stops.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;

use anyhow::{Context, Result};
use xxhash_rust::xxh3::xxh3_64;

/// Ends the name of a file that is still being written.
pub const PARTIAL: &str = "partial";

/// Replaces `path` with the file that `make` writes at the path it is given. On any failure the old file stays as it was.
/// That path has this `ending`, for writers that choose their format by it.
pub fn replace(path: &Path, ending: &str, make: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    // One fixed name, so that killed writers cannot pile up leftovers. It is short, however long the file's own is.
    let name = xxh3_64(path.file_name().unwrap_or_default().as_encoded_bytes());
    let partial = path.with_file_name(format!(".{name:016x}-{PARTIAL}{ending}"));
    make(&partial).and_then(|()| Ok(fs::rename(&partial, path)?)).inspect_err(|_| drop(fs::remove_file(&partial)))
}

/// Replaces `path` with what `fill` writes, once that is on the disk.
pub fn write_with(path: &Path, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let written = replace(path, "", |partial| {
        let mut out = BufWriter::new(File::create(partial)?);
        fill(&mut out)?;
        out.flush()?;
        Ok(out.get_ref().sync_all()?)
    });
    written.with_context(|| format!("cannot write {}", path.display()))
}

/// Replaces `path` with `contents`.
pub fn write(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    write_with(path, |out| out.write_all(contents.as_ref()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_that_fails_halfway_keeps_the_old_file_and_leaves_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("weights");
        write(&path, "old").unwrap();
        let error = write_with(&path, |out| out.write_all(&[7; 100_000]).and(Err(io::ErrorKind::StorageFull.into())));
        assert!(error.unwrap_err().to_string().contains("weights"));
        assert_eq!(fs::read_to_string(&path).unwrap(), "old");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }
}
