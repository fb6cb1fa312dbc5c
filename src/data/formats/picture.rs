//! PNG, JPEG, BMP and GIF, and what all pictures share: alpha, colour and EXIF rotation.

use std::io::Cursor;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use image::codecs::gif::GifDecoder;
use image::codecs::png::PngDecoder;
use image::metadata::Orientation;
use image::{AnimationDecoder, Frames, ImageDecoder, ImageFormat, ImageReader, Limits};
use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;

use super::raw;
use super::reading::{DAMAGED, Role};
use crate::data::voxels::{Axes, Grid, Samples, Scan, checked_count};

pub fn read(path: &Path, role: Role) -> Result<Scan> {
    let bytes = std::fs::read(path)?;
    match image::guess_format(&bytes) {
        Ok(ImageFormat::Png) => read_png(&bytes, role),
        Ok(ImageFormat::Gif) => read_gif(&bytes, role),
        Ok(ImageFormat::Jpeg) => read_jpeg(&bytes, role),
        Ok(ImageFormat::Bmp) => read_bmp(&bytes, role),
        Ok(format) => bail!("it is really a {format:?} file, which cannot be read; save it as PNG"),
        Err(_) => bail!("it is empty, or not a picture"),
    }
}

pub fn read_png(bytes: &[u8], role: Role) -> Result<Scan> {
    let open = |transformations| -> Result<_> {
        let mut decoder = png::Decoder::new(Cursor::new(bytes));
        decoder.set_transformations(transformations);
        let header = decoder.read_header_info().context(DAMAGED)?;
        checked_count([header.width as usize, header.height as usize, 1], 4)?;
        decoder.read_info().context(DAMAGED)
    };
    let mut reader = open(png::Transformations::EXPAND)?;
    if reader.info().animation_control.is_some_and(|animation| animation.num_frames > 1) {
        let deep = reader.info().bit_depth == png::BitDepth::Sixteen;
        ensure!(!deep, "it is an animation of 16 bits, which cannot be read; save its frames as a TIFF stack");
        let decoder = PngDecoder::new(Cursor::new(bytes)).and_then(PngDecoder::apng).context(DAMAGED)?;
        return stack_frames(decoder.into_frames(), role);
    }
    let indexed = role == Role::Mask && reader.info().color_type == png::ColorType::Indexed;
    if indexed {
        reader = open(png::Transformations::IDENTITY)?;
    }
    let mut data = vec![0; reader.output_buffer_size().context(DAMAGED)?];
    let frame = reader.next_frame(&mut data).context(DAMAGED)?;
    data.truncate(frame.buffer_size());
    let grid = Grid::plain([frame.width as usize, frame.height as usize, 1]);
    let samples = match frame.bit_depth {
        png::BitDepth::Sixteen => {
            Samples::F32(data.as_chunks().0.iter().map(|&pair| u16::from_be_bytes(pair).into()).collect())
        }
        bits => Samples::U8(unpack(data, bits as usize, grid.shape[0])),
    };
    let mut scan = without_alpha(Scan::new(grid, frame.color_type.samples(), samples)?, role);
    if let Some(palette) = reader.info().palette.as_ref().filter(|_| indexed) {
        scan.palette = palette.as_chunks().0.to_vec();
    }
    Ok(upright(scan, reader.info().exif_metadata.as_deref().and_then(Orientation::from_exif_chunk)))
}

/// One byte for each value of fewer bits. Rows start on whole bytes.
fn unpack(data: Vec<u8>, bits: usize, width: usize) -> Vec<u8> {
    if bits == 8 {
        return data;
    }
    let value = |row: &[u8], x: usize| row[x * bits / 8] >> (8 - bits - x * bits % 8) & ((1 << bits) - 1);
    data.chunks_exact((width * bits).div_ceil(8)).flat_map(|row| (0..width).map(move |x| value(row, x))).collect()
}

type Jpeg<'a> = JpegDecoder<Cursor<&'a [u8]>>;

fn open_jpeg(bytes: &[u8]) -> Result<(Jpeg<'_>, Grid)> {
    let options =
        DecoderOptions::new_fast().set_strict_mode(false).set_max_width(usize::MAX).set_max_height(usize::MAX);
    let mut decoder = JpegDecoder::new_with_options(Cursor::new(bytes), options);
    // Otherwise the decoder fills in what a truncated file lacks. Strict mode would also refuse harmless quirks.
    decoder.set_incremental_mode(true);
    decoder.decode_headers().context(DAMAGED)?;
    let (width, height) = decoder.dimensions().context(DAMAGED)?;
    checked_count([width, height, 1], 3)?;
    let colours = if decoder.input_colorspace() == Some(ColorSpace::Luma) { ColorSpace::Luma } else { ColorSpace::RGB };
    decoder.set_options(options.jpeg_set_out_colorspace(colours));
    Ok((decoder, Grid::plain([width, height, 1])))
}

fn read_jpeg(bytes: &[u8], role: Role) -> Result<Scan> {
    let (mut decoder, grid) = open_jpeg(bytes)?;
    let orientation = decoder.exif().and_then(|exif| Orientation::from_exif_chunk(exif));
    let grey = match role == Role::Mask && decoder.input_colorspace() == Some(ColorSpace::YCbCr) {
        true => luma_if_grey(open_jpeg(bytes)?.0, &grid)?,
        false => None,
    };
    let values = grey.map_or_else(|| decoder.decode(), Ok).context(DAMAGED)?;
    let scan = Scan::new(grid.clone(), values.len() / grid.voxels(), Samples::U8(values))?;
    Ok(upright(Scan { lossy: true, ..without_alpha(scan, role) }, orientation))
}

/// The brightness of a colour JPEG that has no more colour than compression gives to grey. Most masks are such, and
/// this spares converting them to RGB and back.
fn luma_if_grey(mut decoder: Jpeg, grid: &Grid) -> Result<Option<Vec<u8>>> {
    const TINT: u8 = 8;
    let ([width, height, _], mut session) = (grid.shape, decoder.raw_output());
    let Some(layout) = session.layout().filter(|planes| (planes[0].width, planes[0].height) == (width, height)) else {
        return Ok(None);
    };
    let [mut luma, mut blue, mut red] = [0, 1, 2].map(|plane| vec![0; layout[plane].width * layout[plane].height]);
    let strides = [0, 1, 2].map(|plane| layout[plane].width);
    session.decode_into_planes_strided(&mut [&mut luma, &mut blue, &mut red], &strides).context(DAMAGED)?;
    let tint = |plane: &[u8]| plane.iter().fold(0, |tint, value| value.abs_diff(128).max(tint));
    Ok((tint(&blue).max(tint(&red)) <= TINT).then_some(luma))
}

fn read_gif(bytes: &[u8], role: Role) -> Result<Scan> {
    let mut decoder = GifDecoder::new(Cursor::new(bytes)).context(DAMAGED)?;
    let (width, height) = decoder.dimensions();
    checked_count([width as usize, height as usize, 1], 4)?;
    decoder.set_limits(Limits::default())?;
    stack_frames(decoder.into_frames(), role)
}

/// The frames of an animation are the slices of a volume, as the pages of a TIFF are. Equal frames are one picture.
fn stack_frames(frames: Frames, role: Role) -> Result<Scan> {
    let (mut shape, mut values) = ([0; 3], Vec::new());
    for frame in frames {
        let frame = frame.context(DAMAGED)?.into_buffer();
        shape = [frame.width() as usize, frame.height() as usize, shape[2] + 1];
        checked_count(shape, 4)?;
        values.extend_from_slice(&frame);
    }
    let size = checked_count(shape, 4)? / shape[2];
    if values.chunks(size).all(|frame| *frame == values[..size]) {
        shape[2] = 1;
        values.truncate(size);
    }
    Ok(without_alpha(Scan::new(Grid::plain(shape), 4, Samples::U8(values))?, role))
}

/// Whether the header of a PNG or JPEG has an EXIF tag that turns it.
pub fn is_turned(path: &Path) -> Result<bool> {
    let mut decoder = ImageReader::new(raw::open(path)?).with_guessed_format()?.into_decoder()?;
    Ok(decoder.orientation()? != Orientation::NoTransforms)
}

fn read_bmp(bytes: &[u8], role: Role) -> Result<Scan> {
    let decoder = ImageReader::with_format(Cursor::new(bytes), ImageFormat::Bmp).into_decoder().context(DAMAGED)?;
    let ((width, height), channels) = (decoder.dimensions(), decoder.color_type().channel_count().into());
    let grid = Grid::plain([width as usize, height as usize, 1]);
    checked_count(grid.shape, channels)?;
    let mut data = vec![0; decoder.total_bytes() as usize];
    decoder.read_image(&mut data).context(DAMAGED)?;
    Ok(without_alpha(Scan::new(grid, channels, Samples::U8(data))?, role))
}

/// Drops the alpha channel of grey-alpha or RGBA, and the two spare channels of a picture that is grey in content.
///
/// In a mask, transparent pixels are background. If it was drawn in one colour on a clear layer, the alpha is the mask.
pub fn without_alpha(scan: Scan, role: Role) -> Scan {
    fn reduce<T: Copy + PartialEq + Default>(mut values: Vec<T>, channels: usize, role: Role) -> (Vec<T>, usize) {
        let colours = if channels < 3 { 1 } else { 3 };
        if channels > colours {
            let pixels = || values.chunks_exact(channels);
            let see_through = role == Role::Mask && pixels().any(|pixel| pixel[colours] != values[colours]);
            if see_through && pixels().all(|pixel| pixel[..colours] == values[..colours]) {
                return (pixels().map(|pixel| pixel[colours]).collect(), 1);
            }
            let mut opaque = Vec::with_capacity(values.len() / channels * colours);
            for pixel in pixels() {
                let clear = see_through && pixel[colours] == T::default();
                opaque.extend(pixel[..colours].iter().map(|&value| if clear { T::default() } else { value }));
            }
            values = opaque;
        }
        let grey = |block: &[[T; 3]]| block.iter().fold(true, |grey, [r, g, b]| grey & (r == g) & (g == b));
        if colours == 3 && values.as_chunks().0.chunks(1024).all(grey) {
            return (values.as_chunks::<3>().0.iter().map(|pixel| pixel[0]).collect(), 1);
        }
        (values, colours)
    }
    let (samples, channels) = match scan.samples {
        Samples::U8(values) => {
            let (values, channels) = reduce(values, scan.channels, role);
            (Samples::U8(values), channels)
        }
        Samples::F32(values) => {
            let (values, channels) = reduce(values, scan.channels, role);
            (Samples::F32(values), channels)
        }
    };
    Scan { samples, channels, ..scan }
}

/// The full-range conversion of JPEG, in place.
pub fn ycbcr_to_rgb(values: &mut [u8]) {
    for pixel in values.as_chunks_mut().0 {
        let [y, cb, cr] = pixel.map(f32::from);
        let (cb, cr) = (cb - 128.0, cr - 128.0);
        *pixel = [y + 1.402 * cr, y - 0.344_136 * cb - 0.714_136 * cr, y + 1.772 * cb].map(|part| part.round() as u8);
    }
}

/// Turns a picture as its EXIF orientation asks.
pub fn upright(scan: Scan, orientation: Option<Orientation>) -> Scan {
    let (transposed, flip_x, flip_y) = match orientation.unwrap_or(Orientation::NoTransforms) {
        Orientation::NoTransforms => return scan,
        Orientation::FlipHorizontal => (false, true, false),
        Orientation::Rotate180 => (false, true, true),
        Orientation::FlipVertical => (false, false, true),
        Orientation::Rotate90FlipH => (true, false, false),
        Orientation::Rotate90 => (true, true, false),
        Orientation::Rotate270FlipH => (true, true, true),
        Orientation::Rotate270 => (true, false, true),
    };
    let turned = Axes { from: if transposed { [1, 0, 2] } else { [0, 1, 2] }, flip: [flip_x, flip_y, false] };
    Scan { turned, ..scan.reordered(turned) }
}
