use super::{Backward, Lowering, Operation};
use crate::backend::Shape;
use crate::engine::{Tensor, TensorId};

/// A dense tensor's values under another shape. Nothing moves.
#[derive(Clone, Debug)]
pub struct Reshape {
    pub x: TensorId,
    pub out: TensorId,
}

impl Tensor<'_> {
    /// A dense tensor with the axes `[n, c, h, w]`.
    pub fn reshaped(self, [n, c, h, w]: [usize; 4]) -> Self {
        let out = self.dense(Shape::new(n, c, h, w));
        self.graph.record(Reshape { x: self.expect_values(out.shape.count()), out: out.id });
        out
    }
}

impl Operation for Reshape {
    fn forward(&self, pass: &mut Lowering) {
        pass.bind(self.out, pass.value(self.x).part(0, pass.shape(self.out)));
    }

    fn backward(&self, pass: &mut Backward) -> Option<()> {
        let dx = pass.gradient(self.out)?.part(0, pass.shape(self.x));
        pass.accumulate(self.x, dx);
        Some(())
    }
}
