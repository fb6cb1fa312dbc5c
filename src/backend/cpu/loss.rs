//! Binary cross-entropy plus Dice, from logits and a map of class indices.

use super::lanes::{Float, Lanes, Totals};
use super::memory::{Inputs, Memory, Rows, sum_by_block};
use crate::backend::call::{DICE_EPSILON, LOSS_SUMS, LossGradient, LossSums, LossValue};
use crate::backend::{IGNORED, LANES, View};

/// The label of each pixel in some rows of the logits.
fn labels_of<T: Float>(inputs: &Inputs<T>, logits: View, labels: View, at: &Rows) -> Vec<u8> {
    let ([slices, height, width], rows) = (labels.shape.sides(), logits.shape.sides()[1]);
    let (stride, depth_stride) = (width / logits.shape.w, slices / logits.shape.d);
    let (sample, mut own) = (&inputs.values::<u8>(labels)[at.n * labels.shape.area()..], Vec::new());
    for row in at.rows.clone().map(|row| row / rows * depth_stride * height + row % rows * stride) {
        own.extend(sample[row * width..][..width].iter().step_by(stride));
    }
    own
}

/// Each lane's truth in a block of classes, or `None` where the pixel is ignored.
#[inline(always)]
fn truth<T: Float>(label: u8, block: usize) -> Option<Lanes<T>> {
    let own = i32::from(label) - (block * LANES + 1) as i32;
    (label != IGNORED).then(
        #[inline(always)]
        || Lanes::from_fn(|lane| if own == lane as i32 { T::one() } else { T::zero() }),
    )
}

pub fn sums<T: Float>(call: &LossSums, memory: &mut Memory<T>) {
    let inputs = &memory.inputs();
    let totals = sum_by_block(call.logits.shape, |at| {
        let (logits, labels) = (inputs.rows(call.logits, at), labels_of(inputs, call.logits, call.labels, at));
        let mut totals = Totals::<LOSS_SUMS>::default();
        vectorized!(totals.add_all(
            logits.len(),
            #[inline(always)]
            |i| {
                let (z, Some(t)) = (logits[i], truth(labels[i], at.block)) else {
                    return [Lanes::default(); LOSS_SUMS];
                };
                // This form of -log(1 - sigmoid(z)) neither overflows nor cancels.
                let softplus = |z: T| z.max(T::zero()) + (-z.abs()).quick_exp().quick_ln_1p();
                let (entropy, p) = (
                    Lanes::from_fn(
                        #[inline(always)]
                        |lane| softplus(z[lane]),
                    ) - z * t,
                    z.sigmoid(),
                );
                [entropy, p * t, p, t, Lanes::splat(T::one())]
            }
        ));
        totals
    });
    memory.store(call.sums, |_, index| {
        let class = index / LOSS_SUMS;
        T::from_f64(totals[class / LANES].0[index % LOSS_SUMS][class % LANES])
    });
}

/// One class's sums, with those that divide made safe to divide by.
struct Class<T> {
    entropy: T,
    overlap: T,
    size: T,
    pixels: T,
}

fn classes<T: Float>(inputs: &Inputs<T>, sums: View) -> Vec<Class<T>> {
    let class = |&[entropy, overlap, predicted, truth, pixels]: &[T; LOSS_SUMS]| Class {
        entropy,
        overlap,
        size: predicted + truth + T::from_f64(DICE_EPSILON),
        pixels: pixels.max(T::one()),
    };
    inputs.dense(sums).as_chunks().0.iter().map(class).collect()
}

pub fn value<T: Float>(call: &LossValue, memory: &mut Memory<T>) {
    let (inputs, [out]) = memory.split([call.out]);
    let (classes, weight) = (classes(&inputs, call.sums), T::from_f64(call.bce_weight));
    let total: T =
        classes.iter().map(|c| weight * c.entropy / c.pixels + T::one() - T::of(2) * c.overlap / c.size).sum();
    let addend = call.addend.map_or(T::zero(), |addend| inputs.dense(addend)[0]);
    out.whole::<T>()[0] = total / T::of(classes.len()) + addend;
}

pub fn gradient<T: Float>(call: &LossGradient, memory: &mut Memory<T>) {
    let classes = classes(&memory.inputs(), call.sums);
    let scale = memory.inputs().dense(call.dy)[0] / T::of(classes.len());
    memory.fill(call.out, |inputs, at, out| {
        let each = |f: &dyn Fn(&Class<T>) -> T| Lanes::of_block(at.block, classes.len(), |c| f(&classes[c])) * scale;
        let entropy = each(&|c| T::from_f64(call.bce_weight) / c.pixels);
        let (everywhere, on_truth) =
            (each(&|c| T::of(2) * c.overlap / (c.size * c.size)), each(&|c| T::of(2) / c.size));
        let labels = labels_of(inputs, call.logits, call.labels, at);
        vectorized!({
            for (i, (out, z)) in out.iter_mut().zip(inputs.rows(call.logits, at)).enumerate() {
                let (p, t) = (z.sigmoid(), truth(labels[i], at.block));
                *out = t.map_or(Lanes::default(), |t| entropy * (p - t) + (everywhere - on_truth * t) * (p - p * p));
            }
        });
    });
}
