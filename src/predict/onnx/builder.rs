//! Appends nodes and constants to an ONNX graph. A value is known by its name.

use std::collections::HashSet;

use super::proto::{self, Attribute, FLOAT, INT64};

/// In a shape: whatever the batch size makes it.
const ANY: i64 = -1;

#[derive(Default)]
pub struct Builder {
    graph: proto::Graph,
}

impl Builder {
    /// A node with one output.
    pub fn node(&mut self, op: &str, inputs: &[&str], attributes: &[Attribute]) -> String {
        let name = format!("{op}_{}", self.graph.node.len());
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

    fn ints(&mut self, values: &[i64]) -> String {
        self.constant(INT64, &[values.len()], bytemuck::cast_slice(values))
    }

    fn constant(&mut self, data_type: i32, dims: &[usize], bytes: &[u8]) -> String {
        let (name, dims) = (format!("constant_{}", self.graph.initializer.len()), dims.iter().map(|&dim| dim as i64));
        self.graph.initializer.push(proto::Tensor {
            dims: dims.collect(),
            data_type,
            name: name.clone(),
            raw_data: bytes.into(),
        });
        name
    }

    pub fn reshape(&mut self, x: &str, dims: &[usize]) -> String {
        let dims = self.ints(&dims.iter().map(|&dim| dim as i64).collect::<Vec<_>>());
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
        self.node(op, &[x], &[Attribute::ints("axes", axes)])
    }

    /// The ranges `starts[i]..ends[i]` of `axes`.
    pub fn slice<const N: usize>(&mut self, x: &str, axes: [usize; N], starts: [usize; N], ends: [usize; N]) -> String {
        let [starts, ends, axes] = [starts, ends, axes].map(|values| self.ints(&values.map(|value| value as i64)));
        self.node("Slice", &[x, &starts, &ends, &axes], &[])
    }

    /// Zeros above, to the left, below and to the right of an `[N, C, H, W]` tensor.
    pub fn pad(&mut self, x: &str, [top, left, bottom, right]: [usize; 4]) -> String {
        let pads = self.ints(&[0, 0, top, left, 0, 0, bottom, right].map(|pad| pad as i64));
        self.node("Pad", &[x, &pads], &[])
    }

    pub fn flip(&mut self, x: &str, axes: &[usize]) -> String {
        if axes.is_empty() {
            return x.to_owned();
        }
        let [last, before_first] = [-1, i64::MIN].map(|value| self.ints(&vec![value; axes.len()]));
        let axes = self.ints(&axes.iter().map(|&axis| axis as i64).collect::<Vec<_>>());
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

    /// The graph, without what `output` does not depend on.
    pub fn finish(self, input: proto::ValueInfo, output: proto::ValueInfo, output_name: &str) -> proto::Graph {
        let proto::Graph { mut node, mut initializer, .. } = self.graph;
        let mut needed = HashSet::from([output_name.to_owned()]);
        for node in node.iter().rev() {
            if needed.contains(&node.output[0]) {
                needed.extend(node.input.iter().cloned());
            }
        }
        node.retain(|node| needed.contains(&node.output[0]));
        initializer.retain(|tensor| needed.contains(&tensor.name));
        proto::Graph { node, name: "d2hu".into(), initializer, input: vec![input], output: vec![output] }
    }
}
