use super::TYPICAL_SMS;
use super::operands::gating;
use crate::backend::call::Matmul;
use crate::backend::cuda::args::per_sample::{CHAIN_THREADS, POINTWISE, PRODUCT, Pointwise, Product, QUAD};
use crate::backend::cuda::args::{Field, Pointer, input, output};
use crate::backend::cuda::launcher::{Launcher, kernel};
use crate::backend::cuda::merge::Joining;
use crate::backend::{Activation, View};

/// A block for each of more samples than this would mostly idle.
const MOST_SAMPLES: usize = 64;
/// Values of one sample that its block gets through in about the time of a launch.
const MOST_VALUES: usize = 2 * CHAIN_THREADS;
/// The same for the weights of a product. More are divided among blocks, and that product joins no chain.
const MOST_WEIGHTS: usize = 4 * WEIGHTS_OF_A_TURN;
const WEIGHTS_OF_A_TURN: usize = QUAD * QUAD * CHAIN_THREADS;

/// Whether a step with `threads` for each sample is small enough to be a stage.
pub fn takes(samples: usize, threads: usize) -> bool {
    samples <= MOST_SAMPLES && threads <= MOST_VALUES
}

pub fn by_sample(pointer: Pointer) -> Pointer {
    Pointer { by_sample: true, ..pointer }
}

/// Adds a `Stage`, whose `args` are those of its `kind`.
pub fn stage(launcher: &mut Launcher, kind: usize, [samples, slices]: [usize; 2], args: impl Field) {
    launcher.push(kernel("per_sample", [samples, slices, 1], CHAIN_THREADS), Joining::InTurn(Vec::new()), |packer| {
        packer.field(&kind);
        packer.field(&args);
    });
}

pub fn pointwise(x: View, [dy, scale]: [Option<View>; 2], out: View, activation: Activation, launcher: &mut Launcher) {
    let ([x, dy, out], samples, area) = ([input(x), input(dy), output(out)].map(by_sample), x.shape.n, x.sample_len());
    stage(launcher, POINTWISE, [samples, 1], Pointwise { x, dy, scale: input(scale), out, area, activation });
}

/// Cuts a product for its threads. The weights' strides lead to the next column and to the next k.
fn launch_product(
    product: Product,
    samples: usize,
    [column_stride, depth_stride]: [usize; 2],
    launcher: &mut Launcher,
) {
    let Product { depth, columns, .. } = product;
    let wanted = if depth * columns <= MOST_WEIGHTS { 1 } else { (depth * columns).div_ceil(WEIGHTS_OF_A_TURN) };
    let width = columns.div_ceil(wanted.min(TYPICAL_SMS / samples).max(1)).next_multiple_of(QUAD);
    let (along_depth, pitch) = if depth_stride == 1 { (true, column_stride) } else { (false, depth_stride) };
    let turns = |&line_bits: &usize| {
        let (along, across) = (1 << line_bits, CHAIN_THREADS >> line_bits);
        let (ways, slots) = if along_depth { (along, across) } else { (across, along) };
        // Each round over the columns ends with barriers, and takes at most a column for each thread.
        let rounds = if QUAD * slots > CHAIN_THREADS { 1 << 20 } else { width.div_ceil(QUAD * slots) };
        (rounds * (depth.div_ceil(QUAD * ways) + 1), ways)
    };
    let line_bits = (1..=CHAIN_THREADS.ilog2() as usize).min_by_key(turns).expect("the range is not empty");
    let product = Product { width, pitch, along_depth: along_depth.into(), line_bits, ..product };
    stage(launcher, PRODUCT, [samples, columns.div_ceil(width)], product);
}

/// Launches a product whose left factor has a row or two for each sample. Returns false for any other.
pub fn matmul(call: &Matmul, launcher: &mut Launcher) -> bool {
    let (&Matmul { a, b, slope_at, .. }, samples) = (call, call.a.view.shape.n);
    let ([depth, columns], rows) = (b.size(), a.size()[0] / samples);
    let is_plain = !a.transposed && b.activation == Activation::Identity && call.row_sums.is_none();
    let suits = is_plain && samples <= MOST_SAMPLES && rows <= 2;
    if suits {
        let mut gating = gating(call.gating);
        gating.out.by_sample = true;
        let product = Product {
            x: by_sample(input(a.view)),
            weights: input(b.view),
            bias: input(call.bias),
            slope_at: by_sample(input(slope_at.map(|at| at.view))),
            out: by_sample(output(call.out)),
            gating,
            rows,
            depth,
            columns,
            out_stride: rows * columns,
            factor: 1.0,
            activation: a.activation,
            slope_of: slope_at.map(|at| at.activation).unwrap_or_default(),
            ..Product::default()
        };
        launch_product(product, samples, b.t().strides(), launcher);
    }
    suits
}

/// `factor` times the sums of `count` neighbouring `parts`, whose `strides` lead to the next sample and channel.
pub fn sum(parts: View, strides: [usize; 2], count: usize, factor: f64, out: View, launcher: &mut Launcher) {
    let product = Product {
        weights: input(parts),
        out: by_sample(output(out)),
        rows: 1,
        depth: count,
        columns: out.sample_len(),
        sample_stride: strides[0],
        out_stride: out.stride,
        factor,
        ..Product::default()
    };
    launch_product(product, out.shape.n, [strides[1], 1], launcher);
}
