//! What is fused into a convolution: the mixing of its filter before the product, and the epilogue after it.

use super::operand::{Operand, Views, operand};
use super::{Activation, Moments, Normalization, View};

/// A convolution's kernels, which are mixed as they are read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Filter {
    /// `[kernels, out, taps, in]`. With routing, the kernels are experts. Without, there is one for all samples, or one
    /// for each.
    pub weight: View,
    /// `[N, experts]`: how much of each expert a sample takes.
    pub routing: Option<View>,
}
operand!(Filter: weight, routing);

/// What a dynamic convolution adds to the gradient of its weight.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Experts {
    /// As in the [`Filter`].
    pub weight: View,
    /// As in the [`Filter`].
    pub routing: View,
    /// Gets the gradient of the routing weights.
    pub d_routing: View,
}
operand!(Experts: weight, routing => d_routing);

/// What becomes of a convolution's sums: `activation(broadcast(sums) + addend)` is stored, and reduced.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Epilogue<B = Broadcast> {
    /// A depthwise convolution takes only a norm here.
    pub broadcast: Option<B>,
    /// A feature map.
    pub addend: Option<View>,
    /// Applied last.
    pub activation: Option<Rectifier>,
    /// Of the result, before it is rounded.
    pub reduction: Option<Reduction>,
}
operand!(Epilogue<B>: broadcast, addend => reduction);

impl<B> Epilogue<B> {
    /// Stores the sums as they are.
    pub const NONE: Self = Self { broadcast: None, addend: None, activation: None, reduction: None };

    /// The activation, which is the identity if there is none.
    pub fn activation(&self) -> Activation {
        self.activation.map_or(Activation::Identity, |rectifier| match rectifier {
            Rectifier::Relu => Activation::Relu,
            Rectifier::Silu => Activation::Silu,
        })
    }

    /// The reduction, if it gives moments.
    pub fn moments(&self) -> Option<Moments> {
        if let Some(Reduction::Moments(moments)) = self.reduction { Some(moments) } else { None }
    }

    /// The reduction, if it gives means.
    pub fn means(&self) -> Option<View> {
        if let Some(Reduction::Means(means)) = self.reduction { Some(means) } else { None }
    }
}

impl Epilogue {
    /// The broadcast, if it is a bias.
    pub fn bias(&self) -> Option<View> {
        if let Some(Broadcast::Bias(bias)) = self.broadcast { Some(bias) } else { None }
    }

    /// The broadcast, if it is a norm.
    pub fn norm(&self) -> Option<Normalization> {
        if let Some(Broadcast::Norm(norm)) = self.broadcast { Some(norm) } else { None }
    }

    /// The broadcast, if it is a mean's gradient.
    pub fn mean_gradient(&self) -> Option<View> {
        if let Some(Broadcast::MeanGradient(gradient)) = self.broadcast { Some(gradient) } else { None }
    }
}

/// What an [`Epilogue`] applies to all pixels of a channel alike.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(clippy::large_enum_variant, reason = "operands are `Copy`, and a call is boxed as a whole")]
pub enum Broadcast {
    /// `[C]`, added.
    Bias(View),
    /// In inference, where a batch norm is a fixed scale and shift.
    Norm(Normalization),
    /// `[N, C]`, divided by the pixels and added, as in a [`Prologue`](super::Prologue).
    MeanGradient(View),
}
operand!(Broadcast = Bias | Norm | MeanGradient);

/// An activation that keeps zero at zero, and so a feature map's padding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rectifier {
    /// [`Activation::Relu`].
    Relu,
    /// [`Activation::Silu`].
    Silu,
}

/// A second result of an [`Epilogue`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reduction {
    /// Each channel's sum and sum of squares over the batch, for a batch norm.
    Moments(Moments),
    /// `[N, C]`: the means over the pixels.
    Means(View),
}
operand!(Reduction = Moments | Means);
