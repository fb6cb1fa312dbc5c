//! Between dense tensors and feature maps, with augmentation on the way in.

use super::lanes::{Float, Lanes};
use super::memory::{Memory, tasks};
use crate::backend::call::{Unblock, Warp};
use crate::backend::{LANES, Shape};

pub fn warp<T: Float>(call: &Warp, memory: &Memory<T>) {
    let shape @ Shape { c, h, w, .. } = call.out.shape;
    let centre = [w, h].map(|side| T::of(side - 1) / T::of(2));
    let source = |n: usize, y: usize, x: usize| {
        let [across, down] = [T::of(x) - centre[0], T::of(y) - centre[1]];
        let matrix = &memory.dense(call.warps?)[6 * n..];
        // Fused operations in a fixed order, so that every backend picks the same nearest pixel.
        let axis =
            |i: usize| matrix[3 * i].mul_add(across, matrix[3 * i + 1].mul_add(down, matrix[3 * i + 2] + centre[i]));
        Some([axis(0), axis(1)])
    };
    let inside = |x: T, y: T| {
        (x >= T::zero() && y >= T::zero() && x < T::of(w) && y < T::of(h))
            .then(|| y.as_() as usize * w + x.as_() as usize)
    };
    memory.fill(call.out, |at, out| {
        let image = &memory.dense(call.images)[at.n * c * h * w..];
        let pixel = |index: usize| Lanes::of_block(at.block, c, |channel| image[channel * h * w + index]);
        vectorized!({
            for (index, out) in (at.rows.start * w..).zip(out) {
                let Some([x, y]) = source(at.n, index / w, index % w) else {
                    *out = pixel(index);
                    continue;
                };
                let (left, top, one) = (x.floor(), y.floor(), T::one());
                *out = Lanes::default();
                for (row, down) in [(top, top + one - y), (top + one, y - top)] {
                    for (column, across) in [(left, left + one - x), (left + one, x - left)] {
                        *out += inside(column, row).map_or(Lanes::default(), |index| pixel(index) * (down * across));
                    }
                }
            }
        });
    });
    let (Some(labels), Some(out_labels)) = (call.labels, call.out_labels) else { return };
    tasks(shape.n, shape.area(), |n| {
        let (span, half) = (n * h * w..(n + 1) * h * w, T::from_f64(0.5));
        let labels = &memory.values::<u8>(labels)[span.clone()];
        vectorized!({
            for (index, out) in memory.part_mut::<u8>(out_labels, span).iter_mut().enumerate() {
                let nearest = source(n, index / w, index % w)
                    .map_or(Some(index), |[x, y]| inside((x + half).floor(), (y + half).floor()));
                *out = nearest.map_or(0, |index| labels[index]);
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
