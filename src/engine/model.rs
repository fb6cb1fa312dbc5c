//! A compiled graph with its memory: training steps, inference, and its parameters by name.

use anyhow::{Context, Result, ensure};

use super::blueprint::Pass;
use super::flat::Flat;
use super::lowering::{State, TrainingState};
use super::ops::Op;
use super::{Array, Arrays, Blueprint, Snapshot, TensorId};
use crate::backend::{Augmentation, Backend, Loaded, Number, Pending, Placement, Plan, Shape, View};

const FIRST_MOMENT: &str = "adam.first.";
const SECOND_MOMENT: &str = "adam.second.";
const STEPS: &str = "adam.steps";
const AVERAGE: &str = "average.";

/// How a training step went.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Outcome {
    /// Before the update.
    pub loss: f64,
    /// False if anything was not finite. The step then changed nothing.
    pub applied: bool,
}

/// A network on a device, for one batch shape.
pub struct Model {
    blueprint: Blueprint,
    inference: Loaded,
    prediction: Option<Loaded>,
    setup: Option<Loaded>,
    training: Option<Loaded>,
    update_bn: Option<Loaded>,
    /// The plans share their memory, so only the last one's results can be read.
    trained_last: bool,
}

impl Model {
    pub(super) fn new(mut blueprint: Blueprint, seed: u64) -> Result<Self> {
        let bytes = blueprint.bytes();
        let Blueprint { backend, inference, prediction, setup, training, update_bn, .. } = &mut blueprint;
        backend.allocate(bytes)?;
        let inference = backend.load(&inference.plan)?;
        let mut load = |plan: Option<&Plan>| plan.map(|plan| backend.load(plan)).transpose();
        let [prediction, training, update_bn] =
            [prediction, training, update_bn].map(|pass| load(pass.as_ref().map(|pass| &pass.plan)));
        let (setup, prediction, training, update_bn) = (load(setup.as_ref())?, prediction?, training?, update_bn?);
        let mut model = Self { inference, prediction, setup, training, update_bn, trained_last: false, blueprint };
        for flat in homes(&model.blueprint.state) {
            let Blueprint { backend, graph, inference, .. } = &mut model.blueprint;
            let store = |view, values: &[f32]| backend.store(&inference.plan.placement, view, values);
            flat.build(graph, |parameter, start, values| parameter.initialize(seed, start, values), store)?;
        }
        model.set_up()?;
        Ok(model)
    }

    /// What the model was built from.
    pub fn blueprint(&self) -> &Blueprint {
        &self.blueprint
    }

    /// Fills one of the graph's inputs. It keeps its values until it is filled again.
    pub fn set<T: Number>(&mut self, input: TensorId, values: &[T]) -> Result<()> {
        let view = self.input(input)?;
        ensure!(values.len() == view.stored_len(), "{} values for an input of {:?}", values.len(), view.shape);
        self.store(view, values)
    }

    /// An output of the last inference, or a watched tensor of the last step, whichever ran later.
    pub fn get<T: Number>(&mut self, result: TensorId) -> Result<Vec<T>> {
        let index = self.last_pass().results.iter().position(|(id, _)| *id == result);
        self.result(self.result_view(index.context("the last run did not keep this tensor")?)?)
    }

    /// Queues the next batch: images `[N, C, H, W]`, labels `[N, H, W]`, and each sample's warp.
    /// On a GPU this overlaps a step that is running.
    pub fn feed<T: Number>(&mut self, images: &[T], labels: &[u8], warps: &[Augmentation]) -> Result<()> {
        let [images_input, labels_input, warps_input] = self.batch_inputs()?;
        self.set(images_input, images)?;
        self.set(labels_input, labels)?;
        self.set(warps_input, bytemuck::cast_slice::<_, f32>(warps))
    }

    /// Starts a training step on the batch that was last fed.
    pub fn start_step(&mut self, rate: f64) -> Result<()> {
        let (state, plan) = self.trainer()?;
        self.store(state.rate, &[rate])?;
        self.trained_last = true;
        self.blueprint.backend.run(plan)
    }

    /// Waits for the step that was last started.
    pub fn finish_step(&mut self) -> Result<Outcome> {
        self.outcome()?.wait()
    }

    /// [`Model::finish_step`] without the wait, so that the next step can be queued behind this one.
    pub fn outcome(&mut self) -> Result<Pending<Outcome>> {
        let (state, _) = self.trainer()?;
        let loss = self.start_result(self.loss_view()?)?;
        let finite = self.start_result::<f64>(state.finite)?;
        Ok(Pending::new(|| Ok(Outcome { loss: loss.wait()?[0], applied: finite.wait()? == [1.0] })))
    }

    /// [`Model::feed`], [`Model::start_step`] and [`Model::finish_step`] in one.
    pub fn step<T: Number>(
        &mut self,
        images: &[T],
        labels: &[u8],
        warps: &[Augmentation],
        rate: f64,
    ) -> Result<Outcome> {
        self.feed(images, labels, warps)?;
        self.start_step(rate)?;
        self.finish_step()
    }

    /// Starts a pass that gives the averaged weights their batch-norm statistics: the mean of those of the batches
    /// that were fed for these passes, from the one with `index` 0 on. It overwrites the last run's results.
    /// Only for a [`Blueprint::averaging`].
    pub fn update_bn(&mut self, index: usize) -> Result<()> {
        let (average, plan) =
            self.blueprint.state.average.zip(self.update_bn).context("this model does not average its weights")?;
        if index == 0 {
            self.store(average.batches, &[0.0])?;
        }
        self.blueprint.backend.run(plan)
    }

    /// Runs inference on the inputs as they are, with running statistics and no warp, and returns the first output.
    pub fn infer<T: Number>(&mut self) -> Result<Vec<T>> {
        self.start_inference()?;
        self.result(self.result_view(0)?)
    }

    /// Starts [`Model::infer`], and leaves its outputs on the device.
    pub fn start_inference(&mut self) -> Result<()> {
        self.trained_last = false;
        self.blueprint.backend.run(self.inference)
    }

    /// Waits for whatever was started.
    pub fn wait(&mut self) -> Result<()> {
        self.blueprint.backend.read(0, &mut [])
    }

    /// The first output, `[N, classes, H, W]`, for a batch of images.
    pub fn logits(&mut self, images: &[f32]) -> Result<Vec<f32>> {
        self.set(self.batch_inputs()?[0], images)?;
        self.infer()
    }

    /// [`Model::logits`] without the wait, for as many whole samples as `images` holds, up to a batch.
    /// It computes no loss, and overwrites the last run's results.
    pub fn start_logits(&mut self, images: &[f32]) -> Result<Pending<Vec<f32>>> {
        let input = self.input(self.batch_inputs()?[0])?;
        let n = images.len() / input.sample_len();
        ensure!(n <= input.shape.n, "{n} samples for a batch of {}", input.shape.n);
        let leading = |view: View| view.part(0, Shape { n, ..view.shape });
        self.store(leading(input), images)?;
        let Blueprint { backend, inference, prediction, .. } = &mut self.blueprint;
        let Pass { plan, results, .. } = prediction.as_ref().unwrap_or(inference);
        backend.run(self.prediction.unwrap_or(self.inference))?;
        backend.start_fetch(&plan.placement, leading(results.first().context("the model has no output")?.1))
    }

    /// The loss of the last step or inference, against the labels that were last fed. Only for a model that trains.
    pub fn loss(&mut self) -> Result<f64> {
        Ok(self.result(self.loss_view()?)?[0])
    }

    /// Runs [`Blueprint::plan`] one call at a time, and returns the milliseconds of each of its steps.
    pub fn profile(&mut self) -> Result<Vec<f64>> {
        self.trained_last = self.training.is_some();
        self.blueprint.backend.run_timed(self.training.unwrap_or(self.inference))
    }

    /// The latest weights and running statistics, under their checkpoint names and shapes.
    pub fn weights<T: Number>(&mut self) -> Result<Arrays<T>> {
        self.arrays(&homes(&self.blueprint.state))
    }

    /// The same for those that inference uses, which are the average if the model keeps one.
    pub fn inference_weights<T: Number>(&mut self) -> Result<Arrays<T>> {
        self.arrays(&homes(&self.blueprint.state.predicting()))
    }

    /// Sets all weights and running statistics, and their average. Further arrays are passed over.
    pub fn set_weights<T: Number>(&mut self, arrays: &Arrays<T>) -> Result<()> {
        self.restore(&homes(&self.blueprint.state), arrays)?;
        self.set_up()
    }

    /// The last step's gradients, without weight decay.
    pub fn gradients<T: Number>(&mut self) -> Result<Arrays<T>> {
        self.arrays(&[Flat::trained(self.trainer()?.0.gradients, "")])
    }

    /// All else that the next step depends on: `adam.first.NAME`, `adam.second.NAME`, `adam.steps` and any
    /// `average.NAME`. A kernel that Muon updates has no second moment, and its first is its velocity.
    pub fn optimizer_state(&mut self) -> Result<Arrays> {
        let (state, _) = self.trainer()?;
        let mut arrays = self.arrays(&self.optimizer_flats()?)?;
        arrays.insert(STEPS.into(), Array { shape: vec![1], values: self.fetch(state.steps)? });
        Ok(arrays)
    }

    /// Restores [`Model::optimizer_state`]. Further arrays are passed over.
    pub fn set_optimizer_state(&mut self, arrays: &Arrays) -> Result<()> {
        let (state, _) = self.trainer()?;
        let steps =
            arrays.get(STEPS).filter(|steps| steps.values.len() == 1).with_context(|| format!("{STEPS} is missing"))?;
        self.restore(&self.optimizer_flats()?, arrays)?;
        self.store(state.steps, &steps.values)
    }

    /// Copies [`Model::weights`] and [`Model::optimizer_state`], or else [`Model::inference_weights`], as fast as the
    /// device allows.
    pub fn snapshot(&mut self, with_optimizer: bool, into: &mut Snapshot) -> Result<()> {
        let optimizer = with_optimizer.then(|| anyhow::Ok((self.optimizer_flats()?, self.trainer()?.0.steps)));
        let (moments, steps) = optimizer.transpose()?.unzip();
        let state = if with_optimizer { self.blueprint.state.clone() } else { self.blueprint.state.predicting() };
        let flats: Vec<_> = homes(&state).into_iter().chain(moments.into_iter().flatten()).collect();
        into.reset(flats.iter().map(|flat| flat.view).chain(steps).map(View::stored_len).sum());
        let Blueprint { backend, graph, inference: Pass { plan, .. }, .. } = &mut self.blueprint;
        flats.iter().try_for_each(|flat| backend.fetch_into(&plan.placement, flat.view, into.add_flat(flat, graph)))?;
        steps.map_or(Ok(()), |steps| backend.fetch_into(&plan.placement, steps, into.add_scalar(STEPS)))
    }

    fn set_up(&mut self) -> Result<()> {
        self.setup.map_or(Ok(()), |plan| self.blueprint.backend.run(plan))
    }

    fn trainer(&self) -> Result<(TrainingState, Loaded)> {
        self.blueprint.state.training.zip(self.training).context("this model was built for inference only")
    }

    fn batch_inputs(&self) -> Result<[TensorId; 3]> {
        let found = self.blueprint.graph.nodes.iter().find_map(|node| match &node.op {
            Op::Batch(batch) => Some([batch.raw_images, batch.raw_labels, batch.warps]),
            _ => None,
        });
        found.context("the graph has no batch")
    }

    fn last_pass(&self) -> &Pass {
        self.blueprint.training.as_ref().filter(|_| self.trained_last).unwrap_or(&self.blueprint.inference)
    }

    fn input(&self, input: TensorId) -> Result<View> {
        Ok(self.blueprint.state.inputs.iter().find(|(id, _)| *id == input).context("not an input")?.1)
    }

    fn result_view(&self, index: usize) -> Result<View> {
        Ok(self.last_pass().results.get(index).context("the model has no output")?.1)
    }

    fn loss_view(&self) -> Result<View> {
        self.trainer()?;
        self.result_view(self.last_pass().results.len() - 1)
    }

    fn result<T: Number>(&mut self, view: View) -> Result<Vec<T>> {
        let (backend, placement) = self.last_memory();
        backend.fetch(placement, view)
    }

    fn start_result<T: Number>(&mut self, view: View) -> Result<Pending<Vec<T>>> {
        let (backend, placement) = self.last_memory();
        backend.start_fetch(placement, view)
    }

    fn last_memory(&mut self) -> (&mut dyn Backend, &Placement) {
        let Blueprint { backend, inference, training, .. } = &mut self.blueprint;
        (&mut **backend, &training.as_ref().filter(|_| self.trained_last).unwrap_or(inference).plan.placement)
    }

    fn store<T: Number>(&mut self, persistent: View, values: &[T]) -> Result<()> {
        self.blueprint.backend.store(&self.blueprint.inference.plan.placement, persistent, values)
    }

    fn fetch<T: Number>(&mut self, persistent: View) -> Result<Vec<T>> {
        self.blueprint.backend.fetch(&self.blueprint.inference.plan.placement, persistent)
    }

    fn optimizer_flats(&self) -> Result<Vec<Flat>> {
        let moments = self.trainer()?.0.moments;
        let average = self.blueprint.state.average.map(|average| Flat::trained(average.weights, AVERAGE));
        let moments = [Flat::trained(moments.first, FIRST_MOMENT), Flat::trained(moments.second, SECOND_MOMENT)];
        Ok(moments.into_iter().chain(average).collect())
    }

    fn arrays<T: Number>(&mut self, flats: &[Flat]) -> Result<Arrays<T>> {
        let mut arrays = Arrays::new();
        for flat in flats {
            let values = self.fetch(flat.view)?;
            arrays.append(&mut flat.split(&self.blueprint.graph, &values));
        }
        Ok(arrays)
    }

    /// Changes nothing unless all arrays fit.
    fn restore<T: Number>(&mut self, flats: &[Flat], arrays: &Arrays<T>) -> Result<()> {
        flats.iter().try_for_each(|flat| flat.check(&self.blueprint.graph, arrays))?;
        let Blueprint { backend, graph, inference, .. } = &mut self.blueprint;
        let mut store = |view, values: &[T]| backend.store(&inference.plan.placement, view, values);
        flats.iter().try_for_each(|flat| flat.join(graph, arrays, &mut store))
    }
}

/// The flat buffers of the trained parameters and of the statistics.
fn homes(state: &State) -> [Flat; 2] {
    [Flat::trained(state.weights, ""), Flat { view: state.running, trained: false, prefix: "" }]
}
