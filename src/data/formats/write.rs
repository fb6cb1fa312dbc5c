//! Writes masks and probabilities as PNG or NIfTI.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use bytemuck::Pod;
use ndarray::{ArrayViewD, IxDyn, ShapeBuilder};
use nifti::writer::WriterOptions;
use nifti::{NiftiError, NiftiType};
use png::{BitDepth, ColorType};

use super::nifti::mask_header;
use crate::atomic;
use crate::data::voxels::{Classes, Grid, Label, Mask};

pub enum Values<'a> {
    Classes(&'a [u8], &'a Classes),
    /// 65535 stands for 1.
    Probabilities(&'a [u16]),
}

/// How a voxel is stored.
#[derive(Clone, Copy, PartialEq)]
enum Storage {
    U8,
    U16,
    I32,
    Rgb,
}

impl Values<'_> {
    fn labels(classes: &Classes) -> impl Iterator<Item = Label> {
        std::iter::once(classes.background).chain(classes.foreground.iter().map(|class| class.value))
    }

    fn storage(&self) -> Storage {
        let Self::Classes(_, classes) = self else { return Storage::U16 };
        let all = |top: i32| Self::labels(classes).all(|label| (0..=top).contains(&label.parts()[0]));
        match Self::labels(classes).all(|label| label.as_number().is_some()) {
            false => Storage::Rgb,
            true if all(255) => Storage::U8,
            true if all(65535) => Storage::U16,
            true => Storage::I32,
        }
    }
}

/// Each voxel's label value, as `encode` stores its parts.
fn encoded<T: Copy>(voxels: &[u8], classes: &Classes, encode: impl Fn([i32; 3]) -> T) -> Vec<T> {
    let mut table = [encode(classes.background.parts()); 256];
    table.iter_mut().zip(Values::labels(classes)).for_each(|(entry, label)| *entry = encode(label.parts()));
    voxels.iter().map(|&class| table[usize::from(class)]).collect()
}

impl Classes {
    /// The format for a mask on `grid`: [`Grid::mask_extension`], unless a PNG cannot hold these values.
    pub fn mask_extension(&self, grid: &Grid) -> &'static str {
        if Values::Classes(&[], self).storage() == Storage::I32 { "nii.gz" } else { grid.mask_extension() }
    }

    /// The memory that writing takes besides the results on `grid`. Each file is encoded whole, one after another, and an
    /// uneven series once more with even slices.
    pub(crate) fn writing_bytes(&self, grid: &Grid, probabilities: bool) -> usize {
        let mask = match Values::Classes(&[], self).storage() {
            Storage::U8 => 1,
            Storage::U16 => 2,
            Storage::Rgb => 3,
            Storage::I32 => 4,
        };
        let widest = if probabilities { size_of::<f32>() } else { mask };
        widest * (grid.voxels() + grid.even().map_or(0, |even| even.voxels()))
    }
}

/// The ending of `path` picks the format.
pub fn write(path: &Path, grid: &Grid, values: Values) -> Result<()> {
    let name = path.file_name().context("the path names no file")?.to_string_lossy().to_ascii_lowercase();
    let ending = [".png", ".nii", ".nii.gz"].into_iter().find(|ending| name.ends_with(ending));
    let ending = ending.context("masks are written as .png, .nii or .nii.gz")?;
    atomic::replace(path, ending, |partial| {
        if ending != ".png" {
            return write_nifti(partial, grid, &values);
        }
        let mut out = BufWriter::new(File::create(partial)?);
        write_png(&mut out, grid, &values)?;
        Ok(out.flush()?)
    })
}

fn write_png(out: &mut dyn Write, grid: &Grid, values: &Values) -> Result<()> {
    ensure!(!grid.is_volume(), "a PNG cannot hold a volume; write .nii.gz");
    let mut encoder = png::Encoder::new(out, grid.shape[0] as u32, grid.shape[1] as u32);
    match (values.storage(), values) {
        (Storage::U8, Values::Classes(_, classes)) if classes.paletted => {
            let mut palette = [[0; 3]; 256];
            classes.foreground.iter().for_each(|class| palette[class.value.parts()[0] as usize] = class.colour);
            encoder.set_color(ColorType::Indexed);
            encoder.set_palette(palette.as_flattened().to_vec());
        }
        (Storage::U8, _) => {}
        (Storage::U16, _) => encoder.set_depth(BitDepth::Sixteen),
        (Storage::Rgb, _) => encoder.set_color(ColorType::Rgb),
        (Storage::I32, _) => bail!("a PNG holds label values from 0 to 65535 only; write .nii.gz"),
    }
    let data = match (values, values.storage()) {
        (Values::Probabilities(values), _) => values.iter().flat_map(|value| value.to_be_bytes()).collect(),
        (Values::Classes(voxels, classes), Storage::U8) => encoded(voxels, classes, |[value, ..]| value as u8),
        (Values::Classes(voxels, classes), Storage::Rgb) => {
            encoded(voxels, classes, |colour| colour.map(|part| part as u8)).into_flattened()
        }
        (Values::Classes(voxels, classes), _) => {
            encoded(voxels, classes, |[value, ..]| (value as u16).to_be_bytes()).into_flattened()
        }
    };
    let mut writer = encoder.write_header()?;
    writer.write_image_data(&data)?;
    Ok(writer.finish()?)
}

fn write_nifti(path: &Path, grid: &Grid, values: &Values) -> Result<()> {
    let (voxels, classes) = match values {
        Values::Classes(voxels, classes) => (voxels, classes),
        Values::Probabilities(values) => {
            let shares: Vec<f32> = values.iter().map(|&value| f32::from(value) / 65535.0).collect();
            return write_voxels(path, grid, &shares, NiftiType::Float32);
        }
    };
    match values.storage() {
        Storage::U8 => write_voxels(path, grid, &encoded(voxels, classes, |[value, ..]| value as u8), NiftiType::Uint8),
        Storage::U16 => {
            write_voxels(path, grid, &encoded(voxels, classes, |[value, ..]| value as u16), NiftiType::Uint16)
        }
        Storage::I32 => write_voxels(path, grid, &encoded(voxels, classes, |[value, ..]| value), NiftiType::Int32),
        Storage::Rgb => {
            let colours = encoded(voxels, classes, |colour| colour.map(|part| part as u8));
            write_voxels(path, grid, &colours, NiftiType::Rgb24)
        }
    }
}

/// The ending of `path` decides whether the file is gzipped.
fn write_voxels<T: Pod>(path: &Path, grid: &Grid, voxels: &[T], kind: NiftiType) -> Result<()> {
    const HEADER_BYTES: usize = 352;
    let (grid, voxels) = grid.evened(voxels);
    ensure!(grid.shape.iter().all(|&side| side <= i16::MAX as usize), "NIfTI holds sides of up to {} voxels", i16::MAX);
    let (header, mut sides) = (mask_header(&grid), grid.shape.to_vec());
    sides.resize(usize::from(header.dim[0]).max(2 + usize::from(grid.is_volume())), 1);
    let array = ArrayViewD::from_shape(IxDyn(&sides).f(), &voxels)?;
    match WriterOptions::new(path).reference_header(&header).write_nifti_with_type(&array, kind) {
        Err(NiftiError::Io(error)) => return Err(error.into()),
        written => written?,
    }
    // The writer does not report a failure to flush the end of a plain file.
    if path.extension() == Some("nii".as_ref())
        && path.metadata()?.len() < (HEADER_BYTES + size_of_val(&*voxels)) as u64
    {
        bail!(io::Error::from(io::ErrorKind::StorageFull));
    }
    Ok(())
}

impl Mask {
    /// Writes the user's label values: a PNG if `path` ends in `.png`, and NIfTI that lies on the grid's file if it ends in
    /// `.nii` or `.nii.gz`. [`Classes::mask_extension`] names the one to use. The file appears whole or not at all.
    pub fn write(&self, path: &Path, classes: &Classes) -> Result<()> {
        write(path, &self.grid, Values::Classes(&self.classes, classes))
            .with_context(|| format!("cannot write {}", path.display()))
    }
}
