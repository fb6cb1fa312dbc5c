use super::{Backward, Lowering, Operation};
use crate::backend::{Layout, Shape, call};
use crate::engine::{Tensor, TensorId};

/// A feature map's mean over its pixels.
#[derive(Clone, Debug)]
pub struct Mean {
    pub x: TensorId,
    /// `[N, 1, 1, C]`.
    pub out: TensorId,
}

impl Tensor<'_> {
    /// The mean over the pixels of a feature map, `[N, 1, 1, C]`.
    pub fn mean(self) -> Self {
        let out = self.dense(Shape::new(self.shape.n, 1, 1, self.shape.c));
        self.graph.record(Mean { x: self.expect(Layout::Blocked), out: out.id });
        out
    }
}

impl Operation for Mean {
    fn forward(&self, pass: &mut Lowering) {
        let (x, out) = (pass.value(self.x), pass.create(self.out));
        pass.emit(call::Dot::means(x, out));
    }

    fn backward(&self, pass: &mut Backward) -> Option<()> {
        let dy = pass.gradient(self.out)?;
        pass.accumulate_from_mean(self.x, dy);
        Some(())
    }
}
