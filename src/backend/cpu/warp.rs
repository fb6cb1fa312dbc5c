//! Between dense tensors and feature maps, with augmentation on the way in.

use super::lanes::{Float, Lanes};
use super::memory::{Memory, tasks};
use crate::backend::call::{Unblock, Warp};
use crate::backend::{Distortion, LANES, Shape};

/// A distortion over images of one shape.
struct Sampler {
    distortion: Distortion,
    shape: Shape,
    bends: bool,
}

#[inline(always)]
fn wide<T: Float>(value: f32) -> T {
    T::from_f64(value.into())
}

/// A cubic Bézier curve at `t`.
#[inline(always)]
fn curve<T: Float>(points: [T; 4], t: T) -> T {
    let between = |a: T, b: T| t.mul_add(b - a, a);
    let [a, b, c] = [between(points[0], points[1]), between(points[1], points[2]), between(points[2], points[3])];
    between(between(a, b), between(b, c))
}

impl Sampler {
    fn new<T: Float>(values: &[T], shape: Shape) -> Self {
        let values: [f32; Distortion::LEN] = std::array::from_fn(|i| values[i].as_() as f32);
        let distortion: Distortion = bytemuck::cast_slice(&values)[0];
        Self { distortion, shape, bends: distortion.bend != Distortion::NONE.bend }
    }

    /// Where an output pixel is read. Operations are fused in a fixed order, so that every backend picks the same
    /// nearest pixel.
    #[inline(always)]
    fn source<T: Float>(&self, pixel: usize) -> [T; 2] {
        let Shape { h, w, .. } = self.shape;
        let (x, y, half) = (T::of(pixel % w), T::of(pixel / w), T::from_f64(0.5));
        let centre = [T::of(w - 1) * half, T::of(h - 1) * half];
        let mut source = [T::zero(); 2];
        for (axis, source) in source.iter_mut().enumerate() {
            let row = |i: usize| wide::<T>(self.distortion.affine[3 * axis + i]);
            *source = row(0).mul_add(x - centre[0], row(1).mul_add(y - centre[1], row(2) + centre[axis]));
            if self.bends {
                let mut across = [T::zero(); 4];
                for (across, points) in across.iter_mut().zip(self.distortion.bend[axis]) {
                    *across = curve(points.map(wide), (x + half) / T::of(w));
                }
                *source += curve(across, (y + half) / T::of(h));
            }
        }
        source
    }

    /// The index of the pixel at whole coordinates, if it is in the image.
    #[inline(always)]
    fn inside<T: Float>(&self, x: T, y: T) -> Option<usize> {
        let Shape { h, w, .. } = self.shape;
        (x >= T::zero() && y >= T::zero() && x < T::of(w) && y < T::of(h))
            .then(|| y.as_() as usize * w + x.as_() as usize)
    }

    /// A bilinear sample of `planes`, one to a lane.
    #[inline(always)]
    fn pixel<T: Float>(&self, planes: &[&[T]], pixel: usize) -> Lanes<T> {
        let ([x, y], mut sums) = (self.source::<T>(pixel), [T::zero(); LANES]);
        let (left, top, one) = (x.floor(), y.floor(), T::one());
        for (row, down) in [(top, top + one - y), (top + one, y - top)] {
            for (column, across) in [(left, left + one - x), (left + one, x - left)] {
                let Some(index) = self.inside(column, row) else { continue };
                sums.iter_mut().zip(planes).for_each(|(sum, plane)| *sum += plane[index] * (down * across));
            }
        }
        Lanes::load(&sums)
    }
}

pub fn warp<T: Float>(call: &Warp, memory: &Memory<T>) {
    let (shape, area) = (call.out.shape, call.out.shape.area());
    let sampler = |n: usize| call.warps.map(|warps| Sampler::new(&memory.dense(warps)[n * Distortion::LEN..], shape));
    memory.fill(call.out, |at, out| {
        let image = &memory.dense(call.images)[at.n * shape.c * area..][..shape.c * area];
        let (planes, sampler): (Vec<_>, _) =
            (image.chunks(area).skip(at.block * LANES).take(LANES).collect(), sampler(at.n));
        vectorized!({
            for (pixel, out) in (at.rows.start * shape.w..).zip(out) {
                *out = match &sampler {
                    Some(sampler) => sampler.pixel(&planes, pixel),
                    None => Lanes::of_block(0, planes.len(), |lane| planes[lane][pixel]),
                };
            }
        });
    });
    let (Some(labels), Some(out_labels)) = (call.labels, call.out_labels) else { return };
    tasks(shape.n, area, |n| {
        let (span, half, sampler) =
            (n * area..(n + 1) * area, T::from_f64(0.5), sampler(n).expect("labels come with warps"));
        let labels = &memory.values::<u8>(labels)[span.clone()];
        vectorized!({
            for (pixel, out) in memory.part_mut::<u8>(out_labels, span).iter_mut().enumerate() {
                let [x, y] = sampler.source::<T>(pixel);
                *out = sampler.inside((x + half).floor(), (y + half).floor()).map_or(0, |index| labels[index]);
            }
        });
    });
}

pub fn unblock<T: Float>(call: &Unblock, memory: &Memory<T>) {
    let (shape, area) = (call.x.shape, call.x.shape.area());
    tasks(shape.n * shape.c, area, |plane| {
        let (channel, out) = (plane % shape.c, memory.part_mut(call.out, plane * area..(plane + 1) * area));
        let pixels = memory.plane(call.x, plane / shape.c, channel / LANES);
        out.iter_mut().zip(pixels).for_each(|(out, pixel)| *out = pixel[channel % LANES]);
    });
}
