//! D2HU-Net, as `tools/reference/d2hu_net.py` defines it. Equation numbers are the paper's.

use serde::{Deserialize, Serialize};

use super::layers::{conv_bn, mlp, pointwise};
use crate::backend::{Activation, Geometry, Planes, Resampling};
use crate::engine::ops::{BATCH_NORM_EPSILON, BatchNorm, ConvOptions};
use crate::engine::{Init, Scope, Tensor};

const EXPERTS: usize = 8;
/// Decoder levels. The encoder has one more, the bottleneck.
const LEVELS: usize = 5;
const SHALLOW_LEVELS: usize = 3;
/// Pixels of a batch for each channel, above which DML's 1×1 convolutions are folded into the experts. Folding takes
/// as many multiplications as 72 pixels for each channel do, but they are fp32 and not on tensor cores.
const FOLD_ABOVE: usize = 512;

/// The settings of D2HU-Net. With `dml`, `shallow` and `msaf` all off, it is a U-Net.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct D2huNet {
    /// Channels at full size, a multiple of 32. They double with each level.
    pub width: usize,
    /// Where the doubling stops, a multiple of 32.
    pub max_width: usize,
    /// Dynamic multi-scale layered modules, in place of two plain convolutions.
    pub dml: bool,
    /// The shallow decoder, which guides the deep one.
    pub shallow: bool,
    /// Attention that fuses each skip with its guide, in place of a sum. It needs `shallow`.
    pub msaf: bool,
}

impl Default for D2huNet {
    fn default() -> Self {
        Self { width: 32, max_width: 512, dml: true, shallow: true, msaf: true }
    }
}

impl D2huNet {
    /// The logits of the five deep heads, finest (the prediction) first, then those of the shallow head.
    pub fn heads<'g>(&self, net: &Scope<'g>, image: Tensor<'g>, classes: usize) -> Vec<Tensor<'g>> {
        let mut skips: Vec<Tensor> = Vec::new();
        for level in 0..=LEVELS {
            let x = skips.last().map_or(image, |finer| finer.resampled(Resampling::MaxPool));
            skips.push(self.block(&net.at("encoders").at(level), x, (self.width << level).min(self.max_width)));
        }
        let mut heads = Vec::new();
        if self.shallow {
            let decode = |x, level| self.decoder(&net.at("shallow").at(level), x, skips[level]);
            let mut guide = (0..SHALLOW_LEVELS).rev().fold(skips[SHALLOW_LEVELS], decode);
            heads.push(pointwise(&net.at("shallow_head"), guide, classes));
            for (level, skip) in skips[..LEVELS].iter_mut().enumerate() {
                guide = if level > 0 { guide.resampled(Resampling::AveragePool) } else { guide };
                let hint = pointwise(&net.at("guides").at(level), guide, skip.shape.c);
                *skip = if self.msaf { msaf(&net.at("fusions").at(level), *skip, hint) } else { *skip + hint };
            }
        }
        let mut x = skips[LEVELS];
        for level in (0..LEVELS).rev() {
            x = self.decoder(&net.at("deep").at(level), x, skips[level]);
            heads.push(pointwise(&net.at("heads").at(level), x, classes));
        }
        heads.reverse();
        heads
    }

    fn block<'g>(&self, scope: &Scope<'g>, x: Tensor<'g>, channels: usize) -> Tensor<'g> {
        if self.dml {
            return dml(scope, x, channels);
        }
        (0..2).fold(x, |x, index| conv_bn(&scope.at(index), x, channels, Geometry::same(3)))
    }

    fn decoder<'g>(&self, scope: &Scope<'g>, x: Tensor<'g>, skip: Tensor<'g>) -> Tensor<'g> {
        let (up, channels) = (scope.at("up"), skip.shape.c);
        let kernel = up.kernel(1, [x.shape.c, channels], 4);
        let bias = Some(up.parameter("bias", &[channels], Init::FanIn(kernel.shape.area())));
        let enlarged = x.conv(kernel, Geometry::halving(4, 1), ConvOptions { bias, transposed: true, shares: None });
        self.block(&scope.at("block"), Tensor::concat(&[skip, enlarged]), channels)
    }
}

/// Eq. 1, then batch norm and ReLU, of `x` after the 1×1 convolution `before`. Both the convolution and the router's
/// mean are linear, so `before` is applied to the experts and the mean, and never to the pixels.
fn dynamic_conv_bn<'g, const PARTS: usize>(
    scope: &Scope<'g>,
    x: Tensor<'g>,
    before: Option<Tensor<'g>>,
    channels: usize,
) -> [Tensor<'g>; PARTS] {
    let mean = x.mean();
    let mean = before.map_or(mean, |matrix| mean.linear(Activation::Identity, matrix, None));
    let scores = mlp(&scope.at("router"), mean, (x.shape.c / 4).max(EXPERTS), EXPERTS);
    let shares = Some(scores.reshaped([x.shape.n, EXPERTS, 1, 1]).softmax());
    let experts = scope.kernel(EXPERTS, [channels, x.shape.c], 3);
    let experts = before.map_or(experts, |matrix| experts.matmul(matrix));
    let y = x.conv(experts, Geometry::same(3), ConvOptions { shares, ..ConvOptions::default() });
    y.normalized(Some(BatchNorm::new(&scope.at("bn"), y, BATCH_NORM_EPSILON)), Activation::Relu)
}

/// The dynamic multi-scale layered module, eq. 2-4.
fn dml<'g>(scope: &Scope<'g>, x: Tensor<'g>, channels: usize) -> Tensor<'g> {
    let quarter = channels / 4;
    let scale = |index: usize, x| conv_bn(&scope.at("scales").at(index), x, quarter, Geometry::same(3));
    let [f1, f2, f3, f4] = dynamic_conv_bn(&scope.at("first"), x, None, channels);
    let f2 = scale(0, f2);
    let f3 = scale(1, f3 + f2);
    let f4 = scale(2, f4 + f3);
    let groups = Tensor::concat(&[f1, f2, f3, f4]);

    // Adding exchange(f1 + f2 + f3 + f4) to every group, then merging, is the one matrix M·(I + J⊗E).
    let exchange = scope.at("exchange").kernel(1, [quarter; 2], 1);
    let merge = scope.at("merge").kernel(1, [channels; 2], 1).reshaped([channels, 4, 1, quarter]);
    let mixing = (merge + merge.remixed(4, |_, _| 1.0).matmul(exchange)).reshaped([1, channels, 1, channels]);
    let [out] = if x.whole_batch() * x.shape.area() > FOLD_ABOVE * channels {
        dynamic_conv_bn(&scope.at("second"), groups, Some(mixing), channels)
    } else {
        dynamic_conv_bn(
            &scope.at("second"),
            groups.conv(mixing, Geometry::same(1), ConvOptions::default()),
            None,
            channels,
        )
    };
    out
}

/// Eq. 5-12. Rotating, pooling and rotating back is pooling along that axis, so nothing rotates.
fn four_view_attention<'g>(scope: &Scope<'g>, x: Tensor<'g>) -> Tensor<'g> {
    let shares = scope.parameter("view_logits", &[4], Init::Constant(0.0)).reshaped([1, 4, 1, 1]).softmax();
    let pooled = x.max_and_mean();
    let gate = |view: usize, scores: Tensor<'g>, norm| {
        Some(scores.activate(norm, Activation::Sigmoid, Some(shares.channel(view))))
    };
    let plane_gate = |view: usize, name: &str, plane: Tensor<'g>| {
        let scores = plane.plane_conv(&scope.at(name).at("conv"));
        gate(view, scores, Some(BatchNorm::new(&scope.at(name).at("bn"), scores, BATCH_NORM_EPSILON)))
    };
    x.gated(Planes {
        channels: gate(0, mlp(&scope.at("channel"), pooled.channels, x.shape.c / 2, x.shape.c).channel_sum(), None),
        rows: plane_gate(1, "channel_height", pooled.rows),
        columns: plane_gate(2, "channel_width", pooled.columns),
        pixels: plane_gate(3, "spatial", pooled.pixels),
    })
}

/// Multi-layer spatial attention fusion: attends to each input, then selects between them for each channel.
fn msaf<'g>(scope: &Scope<'g>, skip: Tensor<'g>, guide: Tensor<'g>) -> Tensor<'g> {
    let (skip, guide) = (four_view_attention(&scope.at("skip"), skip), four_view_attention(&scope.at("guide"), guide));
    let (samples, channels) = (skip.shape.n, skip.shape.c);
    let scores = mlp(&scope.at("select"), skip.mean() + guide.mean(), channels / 2, 2 * channels);
    let shares = scores.reshaped([samples, 2, 1, channels]).softmax();
    skip.scaled(shares.channel(0)) + guide.scaled(shares.channel(1))
}
