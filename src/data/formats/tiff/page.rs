//! One page of a TIFF, put together from its strips or tiles.

use std::fs::File;
use std::io::{BufReader, Read, Seek, SeekFrom};
use std::ops::Range;

use anyhow::{Context, Result, anyhow, ensure};
use tiff::TiffError;
use tiff::decoder::{ChunkType, Decoder};
use tiff::tags::Tag;

use super::codecs::{Chunk, Codec};
use crate::data::formats::raw::Element;
use crate::data::formats::reading::DAMAGED;
use crate::data::voxels::{MAX_PIXELS, checked_count};

pub type Directories = Decoder<BufReader<File>>;

// The values of PhotometricInterpretation.
pub const WHITE_IS_ZERO: u16 = 0;
pub const BLACK_IS_ZERO: u16 = 1;
pub const RGB: u16 = 2;
pub const PALETTE: u16 = 3;
pub const YCBCR: u16 = 6;

pub fn explained(error: TiffError) -> anyhow::Error {
    match error {
        TiffError::UnsupportedError(feature) => {
            anyhow!("this kind of TIFF cannot be read ({feature}); save it as PNG or NIfTI")
        }
        other => anyhow!(other).context(DAMAGED),
    }
}

/// What the pages of a stack have in common.
#[derive(Clone, Copy, PartialEq)]
pub struct Kind {
    pub width: usize,
    pub height: usize,
    pub samples: usize,
    /// Of a sample in the file.
    pub bits: usize,
    /// What a sample is decoded to.
    pub element: Element,
    /// PhotometricInterpretation.
    pub colours: u16,
}

impl Kind {
    /// White, and full opacity. A value and its inverse add up to this.
    pub fn top(self) -> f32 {
        match self.element {
            Element::F16 | Element::F32 | Element::F64 => 1.0,
            Element::I8 | Element::I16 | Element::I32 | Element::I64 => -1.0,
            _ => (u64::MAX >> (64 - self.bits)) as f32,
        }
    }
}

pub struct Page {
    pub kind: Kind,
    codec: Codec,
    predictor: u16,
    /// FillOrder 2: the lowest bit of each byte comes first.
    reversed: bool,
    /// Whether each sample has strips or tiles of its own.
    planar: bool,
    tiled: bool,
    /// The width and height of a strip or tile.
    chunk: [usize; 2],
    /// The bytes of each in the file.
    chunks: Vec<Range<u64>>,
}

impl Page {
    /// The page of the current directory.
    pub fn read(file: &mut Directories) -> Result<Self> {
        let ((width, height), (across, down)) = (file.dimensions().map_err(explained)?, file.chunk_dimensions());
        let [width, height, across, down] = [width, height, across, down].map(|side| side as usize);
        let tiled = file.get_chunk_type() == ChunkType::Tile;
        let mut first = |tag, default: u16| -> Result<u16> {
            let values = file.find_tag_unsigned_vec(tag).map_err(explained)?;
            Ok(values.and_then(|values| values.first().copied()).unwrap_or(default))
        };
        let (samples, bits) =
            (usize::from(first(Tag::SamplesPerPixel, 1)?), usize::from(first(Tag::BitsPerSample, 1)?));
        checked_count([width, height, 1], samples)?;
        let element = match (first(Tag::SampleFormat, 1)?, bits) {
            (1 | 4, 1..=16) => Element::of('u', bits.div_ceil(8)),
            (format @ 1..=4, 8 | 16 | 32 | 64) => Element::of(['u', 'i', 'f', 'u'][usize::from(format) - 1], bits / 8),
            _ => None,
        };
        let element = element
            .with_context(|| format!("its kind of {bits}-bit samples cannot be read; save it with 8, 16 or 32"))?;
        let kind = Kind { width, height, samples, bits, element, colours: first(Tag::PhotometricInterpretation, 1)? };
        let (compression, fax_options) = (first(Tag::Compression, 1)?, first(Tag::from_u16_exhaustive(292), 0)?);
        let (planar, reversed) = (first(Tag::PlanarConfiguration, 1)? == 2, first(Tag::FillOrder, 1)? == 2);
        let (predictor, subsampled) = (first(Tag::Predictor, 1)?, first(Tag::ChromaSubsampling, 2)? > 1);
        let codec = Codec::new(compression, fax_options, || file.get_tag_u8_vec(Tag::JPEGTables).unwrap_or_default())?;
        ensure!(
            kind.colours != YCBCR || !subsampled || matches!(codec, Codec::Jpeg(_)),
            "subsampled colours can be read only from JPEG; save it as RGB"
        );
        ensure!(predictor == 1 || bits.is_multiple_of(8), "its predictor cannot be read; save it without one");
        let down = if tiled { down } else { down.min(height) };
        ensure!(
            across * down <= (4 * width * height).clamp(1 << 22, MAX_PIXELS),
            "{DAMAGED}: its tiles are far larger than its page"
        );

        let tags =
            if tiled { [Tag::TileOffsets, Tag::TileByteCounts] } else { [Tag::StripOffsets, Tag::StripByteCounts] };
        let [starts, lengths] = tags.map(|tag| file.get_tag_u64_vec(tag).map_err(explained));
        let chunks =
            starts?.into_iter().zip(lengths?).map(|(start, length)| start..start.saturating_add(length)).collect();
        Ok(Self { kind, codec, predictor, reversed, planar, tiled, chunk: [across, down], chunks })
    }

    pub fn is_uncompressed(&self) -> bool {
        matches!(self.codec, Codec::None)
    }

    pub fn is_lossy(&self) -> bool {
        matches!(self.codec, Codec::Jpeg(_))
    }

    /// Fills `out` with interleaved samples in the file's byte order. They are this page's own, or those of the page
    /// that lies `behind` pages further on with no directory.
    pub fn decode(&self, file: &mut (impl Read + Seek), behind: usize, big_endian: bool, out: &mut [u8]) -> Result<()> {
        let (Kind { width, height, samples, bits, element, .. }, [across, down]) = (self.kind, self.chunk);
        let (own, bytes) = (if self.planar { 1 } else { samples }, element.bytes());
        let (columns, rows) = (width.div_ceil(across), height.div_ceil(down));
        ensure!(self.chunks.len() == columns * rows * samples / own, DAMAGED);
        let row_bytes = (across * own * bits).div_ceil(8);
        let skipped = (behind * row_bytes * height * samples / own) as u64;

        for (index, place) in self.chunks.iter().enumerate() {
            // A sparse file leaves out the tiles that are all 0.
            if *place == (0..0) && self.tiled {
                continue;
            }
            let (plane, left, top) =
                (index / (columns * rows), index % columns * across, index / columns % rows * down);
            let chunk = Chunk { width: across, rows: down.min(height - top), row_bytes };
            // Some programs misstate the length of uncompressed strips.
            let length = if self.is_uncompressed() { chunk.bytes() as u64 } else { place.end - place.start };
            let mut stored = Vec::new();
            file.seek(SeekFrom::Start(place.start.saturating_add(skipped))).context(DAMAGED)?;
            ensure!(file.by_ref().take(length).read_to_end(&mut stored)? as u64 == length, "it is cut short");
            if self.reversed {
                stored.iter_mut().for_each(|byte| *byte = byte.reverse_bits());
            }
            let mut data = self.codec.decode(stored, chunk)?;

            let (pixel, shown) = (samples * bytes, across.min(width - left));
            for (y, row) in data.chunks_exact_mut(row_bytes).enumerate() {
                match self.predictor {
                    2 => add_up(row, own, bytes, big_endian),
                    3 => add_up_floats(row, own, bytes, big_endian),
                    _ => {}
                }
                let widened = (!bits.is_multiple_of(8)).then(|| widened(row, shown * own, bits, big_endian));
                let row = &widened.as_deref().unwrap_or(row)[..shown * own * bytes];
                let target = &mut out[((top + y) * width + left) * pixel..][..shown * pixel];
                if own == samples {
                    target.copy_from_slice(row);
                } else {
                    let pairs = target.chunks_exact_mut(pixel).zip(row.chunks_exact(bytes));
                    pairs.for_each(|(pixel, sample)| pixel[plane * bytes..][..bytes].copy_from_slice(sample));
                }
            }
        }
        Ok(())
    }
}

/// Undoes predictor 2, which stores each sample as its difference from that of the pixel before.
fn add_up(row: &mut [u8], samples: usize, bytes: usize, big_endian: bool) {
    let pixel = samples * bytes;
    for start in (pixel..row.len()).step_by(bytes) {
        let mut carry = 0;
        for byte in 0..bytes {
            let at = start + if big_endian { bytes - 1 - byte } else { byte };
            let sum = u16::from(row[at]) + u16::from(row[at - pixel]) + carry;
            (row[at], carry) = (sum as u8, sum >> 8);
        }
    }
}

/// Undoes predictor 3, which stores differences of bytes: the highest byte of every sample first, then the next.
fn add_up_floats(row: &mut [u8], samples: usize, bytes: usize, big_endian: bool) {
    add_up(row, samples, 1, big_endian);
    let (planes, count) = (row.to_vec(), row.len() / bytes);
    for (at, byte) in row.iter_mut().enumerate() {
        *byte = planes[if big_endian { at % bytes } else { bytes - 1 - at % bytes } * count + at / bytes];
    }
}

/// The first `count` samples of a packed row, in one byte each, or in two if they have over 8 bits.
fn widened(row: &[u8], count: usize, bits: usize, big_endian: bool) -> Vec<u8> {
    let sample = |index: usize| {
        let start = index * bits;
        let window = (0..3).fold(0, |window, byte| window << 8 | u32::from(*row.get(start / 8 + byte).unwrap_or(&0)));
        (window >> (24 - bits - start % 8) & ((1 << bits) - 1)) as u16
    };
    match bits {
        ..8 => (0..count).map(|index| sample(index) as u8).collect(),
        _ => (0..count).map(sample).flat_map(if big_endian { u16::to_be_bytes } else { u16::to_le_bytes }).collect(),
    }
}
