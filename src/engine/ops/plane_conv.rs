use super::{Backward, Lowering, Operation};
use crate::backend::call::{self, PLANE_KERNEL};
use crate::backend::{Layout, Shape};
use crate::engine::{Init, Scope, Tensor, TensorId};

/// A same-size 7×7 convolution from a dense `[N, 2, H, W]` plane to `[N, 1, H, W]`, without bias.
#[derive(Clone, Debug)]
pub struct PlaneConv {
    pub x: TensorId,
    /// `[1, 2, 7, 7]` in a checkpoint, in the same order.
    pub kernel: TensorId,
    /// The size of the parts of the plane that are convolved alone.
    pub part: [usize; 2],
    pub out: TensorId,
}

impl<'g> Tensor<'g> {
    /// Convolves a plane from [`Tensor::max_and_mean`] with the `weight` of `scope`.
    pub fn plane_conv(self, scope: &Scope<'g>) -> Self {
        self.plane_conv_in_parts(scope, [1, 1])
    }

    /// The same for a plane that a volume's slices cut into this many `parts` down and across. No tap leaves its part.
    pub fn plane_conv_in_parts(self, scope: &Scope<'g>, parts: [usize; 2]) -> Self {
        let part = [self.shape.h / parts[0].max(1), self.shape.w / parts[1].max(1)];
        let is_even = part[0] * part[1] * parts[0] * parts[1] == self.shape.area();
        self.graph.require(is_even, || format!("planes of {} cannot be cut into {parts:?} parts", self.shape));
        self.graph.require(self.shape.c == 2, || format!("planes of {} must have a maximum and a mean", self.shape));
        let kernel =
            scope.parameter("weight", &[1, 2, PLANE_KERNEL, PLANE_KERNEL], Init::FanIn(2 * PLANE_KERNEL.pow(2)));
        let out = self.dense(Shape { c: 1, ..self.shape });
        self.graph.record(PlaneConv { x: self.expect(Layout::Contiguous), kernel: kernel.id, part, out: out.id });
        out
    }
}

impl Operation for PlaneConv {
    fn forward(&self, pass: &mut Lowering) {
        let (x, weight, out) = (pass.value(self.x), pass.value(self.kernel), pass.create(self.out));
        pass.emit(call::PlaneConv { x, weight, out, gating: None, part: self.part, transposed: false });
    }

    fn backward(&self, pass: &mut Backward) -> Option<()> {
        let (x, weight, dy) = (pass.value(self.x), pass.value(self.kernel), pass.gradient(self.out)?);
        pass.contribute(self.kernel, |d_weight| call::PlaneConvGradient { x, dy, d_weight, part: self.part });
        pass.contribute(self.x, |out| call::PlaneConv {
            x: dy,
            weight,
            out,
            gating: None,
            part: self.part,
            transposed: true,
        });
        Some(())
    }
}
