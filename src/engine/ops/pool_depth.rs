use super::{Backward, Lowering, Operation};
use crate::backend::{Layout, Resampling, call};
use crate::engine::{Tensor, TensorId};

/// A volume's feature map with half its slices.
#[derive(Clone, Debug)]
pub struct PoolDepth {
    pub x: TensorId,
    pub mode: Resampling,
    pub out: TensorId,
}

impl Tensor<'_> {
    /// Pools each pair of slices. After [`Tensor::resampled`], that makes a pooling of 2×2×2.
    pub fn pooled_in_depth(self, mode: Resampling) -> Self {
        let [d, h, w] = self.shape.sides();
        let fits = d.is_multiple_of(2) && mode != Resampling::Bilinear;
        self.graph.require(fits, || format!("{d} slices cannot be halved by {mode:?}"));
        let out = self.similar(self.shape.with_sides([d / 2, h, w]));
        self.graph.record(PoolDepth { x: self.expect(Layout::Blocked), mode, out: out.id });
        out
    }
}

impl Operation for PoolDepth {
    fn forward(&self, pass: &mut Lowering) {
        let (x, out) = (pass.value(self.x), pass.create(self.out));
        pass.emit(call::PoolDepth { x, out, mode: self.mode });
    }

    fn backward(&self, pass: &mut Backward) -> Option<()> {
        let (x, dy) = ((self.mode == Resampling::MaxPool).then(|| pass.value(self.x)), pass.gradient(self.out)?);
        pass.contribute(self.x, |out| call::PoolDepthGradient { x, dy, out });
        Some(())
    }
}
