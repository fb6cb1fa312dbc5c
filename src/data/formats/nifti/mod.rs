//! NIfTI-1, NIfTI-2 and Analyze: one file or a header with its `.img`, plain or gzipped.

mod forms;
mod header;

use std::io::{self, BufRead, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use flate2::bufread::MultiGzDecoder;
use nifti::Endianness;

use super::raw::{self, Element};
use super::reading::{DAMAGED, Role};
use crate::data::voxels::{Grid, Samples, Scan, checked_count};
pub use forms::mask_header;
use header::Header;

fn open(path: &Path) -> Result<Box<dyn Read>> {
    let mut file = raw::open(path)?;
    let gzipped = file.fill_buf()?.starts_with(&[0x1f, 0x8b]);
    Ok(if gzipped { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) })
}

/// Whether `path` ends in this extension, with or without `.gz` after it.
fn has_ending(path: &Path, extension: &str) -> bool {
    without_gz(path).extension().is_some_and(|own| own.eq_ignore_ascii_case(extension))
}

fn without_gz(path: &Path) -> PathBuf {
    match path.extension().is_some_and(|own| own.eq_ignore_ascii_case("gz")) {
        true => path.with_extension(""),
        false => path.to_owned(),
    }
}

/// The file beside `path` that has this extension instead.
fn sibling(path: &Path, extension: &str) -> Option<PathBuf> {
    let endings = [extension.to_owned(), format!("{extension}.gz"), extension.to_uppercase()];
    endings.into_iter().map(|ending| without_gz(path).with_extension(ending)).find(|path| path.exists())
}

/// The `.hdr` of an `.img`. Without one, an `.img` may be anything.
pub fn header_file(path: &Path) -> Option<PathBuf> {
    has_ending(path, "img").then(|| sibling(path, "hdr"))?
}

/// The other file of a pair.
pub fn partner(path: &Path) -> Option<PathBuf> {
    if has_ending(path, "hdr") { sibling(path, "img") } else { header_file(path) }
}

/// The header, and the file from there on.
fn start(path: &Path) -> Result<(Header, Grid, Box<dyn Read>)> {
    let mut input = open(&header_file(path).unwrap_or_else(|| path.to_owned()))?;
    let header = Header::read(&mut input)?;
    checked_count(header.shape(), header.planes())?;
    let grid = match &header.analyze {
        // SPM keeps the true position in a MATLAB file, which overrides the header.
        Some(analyze) => forms::analyze_grid(&header, Some(analyze).filter(|_| sibling(path, "mat").is_none())),
        None => forms::grid(&header),
    };
    Ok((header, grid, input))
}

pub fn grid(path: &Path) -> Result<Grid> {
    Ok(start(path)?.1)
}

pub fn read(path: &Path, role: Role) -> Result<Scan> {
    let (header, grid, mut input) = start(path)?;
    let fields = &header.fields;
    let (element, colours) = match fields.datatype {
        2 => (Element::U8, 1),
        4 => (Element::I16, 1),
        8 => (Element::I32, 1),
        16 => (Element::F32, 1),
        64 => (Element::F64, 1),
        128 => (Element::U8, 3),
        256 => (Element::I8, 1),
        512 => (Element::U16, 1),
        768 => (Element::U32, 1),
        1024 => (Element::I64, 1),
        1280 => (Element::U64, 1),
        other => bail!("its data type {other} is not one of real numbers or RGB"),
    };
    let planes = header.planes();
    let count = checked_count(grid.shape, planes * colours)?;
    ensure!(planes == 1 || colours == 1, "it holds several colour volumes");

    // Header extensions lie between the header and `vox_offset`.
    let mut skip = (fields.vox_offset as u64).max(header.bytes + 4) - header.bytes;
    if has_ending(path, "hdr") || has_ending(path, "img") {
        let voxels = if has_ending(path, "img") { Some(path.to_owned()) } else { partner(path) };
        (input, skip) = (open(&voxels.context("its .img file is missing")?)?, fields.vox_offset as u64);
    }
    io::copy(&mut input.by_ref().take(skip), &mut io::sink()).context(DAMAGED)?;
    let mut samples = element.read_to_end(&mut input, count, fields.endianness == Endianness::Big)?;
    // A slope of 0 or NaN means that the values are not scaled.
    let (slope, intercept) = (fields.scl_slope, if fields.scl_inter.is_finite() { fields.scl_inter } else { 0.0 });
    if slope.is_finite() && slope != 0.0 && (slope, intercept) != (1.0, 0.0) && colours == 1 {
        let mut values: Vec<f32> =
            samples.into_f32().into_iter().map(|value| value.mul_add(slope, intercept)).collect();
        if role == Role::Mask && !matches!(element, Element::F32 | Element::F64) {
            raw::round_scaled_labels(&mut values, slope);
        }
        samples = Samples::F32(values);
    }
    Scan::new(grid, planes * colours, raw::interleave(samples, planes))
}
