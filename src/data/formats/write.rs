//! Writes masks and probabilities as PNG or NIfTI.

use std::io::{BufWriter, Write};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use flate2::{Compression, write::GzEncoder};
use png::{BitDepth, ColorType};

use crate::data::grid::Grid;
use crate::data::labels::{Classes, Label};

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

    fn write_to(&self, out: &mut dyn Write, big_endian: bool) -> Result<()> {
        const BLOCK: usize = 1 << 16;
        let word = |value: u16| if big_endian { value.to_be_bytes() } else { value.to_le_bytes() };
        match self {
            Self::Probabilities(values) => {
                for block in values.chunks(BLOCK) {
                    out.write_all(&block.iter().flat_map(|&value| word(value)).collect::<Vec<u8>>())?;
                }
            }
            Self::Classes(voxels, classes) => {
                let storage = self.storage();
                let encode = |label: Label| match (storage, label.parts()) {
                    (Storage::U8, [value, ..]) => vec![value as u8],
                    (Storage::U16, [value, ..]) => word(value as u16).to_vec(),
                    (Storage::I32, [value, ..]) => value.to_le_bytes().to_vec(),
                    (Storage::Rgb, colour) => colour.map(|part| part as u8).to_vec(),
                };
                let mut table: Vec<Vec<u8>> = Self::labels(classes).map(encode).collect();
                table.resize(256, encode(classes.background));
                for block in voxels.chunks(BLOCK) {
                    let entries = block.iter().map(|&class| &table[usize::from(class)]);
                    let bytes: Vec<u8> = match storage {
                        Storage::U8 => entries.map(|entry| entry[0]).collect(),
                        _ => entries.flatten().copied().collect(),
                    };
                    out.write_all(&bytes)?;
                }
            }
        }
        Ok(())
    }
}

impl Classes {
    /// The format for a mask on `grid`: [`Grid::mask_extension`], unless a PNG cannot hold these values.
    pub fn mask_extension(&self, grid: &Grid) -> &'static str {
        if Values::Classes(&[], self).storage() == Storage::I32 { "nii.gz" } else { grid.mask_extension() }
    }
}

/// The ending of `path` picks the format. The file is written beside its place and then renamed.
pub fn write(path: &Path, grid: &Grid, values: Values) -> Result<()> {
    let name = path.file_name().context("the path names no file")?.to_string_lossy().to_ascii_lowercase();
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    // Made by `File::create_new`, so that it gets the permissions of any other new file.
    let mut file = tempfile::Builder::new().prefix(".d2hu").make_in(folder, |path| std::fs::File::create_new(path))?;
    let mut out = BufWriter::new(file.as_file_mut());
    if name.ends_with(".png") {
        write_png(&mut out, grid, &values)?;
    } else if name.ends_with(".nii") {
        write_nifti(&mut out, grid, &values)?;
    } else if name.ends_with(".nii.gz") {
        let mut packed = GzEncoder::new(&mut out, Compression::fast());
        write_nifti(&mut packed, grid, &values)?;
        packed.finish()?;
    } else {
        bail!("masks are written as .png, .nii or .nii.gz");
    }
    out.into_inner().map_err(|error| error.into_error())?;
    file.persist(path).map_err(|failure| failure.error)?;
    Ok(())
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
    let mut data = Vec::new();
    values.write_to(&mut data, true)?;
    let mut writer = encoder.write_header()?;
    writer.write_image_data(&data)?;
    Ok(writer.finish()?)
}

/// A NIfTI-1 file with the affine as its sform. The offsets are those of `nifti1.h`.
fn write_nifti(out: &mut dyn Write, grid: &Grid, values: &Values) -> Result<()> {
    let sides = grid.shape.map(|side| i16::try_from(side).unwrap_or(0));
    ensure!(!sides.contains(&0), "NIfTI holds sides of up to {} voxels", i16::MAX);
    let mut header = [0u8; 352];
    let mut put = |at: usize, bytes: &[u8]| header[at..at + bytes.len()].copy_from_slice(bytes);
    let shorts = |values: &[i16]| values.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<u8>>();
    let floats = |values: &[f64]| values.iter().flat_map(|&value| (value as f32).to_le_bytes()).collect::<Vec<u8>>();
    let [x, y, z] = grid.spacing.unwrap_or([1.0; 3]);
    let type_and_bits = match values.storage() {
        Storage::U8 => [2, 8],
        Storage::U16 => [512, 16],
        Storage::I32 => [8, 32],
        Storage::Rgb => [128, 24],
    };
    let slope = if matches!(values, Values::Probabilities(_)) { 1.0 / 65535.0 } else { 1.0 };
    put(0, &348i32.to_le_bytes());
    put(40, &shorts(&[3, sides[0], sides[1], sides[2], 1, 1, 1, 1]));
    put(70, &shorts(&type_and_bits));
    put(76, &floats(&[1.0, x, y, z, 1.0, 1.0, 1.0, 1.0]));
    put(108, &floats(&[352.0, slope, 0.0]));
    put(123, &[if grid.spacing.is_some() { 2 } else { 0 }]);
    if let Some(affine) = grid.affine {
        put(254, &shorts(&[1]));
        put(280, &floats(affine.as_flattened()));
    }
    put(344, b"n+1\0");
    out.write_all(&header)?;
    values.write_to(out, false)
}
