use super::{Backward, Lowering, Operation};
use crate::backend::{Call, Layout, View, call};
use crate::engine::{Tensor, TensorId};

/// The sum of two feature maps, or of two dense tensors, of one shape.
#[derive(Clone, Debug)]
pub struct Add {
    pub terms: [TensorId; 2],
    pub out: TensorId,
}

impl std::ops::Add for Tensor<'_> {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.graph.require(self.shape == other.shape, || format!("{} cannot be added to {}", other.shape, self.shape));
        let out = self.similar(self.shape);
        self.graph.record(Add { terms: [self.id, other.expect(self.layout)], out: out.id });
        out
    }
}

/// The call that writes `a + b`.
pub(in crate::engine) fn sum_call(a: View, b: View, out: View) -> Call {
    if out.layout == Layout::Blocked {
        call::Combine::sum(vec![a.into(), b.into()], out).into()
    } else {
        call::ChannelMix::sum(a, Some(b), out).into()
    }
}

impl Operation for Add {
    fn forward(&self, pass: &mut Lowering) {
        let ([a, b], out) = (self.terms.map(|term| pass.value(term)), pass.create(self.out));
        pass.emit(sum_call(a, b, out));
    }

    fn backward(&self, pass: &mut Backward) -> Option<()> {
        let dy = pass.gradient(self.out)?;
        self.terms.into_iter().for_each(|term| pass.accumulate(term, dy));
        Some(())
    }
}
