//! A DICOM file's pixel data, in each transfer syntax, as the values that it means.

use anyhow::{Context, Result, anyhow, bail, ensure};
use dicom_dictionary_std::tags;

use super::palette;
use super::tags::{Attributes, DEFLATED, EXPLICIT_BIG_ENDIAN};
use crate::data::formats::picture::{without_alpha, ycbcr_to_rgb};
use crate::data::formats::raw;
use crate::data::formats::reading::{DAMAGED, Role};
use crate::data::voxels::{Grid, Samples, Scan, checked_count};

/// The size of one frame, and of its values.
#[derive(Clone, Copy)]
struct Frame {
    width: usize,
    height: usize,
    channels: usize,
    bytes: usize,
    signed: bool,
}

impl Frame {
    fn count(self) -> usize {
        self.width * self.height * self.channels
    }

    /// A value of a stream that has no sign of its own. Its sign is the stream's top bit, whatever BitsStored says.
    fn with_sign(self, value: u32, precision: u8) -> u32 {
        let unused = if self.signed { 32 - precision.clamp(1, 32) } else { 0 };
        ((value << unused) as i32 >> unused) as u32
    }

    fn expect_size(self, width: usize, height: usize) -> Result<()> {
        ensure!(
            (width, height) == (self.width, self.height),
            "its compressed picture is not of the size that it states"
        );
        Ok(())
    }
}

/// A file's frames, which are decoded one at a time.
pub struct Frames<'a> {
    file: &'a Attributes,
    frame: Frame,
    /// BitsAllocated.
    allocated: usize,
    compressed: Vec<Vec<u8>>,
}

impl<'a> Frames<'a> {
    pub fn of(file: &'a Attributes) -> Result<Self> {
        let [width, height, frames] = file.shape()?;
        let allocated = file.short(tags::BITS_ALLOCATED).context("it holds no picture")?;
        let channels = file.short(tags::SAMPLES_PER_PIXEL).unwrap_or(1);
        checked_count([width, height, 1], channels)?;
        ensure!([1, 8, 16, 32].contains(&allocated), "{allocated}-bit pixels are not supported; convert it to NIfTI");
        ensure!([1, 3].contains(&channels), DAMAGED);
        ensure!(!file.floats, "pixels stored as floats are not supported; convert it to NIfTI");
        let signed = file.short(tags::PIXEL_REPRESENTATION) == Some(1);
        let frame = Frame { width, height, channels, bytes: allocated.div_ceil(8), signed };
        let compressed = if file.fragments.is_empty() { Vec::new() } else { frames_of(&file.fragments, frames)? };
        Ok(Self { file, frame, allocated, compressed })
    }

    /// The stored bits of each value of a frame.
    pub fn get(&self, at: usize) -> Result<Vec<u32>> {
        let (file, frame, syntax) = (self.file, self.frame, self.file.syntax());
        let plain = || if self.allocated == 1 { packed(file, frame, at) } else { native(file, frame, at) };
        let bits = match (self.compressed.get(at), syntax.strip_prefix("1.2.840.10008.1.2").unwrap_or("other")) {
            (None, "" | ".1") => plain()?,
            (None, _) if syntax == EXPLICIT_BIG_ENDIAN || syntax == DEFLATED => plain()?,
            (None, _) => bail!("{DAMAGED}: it holds no pixel data"),
            (Some(data), ".5") if self.allocated > 1 => run_length(data, frame).context(DAMAGED)?,
            (Some(data), ".4.50" | ".4.51" | ".4.57" | ".4.70") => {
                jpeg(data, frame, file.text(tags::PHOTOMETRIC_INTERPRETATION) == "RGB")?
            }
            (Some(data), ".4.80" | ".4.81") => jpeg_ls(data, frame)?,
            (Some(data), ".4.90" | ".4.91") => jpeg_2000(data, frame)?,
            _ => bail!("its compression ({syntax}) is not supported; decompress it, or convert it to NIfTI"),
        };
        ensure!(bits.len() == frame.count(), DAMAGED);
        Ok(bits)
    }
}

/// The frames in the order in which they are stored, on a grid with no position.
pub fn decode(file: &Attributes, role: Role) -> Result<Scan> {
    let [width, height, frames] = file.shape()?;
    checked_count([width, height, frames], file.short(tags::SAMPLES_PER_PIXEL).unwrap_or(1))?;
    let all = Frames::of(file)?;
    let (allocated, Frame { channels, signed, .. }) = (all.allocated, all.frame);
    let (stored, colours) =
        (file.short(tags::BITS_STORED).unwrap_or(allocated), file.text(tags::PHOTOMETRIC_INTERPRETATION));
    ensure!((1..=allocated).contains(&stored), DAMAGED);

    // In MONOCHROME1 the lowest value is white. Inverting the bits mirrors the range of either sign.
    let inversion = if colours == "MONOCHROME1" && role == Role::Image { u32::MAX } else { 0 };
    let [slopes, intercepts] = [tags::RESCALE_SLOPE, tags::RESCALE_INTERCEPT].map(|tag| file.of_frames::<1>(tag));
    let of_frame = |values: &[[f64; 1]], at: usize| values.get(at).or(values.first()).map(|value| value[0]);
    let syntax = file.syntax();
    let (mut values, mut scaled) = (Vec::new(), false);
    for at in 0..frames {
        let bits = all.get(at)?;
        let slope = of_frame(&slopes, at).filter(|&slope| slope != 0.0).unwrap_or(1.0);
        let (intercept, unused) = (of_frame(&intercepts, at).unwrap_or(0.0), 32 - stored);
        scaled |= (slope, intercept) != (1.0, 0.0);
        values.extend(bits.into_iter().map(|bits| {
            let high = (bits ^ inversion) << unused;
            let value = if signed { f64::from(high as i32 >> unused) } else { f64::from(high >> unused) };
            (value * slope + intercept) as f32
        }));
    }

    let grid = Grid::plain([width, height, frames]);
    if colours == "PALETTE COLOR" && role == Role::Image {
        return Ok(without_alpha(Scan::new(grid, 3, Samples::U8(palette::colours(file, &values, signed)?))?, role));
    }
    if role == Role::Mask && scaled {
        raw::round_scaled_labels(&mut values, of_frame(&slopes, 0).unwrap_or(1.0) as f32);
    }
    let mut samples = Samples::F32(values);
    if allocated == 8 && !signed && !scaled {
        let mut bytes: Vec<u8> = samples.into_f32().into_iter().map(|value| value as u8).collect();
        // The JPEG decoders give RGB by themselves.
        if channels == 3 && colours.starts_with("YBR_FULL") && !syntax.starts_with("1.2.840.10008.1.2.4.5") {
            ycbcr_to_rgb(&mut bytes);
        }
        samples = Samples::U8(bytes);
    }
    Ok(without_alpha(Scan::new(grid, channels, samples)?, role))
}

/// The compressed data of each frame. The first fragment is the table of the frames' offsets, which may be empty.
fn frames_of(fragments: &[Vec<u8>], frames: usize) -> Result<Vec<Vec<u8>>> {
    let (table, fragments) = fragments.split_first().context(DAMAGED)?;
    let starts: Vec<usize> = table.as_chunks().0.iter().map(|&bytes| u32::from_le_bytes(bytes) as usize).collect();
    let (mut joined, mut offset) = (Vec::<Vec<u8>>::new(), 0);
    for fragment in fragments {
        let marked = fragment.starts_with(&[0xff, 0xd8, 0xff]) || fragment.starts_with(&[0xff, 0x4f, 0xff, 0x51]);
        let starts_frame = if starts.is_empty() { marked } else { starts.binary_search(&offset).is_ok() };
        match joined.last_mut() {
            Some(frame) if frames == 1 || (fragments.len() > frames && !starts_frame) => frame.extend(fragment),
            _ => joined.push(fragment.clone()),
        }
        offset += 8 + fragment.len();
    }
    ensure!(joined.len() == frames, "{DAMAGED}: it holds {} of its {frames} frames", joined.len());
    Ok(joined)
}

/// One bit a pixel, the lowest first. A frame starts where the last has ended, also within a byte.
fn packed(file: &Attributes, frame: Frame, at: usize) -> Result<Vec<u32>> {
    let bits = at * frame.count()..(at + 1) * frame.count();
    ensure!(file.pixels.len() >= bits.end.div_ceil(8), "it is cut short");
    ensure!(!file.words || file.syntax() != EXPLICIT_BIG_ENDIAN, "1-bit pixels in big-endian words are not supported");
    Ok(bits.map(|bit| u32::from(file.pixels[bit / 8] >> (bit % 8) & 1)).collect())
}

fn native(file: &Attributes, frame: Frame, at: usize) -> Result<Vec<u32>> {
    let (size, pixels) = (frame.count() * frame.bytes, frame.width * frame.height);
    // Two pixels share their colour, as Y Y Cb Cr. Some programs decompress JPEG and leave this name on whole pixels.
    let halved = file.text(tags::PHOTOMETRIC_INTERPRETATION).ends_with("_422")
        && frame.channels == 3
        && file.pixels.len() < size * file.shape()?[2];
    let size = if halved { pixels.next_multiple_of(2) * 2 * frame.bytes } else { size };
    ensure!(file.pixels.len() >= (at + 1) * size, "it is cut short");
    let swap = match file.syntax() == EXPLICIT_BIG_ENDIAN {
        true => frame.bytes.max(if file.words && file.pixels.len().is_multiple_of(2) { 2 } else { 1 }) - 1,
        false => 0,
    };
    let planar = frame.channels > 1 && file.short(tags::PLANAR_CONFIGURATION) == Some(1);
    let value = |index: usize| {
        let (pixel, channel) = (index / frame.channels, index % frame.channels);
        let index = match () {
            () if halved => pixel / 2 * 4 + if channel == 0 { pixel % 2 } else { channel + 1 },
            () if planar => channel * pixels + pixel,
            () => index,
        };
        let start = at * size + index * frame.bytes;
        (0..frame.bytes).fold(0, |value, byte| value | u32::from(file.pixels[(start + byte) ^ swap]) << (8 * byte))
    };
    Ok((0..frame.count()).map(value).collect())
}

/// PS3.5 annex G: one PackBits segment for each byte of each channel, the most significant first.
fn run_length(data: &[u8], frame: Frame) -> Option<Vec<u32>> {
    let word = |at: usize| Some(u32::from_le_bytes(*data.get(4 * at..)?.first_chunk()?) as usize);
    let (segments, pixels) = (frame.channels * frame.bytes, frame.width * frame.height);
    // Two bytes expand to 128 at the most.
    (word(0)? == segments && segments * pixels <= 64 * data.len()).then_some(())?;
    let mut values = vec![0; frame.count()];
    for segment in 0..segments {
        let plane = raw::unpack_bits(data.get(word(1 + segment)?..)?, pixels)?;
        let targets = values[segment / frame.bytes..].iter_mut().step_by(frame.channels);
        targets.zip(plane).for_each(|(value, byte): (&mut u32, u8)| *value = *value << 8 | u32::from(byte));
    }
    Some(values)
}

/// The marker and the contents of each segment of a JPEG or JPEG-LS stream, up to its first scan.
fn segments(stream: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    const SCAN: u8 = 0xda;
    let mut rest = stream.get(2..).unwrap_or_default();
    std::iter::from_fn(move || {
        let &[0xff, marker, high, low] = rest.split_off(..4)? else { return None };
        let contents = rest.split_off(..usize::from(u16::from_be_bytes([high, low])).checked_sub(2)?)?;
        (marker != SCAN).then_some((marker, contents))
    })
}

fn jpeg(data: &[u8], frame: Frame, called_rgb: bool) -> Result<Vec<u32>> {
    let failed = |error: jpeg_decoder::Error| match error {
        jpeg_decoder::Error::Unsupported(_) => anyhow!("its kind of JPEG cannot be read ({error}); decompress it"),
        _ => anyhow!(error).context(DAMAGED),
    };
    let mut decoder = jpeg_decoder::Decoder::new(data);
    decoder.read_info().map_err(failed)?;
    let info = decoder.info().context(DAMAGED)?;
    frame.expect_size(info.width.into(), info.height.into())?;
    // A JFIF stream is YCbCr, whatever the file calls it.
    if called_rgb && !segments(data).any(|(marker, contents)| marker == 0xe0 && contents.starts_with(b"JFIF")) {
        decoder.set_color_transform(jpeg_decoder::ColorTransform::RGB);
    }
    let bytes = decoder.decode().map_err(failed)?;
    Ok(match bytes.len() == frame.count() {
        true => bytes.into_iter().map(u32::from).collect(),
        false => bytes.as_chunks().0.iter().map(|&pair| u16::from_ne_bytes(pair).into()).collect(),
    })
}

fn jpeg_ls(data: &[u8], frame: Frame) -> Result<Vec<u32>> {
    ensure!(frame.channels == 1, "JPEG-LS in colour is not supported; decompress it");
    let (values, width, height) = jpegls::decode(data, frame.width as u32, frame.height as u32).context(DAMAGED)?;
    frame.expect_size(width as usize, height as usize)?;
    let precision = segments(data).find(|&(marker, _)| marker == 0xf7).and_then(|(_, header)| header.first());
    Ok(values.into_iter().map(|value| frame.with_sign(value.into(), *precision.unwrap_or(&16))).collect())
}

fn jpeg_2000(data: &[u8], frame: Frame) -> Result<Vec<u32>> {
    // DICOM asks for the bare code stream, and some programs put the boxes of a JP2 file before it.
    let data = &data[data.windows(4).position(|bytes| bytes == [0xff, 0x4f, 0xff, 0x51]).context(DAMAGED)?..];
    let settings = hayro_jpeg2000::DecodeSettings { strict: true, ..Default::default() };
    let image = hayro_jpeg2000::Image::new(data, &settings).context(DAMAGED)?;
    frame.expect_size(image.width() as usize, image.height() as usize)?;
    ensure!(usize::from(image.color_space().num_channels()) == frame.channels, DAMAGED);
    // The decoder shifts all values up to be positive. Whether they were signed is the top bit of Ssiz in the SIZ marker.
    let signed = data.get(42).context(DAMAGED)? & 0x80 != 0;
    let mut context = hayro_jpeg2000::DecoderContext::default();
    let decoded = image.decode(&mut context).context(DAMAGED)?;
    let mut values = vec![0; frame.count()];
    for (channel, component) in decoded.components().iter().take(frame.channels).enumerate() {
        let range = 2f32.powi(component.bit_depth().into());
        let shift = if signed { range / 2.0 } else { 0.0 };
        for (value, sample) in values[channel..].iter_mut().step_by(frame.channels).zip(component.samples()) {
            let bits = (sample.round().clamp(0.0, range - 1.0) - shift) as i32 as u32;
            *value = frame.with_sign(bits, component.bit_depth());
        }
    }
    Ok(values)
}
