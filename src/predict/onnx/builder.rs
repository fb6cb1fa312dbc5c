//! Appends nodes and constants to an ONNX graph. A value is known by its name.

use std::collections::HashSet;
use std::ops::Range;

use anyhow::Result;

use super::proto::{self, Attribute, FLOAT, INT64, ValueInfo};

/// In a shape: whatever the batch size makes it.
const ANY: i64 = -1;

#[derive(Default)]
pub struct Builder {
    graph: proto::Graph,
    /// The names given so far. They are unique across the graph and the bodies of its loops.
    names: usize,
}

impl Builder {
    fn fresh_name(&mut self, kind: &str) -> String {
        self.names += 1;
        format!("{kind}_{}", self.names)
    }

    /// A node with one output.
    pub fn node(&mut self, op: &str, inputs: &[&str], attributes: &[Attribute]) -> String {
        let name = self.fresh_name(op);
        self.named_node(&name, op, inputs, attributes);
        name
    }

    pub fn named_node(&mut self, name: &str, op: &str, inputs: &[&str], attributes: &[Attribute]) {
        let input = inputs.iter().map(|input| input.to_string()).collect();
        self.graph.node.push(proto::Node {
            input,
            output: vec![name.into()],
            op_type: op.into(),
            attribute: attributes.into(),
        });
    }

    pub fn floats(&mut self, dims: &[usize], values: &[f32]) -> String {
        self.constant(FLOAT, dims, bytemuck::cast_slice(values))
    }

    /// A vector of counts or indices.
    pub fn sizes(&mut self, values: &[usize]) -> String {
        self.ints(&values.iter().map(|&value| value as i64).collect::<Vec<_>>())
    }

    pub fn ints(&mut self, values: &[i64]) -> String {
        self.constant(INT64, &[values.len()], bytemuck::cast_slice(values))
    }

    fn constant(&mut self, data_type: i32, dims: &[usize], bytes: &[u8]) -> String {
        let (name, dims) = (self.fresh_name("constant"), dims.iter().map(|&dim| dim as i64));
        self.graph.initializer.push(proto::Tensor {
            dims: dims.collect(),
            data_type,
            name: name.clone(),
            raw_data: bytes.into(),
        });
        name
    }

    pub fn reshape(&mut self, x: &str, dims: &[usize]) -> String {
        let dims = self.sizes(dims);
        self.node("Reshape", &[x, &dims], &[])
    }

    /// Reshapes to `dims` after a first axis that takes whatever is left.
    pub fn reshape_each(&mut self, x: &str, dims: &[usize]) -> String {
        let dims = self.ints(&[ANY].into_iter().chain(dims.iter().map(|&dim| dim as i64)).collect::<Vec<_>>());
        self.node("Reshape", &[x, &dims], &[])
    }

    pub fn transpose(&mut self, x: &str, order: &[usize]) -> String {
        self.node("Transpose", &[x], &[Attribute::ints("perm", order)])
    }

    /// Joins tensors along their channels.
    pub fn concat(&mut self, parts: &[String]) -> String {
        self.node("Concat", &parts.iter().map(String::as_str).collect::<Vec<_>>(), &[Attribute::int("axis", 1)])
    }

    /// `op` is `ReduceMax` or `ReduceMean`. The axes stay, with length 1.
    pub fn reduce(&mut self, op: &str, x: &str, axes: &[usize]) -> String {
        let axes = self.sizes(axes);
        self.node(op, &[x, &axes], &[])
    }

    /// The lengths of some axes of `x`, as a vector.
    pub fn shape(&mut self, x: &str, axes: Range<usize>) -> String {
        self.node("Shape", &[x], &[Attribute::int("start", axes.start), Attribute::int("end", axes.end)])
    }

    /// Joins tensors along their first axis.
    pub fn join(&mut self, parts: &[&str]) -> String {
        self.node("Concat", parts, &[Attribute::int("axis", 0)])
    }

    pub fn mean(&mut self, terms: &[String]) -> String {
        match terms {
            [only] => only.clone(),
            _ => self.node("Mean", &terms.iter().map(String::as_str).collect::<Vec<_>>(), &[]),
        }
    }

    /// Bilinearly, to the height and width in the vector `size`. `antialias` widens the filter as Pillow does.
    pub fn resize(&mut self, x: &str, size: &str, antialias: bool) -> String {
        let leading = self.shape(x, 0..2);
        let sizes = self.join(&[&leading, size]);
        let [antialias, inside] = ["antialias", "exclude_outside"].map(|name| Attribute::int(name, antialias.into()));
        self.node("Resize", &[x, "", "", &sizes], &[Attribute::text("mode", "linear"), antialias, inside])
    }

    /// Runs what `body` appends on one sample of `x` at a time. `dims` are those of a sample, and of its result.
    pub fn each_sample(
        &mut self,
        x: &str,
        dims: [&[usize]; 2],
        body: impl FnOnce(&mut Self, &str) -> Result<String>,
    ) -> Result<String> {
        let [given, wanted] = dims.map(|dims| [&[1], dims].concat());
        let (samples, sample) = (self.reshape_each(x, &given), self.fresh_name("sample"));
        let outer = std::mem::take(&mut self.graph);
        let result = body(self, &sample)?;
        let inner = std::mem::replace(&mut self.graph, outer);
        let inner = pruned(inner, ValueInfo::fixed(&sample, &given), vec![ValueInfo::fixed(&result, &wanted)]);
        let results =
            self.node("Scan", &[&samples], &[Attribute::graph("body", inner), Attribute::int("num_scan_inputs", 1)]);
        Ok(self.reshape_each(&results, dims[1]))
    }

    /// The ranges `starts[i]..ends[i]` of `axes`.
    pub fn slice<const N: usize>(&mut self, x: &str, axes: [usize; N], starts: [usize; N], ends: [usize; N]) -> String {
        let [starts, ends, axes] = [starts, ends, axes].map(|values| self.ints(&values.map(|value| value as i64)));
        self.node("Slice", &[x, &starts, &ends, &axes], &[])
    }

    pub fn flip(&mut self, x: &str, axes: &[usize]) -> String {
        if axes.is_empty() {
            return x.to_owned();
        }
        let [last, before_first] = [-1, i64::MIN].map(|value| self.ints(&vec![value; axes.len()]));
        let axes = self.sizes(axes);
        self.node("Slice", &[x, &last, &before_first, &axes, &last], &[])
    }

    /// Cuts a batch of samples of `dims` into `count` equal batches.
    pub fn unstack(&mut self, x: &str, count: usize, dims: &[usize]) -> Vec<String> {
        let shape =
            self.ints(&[count as i64, ANY].into_iter().chain(dims.iter().map(|&dim| dim as i64)).collect::<Vec<_>>());
        let stacked = self.node("Reshape", &[x, &shape], &[]);
        let part = |index| {
            let own = self.slice(&stacked, [0], [index], [index + 1]);
            self.reshape_each(&own, dims)
        };
        (0..count).map(part).collect()
    }

    pub fn finish(self, input: ValueInfo, outputs: Vec<ValueInfo>) -> proto::Graph {
        pruned(self.graph, input, outputs)
    }
}

/// The graph, without what no output depends on.
fn pruned(
    proto::Graph { mut node, mut initializer, .. }: proto::Graph,
    input: ValueInfo,
    output: Vec<ValueInfo>,
) -> proto::Graph {
    let mut needed: HashSet<String> = output.iter().map(|output| output.name.clone()).collect();
    for node in node.iter().rev() {
        if needed.contains(&node.output[0]) {
            needed.extend(node.input.iter().cloned());
        }
    }
    node.retain(|node| needed.contains(&node.output[0]));
    initializer.retain(|tensor| needed.contains(&tensor.name));
    proto::Graph { node, name: "d2hu".into(), initializer, input: vec![input], output }
}
