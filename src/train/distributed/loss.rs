//! The validation loss of a whole batch, from a model that holds only a part of one.

use anyhow::Result;

use crate::backend::call::LossValue;
use crate::backend::cpu::Cpu;
use crate::backend::{Augmentation, Backend, IGNORED, Layout};
use crate::data::Batch;
use crate::engine::Model;
use crate::engine::ops::BceDice;
use crate::engine::plan::{Lifetime, Program};

/// The loss of `batch` in inference, where `model` takes `samples` at a time. Dice is a ratio of sums over the batch,
/// so those are added up over its parts, and the number of ranks does not change when a plateau cuts the rate.
pub fn validation_loss(model: &mut Model, samples: usize, batch: &Batch) -> Result<f64> {
    let graph = model.blueprint().graph();
    if graph.whole_batch.is_none() {
        model.feed(&batch.images, &batch.labels, &batch.warps)?;
        model.start_inference()?;
        return model.loss();
    }
    let with_zeros = |head: &BceDice| (head.clone(), vec![0.0; graph.tensors[head.sums.0].1.count()]);
    let mut heads: Vec<_> = graph.losses().map(with_zeros).collect();
    let [image_len, label_len] = [batch.images.len(), batch.labels.len()].map(|len| len / batch.warps.len() * samples);
    for (images, labels) in batch.images.chunks(image_len).zip(batch.labels.chunks(label_len)) {
        let (mut images, mut labels) = (images.to_vec(), labels.to_vec());
        images.resize(image_len, 0.0);
        labels.resize(label_len, IGNORED);
        model.feed(&images, &labels, &vec![Augmentation::NONE; samples])?;
        model.start_inference()?;
        for (head, sums) in &mut heads {
            sums.iter_mut().zip(model.get::<f64>(head.sums)?).for_each(|(sum, part)| *sum += part);
        }
    }
    heads.iter().map(|(head, sums)| value(model, head, sums)).sum()
}

/// Runs a head's last call on the CPU.
fn value(model: &Model, head: &BceDice, totals: &[f64]) -> Result<f64> {
    let (mut program, cpu): (_, &mut dyn Backend) = (Program::default(), &mut Cpu::<f64>::default());
    let shapes = [head.sums, head.out].map(|id| model.blueprint().graph().tensors[id.0].1);
    let [sums, out] = shapes.map(|shape| program.buffer(Layout::Contiguous, shape, Lifetime::Persistent));
    program.push(LossValue { sums, addend: None, out, bce_weight: head.bce_weight }, "loss");
    let plan = program.place(cpu);
    cpu.allocate(plan.bytes)?;
    let loaded = cpu.load(&plan)?;
    cpu.store(&plan.placement, sums, totals)?;
    cpu.run(loaded)?;
    Ok(cpu.fetch(&plan.placement, out)?[0])
}
