//! The few attributes of a DICOM file that its pixels and their place depend on.
//!
//! No length in the file is believed before it has been checked against the file's size. An image is read flat, so that
//! nesting takes no stack. Only an annotation is read as a tree, of bounded depth.

use std::collections::BTreeMap;
use std::io::{BufRead, Cursor, Read, Seek};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use dicom_core::header::DataElementHeader;
use dicom_core::{Tag, VR};
use dicom_dictionary_std::tags;
use dicom_encoding::decode::DecodeFrom;
use dicom_encoding::text::{SpecificCharacterSet, TextCodec};
use dicom_encoding::transfer_syntax::DynDecoder;
use dicom_transfer_syntax_registry::{TransferSyntaxIndex, TransferSyntaxRegistry};

use crate::data::formats::raw;
use crate::data::formats::reading::DAMAGED;
use crate::data::voxels::MAX_VOXELS;

const IMPLICIT_LITTLE_ENDIAN: &str = "1.2.840.10008.1.2";
const EXPLICIT_LITTLE_ENDIAN: &str = "1.2.840.10008.1.2.1";
pub const EXPLICIT_BIG_ENDIAN: &str = "1.2.840.10008.1.2.2";
pub const DEFLATED: &str = "1.2.840.10008.1.2.1.99";

/// The group of the marks that start and end items and sequences.
const DELIMITERS: u16 = 0xfffe;
const ITEM: Tag = Tag(DELIMITERS, 0xe000);

/// The length of the preamble and `DICM`.
const PREAMBLE: usize = 132;

/// Whether a file starts as DICOM does: with a preamble, or, as old archives write it, with its first attributes.
pub fn has_signature(path: &Path) -> bool {
    let mut start = [0; PREAMBLE];
    raw::open(path).is_ok_and(|mut file| file.read_exact(&mut start).is_ok())
        && (start.ends_with(b"DICM") || starts_with_attributes(&start))
}

/// Whether `bytes` start with two attributes, in order, of the groups that come first in every file.
fn starts_with_attributes(bytes: &[u8]) -> bool {
    let word = |at: usize| Some(u16::from_le_bytes(*bytes.get(at..)?.first_chunk()?));
    let follows = || {
        let second = 8 + usize::from(word(if is_explicit(bytes) { 6 } else { 4 })?);
        Some(
            [2, 8].contains(&word(0)?)
                && word(second)? == word(0)?
                && word(second + 2)? > word(2)?
                && word(second + 2)? < 0x100,
        )
    };
    follows().unwrap_or(false)
}

/// Whether the attribute at the start of `bytes` names its value representation.
fn is_explicit(bytes: &[u8]) -> bool {
    bytes.get(4..).and_then(|rest| VR::from_binary(*rest.first_chunk()?)).is_some()
}

/// The attributes of group 2, which may be missing, or lack the one that gives their length.
fn meta_group(file: &mut (impl BufRead + Seek)) -> Result<Vec<u8>> {
    let mut meta = Vec::new();
    while peek(file)?.starts_with(&[2, 0]) {
        let mut header = [0; 8];
        file.read_exact(&mut header)?;
        meta.extend(header);
        let mut length = [header[6], header[7], 0, 0];
        if [b"OB", b"OW", b"UN", b"UR", b"UT"].iter().any(|long| header[4..6] == **long) {
            file.read_exact(&mut length).context(DAMAGED)?;
            meta.extend(length);
        }
        file.by_ref().take(u32::from_le_bytes(length).into()).read_to_end(&mut meta)?;
    }
    Ok(meta)
}

#[derive(Clone, Copy)]
struct Reading {
    with_pixels: bool,
    as_tree: bool,
}

#[derive(Default)]
pub struct Attributes {
    /// Every occurrence of each attribute. A file of many frames has a position, and may have a scale, for each.
    values: BTreeMap<Tag, Vec<Vec<u8>>>,
    /// The items of each sequence, where the file was read as a tree.
    sequences: BTreeMap<Tag, Vec<Attributes>>,
    big_endian: bool,
    /// The pixel data where it is compressed, with the offset table first.
    pub fragments: Vec<Vec<u8>>,
    /// The pixel data where it is not.
    pub pixels: Vec<u8>,
    /// Whether `pixels` were stored as 16-bit words, which big-endian files swap.
    pub words: bool,
    /// Whether the pixels are floats, which lie in an attribute of their own.
    pub floats: bool,
}

impl Attributes {
    /// Stops at the pixel data unless `with_pixels`.
    pub fn read(path: &Path, with_pixels: bool) -> Result<Self> {
        Self::read_as(path, Reading { with_pixels, as_tree: false })
    }

    /// [`Attributes::read`] with the items of sequences kept apart.
    pub fn read_tree(path: &Path, with_pixels: bool) -> Result<Self> {
        Self::read_as(path, Reading { with_pixels, as_tree: true })
    }

    fn read_as(path: &Path, reading: Reading) -> Result<Self> {
        let mut file = raw::open(path)?;
        let size = file.get_ref().metadata()?.len();
        if file.fill_buf()?.get(PREAMBLE - 4..PREAMBLE) == Some(b"DICM") {
            file.consume(PREAMBLE);
        } else {
            let known = matches!(file.fill_buf()?, [2 | 8, 0, ..] | [0, 8, ..]);
            ensure!(known, "it is damaged, or not a DICOM file");
        }
        let mut found = Self::default();
        found.collect(Cursor::new(meta_group(&mut file)?), EXPLICIT_LITTLE_ENDIAN, size, reading)?;
        let start = peek(&mut file)?;
        if found.syntax().is_empty() {
            let syntax = if start[0] == 0 { EXPLICIT_BIG_ENDIAN } else { EXPLICIT_LITTLE_ENDIAN };
            found.values.insert(tags::TRANSFER_SYNTAX_UID, vec![syntax.into()]);
        }
        found.big_endian = found.syntax() == EXPLICIT_BIG_ENDIAN;
        match found.syntax().as_str() {
            DEFLATED => {
                let mut plain = Vec::new();
                let mut inflated = flate2::bufread::DeflateDecoder::new(file).take(MAX_VOXELS as u64);
                let size = inflated.read_to_end(&mut plain).context(DAMAGED)? as u64;
                found.collect(Cursor::new(plain), EXPLICIT_LITTLE_ENDIAN, size, reading)?;
            }
            // Some files state no syntax, and some the wrong one.
            _ if !is_explicit(&start) => found.collect(file, IMPLICIT_LITTLE_ENDIAN, size, reading)?,
            syntax => found.collect(file, syntax, size, reading)?,
        }
        Ok(found)
    }

    fn collect(&mut self, input: impl BufRead + Seek, syntax: &str, size: u64, reading: Reading) -> Result<()> {
        // A palette has up to 65,536 words.
        let longest = |tag: Tag| if tag.group() == 0x28 { 1 << 18 } else { 1024 };
        let mut elements = Elements::new(input, syntax, size)?;
        // The sequences about frames come last, so all that follows their start is taken to be about frames.
        let mut about_frames = false;
        while !elements.input.fill_buf()?.is_empty() {
            let header @ DataElementHeader { tag, vr, len } = elements.header()?;
            about_frames |=
                [tags::SHARED_FUNCTIONAL_GROUPS_SEQUENCE, tags::PER_FRAME_FUNCTIONAL_GROUPS_SEQUENCE].contains(&tag);
            match (tag, len.get()) {
                (Tag(DELIMITERS, _), _) => {}
                (tags::PIXEL_DATA, _) if !reading.with_pixels => break,
                (tags::PIXEL_DATA, Some(length)) => {
                    (self.pixels, self.words) = (elements.value(length)?, vr == VR::OW);
                    break;
                }
                (tags::PIXEL_DATA, None) => {
                    while let DataElementHeader { tag: ITEM, len, .. } = elements.header()? {
                        self.fragments.push(elements.value(len.0)?);
                    }
                    break;
                }
                (tags::FLOAT_PIXEL_DATA | tags::DOUBLE_FLOAT_PIXEL_DATA, _) => {
                    self.floats = true;
                    break;
                }
                _ if reading.as_tree => self.add(header, &mut elements, 0)?,
                // Private sequences have odd groups. Philips repeats positions and scales in them, with other meanings.
                _ if vr == VR::SQ && about_frames && tag.group().is_multiple_of(2) => {}
                (_, Some(length)) if vr != VR::SQ && (1..=longest(tag)).contains(&length) => {
                    self.values.entry(tag).or_default().push(elements.value(length)?);
                }
                _ => elements.skip(header)?,
            }
        }
        Ok(())
    }

    /// Takes in the element that has this `header`, with all that is nested in it.
    fn add(
        &mut self,
        header: DataElementHeader,
        elements: &mut Elements<impl BufRead + Seek>,
        depth: usize,
    ) -> Result<()> {
        const DEEPEST: usize = 16;
        ensure!(depth < DEEPEST, DAMAGED);
        if header.vr != VR::SQ || !header.tag.group().is_multiple_of(2) {
            return match header.len.get() {
                Some(length) => {
                    elements.value(length).map(|value| self.values.entry(header.tag).or_default().push(value))
                }
                None => elements.skip(header),
            };
        }
        let (end, mut items) = (elements.end_of(header)?, Vec::new());
        while let Some(start) = elements.next_before(end)? {
            let (end, mut item) = (elements.end_of(start)?, Self { big_endian: self.big_endian, ..Self::default() });
            while let Some(header) = elements.next_before(end)? {
                item.add(header, elements, depth + 1)?;
            }
            items.push(item);
        }
        self.sequences.insert(header.tag, items);
        Ok(())
    }

    /// The items of a sequence. None where it is missing.
    pub fn items(&self, tag: Tag) -> &[Self] {
        self.sequences.get(&tag).map_or(&[], Vec::as_slice)
    }

    /// Each value of an attribute inside the sequences, at any depth.
    pub fn nested(&self, tag: Tag) -> Vec<String> {
        self.sequences.values().flatten().flat_map(|item| item.occurrences(tag).chain(item.nested(tag))).collect()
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

    /// [`Attributes::text`] of an attribute such as a name, which is in the file's own character set.
    pub fn decoded_text(&self, tag: Tag) -> String {
        self.decoded_in(self, tag)
    }

    /// The same for an attribute of one of the file's items.
    pub fn decoded_in(&self, item: &Self, tag: Tag) -> String {
        let set = SpecificCharacterSet::from_code(&self.text(tags::SPECIFIC_CHARACTER_SET));
        let text = item.values.get(&tag).and_then(|all| set?.decode(&all[0]).ok());
        text.map_or_else(|| item.text(tag), |text| text.trim_matches([' ', '\0']).to_owned())
    }

    /// Each occurrence of an attribute that is `N` numbers written as text.
    pub fn decimals<const N: usize>(&self, tag: Tag) -> Vec<[f64; N]> {
        let parse = |text: String| text.split('\\').map(|part| part.trim().parse().ok()).collect::<Option<Vec<f64>>>();
        self.occurrences(tag).filter_map(|text| parse(text)?.try_into().ok()).collect()
    }

    /// [`Attributes::decimals`] of an attribute that each frame may have. One for the whole file comes first, and yields.
    pub fn of_frames<const N: usize>(&self, tag: Tag) -> Vec<[f64; N]> {
        let mut values = self.decimals(tag);
        if values.len() == self.frames() + 1 {
            values.remove(0);
        }
        values
    }

    fn frames(&self) -> usize {
        self.decimals(tags::NUMBER_OF_FRAMES).first().map_or(1, |&[frames]| (frames as u32 as usize).max(1))
    }

    /// Columns, rows and frames.
    pub fn shape(&self) -> Result<[usize; 3]> {
        let side = |tag| self.short(tag).context("it holds no picture");
        Ok([side(tags::COLUMNS)?, side(tags::ROWS)?, self.frames()])
    }

    /// An attribute that is 16-bit words. Empty where it is missing.
    pub fn shorts(&self, tag: Tag) -> Vec<u16> {
        let word = if self.big_endian { u16::from_be_bytes } else { u16::from_le_bytes };
        let bytes = self.values.get(&tag).and_then(|all| all.first()).map_or(&[][..], Vec::as_slice);
        bytes.as_chunks().0.iter().map(|&pair| word(pair)).collect()
    }

    /// An attribute that is one unsigned short.
    pub fn short(&self, tag: Tag) -> Option<usize> {
        self.shorts(tag).first().map(|&value| value.into())
    }
}

/// The elements of a data set of `size` bytes at the most, one after another and whatever their depth.
struct Elements<R> {
    input: R,
    size: u64,
    own: DynDecoder<R>,
    implicit: DynDecoder<R>,
}

impl<R: BufRead + Seek> Elements<R> {
    fn new(input: R, syntax: &str, size: u64) -> Result<Self> {
        let decoder = |syntax: &str| {
            let decoder = TransferSyntaxRegistry.get(syntax).and_then(|known| known.decoder_for());
            decoder.with_context(|| format!("its transfer syntax {syntax:?} is unknown"))
        };
        Ok(Self { input, size, own: decoder(syntax)?, implicit: decoder(IMPLICIT_LITTLE_ENDIAN)? })
    }

    /// A sequence that has passed through a program that did not know it has implicit elements in an explicit file.
    fn header(&mut self) -> Result<DataElementHeader> {
        let start = peek(&mut self.input)?;
        let decoder = if is_explicit(&start) || start.starts_with(&[0xff, 0xfe]) { &self.own } else { &self.implicit };
        Ok(decoder.decode_header(&mut self.input).context(DAMAGED)?.0)
    }

    /// Where the element whose `header` has just been read ends, if it says so.
    fn end_of(&mut self, header: DataElementHeader) -> Result<Option<u64>> {
        let start = self.input.stream_position()?;
        Ok(header.len.get().map(|length| start + u64::from(length)))
    }

    /// The next header in a sequence or an item, which stops at `end` or else at a delimiter.
    fn next_before(&mut self, end: Option<u64>) -> Result<Option<DataElementHeader>> {
        if let Some(end) = end
            && self.input.stream_position()? >= end
        {
            return Ok(None);
        }
        Ok(Some(self.header()?).filter(|header| header.tag == ITEM || header.tag.group() != DELIMITERS))
    }

    fn value(&mut self, length: u32) -> Result<Vec<u8>> {
        ensure!(u64::from(length) <= self.size, DAMAGED);
        let mut bytes = vec![0; length as usize];
        self.input.read_exact(&mut bytes).context(DAMAGED)?;
        Ok(bytes)
    }

    /// Passes over the value of the element that has this `header`, with all that is nested in it.
    fn skip(&mut self, mut header: DataElementHeader) -> Result<()> {
        let mut open = 0usize;
        loop {
            match (header.tag, header.len.get()) {
                (tag @ Tag(DELIMITERS, _), _) if tag != ITEM => open = open.saturating_sub(1),
                (_, None) => open += 1,
                (_, Some(0)) => {}
                (_, Some(length)) => {
                    // Its last byte is read, since seeking past the end of a file is no error.
                    self.input.seek_relative(i64::from(length) - 1)?;
                    self.value(1)?;
                }
            }
            if open == 0 {
                return Ok(());
            }
            header = self.header()?;
        }
    }
}

/// The next bytes, as many as the shortest header has.
fn peek(input: &mut (impl Read + Seek)) -> Result<[u8; 8]> {
    let mut start = [0; 8];
    input.read_exact(&mut start).context(DAMAGED)?;
    input.seek_relative(-8)?;
    Ok(start)
}
