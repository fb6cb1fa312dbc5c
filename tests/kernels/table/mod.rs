//! The table of cases. Each line becomes four tests: both kernel paths, in the emulator and on a GPU.

mod conv;

use d2hu::backend::call::*;
use d2hu::backend::{
    Activation, Augmentation, Call, FusedOperand, Gating, Geometry, Layout, Matrix, Moments, Prologue, Resampling,
    Shape, Smoothing, Unpooling, View,
};

use self::conv::*;
use crate::case::{Case, POSITIVE, SIGNED, ZERO, planes};

pub struct Line {
    pub name: &'static str,
    pub describe: fn(&mut Case) -> Call,
    /// A line of large cases gets this many times fewer.
    pub fewer: u32,
}

macro_rules! table {
    ($($name:ident $(/ $fewer:literal)?: $describe:expr;)+) => {
        pub const TABLE: &[Line] = &[$($name::LINE),+];
        $(mod $name {
            use super::*;
            pub const LINE: Line = Line {
                name: stringify!($name),
                describe: |case| {
                    let describe: fn(&mut Case) -> _ = $describe;
                    describe(case).into()
                },
                fewer: 1 $(* $fewer)?,
            };
            on_every_target!(|target| crate::fuzz::fuzz(target, &LINE));
        })+
    };
}

table! {
    conv_1x1: |c| conv(c, Geometry::same(1), 1, false);
    conv_1x1_adjoint: |c| conv(c, Geometry::same(1), 1, true);
    conv_1x1_gradient: |c| conv_gradient(c, Geometry::same(1), 1);
    conv_3x3: |c| conv(c, Geometry::same(3), 1, false);
    conv_3x3_adjoint: |c| conv(c, Geometry::same(3), 1, true);
    conv_3x3_gradient: |c| conv_gradient(c, Geometry::same(3), 1);
    conv_dynamic: |c| conv(c, Geometry::same(3), MAX_EXPERTS, false);
    conv_dynamic_adjoint: |c| conv(c, Geometry::same(3), MAX_EXPERTS, true);
    conv_dynamic_gradient: |c| conv_gradient(c, Geometry::same(3), MAX_EXPERTS);
    conv_own_kernels: conv_own_kernels;
    conv_own_kernels_gradient: conv_own_kernels_gradient;
    conv_transposed: |c| conv(c, Geometry::halving(4, 1), 1, true);
    conv_transposed_adjoint: |c| conv(c, Geometry::halving(4, 1), 1, false);
    conv_transposed_gradient: |c| conv_gradient(c, Geometry::halving(4, 1), 1);
    conv_wide: |c| any_conv(c, wide, false);
    conv_wide_adjoint: |c| any_conv(c, wide, true);
    conv_wide_gradient: |c| any_conv_gradient(c, wide);
    conv_strided: |c| any_conv(c, strided, false);
    conv_strided_adjoint: |c| any_conv(c, strided, true);
    conv_strided_gradient: |c| any_conv_gradient(c, strided);
    conv_dilated: |c| any_conv(c, dilated, false);
    conv_dilated_adjoint: |c| any_conv(c, dilated, true);
    conv_dilated_gradient: |c| any_conv_gradient(c, dilated);
    conv_3x3_of_one_block / 16: |c| conv_many_tiles(c, Geometry::same(3), 8, [8, 3]);
    conv_1x1_tiles_of_8 / 16: |c| conv_many_tiles(c, Geometry::same(1), 40, [8, 3]);
    conv_1x1_tiles_of_16 / 16: |c| conv_many_tiles(c, Geometry::same(1), 40, [16, 13]);
    conv_1x1_tiles_of_32 / 16: |c| conv_many_tiles(c, Geometry::same(1), 40, [32, 27]);
    conv_1x1_tiles_of_64 / 16: |c| conv_many_tiles(c, Geometry::same(1), 40, [64, 52]);
    conv_1x1_tiles_of_128 / 16: |c| conv_many_tiles(c, Geometry::same(1), 40, [128, 250]);
    conv_3x3_tiles_of_8 / 16: |c| conv_many_tiles(c, Geometry::same(3), 24, [8, 3]);
    conv_3x3_tiles_of_16 / 16: |c| conv_many_tiles(c, Geometry::same(3), 24, [16, 13]);
    conv_3x3_tiles_of_32 / 16: |c| conv_many_tiles(c, Geometry::same(3), 24, [32, 27]);
    conv_3x3_tiles_of_64 / 16: |c| conv_many_tiles(c, Geometry::same(3), 24, [64, 52]);
    conv_3x3_tiles_of_128 / 16: |c| conv_many_tiles(c, Geometry::same(3), 24, [128, 250]);
    conv_transposed_tiles_of_8 / 16: |c| conv_many_tiles(c, Geometry::halving(4, 1), 24, [8, 3]);
    conv_transposed_tiles_of_16 / 16: |c| conv_many_tiles(c, Geometry::halving(4, 1), 24, [16, 13]);
    conv_transposed_tiles_of_32 / 16: |c| conv_many_tiles(c, Geometry::halving(4, 1), 24, [32, 27]);
    conv_transposed_tiles_of_64 / 16: |c| conv_many_tiles(c, Geometry::halving(4, 1), 24, [64, 52]);
    conv_transposed_tiles_of_128 / 16: |c| conv_many_tiles(c, Geometry::halving(4, 1), 24, [128, 250]);
    conv_3x3_broad_tiles_of_32 / 16: |c| conv_broad_tiles(c, [32, 27]);
    conv_3x3_broad_tiles_of_64 / 16: |c| conv_broad_tiles(c, [64, 52]);
    conv_long_sum / 4: conv_long_sum;
    conv_transposed_narrow_gradient / 16: |c| conv_transposed_gradient_of(c, 24, [32, 27]);
    conv_transposed_wide_gradient / 16: |c| conv_transposed_gradient_of(c, 72, [128, 136]);
    conv_runs_of_tiles / 64: conv_runs_of_tiles;
    conv_of_volumes / 2: |c| conv_of_volumes(c, false);
    conv_of_volumes_adjoint / 2: |c| conv_of_volumes(c, true);
    conv_of_volumes_gradient / 2: conv_gradient_of_volumes;
    conv_keeps_to_each_volume / 4: conv_keeps_to_each_volume;
    conv_long_sum_of_volumes / 16: conv_long_sum_of_volumes;
    conv_many_slices / 16: conv_many_slices;
    depthwise_forward: |c| depthwise(c, false);
    depthwise_adjoint: |c| depthwise(c, true);
    depthwise_gradient: depthwise_gradient;
    warp: warp;
    unblock: unblock;
    channel_sums: channel_sums;
    norm: norm;
    norm_gradient: norm_gradient;
    batch_norm: |c| batch_norm(c, small_or_large);
    batch_norm_gradient: |c| batch_norm_gradient(c, small_or_large);
    batch_norm_in_many_turns / 8: |c| batch_norm(c, many_turns);
    batch_norm_gradient_in_many_turns / 4: |c| batch_norm_gradient(c, many_turns);
    batch_norm_gradient_of_head: |c| batch_norm_gradient_of_expanded(c, small_or_large, false);
    batch_norm_gradient_of_pool: |c| batch_norm_gradient_of_expanded(c, small_or_large, true);
    batch_norm_gradient_of_pool_in_many_turns / 4: |c| batch_norm_gradient_of_expanded(c, many_turns, true);
    resample: resample;
    resample_gradient: resample_gradient;
    pool_depth: pool_depth;
    pool_depth_gradient: pool_depth_gradient;
    pool: |c| pool(c, Case::shape);
    pool_in_deep_cubes / 8: |c| pool(c, many_cubes);
    combine: |c| combine(c, false);
    unpool: |c| combine(c, true);
    dot: dot;
    gate_gradient: |c| gate_gradient(c, Case::shape);
    gate_gradient_in_deep_cubes / 8: |c| gate_gradient(c, many_cubes);
    matmul: matmul;
    matmul_of_samples: matmul_of_samples;
    matmul_long_sum / 4: matmul_long_sum;
    channel_mix: channel_mix;
    softmax: softmax;
    softmax_gradient: softmax_gradient;
    plane_conv: plane_conv;
    plane_conv_gradient: plane_conv_gradient;
    activate_sums: activate_sums;
    activate: activate;
    activate_gradient: activate_gradient;
    loss_sums: loss_sums;
    loss_value: loss_value;
    loss_gradient: loss_gradient;
    finite_check: finite_check;
    adam: adam;
    momentum: momentum;
    polynomial: polynomial;
    muon_update: muon_update;
    update_running: update_running;
}

/// The seed's half keeps the CPU reference's perturbations from changing its whole part.
fn augmentation(c: &mut Case) -> Augmentation {
    let mut values = [0.0; Augmentation::LEN];
    values.fill_with(|| c.draw(SIGNED) as f32 * 0.6);
    let (drawn, none): (Augmentation, _) = (bytemuck::cast_slice(&values)[0], Augmentation::NONE);
    let (bend, blur) = c.one_of(&[(none.bend, none.blur), (drawn.bend, none.blur), (drawn.bend, drawn.blur)]);
    Augmentation { bend, blur, gamma: c.one_of(&[1.0, 0.7, 1.5]), seed: 1234.5, ..drawn }
}

/// Half of the time, a picture.
fn maybe_volume(c: &mut Case, channels: usize, most: usize) -> Shape {
    let slices = c.one_of(&[1, 1, 2, 5]);
    let slice = c.shape_within(channels, most / slices);
    slice.with_sides([slices, slice.h, slice.w])
}

fn warp(c: &mut Case) -> Warp {
    let channels = c.one_of(&[1, 3, 8, 11]);
    let shape = maybe_volume(c, channels, 100_000);
    let warps = c.maybe(|c| {
        let drawn: Vec<_> = (0..shape.n).map(|_| augmentation(c)).collect();
        let mut values = bytemuck::cast_slice::<_, f32>(&drawn).iter();
        c.dense_of(Shape::new(shape.n, 1, 1, Augmentation::LEN), |_| values.next().copied().unwrap().into())
    });
    let labels = warps.map(|_| c.labels(shape, 200));
    let out_labels = labels.map(|labels| c.buffer(Layout::Label, labels.shape));
    Warp { images: c.dense(shape), labels, warps, out: c.map_out(shape), out_labels }
}

fn unblock(c: &mut Case) -> Unblock {
    let shape = c.shape();
    Unblock { x: c.map(shape), out: c.out(shape) }
}

fn channel_sums(c: &mut Case) -> ChannelSums {
    let shape = c.shape();
    let (x, sums) = (c.map(shape), c.moments_out(shape.c));
    if c.pick(0..=2) == 0 {
        return ChannelSums { x, dy: x, norm: None, sums, activation: Activation::Identity };
    }
    let norm = c.maybe(|c| c.norm(shape.c, shape.n * shape.area()));
    ChannelSums { x, dy: c.map(shape), norm, sums, activation: c.activation() }
}

fn norm(c: &mut Case) -> Norm {
    let shape = c.shape();
    let (x, norm) = (c.map_out(shape), c.maybe(|c| c.norm(shape.c, shape.n * shape.area())));
    let (addend, observed) =
        (c.maybe(|c| c.map(shape)), norm.and_then(|norm| norm.count).map(|_| c.moments_out(shape.c)));
    let means = c.maybe(|c| c.means_out(shape));
    Norm { x: c.logits(x), norm, addend, out: c.map_out(shape), observed, means, activation: c.activation() }
}

/// A map that one block takes whole, as often as one that it does not.
fn small_or_large(c: &mut Case) -> Shape {
    let (channels, pixels) = (c.channels(), c.one_of(&[1000, 10_000]));
    c.shape_within(channels, (pixels * channels.next_multiple_of(8)).min(400_000))
}

/// More turns than blocks run at once, so that each block takes several. Thin samples give that cheaply.
fn many_turns(c: &mut Case) -> Shape {
    Shape::new(c.pick(200..=260), c.one_of(&[61, 72]), c.size(5), c.size(5))
}

fn batch_norm(c: &mut Case, shape: fn(&mut Case) -> Shape) -> BatchNorm {
    let shape = shape(c);
    BatchNorm {
        x: c.map(shape),
        weight: c.vector(shape.c),
        bias: c.vector(shape.c),
        addend: c.maybe(|c| c.map(shape)),
        out: c.map_out(shape),
        sums: c.moments_out(shape.c),
        observed: c.maybe(|c| c.moments_out(shape.c)),
        means: c.maybe(|c| c.means_out(shape)),
        epsilon: c.one_of(&[1e-5, 1e-3]),
        activation: c.activation(),
    }
}

fn batch_norm_gradient(c: &mut Case, shape: fn(&mut Case) -> Shape) -> BatchNormGradient {
    let shape = shape(c);
    let (x, norm) = (c.map(shape), c.norm(shape.c, shape.n * shape.area()));
    let Prologue { map, scale, mean_gradient, .. } = c.prologue(shape);
    let operand = FusedOperand { map, indices: None, scale, mean_gradient, addend: c.maybe(|c| c.map(shape)) };
    let dy = c.one_of(&[map.into(), operand]);
    BatchNormGradient { x, dy, norm, out: c.map_out(shape), sums: c.moments_out(shape.c), activation: c.activation() }
}

/// Before a head of one class, or a max pooling.
fn batch_norm_gradient_of_expanded(c: &mut Case, shape: fn(&mut Case) -> Shape, is_pooled: bool) -> BatchNormGradient {
    let drawn = shape(c);
    let half = Shape { h: drawn.h.div_ceil(2), w: drawn.w.div_ceil(2), ..drawn };
    let shape =
        if is_pooled { Shape { h: 2 * half.h, w: 2 * half.w, ..drawn } } else { Shape { c: drawn.c.max(2), ..drawn } };
    let expansion = match is_pooled {
        true => FusedOperand { indices: Some(c.indices(half)), ..c.map(half).into() },
        false => FusedOperand { scale: Some(c.vector(shape.c)), ..c.map(Shape { c: 1, ..shape }).into() },
    };
    let (x, norm, addend) = (c.map(shape), c.norm(shape.c, shape.n * shape.area()), c.maybe(|c| c.map(shape)));
    let (dy, out) = (FusedOperand { addend, ..expansion }, c.map_out(shape));
    BatchNormGradient { x, dy, norm, out, sums: c.moments_out(shape.c), activation: c.activation() }
}

fn norm_gradient(c: &mut Case) -> NormGradient {
    let shape = c.shape();
    let (x, norm) = (c.map_out(shape), c.maybe(|c| c.norm(shape.c, shape.n * shape.area())));
    let sums = norm.map(|_| c.gradient_sums(shape.c, shape.n * shape.area()));
    NormGradient { x: c.logits(x), dy: c.map(shape), norm, sums, out: c.map_out(shape), activation: c.activation() }
}

/// With the input and the output.
fn resample_shapes(c: &mut Case) -> (Resampling, [Shape; 2]) {
    let (mode, channels) =
        (c.one_of(&[Resampling::MaxPool, Resampling::AveragePool, Resampling::Bilinear]), c.channels());
    let small = c.shape_within(channels, 50_000);
    let large = Shape { h: 2 * small.h, w: 2 * small.w, ..small };
    (mode, if mode == Resampling::Bilinear { [small, large] } else { [large, small] })
}

fn resample(c: &mut Case) -> Resample {
    let (mode, [x, out]) = resample_shapes(c);
    let indices =
        (mode == Resampling::MaxPool && c.flip()).then(|| c.buffer(Layout::Index, Shape { c: out.blocks(), ..out }));
    Resample { x: c.map(x), out: c.map_out(out), indices, mode }
}

fn resample_gradient(c: &mut Case) -> ResampleGradient {
    let (mode, [input, dy]) = resample_shapes(c);
    let (indices, addend) = ((mode == Resampling::MaxPool).then(|| c.indices(dy)), c.maybe(|c| c.map(input)));
    ResampleGradient { indices, dy: c.map(dy), addend, out: c.map_out(input), mode }
}

/// A cube has several channel blocks only where cubes are many, which many small samples give cheaply.
fn many_cubes(c: &mut Case) -> Shape {
    Shape::new(c.pick(60..=120), c.one_of(&[67, 72, 80]), c.size(12), c.size(12))
}

fn pool(c: &mut Case, shape: fn(&mut Case) -> Shape) -> Pool {
    let shape = shape(c);
    let positions = planes(shape, 1).map(|plane| c.buffer(Layout::Index, plane));
    Pool { x: c.map(shape), pooled: planes(shape, 2).map(|plane| c.out(plane)), positions }
}

fn combine(c: &mut Case, unpool: bool) -> Combine {
    let shape = c.shape();
    let terms = (0..c.one_of(&[0, 1, 1, MAX_TERMS, MAX_TERMS])).map(|_| c.prologue(shape)).collect();
    let unpooling = unpool.then(|| Unpooling { gradients: c.some_planes(shape, 2), positions: c.positions(shape) });
    Combine { terms, unpooling, out: c.map_out(shape), means: (!unpool && c.flip()).then(|| c.means_out(shape)) }
}

fn dot(c: &mut Case) -> Dot {
    let shape = c.shape();
    let (out, factor) = (c.means_out(shape), c.one_of(&[1.0, 1.0 / shape.area() as f64]));
    Dot { x: c.prologue(shape), other: c.maybe(|c| c.map(shape)), out, factor }
}

fn gate_gradient(c: &mut Case, shape: fn(&mut Case) -> Shape) -> GateGradient {
    let shape = shape(c);
    GateGradient { dy: c.prologue(shape), x: c.map(shape), out: planes(shape, 1).map(|plane| c.out(plane)) }
}

fn matrix(c: &mut Case, rows: usize, columns: usize, activation: Activation) -> Matrix {
    let transposed = c.flip();
    let shape = if transposed { Shape::new(columns, 1, 1, rows) } else { Shape::new(rows, 1, 1, columns) };
    Matrix { view: c.dense(shape), transposed, activation }
}

fn gating(c: &mut Case, shape: Shape) -> Option<Gating> {
    c.maybe(|c| Gating { out: c.out(shape), factor: c.one_of(&[1.0, 1.0 / 3.0]) })
}

fn matmul(c: &mut Case) -> Matmul {
    let mut most = [40, 150, 600];
    most.rotate_left(c.pick(0..=2));
    let [rows, depth, columns] = most.map(|most| c.size(most));
    let ([first, second, third], out) = ([(); 3].map(|()| c.activation()), Shape::new(rows, 1, 1, columns));
    Matmul {
        a: matrix(c, rows, depth, first),
        b: matrix(c, depth, columns, second),
        bias: c.maybe(|c| c.vector(columns)),
        slope_at: c.maybe(|c| Matrix { view: c.dense(out), transposed: false, activation: third }),
        out: c.out(out),
        row_sums: c.maybe(|c| c.out(Shape::vector(rows))),
        gating: gating(c, out),
    }
}

/// A linear layer or its gradient, with a row or two for each sample.
fn matmul_of_samples(c: &mut Case) -> Matmul {
    let ([samples, rows], mut most) = ([c.pick(1..=5), c.pick(1..=2)], [100, 1500]);
    most.rotate_left(c.pick(0..=1));
    let [depth, columns] = most.map(|most| c.size(most));
    let (x, out) = (Shape::new(samples, rows, 1, depth), Shape::new(samples, rows, 1, columns));
    Matmul {
        a: Matrix { activation: c.activation(), ..c.dense(x).into() },
        b: matrix(c, depth, columns, Activation::Identity),
        bias: c.maybe(|c| c.vector(columns)),
        slope_at: c.maybe(|c| Matrix { activation: c.activation(), ..c.dense(out).into() }),
        out: c.out(out),
        row_sums: None,
        gating: gating(c, out),
    }
}

/// The gradient of a matrix that many rows were multiplied by.
fn matmul_long_sum(c: &mut Case) -> Matmul {
    let [rows, depth, columns] = [c.size(100), 257 + c.size(3000), c.size(100)];
    let [a, b] =
        [[rows, depth], [depth, columns]].map(|[rows, columns]| matrix(c, rows, columns, Activation::Identity));
    Matmul::plain(a, b, c.out(Shape::new(rows, 1, 1, columns)))
}

fn channel_mix(c: &mut Case) -> ChannelMix {
    let (inputs, outputs) = (c.pick(1..=MAX_MIXED_CHANNELS), c.pick(1..=MAX_MIXED_CHANNELS));
    let out = c.shape_within(outputs, 100_000);
    ChannelMix {
        x: (c.pick(0..=5) > 0).then(|| c.dense(Shape { c: inputs, ..out })),
        addend: c.maybe(|c| c.dense(out)),
        out: c.out(out),
        weights: [[(); MAX_MIXED_CHANNELS]; MAX_MIXED_CHANNELS]
            .map(|row| row.map(|()| c.one_of(&[0.0, 1.0, -0.5, 0.3]))),
        constant: c.one_of(&[0.0, 0.7]),
    }
}

fn softmax_shape(c: &mut Case) -> Shape {
    let channels = c.one_of(&[1, 2, 4, MAX_EXPERTS, 11]);
    c.shape_within(channels, 30_000)
}

fn softmax(c: &mut Case) -> Softmax {
    let shape = softmax_shape(c);
    let x = c.out(shape);
    Softmax { x: c.logits(x), out: c.out(shape) }
}

fn softmax_gradient(c: &mut Case) -> SoftmaxGradient {
    let shape = softmax_shape(c);
    SoftmaxGradient { y: c.dense_of(shape, POSITIVE), dy: c.dense(shape), out: c.out(shape) }
}

fn pool_depth(c: &mut Case) -> PoolDepth {
    let (mode, channels) = (c.one_of(&[Resampling::MaxPool, Resampling::AveragePool]), c.channels());
    let out = maybe_volume(c, channels, 50_000);
    PoolDepth { x: c.map(Shape { d: 2 * out.d, h: 2 * out.h, ..out }), out: c.map_out(out), mode }
}

fn pool_depth_gradient(c: &mut Case) -> PoolDepthGradient {
    let PoolDepth { x, out, mode } = pool_depth(c);
    PoolDepthGradient { x: (mode == Resampling::MaxPool).then_some(x), dy: c.map(out.shape), out: c.map_out(x.shape) }
}

/// One plane, and the size of its parts.
fn plane_in_parts(c: &mut Case) -> (Shape, [usize; 2]) {
    let [down, across] = c.one_of(&[[1, 1], [1, 1], [3, 1], [1, 4]]);
    let part = c.shape_within(1, 200_000 / (down * across));
    (Shape { h: down * part.h, w: across * part.w, ..part }, [part.h, part.w])
}

const PLANE_WEIGHT: Shape = Shape::new(1, 2, PLANE_KERNEL, PLANE_KERNEL);

fn plane_conv(c: &mut Case) -> PlaneConv {
    let ((one, part), transposed) = (plane_in_parts(c), c.flip());
    let (x, out) = if transposed { (one, Shape { c: 2, ..one }) } else { (Shape { c: 2, ..one }, one) };
    let gating = if transposed { None } else { gating(c, out) };
    PlaneConv { x: c.dense(x), weight: c.dense(PLANE_WEIGHT), out: c.out(out), gating, part, transposed }
}

fn plane_conv_gradient(c: &mut Case) -> PlaneConvGradient {
    let (dy, part) = plane_in_parts(c);
    PlaneConvGradient { x: c.dense(Shape { c: 2, ..dy }), dy: c.dense(dy), d_weight: c.out(PLANE_WEIGHT), part }
}

fn activate(c: &mut Case) -> Activate {
    let most = c.one_of(&[2000, 1_000_000]);
    let shape = c.shape_within(1, most);
    let (x, norm, scale) = (c.out(shape), c.maybe(|c| c.norm(1, shape.count())), c.maybe(|c| c.scalar(&[0.3])));
    let observed = norm.and_then(|norm| norm.count).map(|_| c.moments_out(1));
    Activate { x: c.logits(x), norm, scale, out: c.out(shape), observed, activation: c.activation() }
}

fn activate_sums(c: &mut Case) -> ActivateSums {
    let Activate { x, norm, scale, activation, .. } = activate(c);
    let (dy, d_scale) = (c.maybe(|c| c.dense(x.shape)).unwrap_or(x), c.maybe(|c| c.out(Shape::SCALAR)));
    ActivateSums { x, dy, norm, scale, sums: c.moments_out(1), d_scale, activation }
}

fn activate_gradient(c: &mut Case) -> ActivateGradient {
    let Activate { x, norm, scale, out, activation, .. } = activate(c);
    let sums = norm.map(|_| c.gradient_sums(1, x.shape.count()));
    ActivateGradient { x, dy: c.dense(x.shape), norm, scale, sums, out, activation }
}

fn loss_sums(c: &mut Case) -> LossSums {
    let (classes, stride) = (c.one_of(&[1, 1, 2, 8, 11, 254]), c.one_of(&[1, 1, 2, 4, 16]));
    let (shape, depth_stride) = (maybe_volume(c, classes, 200_000 / stride), c.one_of(&[1, 1, 2]));
    let (logits, labels) = (
        c.map_out(shape),
        c.labels(
            Shape { d: shape.d * depth_stride, h: shape.h * stride * depth_stride, w: shape.w * stride, ..shape },
            classes,
        ),
    );
    LossSums { logits: c.logits(logits), labels, sums: c.out(Shape::new(1, 1, classes, LOSS_SUMS)) }
}

/// Sums as they are for a batch of some pixels, or for one in which all are ignored.
fn given_loss_sums(c: &mut Case, classes: usize) -> View {
    let pixels = c.one_of(&[0.0, 1.0, 50.0, 1e6]);
    c.dense_of(Shape::new(1, 1, classes, LOSS_SUMS), |random| pixels * POSITIVE(random))
}

fn loss_value(c: &mut Case) -> LossValue {
    let classes = c.size(254);
    let (addend, bce_weight) = (c.maybe(|c| c.vector(1)), c.one_of(&[0.5, 1.0]));
    LossValue { sums: given_loss_sums(c, classes), addend, out: c.out(Shape::SCALAR), bce_weight }
}

fn loss_gradient(c: &mut Case) -> LossGradient {
    let LossSums { logits, labels, .. } = loss_sums(c);
    let (sums, dy) = (given_loss_sums(c, logits.shape.c), c.scalar(&[1.0, -0.7]));
    LossGradient { logits, labels, sums, dy, out: c.map_out(logits.shape), bce_weight: c.one_of(&[0.5, 1.0]) }
}

/// The flat buffers of parameters are padded to four values.
fn flat_shape(c: &mut Case) -> Shape {
    Shape::vector(4 * c.size(40_000))
}

fn finite_check(c: &mut Case) -> FiniteCheck {
    let [loss, gradients, observed] = [Shape::SCALAR, flat_shape(c), flat_shape(c)].map(|shape| c.dense(shape));
    if let Some(spoiled) = c.one_of(&[None, None, Some(loss), Some(gradients), Some(gradients), Some(observed)]) {
        let value = c.one_of(&[f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 1e30]);
        c.plant(spoiled, value);
    }
    FiniteCheck { loss, gradients, observed, finite: c.scalar(&[0.0, 1.0]), steps: c.scalar(&[0.0, 41.0]) }
}

/// Whether the step was finite, and its number.
fn step_state(c: &mut Case) -> (View, View) {
    (c.scalar(&[1.0, 1.0, 1.0, 0.0]), c.scalar(&[1.0, 2.0, 9.0, 11.0, 72.0, 100_000.0]))
}

fn adam(c: &mut Case) -> Adam {
    let (shape, (finite, steps)) = (flat_shape(c), step_state(c));
    let (first, second) = if c.flip() { (SIGNED, POSITIVE) } else { (ZERO, ZERO) };
    let moments = Moments { first: c.dense_of(shape, first), second: c.dense_of(shape, second) };
    let (rate, weight_decay) = (c.scalar(&[0.1, 3e-4]), c.one_of(&[0.0, 1e-4, 0.1]));
    Adam {
        gradients: c.dense(shape),
        rate,
        finite,
        steps,
        weights: c.dense(shape),
        moments,
        weight_decay,
        decoupled: c.flip(),
    }
}

/// Matrices as a feature map and as flat values, and whether the one is the other's transpose.
fn muon_shapes(c: &mut Case) -> (Shape, Shape, bool) {
    let (channels, transposed) = (c.channels(), c.flip());
    let map = c.shape_within(channels, 100_000);
    let (rows, columns) = if transposed { (map.area(), map.c) } else { (map.c, map.area()) };
    (map, Shape::new(map.n, 1, rows, columns), transposed)
}

fn momentum(c: &mut Case) -> Momentum {
    let ((map, flat, transposed), (finite, _)) = (muon_shapes(c), step_state(c));
    let [gradients, velocity] = [(); 2].map(|()| if c.flip() { c.dense_of(flat, ZERO) } else { c.dense(flat) });
    Momentum { gradients, finite, velocity, out: c.map_out(map), transposed }
}

fn polynomial(c: &mut Case) -> Polynomial {
    let side = c.channels();
    let shape = Shape::new(c.pick(1..=3), side, 1, side);
    Polynomial { x: c.dense(shape), squared: c.dense(shape), out: c.out(shape), coefficients: [3.4, -4.7, 2.0] }
}

fn muon_update(c: &mut Case) -> MuonUpdate {
    let ((map, flat, transposed), (finite, _)) = (muon_shapes(c), step_state(c));
    MuonUpdate { x: c.map(map), rate: c.scalar(&[0.1, 3e-4]), finite, weights: c.dense(flat), scale: 3.4, transposed }
}

fn update_running(c: &mut Case) -> UpdateRunning {
    let (shape, (finite, steps)) = (flat_shape(c), step_state(c));
    let smoothing =
        Smoothing { pace: c.one_of(&[1, 5, 64]), least: c.one_of(&[0.0, 0.1]), every: c.one_of(&[1, 2, 8]) };
    UpdateRunning { observed: c.dense(shape), finite, steps, running: c.dense(shape), smoothing }
}
