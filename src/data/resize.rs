//! Resizing of images and labels, with the antialiased bilinear filter of Pillow.

use std::cell::RefCell;

use bytemuck::Pod;
use fast_image_resize::images::{Image, ImageRef};
use fast_image_resize::pixels::{F32, U8, U8x3};
use fast_image_resize::{FilterType, PixelTrait, ResizeAlg, ResizeOptions, Resizer};

use super::options::Size;
use super::scan::{Samples, Scan};

thread_local! {
    /// A resizer keeps its scratch buffers from one image to the next.
    static RESIZER: RefCell<Resizer> = RefCell::new(Resizer::new());
}

fn resize<P: PixelTrait, T: Pod>(values: &[T], from: Size, to: Size) -> Vec<T> {
    if from == to {
        return values.to_vec();
    }
    let mut resized = vec![T::zeroed(); values.len() / from.pixels() * to.pixels()];
    let fits = "the buffers are sized and aligned for their pixels";
    let source = ImageRef::new(from.width as u32, from.height as u32, bytemuck::cast_slice(values), P::pixel_type());
    let bytes = bytemuck::cast_slice_mut(&mut resized);
    let mut target = Image::from_slice_u8(to.width as u32, to.height as u32, bytes, P::pixel_type()).expect(fits);
    let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(FilterType::Bilinear));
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
pub(super) fn scan_slice(scan: &Scan, index: usize, to: Size) -> Samples {
    let (axes, shape, channels) = (scan.grid.slicing(), scan.grid.shape, scan.channels);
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

/// The classes other than background that occur in `classes`, in rising order.
pub(super) fn classes_present(classes: &[u8]) -> Vec<u8> {
    let mut present = [false; 256];
    for block in classes.chunks(64) {
        let (low, high) = block.iter().fold((u8::MAX, 0), |(low, high), &class| (low.min(class), high.max(class)));
        present[usize::from(high)] = true;
        if high - low > 1 {
            block.iter().for_each(|&class| present[usize::from(class)] = true);
        }
        present[usize::from(low)] = true;
    }
    (1..=u8::MAX).filter(|&class| present[usize::from(class)]).collect()
}

/// Gives each new pixel the class that covers most of it. For one class that is a resize and a cut at half.
pub(super) fn labels(classes: &[u8], from: Size, to: Size) -> Vec<u8> {
    if from == to {
        return classes.to_vec();
    }
    let cover = |class: u8| {
        let plane: Vec<u8> = classes.iter().map(|&other| if other == class { u8::MAX } else { 0 }).collect();
        resize::<U8, _>(&plane, from, to)
    };
    match *classes_present(classes) {
        [] => vec![0; to.pixels()],
        [class] => cover(class).into_iter().map(|share| if share >= 128 { class } else { 0 }).collect(),
        ref present => {
            let (mut winners, mut best) = (vec![0; to.pixels()], cover(0));
            for &class in present {
                for ((winner, best), share) in winners.iter_mut().zip(&mut best).zip(cover(class)) {
                    (*winner, *best) = if share > *best { (class, share) } else { (*winner, *best) };
                }
            }
            winners
        }
    }
}
