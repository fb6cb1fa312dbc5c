use super::{Backward, Lowering, Operation};
use crate::backend::call::MAX_EXPERTS;
use crate::backend::{Broadcast, Epilogue, Experts, Filter, Geometry, Layout, MAX_DEPTH_TAPS, Moments, call};
use crate::engine::{Tensor, TensorId};

/// A dense convolution, or its transpose.
#[derive(Clone, Debug)]
pub struct Conv {
    pub x: TensorId,
    /// `[experts, out, taps, in]`. A transposed convolution goes from `out` channels to `in`.
    pub kernel: TensorId,
    /// `[N, experts]`. Each sample is convolved with its own mix of the experts.
    pub routing: Option<TensorId>,
    pub bias: Option<TensorId>,
    pub geometry: Geometry,
    pub transposed: bool,
    pub out: TensorId,
}

/// What [`Tensor::conv`] can do beyond a plain convolution.
#[derive(Clone, Copy, Default)]
pub struct ConvOptions<'g> {
    /// `[N, experts]`, for a kernel with several experts.
    pub routing: Option<Tensor<'g>>,
    /// One value for each output channel.
    pub bias: Option<Tensor<'g>>,
    /// Whether to apply the transpose, which a stride makes an enlargement.
    pub transposed: bool,
}

impl<'g> Tensor<'g> {
    /// Convolves a feature map with a kernel shaped as those of [`Scope::kernel`](crate::engine::Scope::kernel).
    pub fn conv(self, kernel: Self, geometry: Geometry, options: ConvOptions<'g>) -> Self {
        let (ConvOptions { routing, bias, transposed }, size) = (options, kernel.shape);
        let (inputs, outputs) = if transposed { (size.c, size.w) } else { (size.w, size.c) };
        self.graph
            .require(self.shape.c == inputs, || format!("a kernel of {inputs} input channels is given {}", self.shape));
        self.graph.require(geometry.tap_count() == size.h, || {
            format!("a kernel of {} taps does not suit {geometry:?}", size.h)
        });
        let most = if routing.is_some() { MAX_EXPERTS } else { 1 };
        self.graph.require(size.n <= most, || {
            format!("{} experts need routing weights, and {MAX_EXPERTS} are the most", size.n)
        });
        let Geometry { size: taps, stride, dilation, .. } = geometry.depth();
        let out = self.similar(geometry.output(self.shape, outputs, transposed));
        let (larger, exists) =
            (out.shape.d.max(self.shape.d), (stride..=MAX_DEPTH_TAPS).contains(&taps) && dilation == 1);
        self.graph.require(exists && [1, 2].contains(&geometry.stride), || {
            format!("there is no convolution of {geometry:?}")
        });
        self.graph.require(larger.is_multiple_of(stride), || format!("{larger} slices cannot be halved"));
        self.graph.record(Conv {
            x: self.expect(Layout::Blocked),
            kernel: kernel.expect(Layout::Contiguous),
            routing: routing.map(|routing| routing.expect_values(self.shape.n * size.n)),
            bias: bias.map(|bias| bias.expect_values(outputs)),
            geometry,
            transposed,
            out: out.id,
        });
        out
    }
}

impl Conv {
    fn filter(&self, pass: &Lowering) -> Filter {
        Filter { weight: pass.value(self.kernel), routing: pass.optional(self.routing) }
    }
}

impl Operation for Conv {
    fn forward(&self, pass: &mut Lowering) {
        let (x, filter, out) = (pass.value(self.x), self.filter(pass), pass.create(self.out));
        let epilogue = Epilogue { broadcast: pass.optional(self.bias).map(Broadcast::Bias), ..Epilogue::NONE };
        pass.emit(call::Conv { x, filter, out, epilogue, geometry: self.geometry, transposed: self.transposed });
    }

    fn backward(&self, pass: &mut Backward) -> Option<()> {
        let (x, dy) = (pass.value(self.x), pass.gradient(self.out)?);
        if let Some(bias) = self.bias {
            let second = pass.fresh(bias);
            pass.contribute(bias, |first| call::ChannelSums::moments(dy, Moments { first, second }));
        }

        // A transposed convolution is the input gradient of a plain one, whose input and output change places.
        let (input, output) = if self.transposed { (dy, x) } else { (x, dy) };
        let (filter @ Filter { weight, routing }, geometry) = (self.filter(pass), self.geometry);
        let d_routing = self.routing.map(|routing| pass.fresh(routing));
        let experts = routing.zip(d_routing).map(|(routing, d_routing)| Experts { weight, routing, d_routing });
        pass.contribute(self.kernel, |d_weight| call::ConvGradient {
            x: input,
            dy: output,
            d_weight,
            experts,
            geometry,
        });
        if let Some((routing, gradient)) = self.routing.zip(d_routing) {
            pass.accumulate(routing, gradient);
        }

        let (epilogue, transposed) = (Epilogue::NONE, !self.transposed);
        pass.contribute(self.x, |out| call::Conv { x: dy, filter, out, epilogue, geometry, transposed });
        Some(())
    }
}
