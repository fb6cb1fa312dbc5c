use super::BatchNorm;
use super::{Backward, Lowering, Operation};
use crate::backend::{Activation, Layout, Moments, Shape, call};
use crate::engine::plan::Lifetime;
use crate::engine::{Tensor, TensorId};

/// `scale * activation(norm(x))` over a dense tensor. The norm has one channel, and the scale is a scalar.
#[derive(Clone, Debug)]
pub struct Activate {
    pub x: TensorId,
    pub norm: Option<BatchNorm>,
    pub activation: Activation,
    pub scale: Option<TensorId>,
    pub out: TensorId,
}

impl Tensor<'_> {
    /// `scale * activation(norm(self))`, for a dense tensor.
    pub fn activate(self, norm: Option<BatchNorm>, activation: Activation, scale: Option<Self>) -> Self {
        self.graph
            .require(norm.is_none() || self.shape.c == 1, || "a dense tensor is normalized as one channel".into());
        let (scale, out) = (scale.map(|scale| scale.expect_values(1)), self.dense(self.shape));
        self.graph.record(Activate { x: self.expect(Layout::Contiguous), norm, activation, scale, out: out.id });
        out
    }
}

impl Operation for Activate {
    fn forward(&self, pass: &mut Lowering) {
        let (x, scale, out) = (pass.value(self.x), pass.optional(self.scale), pass.create(self.out));
        if let Some(sums) = self.norm.and_then(|norm| norm.create_sums(pass)) {
            let activation = Activation::Identity;
            pass.emit(call::ActivateSums { x, dy: x, norm: None, scale: None, sums, d_scale: None, activation });
            self.norm.inspect(|norm| norm.complete_sums(pass, sums));
        }
        let (norm, observed) =
            (self.norm.map(|n| n.operand(pass, 0, x)), self.norm.and_then(|n| n.observed(pass, 0, x)));
        pass.emit(call::Activate { x, norm, scale, out, observed, activation: self.activation });
    }

    fn backward(&self, pass: &mut Backward) -> Option<()> {
        let (x, dy, scale) = (pass.value(self.x), pass.gradient(self.out)?, pass.optional(self.scale));
        let (norm, activation) = (self.norm.map(|norm| norm.operand(pass, 0, x)), self.activation);
        let [first, second, d_scale] =
            [(); 3].map(|()| pass.program.buffer(Layout::Contiguous, Shape::SCALAR, Lifetime::Temporary));
        let sums = Moments { first, second };
        pass.emit(call::ActivateSums { x, dy, norm, scale, sums, d_scale: Some(d_scale), activation });
        let whole = norm.map(|_| pass.moments_over_ranks(sums));
        pass.contribute(self.x, |out| call::ActivateGradient { x, dy, norm, scale, sums: whole, out, activation });
        self.scale.inspect(|&scale| pass.accumulate(scale, d_scale));
        self.norm?.accumulate(pass, sums);
        Some(())
    }
}
