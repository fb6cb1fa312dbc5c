//! An average of the weights over time, and batch-norm statistics that match it.

use super::lowering::{Lowering, State, TrainingState};
use super::plan::{Lifetime, Program};
use crate::backend::call::{ChannelMix, FiniteCheck, UpdateRunning};
use crate::backend::{Layout, Shape, Smoothing, View};

/// The average reaches back over about the last eighth of the steps so far, however many those are. Neighbouring
/// steps differ little, so reading the weights after each of them would be wasted.
const OF_WEIGHTS: Smoothing = Smoothing { pace: 64, least: 0.0, every: 8 };
const PLAIN_MEAN: Smoothing = Smoothing { pace: 1, least: 0.0, every: 1 };

/// What a model that averages its weights keeps, and predicts with.
#[derive(Clone, Copy)]
pub(super) struct Average {
    pub weights: View,
    pub running: View,
    /// How many batches `running` is the mean of.
    pub batches: View,
}

impl Average {
    /// Makes the average start anew, as a mean of one term: the weights and statistics that `state` has.
    pub fn restart(self, state: &State, mut program: Program) -> Program {
        let one = program.buffer(Layout::Contiguous, Shape::SCALAR, Lifetime::Temporary);
        program.push(ChannelMix::ones(one), "average");
        for (observed, running) in [(state.weights, self.weights), (state.running, self.running)] {
            program
                .push(UpdateRunning { observed, finite: one, steps: one, running, smoothing: PLAIN_MEAN }, "average");
        }
        program
    }

    /// Ends a training step, which has updated `weights`.
    pub fn follow(self, pass: &mut Lowering, weights: View, training: TrainingState) {
        let TrainingState { finite, steps, .. } = training;
        pass.begin_update("optimizer/average");
        pass.emit(UpdateRunning { observed: weights, finite, steps, running: self.weights, smoothing: OF_WEIGHTS });
    }

    /// Ends a forward pass through the averaged weights, whose statistics count if they are finite.
    pub fn observe(self, pass: &mut Lowering, training: TrainingState) {
        let (TrainingState { observed, finite, rate, .. }, steps) = (training, self.batches);
        pass.begin_update("update_bn");
        // Any finite scalar stands in for the loss, so that no head is computed.
        pass.emit(FiniteCheck { loss: rate, gradients: observed, observed, finite, steps });
        pass.emit(UpdateRunning { observed, finite, steps, running: self.running, smoothing: PLAIN_MEAN });
    }
}
