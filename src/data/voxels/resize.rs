//! Resizing of images and labels, with the antialiased bilinear filter of Pillow.

use std::cell::RefCell;
use std::ops::Range;

use bytemuck::Pod;
use fast_image_resize::images::{Image, ImageRef};
use fast_image_resize::pixels::{F32, U8, U8x3};
use fast_image_resize::{FilterType, PixelTrait, ResizeAlg, ResizeOptions, Resizer};

use super::grid::Axes;
use super::mask::class_runs;
use super::scan::{Samples, Scan};
use super::size::Size;

thread_local! {
    /// A resizer keeps its scratch buffers from one image to the next.
    static RESIZER: RefCell<Resizer> = RefCell::new(Resizer::new());
}

fn resize<P: PixelTrait, T: Pod>(values: &[T], from: Size, to: Size) -> Vec<T> {
    if from == to { values.to_vec() } else { resize_part::<P, T>(values, from, to, [&(0..to.width), &(0..to.height)]) }
}

/// These columns and rows of the resized image.
fn resize_part<P: PixelTrait, T: Pod>(
    values: &[T],
    from: Size,
    to: Size,
    [columns, rows]: [&Range<usize>; 2],
) -> Vec<T> {
    let mut resized = vec![T::zeroed(); values.len() / from.pixels() * columns.len() * rows.len()];
    let fits = "the buffers are sized and aligned for their pixels";
    let source = ImageRef::new(from.width as u32, from.height as u32, bytemuck::cast_slice(values), P::pixel_type());
    let bytes = bytemuck::cast_slice_mut(&mut resized);
    let mut target = Image::from_slice_u8(columns.len() as u32, rows.len() as u32, bytes, P::pixel_type()).expect(fits);
    let old = |new: &Range<usize>, from: usize, to: usize| {
        // On a grid of binary fractions the start and the length add up exactly, and so stay inside the image.
        let [start, end] = [new.start, new.end].map(|at| ((at * from) as f64 / to as f64 * 65536.0).round() / 65536.0);
        (start, end - start)
    };
    let ((left, width), (top, height)) = (old(columns, from.width, to.width), old(rows, from.height, to.height));
    let options =
        ResizeOptions::new().resize_alg(ResizeAlg::Convolution(FilterType::Bilinear)).crop(left, top, width, height);
    // The typed call compiles the filters of these three pixel types only.
    let (source, mut target) = (source.expect(fits), target.typed_image_mut::<P>().expect(fits));
    let source = source.typed_image::<P>().expect(fits);
    RESIZER.with_borrow_mut(|resizer| resizer.resize_typed(&source, &mut target, &options)).expect(fits);
    resized
}

fn resize_each_channel<P: PixelTrait, T: Pod>(values: &[T], channels: usize, from: Size, to: Size) -> Vec<T> {
    if channels == 1 {
        return resize::<P, T>(values, from, to);
    }
    let mut resized = vec![T::zeroed(); to.pixels() * channels];
    for channel in 0..channels {
        let plane: Vec<T> = values[channel..].iter().step_by(channels).copied().collect();
        let targets = resized[channel..].iter_mut().step_by(channels);
        targets.zip(resize::<P, T>(&plane, from, to)).for_each(|(target, value)| *target = value);
    }
    resized
}

/// One slice of a scan as the networks see it, at the size `to`, with its channels still interleaved.
pub(crate) fn scan_slice(scan: &Scan, axes: Axes, index: usize, to: Size) -> Samples {
    let (shape, channels) = (scan.grid.shape, scan.channels);
    let [width, height, _] = axes.pick(shape);
    let from = Size { width, height };
    match &scan.samples {
        Samples::U8(values) => {
            let slice = axes.slice(values, shape, channels, index);
            Samples::U8(match channels {
                3 => resize::<U8x3, _>(&slice, from, to),
                _ => resize_each_channel::<U8, _>(&slice, channels, from, to),
            })
        }
        Samples::F32(values) => {
            Samples::F32(resize_each_channel::<F32, _>(&axes.slice(values, shape, channels, index), channels, from, to))
        }
    }
}

/// Gives each new pixel the class that covers most of it. For one class that is a resize and a cut at half.
pub(crate) fn labels(classes: &[u8], from: Size, to: Size) -> Vec<u8> {
    if from == to {
        return classes.to_vec();
    }
    let mut runs: Vec<_> = class_runs(classes, from.width).collect();
    runs.sort_by_key(|run| run.0);
    let [mut argmax, mut best, mut covered] = [(); 3].map(|()| vec![0u8; to.pixels()]);
    for runs in runs.chunk_by(|a, b| a.0 == b.0) {
        let (class, mut cover) = (runs[0].0, vec![0u8; from.pixels()]);
        let (mut columns, rows) = (runs[0].1.clone(), runs[0].2..runs[runs.len() - 1].2 + 1);
        for (_, span, y) in runs {
            cover[y * from.width..][span.clone()].fill(u8::MAX);
            columns = columns.start.min(span.start)..columns.end.max(span.end);
        }
        // Most classes are small, so only the part that the filter can reach from them is resized.
        let reach = |old: Range<usize>, from: usize, to: usize| {
            (old.start.saturating_sub(1) * to / from).saturating_sub(1)..to.min((old.end + 1) * to / from + 2)
        };
        let (columns, rows) = (reach(columns, from.width, to.width), reach(rows, from.height, to.height));
        let shares = resize_part::<U8, u8>(&cover, from, to, [&columns, &rows]);
        for (y, shares) in rows.zip(shares.chunks(columns.len())) {
            let line = y * to.width + columns.start..y * to.width + columns.end;
            let pixels = argmax[line.clone()].iter_mut().zip(&mut best[line.clone()]).zip(&mut covered[line]);
            for (((chosen, best), covered), &share) in pixels.zip(shares) {
                *chosen = if share > *best { class } else { *chosen };
                (*best, *covered) = (share.max(*best), covered.saturating_add(share));
            }
        }
    }
    for ((chosen, best), covered) in argmax.iter_mut().zip(best).zip(covered) {
        *chosen = if best > u8::MAX - covered { *chosen } else { 0 };
    }
    argmax
}
