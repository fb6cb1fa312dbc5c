//! Batch norm with its activation, for feature maps and for dense planes.

use std::borrow::Cow;

use super::lanes::{Float, Lanes, Totals};
use super::memory::{Memory, Rows, over_values, sum_by_block};
use crate::backend::call::{
    Activate, ActivateGradient, ActivateSums, BatchNorm, BatchNormGradient, ChannelSums, Norm, NormGradient,
};
use crate::backend::{Activation, Blend, LANES, Moments, Normalization, View};

/// A norm and its activation for eight lanes. Without a norm, `x̂ = z = x`.
#[derive(Clone, Copy)]
struct Affine<T: Float> {
    mean: Lanes<T>,
    inverse_deviation: Lanes<T>,
    weight: Lanes<T>,
    bias: Lanes<T>,
    /// The means of dz and of dz·x̂, which the batch's own statistics take out of the gradient.
    drift: [Lanes<T>; 2],
    activation: Activation,
}

/// A channel's mean and biased variance.
fn statistics<T: Float>(memory: &Memory<T>, norm: &Normalization, channel: usize) -> (f64, f64) {
    let [first, second] = [norm.moments.first, norm.moments.second].map(|view| memory.dense(view)[channel].as_());
    let Some(count) = norm.count else { return (first, second) };
    let mean = first / count as f64;
    (mean, (second / count as f64 - mean * mean).clamp(0.0, f64::INFINITY))
}

impl<T: Float> Affine<T> {
    /// `channel_of` gives each lane's channel, or `None` for padding.
    fn new(
        memory: &Memory<T>,
        (norm, sums): (Option<Normalization>, Option<Moments>),
        activation: Activation,
        channel_of: impl Fn(usize) -> Option<usize>,
    ) -> Self {
        let (zero, one) = (Lanes::default(), Lanes::splat(T::one()));
        let mut affine =
            Self { mean: zero, inverse_deviation: one, weight: one, bias: zero, drift: [zero; 2], activation };
        let Some(norm) = norm else { return affine };
        for (lane, channel) in (0..LANES).filter_map(|lane| Some((lane, channel_of(lane)?))) {
            let (mean, variance) = statistics(memory, &norm, channel);
            affine.mean[lane] = T::from_f64(mean);
            affine.inverse_deviation[lane] = T::from_f64((variance + norm.epsilon).sqrt().recip());
            affine.weight[lane] = memory.dense(norm.weight)[channel];
            affine.bias[lane] = memory.dense(norm.bias)[channel];
            if let (Some(sums), Some(count)) = (sums, norm.count) {
                affine.drift[0][lane] = memory.dense(sums.first)[channel] / T::of(count);
                affine.drift[1][lane] = memory.dense(sums.second)[channel] / T::of(count);
            }
        }
        affine
    }

    /// x̂ and z.
    #[inline(always)]
    fn normalize(&self, x: Lanes<T>) -> (Lanes<T>, Lanes<T>) {
        let standard = (x - self.mean) * self.inverse_deviation;
        (standard, standard * self.weight + self.bias)
    }

    #[inline(always)]
    fn apply(&self, x: Lanes<T>) -> Lanes<T> {
        self.normalize(x).1.activated(self.activation)
    }

    /// dz and dz·x̂.
    #[inline(always)]
    fn terms(&self, x: Lanes<T>, dy: Lanes<T>) -> [Lanes<T>; 2] {
        let (standard, z) = self.normalize(x);
        let dz = dy * z.slope(self.activation);
        [dz, dz * standard]
    }

    #[inline(always)]
    fn gradient(&self, x: Lanes<T>, dy: Lanes<T>) -> Lanes<T> {
        let (standard, z) = self.normalize(x);
        (dy * z.slope(self.activation) - self.drift[0] - standard * self.drift[1])
            * (self.weight * self.inverse_deviation)
    }
}

fn channels_of(x: View, block: usize) -> impl Fn(usize) -> Option<usize> {
    move |lane| Some(block * LANES + lane).filter(|&channel| channel < x.shape.c)
}

fn block_affines<T: Float>(
    memory: &Memory<T>,
    x: View,
    statistics: (Option<Normalization>, Option<Moments>),
    activation: Activation,
) -> Vec<Affine<T>> {
    (0..x.shape.blocks()).map(|block| Affine::new(memory, statistics, activation, channels_of(x, block))).collect()
}

/// A norm as a scale and a shift for one block of `x`.
pub fn folded<T: Float>(
    memory: &Memory<T>,
    norm: Option<Normalization>,
    x: View,
    block: usize,
) -> (Lanes<T>, Lanes<T>) {
    let affine = Affine::new(memory, (norm, None), Activation::Identity, channels_of(x, block));
    let scale = affine.weight * affine.inverse_deviation;
    (scale, affine.bias - affine.mean * scale)
}

fn observe<T: Float>(memory: &Memory<T>, norm: Option<Normalization>, observed: Option<Moments>) {
    let (Some(norm @ Normalization { count: Some(count), .. }), Some(observed)) = (norm, observed) else { return };
    let outputs = memory.dense_mut(observed.first).iter_mut().zip(memory.dense_mut(observed.second));
    for (channel, (out_mean, out_variance)) in outputs.enumerate() {
        let (mean, variance) = statistics(memory, &norm, channel);
        *out_mean = T::from_f64(mean);
        *out_variance = T::from_f64(variance * count as f64 / (count - 1).max(1) as f64);
    }
}

/// Some rows of a blend.
fn blended<'a, T: Float>(memory: &'a Memory<T>, blend: Blend, at: &Rows) -> Cow<'a, [Lanes<T>]> {
    let (mut values, shape) = (Cow::from(memory.rows(blend.map, at)), blend.map.shape);
    if blend.scale.or(blend.mean_gradient).is_some() {
        let [scale, shift] = [(blend.scale, T::one()), (blend.mean_gradient, T::zero())].map(|(view, otherwise)| {
            view.map_or(Lanes::splat(otherwise), |view| memory.block_of(view, shape.c, at.n, at.block))
        });
        let shift = shift * T::of(shape.area()).recip();
        vectorized!(values.to_mut().iter_mut().for_each(|value| *value = *value * scale + shift));
    }
    if let Some(addend) = blend.addend {
        vectorized!(
            values.to_mut().iter_mut().zip(memory.rows(addend, at)).for_each(|(value, &addend)| *value += addend)
        );
    }
    values
}

pub fn channel_sums<T: Float>(call: &ChannelSums, memory: &Memory<T>) {
    sums_of_blend(call, call.dy.into(), memory);
}

/// `dy` stands in for the call's.
fn sums_of_blend<T: Float>(call: &ChannelSums, dy: Blend, memory: &Memory<T>) {
    let affines = block_affines(memory, call.x, (call.norm, None), call.activation);
    let totals = sum_by_block(call.x.shape, |at| {
        let (x, dy, affine) = (memory.rows(call.x, at), &*blended(memory, dy, at), affines[at.block]);
        let mut totals = Totals::default();
        vectorized!(totals.add_all(
            x.len(),
            #[inline(always)]
            |i| affine.terms(x[i], dy[i])
        ));
        totals
    });
    memory.store_moments(call.sums, &totals);
}

pub fn batch_norm<T: Float>(call: &BatchNorm, memory: &Memory<T>) {
    channel_sums(&ChannelSums::moments(call.x, call.sums), memory);
    norm(&call.norm(), memory);
}

pub fn batch_norm_gradient<T: Float>(call: &BatchNormGradient, memory: &Memory<T>) {
    let BatchNormGradient { x, dy, norm, out, sums, activation } = *call;
    sums_of_blend(&ChannelSums { x, dy: dy.map, norm: Some(norm), sums, activation }, dy, memory);
    gradient_of_blend(&NormGradient { x, dy: dy.map, norm: Some(norm), sums: Some(sums), out, activation }, dy, memory);
}

pub fn norm<T: Float>(call: &Norm, memory: &Memory<T>) {
    let affines = block_affines(memory, call.x, (call.norm, None), call.activation);
    memory.fill(call.out, |at, out| {
        let (x, affine) = (memory.rows(call.x, at), affines[at.block]);
        // A sigmoid would turn the padding into halves.
        let real = Lanes::of_block(at.block, call.x.shape.c, |_| T::one());
        vectorized!({
            for (out, &x) in out.iter_mut().zip(x) {
                *out = affine.apply(x) * real;
            }
            if let Some(addend) = call.addend {
                out.iter_mut().zip(memory.rows(addend, at)).for_each(|(out, &addend)| *out += addend);
            }
        });
    });
    observe(memory, call.norm, call.observed);
}

pub fn norm_gradient<T: Float>(call: &NormGradient, memory: &Memory<T>) {
    gradient_of_blend(call, call.dy.into(), memory);
}

/// `dy` stands in for the call's.
fn gradient_of_blend<T: Float>(call: &NormGradient, dy: Blend, memory: &Memory<T>) {
    let affines = block_affines(memory, call.x, (call.norm, call.sums), call.activation);
    memory.fill(call.out, |at, out| {
        let (x, dy, affine) = (memory.rows(call.x, at), &*blended(memory, dy, at), affines[at.block]);
        vectorized!({
            for ((out, &x), &dy) in out.iter_mut().zip(x).zip(dy) {
                *out = affine.gradient(x, dy);
            }
        });
    });
}

fn share_of<T: Float>(memory: &Memory<T>, share: Option<View>) -> T {
    share.map_or(T::one(), |share| memory.dense(share)[0])
}

pub fn activate_sums<T: Float>(call: &ActivateSums, memory: &Memory<T>) {
    let (affine, share) =
        (Affine::new(memory, (call.norm, None), call.activation, |_| Some(0)), share_of(memory, call.share));
    let parts = over_values(call.x.shape.count(), |range| {
        let (x, dy) = (&memory.dense(call.x)[range.clone()], &memory.dense(call.dy)[range]);
        let mut totals = Totals::default();
        vectorized!(totals.add_all(
            x.len().div_ceil(LANES),
            #[inline(always)]
            |i| {
                let (x, dy) = (Lanes::load(&x[i * LANES..]), Lanes::load(&dy[i * LANES..]));
                let [dz, product] = affine.terms(x, dy * share);
                [dz, product, dy * affine.apply(x)]
            }
        ));
        totals
    });
    let totals = parts.into_iter().sum::<Totals<3>>().0;
    for (view, total) in [call.sums.first, call.sums.second].into_iter().chain(call.d_share).zip(totals) {
        memory.dense_mut(view)[0] = T::from_f64(total.sum());
    }
}

pub fn activate<T: Float>(call: &Activate, memory: &Memory<T>) {
    let (affine, share) =
        (Affine::new(memory, (call.norm, None), call.activation, |_| Some(0)), share_of(memory, call.share));
    over_values(call.x.shape.count(), |range| {
        let (x, out) = (&memory.dense(call.x)[range.clone()], memory.part_mut(call.out, range));
        vectorized!({
            for (out, x) in out.chunks_mut(LANES).zip(x.chunks(LANES)) {
                (affine.apply(Lanes::load(x)) * share).store(out);
            }
        });
    });
    observe(memory, call.norm, call.observed);
}

pub fn activate_gradient<T: Float>(call: &ActivateGradient, memory: &Memory<T>) {
    let affine = Affine::new(memory, (call.norm, call.sums), call.activation, |_| Some(0));
    let share = share_of(memory, call.share);
    over_values(call.x.shape.count(), |range| {
        let (x, dy) = (&memory.dense(call.x)[range.clone()], &memory.dense(call.dy)[range.clone()]);
        vectorized!({
            for ((out, x), dy) in
                memory.part_mut(call.out, range).chunks_mut(LANES).zip(x.chunks(LANES)).zip(dy.chunks(LANES))
            {
                affine.gradient(Lanes::load(x), Lanes::load(dy) * share).store(out);
            }
        });
    });
}
