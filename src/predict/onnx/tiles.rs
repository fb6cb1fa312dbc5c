//! The sliding window of `predict/window.rs` as ONNX nodes, for images whose size is known only when the model runs.

use super::builder::Builder;
use super::proto::{Attribute, FLOAT};
use crate::data::Size;
use crate::predict::window::SIGMA;

/// The windows along one axis. Each field names a vector, and the first three have one element.
struct Spans {
    side: String,
    count: String,
    length: String,
    /// The pixels of each window, one window after another.
    pixels: String,
    /// One for each of `pixels`. A pixel's weights sum to 1.
    weights: String,
}

impl Spans {
    fn new(onnx: &mut Builder, side: String, window: usize) -> Self {
        let [one, half, almost_half, window] = [1, window / 2, window / 2 - 1, window].map(|size| onnx.sizes(&[size]));
        let length = binary(onnx, "Min", &side, &window);
        let slack = binary(onnx, "Sub", &side, &length);
        let rounded_up = binary(onnx, "Add", &slack, &almost_half);
        let gaps = binary(onnx, "Div", &rounded_up, &half);
        let (count, divisor) = (binary(onnx, "Add", &gaps, &one), binary(onnx, "Max", &gaps, &one));
        let (numbers, offsets) = (range(onnx, &count), range(onnx, &length));
        let spread = binary(onnx, "Mul", &numbers, &slack);
        let starts = binary(onnx, "Div", &spread, &divisor);
        let starts = onnx.reshape_each(&starts, &[1]);
        let pixels = binary(onnx, "Add", &starts, &offsets);
        let pixels = onnx.reshape_each(&pixels, &[]);

        let [at, span] = [&offsets, &length].map(|x| onnx.node("Cast", &[x], &[Attribute::int("to", FLOAT as usize)]));
        let [middle, scale] = [0.5, -0.5 / (SIGMA * SIGMA)].map(|value| onnx.floats(&[], &[value]));
        let centre = binary(onnx, "Add", &at, &middle);
        let fraction = binary(onnx, "Div", &centre, &span);
        let distance = binary(onnx, "Sub", &fraction, &middle);
        let square = binary(onnx, "Mul", &distance, &distance);
        let exponent = binary(onnx, "Mul", &square, &scale);
        let bell = onnx.node("Exp", &[&exponent], &[]);
        let bells = binary(onnx, "Tile", &bell, &count);
        let totals = scatter_add(onnx, &bells, &pixels, 0, &side);
        let totals = binary(onnx, "Gather", &totals, &pixels);
        Self { weights: binary(onnx, "Div", &bells, &totals), side, count, length, pixels }
    }
}

/// The windows that cover a batch of images.
pub struct Tiles {
    batch: String,
    rows: Spans,
    columns: Spans,
}

impl Tiles {
    pub fn new(onnx: &mut Builder, images: &str, window: Size) -> Self {
        let [batch, height, width] = [0, 2, 3].map(|axis| onnx.shape(images, axis..axis + 1));
        Self { batch, rows: Spans::new(onnx, height, window.height), columns: Spans::new(onnx, width, window.width) }
    }

    /// The batch of all patches, and the vector of their height and width.
    pub fn cut(&self, onnx: &mut Builder, images: &str) -> (String, String) {
        let Self { batch, rows, columns } = self;
        let (any, channels) = (onnx.ints(&[-1]), onnx.shape(images, 1..2));
        let x = onnx.node("Gather", &[images, &rows.pixels], &[Attribute::int("axis", 2)]);
        let x = onnx.node("Gather", &[&x, &columns.pixels], &[Attribute::int("axis", 3)]);
        let x = reshape(onnx, &x, &[batch, &channels, &rows.count, &rows.length, &columns.count, &columns.length]);
        let (x, size) = (onnx.transpose(&x, &[0, 2, 4, 1, 3, 5]), onnx.join(&[&rows.length, &columns.length]));
        (reshape(onnx, &x, &[&any, &channels, &size]), size)
    }

    /// The images' logits, from those of their patches.
    pub fn blend(&self, onnx: &mut Builder, logits: &str) -> String {
        let Self { batch, rows, columns } = self;
        let (classes, [height, width]) =
            (onnx.shape(logits, 1..2), [rows, columns].map(|own| onnx.shape(&own.pixels, 0..1)));
        let x = reshape(onnx, logits, &[batch, &rows.count, &columns.count, &classes, &rows.length, &columns.length]);
        let x = onnx.transpose(&x, &[0, 3, 1, 4, 2, 5]);
        let mut x = reshape(onnx, &x, &[batch, &classes, &height, &width]);
        for (spans, axis, after, width) in [(rows, 2, &[1][..], &width), (columns, 3, &[], &columns.side)] {
            let [weights, pixels] = [&spans.weights, &spans.pixels].map(|vector| onnx.reshape_each(vector, after));
            let (weighted, own) = (binary(onnx, "Mul", &x, &weights), onnx.shape(&x, 0..4));
            let (pixels, shape) =
                (binary(onnx, "Expand", &pixels, &own), onnx.join(&[batch, &classes, &rows.side, width]));
            x = scatter_add(onnx, &weighted, &pixels, axis, &shape);
        }
        x
    }
}

/// The slabs that cover a volume for a 3D network. They are cut from the patches of [`Tiles`], whose batch is the slices.
pub struct Slabs(Spans);

impl Slabs {
    pub fn new(onnx: &mut Builder, images: &str, depth: usize) -> Self {
        let slices = onnx.shape(images, 0..1);
        Self(Spans::new(onnx, slices, depth))
    }

    /// The batch of all 3D patches, and the vector of their three sides.
    pub fn cut(&self, onnx: &mut Builder, patches: &str) -> (String, String) {
        let (Self(slabs), any) = (self, onnx.ints(&[-1]));
        let (channels, size) = (onnx.shape(patches, 1..2), onnx.shape(patches, 2..4));
        let x = reshape(onnx, patches, &[&slabs.side, &any]);
        let x = binary(onnx, "Gather", &x, &slabs.pixels);
        let x = reshape(onnx, &x, &[&slabs.count, &slabs.length, &any, &channels, &size]);
        let (x, sides) = (onnx.transpose(&x, &[0, 2, 3, 1, 4, 5]), onnx.join(&[&slabs.length, &size]));
        (reshape(onnx, &x, &[&any, &channels, &sides]), sides)
    }

    /// The logits of the planar patches, from those of the 3D ones.
    pub fn blend(&self, onnx: &mut Builder, logits: &str) -> String {
        let (Self(slabs), any, all) = (self, onnx.ints(&[-1]), onnx.shape(&self.0.pixels, 0..1));
        let [classes, sides, size] = [1..2, 2..5, 3..5].map(|axes| onnx.shape(logits, axes));
        let x = reshape(onnx, logits, &[&slabs.count, &any, &classes, &sides]);
        let x = onnx.transpose(&x, &[0, 3, 1, 2, 4, 5]);
        let x = reshape(onnx, &x, &[&all, &any]);
        let [weights, slices] = [&slabs.weights, &slabs.pixels].map(|vector| onnx.reshape_each(vector, &[1]));
        let (weighted, own, each) = (binary(onnx, "Mul", &x, &weights), onnx.shape(&x, 0..2), onnx.shape(&x, 1..2));
        let (slices, shape) = (binary(onnx, "Expand", &slices, &own), onnx.join(&[&slabs.side, &each]));
        let x = scatter_add(onnx, &weighted, &slices, 0, &shape);
        reshape(onnx, &x, &[&any, &classes, &size])
    }
}

fn binary(onnx: &mut Builder, op: &str, a: &str, b: &str) -> String {
    onnx.node(op, &[a, b], &[])
}

fn reshape(onnx: &mut Builder, x: &str, sides: &[&str]) -> String {
    let shape = onnx.join(sides);
    binary(onnx, "Reshape", x, &shape)
}

/// The whole numbers below the one in the vector `count`.
fn range(onnx: &mut Builder, count: &str) -> String {
    let [zero, one] = [0, 1].map(|value| onnx.sizes(&[value]));
    let [zero, count, one] = [&zero, count, &one].map(|vector| onnx.node("Squeeze", &[vector], &[]));
    onnx.node("Range", &[&zero, &count, &one], &[])
}

/// The sums of `values` at their `indices` along `axis`, in a tensor of `shape`.
fn scatter_add(onnx: &mut Builder, values: &str, indices: &str, axis: usize, shape: &str) -> String {
    let zeros = onnx.node("ConstantOfShape", &[shape], &[]);
    onnx.node(
        "ScatterElements",
        &[&zeros, indices, values],
        &[Attribute::int("axis", axis), Attribute::text("reduction", "add")],
    )
}
