//! A graph compiled for one backend, before any memory is taken.

use anyhow::Result;

use super::autograd::backward;
use super::lowering::{Lowering, State};
use super::plan::Program;
use super::{Model, Optimizer, Recording, TensorId};
use crate::backend::{Backend, Layout, Phase, Plan, Step, View};

/// What a training step does.
#[derive(Clone, Debug)]
pub struct Objective {
    /// The scalar to minimize.
    pub loss: TensorId,
    /// How.
    pub optimizer: Optimizer,
    /// Dense tensors to keep from a step, besides the loss.
    pub watched: Vec<TensorId>,
}

/// The cost of a model.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Footprint {
    /// Trained values.
    pub parameters: usize,
    /// All the memory that the model takes on its device.
    pub bytes: u64,
    /// Of a training step, or of inference if the model does not train.
    pub gflop: f64,
    /// Kernels launched by the same.
    pub kernels: usize,
    /// The share of a step's roofline time that is spent on computing feature maps again, to save memory.
    pub recomputed: f64,
}

/// A plan, and the tensors that can be read after it has run.
pub(super) struct Pass {
    program: Program,
    pub plan: Plan,
    pub results: Vec<(TensorId, View)>,
}

/// The plans of a model: always inference, and a training step if there is an objective.
pub struct Blueprint {
    pub(super) graph: Recording,
    pub(super) backend: Box<dyn Backend>,
    pub(super) state: State,
    pub(super) inference: Pass,
    /// For a model that trains: the first output alone. With many classes, the loss costs more than the logits.
    pub(super) prediction: Option<Pass>,
    /// What inference needs done when weights are set: packing if the model does not train, or a copy for an average.
    pub(super) setup: Option<Plan>,
    pub(super) training: Option<Pass>,
    /// For a model that averages its weights: takes a batch's statistics under the average.
    pub(super) update_bn: Option<Pass>,
}

impl Blueprint {
    /// Compiles `graph`. Inference computes the dense tensor `outputs[0]`, any further outputs, and the loss if
    /// there is one.
    pub fn new(
        graph: Recording,
        outputs: &[TensorId],
        objective: Option<Objective>,
        backend: Box<dyn Backend>,
    ) -> Self {
        Self::compile(graph, outputs, objective.as_ref(), false, backend)
    }

    /// As [`Blueprint::new`], for a model that predicts with an average of its weights over about the last eighth of
    /// its steps. [`Model::update_bn`] gives those weights their batch-norm statistics.
    pub fn averaging(graph: Recording, outputs: &[TensorId], objective: Objective, backend: Box<dyn Backend>) -> Self {
        Self::compile(graph, outputs, Some(&objective), true, backend)
    }

    fn compile(
        graph: Recording,
        outputs: &[TensorId],
        objective: Option<&Objective>,
        averages: bool,
        backend: Box<dyn Backend>,
    ) -> Self {
        assert!(graph.whole_batch.is_none() || backend.rank().is_some(), "a shard needs a backend that has a rank");
        let mut program = Program::default();
        let state = State::new(&graph, objective.map(|objective| objective.optimizer), averages, &mut program);
        let forward = |state: &State, training| Lowering::forward(&graph, program.clone(), state, training);
        let with_loss = |wanted: &[TensorId]| [wanted, objective.map(|objective| objective.loss).as_slice()].concat();
        let placed = |(program, results): (Program, _)| Pass { plan: program.place(&*backend), program, results };

        let (inference, results) = fused(forward(&state.predicting(), None), &with_loss(outputs));
        let (setup, plan) = place_inference(&inference, &state, &*backend, usize::MAX);
        let inference = Pass { program: inference, plan, results };
        let prediction =
            objective.map(|_| placed(fused(forward(&state.predicting(), None), &outputs[..outputs.len().min(1)])));
        let setup = setup.or(state.average.map(|average| average.restart(&state, program.clone()).place(&*backend)));
        let training = objective.zip(state.training).map(|(objective, training)| {
            let mut lowering = forward(&state, Some(training));
            backward(&mut lowering, objective.loss, training.gradients);
            let loss = lowering.value(objective.loss);
            objective.optimizer.emit(&mut lowering, &state, training, loss);
            state.average.inspect(|average| average.follow(&mut lowering, state.weights, training));
            let (program, results) = fused(lowering, &with_loss(&objective.watched));
            let is_shard = graph.whole_batch.is_some();
            placed((if is_shard { program.with_summed(training.gradients) } else { program }, results))
        });
        let update_bn = state.average.zip(state.training).map(|(average, training)| {
            let mut lowering = forward(&state.predicting(), Some(training));
            average.observe(&mut lowering, training);
            placed(fused(lowering, &[]))
        });
        Self { graph, backend, state, inference, prediction, setup, training, update_bn }
    }

    /// Fits the model into `bytes` if it can, by packing its buffers tightly and by computing some feature maps again in
    /// the backward pass. The results stay the same, bit for bit. [`Blueprint::footprint`] says how far it got.
    #[must_use]
    pub fn within(mut self, bytes: u64) -> Self {
        let (backend, bytes) = (&*self.backend, bytes as usize);
        if let Some(training) = self.training.as_mut().filter(|pass| pass.plan.bytes > bytes) {
            training.plan = training.program.place_within(backend, bytes);
        }
        for pass in self.update_bn.iter_mut().chain(&mut self.prediction).filter(|pass| pass.plan.bytes > bytes) {
            pass.plan = pass.program.place_sparing(backend, bytes);
        }
        if self.inference.plan.bytes > bytes {
            let (setup, plan) = place_inference(&self.inference.program, &self.state, backend, bytes);
            (self.setup, self.inference.plan) = (setup.or(self.setup), plan);
        }
        self
    }

    /// The graph that was compiled.
    pub fn graph(&self) -> &Recording {
        &self.graph
    }

    /// The training step, or inference if the model does not train.
    pub fn plan(&self) -> &Plan {
        &self.training.as_ref().unwrap_or(&self.inference).plan
    }

    /// The plans share one block of memory, which is as large as the largest needs.
    pub(crate) fn bytes(&self) -> usize {
        self.training
            .iter()
            .chain(&self.update_bn)
            .chain(&self.prediction)
            .map(|pass| pass.plan.bytes)
            .fold(self.inference.plan.bytes, usize::max)
    }

    pub(crate) fn parameters(&self) -> usize {
        self.graph.parameters.iter().filter(|p| p.trained).map(|p| p.shape.count()).sum()
    }

    /// What the model will cost.
    pub fn footprint(&self) -> Footprint {
        let steps = &self.plan().steps;
        let (repeats, firsts): (Vec<_>, Vec<_>) = steps.iter().partition(|step| step.label.phase == Phase::Recomputed);
        let seconds = |steps: &[&Step]| steps.iter().fold(0.0, |sum, step| sum + step.call.floor_seconds());
        Footprint {
            parameters: self.parameters(),
            bytes: self.bytes() as u64,
            gflop: firsts.iter().map(|step| step.call.flops()).sum::<usize>() as f64 / 1e9,
            kernels: self.backend.kernel_count(self.plan()),
            recomputed: seconds(&repeats) / (seconds(&repeats) + seconds(&firsts)),
        }
    }

    /// Takes the memory, and gives the parameters their first values.
    pub fn build(self, seed: u64) -> Result<Model> {
        Model::new(self, seed)
    }
}

/// A pass's fused calls, and where they leave the `wanted` tensors.
fn fused(mut lowering: Lowering, wanted: &[TensorId]) -> (Program, Vec<(TensorId, View)>) {
    let results: Vec<_> = wanted.iter().map(|&id| (id, lowering.value(id))).collect();
    for &(_, view) in &results {
        assert!(view.layout != Layout::Blocked, "a feature map must be made dense to be an output");
        lowering.program.keep(view);
    }
    (lowering.program.fused(), results)
}

/// The setup plan, if the weights do not change with every step, and the rest of inference.
fn place_inference(program: &Program, state: &State, backend: &dyn Backend, bytes: usize) -> (Option<Plan>, Plan) {
    if state.training.is_some() {
        return (None, program.place_sparing(backend, bytes));
    }
    let [setup, rest] = program.place_with_setup(backend, &[state.weights, state.running], bytes);
    (Some(setup), rest)
}
