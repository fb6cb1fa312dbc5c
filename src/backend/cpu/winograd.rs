//! Winograd's F(4, 3) down the rows of a 3×3 convolution, with the points 0, ±1, ±2 and infinity. Six mixes of input
//! rows, each convolved with one mix of the kernel's rows, give four output rows for half the multiplications. Columns
//! are left alone, so the same register tile does the work. An infinity may turn into NaN, and spread to all four rows.

use std::array::from_fn;

use super::lanes::{Float, Lanes};
use crate::backend::{Geometry, Shape};

/// Output rows that are computed together.
pub const ROWS: usize = 4;
/// Mixes that they take.
pub const MIXES: usize = ROWS + 2;

/// On a smaller map, mixing the kernel costs more than it saves.
pub fn pays(geometry: Geometry, map: Shape) -> bool {
    geometry.in_3d(false) == Geometry::same(3) && map.sides()[1].min(map.w) >= 2 * ROWS
}

/// Writes the mixes of six input rows at the start of each `stride` of `out`.
pub fn input<T: Float>(rows: [&[Lanes<T>]; MIXES], out: &mut [Lanes<T>], stride: usize) {
    let (len, two, four) = (rows[0].len(), T::of(2), T::of(4));
    vectorized!({
        let (rows, out): ([_; MIXES], _) = (from_fn(|row| &rows[row][..len]), parts(out, stride, len));
        for i in 0..len {
            let [a, b, c, d, e, f] = from_fn(|row| rows[row][i]);
            let (even, odd, far_even, far_odd) = (e - c * four, d - b * four, e - c, (d - b) * two);
            let (first, last) = ((a - c) * four + far_even, (b - d) * four + (f - d));
            let mixes = [first, even + odd, even - odd, far_even + far_odd, far_even - far_odd, last];
            (0..MIXES).for_each(|mix| out[mix][i] = mixes[mix]);
        }
    });
}

/// Turns a kernel's three rows into its six mixes, upside down if it is `flipped`.
pub fn kernel<T: Float>(values: &mut [Lanes<T>], flipped: bool) {
    let [half, quarter, sixth] = [2, 4, 6].map(|count| T::of(count).recip());
    in_place(
        values,
        #[inline(always)]
        |[top, b, bottom]| {
            let (a, c) = if flipped { (bottom, top) } else { (top, bottom) };
            let (even, far_even, far_odd) = (a + c, a * quarter + c, b * half);
            let far = [(far_even + far_odd) * sixth, (far_even - far_odd) * sixth];
            [a * quarter, (even + b) * -sixth, (b - even) * sixth, far[0], far[1], c]
        },
    );
}

/// The adjoint of [`kernel`].
pub fn kernel_gradient<T: Float>(values: &mut [Lanes<T>]) {
    let [half, quarter, sixth] = [2, 4, 6].map(|count| T::of(count).recip());
    in_place(
        values,
        #[inline(always)]
        |[a, b, c, d, e, f]| {
            let (even, far_even) = ((b + c) * sixth, (d + e) * sixth);
            [(a + far_even) * quarter - even, ((d - e) * half + (c - b)) * sixth, far_even - even + f]
        },
    );
}

/// Turns the sums of the six mixes into four output rows.
pub fn output<T: Float>(values: &mut [Lanes<T>]) {
    in_place(
        values,
        #[inline(always)]
        |[a, b, c, d, e, f]| {
            let (even, odd, far_even, far_odd) = (b + c, b - c, d + e, (d - e) * T::of(2));
            [a + even + far_even, odd + far_odd, even + far_even * T::of(4), odd + far_odd * T::of(4) + f]
        },
    );
}

/// The adjoint of [`output`].
pub fn output_gradient<T: Float>(values: &mut [Lanes<T>]) {
    in_place(
        values,
        #[inline(always)]
        |[a, b, c, d]| {
            let (even, odd, far_even, far_odd) = (a + c, b + d, a + c * T::of(4), (b + d * T::of(4)) * T::of(2));
            [a, even + odd, even - odd, far_even + far_odd, far_even - far_odd, d]
        },
    );
}

/// Cuts `values` into six equal parts, and replaces the first `TO` by `mix` of the first `FROM`.
fn in_place<T: Float, const FROM: usize, const TO: usize>(
    values: &mut [Lanes<T>],
    mix: impl Fn([Lanes<T>; FROM]) -> [Lanes<T>; TO],
) {
    let len = values.len() / MIXES;
    vectorized!({
        let parts = parts(values, len, len);
        #[allow(clippy::needless_range_loop, reason = "it indexes every part, and not the list of them")]
        for i in 0..len {
            let mixed = mix(from_fn(|part| parts[part][i]));
            (0..TO).for_each(|part| parts[part][i] = mixed[part]);
        }
    });
}

#[inline(always)]
fn parts<E>(values: &mut [E], stride: usize, len: usize) -> [&mut [E]; MIXES] {
    let mut chunks = values.chunks_mut(stride);
    from_fn(|_| &mut chunks.next().expect("there is room for every mix")[..len])
}
