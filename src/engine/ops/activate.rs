use super::{Backward, Lowering, Operation};
use super::BatchNorm;
use crate::backend::{Activation, Element, Moments, Shape, call};
use crate::engine::plan::Lifetime;
use crate::engine::{Tensor, TensorId};

/// `share * activation(norm(x))` over a dense tensor. The norm has one channel, and the share is a scalar.
#[derive(Clone, Debug)]
pub struct Activate {
    pub x: TensorId,
    pub norm: Option<BatchNorm>,
    pub activation: Activation,
    pub share: Option<TensorId>,
    pub out: TensorId,
}

impl Tensor<'_> {
    /// `share * activation(norm(self))`, for a dense tensor.
    pub fn activate(self, norm: Option<BatchNorm>, activation: Activation, share: Option<Self>) -> Self {
        assert!(norm.is_none() || self.shape.c == 1, "a dense tensor is normalized as one channel");
        let (share, out) = (share.map(|share| share.expect_values(1)), self.dense(self.shape));
        self.graph.record(Activate { x: self.expect(Element::Real), norm, activation, share, out: out.id });
        out
    }
}

impl Operation for Activate {
    fn forward(&self, pass: &mut Lowering) {
        let (x, share, out) = (pass.value(self.x), pass.optional(self.share), pass.create(self.out));
        if let Some(sums) = self.norm.and_then(|norm| norm.create_sums(pass)) {
            let activation = Activation::Identity;
            pass.emit(call::ActivateSums { x, dy: x, norm: None, share: None, sums, d_share: None, activation });
            self.norm.inspect(|norm| norm.complete_sums(pass, sums));
        }
        let (norm, observed) = (self.norm.map(|n| n.operand(pass, 0, x)), self.norm.and_then(|n| n.observed(pass, 0, x)));
        pass.emit(call::Activate { x, norm, share, out, observed, activation: self.activation });
    }

    fn backward(&self, pass: &mut Backward) -> Option<()> {
        let (x, dy, share) = (pass.value(self.x), pass.gradient(self.out)?, pass.optional(self.share));
        let (norm, activation) = (self.norm.map(|norm| norm.operand(pass, 0, x)), self.activation);
        let [first, second, d_share] = [(); 3].map(|()| pass.program.buffer(Element::Real, Shape::SCALAR, Lifetime::Temporary));
        let sums = Moments { first, second };
        pass.emit(call::ActivateSums { x, dy, norm, share, sums, d_share: Some(d_share), activation });
        let whole = norm.map(|_| pass.moments_over_ranks(sums));
        pass.contribute(self.x, |out| call::ActivateGradient { x, dy, norm, share, sums: whole, out, activation });
        self.share.inspect(|&share| pass.accumulate(share, d_share));
        self.norm?.accumulate(pass, sums);
        Some(())
    }
}
