use super::pool::plane_shapes;
use super::{Backward, Lowering, Operation};
use crate::backend::{Layout, Planes, Prologue, Shape, View, call};
use crate::engine::plan::Lifetime;
use crate::engine::{Tensor, TensorId};

/// A feature map times the sum of some planes, each repeated along the axes that it lacks.
#[derive(Clone, Debug)]
pub struct Gate {
    pub x: TensorId,
    /// `[N, C]`, `[N, C, H]`, `[N, C, W]` and `[N, H, W]`, whatever axes of length 1 their shapes have.
    pub planes: Planes<Option<TensorId>>,
    pub out: TensorId,
}

impl Tensor<'_> {
    /// Multiplies a feature map by the sum of the planes that are present.
    pub fn gated(self, planes: Planes<Option<Self>>) -> Self {
        let mut shapes = plane_shapes(self.shape, 1).into_array().into_iter();
        let planes = planes.map(|plane| shapes.next().and_then(|shape| Some(plane?.expect_values(shape.count()))));
        let out = self.similar(self.shape);
        self.graph.record(Gate { x: self.expect(Layout::Blocked), planes, out: out.id });
        out
    }

    /// Multiplies each channel of each sample of a feature map by its own value in `[N, C]`.
    pub fn scaled(self, channels: Self) -> Self {
        self.gated(Planes { channels: Some(channels), ..Planes::default() })
    }
}

impl Gate {
    /// The one plane, if the gate varies by channel alone. As a prologue's scale, it can be fused with another gate.
    fn scale(&self) -> Option<TensorId> {
        self.planes.channels.filter(|_| Planes { channels: None, ..self.planes } == Planes::default())
    }

    fn apply(&self, pass: &Lowering, map: View) -> Vec<Prologue> {
        let gate = self.scale().is_none().then(|| self.planes.map(|plane| pass.optional(plane)));
        vec![Prologue { map, scale: pass.optional(self.scale()), mean_gradient: None, gate }]
    }
}

impl Operation for Gate {
    fn forward(&self, pass: &mut Lowering) {
        let (terms, out) = (self.apply(pass, pass.value(self.x)), pass.create(self.out));
        pass.emit(call::Combine::sum(terms, out));
    }

    fn backward(&self, pass: &mut Backward) -> Option<()> {
        let (x, dy) = (pass.value(self.x), pass.gradient(self.out)?);
        if let Some(scale) = self.scale() {
            pass.contribute(scale, |out| call::Dot {
                x: x.into(),
                other: Some(dy),
                out: out.part(0, Shape::new(x.shape.n, 1, 1, x.shape.c)),
                factor: 1.0,
            });
        } else {
            let out = plane_shapes(x.shape, 1)
                .map(|shape| pass.program.buffer(Layout::Contiguous, shape, Lifetime::Temporary));
            pass.emit(call::GateGradient { dy: dy.into(), x, out });
            for (plane, gradient) in self.planes.into_array().into_iter().zip(out.into_array()) {
                if let Some(plane) = plane {
                    let gradient = gradient.part(0, pass.shape(plane));
                    pass.accumulate(plane, gradient);
                }
            }
        }
        let terms = self.apply(pass, dy);
        pass.contribute(self.x, |out| call::Combine::sum(terms, out));
        Some(())
    }
}
