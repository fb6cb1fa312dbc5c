//! The compound operands of kernel calls.

use super::{Shape, View};

pub(crate) type Views<'a> = Vec<&'a mut View>;

/// Anything in a call that names memory.
pub(crate) trait Operand {
    /// Lists its views. One that is fused into a call may have results of its own, which go to `outputs`.
    fn views<'a>(&'a mut self, found: &mut Views<'a>, outputs: &mut Views<'a>);
}

impl Operand for View {
    fn views<'a>(&'a mut self, found: &mut Views<'a>, _: &mut Views<'a>) {
        found.push(self);
    }
}

impl<T: Operand> Operand for Option<T> {
    fn views<'a>(&'a mut self, found: &mut Views<'a>, outputs: &mut Views<'a>) {
        self.iter_mut().for_each(|operand| operand.views(found, outputs));
    }
}

impl<T: Operand> Operand for Vec<T> {
    fn views<'a>(&'a mut self, found: &mut Views<'a>, outputs: &mut Views<'a>) {
        self.iter_mut().for_each(|operand| operand.views(found, outputs));
    }
}

macro_rules! operand {
    ($type:ident $(<$item:ident>)?: $($field:ident),+ $(=> $output:ident)?) => {
        impl$(<$item: Operand>)? Operand for $type$(<$item>)? {
            fn views<'a>(&'a mut self, found: &mut Views<'a>, outputs: &mut Views<'a>) {
                $(self.$field.views(found, outputs);)+
                $(self.$output.views(outputs, &mut Vec::new());)?
            }
        }
    };
    ($type:ident = $($variant:ident)|+) => {
        impl Operand for $type {
            fn views<'a>(&'a mut self, found: &mut Views<'a>, outputs: &mut Views<'a>) {
                match self {
                    $(Self::$variant(operand) => operand.views(found, outputs),)+
                }
            }
        }
    };
}
pub(super) use operand;

/// A pointwise function.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Activation {
    /// `x`
    #[default]
    Identity,
    /// `max(x, 0)`
    Relu,
    /// `1 / (1 + exp(-x))`
    Sigmoid,
    /// `x * sigmoid(x)`
    Silu,
}

/// A change of size by a factor of two.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Resampling {
    /// The largest of each 2×2 pixels. On a tie, the first takes the gradient.
    #[default]
    MaxPool,
    /// The mean of each 2×2 pixels.
    AveragePool,
    /// Bilinear enlargement between pixel centres.
    Bilinear,
}

/// How a running average follows its values. Step `t` has the momentum `pace / t`, but at least `least` and at most 1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Smoothing {
    /// With 1, and no least momentum, all steps count alike.
    pub pace: usize,
    /// What the momentum settles at.
    pub least: f64,
    /// After the first `pace` steps, only the multiples of this count.
    pub every: usize,
}

/// Two numbers for each channel: sums of values and of squares, or a mean and a variance.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Moments {
    /// The sum, or the mean.
    pub first: View,
    /// The sum of squares or of products, or the variance.
    pub second: View,
}
operand!(Moments: first, second);

/// Batch norm: `(x - mean) / sqrt(variance + epsilon) * weight + bias`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Normalization {
    /// The scale of each channel.
    pub weight: View,
    /// The shift of each channel.
    pub bias: View,
    /// The batch's sums, or the running mean and variance.
    pub moments: Moments,
    /// How many values each sum took, or `None` for running statistics.
    pub count: Option<usize>,
    /// Added to the variance.
    pub epsilon: f64,
}
operand!(Normalization: weight, bias, moments);

/// One value for each way of looking at a `[C, H, W]` sample with some axes pooled away.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Planes<T> {
    /// Over `[C]`.
    pub channels: T,
    /// Over `[C, H]`.
    pub rows: T,
    /// Over `[C, W]`.
    pub columns: T,
    /// Over `[H, W]`.
    pub pixels: T,
}
operand!(Planes<T>: channels, rows, columns, pixels);

impl<T> Planes<T> {
    /// Applies `f` to each plane, in the order of the fields.
    pub fn map<U>(self, f: impl FnMut(T) -> U) -> Planes<U> {
        let [channels, rows, columns, pixels] = self.into_array().map(f);
        Planes { channels, rows, columns, pixels }
    }

    /// The planes in the order of the fields.
    pub fn into_array(self) -> [T; 4] {
        [self.channels, self.rows, self.columns, self.pixels]
    }
}

/// A feature map that is worked out as it is read: `(map * scale + mean_gradient / (H * W)) * gate`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Prologue {
    /// The stored map.
    pub map: View,
    /// `[N, C]`.
    pub scale: Option<View>,
    /// `[N, C]`: the gradient of the map's mean over its pixels.
    pub mean_gradient: Option<View>,
    /// The sum of the planes that are present, each repeated along the axes that it lacks.
    pub gate: Option<Planes<Option<View>>>,
}
operand!(Prologue: map, scale, mean_gradient, gate);

impl From<View> for Prologue {
    fn from(map: View) -> Self {
        Self { map, scale: None, mean_gradient: None, gate: None }
    }
}

impl Prologue {
    /// Whether it is just its map.
    pub fn is_plain(self) -> bool {
        self == self.map.into()
    }
}

/// A sum of feature maps that no gate multiplies: `map * scale + mean_gradient / (H * W) + addend`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FusedOperand {
    /// The stored map, which may be smaller than the sum: see [`Expansion`].
    pub map: View,
    /// Those of a max pooling, if `map` is the gradient of its result.
    pub indices: Option<View>,
    /// As in a [`Prologue`].
    pub scale: Option<View>,
    /// As in a [`Prologue`].
    pub mean_gradient: Option<View>,
    /// Another map.
    pub addend: Option<View>,
}
operand!(FusedOperand: map, indices, scale, mean_gradient, addend);

impl From<View> for FusedOperand {
    fn from(map: View) -> Self {
        Self { map, indices: None, scale: None, mean_gradient: None, addend: None }
    }
}

impl FusedOperand {
    /// The sum of `terms`, if a fused operand can say that.
    pub fn of(terms: &[Prologue]) -> Option<Self> {
        let (term, addend) = match *terms {
            [term] => (term, None),
            [term, plain] | [plain, term] if plain.is_plain() => (term, Some(plain.map)),
            _ => return None,
        };
        let Prologue { map, scale, mean_gradient, gate } = term;
        gate.is_none().then_some(Self { map, indices: None, scale, mean_gradient, addend })
    }

    /// How the stored map covers a sum of `shape`.
    pub fn expansion(self, shape: Shape) -> Expansion {
        match self.indices {
            Some(_) => Expansion::Unpooled,
            None if self.map.shape.c < shape.c => Expansion::Broadcast,
            None => Expansion::None,
        }
    }
}

/// How a [`FusedOperand`]'s stored map covers it. Only one with no expansion has a mean gradient.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Expansion {
    /// Value for value.
    None,
    /// Its one channel stands for all, times a scale that is one row for all samples. That is the gradient of a 1×1
    /// convolution to one channel.
    Broadcast,
    /// Each value goes to the maximum of its 2×2 pixels, with no scale.
    Unpooled,
}

/// A second result of a call: `factor * sigmoid` of the first.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gating {
    /// As many values as the first has.
    pub out: View,
    /// A constant.
    pub factor: f64,
}
operand!(Gating: out);

/// The gradient of [`Pool`](super::call::Pool), sent back to the pixels that were pooled.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Unpooling {
    /// Of each plane's maximum and mean.
    pub gradients: Planes<Option<View>>,
    /// Where the maxima were.
    pub positions: Planes<View>,
}
operand!(Unpooling: gradients, positions);

/// A dense tensor read as a matrix, whose columns are its last axis.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Matrix {
    /// The values.
    pub view: View,
    /// Whether rows and columns change places.
    pub transposed: bool,
    /// Applied to each value as it is read.
    pub activation: Activation,
}
operand!(Matrix: view);

impl From<View> for Matrix {
    fn from(view: View) -> Self {
        Self { view, transposed: false, activation: Activation::Identity }
    }
}

impl Matrix {
    /// The transpose.
    pub fn t(self) -> Self {
        Self { transposed: !self.transposed, ..self }
    }

    /// Rows and columns.
    pub fn size(self) -> [usize; 2] {
        let (rows, columns) = (self.view.shape.rows(), self.view.shape.w);
        if self.transposed { [columns, rows] } else { [rows, columns] }
    }

    /// Elements from one row to the next, and from one column to the next.
    pub fn strides(self) -> [usize; 2] {
        if self.transposed { [1, self.view.shape.w] } else { [self.view.shape.w, 1] }
    }
}
