use super::{Backward, Lowering, Operation};
use crate::backend::{Layout, Planes, Shape, Unpooling, call};
use crate::engine::{Tensor, TensorId};

/// A feature map's maximum and mean in each of the four [`Planes`], from one read.
#[derive(Clone, Debug)]
pub struct Pool {
    pub x: TensorId,
    /// `[N, 2, 1, C]`, `[N, 2, C, H]`, `[N, 2, C, W]` and `[N, 2, H, W]`, each with the maximum first.
    pub pooled: Planes<TensorId>,
    positions: Planes<TensorId>,
}

/// The shapes of the planes of a feature map of `shape`, with `depth` values for each place.
pub(super) fn plane_shapes(Shape { n, c, h, w, .. }: Shape, depth: usize) -> Planes<Shape> {
    Planes { channels: (1, c), rows: (c, h), columns: (c, w), pixels: (h, w) }.map(|(h, w)| Shape::new(n, depth, h, w))
}

impl Tensor<'_> {
    /// The maximum and mean of a feature map, as in [`Pool`]. On a tie, the first maximum takes the gradient.
    pub fn max_and_mean(self) -> Planes<Self> {
        let pooled = plane_shapes(self.shape, 2).map(|shape| self.dense(shape));
        let positions = plane_shapes(self.shape, 1).map(|shape| self.graph.tensor(Layout::Index, shape).id);
        self.graph.record(Pool { x: self.expect(Layout::Blocked), pooled: pooled.map(|plane| plane.id), positions });
        pooled
    }
}

impl Operation for Pool {
    fn forward(&self, pass: &mut Lowering) {
        let [pooled, positions] = [self.pooled, self.positions].map(|planes| planes.map(|id| pass.create(id)));
        pass.emit(call::Pool { x: pass.value(self.x), pooled, positions });
    }

    fn backward(&self, pass: &mut Backward) -> Option<()> {
        let gradients = self.pooled.map(|id| pass.gradient(id));
        gradients.into_array().into_iter().flatten().next()?;
        let unpooling = Some(Unpooling { gradients, positions: self.positions.map(|id| pass.value(id)) });
        pass.contribute(self.x, |out| call::Combine { terms: Vec::new(), unpooling, out, means: None });
        Some(())
    }
}
