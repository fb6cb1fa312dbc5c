//! Turns a graph's ops into forward kernel calls.

use super::average::Average;
use super::plan::{Lifetime, Program};
use super::{Optimizer, Parameter, Recording, TensorId};
use crate::backend::call::AllReduce;
use crate::backend::{Call, Label, Layout, Moments, Phase, Shape, View};

/// The buffers that outlive a run. Every plan of a model has them at the same addresses.
#[derive(Clone)]
pub(super) struct State {
    pub weights: View,
    pub running: View,
    pub inputs: Vec<(TensorId, View)>,
    pub training: Option<TrainingState>,
    pub average: Option<Average>,
}

/// What only training keeps. Gradients and moments are laid out as the weights, `observed` as the running statistics.
/// The second moments end where Adam's weights do, and from there on the first are Muon's velocity.
#[derive(Clone, Copy)]
pub(super) struct TrainingState {
    pub gradients: View,
    pub moments: Moments,
    pub observed: View,
    pub rate: View,
    pub steps: View,
    pub finite: View,
}

impl State {
    /// Adds the buffers to `program`.
    pub fn new(graph: &Recording, optimizer: Option<Optimizer>, averages: bool, program: &mut Program) -> Self {
        let input =
            |&id: &TensorId| (id, program.buffer(graph.tensors[id.0].0, graph.tensors[id.0].1, Lifetime::Persistent));
        let inputs = graph.inputs.iter().map(input).collect();
        let mut vector = |len| program.buffer(Layout::Contiguous, Shape::vector(len), Lifetime::Persistent);
        let (weights, statistics) = (graph.flat_len(true), graph.flat_len(false));
        Self {
            inputs,
            weights: vector(weights),
            running: vector(statistics),
            training: optimizer.map(|optimizer| TrainingState {
                gradients: vector(weights),
                moments: Moments { first: vector(weights), second: vector(optimizer.adam_len(graph)) },
                observed: vector(statistics),
                rate: vector(1),
                steps: vector(1),
                finite: vector(1),
            }),
            average: averages.then(|| Average {
                weights: vector(weights),
                running: vector(statistics),
                batches: vector(1),
            }),
        }
    }

    /// The state as inference sees it.
    pub fn predicting(&self) -> Self {
        self.average.map_or(self.clone(), |Average { weights, running, .. }| Self { weights, running, ..self.clone() })
    }

    /// The flat buffer that holds a parameter.
    pub fn home_of(&self, parameter: &Parameter) -> View {
        if parameter.trained { self.weights } else { self.running }
    }
}

/// The calls of a pass so far, and where each tensor's value lies.
pub(super) struct Lowering<'a> {
    pub graph: &'a Recording,
    pub program: Program,
    /// Present when the pass is a training step, and not inference.
    pub training: Option<TrainingState>,
    pub label: Label,
    values: Vec<Option<View>>,
}

impl<'a> Lowering<'a> {
    /// Appends the forward calls of all ops to `program`, which holds the buffers of `state`.
    pub fn forward(graph: &'a Recording, program: Program, state: &State, training: Option<TrainingState>) -> Self {
        let mut lowering =
            Self { graph, program, training, label: Label::default(), values: vec![None; graph.tensors.len()] };
        for parameter in &graph.parameters {
            lowering.bind(parameter.tensor, state.home_of(parameter).part(parameter.offset, parameter.shape));
        }
        for &(id, view) in &state.inputs {
            lowering.bind(id, view);
        }
        for node in &graph.nodes {
            lowering.label.layer.clone_from(&node.label);
            node.op.forward(&mut lowering);
        }
        lowering
    }

    pub fn shape(&self, id: TensorId) -> Shape {
        self.graph.tensors[id.0].1
    }

    /// Where a tensor that has been computed lies.
    pub fn value(&self, id: TensorId) -> View {
        self.values[id.0].expect("an op reads only what earlier ops computed")
    }

    pub fn optional(&self, id: Option<TensorId>) -> Option<View> {
        id.map(|id| self.value(id))
    }

    /// Says where a tensor lies.
    pub fn bind(&mut self, id: TensorId, view: View) {
        self.values[id.0] = Some(view);
    }

    /// A new buffer of a tensor's kind and shape.
    pub fn fresh(&mut self, id: TensorId) -> View {
        let (layout, shape) = self.graph.tensors[id.0];
        self.program.buffer(layout, shape, Lifetime::Temporary)
    }

    /// A new buffer for a tensor's value.
    pub fn create(&mut self, id: TensorId) -> View {
        let view = self.fresh(id);
        self.bind(id, view);
        view
    }

    /// The sums over all ranks of this rank's `parts`. For a rank alone, and in inference, those are the parts themselves.
    pub fn over_ranks<const N: usize>(&mut self, parts: [View; N]) -> [View; N] {
        if self.training.is_none() || self.graph.whole_batch.is_none() {
            return parts;
        }
        let sums = parts.map(|part| self.program.buffer(Layout::Contiguous, part.shape, Lifetime::Temporary));
        self.emit(AllReduce { parts: parts.into(), sums: sums.into() });
        sums
    }

    /// [`Lowering::over_ranks`] for a batch norm's two sums.
    pub fn moments_over_ranks(&mut self, own: Moments) -> Moments {
        let [first, second] = self.over_ranks([own.first, own.second]);
        Moments { first, second }
    }

    /// The calls that follow belong to the update, under this name.
    pub fn begin_update(&mut self, name: &str) {
        self.label = Label { layer: name.into(), phase: Phase::Update };
    }

    pub fn emit(&mut self, call: impl Into<Call>) {
        self.program.push(call, self.label.clone());
    }
}
