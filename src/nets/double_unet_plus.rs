//! DoubleU-NetPlus, as `tools/reference/double_unet_plus.py` defines it: two U-Nets in a row, the second seeing the
//! image times the first one's mask.

use serde::{Deserialize, Serialize};

use super::layers::{conv, conv_bn, mlp, pointwise};
use super::{EfficientNet, Network};
use crate::backend::{Activation, Geometry, Planes, Resampling};
use crate::engine::{Scope, Tensor};

const WIDTHS: [usize; 4] = [32, 64, 128, 256];
const BRIDGE: usize = 64;
const DILATIONS: [usize; 6] = [1, 2, 6, 10, 13, 16];

/// The settings of DoubleU-NetPlus, by default the paper's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct DoubleUnetPlus {
    /// The first network's encoder. Its parameters are named `backbone.`, then as in timm.
    pub backbone: EfficientNet,
    /// How many times smaller than the image all but that encoder work: 1, 2 or 4. Each doubling drops a level.
    pub stride: usize,
}

impl Default for DoubleUnetPlus {
    fn default() -> Self {
        Self::with(EfficientNet { variant: 7, tensorflow: false })
    }
}

impl DoubleUnetPlus {
    /// The paper's network on this encoder.
    pub const fn with(backbone: EfficientNet) -> Self {
        Self { backbone, stride: 1 }
    }
}

impl Network for DoubleUnetPlus {
    fn multiple(&self) -> usize {
        32
    }

    fn stride(&self) -> usize {
        self.stride
    }

    fn bce_weight(&self) -> f64 {
        1.0
    }

    /// The logits of the second network (the prediction), then those of the first.
    fn forward<'g>(&self, net: &Scope<'g>, image: Tensor<'g>, classes: usize) -> Vec<Tensor<'g>> {
        let dropped = self.stride.ilog2() as usize;
        let resampled = |x: Tensor<'g>, mode| (0..dropped).fold(x, |x, _| x.resampled(mode));
        let features = [vec![image], self.backbone.features(&net.at("backbone"), image)].concat();
        let mut skips: Vec<_> = features[dropped..WIDTHS.len()].iter().map(|&skip| vec![skip]).collect();
        let first = expansive(&net.at("first"), features[WIDTHS.len()], &skips, classes);

        // A sigmoid keeps the order, so the largest probability is that of the largest logit.
        let logit = if classes == 1 { first.to_dense() } else { first.max_and_mean().pixels.channel(0) };
        let mut x = resampled(image, Resampling::AveragePool).gated(by_pixel(logit.activated(Activation::Sigmoid)));
        for (level, (skips, channels)) in skips.iter_mut().zip(WIDTHS).enumerate() {
            x = ag_residual(&net.at("encoders").at(level), x, channels);
            skips.push(x);
            x = x.resampled(Resampling::MaxPool);
        }
        let second = expansive(&net.at("second"), x, &skips, classes);
        [second, first].map(|logits| resampled(logits, Resampling::Bilinear)).into()
    }
}

fn by_pixel(plane: Tensor) -> Planes<Option<Tensor>> {
    Planes { pixels: Some(plane), ..Planes::default() }
}

fn se_gate<'g>(scope: &Scope<'g>, mean: Tensor<'g>) -> Tensor<'g> {
    mlp(scope, mean, mean.shape.w / 8, mean.shape.w).activated(Activation::Sigmoid)
}

/// The triple attention module's gates: squeeze-excitation and channel attention, `[N, C]`, and spatial, `[N, H, W]`.
fn tam_gates<'g>(scope: &Scope<'g>, x: Tensor<'g>) -> [Tensor<'g>; 3] {
    let (pooled, channels) = (x.max_and_mean(), x.shape.c);
    let side_by_side = pooled.channels.reshaped([x.shape.n, 1, 1, 2 * channels]);
    [
        se_gate(&scope.at("se"), pooled.channels.channel(1)),
        mlp(&scope.at("channel"), side_by_side, channels / 8, channels).activated(Activation::Sigmoid),
        pooled.pixels.plane_conv(&scope.at("spatial")).activated(Activation::Sigmoid),
    ]
}

/// The triple attention module: the mean of its three gates.
fn tam<'g>(scope: &Scope<'g>, x: Tensor<'g>) -> Tensor<'g> {
    let [se, channel, spatial] = tam_gates(scope, x);
    let third = |gate: Tensor<'g>| gate.channel_mix(1, |_, _| 1.0 / 3.0);
    x.gated(Planes { channels: Some(third(se + channel)), ..by_pixel(third(spatial)) })
}

/// The attention-guided residual block: two 3×3 convolutions beside a 1×1 shortcut, joined, then TAM.
fn ag_residual<'g>(scope: &Scope<'g>, x: Tensor<'g>, channels: usize) -> Tensor<'g> {
    let half = |name: &str, x, size| conv_bn(&scope.at(name), x, channels / 2, Geometry::same(size));
    let joined = Tensor::concat(&[half("second", half("first", x, 3), 3), half("shortcut", x, 1)]);
    tam(&scope.at("tam"), joined)
}

/// Multi-kernel residual convolution.
fn mkrc<'g>(scope: &Scope<'g>, x: Tensor<'g>, channels: usize) -> Tensor<'g> {
    let half = |scope: Scope<'g>, x, size| conv_bn(&scope, x, channels / 2, Geometry::same(size));
    let branches = [0, 1, 2, 3].map(|index| half(scope.at("branches").at(index), x, 2 * index + 1));
    Tensor::concat(&[half(scope.at("merge"), Tensor::concat(&branches), 1), half(scope.at("shortcut"), x, 1)])
}

/// The atrous spatial pyramid, each branch with its own squeeze-excitation. The first branch is 1×1.
fn se_aspp<'g>(scope: &Scope<'g>, x: Tensor<'g>) -> Tensor<'g> {
    let geometries = [Geometry::same(1)].into_iter().chain(DILATIONS.map(|rate| Geometry::dilated(3, rate)));
    let branch = |(index, geometry)| {
        let view = conv_bn(&scope.at("branches").at(index), x, x.shape.c, geometry);
        view.scaled(se_gate(&scope.at("gates").at(index), view.mean()))
    };
    let branches: Vec<_> = geometries.enumerate().map(branch).collect();
    conv_bn(&scope.at("merge"), Tensor::concat(&branches), x.shape.c, Geometry::same(1))
}

/// The triple attention gate: the coarser `signal` decides how much of each skip pixel passes.
fn tag<'g>(scope: &Scope<'g>, skip: Tensor<'g>, signal: Tensor<'g>) -> Tensor<'g> {
    let channels = signal.shape.c;
    let joined = conv(&scope.at("skip"), skip, channels, Geometry::halving(2, 0))
        + pointwise(&scope.at("signal"), signal, channels);
    let joined = joined.activated(Activation::Relu);
    let [se, channel, spatial] = tam_gates(&scope.at("tam"), joined);
    let attended = Tensor::concat(&[joined.scaled(se), joined.scaled(channel), joined.gated(by_pixel(spatial))]);
    let score = pointwise(&scope.at("score"), attended, 1).activated(Activation::Sigmoid);
    let passed = skip.gated(by_pixel(score.resampled(Resampling::Bilinear).to_dense()));
    let out = scope.at("out");
    conv(&out.at("conv"), passed, channels, Geometry::same(1)).batch_norm(&out.at("bn"), Activation::Identity)
}

/// One network's bridge, decoders and head. Skips are listed finest level first.
fn expansive<'g>(scope: &Scope<'g>, x: Tensor<'g>, skips: &[Vec<Tensor<'g>>], classes: usize) -> Tensor<'g> {
    let mut x = tam(&scope.at("tam"), se_aspp(&scope.at("aspp"), mkrc(&scope.at("mkrc"), x, BRIDGE)));
    for (level, channels) in WIDTHS.into_iter().enumerate().take(skips.len()).rev() {
        let decoder = scope.at("decoders").at(level);
        let signal = conv_bn(&decoder.at("signal"), x, channels, Geometry::same(1));
        let mut parts = vec![x.resampled(Resampling::Bilinear)];
        parts.extend(
            skips[level].iter().enumerate().map(|(index, &skip)| tag(&decoder.at("tags").at(index), skip, signal)),
        );
        x = ag_residual(&decoder.at("block"), Tensor::concat(&parts), channels);
    }
    pointwise(&scope.at("head"), x, classes)
}
