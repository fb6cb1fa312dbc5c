//! The end of a step: the check that it was finite, Adam, and running averages.

use super::lanes::Float;
use super::memory::{Inputs, Memory, over_values};
use crate::backend::call::{ADAM, Adam, FiniteCheck, UpdateRunning};
use crate::backend::{Smoothing, View};

pub fn finite_check<T: Float>(call: &FiniteCheck, memory: &mut Memory<T>) {
    let (inputs, [flag, steps]) = memory.split([call.finite, call.steps]);
    // Adam squares the gradients, so their squares must be finite too.
    let all_finite = |view: View| {
        let parts = over_values(view.shape.count(), |range| {
            vectorized!(inputs.dense(view)[range].iter().fold(true, |all, &value| all & (value * value).is_finite()))
        });
        !parts.contains(&false)
    };
    let finite = T::of([call.loss, call.gradients, call.observed].into_iter().all(all_finite).into());
    flag.whole::<T>()[0] = finite;
    steps.whole::<T>()[0] += finite;
}

/// The number of this step, if it is to be applied.
fn applied_step<T: Float>(inputs: &Inputs<T>, finite: View, steps: View) -> Option<f64> {
    (inputs.dense(finite)[0] != T::zero()).then(|| inputs.dense(steps)[0].as_())
}

pub fn adam<T: Float>(call: &Adam, memory: &mut Memory<T>) {
    let (inputs, outputs) = memory.split([call.weights, call.moments.first, call.moments.second]);
    let Some(step) = applied_step(&inputs, call.finite, call.steps) else { return };
    let (first_decay, second_decay, epsilon) = ADAM;
    let rate = T::from_f64(inputs.dense(call.rate)[0].as_() / (1.0 - first_decay.powf(step)));
    let correction = T::from_f64((1.0 - second_decay.powf(step)).sqrt().recip());
    let [first_rate, second_rate, epsilon, decay] =
        [1.0 - first_decay, 1.0 - second_decay, epsilon, call.decays()[0]].map(T::from_f64);
    let kept = T::one() - inputs.dense(call.rate)[0] * T::from_f64(call.decays()[1]);
    let outputs = outputs.map(|out| out.values::<T>());
    over_values(call.weights.shape.count(), |range| {
        let [weights, first, second] = outputs.each_ref().map(|out| out.take(range.clone()));
        vectorized!({
            for (((weight, first), second), &gradient) in
                weights.iter_mut().zip(first).zip(second).zip(&inputs.dense(call.gradients)[range])
            {
                let gradient = gradient + decay * *weight;
                *first += first_rate * (gradient - *first);
                *second += second_rate * (gradient * gradient - *second);
                *weight = *weight * kept - rate * *first / (second.sqrt() * correction + epsilon);
            }
        });
    });
}

pub fn update_running<T: Float>(call: &UpdateRunning, memory: &mut Memory<T>) {
    let Smoothing { pace, least, every } = call.smoothing;
    let counts = |&step: &f64| step as usize <= pace || (step as usize).is_multiple_of(every);
    let Some(step) = applied_step(&memory.inputs(), call.finite, call.steps).filter(counts) else { return };
    let momentum = T::from_f64((pace as f64 / step).clamp(least, 1.0));
    memory.fill_values(call.running, |inputs, range, running| {
        let observed = &inputs.dense(call.observed)[range];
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
