//! The innermost loops of convolution: a tile of sums that stays in registers while broadcast inputs are
//! multiplied by vectors of output channels.

use super::lanes::{Float, Lanes};
use crate::backend::LANES;

/// Neighbouring pixels that are always computed together.
pub const QUAD: usize = 4;

/// The loops for one vector width.
#[derive(Clone, Copy)]
pub struct Tile<T: Float> {
    /// Output channels that one call computes.
    pub width: usize,
    forward: unsafe fn(&Operands<T>, *const T, *mut T, bool),
    gradient: unsafe fn(&Operands<T>, *const T, *mut T),
}

/// The input of a tile: channel blocks of a band.
pub struct Operands<'a, T: Float> {
    pub x: &'a [Lanes<T>],
    pub blocks: usize,
    pub block_len: usize,
    /// Each tap's index in the kernel, and its offset in pixels.
    pub taps: &'a [(usize, usize)],
    /// Taps in the whole kernel.
    pub kernel_taps: usize,
    /// The first pixel of each quad.
    pub quads: &'a [usize],
}

impl<T: Float> Tile<T> {
    fn check(&self, input: &Operands<T>, kernel_len: usize, pixels_len: usize) {
        let end = (input.blocks - 1) * input.block_len + input.quads.iter().fold(0, |a, &b| b.max(a)) + QUAD;
        let inside = |&(index, offset)| index < input.kernel_taps && end + offset <= input.x.len();
        assert!(input.taps.iter().all(inside) && input.quads.len() * QUAD * self.width <= pixels_len);
        assert!(input.blocks * input.kernel_taps * LANES * self.width <= kernel_len);
    }

    /// Writes `out[pixel][width]` from `kernel[block][tap][8][width]`, or `adds` to it.
    pub fn forward(&self, input: &Operands<T>, kernel: &[T], out: &mut [T], adds: bool) {
        self.check(input, kernel.len(), out.len());
        // SAFETY: the bounds were just checked, and a tile is only made where its instructions exist.
        unsafe { (self.forward)(input, kernel.as_ptr(), out.as_mut_ptr(), adds) }
    }

    /// Adds to `kernel[block][tap][8][width]` from `dy[pixel][width]`.
    pub fn gradient(&self, input: &Operands<T>, dy: &[T], kernel: &mut [T]) {
        self.check(input, kernel.len(), dy.len());
        // SAFETY: as above.
        unsafe { (self.gradient)(input, dy.as_ptr(), kernel.as_mut_ptr()) }
    }
}

/// A register. Each method needs its instruction set, and pointers that are valid for `LEN` values.
trait Vector<T>: Copy {
    const LEN: usize;
    unsafe fn splat(value: T) -> Self;
    unsafe fn mul_add(self, factor: Self, addend: Self) -> Self;
}

impl<T: Float> Vector<T> for Lanes<T> {
    const LEN: usize = LANES;

    #[inline(always)]
    unsafe fn splat(value: T) -> Self {
        Lanes::splat(value)
    }

    #[inline(always)]
    unsafe fn mul_add(self, factor: Self, addend: Self) -> Self {
        self * factor + addend
    }
}

/// `sums[row] += x[row * row_step] * columns`, which both directions are made of.
#[inline(always)]
unsafe fn outer_product<T: Float, V: Vector<T>, const ROWS: usize, const WIDE: usize>(
    sums: &mut [[V; WIDE]; ROWS],
    x: *const T,
    row_step: usize,
    columns: *const T,
) {
    // SAFETY: `Tile::check` covers every address.
    unsafe {
        let columns = columns.cast::<[V; WIDE]>().read_unaligned();
        for (row, sums) in sums.iter_mut().enumerate() {
            let value = V::splat(*x.add(row * row_step));
            for (sum, column) in sums.iter_mut().zip(&columns) {
                *sum = value.mul_add(*column, *sum);
            }
        }
    }
}

#[inline(always)]
unsafe fn forward<T: Float, V: Vector<T>, const QUADS: usize, const WIDE: usize>(
    input: &Operands<T>,
    kernel: *const T,
    out: *mut T,
    adds: bool,
) {
    for (index, quads) in input.quads.chunks(QUADS).enumerate() {
        // SAFETY: `Tile::check` covers every address.
        unsafe {
            let out = out.add(index * QUADS * QUAD * WIDE * V::LEN);
            match *quads {
                [a] => forward_quads::<T, V, 1, WIDE>(input, [a], kernel, out, adds),
                [a, b] => forward_quads::<T, V, 2, WIDE>(input, [a, b], kernel, out, adds),
                [a, b, c] => forward_quads::<T, V, 3, WIDE>(input, [a, b, c], kernel, out, adds),
                _ => unreachable!("no tile has more quads"),
            }
        }
    }
}

#[inline(always)]
unsafe fn forward_quads<T: Float, V: Vector<T>, const QUADS: usize, const WIDE: usize>(
    input: &Operands<T>,
    quads: [usize; QUADS],
    kernel: *const T,
    out: *mut T,
    adds: bool,
) {
    let (width, out) = (WIDE * V::LEN, out.cast::<[[[V; WIDE]; QUAD]; QUADS]>());
    // SAFETY: `Tile::check` covers every address.
    unsafe {
        let mut sums = if adds { out.read_unaligned() } else { [[[V::splat(T::zero()); WIDE]; QUAD]; QUADS] };
        for block in 0..input.blocks {
            for &(index, offset) in input.taps {
                let x = input.x.as_ptr().add(block * input.block_len + offset);
                let weights = kernel.add((block * input.kernel_taps + index) * LANES * width);
                for lane in 0..LANES {
                    for (sums, &quad) in sums.iter_mut().zip(&quads) {
                        outer_product(sums, x.add(quad).cast::<T>().add(lane), LANES, weights.add(lane * width));
                    }
                }
            }
        }
        out.write_unaligned(sums);
    }
}

#[inline(always)]
unsafe fn gradient<T: Float, V: Vector<T>, const ROWS: usize, const WIDE: usize>(
    input: &Operands<T>,
    dy: *const T,
    kernel: *mut T,
) {
    let width = WIDE * V::LEN;
    // SAFETY: `Tile::check` covers every address.
    unsafe {
        for block in 0..input.blocks {
            for &(index, offset) in input.taps {
                for lane in (0..LANES).step_by(ROWS) {
                    let x = input.x.as_ptr().add(block * input.block_len + offset).cast::<T>().add(lane);
                    let place = kernel.add(((block * input.kernel_taps + index) * LANES + lane) * width);
                    let mut sums = place.cast::<[[V; WIDE]; ROWS]>().read_unaligned();
                    for (index, &quad) in input.quads.iter().enumerate() {
                        let (x, dy) = (x.add(quad * LANES), dy.add(index * QUAD * width));
                        for pixel in 0..QUAD {
                            outer_product(&mut sums, x.add(pixel * LANES), 1, dy.add(pixel * width));
                        }
                    }
                    place.cast::<[[V; WIDE]; ROWS]>().write_unaligned(sums);
                }
            }
        }
    }
}

/// For any processor and float. The compiler vectorizes it as far as the baseline allows.
pub fn portable<T: Float>() -> Tile<T> {
    Tile { width: LANES, forward: forward::<T, Lanes<T>, 1, 1>, gradient: gradient::<T, Lanes<T>, 4, 1> }
}

#[cfg(not(target_arch = "x86_64"))]
pub fn best_for_f32(_: usize) -> Tile<f32> {
    portable()
}

#[cfg(target_arch = "x86_64")]
pub use x86::best_for_f32;

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::{__m256, __m512, _mm256_fmadd_ps, _mm256_set1_ps, _mm512_fmadd_ps, _mm512_set1_ps};

    use super::{Operands, Tile, Vector};

    macro_rules! vector {
        ($type:ty, $len:literal, $splat:ident, $mul_add:ident) => {
            impl Vector<f32> for $type {
                const LEN: usize = $len;

                #[inline(always)]
                unsafe fn splat(value: f32) -> Self {
                    // SAFETY: the caller has the instruction set.
                    unsafe { $splat(value) }
                }

                #[inline(always)]
                unsafe fn mul_add(self, factor: Self, addend: Self) -> Self {
                    // SAFETY: as above.
                    unsafe { $mul_add(self, factor, addend) }
                }
            }
        };
    }
    vector!(__m256, 8, _mm256_set1_ps, _mm256_fmadd_ps);
    vector!(__m512, 16, _mm512_set1_ps, _mm512_fmadd_ps);

    /// Forward quads and gradient rows are as many as leave registers for the columns and one broadcast.
    macro_rules! tile {
        ($features:literal, $vector:ty, wide $wide:literal, quads $forward:literal, rows $gradient:literal) => {{
            #[target_feature(enable = $features)]
            unsafe fn forward(input: &Operands<f32>, kernel: *const f32, out: *mut f32, adds: bool) {
                // SAFETY: the caller's promises are passed on.
                unsafe { super::forward::<f32, $vector, $forward, $wide>(input, kernel, out, adds) }
            }
            #[target_feature(enable = $features)]
            unsafe fn gradient(input: &Operands<f32>, dy: *const f32, kernel: *mut f32) {
                // SAFETY: as above.
                unsafe { super::gradient::<f32, $vector, $gradient, $wide>(input, dy, kernel) }
            }
            Tile { width: $wide * <$vector>::LEN, forward, gradient }
        }};
    }

    /// The widest tile that this processor has and `channels` fill.
    pub fn best_for_f32(channels: usize) -> Tile<f32> {
        let avx512 = is_x86_feature_detected!("avx512f");
        let avx2 = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma");
        match channels {
            17.. if avx512 => tile!("avx512f", __m512, wide 2, quads 3, rows 8),
            9.. if avx512 => tile!("avx512f", __m512, wide 1, quads 3, rows 8),
            9.. if avx2 => tile!("avx2,fma", __m256, wide 2, quads 1, rows 4),
            _ if avx2 => tile!("avx2,fma", __m256, wide 1, quads 3, rows 8),
            _ => super::portable(),
        }
    }
}
