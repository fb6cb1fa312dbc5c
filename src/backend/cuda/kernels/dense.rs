use super::TYPICAL_SMS;
use super::per_sample::{self, Kind};
use super::reduce::in_copies;
use crate::backend::call::{ChannelMix, Matmul};
use crate::backend::cuda::launcher::{Args, Launcher, THREADS};
use crate::backend::{Gating, Matrix, View};

const SIDE: usize = 64;
/// The least depth that is worth a block and a copy of the result.
const LEAST_RUN: usize = 64;

impl Args<'_, '_> {
    pub(super) fn gating(self, gating: Option<Gating>) -> Self {
        self.outputs([gating.map(|gating| gating.out)]).floats([gating.map_or(0.0, |gating| gating.factor)]).align(8)
    }

    /// A matrix whose columns are the axis that is summed.
    fn factor(self, matrix: Matrix) -> Self {
        self.pointer(matrix.view).ints(matrix.strides()).ints([matrix.activation as i32]).align(8)
    }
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
        let args = launcher.job("matmul", tiles * depth.div_ceil(run)).factor(call.a).factor(call.b.t());
        let args = args.pointers([call.bias, call.slope_at.map(|at| at.view)]).outputs([Some(out), call.row_sums]);
        let args = args.gating(call.gating);
        args.ints([rows, columns, depth, run, call.slope_at.map_or(0, |at| at.activation as usize)]).launch();
    });
}

/// Starts a step with a thread for each pixel of `out`, and packs its tensors and their pixels.
fn over_pixels<'l, 'a>(
    launcher: &'l mut Launcher<'a>,
    (name, kind): (&str, Kind),
    inputs: [Option<View>; 2],
    out: View,
) -> Args<'l, 'a> {
    let count = out.shape.n * out.shape.area();
    let args = if per_sample::takes(out.shape.n, out.shape.area()) {
        per_sample::stage(launcher, kind, out.shape.n)
    } else {
        launcher.kernel(name, [count.div_ceil(THREADS), 1, 1])
    };
    args.by_sample(|args| args.pointers(inputs).outputs([out])).ints([count, out.shape.area()])
}

pub fn channel_mix(call: &ChannelMix, launcher: &mut Launcher) {
    let args = over_pixels(launcher, ("channel_mix", Kind::ChannelMix), [call.x, call.addend], call.out);
    let args = args.ints([call.x.map_or(0, |x| x.shape.c), call.out.shape.c]);
    args.floats(call.weights.into_iter().flatten().chain([call.constant])).launch();
}

pub fn softmax(x: View, dy: Option<View>, out: View, launcher: &mut Launcher) {
    over_pixels(launcher, ("softmax", Kind::Softmax), [Some(x), dy], out).ints([x.shape.c]).launch();
}
