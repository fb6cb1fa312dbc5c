//! One reader for each file format. Each checks a header against the limits before it allocates.

mod picture;
pub(super) mod write;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::scan::{Samples, Scan};

/// What a file is read as. A mask's palette indices and transparency mean something; an image's do not.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Image,
    Mask,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Format {
    /// PNG, JPEG, TIFF, BMP or GIF. The content says which, because such files are often misnamed.
    Picture,
}

const ENDINGS: &[(Format, &[&str])] = &[(Format::Picture, &[".png", ".jpg", ".jpeg", ".bmp", ".gif"])];

impl Format {
    /// The format that a file name shows, and the ending that shows it.
    pub fn by_name(name: &str) -> Option<(Self, &'static str)> {
        let name = name.to_ascii_lowercase();
        ENDINGS.iter().find_map(|(format, endings)| Some((*format, *endings.iter().find(|end| name.ends_with(**end))?)))
    }

    pub fn of(path: &Path) -> Option<Self> {
        Self::by_name(&path.file_name()?.to_string_lossy()).map(|(format, _)| format)
    }
}

pub(super) fn may_have_spacing(path: &Path) -> bool {
    Format::of(path) != Some(Format::Picture)
}

/// The files whose change would change what is read from `path`.
pub(super) fn files_behind(path: &Path) -> Vec<PathBuf> {
    vec![path.to_owned()]
}

/// Decodes one file. An error names it.
pub(super) fn read(path: &Path, role: Role) -> Result<Scan> {
    let read = || {
        let scan = match Format::of(path).context("this is not a format that can be read")? {
            Format::Picture => picture::read(&std::fs::read(path)?, role)?,
        };
        if let Samples::F32(values) = &scan.samples {
            let unusable = values.iter().filter(|value| !value.is_finite()).count();
            ensure!(unusable == 0, "{unusable} of its values are NaN or infinite");
        }
        Ok(scan)
    };
    read().with_context(|| path.display().to_string())
}

pub(super) fn read_series(paths: &[PathBuf]) -> Result<Scan> {
    bail!("{}: DICOM is not read", paths[0].display())
}
