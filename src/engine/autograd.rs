//! Reverse-mode differentiation: appends each op's backward calls, and sums the gradients of tensors that are
//! used more than once.
//!
//! Every gradient is written once, to a buffer of its own, and a sum is a call like any other. The planner folds
//! those sums into the calls that produce their terms, and drops the gradients that nothing reads.

use std::ops::{Deref, DerefMut};

use super::TensorId;
use super::lowering::Lowering;
use super::ops::sum_call;

use crate::backend::call::{ChannelMix, Combine};
use crate::backend::{Call, Phase, Prologue, View};

/// A [`Lowering`] that also knows each tensor's gradient so far.
pub(super) struct Backward<'a, 'g> {
    lowering: &'a mut Lowering<'g>,
    gradients: Vec<Option<View>>,
}

/// Appends the calls that write the gradient of `loss` for each trained parameter to its place in `flat`.
pub(super) fn backward(lowering: &mut Lowering, loss: TensorId, flat: View) {
    let graph = lowering.graph;
    let mut pass = Backward { lowering, gradients: vec![None; graph.tensors.len()] };
    pass.label.phase = Phase::Backward;
    pass.contribute(loss, ChannelMix::ones);
    for node in graph.nodes.iter().rev() {
        pass.label.layer.clone_from(&node.label);
        node.op.backward(&mut pass);
    }
    for parameter in graph.parameters.iter().filter(|parameter| parameter.trained) {
        if let Some(gradient) = pass.gradient(parameter.tensor) {
            pass.emit(ChannelMix::sum(gradient, None, flat.part(parameter.offset, parameter.shape)));
        }
    }
}

impl Backward<'_, '_> {
    /// A tensor's gradient, or `None` if the loss does not depend on it.
    pub fn gradient(&self, id: TensorId) -> Option<View> {
        self.gradients[id.0]
    }

    /// A feature map's gradient, which is zeros if the loss does not depend on it.
    pub fn gradient_or_zeros(&mut self, id: TensorId) -> View {
        self.gradient(id).unwrap_or_else(|| {
            let out = self.fresh(id);
            self.emit(Combine::sum(Vec::new(), out));
            out
        })
    }

    /// Adds `term` to a tensor's gradient.
    pub fn accumulate(&mut self, id: TensorId, term: View) {
        let total = self.gradient(id).map_or(term, |earlier| {
            let out = self.fresh(id);
            self.emit(sum_call(term, earlier, out));
            out
        });
        self.gradients[id.0] = Some(total);
    }

    /// Adds to a tensor's gradient what a call writes to the view that it is given.
    pub fn contribute<C: Into<Call>>(&mut self, id: TensorId, call: impl FnOnce(View) -> C) {
        let out = self.fresh(id);
        self.emit(call(out));
        self.accumulate(id, out);
    }

    /// Adds the gradient of a feature map's mean, `[N, C]`, without making a full map of it.
    pub fn accumulate_from_mean(&mut self, id: TensorId, mean_gradient: View) {
        let term = Prologue { mean_gradient: Some(mean_gradient), ..self.gradient_or_zeros(id).into() };
        self.gradients[id.0] = None;
        self.contribute(id, |out| Combine::sum(vec![term], out));
    }
}

impl<'g> Deref for Backward<'_, 'g> {
    type Target = Lowering<'g>;

    fn deref(&self) -> &Self::Target {
        self.lowering
    }
}

impl DerefMut for Backward<'_, '_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        self.lowering
    }
}
