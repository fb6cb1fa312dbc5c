use super::TYPICAL_SMS;
use crate::backend::call::Matmul;
use crate::backend::cuda::launcher::{Args, Launcher};
use crate::backend::{Activation, Gating, Matrix, View};

const THREADS: usize = 512;
/// A block for each of more samples than this would mostly idle.
const MOST_SAMPLES: usize = 64;
/// Values of one sample that its block gets through in about the time of a launch.
const MOST_VALUES: usize = 2 * THREADS;
/// The same for the weights of a product. More are shared out among blocks, and that product joins no chain.
const MOST_WEIGHTS: usize = 4 * WEIGHTS_OF_A_TURN;
const WEIGHTS_OF_A_TURN: usize = QUAD * QUAD * THREADS;
const QUAD: usize = 4;

/// `Kind` in `cuda/per_sample.cu`.
#[derive(Clone, Copy)]
pub enum Kind {
    Product = 1,
    Pointwise,
    ChannelMix,
    Softmax,
}

/// Whether a step with `threads` for each sample is small enough to be a stage.
pub fn takes(samples: usize, threads: usize) -> bool {
    samples <= MOST_SAMPLES && threads <= MOST_VALUES
}

pub fn stage<'l, 'a>(launcher: &'l mut Launcher<'a>, kind: Kind, samples: usize) -> Args<'l, 'a> {
    shared_stage(launcher, kind, [samples, 1])
}

fn shared_stage<'l, 'a>(launcher: &'l mut Launcher<'a>, kind: Kind, [samples, slices]: [usize; 2]) -> Args<'l, 'a> {
    launcher.stage("per_sample", [samples, slices, 1]).block(THREADS, 0).ints([kind as i32]).align(8)
}

pub fn pointwise(x: View, [dy, scale]: [Option<View>; 2], out: View, activation: Activation, launcher: &mut Launcher) {
    let args = stage(launcher, Kind::Pointwise, x.shape.n).by_sample(|args| args.pointers([Some(x), dy]));
    args.pointer(scale).by_sample(|args| args.outputs([out])).ints([x.sample_len(), activation as usize]).launch();
}

/// `Product` in `cuda/per_sample.cu`.
struct Product {
    x: Option<Matrix>,
    weights: View,
    bias: Option<View>,
    slope_at: Option<Matrix>,
    out: View,
    gating: Option<Gating>,
    /// Samples, and the rows of each.
    rows: [usize; 2],
    depth: usize,
    columns: usize,
    /// Of the weights, from one sample, column and k to the next.
    strides: [usize; 3],
    out_stride: usize,
    factor: f64,
}

impl Product {
    fn launch(self, launcher: &mut Launcher) {
        let Self { x, weights, bias, slope_at, out, rows: [samples, rows], depth, columns, strides, .. } = self;
        let wanted = if depth * columns <= MOST_WEIGHTS { 1 } else { (depth * columns).div_ceil(WEIGHTS_OF_A_TURN) };
        let width = columns.div_ceil(wanted.min(TYPICAL_SMS / samples).max(1)).next_multiple_of(QUAD);
        let along_depth = strides[2] == 1;
        let turns = |&line_bits: &u32| {
            let (along, across) = (1 << line_bits, THREADS >> line_bits);
            let (ways, slots) = if along_depth { (along, across) } else { (across, along) };
            // Each round over the columns ends with barriers, and takes at most a column for each thread.
            let rounds = if QUAD * slots > THREADS { 1 << 20 } else { width.div_ceil(QUAD * slots) };
            (rounds * (depth.div_ceil(QUAD * ways) + 1), ways)
        };
        let line_bits = (1..=THREADS.ilog2()).min_by_key(turns).expect("the range is not empty");
        let [x_view, slope_view] = [x, slope_at].map(|matrix| matrix.map(|matrix| matrix.view));
        shared_stage(launcher, Kind::Product, [samples, columns.div_ceil(width)])
            .by_sample(|args| args.pointer(x_view))
            .pointers([Some(weights), bias])
            .by_sample(|args| args.pointer(slope_view).outputs([out]).gating(self.gating))
            .ints([rows, depth, columns, width, strides[0], strides[if along_depth { 1 } else { 2 }]])
            .ints([along_depth.into(), self.out_stride, line_bits as usize])
            .floats([self.factor])
            .ints([x, slope_at].map(|matrix| matrix.map_or(Activation::Identity, |matrix| matrix.activation) as i32))
            .launch();
    }
}

/// Launches a product whose left factor has a row or two for each sample. Returns false for any other.
pub fn matmul(call: &Matmul, launcher: &mut Launcher) -> bool {
    let (Matmul { a, b, bias, slope_at, out, row_sums, gating }, samples) = (call.clone(), call.a.view.shape.n);
    let ([depth, columns], [depth_stride, column_stride], rows) = (b.size(), b.strides(), a.size()[0] / samples);
    let is_plain = !a.transposed && b.activation == Activation::Identity && row_sums.is_none();
    let suits = is_plain && samples <= MOST_SAMPLES && rows <= 2;
    if suits {
        let (strides, out_stride) = ([0, column_stride, depth_stride], rows * columns);
        Product {
            x: Some(a),
            weights: b.view,
            bias,
            slope_at,
            out,
            gating,
            rows: [samples, rows],
            depth,
            columns,
            strides,
            out_stride,
            factor: 1.0,
        }
        .launch(launcher);
    }
    suits
}

/// `factor` times the sums of `count` neighbouring `parts`, whose `strides` lead to the next sample and channel.
pub fn sum(parts: View, strides: [usize; 2], count: usize, factor: f64, out: View, launcher: &mut Launcher) {
    let (x, bias, slope_at, gating) = Default::default();
    let (rows, columns, strides) = ([out.shape.n, 1], out.sample_len(), [strides[0], strides[1], 1]);
    Product {
        x,
        weights: parts,
        bias,
        slope_at,
        out,
        gating,
        rows,
        depth: count,
        columns,
        strides,
        out_stride: out.stride,
        factor,
    }
    .launch(launcher);
}
