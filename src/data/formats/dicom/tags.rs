//! The few attributes of a DICOM file that its pixels and their place depend on.
//!
//! This walks the parser's tokens and builds no object. So no length in the file is believed before it has been checked
//! against the file's size, and nesting takes no stack.

use std::collections::BTreeMap;
use std::io::{Read, Seek};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use dicom_core::Tag;
use dicom_dictionary_std::tags;
use dicom_parser::StatefulDecode;
use dicom_parser::dataset::LazyDataToken;
use dicom_parser::dataset::lazy_read::LazyDataSetReader;
use dicom_transfer_syntax_registry::{TransferSyntaxIndex, TransferSyntaxRegistry};

use crate::data::formats::{DAMAGED, raw};

const EXPLICIT_LITTLE_ENDIAN: &str = "1.2.840.10008.1.2.1";
pub const EXPLICIT_BIG_ENDIAN: &str = "1.2.840.10008.1.2.2";
pub const DEFLATED: &str = "1.2.840.10008.1.2.1.99";

/// The start of a file: a preamble, `DICM`, and the element that gives the length of the rest of the meta group.
const START: usize = 144;

pub fn has_signature(path: &Path) -> bool {
    let mut start = [0; 132];
    raw::open(path).is_ok_and(|mut file| file.read_exact(&mut start).is_ok() && start.ends_with(b"DICM"))
}

#[derive(Default)]
pub struct Attributes {
    /// Every occurrence of each attribute. A file of many frames has a position, and may have a scale, for each.
    values: BTreeMap<Tag, Vec<Vec<u8>>>,
    /// The pixel data where it is compressed, with the offset table first.
    pub fragments: Vec<Vec<u8>>,
    /// The pixel data where it is not.
    pub pixels: Vec<u8>,
    /// Whether `pixels` were stored as 16-bit words, which big-endian files swap.
    pub words: bool,
}

impl Attributes {
    /// Stops at the pixel data unless `with_pixels`.
    pub fn read(path: &Path, with_pixels: bool) -> Result<Self> {
        let mut file = raw::open(path)?;
        let size = file.get_ref().metadata()?.len();
        let mut start = [0; START];
        file.read_exact(&mut start).context(DAMAGED)?;
        ensure!(start[128..].starts_with(b"DICM\x02\0\0\0"), "it is damaged, or lacks the header of a DICOM file");
        let meta_length = u32::from_le_bytes(*start.last_chunk().expect("the start is longer"));
        let mut meta = Vec::new();
        file.by_ref().take(meta_length.into()).read_to_end(&mut meta)?;

        let mut found = Self::default();
        found.collect(std::io::Cursor::new(meta), EXPLICIT_LITTLE_ENDIAN, size, false)?;
        match found.syntax().as_str() {
            DEFLATED => {
                let mut plain = Vec::new();
                let mut inflated = flate2::bufread::DeflateDecoder::new(file).take(crate::data::MAX_VOXELS as u64);
                let size = inflated.read_to_end(&mut plain).context(DAMAGED)? as u64;
                found.collect(std::io::Cursor::new(plain), EXPLICIT_LITTLE_ENDIAN, size, with_pixels)?;
            }
            syntax => found.collect(file, syntax, size, with_pixels)?,
        }
        Ok(found)
    }

    fn collect(&mut self, input: impl Read + Seek, syntax: &str, size: u64, with_pixels: bool) -> Result<()> {
        const LONGEST_VALUE: u32 = 1024;
        let known =
            TransferSyntaxRegistry.get(syntax).with_context(|| format!("its transfer syntax {syntax:?} is unknown"))?;
        let mut reader = LazyDataSetReader::new_with_ts(input, known).context(DAMAGED)?;
        // The sequences that the reader is inside of, outermost first.
        let mut inside = Vec::new();
        while let Some(token) = reader.advance() {
            let token = token.context(DAMAGED)?;
            let about_frames = [tags::SHARED_FUNCTIONAL_GROUPS_SEQUENCE, tags::PER_FRAME_FUNCTIONAL_GROUPS_SEQUENCE];
            let wanted = inside.first().is_none_or(|outermost| about_frames.contains(outermost));
            match token {
                LazyDataToken::SequenceStart { tag, .. } => inside.push(tag),
                LazyDataToken::PixelSequenceStart if inside.is_empty() && !with_pixels => break,
                LazyDataToken::PixelSequenceStart => inside.push(tags::PIXEL_DATA),
                LazyDataToken::SequenceEnd if inside == [tags::PIXEL_DATA] => return Ok(()),
                LazyDataToken::SequenceEnd => drop(inside.pop()),
                LazyDataToken::ItemStart { .. } if inside == [tags::PIXEL_DATA] => self.fragments.push(Vec::new()),
                LazyDataToken::LazyItemValue { len, .. } if inside == [tags::PIXEL_DATA] => {
                    *self.fragments.last_mut().context(DAMAGED)? = bytes_of(token, len, size)?;
                }
                LazyDataToken::LazyValue { header, .. } if inside.is_empty() && header.tag == tags::PIXEL_DATA => {
                    if with_pixels {
                        (self.pixels, self.words) =
                            (bytes_of(token, header.len.0, size)?, header.vr == dicom_core::VR::OW);
                    }
                    break;
                }
                LazyDataToken::LazyValue { header, .. } if wanted && (1..=LONGEST_VALUE).contains(&header.len.0) => {
                    self.values.entry(header.tag).or_default().push(bytes_of(token, header.len.0, size)?);
                }
                other => other.skip().context(DAMAGED)?,
            }
        }
        ensure!(inside.is_empty(), "it is cut short");
        Ok(())
    }

    pub fn syntax(&self) -> String {
        self.text(tags::TRANSFER_SYNTAX_UID)
    }

    fn occurrences(&self, tag: Tag) -> impl Iterator<Item = String> {
        let texts = self.values.get(&tag).into_iter().flatten().map(|bytes| String::from_utf8_lossy(bytes));
        texts.map(|text| text.trim_matches([' ', '\0']).to_owned())
    }

    /// Empty where the attribute is missing.
    pub fn text(&self, tag: Tag) -> String {
        self.occurrences(tag).next().unwrap_or_default()
    }

    /// Each occurrence of an attribute that is `N` numbers written as text.
    pub fn decimals<const N: usize>(&self, tag: Tag) -> Vec<[f64; N]> {
        let parse = |text: String| text.split('\\').map(|part| part.trim().parse().ok()).collect::<Option<Vec<f64>>>();
        self.occurrences(tag).filter_map(|text| parse(text)?.try_into().ok()).collect()
    }

    /// An attribute that is one unsigned short.
    pub fn short(&self, tag: Tag) -> Option<usize> {
        let bytes = *self.values.get(&tag)?.first()?.first_chunk()?;
        Some(
            if self.syntax() == EXPLICIT_BIG_ENDIAN { u16::from_be_bytes(bytes) } else { u16::from_le_bytes(bytes) }
                .into(),
        )
    }
}

/// A token's value, which claims `length` bytes of a file of `size`.
fn bytes_of(token: LazyDataToken<impl StatefulDecode>, length: u32, size: u64) -> Result<Vec<u8>> {
    ensure!(u64::from(length) <= size, DAMAGED);
    let mut bytes = Vec::with_capacity(length as usize);
    token.read_value_into(&mut bytes).context(DAMAGED)?;
    ensure!(bytes.len() == length as usize, "it is cut short");
    Ok(bytes)
}
