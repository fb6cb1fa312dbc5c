use super::{Backward, Lowering, Operation};
use crate::backend::{Epilogue, Geometry, Layout, View, call};
use crate::engine::{Tensor, TensorId};

/// A convolution of each channel with its own kernel.
#[derive(Clone, Debug)]
pub struct Depthwise {
    pub x: TensorId,
    /// `[taps, C]`.
    pub kernel: TensorId,
    pub geometry: Geometry,
    pub out: TensorId,
}

impl Tensor<'_> {
    /// Convolves a feature map with a [`Scope::depthwise_kernel`](crate::engine::Scope::depthwise_kernel) of
    /// size 3 or 5.
    pub fn depthwise(self, kernel: Self, geometry: Geometry) -> Self {
        let exists = [3, 5].contains(&geometry.size) && geometry.dilation == 1 && !geometry.is_3d && self.shape.d == 1;
        self.graph.require(exists, || format!("there is no depthwise convolution of {geometry:?} for {}", self.shape));
        let (kernel, out) = (
            kernel.expect_values(geometry.size.pow(2) * self.shape.c),
            self.similar(geometry.output(self.shape, self.shape.c, false)),
        );
        self.graph.record(Depthwise { x: self.expect(Layout::Blocked), kernel, geometry, out: out.id });
        out
    }
}

impl Depthwise {
    fn call(&self, [x, weight, out]: [View; 3], transposed: bool) -> call::Depthwise {
        call::Depthwise { x, weight, out, epilogue: Epilogue::NONE, geometry: self.geometry, transposed }
    }
}

impl Operation for Depthwise {
    fn forward(&self, pass: &mut Lowering) {
        let views = [pass.value(self.x), pass.value(self.kernel), pass.create(self.out)];
        pass.emit(self.call(views, false));
    }

    fn backward(&self, pass: &mut Backward) -> Option<()> {
        let (x, weight, dy) = (pass.value(self.x), pass.value(self.kernel), pass.gradient(self.out)?);
        pass.contribute(self.kernel, |d_weight| call::DepthwiseGradient { x, dy, d_weight, geometry: self.geometry });
        pass.contribute(self.x, |out| self.call([dy, weight, out], true));
        Some(())
    }
}
