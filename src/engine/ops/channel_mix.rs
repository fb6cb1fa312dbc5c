use super::{Backward, Lowering, Operation};
use crate::backend::call::{self, MAX_MIXED_CHANNELS};
use crate::backend::{Layout, Shape};
use crate::engine::{Tensor, TensorId};

/// A constant linear map across the few channels of a dense tensor: `out[n, i] = Σ weights[i][j] * x[n, j]`.
/// It picks, sums, repeats and scales.
#[derive(Clone, Debug)]
pub struct ChannelMix {
    pub x: TensorId,
    pub weights: [[f64; MAX_MIXED_CHANNELS]; MAX_MIXED_CHANNELS],
    pub out: TensorId,
}

impl Tensor<'_> {
    /// Gives `channels` channels, of which `i` takes `weight(i, j)` of this tensor's channel `j`.
    pub fn channel_mix(self, channels: usize, weight: impl Fn(usize, usize) -> f64) -> Self {
        let fits = channels.max(self.shape.c) <= MAX_MIXED_CHANNELS;
        self.graph.require(fits, || format!("only up to {MAX_MIXED_CHANNELS} channels can be mixed"));
        let used = |i, j| if i < channels && j < self.shape.c { weight(i, j) } else { 0.0 };
        let weights = std::array::from_fn(|i| std::array::from_fn(|j| used(i, j)));
        let out = self.dense(Shape { c: channels, ..self.shape });
        self.graph.record(ChannelMix { x: self.expect(Layout::Contiguous), weights, out: out.id });
        out
    }

    /// One channel of a dense tensor.
    pub fn channel(self, index: usize) -> Self {
        self.channel_mix(1, |_, j| f64::from(j == index))
    }

    /// The sum of a dense tensor's channels.
    pub fn channel_sum(self) -> Self {
        self.channel_mix(1, |_, _| 1.0)
    }
}

impl Operation for ChannelMix {
    fn forward(&self, pass: &mut Lowering) {
        let (x, out) = (Some(pass.value(self.x)), pass.create(self.out));
        pass.emit(call::ChannelMix { x, addend: None, out, weights: self.weights, constant: 0.0 });
    }

    fn backward(&self, pass: &mut Backward) -> Option<()> {
        let (x, weights) = (Some(pass.gradient(self.out)?), std::array::from_fn(|j| self.weights.map(|row| row[j])));
        pass.contribute(self.x, |out| call::ChannelMix { x, addend: None, out, weights, constant: 0.0 });
        Some(())
    }
}
