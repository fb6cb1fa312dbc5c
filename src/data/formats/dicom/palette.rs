//! The lookup tables of PALETTE COLOR (PS3.3 C.7.6.3.1.5 and C.7.9.2).

use anyhow::{Context, Result, bail, ensure};
use dicom_core::Tag;

use super::tags::Attributes;
use crate::data::formats::reading::DAMAGED;

/// Red, green and blue for each of `indices`.
pub fn colours(file: &Attributes, indices: &[f32], signed: bool) -> Result<Vec<u8>> {
    let mut colours = vec![0; 3 * indices.len()];
    for part in 0..3 {
        let words = |red: u16| file.shorts(Tag(0x0028, red + part));
        let [count, first, bits] = words(0x1101)[..] else { bail!("{DAMAGED}: it has no palette") };
        let count = if count == 0 { 1 << 16 } else { usize::from(count) };
        let entries = match words(0x1201) {
            none if none.is_empty() => expanded(&words(0x1221), count)?,
            packed if bits == 8 && packed.len() < count => {
                packed.into_iter().flat_map(u16::to_le_bytes).map(u16::from).collect()
            }
            entries => entries,
        };
        let entries = entries.get(..count).with_context(|| format!("{DAMAGED}: its palette is too short"))?;
        // Files disagree with their descriptors on which byte of a word holds an 8-bit entry.
        let shift = if entries.iter().any(|&entry| entry > 255) { 8 } else { 0 };
        let first = if signed { f32::from(first as i16) } else { f32::from(first) };
        for (colour, index) in colours[usize::from(part)..].iter_mut().step_by(3).zip(indices) {
            *colour = (entries[((index - first) as usize).min(count - 1)] >> shift) as u8;
        }
    }
    Ok(colours)
}

/// At least `count` entries of a table that is stored as lists and ramps, if it has so many.
fn expanded(mut segments: &[u16], count: usize) -> Result<Vec<u16>> {
    let mut entries: Vec<u16> = Vec::new();
    while let Some(&[kind, length]) = segments.split_off(..2).filter(|_| entries.len() < count) {
        ensure!(kind < 2, "its kind of segmented palette cannot be read; save it as RGB");
        if kind == 0 {
            entries.extend(segments.split_off(..usize::from(length)).context(DAMAGED)?);
            continue;
        }
        let (from, to) = entries.last().copied().zip(segments.split_off_first()).context(DAMAGED)?;
        let step = (f64::from(*to) - f64::from(from)) / f64::from(length);
        entries.extend((1..=length).map(|at| (f64::from(from) + step * f64::from(at)).round() as u16));
    }
    Ok(entries)
}
