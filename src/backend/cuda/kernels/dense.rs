use super::TYPICAL_SMS;
use super::operands::gating;
use super::per_sample::{self, by_sample};
use super::reduce::in_copies;
use crate::backend::call::{ChannelMix, Matmul};
use crate::backend::cuda::args::dense::{ChannelMixArgs, Factor, MatmulArgs, SIDE, SoftmaxArgs, THREADS};
use crate::backend::cuda::args::per_sample::{CHANNEL_MIX, SOFTMAX};
use crate::backend::cuda::args::{Field, input, output};
use crate::backend::cuda::launcher::Launcher;
use crate::backend::{Matrix, Shape, View};

/// The least depth that is worth a block and a copy of the result.
const LEAST_RUN: usize = 64;

/// A matrix whose columns are the axis that is summed.
fn factor(matrix: Matrix) -> Factor {
    let [stride, depth_stride] = matrix.strides();
    Factor { values: input(matrix.view), stride, depth_stride, activation: matrix.activation }
}

pub fn matmul(call: &Matmul, launcher: &mut Launcher) {
    if per_sample::matmul(call, launcher) {
        return;
    }
    let ([rows, depth], [_, columns]) = (call.a.size(), call.b.size());
    let tiles = rows.div_ceil(SIDE) * columns.div_ceil(SIDE);
    // Few tiles share out a long sum, unless something must follow it.
    let is_long_sum = depth > 4 * LEAST_RUN && *call == Matmul::plain(call.a, call.b, call.out);
    let run = if is_long_sum { depth.div_ceil((2 * TYPICAL_SMS / tiles).max(1)).max(LEAST_RUN) } else { depth };
    in_copies(launcher, call.out, depth.div_ceil(run), |launcher, out| {
        let args = MatmulArgs {
            a: factor(call.a),
            b: factor(call.b.t()),
            bias: input(call.bias),
            slope_at: input(call.slope_at.map(|at| at.view)),
            out: output(out),
            row_sums: output(call.row_sums),
            gating: gating(call.gating),
            rows,
            columns,
            depth,
            run,
            slope_of: call.slope_at.map(|at| at.activation).unwrap_or_default(),
        };
        launcher.job("matmul", tiles * depth.div_ceil(run), args);
    });
}

/// Launches a thread for each pixel of `out`: as a stage of that kind if they are few, or else as the kernel `name`.
fn over_pixels(launcher: &mut Launcher, (name, kind): (&str, usize), out: Shape, args: impl Field) {
    if per_sample::takes(out.n, out.area()) {
        per_sample::stage(launcher, kind, [out.n, 1], args);
    } else {
        launcher.launch(name, [(out.n * out.area()).div_ceil(THREADS), 1, 1], args);
    }
}

pub fn channel_mix(call: &ChannelMix, launcher: &mut Launcher) {
    let ([x, addend, out], shape) =
        ([input(call.x), input(call.addend), output(call.out)].map(by_sample), call.out.shape);
    let (inputs, area, &ChannelMix { weights, constant, .. }) = (call.x.map_or(0, |x| x.shape.c), shape.area(), call);
    let args =
        ChannelMixArgs { x, addend, out, count: shape.n * area, area, inputs, outputs: shape.c, weights, constant };
    over_pixels(launcher, ("channel_mix", CHANNEL_MIX), shape, args);
}

pub fn softmax(x: View, dy: Option<View>, out: View, launcher: &mut Launcher) {
    let ([x, dy, out], shape) = ([input(x), input(dy), output(out)].map(by_sample), x.shape);
    let args = SoftmaxArgs { x, dy, out, count: shape.n * shape.area(), area: shape.area(), channels: shape.c };
    over_pixels(launcher, ("softmax", SOFTMAX), shape, args);
}
