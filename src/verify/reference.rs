//! Runs a call on the CPU in f64, on the very inputs that a kernel read, and judges the kernel's outputs by it.
//!
//! An output may be off by its own rounding, and by what fp32 arithmetic costs on the way. That cost is measured,
//! not set for each kernel: it is how far the CPU reference's result moves when its inputs move in their last fp32 bits.
//! A sum that cancels, or a ReLU at its kink, gets room in this way, up to a cap.

use anyhow::{Result, bail, ensure};
use half::bf16;

use crate::backend::cpu::{Cpu, Float};
use crate::backend::{Backend, Call, LANES, Layout, Shape, View};
use crate::engine::plan::{Lifetime, Program};

/// The relative change of an input: 32 of fp32's last places, for the many roundings within a kernel.
const PERTURBATION: f64 = 1.0 / (1 << 18) as f64;
/// Perturbed runs are added only until the outputs are explained, which mostly takes one or two.
const MOST_PERTURBED_RUNS: u64 = 16;
/// Tensor cores round each step of a sum toward zero, so their errors add up where others cancel. This allows for some
/// hundreds of steps.
const TRUNCATION: f64 = 1.0 / (1 << 13) as f64;
/// The cap on the measured cost, as fractions of an output's largest value and, since a sum may cancel altogether, of the
/// inputs' largest.
const CAP: [f64; 2] = [1.0 / 16.0, 1.0 / 4096.0];
/// A ReLU's slope jumps at its kink, so one value in this many may pass the cap.
const KINK_RARITY: usize = 64;
/// A kernel's sigmoid stops falling at 2e-35, and may then be scaled.
const NEGLIGIBLE: f64 = 1e-28;

/// The values of each view, in the order of [`Call::reads`] or [`Call::writes`].
pub type Values = Vec<Vec<f64>>;

/// `inputs` are the call's reads, then what its [`Call::updates`] held before.
pub fn check(call: &Call, inputs: &Values, outputs: &Values) -> Result<()> {
    let views = call.writes();
    for (index, (&view, values)) in views.iter().zip(outputs).enumerate() {
        let stray = (0..values.len()).find(|&i| values[i] != 0.0 && is_padding(view, i));
        ensure!(stray.is_none(), "output {index} is not zero in its padding, at {stray:?}");
    }
    // Whether a square is finite depends on the precision.
    let wanted =
        if matches!(call, Call::FiniteCheck(_)) { run::<f32>(call, inputs)? } else { run::<f64>(call, inputs)? };
    let mut spread: Values = wanted.iter().map(|values| vec![0.0; values.len()]).collect();
    let truncation = if matches!(call, Call::Conv(_) | Call::ConvGradient(_)) { TRUNCATION } else { 0.0 };
    let numbers = call
        .reads()
        .into_iter()
        .zip(inputs)
        .filter(|(view, _)| matches!(view.layout, Layout::Blocked | Layout::Contiguous));
    let room = Room { truncation, largest_input: largest(numbers.flat_map(|(_, values)| values)) };
    for attempt in 0.. {
        let judged = (0..views.len())
            .find_map(|i| Some((i, room.mismatch(views[i].layout, &outputs[i], &wanted[i], &spread[i])?)));
        let other = match judged {
            None => break,
            Some((index, mismatch)) if attempt > MOST_PERTURBED_RUNS => bail!("output {index}: {mismatch}"),
            Some(_) if attempt == MOST_PERTURBED_RUNS => run::<f32>(call, inputs)?,
            Some(_) => run::<f64>(call, &perturbed(call, inputs, attempt))?,
        };
        for ((spread, other), wanted) in
            spread.iter_mut().flatten().zip(other.iter().flatten()).zip(wanted.iter().flatten())
        {
            *spread = largest([&*spread, &(other - wanted)]);
        }
    }
    Ok(())
}

/// The largest magnitude that is finite.
fn largest<'a>(values: impl IntoIterator<Item = &'a f64>) -> f64 {
    values.into_iter().filter(|value| value.is_finite()).fold(0.0, |most, value| value.abs().max(most))
}

/// What a call's tolerance depends on, besides its outputs.
struct Room {
    truncation: f64,
    largest_input: f64,
}

impl Room {
    fn mismatch(&self, layout: Layout, found: &[f64], wanted: &[f64], spread: &[f64]) -> Option<String> {
        let mean = |values: &[f64]| values.iter().map(|value| largest([value])).sum::<f64>() / values.len() as f64;
        // By chance, a single value may hardly move in any perturbed run.
        let (typical, mean_size) = (mean(spread), mean(wanted));
        let room = |i: usize, cap: f64| {
            let size = largest([&wanted[i]]);
            let arithmetic = (spread[i] + typical).min(cap) + self.truncation * (size + mean_size) + NEGLIGIBLE;
            match layout {
                Layout::Blocked => size / 256.0 + arithmetic,
                Layout::Contiguous => size * f64::from(f32::EPSILON) + arithmetic,
                Layout::Label => spread[i].min(cap),
                Layout::Index => 0.0,
            }
        };
        let cap = CAP[0] * largest(wanted) + CAP[1] * self.largest_input;
        [(f64::INFINITY, 0), (cap, found.len() / KINK_RARITY)].into_iter().find_map(|(cap, allowed)| {
            let agrees = |i: usize| found[i] == wanted[i] || (found[i] - wanted[i]).abs() <= room(i, cap);
            let wrong: Vec<_> = (0..found.len()).filter(|&i| !agrees(i)).collect();
            let (&first, count, len) = (wrong.first().filter(|_| wrong.len() > allowed)?, wrong.len(), found.len());
            let (found, wanted, room) = (found[first], wanted[first], room(first, cap));
            Some(format!("{count} of {len} values are wrong. At {first} it is {found:e}, not {wanted:e} ± {room:.1e}"))
        })
    }
}

/// Equal values stay equal, so ties stay ties. Each odd run is the opposite of the one before it.
fn perturbed(call: &Call, inputs: &Values, attempt: u64) -> Values {
    let sign = if attempt.is_multiple_of(2) { 1.0 } else { -1.0 };
    let perturb = |salt: u64, value: f64| {
        let mixed =
            (0..3).fold(value.to_bits() ^ salt, |bits, _| (bits ^ bits >> 31).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        value * (1.0 + sign * PERTURBATION * (mixed as i64 as f64 / i64::MAX as f64))
    };
    let views = call.reads().into_iter().chain(call.updates()).zip(inputs).zip(0..);
    let each = views.map(|((view, values), index)| match view.layout {
        Layout::Blocked | Layout::Contiguous => {
            values.iter().map(|&value| perturb(attempt / 2 * 64 + index, value)).collect()
        }
        Layout::Index | Layout::Label => values.clone(),
    });
    each.collect()
}

fn run<T: Float>(call: &Call, inputs: &Values) -> Result<Values> {
    let (mut call, mut inputs) = (call.clone(), inputs.clone());
    round_kernels(&mut call, &mut inputs);
    let (mut program, (reads, writes)) = (Program::default(), call.views_mut());
    for view in reads.into_iter().chain(writes) {
        *view = program.buffer(view.layout, view.shape, Lifetime::Persistent);
    }
    program.push(call.clone(), "reference");
    let cpu: &mut dyn Backend = &mut Cpu::<T>::default();
    let plan = program.place(cpu);
    cpu.allocate(plan.bytes)?;
    for (view, values) in call.reads().into_iter().chain(call.updates()).zip(&inputs) {
        cpu.store(&plan.placement, view, values)?;
    }
    let loaded = cpu.load(&plan)?;
    cpu.run(loaded)?;
    call.writes().into_iter().map(|view| cpu.fetch(&plan.placement, view)).collect()
}

/// The tensor cores read each sample's mixed kernel, times a norm's scale, in bf16. This gives the CPU reference those kernels.
fn round_kernels(call: &mut Call, inputs: &mut Values) {
    let Call::Conv(conv) = call else { return };
    let (weight, norm) = (conv.filter.weight, conv.epilogue.norm());
    let (Shape { n: experts, c: outputs, h: taps, w: channels, .. }, len) = (weight.shape, weight.sample_len());
    // A convolution reads x, its weight, its routing weights and its norm in this order.
    if conv.filter.routing.take().is_some() {
        let (routing, samples) = (inputs.remove(2), conv.x.shape.n);
        let mix = |i: usize| (0..experts).map(|k| routing[i / len * experts + k] * inputs[1][k * len + i % len]).sum();
        (inputs[1], conv.filter.weight.shape.n) = ((0..samples * len).map(mix).collect(), samples);
    }
    for index in 0..inputs[1].len() {
        let channel = if conv.transposed { index % channels } else { index / (taps * channels) % outputs };
        let scale = norm.map_or(1.0, |norm| inputs[2][channel] / (inputs[5][channel] + norm.epsilon).sqrt());
        if scale != 0.0 {
            inputs[1][index] = f64::from(bf16::from_f32((inputs[1][index] * scale) as f32)) / scale;
        }
    }
}

/// Whether a view's stored element lies in a channel past its last.
pub fn is_padding(view: View, index: usize) -> bool {
    let block = index % view.sample_len() / (LANES * view.shape.area());
    view.layout == Layout::Blocked && block * LANES + index % LANES >= view.shape.c
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unstable_reference_excuses_only_small_or_rare_errors() {
        let agrees = |count: usize, value: f64| {
            let (room, mut found) = (Room { truncation: 0.0, largest_input: 1.0 }, [1.0; 128]);
            found[..count].fill(value);
            room.mismatch(Layout::Contiguous, &found, &[1.0; 128], &[1e9; 128]).is_none()
        };
        assert!(agrees(128, 1.05) && agrees(2, 0.0));
        assert!(!agrees(128, 1.1) && !agrees(3, 0.0) && !agrees(1, f64::NAN));
    }

    #[test]
    fn one_infinite_value_gives_the_others_no_room() {
        let (room, wanted) = (Room { truncation: TRUNCATION, largest_input: 1.0 }, [f64::INFINITY, 1.0]);
        let agrees = |found: [f64; 2]| room.mismatch(Layout::Blocked, &found, &wanted, &[0.0; 2]).is_none();
        assert!(agrees(wanted) && !agrees([f64::INFINITY, 2.0]) && !agrees([0.0, 1.0]));
    }
}
