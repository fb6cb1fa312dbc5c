//! One reader for each file format. Each checks a header against the limits before it allocates.

pub mod annotations;
mod arrays;
pub mod dicom;
mod layers;
mod metaimage;
mod nifti;
mod nrrd;
mod picture;
mod raw;
mod reading;
mod seg_nrrd;
mod structures;
mod table;
mod text;
mod tiff;
pub mod write;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::data::voxels::{Affine, Grid, Samples, Scan};
pub(crate) use nifti::header_file;
pub(crate) use reading::Role;
use reading::without_panics;
pub(crate) use structures::Wanted;
pub(crate) use table::{Row, Table};
pub use table::{csv_safe, csv_unsafe};
pub(crate) use text::{composed, read_text, simplified, text_of, unescaped};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Format {
    /// PNG, JPEG, TIFF, BMP or GIF. The content says which, because such files are often misnamed.
    Picture,
    /// Also Analyze.
    Nifti,
    Dicom,
    Nrrd,
    MetaImage,
    Npy,
    Npz,
    Hdf5,
}

/// Where one ending ends in another, the longer comes first.
const ENDINGS: &[(Format, &[&str])] = &[
    (Format::Picture, &[".png", ".jpg", ".jpeg", ".ome.tif", ".ome.tiff", ".tif", ".tiff", ".bmp", ".gif"]),
    (Format::Nifti, &[".nii.gz", ".nii", ".hdr.gz", ".hdr", ".img.gz", ".img"]),
    (Format::Dicom, &[".dcm", ".dicom", ".ima"]),
    (Format::Nrrd, &[".nrrd", ".nhdr"]),
    (Format::MetaImage, &[".mha", ".mhd"]),
    (Format::Npy, &[".npy"]),
    (Format::Npz, &[".npz"]),
    (Format::Hdf5, &[".npy.h5", ".h5", ".hdf5"]),
];

impl Format {
    /// The format that a file name shows, and the ending that shows it.
    pub fn by_name(name: &str) -> Option<(Self, &'static str)> {
        let name = name.to_ascii_lowercase();
        ENDINGS.iter().find_map(|(format, endings)| Some((*format, *endings.iter().find(|end| name.ends_with(**end))?)))
    }

    /// [`Format::by_name`] of a file, where `.img` shows nothing unless it has its `.hdr`.
    pub fn by_path(path: &Path) -> Option<(Self, &'static str)> {
        let named = Self::by_name(&path.file_name()?.to_string_lossy());
        named.filter(|(_, ending)| !ending.starts_with(".img") || header_file(path).is_some())
    }

    /// Scanners write DICOM files with no extension, so a file with no known ending is opened to see.
    pub fn of(path: &Path) -> Option<Self> {
        let named = Self::by_path(path).map(|(format, _)| format);
        named.or_else(|| dicom::has_signature(path).then_some(Self::Dicom))
    }
}

pub(crate) fn may_have_spacing(path: &Path) -> bool {
    matches!(Format::of(path), Some(Format::Nifti | Format::Dicom | Format::Nrrd | Format::MetaImage))
}

/// The other file of a scan that is stored in two, such as the voxels of a `.mhd`, `.nhdr` or `.hdr`.
pub(crate) fn data_file(path: &Path) -> Option<PathBuf> {
    match Format::by_path(path)?.0 {
        Format::Nifti => nifti::partner(path),
        Format::Nrrd => nrrd::Header::read(path).ok()?.data_file(path),
        Format::MetaImage => metaimage::Header::read(path).ok()?.data_file(path),
        _ => None,
    }
}

/// Whether the file has an image and a mask in it. One that cannot be opened counts, so that reading it reports why.
pub(crate) fn holds_its_mask(path: &Path) -> bool {
    let names = match Format::of(path) {
        Some(Format::Npz) => without_panics(|| Ok(arrays::open_npz(path)?.1)),
        Some(Format::Hdf5) => without_panics(|| Ok(arrays::open_hdf5(path)?.1)),
        _ => return false,
    };
    names.ok().is_none_or(|names| arrays::are_image_and_mask(&names))
}

/// Whether a picture is turned by its EXIF tag, from its header alone.
pub(crate) fn is_turned(path: &Path) -> bool {
    let turned = || if tiff::has_signature(path)? { tiff::is_turned(path) } else { picture::is_turned(path) };
    Format::of(path) == Some(Format::Picture) && without_panics(turned).unwrap_or(false)
}

/// The grid of a file in a format that has a geometry, from its header alone.
pub(crate) fn grid(path: &Path) -> Option<Grid> {
    let grid = match Format::of(path)? {
        Format::Nifti => nifti::grid(path),
        Format::Dicom => dicom::grid(&[path.to_owned()]),
        Format::Nrrd => nrrd::Header::read(path).and_then(|header| header.grid()),
        Format::MetaImage => metaimage::Header::read(path).and_then(|header| header.grid()),
        _ => return None,
    };
    grid.ok()
}

/// Decodes one mask into a label map. A DICOM annotation has no grid of its own, and is drawn on that of its `image`.
pub(crate) fn read_mask(path: &Path, image: Option<&Grid>, wanted: Wanted) -> Result<Scan> {
    let (format, shown) = (Format::of(path), || path.display().to_string());
    if format == Some(Format::Dicom) && matches!(dicom::content_of(path), Ok(dicom::Content::Annotation)) {
        let read = || {
            let image = image.context("it needs its images; give the folder that holds both")?;
            structures::label_map(image, dicom::read_annotation(path, image, wanted)?)
        };
        return without_panics(read).with_context(shown);
    }
    let mask = read(path, Role::Mask)?;
    let flattened = |mask: Scan| match format {
        Some(Format::Nrrd) if mask.channels > 1 && !mask.class_names.is_empty() => {
            layers::flatten(&mask, &nrrd::Header::read(path)?.segments(), wanted)
        }
        Some(Format::Picture) if mask.channels == 3 => Ok(mask),
        _ => match layers::one_hot(&mask)? {
            Some(classes) => layers::flatten(&mask, &classes, Wanted::default()),
            None => Ok(mask),
        },
    };
    flattened(mask).with_context(shown)
}

/// Decodes one file. An error names it.
pub(crate) fn read(path: &Path, role: Role) -> Result<Scan> {
    let read = || {
        ensure!(std::fs::metadata(path)?.is_file(), "it is not a file");
        let formats = "PNG, JPEG, TIFF, BMP, GIF, NIfTI, Analyze, DICOM, NRRD, MetaImage, NumPy or HDF5";
        match Format::of(path).with_context(|| format!("its format is unknown; save it as {formats}"))? {
            Format::Picture if tiff::has_signature(path)? => tiff::read(path, role),
            Format::Picture => picture::read(path, role),
            Format::Nifti => nifti::read(path, role),
            Format::Dicom => dicom::read(path, role),
            Format::Nrrd => nrrd::read(path),
            Format::MetaImage => metaimage::read(path),
            Format::Npy => arrays::read_npy(raw::open(path)?),
            Format::Npz => arrays::read_npz(path, role),
            Format::Hdf5 => arrays::read_hdf5(path, role),
        }
    };
    without_panics(read).and_then(finite).with_context(|| path.display().to_string())
}

fn finite(scan: Scan) -> Result<Scan> {
    if let Samples::F32(values) = &scan.samples {
        let unusable = values.iter().filter(|value| !value.is_finite()).count();
        ensure!(unusable == 0, "{unusable} of its values are NaN or infinite");
    }
    Ok(scan)
}

impl Scan {
    /// A scan from the bytes of a `.npy` file, with any position. One slice of 8-bit colours is read as a picture is:
    /// without alpha, and as one channel if it is grey in content.
    pub fn from_npy(bytes: &[u8], affine: Option<Affine>) -> Result<Self> {
        let scan = finite(arrays::read_npy(bytes)?)?;
        let is_picture = !scan.grid.is_volume() && matches!((&scan.samples, scan.channels), (Samples::U8(_), 3 | 4));
        let scan = if is_picture { picture::without_alpha(scan, Role::Image) } else { scan };
        Ok(Self { grid: affine.into_iter().fold(scan.grid, Grid::with_affine), ..scan })
    }
}
