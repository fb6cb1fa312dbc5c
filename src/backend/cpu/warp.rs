//! Between dense tensors and feature maps, with augmentation on the way in.

use super::lanes::{Float, Lanes};
use super::memory::{Inputs, Memory, tasks};
use crate::backend::augmentation::GAMMA_RANGE;
use crate::backend::call::{Unblock, Warp};
use crate::backend::{Augmentation, LANES, Shape};

/// An augmentation over images of one shape.
struct Sampler {
    augmentation: Augmentation,
    /// The slices, the rows of each, and the columns.
    sides: [usize; 3],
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

/// Of variance 1: the sum of the four bytes of a hash, which every backend computes exactly.
#[inline(always)]
fn noise<T: Float>(seed: u32, index: usize) -> T {
    let mixed = (0..2).fold(seed.wrapping_mul(0x9E37_79B9).wrapping_add(index as u32), |x, _| {
        (x ^ x >> 16).wrapping_mul(0x045D_9F3B)
    });
    let sum: u32 = (mixed ^ mixed >> 16).to_le_bytes().into_iter().map(u32::from).sum();
    (T::from_f64(sum.into()) - T::of(510)) * T::from_f64(21_845f64.sqrt().recip())
}

impl Sampler {
    fn new<T: Float>(values: &[T], shape: Shape) -> Self {
        let values: [f32; Augmentation::LEN] = std::array::from_fn(|i| values[i].as_() as f32);
        let augmentation: Augmentation = bytemuck::cast_slice(&values)[0];
        Self { augmentation, sides: shape.sides(), bends: augmentation.bend != Augmentation::NONE.bend }
    }

    /// Where an output pixel is read. Operations are fused in a fixed order, so that every backend picks the same
    /// nearest pixel.
    #[inline(always)]
    fn source<T: Float>(&self, [column, row, slice]: [usize; 3]) -> [T; 3] {
        let ([d, h, w], half) = (self.sides, T::from_f64(0.5));
        let [x, y, z] = [column, row, slice].map(|at| wide::<T>(at as i32 as f32));
        let centre = [T::of(w - 1) * half, T::of(h - 1) * half, T::of(d - 1) * half];
        let mut source = [T::zero(); 2];
        for (axis, source) in source.iter_mut().enumerate() {
            let row = |i: usize| wide::<T>(self.augmentation.affine[3 * axis + i]);
            *source = row(0).mul_add(x - centre[0], row(1).mul_add(y - centre[1], row(2) + centre[axis]));
            if self.bends {
                let mut across = [T::zero(); 4];
                for (across, points) in across.iter_mut().zip(self.augmentation.bend[axis]) {
                    *across = curve(points.map(wide), (x + half) / T::of(w));
                }
                *source += curve(across, (y + half) / T::of(h));
            }
        }
        if d == 1 {
            return [source[0], source[1], z];
        }
        let ([p, q, r, s, t, shift], z) = (self.augmentation.depth.map(wide::<T>), z - centre[2]);
        let across = r.mul_add(x - centre[0], s.mul_add(y - centre[1], t.mul_add(z, shift + centre[2])));
        [p.mul_add(z, source[0]), q.mul_add(z, source[1]), across]
    }

    /// The index of the pixel at whole coordinates, if it is in the image.
    #[inline(always)]
    fn inside<T: Float>(&self, x: T, y: T, z: T) -> Option<usize> {
        let ([d, h, w], whole) = (self.sides, |at: T| at.as_() as i32 as usize);
        (x >= T::zero() && y >= T::zero() && z >= T::zero() && x < T::of(w) && y < T::of(h) && z < T::of(d))
            .then(|| (whole(z) * h + whole(y)) * w + whole(x))
    }

    /// Adds a bilinear sample of the whole slice `z` of `planes`, one to a lane.
    #[inline(always)]
    fn gather<T: Float>(&self, planes: &[&[T]], [x, y, z]: [T; 3], weight: T, sums: &mut [T; LANES]) {
        let (left, top, one) = (x.floor(), y.floor(), T::one());
        let ([up, down], [before, after]) = ([top + one - y, y - top], [left + one - x, x - left]);
        let weights = [up * before * weight, up * after * weight, down * before * weight, down * after * weight];
        // Most samples lie well inside, where no corner needs a test of its own.
        if let (Some(first), Some(last)) = (self.inside(left, top, z), self.inside(left + one, top + one, z)) {
            for (sum, plane) in sums.iter_mut().zip(planes) {
                let corners = [plane[first], plane[first + 1], plane[last - 1], plane[last]];
                *sum = corners.into_iter().zip(weights).fold(*sum, |sum, (value, weight)| sum + value * weight);
            }
            return;
        }
        let corners = [(left, top), (left + one, top), (left, top + one), (left + one, top + one)];
        for ((column, row), weight) in corners.into_iter().zip(weights) {
            let Some(index) = self.inside(column, row, z) else { continue };
            sums.iter_mut().zip(planes).for_each(|(sum, plane)| *sum += plane[index] * weight);
        }
    }

    #[inline(always)]
    fn pixel<T: Float>(&self, planes: &[&[T]], block: usize, at: [usize; 3]) -> Lanes<T> {
        let (Augmentation { blur, gamma, gain, shift, seed, .. }, [x, y, z]) =
            (&self.augmentation, self.source::<T>(at));
        let (mut values, blur, range) = ([T::zero(); LANES], wide::<T>(*blur), T::from_f64(GAMMA_RANGE));
        let (first, [d, h, w]) = (z.floor(), self.sides);
        for (z, weight) in [(first, first + T::one() - z), (first + T::one(), z - first)] {
            if weight == T::zero() {
                continue;
            }
            if blur == T::zero() {
                self.gather(planes, [x, y, z], weight, &mut values);
                continue;
            }
            for [across, down] in [[-blur, -blur], [blur, -blur], [-blur, blur], [blur, blur]] {
                self.gather(planes, [x + across, y + down, z], weight * T::from_f64(0.25), &mut values);
            }
        }
        let pixel = (at[2] * h + at[1]) * w + at[0];
        for (lane, value) in values[..planes.len()].iter_mut().enumerate() {
            if *gamma != 1.0 && value.abs() < range {
                *value = ((*value + range) / (range + range)).powf(wide(*gamma)) * (range + range) - range;
            }
            *value = *value * wide(gain[lane]) + wide(shift[lane]);
            if self.augmentation.noise != 0.0 {
                let noise: T = noise(*seed as u32, (block * LANES + lane) * d * h * w + pixel);
                *value += noise * wide(self.augmentation.noise);
            }
        }
        Lanes::load(&values)
    }
}

pub fn warp<T: Float>(call: &Warp, memory: &mut Memory<T>) {
    let (shape, area, rows) = (call.out.shape, call.out.shape.area(), call.out.shape.sides()[1]);
    let sampler = |inputs: &Inputs<T>, n: usize| {
        call.warps.map(|warps| Sampler::new(&inputs.dense(warps)[n * Augmentation::LEN..], shape))
    };
    memory.fill(call.out, |inputs, at, out| {
        let image = &inputs.dense(call.images)[at.n * shape.c * area..][..shape.c * area];
        let (planes, sampler): (Vec<_>, _) =
            (image.chunks(area).skip(at.block * LANES).take(LANES).collect(), sampler(inputs, at.n));
        vectorized!({
            for (row, line) in at.rows.clone().zip(out.chunks_mut(shape.w)) {
                let (y, z) = (row % rows, row / rows);
                for (column, out) in line.iter_mut().enumerate() {
                    *out = match &sampler {
                        Some(sampler) => sampler.pixel(&planes, at.block, [column, y, z]),
                        None => Lanes::of_block(0, planes.len(), |lane| planes[lane][row * shape.w + column]),
                    };
                }
            }
        });
    });
    let (Some(labels), Some(out_labels)) = (call.labels, call.out_labels) else { return };
    let (inputs, [out]) = memory.split([out_labels]);
    let out = out.chunks::<u8>(rows * shape.w);
    tasks(shape.n * shape.d, rows * shape.w, |slice| {
        let (n, len, half) = (slice / shape.d, rows * shape.w, T::from_f64(0.5));
        let (labels, sampler) =
            (&inputs.values::<u8>(labels)[n * area..][..area], sampler(&inputs, n).expect("labels come with warps"));
        let out = out.take(slice * len..(slice + 1) * len);
        vectorized!({
            for (row, line) in out.chunks_mut(shape.w).enumerate() {
                for (column, out) in line.iter_mut().enumerate() {
                    let [x, y, z] = sampler.source::<T>([column, row, slice % shape.d]);
                    let nearest = sampler.inside((x + half).floor(), (y + half).floor(), (z + half).floor());
                    *out = nearest.map_or(0, |index| labels[index]);
                }
            }
        });
    });
}

pub fn unblock<T: Float>(call: &Unblock, memory: &mut Memory<T>) {
    let (shape, area) = (call.x.shape, call.x.shape.area());
    let (inputs, [out]) = memory.split([call.out]);
    let out = out.chunks::<T>(area);
    tasks(shape.n * shape.c, area, |plane| {
        let (channel, out) = (plane % shape.c, out.take(plane * area..(plane + 1) * area));
        let pixels = inputs.plane(call.x, plane / shape.c, channel / LANES);
        out.iter_mut().zip(pixels).for_each(|(out, pixel)| *out = pixel[channel % LANES]);
    });
}
