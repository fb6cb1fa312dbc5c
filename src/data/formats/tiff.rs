//! TIFF. The pages of a stack are the slices of a volume.

use std::io::Cursor;

use anyhow::{Context, Result, bail, ensure};
use image::metadata::Orientation;
use tiff::ColorType;
use tiff::decoder::{Decoder, Limits};
use tiff::tags::{ByteOrder, SampleFormat, Tag};

use super::picture::{unpack, upright, without_alpha};
use super::raw::{self, Element};
use super::{DAMAGED, Role};
use crate::data::grid::{Grid, MAX_VOXELS, checked_count};
use crate::data::scan::{Samples, Scan};

type Pages<'a> = Decoder<Cursor<&'a [u8]>>;

const PALETTE: u16 = 3;

fn open(bytes: &[u8]) -> Result<Pages<'_>> {
    let mut limits = Limits::default();
    (limits.decoding_buffer_size, limits.intermediate_buffer_size) = (1 << 28, MAX_VOXELS);
    Ok(Decoder::new(Cursor::new(bytes)).context(DAMAGED)?.with_limits(limits))
}

/// Calls `visit` on each page that is not a thumbnail or a coarser level of a pyramid.
fn for_each_page(pages: &mut Pages, mut visit: impl FnMut(&mut Pages) -> Result<()>) -> Result<()> {
    visit(pages)?;
    let size = pages.dimensions()?;
    while pages.more_images() {
        pages.next_image().context(DAMAGED)?;
        if pages.find_tag_unsigned::<u32>(Tag::NewSubfileType)?.unwrap_or(0) & 1 == 0 {
            ensure!(pages.dimensions()? == size, "its pages differ in size");
            visit(pages)?;
        }
    }
    Ok(())
}

pub fn read(mut bytes: Vec<u8>, role: Role) -> Result<Scan> {
    let mut pages = open(&bytes)?;
    let (width, height) = pages.dimensions()?;
    let (width, height, big_endian) = (width as usize, height as usize, pages.byte_order() == ByteOrder::BigEndian);
    let orientation = pages.find_tag_unsigned(Tag::Orientation).ok().flatten().and_then(Orientation::from_exif);
    let lossy = matches!(pages.find_tag_unsigned::<u16>(Tag::Compression)?, Some(6 | 7));
    let description = pages.get_tag_ascii_string(Tag::ImageDescription).unwrap_or_default();
    let (mut depth, mut palette, mut paletted) = (0, Vec::new(), Vec::new());
    for_each_page(&mut pages, |page| {
        depth += 1;
        if page.find_tag_unsigned(Tag::PhotometricInterpretation)? == Some(PALETTE) {
            let parts = page.get_tag_u16_vec(Tag::ColorMap).context(DAMAGED)?;
            let colours = parts.len() / 3;
            palette = (0..colours).map(|at| [0, 1, 2].map(|part| (parts[part * colours + at] >> 8) as u8)).collect();
            paletted.extend(page.ifd_pointer().map(|pointer| pointer.0 as usize));
        }
        checked_count([width, height, depth], 1).map(drop)
    })?;
    paletted.into_iter().for_each(|directory| mark_as_grey(&mut bytes[directory..], big_endian));

    let mut pages = open(&bytes)?;
    let colour = pages.colortype().context("its kind of colour is not supported; save it as grey or RGB")?;
    let (bits, channels) = (usize::from(colour.bit_depth()), usize::from(colour.num_samples()));
    let count = checked_count([width, height, depth], channels)?;
    let mut data = Vec::new();
    let first = pages.image_buffer_layout().context(DAMAGED)?;
    for_each_page(&mut pages, |page| {
        let layout = page.image_buffer_layout().context(DAMAGED)?;
        let alike = (layout.complete_len, layout.sample_format, layout.planes)
            == (first.complete_len, first.sample_format, first.planes);
        ensure!(alike && page.colortype()? == colour, "its pages differ in kind");
        ensure!(layout.complete_len <= 8 * count / depth, DAMAGED);
        let start = data.len();
        data.resize(start + layout.complete_len, 0);
        page.read_image_bytes(&mut data[start..]).context(DAMAGED)
    })?;

    let kind = match first.sample_format {
        SampleFormat::Int => 'i',
        SampleFormat::IEEEFP => 'f',
        _ => 'u',
    };
    let mut samples = match (bits, Element::of(kind, bits / 8)) {
        (1 | 2 | 4, _) if channels == 1 => {
            let scale = if palette.is_empty() { 255 / ((1 << bits) - 1) } else { 1 };
            Samples::U8(unpack(data, bits, width).into_iter().map(|value| value * scale).collect())
        }
        (8 | 16 | 32 | 64, Some(element)) => element.read(&mut &data[..], count, cfg!(target_endian = "big"))?,
        _ => bail!("{bits}-bit samples are not supported; save it with 8, 16 or 32"),
    };
    if first.planes > 1 {
        let (pixels, page) = (width * height, width * height * channels);
        samples = samples.gather((0..count).map(|at| at / page * page + at % channels * pixels + at % page / channels));
    }
    let mut scan = Scan { lossy, ..Scan::new(Grid::plain([width, height, depth]), channels, samples)? };
    match (colour, &mut scan.samples) {
        (ColorType::Gray(_), Samples::U8(indices)) if !palette.is_empty() && role == Role::Image => {
            *indices =
                indices.iter().flat_map(|&at| palette.get(usize::from(at)).copied().unwrap_or_default()).collect();
            scan = without_alpha(Scan { channels: 3, ..scan }, role);
        }
        (ColorType::Gray(_), _) => scan = with_imagej_channels(Scan { palette, ..scan }, &description)?,
        (ColorType::YCbCr(8), Samples::U8(values)) => super::picture::ycbcr_to_rgb(values),
        (ColorType::RGB(_) | ColorType::RGBA(_) | ColorType::GrayA(_), _) => scan = without_alpha(scan, role),
        (ColorType::Multiband { .. }, _) => {
            let extra = pages.find_tag_unsigned_vec::<u16>(Tag::ExtraSamples)?.unwrap_or_default();
            if channels == 2 && matches!(extra[..], [1 | 2]) {
                scan = without_alpha(scan, role);
            }
        }
        _ => bail!("its colours are {colour:?}; save it as grey or RGB"),
    }
    Ok(upright(scan, orientation))
}

/// The `tiff` crate refuses palettes. Marked as grey, such a page decodes to its indices.
fn mark_as_grey(directory: &mut [u8], big_endian: bool) {
    let word = |value: u16| if big_endian { value.to_be_bytes() } else { value.to_le_bytes() };
    let entry = [word(Tag::PhotometricInterpretation.to_u16()), word(3)].concat();
    if let Some(at) = directory.windows(4).position(|bytes| bytes == entry) {
        // The value follows a count of 4 bytes, or of 8 in BigTIFF.
        let value = [at + 8, at + 12].into_iter().find(|&at| directory.get(at..at + 2) == Some(&word(PALETTE)));
        value.into_iter().for_each(|at| directory[at..at + 2].copy_from_slice(&word(1)));
    }
}

/// ImageJ stores each channel of each slice as a page, and says so in the description.
fn with_imagej_channels(scan: Scan, description: &str) -> Result<Scan> {
    let channels = description.lines().find_map(|line| line.strip_prefix("channels=")?.parse::<usize>().ok());
    let [width, height, pages] = scan.grid.shape;
    let Some(channels) =
        channels.filter(|&channels| description.starts_with("ImageJ") && channels > 1 && pages % channels == 0)
    else {
        return Ok(scan);
    };
    let pixels = width * height;
    let planar = (0..channels)
        .flat_map(|channel| (channel..pages).step_by(channels))
        .flat_map(|page| page * pixels..(page + 1) * pixels);
    Scan::new(
        Grid::plain([width, height, pages / channels]),
        channels,
        raw::interleave(scan.samples.gather(planar), channels),
    )
}
