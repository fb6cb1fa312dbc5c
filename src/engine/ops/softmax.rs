use super::{Backward, Lowering, Operation};
use crate::backend::{Layout, call};
use crate::engine::{Tensor, TensorId};

/// Softmax across the channels of a dense tensor.
#[derive(Clone, Debug)]
pub struct Softmax {
    pub x: TensorId,
    pub out: TensorId,
}

impl Tensor<'_> {
    /// Softmax across the channels of a dense tensor.
    pub fn softmax(self) -> Self {
        let out = self.dense(self.shape);
        self.graph.record(Softmax { x: self.expect(Layout::Contiguous), out: out.id });
        out
    }
}

impl Operation for Softmax {
    fn forward(&self, pass: &mut Lowering) {
        let (x, out) = (pass.value(self.x), pass.create(self.out));
        pass.emit(call::Softmax { x, out });
    }

    fn backward(&self, pass: &mut Backward) -> Option<()> {
        let (y, dy) = (pass.value(self.out), pass.gradient(self.out)?);
        pass.contribute(self.x, |out| call::SoftmaxGradient { y, dy, out });
        Some(())
    }
}
