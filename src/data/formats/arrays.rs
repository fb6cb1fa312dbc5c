//! NumPy and HDF5 arrays, `[y][x]` or `[z][y][x]`. One `.npz` or `.h5` file may hold both an image and its mask.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use hdf5_pure::{DType, Datatype, DatatypeByteOrder};

use super::raw::{self, Element};
use super::reading::{DAMAGED, Role};
use crate::data::voxels::{Grid, Samples, Scan, checked_count};

/// The library's errors do not tell a damaged file from a valid one that it cannot read.
const UNREADABLE_HDF5: &str = "the HDF5 reader cannot read it; if h5py can, save it again with h5py's defaults or gzip";
const IMAGE_NAMES: [&str; 6] = ["image", "img", "images", "imgs", "volume", "data"];
const MASK_NAMES: [&str; 8] = ["label", "mask", "labels", "masks", "gt", "gts", "seg", "segmentation"];

fn named(names: &[String], role: Role) -> Option<&String> {
    let wanted: &[&str] = if role == Role::Image { &IMAGE_NAMES } else { &MASK_NAMES };
    wanted
        .iter()
        .find_map(|wanted| names.iter().find(|name| name.trim_end_matches(".npy").eq_ignore_ascii_case(wanted)))
}

/// The array for `role`: the one named so, or the only one.
fn pick(names: &[String], role: Role) -> Result<&String> {
    let wanted = if role == Role::Image { "image" } else { "label" };
    let only = names.first().filter(|_| names.len() == 1);
    named(names, role).or(only).with_context(|| format!("it has no array named {wanted}, only [{}]", names.join(", ")))
}

pub fn open_npz(path: &Path) -> Result<(zip::ZipArchive<impl Read + std::io::Seek>, Vec<String>)> {
    let archive = zip::ZipArchive::new(raw::open(path)?).context(DAMAGED)?;
    let names = archive.file_names().map(|name| Ok(name?.into_owned())).collect::<Result<_>>()?;
    Ok((archive, names))
}

pub fn open_hdf5(path: &Path) -> Result<(hdf5_pure::File, Vec<String>)> {
    let file = hdf5_pure::File::open_streaming(path).context(UNREADABLE_HDF5)?;
    let names = file.root().datasets().context(UNREADABLE_HDF5)?;
    Ok((file, names))
}

/// Whether these arrays of one file are an image and its mask.
pub fn are_image_and_mask(names: &[String]) -> bool {
    named(names, Role::Image).and(named(names, Role::Mask)).is_some()
}

/// The grid and the channels of an array. A last axis of 1 or 3, or any fourth axis, holds channels.
fn grid_of(shape: &[u64]) -> Result<(Grid, usize, usize)> {
    let mut sides: Vec<usize> = shape.iter().rev().map(|&side| side as usize).collect();
    let channels = if matches!(sides[..], [1 | 3, _, _] | [_, _, _, _]) { sides.remove(0) } else { 1 };
    let grid = raw::grid_of(&sides)?;
    let count = checked_count(grid.shape, channels)?;
    Ok((grid, channels, count))
}

pub fn read_npy(mut input: impl Read) -> Result<Scan> {
    // Later versions of the format can claim a header of gigabytes, and NumPy uses them only for record arrays.
    let mut start = [0; 8];
    input.read_exact(&mut start).context(DAMAGED)?;
    ensure!(start.starts_with(b"\x93NUMPY\x01"), "it is damaged, or not a plain NumPy array");
    let header = npyz::NpyHeader::from_reader(start.chain(&mut input)).context(DAMAGED)?;
    let npyz::DType::Plain(kind) = header.dtype() else { bail!("it holds records, not numbers") };
    let letter = kind.type_char().to_str().chars().next().unwrap_or('?');
    let element = Element::of(letter, kind.size_field() as usize)
        .with_context(|| format!("its type {kind} is not one of numbers"))?;
    let (grid, channels, count) = grid_of(header.shape())?;
    let mut samples = element.read_to_end(&mut input, count, kind.endianness() == npyz::Endianness::Big)?;
    if header.order() == npyz::Order::Fortran {
        let axes = || header.shape().iter().zip(header.strides()).rev();
        let stored =
            |at: u64| axes().fold((at, 0), |(rest, sum), (side, stride)| (rest / side, sum + rest % side * stride)).1;
        samples = samples.gather((0..count as u64).map(|at| stored(at) as usize));
    }
    Scan::new(grid, channels, samples)
}

pub fn read_npz(path: &Path, role: Role) -> Result<Scan> {
    let (mut archive, names) = open_npz(path)?;
    read_npy(archive.by_name(pick(&names, role)?).context(DAMAGED)?)
}

pub fn read_hdf5(path: &Path, role: Role) -> Result<Scan> {
    let (file, names) = open_hdf5(path)?;
    let array = file.dataset(pick(&names, role)?).context(UNREADABLE_HDF5)?;
    let (grid, channels, count) = grid_of(&array.shape().context(UNREADABLE_HDF5)?)?;
    if let Some(chunk) = array.chunk_shape().context(UNREADABLE_HDF5)? {
        let values = chunk.iter().fold(1u64, |values, &side| values.saturating_mul(side));
        ensure!(values <= count.max(1 << 24) as u64, "{DAMAGED}: its chunks are far larger than its array");
        // The library allocates what a chunk claims before it reads.
        let claimed = array
            .chunks()
            .context(UNREADABLE_HDF5)?
            .iter()
            .fold(0u64, |sum, chunk| sum.saturating_add(chunk.storage_size));
        ensure!(claimed <= std::fs::metadata(path)?.len(), DAMAGED);
    }
    let samples = match array.dtype().context(UNREADABLE_HDF5)? {
        // h5py stores booleans as an enumeration of bytes.
        DType::U8 | DType::Enum(_) => Samples::U8(array.read_raw().context(UNREADABLE_HDF5)?),
        DType::Other(ref other)
            if let Datatype::FloatingPoint(float) = **other
                && float.size().get() == 2 =>
        {
            let bytes = array.read_raw().context(UNREADABLE_HDF5)?;
            Element::F16.read(&mut &bytes[..], count, matches!(float.byte_order(), DatatypeByteOrder::BigEndian))?
        }
        _ => Samples::F32(array.read_f32().context(UNREADABLE_HDF5)?),
    };
    Scan::new(grid, channels, samples)
}
