use super::{Backward, Lowering, Operation};
use crate::backend::{Layout, Resampling, Shape, call};
use crate::engine::{Tensor, TensorId};

/// A feature map at half or twice its size.
#[derive(Clone, Debug)]
pub struct Resample {
    pub x: TensorId,
    pub mode: Resampling,
    pub out: TensorId,
    /// A max pooling's argmax indices. With them, the gradient need not read `x`.
    indices: Option<TensorId>,
}

impl Tensor<'_> {
    /// Pools 2×2 pixels in each slice of a feature map with even sides, or enlarges a picture's feature map twofold.
    pub fn resampled(self, mode: Resampling) -> Self {
        let [d, h, w] = self.shape.sides();
        self.graph.require(d == 1 || mode != Resampling::Bilinear, || {
            "a volume is enlarged by a transposed convolution".into()
        });
        let [h, w] = [h, w].map(|side| {
            let fits = mode == Resampling::Bilinear || side.is_multiple_of(2);
            self.graph.require(fits, || format!("a side of {side} cannot be halved"));
            if mode == Resampling::Bilinear { 2 * side } else { side / 2 }
        });
        let out = self.similar(self.shape.with_sides([d, h, w]));
        let blocks = Shape { c: out.shape.blocks(), ..out.shape };
        let indices = (mode == Resampling::MaxPool).then(|| self.graph.tensor(Layout::Index, blocks).id);
        self.graph.record(Resample { x: self.expect(Layout::Blocked), mode, out: out.id, indices });
        out
    }
}

impl Operation for Resample {
    fn forward(&self, pass: &mut Lowering) {
        let (x, out) = (pass.value(self.x), pass.create(self.out));
        let indices = pass.training.and(self.indices).map(|id| pass.create(id));
        pass.emit(call::Resample { x, out, indices, mode: self.mode });
    }

    fn backward(&self, pass: &mut Backward) -> Option<()> {
        let (indices, dy) = (pass.optional(self.indices), pass.gradient(self.out)?);
        pass.contribute(self.x, |out| call::ResampleGradient { indices, dy, addend: None, out, mode: self.mode });
        Some(())
    }
}
