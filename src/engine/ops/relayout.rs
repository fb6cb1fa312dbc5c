use super::{Backward, Lowering, Operation};
use crate::backend::{Call, Layout, View, call};
use crate::engine::{Tensor, TensorId};

/// The same values, from a feature map to a dense `[N, C, H, W]` tensor or back.
#[derive(Clone, Debug)]
pub struct Relayout {
    pub x: TensorId,
    pub out: TensorId,
}

impl Tensor<'_> {
    /// A feature map as a dense tensor.
    pub fn to_dense(self) -> Self {
        let out = self.dense(self.shape);
        self.graph.record(Relayout { x: self.expect(Layout::Blocked), out: out.id });
        out
    }

    /// A dense tensor as a feature map.
    pub fn to_map(self) -> Self {
        let out = self.graph.tensor(Layout::Blocked, self.shape);
        self.graph.record(Relayout { x: self.expect(Layout::Contiguous), out: out.id });
        out
    }
}

fn relayout(x: View, out: View) -> Call {
    if x.layout == Layout::Blocked {
        call::Unblock { x, out }.into()
    } else {
        call::Warp { images: x, labels: None, warps: None, out, out_labels: None }.into()
    }
}

impl Operation for Relayout {
    fn forward(&self, pass: &mut Lowering) {
        let out = pass.create(self.out);
        pass.emit(relayout(pass.value(self.x), out));
    }

    fn backward(&self, pass: &mut Backward) -> Option<()> {
        let dy = pass.gradient(self.out)?;
        pass.contribute(self.x, |out| relayout(dy, out));
        Some(())
    }
}
