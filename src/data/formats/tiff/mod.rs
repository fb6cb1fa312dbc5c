//! TIFF. The pages of a stack are the slices of a volume, or its channels.
//!
//! The `tiff` crate reads the directories. Its decoding of pixels fails on valid tiled, planar and palette files, so
//! [`page`] puts the strips and tiles together, and [`codecs`] hands each to the crate for its compression.

mod codecs;
mod description;
mod page;

use std::io::BufRead;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use image::metadata::Orientation;
use tiff::decoder::Decoder;
use tiff::tags::{ByteOrder, Tag, Type, ValueBuffer};

use super::picture::{upright, without_alpha, ycbcr_to_rgb};
use super::raw::{self, Element};
use super::reading::{DAMAGED, Role};
use crate::data::voxels::{Grid, Samples, Scan, checked_count};
use description::Description;
use page::{BLACK_IS_ZERO, Directories, Kind, PALETTE, Page, RGB, WHITE_IS_ZERO, YCBCR, explained};

/// Empty where the tag is missing. ImageJ writes `µ` in Latin-1, which the crate's own strings refuse.
fn text(file: &mut Directories, tag: Tag) -> Result<String> {
    let mut value = ValueBuffer::empty(Type::ASCII);
    file.image_ifd().find_tag_buf(tag, &mut value).map_err(explained)?;
    Ok(String::from_utf8_lossy(value.as_bytes()).trim_end_matches('\0').to_owned())
}

/// The pages that are not thumbnails or the coarser levels of a pyramid. No pixel is read for this.
fn pages(file: &mut Directories) -> Result<Vec<Page>> {
    let mut pages = vec![Page::read(file)?];
    let kind = pages[0].kind;
    while file.more_images() {
        file.next_image().map_err(explained)?;
        if file.find_tag_unsigned::<u32>(Tag::NewSubfileType).map_err(explained)?.unwrap_or(0) & 1 == 0 {
            let page = Page::read(file)?;
            ensure!((page.kind.width, page.kind.height) == (kind.width, kind.height), "its pages differ in size");
            ensure!(page.kind == kind, "its pages differ in kind");
            pages.push(page);
            checked_count([kind.width, kind.height, pages.len()], kind.samples)?;
        }
    }
    Ok(pages)
}

pub fn has_signature(path: &Path) -> Result<bool> {
    let mut file = raw::open(path)?;
    let start = file.fill_buf()?;
    Ok([b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"].iter().any(|mark| start.starts_with(*mark)))
}

fn orientation(file: &mut Directories) -> Option<Orientation> {
    file.find_tag_unsigned(Tag::Orientation).ok().flatten().and_then(Orientation::from_exif)
}

pub fn is_turned(path: &Path) -> Result<bool> {
    Ok(orientation(&mut Decoder::new(raw::open(path)?)?).is_some_and(|own| own != Orientation::NoTransforms))
}

pub fn read(path: &Path, role: Role) -> Result<Scan> {
    let mut file = Decoder::new(raw::open(path)?).map_err(explained)?;
    let big_endian = file.byte_order() == ByteOrder::BigEndian;
    let orientation = orientation(&mut file);
    let description = Description::parse(&text(&mut file, Tag::ImageDescription)?, &text(&mut file, Tag::Software)?);
    let extra = file.find_tag_unsigned_vec::<u16>(Tag::ExtraSamples).map_err(explained)?.unwrap_or_default();
    let colour_map = file.get_tag_u16_vec(Tag::ColorMap);

    let pages = pages(&mut file)?;
    let kind @ Kind { width, height, samples, bits, .. } = pages[0].kind;
    // Past 4 GB, ImageJ writes one directory, and the other pages follow the first one's pixels.
    let depth = description.values.filter(|_| pages.len() == 1 && pages[0].is_uncompressed());
    let depth = depth.map_or(pages.len(), |values| values.pages(width * height * samples).max(1));
    let count = checked_count([width, height, depth], samples)?;
    let mut data = vec![0; count * kind.element.bytes()];
    for (at, out) in data.chunks_mut(count / depth * kind.element.bytes()).enumerate() {
        let (page, behind) = pages.get(at).map_or((&pages[0], at), |page| (page, 0));
        page.decode(file.inner(), behind, big_endian, out)?;
    }

    // tifffile and ImageJ store an array as it is. Their WhiteIsZero only says how to show it.
    let as_stored = description.of_array && (role == Role::Mask || bits == 1);
    let inverted = kind.colours == WHITE_IS_ZERO && !as_stored;
    let mut values = match kind.element {
        Element::U8 => Samples::U8(data),
        element => element.read(&mut &data[..], count, big_endian)?,
    };
    match &mut values {
        Samples::U8(values) if kind.colours != PALETTE && (inverted || bits < 8) => {
            let top = kind.top() as u8;
            let scale = if 255 % top == 0 { 255 / top } else { 1 };
            values.iter_mut().for_each(|value| *value = scale * if inverted { top - *value } else { *value });
        }
        Samples::F32(values) if inverted => values.iter_mut().for_each(|value| *value = kind.top() - *value),
        _ => {}
    }

    let lossy = pages.iter().any(Page::is_lossy);
    let mut scan = Scan { lossy, ..Scan::new(Grid::plain([width, height, depth]), samples, values)? };
    let channels = description.channels(depth, samples)?;
    let coloured = [RGB, YCBCR].contains(&kind.colours);
    match (kind.colours, &mut scan.samples) {
        (WHITE_IS_ZERO | BLACK_IS_ZERO | PALETTE, _) if channels.count > 1 && samples == 1 => {}
        (PALETTE, Samples::U8(indices)) if samples == 1 => {
            let parts = colour_map.context(DAMAGED)?;
            let colours = parts.len() / 3;
            let palette: Vec<[u8; 3]> =
                (0..colours).map(|at| [0, 1, 2].map(|part| (parts[part * colours + at] >> 8) as u8)).collect();
            if role == Role::Image {
                *indices =
                    indices.iter().flat_map(|&at| palette.get(usize::from(at)).copied().unwrap_or_default()).collect();
                scan = without_alpha(Scan { channels: 3, ..scan }, role);
            } else {
                scan.palette = palette;
            }
        }
        (YCBCR, Samples::U8(values)) if samples == 3 => ycbcr_to_rgb(values),
        (WHITE_IS_ZERO | BLACK_IS_ZERO | PALETTE | RGB, _) => {
            let declared = matches!(extra[..], [1 | 2]);
            let has_alpha = if coloured { samples == 4 } else { samples == 2 && declared };
            if (coloured && samples == 3) || (has_alpha && (role == Role::Mask || is_opacity(&scan, kind))) {
                scan = without_alpha(scan, role);
            }
        }
        _ => bail!("its colours are neither grey nor RGB; save it as one of them"),
    }
    Ok(upright(with_channels(scan, channels)?, orientation))
}

/// Whether the last sample is alpha. Programs also call the fourth channel of any array so. Real alpha is the same
/// everywhere, or fully opaque in most places where it is not clear.
fn is_opacity(scan: &Scan, kind: Kind) -> bool {
    let last = || (scan.channels - 1..scan.samples.len()).step_by(scan.channels).map(|at| scan.samples.at(at));
    let (first, top) = (scan.samples.at(scan.channels - 1), kind.top());
    let opaque = |value: f32| value == top || (top == 1.0 && value == 255.0);
    last().all(|value| value == first)
        || 2 * last().filter(|&value| opaque(value)).count() > last().filter(|&value| value != 0.0).count()
}

/// Turns the pages that are channels from slices into channels.
fn with_channels(scan: Scan, channels: description::Channels) -> Result<Scan> {
    if channels.count == 1 {
        return Ok(scan);
    }
    ensure!(scan.channels == 1, "it holds several channels that are each in colour");
    let [width, height, pages] = scan.grid.shape;
    let pixels = width * height;
    let pages_of = |channel| (0..pages).filter(move |page| page / channels.stride % channels.count == channel);
    let planar = (0..channels.count).flat_map(pages_of).flat_map(|page| page * pixels..(page + 1) * pixels);
    let grid = Grid::plain([width, height, pages / channels.count]);
    checked_count(grid.shape, channels.count)?;
    let samples = raw::interleave(scan.samples.gather(planar), channels.count);
    Ok(Scan { lossy: scan.lossy, ..Scan::new(grid, channels.count, samples)? })
}
