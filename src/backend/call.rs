//! The kernel calls that every backend runs. Each declares all that it reads and writes, and what it writes
//! never overlaps what it reads. An `addend`, where present, is added to the result last. `means`, `[N, C]`,
//! are those of the result over its pixels.

use super::operand::Operand;
use super::{
    Activation, Epilogue, Experts, Filter, FusedOperand, Gating, Geometry, Matrix, Moments, Normalization, Planes,
    Precision, Prologue, Reduction, Resampling, Smoothing, Unpooling, View,
};

macro_rules! calls {
    ($($(#[$doc:meta])* $name:ident {
        reads { $($read:ident: $read_type:ty),* $(,)? }
        writes { $($write:ident: $write_type:ty),* $(,)? }
        $(fuses { $fused:ident: $fused_type:ty })?
        $(with { $($setting:ident: $setting_type:ty),* $(,)? })?
    })*) => {
        $(
            $(#[$doc])*
            #[derive(Clone, Debug, PartialEq)]
            #[allow(missing_docs, reason = "each call's formula explains its fields")]
            pub struct $name {
                $(pub $read: $read_type,)*
                $(pub $write: $write_type,)*
                $(pub $fused: $fused_type,)?
                $($(pub $setting: $setting_type,)*)?
            }

            impl From<$name> for Call {
                fn from(call: $name) -> Self {
                    Self::$name(Box::new(call))
                }
            }
        )*

        /// Any kernel call.
        #[derive(Clone, Debug, PartialEq)]
        pub enum Call {
            $($(#[$doc])* $name(Box<$name>),)*
        }

        impl Call {
            /// The kind of call.
            pub fn name(&self) -> &'static str {
                match self {
                    $(Self::$name(_) => stringify!($name),)*
                }
            }

            /// The views that the call reads, and those that it writes.
            pub fn views_mut(&mut self) -> (Vec<&mut View>, Vec<&mut View>) {
                let (mut reads, mut writes) = (Vec::new(), Vec::new());
                match self {
                    $(Self::$name(call) => {
                        $(call.$read.views(&mut reads, &mut writes);)*
                        $(call.$write.views(&mut writes, &mut Vec::new());)*
                        $(call.$fused.views(&mut reads, &mut writes);)?
                    })*
                }
                (reads, writes)
            }
        }
    };
}

/// The most channels that a [`ChannelMix`] takes or gives.
pub const MAX_MIXED_CHANNELS: usize = 4;
/// The most terms in a [`Combine`].
pub const MAX_TERMS: usize = 2;
/// The most experts in a dynamic kernel.
pub const MAX_EXPERTS: usize = 8;
/// The side of a [`PlaneConv`] kernel.
pub const PLANE_KERNEL: usize = 7;
/// Keeps the Dice loss finite for a class that is absent.
pub const DICE_EPSILON: f64 = 1e-5;
/// [`LossSums`] for each class: cross-entropy, probability × truth, probability, truth, and pixels counted.
pub const LOSS_SUMS: usize = 5;
/// Adam's decay rates and epsilon, which are PyTorch's defaults.
pub const ADAM: (f64, f64, f64) = (0.9, 0.999, 1e-8);
/// The decay of Muon's velocity.
pub const MUON_MOMENTUM: f64 = 0.95;
/// Added to a matrix's length before Muon divides by it.
pub const MUON_EPSILON: f64 = 1e-12;
/// The memory bandwidth that an H100 80GB was measured to reach.
pub const H100_BYTES_PER_SECOND: f64 = 3.0e12;
/// The bf16 tensor-core rate that it was measured to reach.
pub const H100_FLOPS: f64 = 798e12;

calls! {
    /// Turns dense images into a feature map. `warps` holds an [`Augmentation`](super::Augmentation) for each sample, under
    /// which images are sampled bilinearly and labels from the nearest pixel.
    Warp {
        reads { images: View, labels: Option<View>, warps: Option<View> }
        writes { out: View, out_labels: Option<View> }
    }

    /// Turns a feature map into a dense tensor.
    Unblock {
        reads { x: View }
        writes { out: View }
    }

    /// A convolution. When `transposed`, it is that convolution's adjoint, from the filter's `out` channels to its `in`.
    Conv {
        reads { x: View, filter: Filter }
        writes { out: View }
        fuses { epilogue: Epilogue }
        with { geometry: Geometry, transposed: bool }
    }

    /// The gradient of a [`Conv`]'s filter.
    ConvGradient {
        reads { x: View, dy: View }
        writes { d_weight: View }
        fuses { experts: Option<Experts> }
        with { geometry: Geometry }
    }

    /// Convolves each channel with its own kernel. `weight` is `[taps, C]`, and the rest is as in [`Conv`].
    Depthwise {
        reads { x: View, weight: View }
        writes { out: View }
        fuses { epilogue: Epilogue<Normalization> }
        with { geometry: Geometry, transposed: bool }
    }

    /// The gradient of a [`Depthwise`] weight.
    DepthwiseGradient {
        reads { x: View, dy: View }
        writes { d_weight: View }
        with { geometry: Geometry }
    }

    /// For each channel, Σ dz and Σ dz·x̂, where x̂ is the standardized `x` and dz is `dy` taken back through the
    /// activation. These are the gradients of a [`Norm`]'s bias and weight. With `dy = x` alone, they are moments.
    ChannelSums {
        reads { x: View, dy: View, norm: Option<Normalization> }
        writes { sums: Moments }
        with { activation: Activation }
    }

    /// `activation(norm(x))`. `observed` gets the batch's mean and unbiased variance.
    Norm {
        reads { x: View, norm: Option<Normalization>, addend: Option<View> }
        writes { out: View, observed: Option<Moments>, means: Option<View> }
        with { activation: Activation }
    }

    /// The gradient of a [`Norm`]'s input. `sums` are its [`ChannelSums`], and come with `norm`.
    NormGradient {
        reads { x: View, dy: View, norm: Option<Normalization>, sums: Option<Moments> }
        writes { out: View }
        with { activation: Activation }
    }

    /// The moments of `x` as its `sums`, and then the [`Norm`] by them.
    BatchNorm {
        reads { x: View, weight: View, bias: View, addend: Option<View> }
        writes { out: View, sums: Moments, observed: Option<Moments>, means: Option<View> }
        with { epsilon: f64, activation: Activation }
    }

    /// [`ChannelSums`], and then the [`NormGradient`] from them.
    BatchNormGradient {
        reads { x: View, dy: FusedOperand, norm: Normalization }
        writes { out: View, sums: Moments }
        with { activation: Activation }
    }

    /// Halves or doubles a feature map. A max pooling's `indices`, `[N, C / 8, H, W]` as the result, hold two bits for
    /// each channel of a block: which of the 2×2 pixels was taken, in reading order.
    Resample {
        reads { x: View }
        writes { out: View, indices: Option<View> }
        with { mode: Resampling }
    }

    /// The gradient of a [`Resample`]. Only max pooling has `indices`.
    ResampleGradient {
        reads { indices: Option<View>, dy: View, addend: Option<View> }
        writes { out: View }
        with { mode: Resampling }
    }

    /// Pools each pair of a volume's slices, by their maximum or their mean. On a tie, the first takes the gradient.
    PoolDepth {
        reads { x: View }
        writes { out: View }
        with { mode: Resampling }
    }

    /// The gradient of a [`PoolDepth`]. Only that of a maximum has `x`.
    PoolDepthGradient {
        reads { x: Option<View>, dy: View }
        writes { out: View }
    }

    /// Each plane's maximum and mean, `[N, 2, ..]`, and the first position of the maximum along the pooled axes.
    Pool {
        reads { x: View }
        writes { pooled: Planes<View>, positions: Planes<View> }
    }

    /// The sum of up to [`MAX_TERMS`] terms and of `unpooling`. With nothing to add, it writes zeros.
    /// It has no `means` beside an `unpooling`.
    Combine {
        reads { terms: Vec<Prologue>, unpooling: Option<Unpooling> }
        writes { out: View, means: Option<View> }
    }

    /// `[N, C]`: `factor` times the sum over pixels of `x * other`.
    Dot {
        reads { x: Prologue, other: Option<View> }
        writes { out: View }
        with { factor: f64 }
    }

    /// The gradients of a gate's planes: `dy * x`, summed over the axes that each plane lacks.
    GateGradient {
        reads { dy: Prologue, x: View }
        writes { out: Planes<View> }
    }

    /// `a · b + bias`, times the slope of `slope_at`'s activation at its values. `row_sums` are those of `a`.
    Matmul {
        reads { a: Matrix, b: Matrix, bias: Option<View>, slope_at: Option<Matrix> }
        writes { out: View, row_sums: Option<View>, gating: Option<Gating> }
    }

    /// Mixes the few channels of a dense tensor: `out[n, i] = constant + Σ weights[i][j] * x[n, j]`.
    ChannelMix {
        reads { x: Option<View>, addend: Option<View> }
        writes { out: View }
        with { weights: [[f64; MAX_MIXED_CHANNELS]; MAX_MIXED_CHANNELS], constant: f64 }
    }

    /// Softmax across the channels of a dense tensor.
    Softmax {
        reads { x: View }
        writes { out: View }
    }

    /// The gradient of a [`Softmax`] whose result was `y`.
    SoftmaxGradient {
        reads { y: View, dy: View }
        writes { out: View }
    }

    /// A same-size convolution of dense planes from two channels to one, or its adjoint. `weight` is `[2, 7, 7]`.
    /// The planes are cut into parts of the size `part`, one for each slice of a volume, and each is convolved alone.
    PlaneConv {
        reads { x: View, weight: View }
        writes { out: View, gating: Option<Gating> }
        with { part: [usize; 2], transposed: bool }
    }

    /// The gradient of a [`PlaneConv`] weight.
    PlaneConvGradient {
        reads { x: View, dy: View }
        writes { d_weight: View }
        with { part: [usize; 2] }
    }

    /// [`ChannelSums`] for an [`Activate`]. `d_scale` is the gradient of its scale.
    ActivateSums {
        reads { x: View, dy: View, norm: Option<Normalization>, scale: Option<View> }
        writes { sums: Moments, d_scale: Option<View> }
        with { activation: Activation }
    }

    /// [`Norm`] for a dense tensor, all of which is one channel: `scale * activation(norm(x))`.
    Activate {
        reads { x: View, norm: Option<Normalization>, scale: Option<View> }
        writes { out: View, observed: Option<Moments> }
        with { activation: Activation }
    }

    /// [`NormGradient`] for an [`Activate`].
    ActivateGradient {
        reads { x: View, dy: View, norm: Option<Normalization>, scale: Option<View>, sums: Option<Moments> }
        writes { out: View }
        with { activation: Activation }
    }

    /// The [`LOSS_SUMS`] of each class. Labels are read with the strides that bring them to the logits' size.
    LossSums {
        reads { logits: View, labels: View }
        writes { sums: View }
    }

    /// `bce_weight * cross-entropy + 1 - mean Dice`.
    LossValue {
        reads { sums: View, addend: Option<View> }
        writes { out: View }
        with { bce_weight: f64 }
    }

    /// The gradient of the logits, where `dy` is that of the [`LossValue`].
    LossGradient {
        reads { logits: View, labels: View, sums: View, dy: View }
        writes { out: View }
        with { bce_weight: f64 }
    }

    /// Sums dense tensors over all ranks: each of `parts` into its place in `sums`, or with no parts, `sums` in place.
    /// Only the backend of a [`Collective`](super::Collective) runs it.
    AllReduce {
        reads { parts: Vec<View> }
        writes { sums: Vec<View> }
    }

    /// Sets `finite` to 1 and counts the step if the loss, gradients and statistics are all finite, else to 0.
    FiniteCheck {
        reads { loss: View, gradients: View, observed: View }
        writes { finite: View, steps: View }
    }

    /// Updates weights and moments in place, if the step is `finite`. The decay is L2, or AdamW's if `decoupled`.
    Adam {
        reads { gradients: View, rate: View, finite: View, steps: View }
        writes { weights: View, moments: Moments }
        with { weight_decay: f64, decoupled: bool }
    }

    /// Moves the `velocity` of matrices `[N, 1, rows, columns]` toward their gradients, in place. `out` is Nesterov's
    /// direction for each, at unit length, with rows as channels and columns as pixels unless `transposed`. If the step
    /// is not `finite`, the velocity stays and `out` is zero.
    Momentum {
        reads { gradients: View, finite: View }
        writes { velocity: View, out: View }
        with { transposed: bool }
    }

    /// `coefficients · (I, x, squared)`, for square matrices `[N, side, 1, side]`.
    Polynomial {
        reads { x: View, squared: View }
        writes { out: View }
        with { coefficients: [f64; 3] }
    }

    /// Takes `rate * scale * x` from `weights`, in place, if the step is `finite`. `x` is laid out as in [`Momentum`].
    MuonUpdate {
        reads { x: View, rate: View, finite: View }
        writes { weights: View }
        with { scale: f64, transposed: bool }
    }

    /// Moves a `running` average toward `observed`, if the step is `finite`.
    UpdateRunning {
        reads { observed: View, finite: View, steps: View }
        writes { running: View }
        with { smoothing: Smoothing }
    }
}

impl Adam {
    /// The decay that is added to the gradient, and the decay that is applied to the weight.
    pub fn decays(&self) -> [f64; 2] {
        if self.decoupled { [0.0, self.weight_decay] } else { [self.weight_decay, 0.0] }
    }
}

impl AllReduce {
    /// Each tensor of this rank, and where its sum goes.
    pub fn pairs(&self) -> impl Iterator<Item = (View, View)> {
        self.sums.iter().enumerate().map(|(index, &sum)| (self.parts.get(index).copied().unwrap_or(sum), sum))
    }
}

impl Conv {
    /// A convolution with nothing before or after it.
    pub fn plain([x, weight, out]: [View; 3], geometry: Geometry, transposed: bool) -> Self {
        Self { x, filter: Filter { weight, routing: None }, out, epilogue: Epilogue::NONE, geometry, transposed }
    }

    /// How many different kernels the samples get: one, or one each.
    pub fn kernels(&self) -> usize {
        if self.filter.routing.is_some() { self.x.shape.n } else { self.filter.weight.shape.n }
    }
}

impl ConvGradient {
    /// As [`Conv::kernels`].
    pub fn kernels(&self) -> usize {
        if self.experts.is_some() { self.x.shape.n } else { self.d_weight.shape.n }
    }
}

impl BatchNorm {
    /// Whether reading a map twice costs less than handing its sums from one kernel to the next. On a GPU, one block
    /// then takes all pixels of its channels, 256 of a sample at a time.
    pub fn is_small(shape: super::Shape) -> bool {
        shape.n * shape.area().div_ceil(256) <= 8
    }

    /// The second of the two calls that this stands for.
    pub fn norm(&self) -> Norm {
        let Self { x, weight, bias, addend, out, sums, observed, means, epsilon, activation } = *self;
        let norm = Normalization { weight, bias, moments: sums, count: Some(x.shape.n * x.shape.area()), epsilon };
        Norm { x, norm: Some(norm), addend, out, observed, means, activation }
    }
}

impl ChannelSums {
    /// The sums of the values of `x` and of their squares.
    pub fn moments(x: View, sums: Moments) -> Self {
        Self { x, dy: x, norm: None, sums, activation: Activation::Identity }
    }

    /// Whether it is [`ChannelSums::moments`].
    pub fn takes_moments(&self) -> bool {
        *self == Self::moments(self.x, self.sums)
    }
}

impl Combine {
    /// Just the sum of `terms`.
    pub fn sum(terms: Vec<Prologue>, out: View) -> Self {
        Self { terms, unpooling: None, out, means: None }
    }
}

impl Dot {
    /// The means of a feature map over its pixels.
    pub fn means(map: View, out: View) -> Self {
        Self { x: map.into(), other: None, out, factor: map.shape.mean_factor() }
    }
}

impl Matmul {
    /// Just `a · b`.
    pub fn plain(a: Matrix, b: Matrix, out: View) -> Self {
        Self { a, b, bias: None, slope_at: None, out, row_sums: None, gating: None }
    }
}

impl ChannelMix {
    /// Fills `out` with 1.
    pub fn ones(out: View) -> Self {
        Self { x: None, addend: None, out, weights: [[0.0; MAX_MIXED_CHANNELS]; MAX_MIXED_CHANNELS], constant: 1.0 }
    }

    /// `x + addend`, or a copy of `x`.
    pub fn sum(x: View, addend: Option<View>, out: View) -> Self {
        let flat = |view: View| view.part(0, super::Shape::new(out.shape.n, 1, 1, view.shape.count() / out.shape.n));
        let mut weights = [[0.0; MAX_MIXED_CHANNELS]; MAX_MIXED_CHANNELS];
        weights[0][0] = 1.0;
        Self { x: Some(flat(x)), addend: addend.map(flat), out: flat(out), weights, constant: 0.0 }
    }
}

impl Call {
    /// Everything that the call reads, apart from what it updates in place.
    pub fn reads(&self) -> Vec<View> {
        self.clone().views_mut().0.into_iter().map(|view| *view).collect()
    }

    /// Everything that the call writes.
    pub fn writes(&self) -> Vec<View> {
        self.clone().views_mut().1.into_iter().map(|view| *view).collect()
    }

    /// Those of [`Call::writes`] that the call updates in place.
    pub fn updates(&self) -> Vec<View> {
        match self {
            Self::AllReduce(call) if call.parts.is_empty() => call.sums.clone(),
            Self::FiniteCheck(call) => vec![call.steps],
            Self::Momentum(call) => vec![call.velocity],
            Self::Adam(_) | Self::MuonUpdate(_) | Self::UpdateRunning(_) => self.writes(),
            _ => Vec::new(),
        }
    }

    /// For a convolution: its result, and the place for a reduction of that.
    pub fn reduction_mut(&mut self) -> Option<(View, &mut Option<Reduction>)> {
        match self {
            Self::Conv(call) => Some((call.out, &mut call.epilogue.reduction)),
            Self::Depthwise(call) => Some((call.out, &mut call.epilogue.reduction)),
            _ => None,
        }
    }

    /// The call, giving also the `means` of the feature map that it writes, if it can.
    pub fn with_means(mut self, means: View) -> Option<Self> {
        let is_free = match &mut self {
            Self::Norm(call) => call.means.replace(means).is_none(),
            Self::BatchNorm(call) => call.means.replace(means).is_none(),
            Self::Combine(call) => call.means.replace(means).is_none() && call.unpooling.is_none(),
            other => other.reduction_mut()?.1.replace(Reduction::Means(means)).is_none(),
        };
        is_free.then_some(self)
    }

    /// For a call that gives the means of the feature map that it writes: that map, and its means.
    pub fn means(&self) -> Option<(View, View)> {
        match self {
            Self::Conv(call) => Some((call.out, call.epilogue.means()?)),
            Self::Depthwise(call) => Some((call.out, call.epilogue.means()?)),
            Self::Norm(call) => Some((call.out, call.means?)),
            Self::BatchNorm(call) => Some((call.out, call.means?)),
            Self::Combine(call) => Some((call.out, call.means?)),
            _ => None,
        }
    }

    /// For a call that could give the sigmoid of the dense tensor that it writes: that tensor, and the place for it.
    pub fn gating_mut(&mut self) -> Option<(View, &mut Option<Gating>)> {
        match self {
            Self::Matmul(call) => Some((call.out, &mut call.gating)),
            Self::PlaneConv(call) if !call.transposed => Some((call.out, &mut call.gating)),
            _ => None,
        }
    }

    /// The bytes that the call must move: each operand once, and twice what it updates in place or must sum before it
    /// can write anything. For a call that skips steps, it is the mean.
    pub fn bytes(&self, precision: Precision) -> usize {
        let mut views = self.reads();
        views.dedup();
        views.extend(self.writes().into_iter().chain(self.updates()));
        match self {
            Self::BatchNorm(call) => views.push(call.x),
            Self::BatchNormGradient(call) => {
                views.extend([call.x, call.dy.map].into_iter().chain(call.dy.indices).chain(call.dy.addend))
            }
            _ => {}
        }
        let every = if let Self::UpdateRunning(call) = self { call.smoothing.every } else { 1 };
        views.into_iter().map(|view| view.stored_len() * precision.bytes(view.layout)).sum::<usize>() / every
    }

    /// The least time that the call can take on an H100, by its bytes or by its arithmetic.
    pub fn floor_seconds(&self) -> f64 {
        self.floor_for(self.bytes(Precision::GPU))
    }

    /// The same, if it moves this many `bytes`.
    pub fn floor_for(&self, bytes: usize) -> f64 {
        f64::max(bytes as f64 / H100_BYTES_PER_SECOND, self.flops() as f64 / H100_FLOPS)
    }

    /// Floating-point operations in convolutions and matrix products, counting a multiply-add as two.
    pub fn flops(&self) -> usize {
        let per_pixel = |weight: View, map: View| weight.sample_len() * map.shape.n * map.shape.area();
        2 * match self {
            Self::Conv(c) => per_pixel(c.filter.weight, if c.transposed { c.x } else { c.out }),
            Self::Depthwise(c) => per_pixel(c.weight, if c.transposed { c.x } else { c.out }),
            Self::PlaneConv(c) => per_pixel(c.weight, c.out),
            Self::ConvGradient(c) => per_pixel(c.d_weight, c.dy),
            Self::DepthwiseGradient(c) => per_pixel(c.d_weight, c.dy),
            Self::PlaneConvGradient(c) => per_pixel(c.d_weight, c.dy),
            Self::Matmul(c) => c.out.shape.count() * c.a.size()[1],
            _ => 0,
        }
    }
}
