//! A graph compiled for one backend, before any memory is taken.

use anyhow::Result;

use super::autograd::backward;
use super::lowering::{Lowering, State};
use super::plan::{Program, RECOMPUTED};
use super::{Model, Optimizer, Recording, TensorId};
use crate::backend::{Backend, Element, Plan, Step, View};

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
    /// For a model that does not train: what inference needs done only when the weights have changed.
    pub(super) setup: Option<Plan>,
    pub(super) training: Option<Pass>,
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
        assert!(graph.whole_batch.is_none() || backend.rank().is_some(), "a shard needs a backend that has a rank");
        let mut program = Program::default();
        let state = State::new(&graph, objective.as_ref().map(|objective| objective.optimizer), &mut program);
        let finish = |mut lowering: Lowering, wanted: &[TensorId]| {
            let loss = objective.iter().map(|objective| &objective.loss);
            let results: Vec<_> = wanted.iter().chain(loss).map(|&id| (id, lowering.value(id))).collect();
            for &(_, view) in &results {
                assert!(view.element != Element::Map, "a feature map must be made dense to be an output");
                lowering.program.keep(view);
            }
            let mut program = lowering.program.fused();
            if let Some(training) = lowering.training.filter(|_| graph.whole_batch.is_some()) {
                program = program.with_summed(training.gradients);
            }
            Pass { plan: program.place(&*backend), program, results }
        };
        let inference = finish(Lowering::forward(&graph, program.clone(), &state, None), outputs);
        let training = objective.as_ref().zip(state.training).map(|(objective, training)| {
            let mut lowering = Lowering::forward(&graph, program, &state, Some(training));
            backward(&mut lowering, objective.loss, training.gradients);
            let loss = lowering.value(objective.loss);
            objective.optimizer.emit(&mut lowering, &state, training, loss);
            finish(lowering, &objective.watched)
        });
        let mut blueprint = Self { graph, backend, state, inference, setup: None, training };
        if blueprint.training.is_none() {
            blueprint.place_inference(usize::MAX);
        }
        blueprint
    }

    fn place_inference(&mut self, bytes: usize) {
        let (Pass { program, plan, .. }, backend) = (&mut self.inference, &*self.backend);
        if self.training.is_some() {
            *plan = program.place_sparing(backend, bytes);
        } else {
            let [setup, rest] = program.place_with_setup(backend, &[self.state.weights, self.state.running], bytes);
            (self.setup, *plan) = (Some(setup), rest);
        }
    }

    /// Fits the model into `bytes` if it can, by packing its buffers tightly and by computing some feature maps again in
    /// the backward pass. The results stay the same, bit for bit. [`Blueprint::footprint`] says how far it got.
    #[must_use]
    pub fn within(mut self, bytes: u64) -> Self {
        if let Some(training) = self.training.as_mut().filter(|pass| pass.plan.bytes as u64 > bytes) {
            training.plan = training.program.place_within(&*self.backend, bytes as usize);
        }
        if self.inference.plan.bytes as u64 > bytes {
            self.place_inference(bytes as usize);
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
        self.plan().bytes.max(self.inference.plan.bytes)
    }

    pub(crate) fn parameters(&self) -> usize {
        self.graph.parameters.iter().filter(|p| p.trained).map(|p| p.shape.count()).sum()
    }

    /// What the model will cost.
    pub fn footprint(&self) -> Footprint {
        let steps = &self.plan().steps;
        let (repeats, firsts): (Vec<_>, Vec<_>) = steps.iter().partition(|step| step.label.ends_with(RECOMPUTED));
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
