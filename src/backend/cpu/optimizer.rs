//! The end of a step: the check that it was finite, Adam, and running averages.

use super::lanes::Float;
use super::memory::{Memory, over_values};
use crate::backend::call::{ADAM, Adam, FiniteCheck, UpdateRunning};
use crate::backend::{Smoothing, View};

pub fn finite_check<T: Float>(call: &FiniteCheck, memory: &Memory<T>) {
    // Adam squares the gradients, so their squares must be finite too.
    let all_finite = |view: View| {
        let parts = over_values(view.shape.count(), |range| {
            vectorized!(memory.dense(view)[range].iter().fold(true, |all, &value| all & (value * value).is_finite()))
        });
        !parts.contains(&false)
    };
    let finite = T::of([call.loss, call.gradients, call.observed].into_iter().all(all_finite).into());
    memory.dense_mut(call.finite)[0] = finite;
    memory.dense_mut(call.steps)[0] += finite;
}

/// The number of this step, if it is to be applied.
fn applied_step<T: Float>(memory: &Memory<T>, finite: View, steps: View) -> Option<f64> {
    (memory.dense(finite)[0] != T::zero()).then(|| memory.dense(steps)[0].as_())
}

pub fn adam<T: Float>(call: &Adam, memory: &Memory<T>) {
    let Some(step) = applied_step(memory, call.finite, call.steps) else { return };
    let (first_decay, second_decay, epsilon) = ADAM;
    let rate = T::from_f64(memory.dense(call.rate)[0].as_() / (1.0 - first_decay.powf(step)));
    let correction = T::from_f64((1.0 - second_decay.powf(step)).sqrt().recip());
    let [first_rate, second_rate, epsilon, decay] =
        [1.0 - first_decay, 1.0 - second_decay, epsilon, call.decays()[0]].map(T::from_f64);
    let kept = T::one() - memory.dense(call.rate)[0] * T::from_f64(call.decays()[1]);
    over_values(call.weights.shape.count(), |range| {
        let [weights, first, second] = [call.weights, call.moments.first, call.moments.second]
            .map(|view| memory.part_mut::<T>(view, range.clone()));
        vectorized!({
            for (((weight, first), second), &gradient) in
                weights.iter_mut().zip(first).zip(second).zip(&memory.dense(call.gradients)[range])
            {
                let gradient = gradient + decay * *weight;
                *first += first_rate * (gradient - *first);
                *second += second_rate * (gradient * gradient - *second);
                *weight = *weight * kept - rate * *first / (second.sqrt() * correction + epsilon);
            }
        });
    });
}

pub fn update_running<T: Float>(call: &UpdateRunning, memory: &Memory<T>) {
    let Smoothing { pace, least, every } = call.smoothing;
    let counts = |&step: &f64| step as usize <= pace || (step as usize).is_multiple_of(every);
    let Some(step) = applied_step(memory, call.finite, call.steps).filter(counts) else { return };
    let momentum = T::from_f64((pace as f64 / step).clamp(least, 1.0));
    over_values(call.running.shape.count(), |range| {
        let (running, observed) =
            (memory.part_mut::<T>(call.running, range.clone()), &memory.dense(call.observed)[range]);
        // What an average held before it starts anew may not be finite.
        if momentum == T::one() {
            return running.copy_from_slice(observed);
        }
        let pairs = running.iter_mut().zip(observed);
        vectorized!(
            pairs.for_each(|(running, &observed)| *running = *running * (T::one() - momentum) + observed * momentum)
        );
    });
}
