//! Symbolic tensors. Their methods are in [`super::ops`], each beside the op that it records.

use super::Graph;
use crate::backend::{Layout, Shape};

/// A tensor's index in its [`Graph`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TensorId(pub usize);

/// A value that a graph will compute. It has a shape and no data.
///
/// Shapes that do not fit make [`Graph::finish`] fail, with the name of the layer.
#[derive(Clone, Copy)]
pub struct Tensor<'g> {
    pub(super) graph: &'g Graph,
    /// Names this tensor once the graph is finished.
    pub id: TensorId,
    /// The four axes.
    pub shape: Shape,
    /// Whether it is a feature map or dense.
    pub layout: Layout,
}

impl<'g> Tensor<'g> {
    /// The samples of all ranks together. A choice between ops must rest on this, and never on `shape.n`.
    pub fn whole_batch(self) -> usize {
        self.graph.whole_batch().unwrap_or(self.shape.n)
    }

    pub(super) fn is_map(self) -> bool {
        self.layout == Layout::Blocked
    }

    /// A new tensor of the same kind, for an op to compute.
    pub(super) fn similar(self, shape: Shape) -> Self {
        self.graph.tensor(self.layout, shape)
    }

    /// A new dense tensor, for an op to compute.
    pub(super) fn dense(self, shape: Shape) -> Self {
        self.graph.tensor(Layout::Contiguous, shape)
    }

    pub(super) fn expect(self, layout: Layout) -> TensorId {
        self.graph.require(self.layout == layout, || {
            format!("a tensor of {} is {:?}, and must be {layout:?}", self.shape, self.layout)
        });
        self.id
    }

    /// The id of a dense tensor that must hold `count` values.
    pub(super) fn expect_values(self, count: usize) -> TensorId {
        self.graph
            .require(self.shape.count() == count, || format!("a tensor of {} must have {count} values", self.shape));
        self.expect(Layout::Contiguous)
    }
}
