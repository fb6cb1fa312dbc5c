//! EfficientNet as an encoder, cut inside the first block of stage 6. Parameter names follow timm.

use serde::{Deserialize, Serialize};

use super::layers::conv;
use crate::backend::{Activation, Geometry};
use crate::engine::ops::{BATCH_NORM_EPSILON, BatchNorm};
use crate::engine::{Init, Scope, Tensor};

/// Kernel size, stride, channels and repeats of B0's first five stages.
const STAGES: [[usize; 4]; 5] = [[3, 1, 16, 1], [3, 2, 24, 2], [5, 2, 40, 2], [3, 2, 80, 3], [5, 1, 112, 3]];
/// Width and depth of B0 to B7, in tenths.
const SCALES: [[usize; 2]; 8] = [[10, 10], [10, 11], [11, 12], [12, 14], [14, 18], [16, 22], [18, 26], [20, 31]];
const EXPANSION: usize = 6;
const TENSORFLOW_EPSILON: f64 = 1e-3;

/// The settings of the encoder.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EfficientNet {
    /// 0 for B0, up to 7 for B7.
    pub variant: usize,
    /// Whether to pad and normalize as TensorFlow does, which timm's `tf_` weights need.
    pub tensorflow: bool,
}

impl EfficientNet {
    /// The number of variants.
    pub const VARIANTS: usize = SCALES.len();

    /// The expansions that open stages 2, 3, 4 and 6: at 1/2, 1/4, 1/8 and 1/16 of the input.
    pub fn features<'g>(&self, net: &Scope<'g>, image: Tensor<'g>) -> Vec<Tensor<'g>> {
        let stem = conv(&net.at("conv_stem"), image, self.channels(32), self.geometry(3, 2));
        let (mut x, mut features) = (self.norm(&net.at("bn1"), stem, Activation::Silu), Vec::new());
        for (stage, [size, stride, channels, repeats]) in STAGES.into_iter().enumerate() {
            for index in 0..(repeats * SCALES[self.variant][1]).div_ceil(10) {
                let (block, stride) = (net.at("blocks").at(stage).at(index), if index == 0 { stride } else { 1 });
                let (wide, [middle_norm, projection, last_norm]) = match stage {
                    0 => (x, ["bn1", "conv_pw", "bn2"]),
                    _ => (self.expand(&block, x), ["bn2", "conv_pwl", "bn3"]),
                };
                features.extend((stride == 2).then_some(wide));
                let y = wide
                    .depthwise(block.at("conv_dw").depthwise_kernel(wide.shape.c, size), self.geometry(size, stride));
                let y = squeeze_excite(
                    &block.at("se"),
                    self.norm(&block.at(middle_norm), y, Activation::Silu),
                    x.shape.c / 4,
                );
                let y = conv(&block.at(projection), y, self.channels(channels), Geometry::same(1));
                let y = self.norm(&block.at(last_norm), y, Activation::Identity);
                x = if x.shape == y.shape { x + y } else { y };
            }
        }
        features.push(self.expand(&net.at("blocks").at(STAGES.len()).at(0), x));
        features
    }

    /// B0's channels, scaled and rounded to a multiple of 8 that loses at most a tenth.
    fn channels(&self, base: usize) -> usize {
        let tenths = base * SCALES[self.variant][0];
        let rounded = (tenths / 10 + 4) / 8 * 8;
        if 100 * rounded < 9 * tenths { rounded + 8 } else { rounded }
    }

    fn geometry(&self, size: usize, stride: usize) -> Geometry {
        // On an even side, TensorFlow pads a strided convolution one pixel less at the start.
        let less = usize::from(self.tensorflow && stride == 2);
        Geometry { size, stride, dilation: 1, padding: [size / 2 - less, size / 2], is_3d: false }
    }

    fn norm<'g>(&self, scope: &Scope<'g>, x: Tensor<'g>, activation: Activation) -> Tensor<'g> {
        let epsilon = if self.tensorflow { TENSORFLOW_EPSILON } else { BATCH_NORM_EPSILON };
        let [out] = x.normalized(Some(BatchNorm::new(scope, x, epsilon)), activation);
        out
    }

    fn expand<'g>(&self, block: &Scope<'g>, x: Tensor<'g>) -> Tensor<'g> {
        let wide = conv(&block.at("conv_pw"), x, EXPANSION * x.shape.c, Geometry::same(1));
        self.norm(&block.at("bn1"), wide, Activation::Silu)
    }
}

fn squeeze_excite<'g>(scope: &Scope<'g>, x: Tensor<'g>, hidden: usize) -> Tensor<'g> {
    let layers = [("conv_reduce", Activation::Identity, hidden), ("conv_expand", Activation::Silu, x.shape.c)];
    let scores = layers.into_iter().fold(x.mean(), |x, (name, activation, outputs)| {
        let (scope, inputs) = (scope.at(name), x.shape.w);
        let weight = scope.kernel(1, [outputs, inputs], 1);
        x.linear(activation, weight, Some(scope.parameter("bias", &[outputs], Init::FanIn(inputs))))
    });
    x.scaled(scores.activated(Activation::Sigmoid))
}
