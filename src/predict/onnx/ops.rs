//! Each engine op as ONNX nodes.
//!
//! The graph is recorded for one sample. Every tensor keeps the engine's four axes and order of values, with the
//! first axis left free, so the model takes any batch size. Dynamic convolution is the exception: see [`needs_single_samples`].

use anyhow::{Context, Result};

use super::builder::Builder;
use super::proto::Attribute;
use crate::backend::{Activation, Geometry, Resampling, Shape};
use crate::engine::ops::{self, BatchNorm, Op};
use crate::engine::{Arrays, Recording, TensorId};

/// Whether `graph` convolves each sample with its own kernel. That is a convolution with a group for each sample, and ONNX
/// fixes the number of groups, so such a graph must be given one sample at a time.
pub fn needs_single_samples(graph: &Recording) -> bool {
    graph.nodes.iter().any(|node| matches!(&node.op, Op::Conv(conv) if conv.routing.is_some()))
}

/// Appends `graph` with the parameters `arrays` and the input `images`, and returns the name of `result`.
pub fn translate(
    onnx: &mut Builder,
    graph: &Recording,
    arrays: &Arrays,
    images: &str,
    result: TensorId,
) -> Result<String> {
    let mut names = vec![String::new(); graph.tensors.len()];
    for parameter in &graph.parameters {
        let array = arrays.get(&parameter.name).filter(|array| array.shape == parameter.dims);
        let array = array.with_context(|| format!("the checkpoint's {} is missing or misshapen", parameter.name))?;
        let Shape { n, c, h, w, .. } = parameter.shape;
        names[parameter.tensor.0] = if parameter.swapped {
            let stored = onnx.floats(&[n, c, w, h], &array.values);
            onnx.transpose(&stored, &[0, 1, 3, 2])
        } else {
            onnx.floats(&[n, c, h, w], &array.values)
        };
    }
    let mut translator = Translator { onnx, graph, names };
    for node in &graph.nodes {
        for (tensor, name) in translator.op(&node.op, images) {
            translator.names[tensor.0] = name;
        }
    }
    Ok(translator.name(result))
}

struct Translator<'a> {
    onnx: &'a mut Builder,
    graph: &'a Recording,
    names: Vec<String>,
}

impl Translator<'_> {
    /// The op's results.
    fn op(&mut self, op: &Op, images: &str) -> Vec<(TensorId, String)> {
        vec![match op {
            Op::Activate(op) => {
                let y = self.normalized(op.x, op.norm, op.activation);
                (op.out, op.scale.map_or(y.clone(), |scale| self.onnx.node("Mul", &[&y, &self.names[scale.0]], &[])))
            }
            Op::Add(op) => (op.out, self.plain("Add", &op.terms, &[])),
            Op::Batch(op) => (op.images, images.to_owned()),
            Op::BceDice(_) => return Vec::new(),
            Op::Concat(op) => (op.out, self.plain("Concat", &op.parts, &[Attribute::int("axis", 1)])),
            Op::Conv(op) => (op.out, self.conv(op)),
            Op::Depthwise(op) => {
                let (channels, size) = (self.shape(op.x).c, op.geometry.size);
                let kernel = self.kernel(&self.name(op.kernel), &[channels, 1, size, size]);
                let attributes = [geometry(&[op.geometry; 2]), vec![Attribute::int("group", channels)]].concat();
                (op.out, self.onnx.node("Conv", &[&self.names[op.x.0], &kernel], &attributes))
            }
            Op::Gate(op) => (op.out, self.gate(op)),
            Op::Linear(op) => (op.out, self.linear(op)),
            Op::Mean(op) => (op.out, self.pooled("ReduceMean", op.x, &[2, 3], self.shape(op.out))),
            Op::Norm(op) => return self.norm(op),
            Op::PlaneConv(op) => (op.out, self.plane_conv(op)),
            Op::Pool(op) => return self.pool(op),
            Op::PoolDepth(op) => (op.out, self.pool_depth(op)),
            Op::Relayout(op) => (op.out, self.name(op.x)),
            Op::ChannelMix(op) => (op.out, self.channel_mix(op)),
            Op::Resample(op) => (op.out, self.resample(op)),
            Op::Reshape(op) => (op.out, self.shaped_as(&self.name(op.x), self.shape(op.out))),
            Op::Softmax(op) => (op.out, self.plain("Softmax", &[op.x], &[Attribute::int("axis", 1)])),
        }]
    }

    fn name(&self, tensor: TensorId) -> String {
        self.names[tensor.0].clone()
    }

    fn shape(&self, tensor: TensorId) -> Shape {
        self.graph.tensors[tensor.0].1
    }

    fn plain(&mut self, op: &str, inputs: &[TensorId], attributes: &[Attribute]) -> String {
        self.onnx.node(op, &inputs.iter().map(|input| self.names[input.0].as_str()).collect::<Vec<_>>(), attributes)
    }

    fn reshaped(&mut self, tensor: TensorId, dims: &[usize]) -> String {
        self.onnx.reshape(&self.names[tensor.0], dims)
    }

    fn shaped_as(&mut self, x: &str, Shape { c, h, w, .. }: Shape) -> String {
        self.onnx.reshape_each(x, &[c, h, w])
    }

    /// From the engine's `[.., taps, channels]` to ONNX's `dims`, which end in the taps.
    fn kernel(&mut self, kernel: &str, dims: &[usize]) -> String {
        let taps_last = self.onnx.transpose(kernel, &[0, 1, 3, 2]);
        self.onnx.reshape(&taps_last, dims)
    }

    fn conv(&mut self, op: &ops::Conv) -> String {
        let (kernels, x, out) = (self.shape(op.kernel), self.shape(op.x), self.shape(op.out));
        // A volume has its own five axes only around a convolution that reads neighbours.
        let is_3d = op.geometry.is_3d || x.d > 1 && op.geometry != Geometry::same(1);
        let axes = &[op.geometry.depth(), op.geometry, op.geometry][usize::from(!is_3d)..];
        let dims = |first| [vec![first, kernels.w], axes.iter().map(|axis| axis.size).collect()].concat();
        let mut kernel = self.kernel(&self.name(op.kernel), &dims(kernels.n * kernels.c));
        if let Some(routing) = op.routing {
            let experts = self.onnx.reshape(&kernel, &[kernels.n, kernels.count() / kernels.n]);
            let routing = self.reshaped(routing, &[1, kernels.n]);
            let mixed = self.onnx.node("MatMul", &[&routing, &experts], &[]);
            kernel = self.onnx.reshape(&mixed, &dims(kernels.c));
        }
        let input = if is_3d {
            self.onnx.reshape_each(&self.names[op.x.0], &[&[x.c], &x.sides()[..]].concat())
        } else {
            self.name(op.x)
        };
        let mut inputs = vec![input, kernel];
        inputs.extend(op.bias.map(|bias| self.reshaped(bias, &[out.c])));
        let inputs: Vec<&str> = inputs.iter().map(String::as_str).collect();
        let y = self.onnx.node(if op.transposed { "ConvTranspose" } else { "Conv" }, &inputs, &geometry(axes));
        if is_3d { self.shaped_as(&y, out) } else { y }
    }

    /// The parts of the planes become a batch, and are put back afterwards.
    fn plane_conv(&mut self, op: &ops::PlaneConv) -> String {
        let (size, [h, w], out) = (self.shape(op.kernel).w, op.part, self.shape(op.out));
        let (kernel, attributes) =
            (self.reshaped(op.kernel, &[1, 2, size, size]), geometry(&[Geometry::same(size); 2]));
        if [h, w] == [out.h, out.w] {
            return self.onnx.node("Conv", &[&self.names[op.x.0], &kernel], &attributes);
        }
        let x = self.onnx.reshape_each(&self.names[op.x.0], &[2, out.h / h, h, out.w / w, w]);
        let x = self.onnx.transpose(&x, &[0, 2, 4, 1, 3, 5]);
        let x = self.onnx.reshape_each(&x, &[2, h, w]);
        let y = self.onnx.node("Conv", &[&x, &kernel], &attributes);
        let y = self.onnx.reshape_each(&y, &[out.h / h, out.w / w, h, w]);
        let y = self.onnx.transpose(&y, &[0, 1, 3, 2, 4]);
        self.shaped_as(&y, out)
    }

    fn pool_depth(&mut self, op: &ops::PoolDepth) -> String {
        let out = self.shape(op.out);
        let pairs = self.onnx.reshape_each(&self.names[op.x.0], &[out.c * out.d, 2, out.area() / out.d]);
        let pooled =
            self.onnx.reduce(if op.mode == Resampling::MaxPool { "ReduceMax" } else { "ReduceMean" }, &pairs, &[2]);
        self.shaped_as(&pooled, out)
    }

    fn activated(&mut self, x: String, activation: Activation) -> String {
        match activation {
            Activation::Identity => x,
            Activation::Relu => self.onnx.node("Relu", &[&x], &[]),
            Activation::Sigmoid => self.onnx.node("Sigmoid", &[&x], &[]),
            Activation::Silu => {
                let gate = self.onnx.node("Sigmoid", &[&x], &[]);
                self.onnx.node("Mul", &[&x, &gate], &[])
            }
        }
    }

    fn normalized(&mut self, x: TensorId, norm: Option<BatchNorm>, activation: Activation) -> String {
        let (mut y, channels) = (self.name(x), self.shape(x).c);
        if let Some(norm) = norm {
            let [weight, bias, mean, variance] =
                [norm.weight, norm.bias, norm.running_mean, norm.running_var].map(|id| self.reshaped(id, &[channels]));
            let epsilon = Attribute::float("epsilon", norm.epsilon);
            y = self.onnx.node("BatchNormalization", &[&y, &weight, &bias, &mean, &variance], &[epsilon]);
        }
        self.activated(y, activation)
    }

    fn norm(&mut self, op: &ops::Norm) -> Vec<(TensorId, String)> {
        let (y, width) = (self.normalized(op.x, op.norm, op.activation), self.shape(op.parts[0]).c);
        if let [whole] = op.parts[..] {
            return vec![(whole, y)];
        }
        op.parts
            .iter()
            .zip((0..).step_by(width))
            .map(|(&part, at)| (part, self.onnx.slice(&y, [1], [at], [at + width])))
            .collect()
    }

    fn gate(&mut self, op: &ops::Gate) -> String {
        let Shape { c, h, w, .. } = self.shape(op.x);
        let planes = op.planes.into_array().into_iter().zip([[c, 1, 1], [c, h, 1], [c, 1, w], [1, h, w]]);
        let planes: Vec<String> =
            planes.filter_map(|(plane, dims)| Some(self.onnx.reshape_each(&self.names[plane?.0], &dims))).collect();
        let gate = planes.into_iter().reduce(|sum, plane| self.onnx.node("Add", &[&sum, &plane], &[]));
        self.onnx.node("Mul", &[&self.names[op.x.0], &gate.expect("a gate has a plane")], &[])
    }

    fn linear(&mut self, op: &ops::Linear) -> String {
        let (x, size) = (self.activated(self.name(op.x), op.activation), self.shape(op.weight));
        let rows = self.onnx.reshape_each(&x, &[self.shape(op.x).w]);
        let mut inputs = vec![rows, self.reshaped(op.weight, &[size.rows(), size.w])];
        inputs.extend(op.bias.map(|bias| self.reshaped(bias, &[self.shape(op.out).w])));
        let inputs: Vec<&str> = inputs.iter().map(String::as_str).collect();
        let y = self.onnx.node("Gemm", &inputs, &[Attribute::int("transB", op.transposed.into())]);
        self.shaped_as(&y, self.shape(op.out))
    }

    fn pooled(&mut self, reduction: &str, x: TensorId, axes: &[usize], shape: Shape) -> String {
        let pooled = self.onnx.reduce(reduction, &self.names[x.0], axes);
        self.shaped_as(&pooled, shape)
    }

    fn pool(&mut self, op: &ops::Pool) -> Vec<(TensorId, String)> {
        let planes = op.pooled.into_array().into_iter().zip([&[2, 3][..], &[3], &[2], &[1]]);
        let both = |(plane, axes)| {
            let half = Shape { c: 1, ..self.shape(plane) };
            let halves = ["ReduceMax", "ReduceMean"].map(|reduction| self.pooled(reduction, op.x, axes, half));
            (plane, self.onnx.concat(&halves))
        };
        planes.map(both).collect()
    }

    fn channel_mix(&mut self, op: &ops::ChannelMix) -> String {
        let (inputs, outputs) = (self.shape(op.x).c, self.shape(op.out).c);
        let weights: Vec<f32> =
            op.weights[..outputs].iter().flat_map(|row| &row[..inputs]).map(|&w| w as f32).collect();
        let kernel = self.onnx.floats(&[outputs, inputs, 1, 1], &weights);
        self.onnx.node("Conv", &[&self.names[op.x.0], &kernel], &geometry(&[Geometry::same(1); 2]))
    }

    fn resample(&mut self, op: &ops::Resample) -> String {
        let halving = [Attribute::ints("kernel_shape", &[2, 2]), Attribute::ints("strides", &[2, 2])];
        match op.mode {
            Resampling::MaxPool => self.plain("MaxPool", &[op.x], &halving),
            Resampling::AveragePool => self.plain("AveragePool", &[op.x], &halving),
            Resampling::Bilinear => {
                let scales = self.onnx.floats(&[4], &[1.0, 1.0, 2.0, 2.0]);
                self.onnx.node("Resize", &[&self.names[op.x.0], "", &scales], &[Attribute::text("mode", "linear")])
            }
        }
    }
}

/// The attributes of a convolution with this footprint along each axis.
fn geometry(axes: &[Geometry]) -> Vec<Attribute> {
    let each = |value: fn(&Geometry) -> usize| Vec::from_iter(axes.iter().map(value));
    vec![
        Attribute::ints("kernel_shape", &each(|axis| axis.size)),
        Attribute::ints("strides", &each(|axis| axis.stride)),
        Attribute::ints("dilations", &each(|axis| axis.dilation)),
        Attribute::ints("pads", &[each(|axis| axis.padding[0]), each(|axis| axis.padding[1])].concat()),
    ]
}
