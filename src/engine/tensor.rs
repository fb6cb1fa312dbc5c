//! Symbolic tensors. Their methods are in [`super::ops`], each beside the op that it records.

use super::Graph;
use crate::backend::{Layout, Shape};

/// A tensor's index in its [`Graph`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TensorId(pub usize);

/// A value that a graph will compute. It has a shape and no data.
///
/// A method that is given shapes which do not fit panics, since that is a fault in the network's code.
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

    #[track_caller]
    pub(super) fn expect(self, layout: Layout) -> TensorId {
        assert_eq!(self.layout, layout, "a tensor of {:?} is of the wrong kind", self.shape);
        self.id
    }

    /// The id of a dense tensor that must hold `count` values.
    #[track_caller]
    pub(super) fn expect_values(self, count: usize) -> TensorId {
        assert_eq!(self.shape.count(), count, "a tensor of {:?} has the wrong size", self.shape);
        self.expect(Layout::Contiguous)
    }
}
