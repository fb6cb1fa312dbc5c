//! The compressions of a TIFF's strips and tiles.

use std::io::{Cursor, Read};

use anyhow::{Context, Result, bail, ensure};
use fax::BitReader;
use fax::Color;
use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::options::DecoderOptions;

use crate::data::formats::raw;
use crate::data::formats::reading::DAMAGED;
use crate::data::voxels::checked_count;

/// The part of a strip or tile that is needed: its rows down to the page's last.
#[derive(Clone, Copy)]
pub struct Chunk {
    pub width: usize,
    pub rows: usize,
    pub row_bytes: usize,
}

impl Chunk {
    pub fn bytes(self) -> usize {
        self.rows * self.row_bytes
    }
}

pub enum Codec {
    None,
    /// CCITT run lengths, with each row starting on a byte.
    Huffman,
    /// The same, with a mark before each row.
    Group3,
    Group4,
    Lzw,
    /// With the tables that the page's streams share.
    Jpeg(Vec<u8>),
    Deflate,
    PackBits,
    Zstd,
}

impl Codec {
    /// From the tags Compression and T4Options.
    pub fn new(compression: u16, fax_options: u16, jpeg_tables: impl FnOnce() -> Vec<u8>) -> Result<Self> {
        Ok(match compression {
            1 => Self::None,
            2 => Self::Huffman,
            3 if fax_options & 3 == 0 => Self::Group3,
            4 => Self::Group4,
            5 => Self::Lzw,
            7 => Self::Jpeg(jpeg_tables()),
            8 | 32946 => Self::Deflate,
            32773 => Self::PackBits,
            50000 => Self::Zstd,
            _ => bail!("its TIFF compression ({compression}) cannot be read; save it with LZW or deflate"),
        })
    }

    /// Exactly the bytes of `chunk`.
    pub fn decode(&self, stored: Vec<u8>, chunk: Chunk) -> Result<Vec<u8>> {
        let start_of = |stream: &mut dyn Read| {
            let mut data = Vec::new();
            stream.take(chunk.bytes() as u64).read_to_end(&mut data).map(|_| data).context(DAMAGED)
        };
        let mut data = match self {
            Self::None => stored,
            Self::Huffman | Self::Group3 | Self::Group4 => self.fax(stored, chunk).context(DAMAGED)?,
            Self::Lzw => lzw(&stored, chunk.bytes())?,
            Self::Jpeg(tables) => jpeg(tables, &stored, chunk)?,
            Self::Deflate => start_of(&mut flate2::bufread::ZlibDecoder::new(&stored[..]))?,
            Self::PackBits => raw::unpack_bits(&stored, chunk.bytes()).context(DAMAGED)?,
            Self::Zstd => start_of(&mut ruzstd::decoding::StreamingDecoder::new(&stored[..]).context(DAMAGED)?)?,
        };
        ensure!(data.len() >= chunk.bytes(), DAMAGED);
        data.truncate(chunk.bytes());
        Ok(data)
    }

    fn fax(&self, mut stored: Vec<u8>, chunk: Chunk) -> Option<Vec<u8>> {
        let (width, mut data) = (u16::try_from(chunk.width).ok()?, Vec::new());
        let mut add_row = |changes: &[u16]| {
            let mut row = vec![0u8; chunk.width.div_ceil(8)];
            let black = fax::decoder::pels(changes, width).enumerate().filter(|(_, colour)| *colour == Color::Black);
            black.for_each(|(x, _)| row[x / 8] |= 0x80 >> (x % 8));
            data.extend(row);
        };
        if matches!(self, Self::Group4) {
            fax::decoder::decode_g4(stored.into_iter(), width, Some(chunk.rows.try_into().ok()?), add_row)?;
            return Some(data);
        }
        // The reader looks past the last code. The crate's own Group 3 decoder needs a fax's closing marks.
        stored.extend([0; 4]);
        let mut bits = fax::slice_reader(&stored);
        for _ in 0..chunk.rows {
            if matches!(self, Self::Group3) {
                while bits.peek(1)? == 0 {
                    bits.consume(1).ok()?;
                }
                bits.consume(1).ok()?;
            } else {
                bits.consume(bits.bits_to_byte_boundary()).ok()?;
            }
            let (mut changes, mut x, mut ended) = (Vec::new(), 0u16, false);
            while !ended {
                let run = match changes.len() % 2 {
                    0 => fax::maps::white::decode(&mut bits)?,
                    _ => fax::maps::black::decode(&mut bits)?,
                };
                x = x.checked_add(run)?;
                // A code for 64 or more is only the first part of its run.
                if run < 64 {
                    changes.push(x);
                    ended = x >= width;
                }
            }
            add_row(&changes);
        }
        Some(data)
    }
}

/// Up to `length` bytes. Streams often lack their end code, and libtiff reads them all the same.
fn lzw(mut stored: &[u8], length: usize) -> Result<Vec<u8>> {
    let mut decoder = weezl::decode::Decoder::with_tiff_size_switch(weezl::BitOrder::Msb, 8);
    let (mut data, mut filled) = (vec![0; length], 0);
    while filled < length {
        let step = decoder.decode_bytes(stored, &mut data[filled..]);
        (stored, filled) = (&stored[step.consumed_in..], filled + step.consumed_out);
        if filled < length && !matches!(step.status.context(DAMAGED)?, weezl::LzwStatus::Ok) {
            break;
        }
    }
    data.truncate(filled);
    Ok(data)
}

/// The samples as they are stored. The page says what colours they are.
fn jpeg(tables: &[u8], stored: &[u8], chunk: Chunk) -> Result<Vec<u8>> {
    // The tables are a stream of their own, whose end and the picture's start are left out.
    let stream = match tables.len().checked_sub(2) {
        Some(end) => [&tables[..end], stored.get(2..).context(DAMAGED)?].concat(),
        None => stored.to_vec(),
    };
    let options = DecoderOptions::default().set_max_width(usize::MAX).set_max_height(usize::MAX);
    let mut decoder = JpegDecoder::new_with_options(Cursor::new(&stream[..]), options);
    let failed = "its JPEG data is damaged, or of a kind that cannot be read";
    decoder.decode_headers().context(failed)?;
    let ((width, height), colours) = decoder.dimensions().zip(decoder.input_colorspace()).context(DAMAGED)?;
    ensure!(width == chunk.width && width * colours.num_components() == chunk.row_bytes, failed);
    checked_count([width, height, 1], colours.num_components())?;
    decoder.set_options(options.jpeg_set_out_colorspace(colours));
    decoder.decode().context(failed)
}
