use super::TYPICAL_SMS;
use super::operands::normalization;
use super::reduce::in_sample_parts;
use super::windows::Windows;
use crate::backend::call::Conv;
use crate::backend::cuda::args::conv_weights::{PackArgs, THREADS, UnmixArgs, VALUES};
use crate::backend::cuda::args::{input, output};
use crate::backend::cuda::launcher::Launcher;
use crate::backend::{Experts, LANES, Part, Shape, View};

/// A convolution's kernels as its stages take them.
pub struct Packed {
    pub weights: View,
    /// Stages from one sample's kernels to the next's, or 0 if they share them.
    pub sample_stages: usize,
    pub bias: Option<View>,
}

/// How a convolution's channels are cut: `slabs` of `width` outputs, and `chunks` of `depth` blocks of inputs.
#[derive(Clone, Copy)]
pub struct Cut {
    pub width: usize,
    pub slabs: usize,
    pub depth: usize,
    pub chunks: usize,
}

/// Mixes and packs a convolution's kernels.
pub fn pack(
    call: &Conv,
    windows: &Windows,
    Cut { width, slabs, depth, chunks }: Cut,
    launcher: &mut Launcher,
) -> Packed {
    let (Shape { n: kernels, c: outputs, w: inputs, .. }, samples) = (call.filter.weight.shape, call.kernels());
    let stages = windows.phases() * windows.groups() * slabs * chunks;
    // A thread packs one row of eight bf16.
    let rows = stages * (windows.planar.len.pow(2) * depth).next_multiple_of(2) * width;
    let weights = launcher.scratch(samples * rows * LANES / 2);
    let shifts = call.epilogue.norm().map(|_| launcher.scratch(call.out.shape.c));
    if launcher.part != Part::AfterPacking {
        let args = PackArgs {
            weight: input(call.filter.weight),
            routing: input(call.filter.routing),
            norm: normalization(call.epilogue.norm()),
            out: output(weights),
            bias: output(shifts),
            windows: windows.args(),
            kernels,
            outputs,
            inputs,
            transposed: call.transposed.into(),
            samples,
            window: windows.planar.len,
            width,
            slabs,
            depth,
            chunks,
        };
        if call.filter.routing.is_some() {
            // Samples share a block, which then reads the experts once, unless that leaves too few blocks.
            let blocks = rows.div_ceil(THREADS);
            launcher.launch("mix_weights", [blocks, (2 * TYPICAL_SMS / blocks).clamp(1, samples), 1], args);
        } else {
            launcher.job("pack_weights", (kernels * rows).div_ceil(THREADS), args);
        }
    }
    Packed { weights, sample_stages: if samples > 1 { stages } else { 0 }, bias: shifts.or(call.epilogue.bias()) }
}

/// Turns each sample's gradient of its mixed kernel into those of the experts and their routing weights.
pub fn unmix(
    gradients: View,
    Experts { weight, routing, d_routing }: Experts,
    d_weight: View,
    launcher: &mut Launcher,
) {
    let (count, experts) = (weight.sample_len(), weight.shape.n);
    let blocks = count.div_ceil(VALUES * THREADS);
    in_sample_parts(launcher, Some(d_routing), blocks, 1.0, |launcher, d_routing| {
        let ([gradients, weight, routing], samples) = ([gradients, weight, routing].map(input), routing.shape.n);
        let args =
            UnmixArgs { gradients, weight, routing, d_weight: output(d_weight), d_routing, count, experts, samples };
        launcher.launch("unmix_gradient", [blocks, 1, 1], args);
    });
}
