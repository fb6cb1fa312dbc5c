use super::{Backward, Lowering, Operation};
use crate::backend::call::{self, MAX_REMIX};
use crate::backend::{Element, Shape};
use crate::engine::{Tensor, TensorId};

/// A constant linear map across the few channels of a dense tensor: `out[n, i] = Σ weights[i][j] * x[n, j]`.
/// It picks, sums, repeats and scales.
#[derive(Clone, Debug)]
pub struct Remix {
    pub x: TensorId,
    pub weights: [[f64; MAX_REMIX]; MAX_REMIX],
    pub out: TensorId,
}

impl Tensor<'_> {
    /// Gives `channels` channels, of which `i` takes `weight(i, j)` of this tensor's channel `j`.
    pub fn remixed(self, channels: usize, weight: impl Fn(usize, usize) -> f64) -> Self {
        assert!(channels.max(self.shape.c) <= MAX_REMIX, "only up to {MAX_REMIX} channels can be remixed");
        let used = |i, j| if i < channels && j < self.shape.c { weight(i, j) } else { 0.0 };
        let weights = std::array::from_fn(|i| std::array::from_fn(|j| used(i, j)));
        let out = self.dense(Shape { c: channels, ..self.shape });
        self.graph.record(Remix { x: self.expect(Element::Real), weights, out: out.id });
        out
    }

    /// One channel of a dense tensor.
    pub fn channel(self, index: usize) -> Self {
        self.remixed(1, |_, j| f64::from(j == index))
    }

    /// The sum of a dense tensor's channels.
    pub fn channel_sum(self) -> Self {
        self.remixed(1, |_, _| 1.0)
    }
}

impl Operation for Remix {
    fn forward(&self, pass: &mut Lowering) {
        let (x, out) = (Some(pass.value(self.x)), pass.create(self.out));
        pass.emit(call::Remix { x, addend: None, out, weights: self.weights, constant: 0.0 });
    }

    fn backward(&self, pass: &mut Backward) -> Option<()> {
        let (x, weights) = (Some(pass.gradient(self.out)?), std::array::from_fn(|j| self.weights.map(|row| row[j])));
        pass.contribute(self.x, |out| call::Remix { x, addend: None, out, weights, constant: 0.0 });
        Some(())
    }
}
