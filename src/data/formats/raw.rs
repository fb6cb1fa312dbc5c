//! Plain arrays of numbers, which is what most volume formats hold after their header.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};

use super::reading::DAMAGED;
use crate::data::voxels::{Grid, Samples};

#[derive(Clone, Copy, PartialEq)]
pub enum Element {
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    U64,
    I64,
    F16,
    F32,
    F64,
}

impl Element {
    /// From NumPy's letter for the kind, and the size in bytes.
    pub fn of(kind: char, bytes: usize) -> Option<Self> {
        use Element::*;
        let family: &[Self] = match kind {
            'u' | 'b' => &[U8, U16, U32, U64],
            'i' => &[I8, I16, I32, I64],
            'f' => &[F16, F32, F64],
            _ => &[],
        };
        family.iter().copied().find(|element| element.bytes() == bytes)
    }

    pub fn bytes(self) -> usize {
        match self {
            Self::U8 | Self::I8 => 1,
            Self::U16 | Self::I16 | Self::F16 => 2,
            Self::U32 | Self::I32 | Self::F32 => 4,
            Self::U64 | Self::I64 | Self::F64 => 8,
        }
    }

    /// Reads `count` values a block at a time, so that memory is taken only as far as the file really goes.
    pub fn read(self, input: &mut dyn Read, count: usize, big_endian: bool) -> Result<Samples> {
        const BLOCK: usize = 1 << 16;
        if self == Self::U8 {
            let mut values = Vec::new();
            ensure!(input.take(count as u64).read_to_end(&mut values).context(DAMAGED)? == count, "it is cut short");
            return Ok(Samples::U8(values));
        }
        let (mut values, mut block) = (Vec::new(), vec![0; BLOCK.min(count) * self.bytes()]);
        while values.len() < count {
            let block = &mut block[..BLOCK.min(count - values.len()) * self.bytes()];
            input.read_exact(block).context(DAMAGED)?;
            if big_endian {
                block.chunks_exact_mut(self.bytes()).for_each(<[u8]>::reverse);
            }
            macro_rules! take {
                ($type:ty) => {
                    values.extend(block.as_chunks().0.iter().map(|&bytes| <$type>::from_le_bytes(bytes) as f32))
                };
            }
            match self {
                Self::U8 => take!(u8),
                Self::I8 => take!(i8),
                Self::U16 => take!(u16),
                Self::I16 => take!(i16),
                Self::U32 => take!(u32),
                Self::I32 => take!(i32),
                Self::U64 => take!(u64),
                Self::I64 => take!(i64),
                Self::F16 => values.extend(block.as_chunks().0.iter().map(|&b| half::f16::from_le_bytes(b).to_f32())),
                Self::F32 => values.extend(block.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes))),
                Self::F64 => take!(f64),
            }
        }
        Ok(Samples::F32(values))
    }

    /// [`Element::read`], and then on to the end of a compressed stream, where its checksum is tested.
    pub fn read_to_end(self, input: &mut dyn Read, count: usize, big_endian: bool) -> Result<Samples> {
        let samples = self.read(input, count, big_endian)?;
        io::copy(&mut input.take(1 << 16), &mut io::sink()).context(DAMAGED)?;
        Ok(samples)
    }
}

pub fn open(path: &Path) -> Result<BufReader<File>> {
    ensure!(std::fs::metadata(path)?.is_file(), "it is not a file");
    Ok(BufReader::new(File::open(path)?))
}

/// Opens the voxels of a text header: in `data_file`, or else in `path` from `header_end` on. `skip` more bytes come
/// first, and -1 there means that the voxels are the last `bytes` of the file.
pub fn open_data(
    path: &Path,
    header_end: u64,
    data_file: Option<&Path>,
    skip: i64,
    bytes: usize,
) -> Result<BufReader<File>> {
    let mut input = match data_file {
        Some(file) => open(file).with_context(|| format!("cannot open its data file {}", file.display()))?,
        None => open(path)?,
    };
    let start = if data_file.is_some() { 0 } else { header_end };
    let from = u64::try_from(skip).map_or(SeekFrom::End(-(bytes as i64)), |skip| SeekFrom::Start(start + skip));
    input.seek(from).context(DAMAGED)?;
    Ok(input)
}

/// Turns one whole array for each channel into interleaved channels.
pub fn interleave(samples: Samples, channels: usize) -> Samples {
    let voxels = samples.len() / channels;
    if channels == 1 {
        samples
    } else {
        samples.gather((0..voxels).flat_map(|at| (0..channels).map(move |c| c * voxels + at)))
    }
}

/// Makes whole the labels that were stored as integers times `slope`, which brings 1 back as 0.996. Values that such
/// rounding does not explain are real fractions, and all stay.
pub fn round_scaled_labels(values: &mut [f32], slope: f32) {
    if values.iter().all(|value| (value - value.round()).abs() <= 0.51 * slope.abs().min(0.5)) {
        values.iter_mut().for_each(|value| *value = value.round());
    }
}

/// The first `length` bytes of PackBits data.
pub fn unpack_bits(mut data: &[u8], length: usize) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    while bytes.len() < length {
        match *data.split_off_first()? {
            128 => {}
            count @ ..128 => bytes.extend(data.split_off(..usize::from(count) + 1)?),
            count => bytes.extend(std::iter::repeat_n(*data.split_off_first()?, 257 - usize::from(count))),
        }
    }
    bytes.truncate(length);
    Some(bytes)
}

/// The first three values, made up with `fill`.
pub fn three<T: Copy>(values: &[T], fill: T) -> [T; 3] {
    [0, 1, 2].map(|axis| values.get(axis).copied().unwrap_or(fill))
}

pub fn grid_of(sides: &[usize]) -> Result<Grid> {
    ensure!((2..=3).contains(&sides.len()), "it has {} axes, and a scan has 2 or 3", sides.len());
    Ok(Grid::plain(three(sides, 1)))
}

/// The `name separator value` lines that start a NRRD or MetaImage file.
pub struct TextHeader {
    /// By name in lower case, without spaces.
    fields: BTreeMap<String, String>,
    /// Where the header ends.
    pub end: u64,
}

impl TextHeader {
    /// Reads up to and with the line that `is_last` accepts.
    pub fn read(path: &Path, separator: &str, is_last: impl Fn(&str) -> bool) -> Result<Self> {
        const LONGEST: u64 = 1 << 22;
        let mut header = Self { fields: BTreeMap::new(), end: 0 };
        for line in open(path)?.take(LONGEST).split(b'\n') {
            let line = line?;
            header.end += line.len() as u64 + 1;
            let line = String::from_utf8_lossy(&line);
            if let Some((name, value)) = line.split_once(separator) {
                header.fields.insert(name.replace(' ', "").to_lowercase(), value.trim().into());
            }
            if is_last(line.trim()) {
                break;
            }
        }
        Ok(header)
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        self.fields.get(name).map(String::as_str)
    }

    pub fn required(&self, name: &str) -> Result<&str> {
        self.text(name).with_context(|| format!("{DAMAGED}: its header has no {name}"))
    }

    /// The numbers of a field, whatever brackets and commas stand between them. None if the field is missing.
    pub fn numbers<T: FromStr>(&self, name: &str) -> Result<Vec<T>> {
        let words = self.text(name).unwrap_or("").split([' ', '\t', '(', ')', ',']);
        let numbers = words.filter(|word| !word.is_empty() && *word != "none").map(|word| word.parse().ok());
        numbers.collect::<Option<_>>().with_context(|| format!("{DAMAGED}: its {name} are not numbers"))
    }
}
