use super::{Backward, Lowering, Operation};
use crate::backend::call::{self, LOSS_SUMS};
use crate::backend::{Layout, Shape};
use crate::engine::{Tensor, TensorId};

/// `bce_weight * cross-entropy + 1 - Dice`, with one sigmoid for each foreground class. Dice is taken over the
/// batch, then averaged over the classes.
#[derive(Clone, Debug)]
pub struct BceDice {
    pub logits: TensorId,
    pub labels: TensorId,
    pub bce_weight: f64,
    pub out: TensorId,
    /// The [`LOSS_SUMS`] of each class.
    pub sums: TensorId,
}

impl Tensor<'_> {
    /// The loss of these logits. Labels that are a whole number of times larger are read with that stride.
    pub fn bce_dice(self, labels: Self, bce_weight: f64) -> Self {
        let (Shape { n, c, .. }, [d, h, w]) = (self.shape, self.shape.sides());
        let (stride, depth_stride) = (labels.shape.w / w, labels.shape.d / d);
        let fits = labels.shape == Shape::volume(n, 1, [d * depth_stride, h * stride, w * stride]);
        self.graph.require(fits, || format!("logits of {} do not fit labels of {}", self.shape, labels.shape));
        let (sums, out) = (self.dense(Shape::new(1, 1, c, LOSS_SUMS)).id, self.dense(Shape::SCALAR));
        let (logits, labels) = (self.expect(Layout::Blocked), labels.expect(Layout::Label));
        self.graph.record(BceDice { logits, labels, bce_weight, out: out.id, sums });
        out
    }
}

impl Operation for BceDice {
    fn forward(&self, pass: &mut Lowering) {
        let (sums, out) = (pass.create(self.sums), pass.create(self.out));
        pass.emit(call::LossSums { logits: pass.value(self.logits), labels: pass.value(self.labels), sums });
        let [sums] = pass.over_ranks([sums]);
        pass.bind(self.sums, sums);
        pass.emit(call::LossValue { sums, addend: None, out, bce_weight: self.bce_weight });
    }

    fn backward(&self, pass: &mut Backward) -> Option<()> {
        let (dy, [logits, labels, sums]) =
            (pass.gradient(self.out)?, [self.logits, self.labels, self.sums].map(|id| pass.value(id)));
        pass.contribute(self.logits, |out| call::LossGradient {
            logits,
            labels,
            sums,
            dy,
            out,
            bce_weight: self.bce_weight,
        });
        Some(())
    }
}
