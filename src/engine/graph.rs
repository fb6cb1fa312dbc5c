//! The record of a network: its tensors, parameters and ops, as plain data.

use std::cell::{OnceCell, RefCell};

use anyhow::{Result, bail};

use super::ops::{BceDice, Op};
use super::{Init, Parameter, Tensor, TensorId};
use crate::backend::{Geometry, Layout, Shape};

/// Parameters start at multiples of this many values, so that kernels can load them 16 bytes at a time.
const PARAMETER_ALIGNMENT: usize = 4;

/// One op, and the layer that it belongs to.
#[derive(Clone, Debug)]
#[doc(hidden)]
pub struct Node {
    /// What it computes, from and into which tensors.
    pub op: Op,
    /// The scope of the parameter that was last declared before it.
    pub label: String,
}

/// A finished [`Graph`].
#[derive(Clone, Debug, Default)]
pub struct Recording {
    /// The kind and shape of each [`TensorId`].
    pub tensors: Vec<(Layout, Shape)>,
    /// The ops, each after those that it reads from.
    #[doc(hidden)]
    pub nodes: Vec<Node>,
    /// The weights and running statistics.
    pub parameters: Vec<Parameter>,
    /// The tensors that the caller fills.
    pub inputs: Vec<TensorId>,
    /// For a [`Graph::shard`], the samples of all ranks together.
    pub whole_batch: Option<usize>,
}

impl Recording {
    /// The ops that compute a loss.
    #[doc(hidden)]
    pub fn losses(&self) -> impl Iterator<Item = &BceDice> {
        self.nodes.iter().filter_map(|node| if let Op::BceDice(loss) = &node.op { Some(loss) } else { None })
    }

    /// The length of the flat buffer of all trained parameters, or of all statistics.
    pub(super) fn flat_len(&self, trained: bool) -> usize {
        let own = self.parameters.iter().filter(|parameter| parameter.trained == trained);
        own.map(|parameter| parameter.shape.count().next_multiple_of(PARAMETER_ALIGNMENT)).sum()
    }
}

/// Records what a network does to symbolic tensors.
#[derive(Default)]
pub struct Graph {
    recording: RefCell<Recording>,
    label: RefCell<String>,
    /// The first op whose tensors did not fit. All after it are recorded for nothing.
    misfit: OnceCell<String>,
}

impl Graph {
    /// A graph for one rank's part of a batch of `whole_batch` samples. Its training step sums batch statistics, losses
    /// and gradients over all ranks, so each must record the same ops: see [`Tensor::whole_batch`].
    pub fn shard(whole_batch: usize) -> Self {
        Self {
            recording: Recording { whole_batch: Some(whole_batch), ..Recording::default() }.into(),
            ..Self::default()
        }
    }

    pub(super) fn whole_batch(&self) -> Option<usize> {
        self.recording.borrow().whole_batch
    }

    /// The scope that all names start from.
    pub fn root(&self) -> Scope<'_> {
        Scope { graph: self, path: String::new() }
    }

    /// A dense tensor that the caller fills, with [`Model::set`](super::Model::set).
    pub fn input(&self, layout: Layout, shape: Shape) -> Tensor<'_> {
        let tensor = self.tensor(layout, shape);
        self.recording.borrow_mut().inputs.push(tensor.id);
        tensor
    }

    /// Ends the recording, or names the first layer whose tensors did not fit.
    pub fn finish(self) -> Result<Recording> {
        if let Some(misfit) = self.misfit.get() {
            bail!("{misfit}");
        }
        let mut recording = self.recording.into_inner();
        // Kernels go last, and those of one size side by side, so that an optimizer can take each kind at once.
        let (mut order, mut ends) = (recording.parameters.iter_mut().collect::<Vec<_>>(), [0; 2]);
        order.sort_by_key(|parameter| parameter.matrix());
        for parameter in order {
            let end = &mut ends[usize::from(parameter.trained)];
            parameter.offset = *end;
            *end += parameter.shape.count().next_multiple_of(PARAMETER_ALIGNMENT);
        }
        Ok(recording)
    }

    /// Makes [`Graph::finish`] fail with `problem` unless the op that is being recorded `fits`.
    pub(super) fn require(&self, fits: bool, problem: impl FnOnce() -> String) {
        if !fits {
            let label = self.label.borrow();
            let place = if label.is_empty() {
                "before the first layer".into()
            } else {
                format!("at or after the layer {label}")
            };
            self.misfit.get_or_init(|| format!("the network is wrong {place}: {}", problem()));
        }
    }

    pub(super) fn tensor(&self, layout: Layout, shape: Shape) -> Tensor<'_> {
        self.require(shape.count() > 0, || format!("a tensor of {shape} is empty"));
        let shape = if shape.count() > 0 { shape } else { Shape::SCALAR };
        let tensors = &mut self.recording.borrow_mut().tensors;
        tensors.push((layout, shape));
        Tensor { graph: self, id: TensorId(tensors.len() - 1), shape, layout }
    }

    pub(super) fn record(&self, op: impl Into<Op>) {
        self.recording.borrow_mut().nodes.push(Node { op: op.into(), label: self.label.borrow().clone() });
    }
}

/// A dotted path that names parameters, as PyTorch's modules do.
#[derive(Clone)]
pub struct Scope<'g> {
    graph: &'g Graph,
    path: String,
}

impl<'g> Scope<'g> {
    /// The scope one level down.
    pub fn at(&self, name: impl std::fmt::Display) -> Self {
        let path = if self.path.is_empty() { name.to_string() } else { format!("{}.{name}", self.path) };
        Self { graph: self.graph, path }
    }

    /// A trained tensor. Its last axis is that of `dims`, and any others are folded into the one before.
    pub fn parameter(&self, name: &str, dims: &[usize], init: Init) -> Tensor<'g> {
        let (&columns, rows) = dims.split_last().unwrap_or((&1, &[]));
        self.declare(name, dims, Shape::new(1, 1, rows.iter().product(), columns), init, |_| {})
    }

    /// The `weight` of a convolution: `[out, in, size, size]` in a checkpoint, after the experts if there are several.
    pub fn kernel(&self, experts: usize, [outputs, inputs]: [usize; 2], size: usize) -> Tensor<'g> {
        self.kernel_for(experts, [outputs, inputs], Geometry::same(size))
    }

    /// The same for any `geometry`. One that is 3D has a third `size`.
    pub fn kernel_for(&self, experts: usize, [outputs, inputs]: [usize; 2], geometry: Geometry) -> Tensor<'g> {
        let (size, shape) = (geometry.size, Shape::new(experts, outputs, geometry.tap_count(), inputs));
        let dims =
            &[experts, outputs, inputs, size, size, size][usize::from(experts == 1)..5 + usize::from(geometry.is_3d)];
        self.declare("weight", dims, shape, Init::FanIn(shape.area()), |kernel| kernel.swapped = true)
    }

    /// The `weight` of a depthwise convolution: `[channels, 1, size, size]` in a checkpoint.
    pub fn depthwise_kernel(&self, channels: usize, size: usize) -> Tensor<'g> {
        let (dims, shape) = ([channels, 1, size, size], Shape::new(1, 1, size * size, channels));
        self.declare("weight", &dims, shape, Init::FanIn(shape.h), |kernel| kernel.swapped = true)
    }

    /// A running statistic of each channel.
    pub(super) fn statistic(&self, name: &str, channels: usize, first: f32) -> Tensor<'g> {
        self.declare(name, &[channels], Shape::vector(channels), Init::Constant(first), |statistic| {
            statistic.trained = false
        })
    }

    fn declare(&self, name: &str, dims: &[usize], shape: Shape, init: Init, adjust: fn(&mut Parameter)) -> Tensor<'g> {
        self.graph.label.replace(self.path.clone());
        let (tensor, name) = (self.graph.tensor(Layout::Contiguous, shape), self.at(name).path);
        let mut recording = self.graph.recording.borrow_mut();
        self.graph.require(recording.parameters.iter().all(|other| other.name != name), || {
            format!("{name} is declared twice")
        });
        let mut parameter = Parameter {
            name,
            dims: dims.to_vec(),
            shape,
            swapped: false,
            trained: true,
            init,
            tensor: tensor.id,
            offset: 0,
        };
        adjust(&mut parameter);
        recording.parameters.push(parameter);
        tensor
    }
}
