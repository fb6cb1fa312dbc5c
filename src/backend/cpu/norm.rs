//! Batch norm with its activation, for feature maps and for dense planes.

use super::lanes::{Float, Lanes, Totals, activate_all};
use super::memory::{Inputs, Memory, Rows, over_values, sum_by_block};
use super::resample::max_unpool;
use crate::backend::call::{
    Activate, ActivateGradient, ActivateSums, BatchNorm, BatchNormGradient, ChannelSums, Norm, NormGradient,
};
use crate::backend::{Activation, Expansion, FusedOperand, LANES, Moments, Normalization, View};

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

/// The mean and biased variance, from the two numbers of a norm's moments.
fn statistics(norm: &Normalization, first: f64, second: f64) -> (f64, f64) {
    let Some(count) = norm.count else { return (first, second) };
    let mean = first / count as f64;
    (mean, (second / count as f64 - mean * mean).clamp(0.0, f64::INFINITY))
}

impl<T: Float> Affine<T> {
    /// `load` gives the lanes' values of a tensor with one for each channel.
    fn new(
        (norm, sums): (Option<Normalization>, Option<Moments>),
        activation: Activation,
        load: impl Fn(View) -> Lanes<T>,
    ) -> Self {
        let (zero, one) = (Lanes::default(), Lanes::splat(T::one()));
        let mut affine =
            Self { mean: zero, inverse_deviation: one, weight: one, bias: zero, drift: [zero; 2], activation };
        let Some(norm) = norm else { return affine };
        let (first, second) = (load(norm.moments.first), load(norm.moments.second));
        for lane in 0..LANES {
            let (mean, variance) = statistics(&norm, first[lane].as_(), second[lane].as_());
            affine.mean[lane] = T::from_f64(mean);
            affine.inverse_deviation[lane] = T::from_f64((variance + norm.epsilon).sqrt().recip());
        }
        (affine.weight, affine.bias) = (load(norm.weight), load(norm.bias));
        if let (Some(sums), Some(count)) = (sums, norm.count) {
            affine.drift = [sums.first, sums.second].map(|view| load(view) * T::of(count).recip());
        }
        affine
    }

    /// For one block of `x`.
    fn of_block(
        inputs: &Inputs<T>,
        statistics: (Option<Normalization>, Option<Moments>),
        activation: Activation,
        x: View,
        block: usize,
    ) -> Self {
        Self::new(statistics, activation, |view| inputs.block_of(view, x.shape.c, 0, block))
    }

    /// For a dense tensor, all of which is one channel.
    fn of_plane(
        inputs: &Inputs<T>,
        statistics: (Option<Normalization>, Option<Moments>),
        activation: Activation,
    ) -> Self {
        Self::new(statistics, activation, |view| Lanes::splat(inputs.dense(view)[0]))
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

fn block_affines<T: Float>(
    inputs: &Inputs<T>,
    x: View,
    statistics: (Option<Normalization>, Option<Moments>),
    activation: Activation,
) -> Vec<Affine<T>> {
    (0..x.shape.blocks()).map(|block| Affine::of_block(inputs, statistics, activation, x, block)).collect()
}

/// A norm as a scale and a shift for one block of `x`.
pub fn folded<T: Float>(
    inputs: &Inputs<T>,
    norm: Option<Normalization>,
    x: View,
    block: usize,
) -> (Lanes<T>, Lanes<T>) {
    let affine = Affine::of_block(inputs, (norm, None), Activation::Identity, x, block);
    let scale = affine.weight * affine.inverse_deviation;
    (scale, affine.bias - affine.mean * scale)
}

fn observe<T: Float>(memory: &mut Memory<T>, norm: Option<Normalization>, observed: Option<Moments>) {
    let (Some(norm @ Normalization { count: Some(count), .. }), Some(observed)) = (norm, observed) else { return };
    let (inputs, [means, variances]) = memory.split([observed.first, observed.second]);
    let outputs = means.whole::<T>().iter_mut().zip(variances.whole::<T>());
    for (channel, (out_mean, out_variance)) in outputs.enumerate() {
        let [first, second] = [norm.moments.first, norm.moments.second].map(|view| inputs.dense(view)[channel].as_());
        let (mean, variance) = statistics(&norm, first, second);
        *out_mean = T::from_f64(mean);
        *out_variance = T::from_f64(variance * count as f64 / (count - 1).max(1) as f64);
    }
}

pub fn channel_sums<T: Float>(call: &ChannelSums, memory: &mut Memory<T>) {
    let inputs = &memory.inputs();
    let affines = block_affines(inputs, call.x, (call.norm, None), call.activation);
    let totals = sum_by_block(call.x.shape, |at| {
        let (x, dy, affine) = (inputs.rows(call.x, at), inputs.rows(call.dy, at), affines[at.block]);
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

pub fn batch_norm<T: Float>(call: &BatchNorm, memory: &mut Memory<T>) {
    channel_sums(&ChannelSums::moments(call.x, call.sums), memory);
    norm(&call.norm(), memory);
}

/// Fills `out` with a fused operand's map, where that is smaller than the operand.
#[inline(always)]
fn expand<T: Float>(inputs: &Inputs<T>, operand: FusedOperand, at: &Rows, out: &mut [Lanes<T>]) {
    if let Some(indices) = operand.indices {
        return max_unpool(inputs, [operand.map, indices], at, out);
    }
    let only = inputs.rows(operand.map, &Rows { n: at.n, block: 0, rows: at.rows.clone() });
    out.iter_mut().zip(only).for_each(|(out, pixel)| *out = Lanes::splat(pixel[0]));
}

/// The first pass leaves dz in the output, so that the operand and the activation's slope are worked out once.
pub fn batch_norm_gradient<T: Float>(call: &BatchNormGradient, memory: &mut Memory<T>) {
    let (&BatchNormGradient { dy: operand, norm, sums, activation, .. }, shape) = (call, call.x.shape);
    let (inputs, [out]) = memory.split([call.out]);
    let (inputs, out) = (&inputs, out.rows::<Lanes<T>>(shape));
    let affines = block_affines(inputs, call.x, (Some(norm), None), activation);
    let expansion = operand.expansion(shape);
    let totals = sum_by_block(shape, |at| {
        let row = |view: View, n: usize| inputs.block_of(view, shape.c, n, at.block);
        let scaled_sample = if expansion == Expansion::Broadcast { 0 } else { at.n };
        let scale = operand.scale.map_or(Lanes::splat(T::one()), |scale| row(scale, scaled_sample));
        let shift =
            operand.mean_gradient.map_or(Lanes::default(), |view| row(view, at.n)) * T::of(shape.area()).recip();
        let (x, out) = (inputs.rows(call.x, at), out.take(at.span(shape)));
        let stored = (expansion == Expansion::None).then(|| inputs.rows(operand.map, at));
        if stored.is_none() {
            vectorized!(expand(inputs, operand, at, out));
        }
        let (addend, affine) = (operand.addend.map(|view| inputs.rows(view, at)), affines[at.block]);
        let mut totals = Totals::default();
        vectorized!(totals.add_all(
            x.len(),
            #[inline(always)]
            |i| {
                let dy = if let Some(stored) = stored { stored[i] } else { out[i] };
                let terms = affine.terms(x[i], dy * scale + addend.map_or(shift, |addend| shift + addend[i]));
                out[i] = terms[0];
                terms
            }
        ));
        totals
    });
    memory.store_moments(sums, &totals);
    let affines = block_affines(&memory.inputs(), call.x, (Some(norm), Some(sums)), activation);
    memory.fill(call.out, |inputs, at, out| {
        let affine = Affine { activation: Activation::Identity, ..affines[at.block] };
        vectorized!({
            for (dz, &x) in out.iter_mut().zip(inputs.rows(call.x, at)) {
                *dz = affine.gradient(x, *dz);
            }
        });
    });
}

pub fn norm<T: Float>(call: &Norm, memory: &mut Memory<T>) {
    let affines = block_affines(&memory.inputs(), call.x, (call.norm, None), call.activation);
    memory.fill(call.out, |inputs, at, out| {
        let (x, affine) = (inputs.rows(call.x, at), affines[at.block]);
        vectorized!({
            out.iter_mut().zip(x).for_each(|(out, &x)| *out = affine.normalize(x).1);
            activate_all(out, call.activation);
            if call.activation == Activation::Sigmoid {
                // It has turned the padding into halves.
                let real = Lanes::of_block(at.block, call.x.shape.c, |_| T::one());
                out.iter_mut().for_each(|out| *out = *out * real);
            }
            if let Some(addend) = call.addend {
                out.iter_mut().zip(inputs.rows(addend, at)).for_each(|(out, &addend)| *out += addend);
            }
        });
    });
    observe(memory, call.norm, call.observed);
}

pub fn norm_gradient<T: Float>(call: &NormGradient, memory: &mut Memory<T>) {
    let affines = block_affines(&memory.inputs(), call.x, (call.norm, call.sums), call.activation);
    memory.fill(call.out, |inputs, at, out| {
        let (x, dy, affine) = (inputs.rows(call.x, at), inputs.rows(call.dy, at), affines[at.block]);
        vectorized!({
            for ((out, &x), &dy) in out.iter_mut().zip(x).zip(dy) {
                *out = affine.gradient(x, dy);
            }
        });
    });
}

fn scale_of<T: Float>(inputs: &Inputs<T>, scale: Option<View>) -> T {
    scale.map_or(T::one(), |scale| inputs.dense(scale)[0])
}

pub fn activate_sums<T: Float>(call: &ActivateSums, memory: &mut Memory<T>) {
    let inputs = &memory.inputs();
    let (affine, scale) = (Affine::of_plane(inputs, (call.norm, None), call.activation), scale_of(inputs, call.scale));
    let parts = over_values(call.x.shape.count(), |range| {
        let (x, dy) = (&inputs.dense(call.x)[range.clone()], &inputs.dense(call.dy)[range]);
        let mut totals = Totals::default();
        vectorized!(totals.add_all(
            x.len().div_ceil(LANES),
            #[inline(always)]
            |i| {
                let (x, dy) = (Lanes::load(&x[i * LANES..]), Lanes::load(&dy[i * LANES..]));
                let [dz, product] = affine.terms(x, dy * scale);
                [dz, product, dy * affine.apply(x)]
            }
        ));
        totals
    });
    let totals = parts.into_iter().sum::<Totals<3>>().0;
    for (view, total) in [call.sums.first, call.sums.second].into_iter().chain(call.d_scale).zip(totals) {
        memory.store(view, |_, _| T::from_f64(total.sum()));
    }
}

pub fn activate<T: Float>(call: &Activate, memory: &mut Memory<T>) {
    let inputs = &memory.inputs();
    let (affine, scale) = (Affine::of_plane(inputs, (call.norm, None), call.activation), scale_of(inputs, call.scale));
    memory.fill_values(call.out, |inputs, range, out| {
        let x = &inputs.dense(call.x)[range];
        vectorized!({
            for (out, x) in out.chunks_mut(LANES).zip(x.chunks(LANES)) {
                (affine.apply(Lanes::load(x)) * scale).store(out);
            }
        });
    });
    observe(memory, call.norm, call.observed);
}

pub fn activate_gradient<T: Float>(call: &ActivateGradient, memory: &mut Memory<T>) {
    let inputs = &memory.inputs();
    let affine = Affine::of_plane(inputs, (call.norm, call.sums), call.activation);
    let scale = scale_of(inputs, call.scale);
    memory.fill_values(call.out, |inputs, range, out| {
        let (x, dy) = (&inputs.dense(call.x)[range.clone()], &inputs.dense(call.dy)[range]);
        vectorized!({
            for ((out, x), dy) in out.chunks_mut(LANES).zip(x.chunks(LANES)).zip(dy.chunks(LANES)) {
                affine.gradient(Lanes::load(x), Lanes::load(dy) * scale).store(out);
            }
        });
    });
}
