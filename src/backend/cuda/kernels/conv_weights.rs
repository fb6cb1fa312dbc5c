use super::reduce::in_parts;
use super::windows::Windows;
use crate::backend::call::Conv;
use crate::backend::cuda::launcher::{Launcher, THREADS, WARPS};
use crate::backend::{LANES, Part, Shape, View};

const UNMIX_BATCH: usize = 4;

/// A convolution's kernels as its stages take them.
pub struct Packed {
    pub weights: View,
    /// Stages from one sample's kernels to the next's, or 0 if they share them.
    pub sample_stages: usize,
    pub bias: Option<View>,
}

/// Mixes and packs a convolution's kernels for `slabs` of `width` output channels and `chunks` of 16 input channels.
pub fn pack(call: &Conv, windows: &Windows, [width, slabs, chunks]: [usize; 3], launcher: &mut Launcher) -> Packed {
    let Shape { n, c: outputs, w: inputs, .. } = call.weight.shape;
    // Samples that mix the same experts share a block, which then reads those once.
    let (samples, (experts, mixers)) =
        (call.kernels(), if call.shares.is_some() { (n, call.kernels()) } else { (1, 1) });
    let (stages, positions) = ((windows.phases() * windows.groups()).pow(2) * slabs * chunks, windows.len.pow(2));
    let weights = launcher.scratch(samples * stages * positions * width * LANES);
    let shifts = call.norm.map(|_| launcher.scratch(call.out.shape.c));
    if launcher.part != Part::AfterPacking {
        let args = launcher
            .kernel("pack_weights", [stages, positions, samples / mixers])
            .pointers([Some(call.weight), call.shares]);
        let args = args.normalization(call.norm).outputs([Some(weights), shifts]).windows(windows);
        args.ints([experts, outputs, inputs, call.transposed.into(), mixers, windows.len, width, slabs, chunks])
            .launch();
    }
    Packed { weights, sample_stages: if samples > 1 { stages } else { 0 }, bias: shifts.or(call.bias) }
}

/// Turns each sample's gradient of its mixed kernel into those of the experts and their shares.
pub fn unmix(gradients: View, [weight, shares]: [View; 2], [d_weight, d_shares]: [View; 2], launcher: &mut Launcher) {
    let (count, experts) = (weight.sample_len(), weight.shape.n);
    let blocks = count.div_ceil(UNMIX_BATCH * THREADS);
    in_parts(launcher, [Some(d_shares)], blocks * WARPS, |launcher, parts| {
        let args = launcher.kernel("unmix_gradient", [blocks, 1, 1]).pointers([gradients, weight, shares]);
        args.outputs([d_weight]).outputs(parts).ints([count, experts, shares.shape.count() / experts]).launch();
    });
}
