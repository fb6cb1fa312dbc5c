//! The cases of dense and depthwise convolutions.

use d2hu::backend::call::{Conv, ConvGradient, Depthwise, DepthwiseGradient};
use d2hu::backend::{
    Broadcast, Epilogue, Experts, Filter, Geometry, Moments, Normalization, Rectifier, Reduction, Shape, View,
};

use crate::case::{Case, POSITIVE};

/// Keeps one case to some hundredths of a second in the emulator.
const MOST_MULTIPLICATIONS: usize = 12_000_000;

pub fn wide(c: &mut Case) -> Geometry {
    Geometry::same(c.one_of(&[5, 7]))
}

pub fn dilated(c: &mut Case) -> Geometry {
    Geometry::dilated(3, c.pick(2..=16))
}

pub fn strided(c: &mut Case) -> Geometry {
    let size = c.one_of(&[1, 2, 3, 5, 7]);
    halving(c, size)
}

/// With PyTorch's padding or with TensorFlow's, which has one less before.
fn halving(c: &mut Case, size: usize) -> Geometry {
    let after = (size - 1) / 2;
    Geometry { padding: [after.saturating_sub(c.pick(0..=1)), after], ..Geometry::halving(size, 0) }
}

/// The shapes of a convolution's input and output.
fn convolved(c: &mut Case, geometry: Geometry, [inputs, outputs]: [usize; 2], most_values: usize) -> [Shape; 2] {
    let out = c.shape_within(outputs, most_values);
    // At stride 2, an odd side and the even one after it give the same output.
    let mut side = |side: usize| geometry.transposed_side(side) + c.pick(0..=geometry.stride - 1);
    [Shape::new(out.n, inputs, side(out.h), side(out.w)), out]
}

/// The input, the output and the weight.
fn conv_shapes(c: &mut Case, geometry: Geometry, experts: usize) -> [Shape; 3] {
    let (first, taps) = (c.channels(), geometry.size.pow(2));
    // A tile has 256 pixels, however small the map.
    let second = c.channels_within(MOST_MULTIPLICATIONS / (256 * taps * first));
    let (inputs, outputs) = if c.flip() { (first, second) } else { (second, first) };
    let most_values = MOST_MULTIPLICATIONS / (taps * inputs.max(16));
    let [x, y] = convolved(c, geometry, [inputs, outputs], most_values.min(300_000));
    [x, y, Shape::new(experts, outputs, taps, inputs)]
}

fn routing(c: &mut Case, x: Shape, experts: usize) -> Option<View> {
    (experts > 1).then(|| c.dense_of(Shape::new(x.n, 1, 1, experts), POSITIVE))
}

pub fn conv(c: &mut Case, geometry: Geometry, experts: usize, transposed: bool) -> Conv {
    let shapes = conv_shapes(c, geometry, experts);
    conv_between(c, shapes, geometry, transposed)
}

/// Few pixels and many channels, whose sum is shared out among blocks.
pub fn conv_long_sum(c: &mut Case) -> Conv {
    let (geometry, transposed) = (c.one_of(&[Geometry::same(3), Geometry::same(5), Geometry::halving(2, 0)]), c.flip());
    let (from, to) = (c.one_of(&[520, 541]), c.one_of(&[8, 40]));
    let channels = if transposed { [to, from] } else { [from, to] };
    let [x, y] = convolved(c, geometry, channels, 100 * channels[1]);
    conv_between(c, [x, y, Shape::new(1, y.c, geometry.size.pow(2), x.c)], geometry, transposed)
}

pub fn conv_transposed_gradient_of(c: &mut Case, inputs: usize, outputs: [usize; 2]) -> ConvGradient {
    let (geometry, outputs) = (Geometry::halving(4, 1), c.one_of(&outputs));
    let [x, dy] = convolved(c, geometry, [inputs, outputs], 20_000);
    let d_weight = c.out(Shape::new(1, dy.c, 16, x.c));
    ConvGradient { x: c.map(x), dy: c.map(dy), d_weight, experts: None, geometry }
}

/// All but the smallest tile are taken only where there are many tiles, which many small samples give cheaply.
pub fn conv_many_tiles(c: &mut Case, geometry: Geometry, from: usize, outputs: [usize; 2]) -> Conv {
    conv_of_samples(c, geometry, from, outputs, if outputs[0] < 32 { 32 } else { 16 })
}

pub fn conv_broad_tiles(c: &mut Case, outputs: [usize; 2]) -> Conv {
    conv_of_samples(c, Geometry::same(3), outputs[0], outputs, 32)
}

fn conv_of_samples(c: &mut Case, geometry: Geometry, from: usize, outputs: [usize; 2], columns: usize) -> Conv {
    let (to, transposed) = (c.one_of(&outputs), geometry.stride == 2);
    let samples = 100 / (geometry.stride.pow(2) * usize::div_ceil(to, 128)) + 1;
    let x = Shape::new(samples, from, c.pick(1..=16), columns - c.pick(0..=7));
    let out = Shape::new(x.n, to, geometry.stride * x.h, geometry.stride * x.w);
    let [input, output] = if transposed { [out, x] } else { [x, out] };
    let weight = Shape::new(1, output.c, geometry.size.pow(2), input.c);
    let mut call = conv_between(c, [input, output, weight], geometry, transposed);
    // SiLU would keep it off the large tiles.
    call.epilogue.activation.take_if(|&mut activation| activation == Rectifier::Silu && to > 16);
    call
}

/// Where tiles are very many, a block sums its moments over a run of them. Thin samples give that cheaply.
pub fn conv_runs_of_tiles(c: &mut Case) -> Conv {
    let shape = Shape::new(3, 8, 16 * 2731 - c.pick(0..=15), 1);
    let call = conv_between(c, [shape, shape, Shape::new(1, 8, 1, 8)], Geometry::same(1), false);
    Conv { epilogue: Epilogue { reduction: Some(Reduction::Moments(c.moments_out(8))), ..call.epilogue }, ..call }
}

fn conv_between(c: &mut Case, [input, output, weight]: [Shape; 3], geometry: Geometry, transposed: bool) -> Conv {
    let (x, out) = if transposed { (output, input) } else { (input, output) };
    let epilogue = epilogue(c, out, |c| match c.pick(0..=2) {
        0 => Broadcast::Bias(c.vector(out.c)),
        1 => Broadcast::MeanGradient(c.mean_gradient(out)),
        _ => Broadcast::Norm(running_norm(c, out.c)),
    });
    let filter = Filter { weight: c.dense(weight), routing: routing(c, x, weight.n) };
    Conv { x: c.map(x), filter, out: c.map_out(out), epilogue, geometry, transposed }
}

fn epilogue<B>(c: &mut Case, out: Shape, broadcast: impl FnOnce(&mut Case) -> B) -> Epilogue<B> {
    Epilogue {
        broadcast: (c.pick(0..=3) > 0).then(|| broadcast(c)),
        addend: c.maybe(|c| c.map(out)),
        activation: c.one_of(&[None, None, None, Some(Rectifier::Relu), Some(Rectifier::Silu)]),
        reduction: match c.pick(0..=3) {
            0 => None,
            1 => Some(Reduction::Means(c.means_out(out))),
            _ => Some(Reduction::Moments(c.moments_out(out.c))),
        },
    }
}

/// What inference folds into a convolution.
fn running_norm(c: &mut Case, channels: usize) -> Normalization {
    let moments = Moments { first: c.vector(channels), second: c.dense_of(Shape::vector(channels), POSITIVE) };
    Normalization { weight: c.vector(channels), bias: c.vector(channels), moments, count: None, epsilon: 1e-3 }
}

/// Muon's products: a 1×1 kernel for each sample, between as many channels as it has.
fn own_kernel_shapes(c: &mut Case) -> [Shape; 2] {
    let channels = c.channels();
    let x = c.shape_within(channels, (MOST_MULTIPLICATIONS / channels.max(16)).min(300_000));
    [x, Shape::new(x.n, channels, 1, channels)]
}

pub fn conv_own_kernels(c: &mut Case) -> Conv {
    let [x, weight] = own_kernel_shapes(c);
    Conv::plain([c.map(x), c.dense(weight), c.map_out(x)], Geometry::same(1), false)
}

pub fn conv_own_kernels_gradient(c: &mut Case) -> ConvGradient {
    let [shape, weight] = own_kernel_shapes(c);
    let (x, d_weight) = (c.map(shape), c.out(weight));
    ConvGradient { x, dy: x, d_weight, experts: None, geometry: Geometry::same(1) }
}

pub fn conv_gradient(c: &mut Case, geometry: Geometry, experts: usize) -> ConvGradient {
    let shapes = conv_shapes(c, geometry, experts);
    gradient_between(c, shapes, geometry)
}

fn gradient_between(c: &mut Case, [x, dy, weight]: [Shape; 3], geometry: Geometry) -> ConvGradient {
    let experts = routing(c, x, weight.n).map(|routing| Experts {
        weight: c.dense(weight),
        routing,
        d_routing: c.out(routing.shape),
    });
    ConvGradient { x: c.map(x), dy: c.map(dy), d_weight: c.out(weight), experts, geometry }
}

pub fn any_conv(c: &mut Case, geometry: fn(&mut Case) -> Geometry, transposed: bool) -> Conv {
    let geometry = geometry(c);
    conv(c, geometry, 1, transposed)
}

pub fn any_conv_gradient(c: &mut Case, geometry: fn(&mut Case) -> Geometry) -> ConvGradient {
    let geometry = geometry(c);
    conv_gradient(c, geometry, 1)
}

/// With the input, the output and the weight.
fn depthwise_shapes(c: &mut Case) -> (Geometry, [Shape; 3]) {
    let (size, channels) = (c.one_of(&[3, 5]), c.channels());
    let geometry = if c.flip() { halving(c, size) } else { Geometry::same(size) };
    let [x, y] = convolved(c, geometry, [channels; 2], 100_000);
    (geometry, [x, y, Shape::new(1, 1, size * size, channels)])
}

pub fn depthwise(c: &mut Case, transposed: bool) -> Depthwise {
    let (geometry, [input, output, weight]) = depthwise_shapes(c);
    let (x, out) = if transposed { (output, input) } else { (input, output) };
    let epilogue = epilogue(c, out, |c| running_norm(c, out.c));
    Depthwise { x: c.map(x), weight: c.dense(weight), out: c.map_out(out), epilogue, geometry, transposed }
}

pub fn depthwise_gradient(c: &mut Case) -> DepthwiseGradient {
    let (geometry, [x, dy, weight]) = depthwise_shapes(c);
    DepthwiseGradient { x: c.map(x), dy: c.map(dy), d_weight: c.out(weight), geometry }
}

/// A 3D kernel or a planar one, with or without a stride, and the input, the output and the weight of it on volumes.
fn volume_shapes(c: &mut Case, experts: usize) -> (Geometry, [Shape; 3]) {
    let planar = c.one_of(&[Geometry::same(3), Geometry::same(3), Geometry::halving(4, 1), Geometry::same(1)]);
    let (geometry, [inputs, outputs]) =
        (planar.in_3d(c.pick(0..=3) > 0), [(); 2].map(|()| c.one_of(&[1, 8, 13, 16, 40])));
    let (n, sides) = (c.pick(1..=3), [c.pick(1..=4), c.one_of(&[1, 4, 7, 17]), c.one_of(&[1, 4, 9, 18])]);
    let y = Shape::volume(n, outputs, sides);
    (geometry, [geometry.output(y, inputs, true), y, Shape::new(experts, outputs, geometry.tap_count(), inputs)])
}

pub fn conv_of_volumes(c: &mut Case, transposed: bool) -> Conv {
    let experts = c.one_of(&[1, 2]);
    let (geometry, shapes) = volume_shapes(c, experts);
    conv_between(c, shapes, geometry, transposed)
}

pub fn conv_gradient_of_volumes(c: &mut Case) -> ConvGradient {
    let experts = c.one_of(&[1, 2]);
    let (geometry, shapes) = volume_shapes(c, experts);
    gradient_between(c, shapes, geometry)
}

/// Every other volume has values that would swamp its neighbours' results, if a tap ever read past a volume's end.
pub fn conv_keeps_to_each_volume(c: &mut Case) -> Conv {
    let (geometry, transposed) = (c.one_of(&[Geometry::same(3), Geometry::halving(4, 1)]).in_3d(true), c.flip());
    let y = Shape::volume(3, 8, [c.pick(1..=3), 4, 5]);
    let [x, out] = if transposed { [y, geometry.output(y, 8, true)] } else { [geometry.output(y, 8, true), y] };
    let (view, mut drawn) = (c.map_out(x), 0);
    let x = c.fill(view, |random| {
        drawn += 1;
        POSITIVE(random) * if (drawn - 1) / view.sample_len() == 1 { 0.0 } else { 1e4 }
    });
    Conv::plain(
        [x, c.dense_of(Shape::new(1, 8, geometry.tap_count(), 8), POSITIVE), c.map_out(out)],
        geometry,
        transposed,
    )
}

/// Few voxels and many channels, whose sum is split among blocks.
pub fn conv_long_sum_of_volumes(c: &mut Case) -> Conv {
    let (x, geometry) = (Shape::volume(1, 200, [2, 3, 4]), Geometry::same(3).in_3d(true));
    conv_between(c, [x, Shape { c: 24, ..x }, Shape::new(1, 24, 27, x.c)], geometry, false)
}

/// The larger tiles, which many thin slices make worth taking.
pub fn conv_many_slices(c: &mut Case) -> Conv {
    let (x, outputs) = (Shape::volume(2, 16, [60, 3, 15]), c.one_of(&[16, 32, 64]));
    conv_between(
        c,
        [x, Shape { c: outputs, ..x }, Shape::new(1, outputs, 27, x.c)],
        Geometry::same(3).in_3d(true),
        false,
    )
}
