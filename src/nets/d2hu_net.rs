//! D2HU-Net, as `tools/reference/d2hu_net.py` defines it. Equation numbers are the paper's.

use serde::{Deserialize, Serialize};

use super::Network;
use super::layers::{conv_bn, mlp, pointwise, up};
use crate::backend::{Activation, Geometry, Planes, Resampling};
use crate::engine::ops::{BATCH_NORM_EPSILON, BatchNorm, ConvOptions};
use crate::engine::{Init, Scope, Tensor};

/// The shallow decoder starts this many levels above the bottleneck, or at the second level.
const SHALLOW_GAP: usize = 2;
/// DML cuts its channels into four scales, each of whole channel blocks.
const DML_MULTIPLE: usize = 32;
const LEAST_ROUTER_WIDTH: usize = 8;
/// Pixels of a batch for each channel, above which DML's 1×1 convolutions are folded into the experts. Folding takes
/// as many multiplications as 72 pixels for each channel do, but they are fp32 and not on tensor cores.
const FOLD_ABOVE: usize = 512;

/// The settings of D2HU-Net, by default the paper's. With `dml`, `shallow` and `msaf` all off, it is a U-Net.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct D2huNet {
    /// Channels of the first level, a multiple of 8. They double with each level.
    pub width: usize,
    /// Where the doubling stops, a multiple of 8.
    pub max_width: usize,
    /// Of the encoder, with the bottleneck.
    pub levels: usize,
    /// How many times smaller than the image the first level is: 1, 2 or 4.
    pub stride: usize,
    /// The kernels that each dynamic convolution mixes.
    pub experts: usize,
    /// Dynamic multi-scale layered modules, in place of two plain convolutions.
    pub dml: bool,
    /// The shallow decoder, which guides the deep one.
    pub shallow: bool,
    /// Attention that fuses each skip with its guide, in place of a sum. It needs `shallow`.
    pub msaf: bool,
    /// Makes it a 3D network, which is our extension of the paper.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub volume: Option<Volume>,
}

/// How a 3D network treats the axis across slices, as nnU-Net does. Halvings are counted from the image on, so a stem's
/// is the first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Volume {
    /// The halvings that pixels need to catch up with thick slices. Until then, nothing reaches across slices.
    pub planar: usize,
    /// Those after them that halve the slices too. Any further ones would leave too few.
    pub halvings: usize,
}

impl Volume {
    /// For a network that halves `all` times, and patches of about `slices` whose voxels are `anisotropy` times thicker than
    /// they are wide. The bottleneck keeps three slices or more.
    pub fn new(all: usize, slices: usize, anisotropy: f64) -> Self {
        // Files store spacing in single precision, where 1.4 may be less than twice 0.7.
        let planar = ((anisotropy * 1.001).log2() as usize).min(all);
        Self { planar, halvings: ((slices / 3).max(1).ilog2() as usize).min(all - planar) }
    }
}

impl Default for D2huNet {
    fn default() -> Self {
        Self::PAPER
    }
}

impl D2huNet {
    /// The network as published.
    pub const PAPER: Self = Self {
        width: 32,
        max_width: 512,
        levels: 6,
        stride: 1,
        experts: 8,
        dml: true,
        shallow: true,
        msaf: true,
        volume: None,
    };
}

impl Network for D2huNet {
    fn multiple(&self) -> usize {
        self.stride << (self.levels - 1)
    }

    fn stride(&self) -> usize {
        self.stride
    }

    fn depth_multiple(&self) -> Option<usize> {
        self.volume.map(|volume| 1 << volume.halvings)
    }

    /// The logits of the deep heads, finest (the prediction) first, then those of the shallow head.
    fn forward<'g>(&self, net: &Scope<'g>, image: Tensor<'g>, classes: usize) -> Vec<Tensor<'g>> {
        let bottleneck = self.levels - 1;
        let mut skips: Vec<Tensor> = Vec::new();
        for level in 0..=bottleneck {
            let x = skips
                .last()
                .map_or_else(|| self.stem(net, image), |&finer| self.pooled(finer, level, Resampling::MaxPool));
            skips.push(self.block(&net.at("encoders").at(level), x, level, (self.width << level).min(self.max_width)));
        }
        let mut heads = Vec::new();
        if self.shallow {
            let decode = |x, level| self.decoder(&net.at("shallow").at(level), x, level, skips[level]);
            let start = bottleneck.saturating_sub(SHALLOW_GAP).max(1);
            let mut guide = (0..start).rev().fold(skips[start], decode);
            heads.push(pointwise(&net.at("shallow_head"), guide, classes));
            for (level, skip) in skips[..bottleneck].iter_mut().enumerate() {
                guide = if level > 0 { self.pooled(guide, level, Resampling::AveragePool) } else { guide };
                let hint = pointwise(&net.at("guides").at(level), guide, skip.shape.c);
                *skip = if self.msaf { msaf(&net.at("fusions").at(level), *skip, hint) } else { *skip + hint };
            }
        }
        let mut x = skips[bottleneck];
        for level in (0..bottleneck).rev() {
            x = self.decoder(&net.at("deep").at(level), x, level, skips[level]);
            let head = net.at("heads").at(level);
            heads.push(if level == 0 { self.prediction(&head, x, classes) } else { pointwise(&head, x, classes) });
        }
        heads.reverse();
        heads
    }
}

impl D2huNet {
    /// The halvings from the image to a level.
    fn scale(&self, level: usize) -> usize {
        self.stride.ilog2() as usize + level
    }

    /// Whether the halving after `scale` others halves the slices too.
    fn halves_depth(&self, scale: usize) -> bool {
        self.volume.is_some_and(|Volume { planar, halvings }| (planar..planar + halvings).contains(&scale))
    }

    /// From the level above `level` to that one.
    fn pooled<'g>(&self, x: Tensor<'g>, level: usize, mode: Resampling) -> Tensor<'g> {
        let x = x.resampled(mode);
        if self.halves_depth(self.scale(level) - 1) { x.pooled_in_depth(mode) } else { x }
    }

    /// Strided convolutions that bring the image down to the first level.
    fn stem<'g>(&self, net: &Scope<'g>, image: Tensor<'g>) -> Tensor<'g> {
        let count = self.stride.ilog2() as usize;
        (0..count).fold(image, |x, index| {
            let geometry = Geometry::halving(4, 1).in_3d(self.halves_depth(index));
            conv_bn(&net.at("stem").at(index), x, self.width >> (count - 1 - index), geometry)
        })
    }

    /// Logits for every pixel of the image. After a stem, the first doubling is learned, since it places the borders.
    fn prediction<'g>(&self, scope: &Scope<'g>, x: Tensor<'g>, classes: usize) -> Tensor<'g> {
        if self.stride == 1 {
            return pointwise(scope, x, classes);
        }
        let doubled = up(scope, x, classes, self.halves_depth(self.scale(0) - 1));
        (1..self.stride.ilog2()).fold(doubled, |logits, _| logits.resampled(Resampling::Bilinear))
    }

    fn block<'g>(&self, scope: &Scope<'g>, x: Tensor<'g>, level: usize, channels: usize) -> Tensor<'g> {
        let geometry = Geometry::same(3).in_3d(self.volume.is_some_and(|volume| self.scale(level) >= volume.planar));
        if self.dml {
            return dml(scope, x, channels, self.experts, geometry);
        }
        (0..2).fold(x, |x, index| conv_bn(&scope.at(index), x, channels, geometry))
    }

    fn decoder<'g>(&self, scope: &Scope<'g>, x: Tensor<'g>, level: usize, skip: Tensor<'g>) -> Tensor<'g> {
        let enlarged = up(&scope.at("up"), x, skip.shape.c, self.halves_depth(self.scale(level)));
        self.block(&scope.at("block"), Tensor::concat(&[skip, enlarged]), level, skip.shape.c)
    }
}

/// Eq. 1, then batch norm and ReLU, of `x` after the 1×1 convolution `before`. Both the convolution and the router's
/// mean are linear, so `before` is applied to the experts and the mean, and never to the pixels.
fn dynamic_conv_bn<'g, const PARTS: usize>(
    scope: &Scope<'g>,
    x: Tensor<'g>,
    before: Option<Tensor<'g>>,
    channels: usize,
    experts: usize,
    geometry: Geometry,
) -> [Tensor<'g>; PARTS] {
    let mean = x.mean();
    let mean = before.map_or(mean, |matrix| mean.linear(Activation::Identity, matrix, None));
    let scores = mlp(&scope.at("router"), mean, (x.shape.c / 4).max(LEAST_ROUTER_WIDTH), experts);
    let routing = Some(scores.reshaped([x.shape.n, experts, 1, 1]).softmax());
    let experts = scope.kernel_for(experts, [channels, x.shape.c], geometry);
    let experts = before.map_or(experts, |matrix| experts.matmul(matrix));
    let y = x.conv(experts, geometry, ConvOptions { routing, ..ConvOptions::default() });
    y.normalized(Some(BatchNorm::new(&scope.at("bn"), y, BATCH_NORM_EPSILON)), Activation::Relu)
}

/// The dynamic multi-scale layered module, eq. 2-4. A narrow one is wider inside than at its ends.
fn dml<'g>(scope: &Scope<'g>, x: Tensor<'g>, outputs: usize, experts: usize, geometry: Geometry) -> Tensor<'g> {
    let channels = outputs.next_multiple_of(DML_MULTIPLE);
    let quarter = channels / 4;
    let scale = |index: usize, x| conv_bn(&scope.at("scales").at(index), x, quarter, geometry);
    let [f1, f2, f3, f4] = dynamic_conv_bn(&scope.at("first"), x, None, channels, experts, geometry);
    let f2 = scale(0, f2);
    let f3 = scale(1, f3 + f2);
    let f4 = scale(2, f4 + f3);
    let groups = Tensor::concat(&[f1, f2, f3, f4]);

    // Adding exchange(f1 + f2 + f3 + f4) to every group, then merging, is the one matrix M·(I + J⊗E).
    let exchange = scope.at("exchange").kernel(1, [quarter; 2], 1);
    let merge = scope.at("merge").kernel(1, [channels; 2], 1).reshaped([channels, 4, 1, quarter]);
    let mixing = (merge + merge.channel_mix(4, |_, _| 1.0).matmul(exchange)).reshaped([1, channels, 1, channels]);
    let (x, before) = if x.whole_batch() * x.shape.area() > FOLD_ABOVE * channels {
        (groups, Some(mixing))
    } else {
        (groups.conv(mixing, Geometry::same(1), ConvOptions::default()), None)
    };
    let [out] = dynamic_conv_bn(&scope.at("second"), x, before, outputs, experts, geometry);
    out
}

/// Eq. 5-12. Rotating, pooling and rotating back is pooling along that axis, so nothing rotates. Of a volume, the views that have
/// rows keep to each slice, and the others see all slices.
fn four_view_attention<'g>(scope: &Scope<'g>, x: Tensor<'g>) -> Tensor<'g> {
    let weights = scope.parameter("view_logits", &[4], Init::Constant(0.0)).reshaped([1, 4, 1, 1]).softmax();
    let pooled = x.max_and_mean();
    let gate = |view: usize, scores: Tensor<'g>, norm| {
        Some(scores.activate(norm, Activation::Sigmoid, Some(weights.channel(view))))
    };
    let plane_gate = |view: usize, name: &str, plane: Tensor<'g>, parts| {
        let scores = plane.plane_conv_in_parts(&scope.at(name).at("conv"), parts);
        gate(view, scores, Some(BatchNorm::new(&scope.at(name).at("bn"), scores, BATCH_NORM_EPSILON)))
    };
    x.gated(Planes {
        channels: gate(0, mlp(&scope.at("channel"), pooled.channels, x.shape.c / 2, x.shape.c).channel_sum(), None),
        rows: plane_gate(1, "channel_height", pooled.rows, [1, x.shape.d]),
        columns: plane_gate(2, "channel_width", pooled.columns, [1, 1]),
        pixels: plane_gate(3, "spatial", pooled.pixels, [x.shape.d, 1]),
    })
}

/// Multi-layer spatial attention fusion: attends to each input, then selects between them for each channel.
fn msaf<'g>(scope: &Scope<'g>, skip: Tensor<'g>, guide: Tensor<'g>) -> Tensor<'g> {
    let (skip, guide) = (four_view_attention(&scope.at("skip"), skip), four_view_attention(&scope.at("guide"), guide));
    let (samples, channels) = (skip.shape.n, skip.shape.c);
    let scores = mlp(&scope.at("select"), skip.mean() + guide.mean(), channels / 2, 2 * channels);
    let weights = scores.reshaped([samples, 2, 1, channels]).softmax();
    skip.scaled(weights.channel(0)) + guide.scaled(weights.channel(1))
}
