//! The float that the backend computes in, and one pixel's block of channels.

use std::ops::{Add, AddAssign, Deref, DerefMut, Mul, Sub};

use super::tile::{self, Tile};
use crate::backend::{Activation, LANES, Number};

/// `f32` or `f64`.
pub trait Float: num_traits::Float + num_traits::NumAssign + std::iter::Sum + Number + Default {
    /// Eight of them.
    type Block: bytemuck::Pod + Send + Sync;

    /// `exp`, in a form that vectorizes.
    fn quick_exp(self) -> Self;

    /// The same for `ln_1p`, from 0 to 1.
    fn quick_ln_1p(self) -> Self;

    #[doc(hidden)]
    fn tile(channels: usize) -> Tile<Self>;

    /// A count as a float.
    #[inline(always)]
    fn of(count: usize) -> Self {
        Self::from_f64(count as f64)
    }
}

impl Float for f64 {
    type Block = [f64; LANES];

    #[inline(always)]
    fn quick_exp(self) -> Self {
        self.exp()
    }

    #[inline(always)]
    fn quick_ln_1p(self) -> Self {
        self.ln_1p()
    }

    fn tile(_: usize) -> Tile<Self> {
        tile::portable()
    }
}

impl Float for f32 {
    /// Held in a vector type, eight lanes stay one value through loops, and the compiler turns the loops over them into
    /// single instructions. As an array they fall apart into scalars. The type alone needs no AVX.
    #[cfg(target_arch = "x86_64")]
    type Block = std::arch::x86_64::__m256;
    #[cfg(not(target_arch = "x86_64"))]
    type Block = [f32; LANES];

    /// Splits off a power of two, and takes Taylor's series of the rest, whose error is under 2e-7.
    #[inline(always)]
    fn quick_exp(self) -> Self {
        // Adding 1.5 * 2^23 rounds to a whole number and leaves it in the low bits.
        const ROUNDER: f32 = 12_582_912.0;
        const LN_2: (f32, f32) = (355.0 / 512.0, -2.121_944_4e-4);
        let x = self.clamp(-87.0, 87.0);
        let shifted = x * std::f32::consts::LOG2_E + ROUNDER;
        let power = shifted - ROUNDER;
        let r = x - power * LN_2.0 - power * LN_2.1;
        let tail = 1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0));
        let series = 1.0 + r * (1.0 + r * (0.5 + r * (1.0 / 6.0 + r * tail)));
        series * f32::from_bits(shifted.to_bits().wrapping_add(127) << 23)
    }

    /// The series of `2 atanh(x / (2 + x))`, whose error is under 2e-8.
    #[inline(always)]
    fn quick_ln_1p(self) -> Self {
        let s = self / (2.0 + self);
        let (u, tail) = (s * s, |u: f32| 1.0 / 7.0 + u * (1.0 / 9.0 + u * (1.0 / 11.0 + u * (1.0 / 13.0))));
        2.0 * s * (1.0 + u * (1.0 / 3.0 + u * (1.0 / 5.0 + u * tail(u))))
    }

    fn tile(channels: usize) -> Tile<Self> {
        tile::best_for_f32(channels)
    }
}

/// The eight channels of one pixel: one AVX2 register of `f32`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Lanes<T: Float>(T::Block);

impl<T: Float> Default for Lanes<T> {
    #[inline(always)]
    fn default() -> Self {
        bytemuck::Zeroable::zeroed()
    }
}

impl<T: Float> Deref for Lanes<T> {
    type Target = [T; LANES];

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        bytemuck::cast_ref(self)
    }
}

impl<T: Float> DerefMut for Lanes<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Self::Target {
        bytemuck::cast_mut(self)
    }
}

// SAFETY: a transparent block of plain numbers, for which all zeros is a value.
unsafe impl<T: Float> bytemuck::Zeroable for Lanes<T> {}
// SAFETY: as above, with no padding and no invalid bit pattern.
unsafe impl<T: Float> bytemuck::Pod for Lanes<T> {}

impl<T: Float> Lanes<T> {
    #[inline(always)]
    pub fn splat(value: T) -> Self {
        bytemuck::cast([value; LANES])
    }

    #[inline(always)]
    pub fn from_fn(mut f: impl FnMut(usize) -> T) -> Self {
        let mut lanes = [T::zero(); LANES];
        let mut lane = 0;
        while lane < LANES {
            lanes[lane] = f(lane);
            lane += 1;
        }
        bytemuck::cast(lanes)
    }

    /// `f` of each channel in `block`, with zeros for those from `channels` on.
    #[inline(always)]
    pub fn of_block(block: usize, channels: usize, mut f: impl FnMut(usize) -> T) -> Self {
        Self::from_fn(|lane| if block * LANES + lane < channels { f(block * LANES + lane) } else { T::zero() })
    }

    #[inline(always)]
    pub fn reduce(self, join: impl Fn(T, T) -> T) -> T {
        let [a, b, c, d, e, f, g, h] = *self;
        join(join(join(a, e), join(c, g)), join(join(b, f), join(d, h)))
    }

    #[inline(always)]
    pub fn sum(self) -> T {
        self.reduce(T::add)
    }

    /// `then` in the lanes where `test` holds of `self` and `other`, and `otherwise` in the rest, without a branch.
    #[inline(always)]
    pub fn pick(self, test: impl Fn(&T, &T) -> bool, other: Self, then: Self, otherwise: Self) -> Self {
        Self::from_fn(|i| std::hint::select_unpredictable(test(&self[i], &other[i]), then[i], otherwise[i]))
    }

    #[inline(always)]
    pub fn activated(self, activation: Activation) -> Self {
        match activation {
            Activation::Identity => self,
            // Written so that NaN stays NaN, and the step is seen not to be finite.
            Activation::Relu => self.pick(T::lt, Self::default(), Self::default(), self),
            Activation::Sigmoid => self.sigmoid(),
            Activation::Silu => self * self.sigmoid(),
        }
    }

    /// The activation's derivative.
    #[inline(always)]
    pub fn slope(self, activation: Activation) -> Self {
        let one = Self::splat(T::one());
        match activation {
            Activation::Identity => one,
            Activation::Relu => self.pick(T::gt, Self::default(), one, Self::default()),
            Activation::Sigmoid | Activation::Silu => {
                let s = self.sigmoid();
                if activation == Activation::Sigmoid { s * (one - s) } else { s * (one + self * (one - s)) }
            }
        }
    }

    #[inline(always)]
    pub fn sigmoid(self) -> Self {
        Self::from_fn(
            #[inline(always)]
            |i| sigmoid(self[i]),
        )
    }

    /// Up to eight dense values, padded with zeros.
    #[inline(always)]
    pub fn load(values: &[T]) -> Self {
        match values.first_chunk() {
            Some(&whole) => bytemuck::cast::<[T; LANES], _>(whole),
            None => Self::of_block(0, values.len(), |i| values[i]),
        }
    }

    /// Stores as many lanes as fit.
    #[inline(always)]
    pub fn store(self, values: &mut [T]) {
        match values.first_chunk_mut() {
            Some(whole) => *whole = *self,
            None => values.copy_from_slice(&self[..values.len()]),
        }
    }
}

/// As [`Lanes::activated`]. A flat loop gets the widest vectors, which the long way to a sigmoid is worth.
#[inline(always)]
pub fn activate_all<T: Float>(values: &mut [Lanes<T>], activation: Activation) {
    match activation {
        Activation::Identity => {}
        Activation::Relu => values.iter_mut().for_each(|x| *x = x.activated(Activation::Relu)),
        Activation::Sigmoid | Activation::Silu => {
            for x in bytemuck::cast_slice_mut::<_, T>(values) {
                *x = sigmoid(*x) * if activation == Activation::Silu { *x } else { T::one() };
            }
        }
    }
}

#[inline(always)]
fn sigmoid<T: Float>(x: T) -> T {
    T::one() / (T::one() + (-x).quick_exp())
}

/// Swaps the rows and columns of a square, in three rounds that each interleave two rows.
#[inline(always)]
pub fn transposed<T: Float>(mut rows: [Lanes<T>; LANES]) -> [Lanes<T>; LANES] {
    const HALF: usize = LANES / 2;
    for _ in 0..LANES.ilog2() {
        let before = rows;
        for (i, row) in rows.iter_mut().enumerate() {
            *row = Lanes::from_fn(|lane| before[i / 2 + lane % 2 * HALF][i % 2 * HALF + lane / 2]);
        }
    }
    rows
}

macro_rules! lanewise {
    ($($trait:ident $method:ident),+) => {$(
        impl<T: Float> $trait for Lanes<T> {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self::from_fn(|i| self[i].$method(other[i]))
            }
        }

        impl<T: Float> $trait<T> for Lanes<T> {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: T) -> Self {
                self.$method(Self::splat(other))
            }
        }
    )+};
}
lanewise!(Add add, Sub sub, Mul mul);

impl<T: Float> AddAssign for Lanes<T> {
    #[inline(always)]
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

/// `COUNT` long sums for each lane. Short runs are added in `T`, and their totals here in `f64`.
#[derive(Clone, Copy)]
pub struct Totals<const COUNT: usize>(pub [Lanes<f64>; COUNT]);

impl<const COUNT: usize> Default for Totals<COUNT> {
    fn default() -> Self {
        Self([Lanes::default(); COUNT])
    }
}

impl<const COUNT: usize> Totals<COUNT> {
    /// Adds `terms(i)` for each `i` below `len`.
    #[inline(always)]
    pub fn add_all<T: Float>(&mut self, len: usize, mut terms: impl FnMut(usize) -> [Lanes<T>; COUNT]) {
        const RUN: usize = 256;
        for start in (0..len).step_by(RUN) {
            let mut run = [Lanes::<T>::default(); COUNT];
            for i in start..len.min(start + RUN) {
                let terms = terms(i);
                for (sum, term) in run.iter_mut().zip(&terms) {
                    *sum += *term;
                }
            }
            self.add(run);
        }
    }

    #[inline(always)]
    pub fn add<T: Float>(&mut self, run: [Lanes<T>; COUNT]) {
        for (total, run) in self.0.iter_mut().zip(&run) {
            *total += Lanes::from_fn(|lane| run[lane].as_());
        }
    }
}

impl<const COUNT: usize> std::iter::Sum for Totals<COUNT> {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |total, part| Self(std::array::from_fn(|k| total.0[k] + part.0[k])))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quick_exp_is_as_exact_as_f32_allows() {
        for x in (-8600..8600).map(|hundredths| hundredths as f32 / 100.0) {
            let exact = f64::from(x).exp();
            assert!((f64::from(x.quick_exp()) / exact - 1.0).abs() < 4e-7, "exp({x})");
        }
        assert!(f32::NAN.quick_exp().is_nan());
    }
}
