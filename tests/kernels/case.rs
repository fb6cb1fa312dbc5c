//! Builds one random call, with its buffers and inputs, from a tape of choices that proptest can shrink.

use std::ops::RangeInclusive;

use d2hu::backend::{Activation, IGNORED, LANES, Layout, Moments, Normalization, Planes, Prologue, Shape, View};
use d2hu::engine::plan::{Lifetime, Program};
use d2hu::verify::is_padding;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

/// More choices than any case makes.
pub const TAPE_LEN: usize = 160;

pub struct Case {
    /// A choice of 0 always means the smallest or plainest option.
    tape: std::vec::IntoIter<u16>,
    random: ChaCha8Rng,
    pub program: Program,
    pub inputs: Vec<(View, Vec<f64>)>,
}

/// Draws one value of a tensor.
pub type Draw = fn(&mut ChaCha8Rng) -> f64;

pub const SIGNED: Draw = |random| random.random_range(-2.0..2.0);
pub const ZERO: Draw = |_| 0.0;
pub const POSITIVE: Draw = |random| random.random_range(0.05..1.0);
const TIES: Draw = |random| random.random_range(-2..=2).into();
const RECTIFIED: Draw = |random| SIGNED(random).max(0.0);
/// A maximum that starts from zero, or sees the padding, is wrong on these.
const NEGATIVE: Draw = |random| random.random_range(-4.0..-3.0);
const SATURATED: Draw = |random| [-100.0, 100.0, 8.0 * SIGNED(random)][random.random_range(0..3)];

impl Case {
    pub fn new(tape: Vec<u16>, seed: u64) -> Self {
        let random = ChaCha8Rng::seed_from_u64(seed);
        Self { tape: tape.into_iter(), random, program: Program::default(), inputs: vec![] }
    }

    pub fn pick(&mut self, range: RangeInclusive<usize>) -> usize {
        let choice = usize::from(self.tape.next().expect("TAPE_LEN is too short"));
        range.start() + ((choice * (range.end() - range.start() + 1)) >> 16)
    }

    /// A value that is not on the tape.
    pub fn draw(&mut self, draw: Draw) -> f64 {
        draw(&mut self.random)
    }

    pub fn flip(&mut self) -> bool {
        self.pick(0..=1) == 1
    }

    pub fn one_of<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.pick(0..=options.len() - 1)]
    }

    pub fn maybe<T>(&mut self, make: impl FnOnce(&mut Self) -> T) -> Option<T> {
        self.flip().then(|| make(self))
    }

    /// From 1 to `most`, with each power of two about as likely as the next.
    pub fn size(&mut self, most: usize) -> usize {
        let exponent = self.pick(0..=1023) as f64 / 1024.0;
        ((most + 1) as f64).powf(exponent.sqrt()) as usize
    }

    pub fn channels(&mut self) -> usize {
        self.channels_within(usize::MAX)
    }

    /// Up to 40 are always on offer.
    pub fn channels_within(&mut self, most: usize) -> usize {
        let counts = [1, 3, 8, 13, 16, 24, 32, 40, 64, 72, 128, 136, 264];
        self.one_of(&counts[..counts.partition_point(|&count| count <= most.max(40))])
    }

    /// A shape of about `most` values at most. Its sides are whole tiles as often as they are odd.
    pub fn shape_within(&mut self, channels: usize, most: usize) -> Shape {
        let pixels = most / channels.next_multiple_of(LANES);
        let n = self.one_of(&[1, 2, 3, 1, 2, 5, 17]).min(2 + pixels / 256);
        let area = (pixels / n).max(16);
        let whole = self.flip();
        let mut side =
            |most: usize| Some(self.size(most)).map(|side| if whole { 1 << side.ilog2() } else { side }).unwrap();
        let first = side((3 * area.isqrt()).min(area));
        let second = side((area / first).min(600));
        if self.flip() { Shape::new(n, channels, first, second) } else { Shape::new(n, channels, second, first) }
    }

    pub fn shape(&mut self) -> Shape {
        let channels = self.channels();
        self.shape_within(channels, 400_000)
    }

    /// A buffer of its own, behind a guard.
    pub fn buffer(&mut self, layout: Layout, shape: Shape) -> View {
        self.guard();
        self.program.buffer(layout, shape, Lifetime::Persistent)
    }

    /// Bytes that belong to no view.
    pub fn guard(&mut self) {
        self.program.buffer(Layout::Label, Shape::vector(256), Lifetime::Persistent);
    }

    /// A feature map to write: often a slice of a wider one.
    pub fn map_out(&mut self, shape: Shape) -> View {
        let (before, after) = self.one_of(&[(0, 0), (0, 0), (LANES, 0), (0, 3), (2 * LANES, LANES)]);
        let after = if shape.c.is_multiple_of(LANES) { after } else { 0 };
        self.buffer(Layout::Blocked, Shape { c: before + shape.c + after, ..shape }).channels(before..before + shape.c)
    }

    /// A dense tensor to write. Among the flat parameters, it is aligned to four values and no more.
    pub fn out(&mut self, shape: Shape) -> View {
        let offset = 4 * self.random.random_range(0..2);
        self.buffer(Layout::Contiguous, Shape::vector(offset + shape.count())).part(offset, shape)
    }

    /// Makes a view an input. A feature map's padding is zero.
    pub fn fill(&mut self, view: View, mut draw: impl FnMut(&mut ChaCha8Rng) -> f64) -> View {
        let values = (0..view.stored_len()).map(|i| if is_padding(view, i) { 0.0 } else { draw(&mut self.random) });
        self.inputs.push((view, values.collect()));
        view
    }

    /// Changes one value of an input: the first, the last or any.
    pub fn plant(&mut self, input: View, value: f64) {
        let last = input.stored_len() - 1;
        let any = self.pick(0..=last);
        let index = self.one_of(&[0, last, any]);
        self.inputs.iter_mut().find(|(view, _)| *view == input).expect("it was filled").1[index] = value;
    }

    fn style(&mut self) -> Draw {
        self.one_of(&[SIGNED, SIGNED, SIGNED, TIES, TIES, RECTIFIED, NEGATIVE])
    }

    pub fn map(&mut self, shape: Shape) -> View {
        let (view, draw) = (self.map_out(shape), self.style());
        self.fill(view, draw)
    }

    pub fn dense(&mut self, shape: Shape) -> View {
        let draw = self.style();
        self.dense_of(shape, draw)
    }

    pub fn dense_of(&mut self, shape: Shape, draw: impl FnMut(&mut ChaCha8Rng) -> f64) -> View {
        let view = self.out(shape);
        self.fill(view, draw)
    }

    pub fn vector(&mut self, len: usize) -> View {
        self.dense(Shape::vector(len))
    }

    pub fn scalar(&mut self, options: &[f64]) -> View {
        let value = self.one_of(options);
        self.dense_of(Shape::SCALAR, |_| value)
    }

    /// One value for each sample and channel.
    pub fn per_channel(&mut self, shape: Shape) -> View {
        self.dense(Shape::new(shape.n, 1, 1, shape.c))
    }

    /// Fills a view with the input of a sigmoid or softmax, which may reach ±100.
    pub fn logits(&mut self, view: View) -> View {
        let draw = self.one_of(&[SIGNED, TIES, SATURATED, SATURATED]);
        self.fill(view, draw)
    }

    /// All background, all one class, all ignored, or a mixture.
    pub fn labels(&mut self, shape: Shape, classes: usize) -> View {
        let (view, kind) = (self.buffer(Layout::Label, Shape { c: 1, ..shape }), self.pick(0..=5));
        self.fill(view, |random| match kind {
            0 => 0.0,
            1 => 1.0,
            2 => IGNORED.into(),
            3 if random.random_bool(0.2) => IGNORED.into(),
            _ => random.random_range(0..=classes) as f64,
        })
    }

    pub fn activation(&mut self) -> Activation {
        self.one_of(&[Activation::Identity, Activation::Relu, Activation::Sigmoid, Activation::Silu])
    }

    pub fn moments_out(&mut self, channels: usize) -> Moments {
        Moments { first: self.out(Shape::vector(channels)), second: self.out(Shape::vector(channels)) }
    }

    /// The means of a feature map to write: often some of a wider one's.
    pub fn means_out(&mut self, shape: Shape) -> View {
        let (before, after) = self.one_of(&[(0, 0), (LANES, 0), (2 * LANES, 3)]);
        self.out(Shape::new(shape.n, 1, 1, before + shape.c + after)).columns(before..before + shape.c)
    }

    /// The sums in a norm's gradient, large enough to show once they are divided by `count`.
    pub fn gradient_sums(&mut self, channels: usize, count: usize) -> Moments {
        let [first, second] =
            [(); 2].map(|()| self.dense_of(Shape::vector(channels), |random| SIGNED(random) * count as f64));
        Moments { first, second }
    }

    /// A norm over `count` values of each channel, by the batch's sums or by running statistics.
    pub fn norm(&mut self, channels: usize, count: usize) -> Normalization {
        let (count, moments) = (Some(count).filter(|_| self.pick(0..=3) < 3), self.moments_out(channels));
        // A channel of zeros, as behind a dead ReLU, has no variance at all.
        let statistics = |random: &mut ChaCha8Rng| {
            if random.random_bool(0.05) { (0.0, 0.0) } else { (SIGNED(random), POSITIVE(random)) }
        };
        let stored = |(mean, variance): (f64, f64)| match count {
            Some(count) => (mean * count as f64, (variance + mean * mean) * count as f64),
            None => (mean, variance),
        };
        let (first, second) = (0..channels).map(|_| stored(statistics(&mut self.random))).unzip();
        self.inputs.extend([(moments.first, first), (moments.second, second)]);
        let (weight, bias) = (self.vector(channels), self.vector(channels));
        Normalization { weight, bias, moments, count, epsilon: self.one_of(&[1e-5, 1e-3]) }
    }

    /// Some of the planes of a feature map, each `depth` deep.
    pub fn some_planes(&mut self, shape: Shape, depth: usize) -> Planes<Option<View>> {
        let present = self.one_of(&[0b1111, 0b1111, 0b1111, 0b1001, 0b0001, 0b0010, 0b0100, 0b1000]);
        let mut bits = (0..4).map(|bit| present >> bit & 1 == 1);
        planes(shape, depth).map(|plane| bits.next()?.then(|| self.dense(plane)))
    }

    /// Where the maxima of a feature map were. A channel's is also that of its row.
    pub fn positions(&mut self, shape: Shape) -> Planes<View> {
        let Planes { channels, rows, columns, pixels } =
            planes(shape, 1).map(|plane| self.buffer(Layout::Index, plane));
        for (view, pooled) in [(pixels, shape.c), (columns, shape.h), (rows, shape.w)] {
            self.fill(view, |random| random.random_range(0..pooled) as f64);
        }
        let of_rows = self.inputs[self.inputs.len() - 1].1.clone();
        let mut of_channels = of_rows.chunks(shape.h);
        self.fill(channels, |random| {
            let y = random.random_range(0..shape.h);
            (y * shape.w) as f64 + of_channels.next().unwrap()[y]
        });
        Planes { channels, rows, columns, pixels }
    }

    /// Of a max pooling whose result has `shape`.
    pub fn indices(&mut self, shape: Shape) -> View {
        let view = self.buffer(Layout::Index, Shape { c: shape.blocks(), ..shape });
        self.fill(view, |random| random.random::<u16>().into())
    }

    pub fn prologue(&mut self, shape: Shape) -> Prologue {
        Prologue {
            map: self.map(shape),
            scale: self.maybe(|c| c.per_channel(shape)),
            mean_gradient: self.maybe(|c| c.mean_gradient(shape)),
            gate: self.maybe(|c| c.some_planes(shape, 1)),
        }
    }

    /// Large enough to show once it is spread over the pixels.
    pub fn mean_gradient(&mut self, shape: Shape) -> View {
        self.dense_of(Shape::new(shape.n, 1, 1, shape.c), |random| SIGNED(random) * shape.area() as f64)
    }
}

/// The shapes of a feature map's planes, each `depth` deep.
pub fn planes(Shape { n, c, h, w, .. }: Shape, depth: usize) -> Planes<Shape> {
    Planes { channels: (1, c), rows: (c, h), columns: (c, w), pixels: (h, w) }.map(|(h, w)| Shape::new(n, depth, h, w))
}
