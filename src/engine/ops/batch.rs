use super::{Backward, Lowering, Operation};
use crate::backend::{Augmentation, Layout, Shape, call};
use crate::engine::{Graph, Tensor, TensorId};

/// A batch as the caller feeds it, warped for augmentation in a training step and unchanged in inference.
#[derive(Clone, Debug)]
pub struct Batch {
    /// Dense `[N, C, H, W]`.
    pub raw_images: TensorId,
    /// `[N, 1, H, W]`: 0 for background, a class from 1 on, or [`IGNORED`](crate::backend::IGNORED).
    pub raw_labels: TensorId,
    /// An [`Augmentation`] for each sample.
    pub warps: TensorId,
    pub images: TensorId,
    pub labels: TensorId,
}

impl Graph {
    /// The images, as a feature map, and the labels of the batch that [`Model::feed`](crate::engine::Model::feed) fills.
    pub fn batch(&self, shape: Shape) -> (Tensor<'_>, Tensor<'_>) {
        let (images, labels) =
            (self.tensor(Layout::Blocked, shape), self.tensor(Layout::Label, Shape { c: 1, ..shape }));
        self.record(Batch {
            raw_images: self.input(Layout::Contiguous, shape).id,
            raw_labels: self.input(Layout::Label, labels.shape).id,
            warps: self.input(Layout::Contiguous, Shape::new(shape.n, 1, 1, Augmentation::LEN)).id,
            images: images.id,
            labels: labels.id,
        });
        (images, labels)
    }
}

impl Operation for Batch {
    fn forward(&self, pass: &mut Lowering) {
        let (images, labels, out) =
            (pass.value(self.raw_images), pass.value(self.raw_labels), pass.create(self.images));
        let warps = pass.training.map(|_| pass.value(self.warps));
        let out_labels = warps.map(|_| pass.fresh(self.labels));
        pass.bind(self.labels, out_labels.unwrap_or(labels));
        pass.emit(call::Warp { images, labels: warps.and(Some(labels)), warps, out, out_labels });
    }

    fn backward(&self, _: &mut Backward) -> Option<()> {
        None
    }
}
