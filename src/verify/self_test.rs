//! The self-test of `d2hu doctor`: a sample of the calls of small networks and every convolution kernel, judged
//! as the kernel tests judge them.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Error, Result, ensure};

use super::tiles::check_tiles;
use super::{Check, FailedStep, Trial};
use crate::backend::cpu::Cpu;
use crate::backend::{Backend, Precision, Step, hooked};

/// What a self-test found right.
#[derive(Debug, Default)]
pub struct Findings {
    /// For each kind of call, how many were compared with the CPU backend.
    pub calls: BTreeMap<&'static str, usize>,
    /// The kernels that those calls launched.
    pub kernels: BTreeSet<String>,
    /// Each network's name and loss, and its loss on the CPU in f64.
    pub losses: Vec<(&'static str, f64, f64)>,
    /// The kind, the numbers of operands and the kernels of each call that was compared.
    variants: HashSet<(&'static str, [usize; 2], Vec<String>)>,
}

impl Findings {
    /// Takes the first call of each variant. So a kernel is judged before any other reads what it wrote.
    fn sample(&mut self, backend: &dyn Backend, step: &Step) -> bool {
        let (call, kernels) = (&step.call, backend.kernel_names(step));
        let is_new = self.variants.insert((call.name(), [call.reads().len(), call.writes().len()], kernels.clone()));
        if is_new {
            *self.calls.entry(call.name()).or_default() += 1;
            self.kernels.extend(kernels);
        }
        is_new
    }
}

/// Trains and runs each [`Trial`] on a backend from `new_backend`, and stops at the first fault.
pub fn self_test(new_backend: impl Fn() -> Result<Box<dyn Backend>>) -> Result<Findings> {
    let findings = Arc::new(Mutex::new(Findings::default()));
    for trial in [Trial::D2HU, Trial::DOUBLE_UNET_PLUS, Trial::VOLUME] {
        let run = || {
            let (backend, shared) = (new_backend()?, findings.clone());
            // The CPU backend is the reference itself, so only its loss can be judged.
            let is_gpu = backend.precision() == Precision::GPU;
            let choose = move |backend: &dyn Backend, step: &Step| is_gpu && lock(&shared).sample(backend, step);
            let (mut model, loss) = trial.step(hooked(backend, Check(choose)))?;
            let weights = model.weights::<f32>()?;
            model.logits(&trial.images())?;
            // Only a whole graph has its launches overlap and start early, as they do in training.
            let agrees = !is_gpu || trial.step(new_backend()?)?.0.weights::<f32>()? == weights;
            ensure!(agrees, "a step as one graph gives other weights than its calls do one by one");
            anyhow::Ok((trial.name, loss, trial.compare_loss(loss, Box::new(Cpu::<f64>::default()))?))
        };
        let losses = run().map_err(name_the_family).with_context(|| format!("a small {}", trial.name))?;
        lock(&findings).losses.push(losses);
    }
    let (mut findings, mut backend) = (std::mem::take(&mut *lock(&findings)), new_backend()?);
    if backend.precision() == Precision::GPU {
        let is_new = |backend: &dyn Backend, step: &Step| {
            !backend.kernel_names(step).iter().all(|name| findings.kernels.contains(name))
                && findings.sample(backend, step)
        };
        check_tiles(&mut *backend, is_new).map_err(name_the_family).context("a large tile")?;
    }
    Ok(findings)
}

fn lock(findings: &Mutex<Findings>) -> std::sync::MutexGuard<'_, Findings> {
    findings.lock().expect("only one thread takes the lock")
}

/// Leaves out the call's operands, which mean nothing to a user.
fn name_the_family(error: Error) -> Error {
    let Some(FailedStep(step)) = error.downcast_ref() else { return error };
    let causes: Vec<_> = error.chain().skip(1).map(ToString::to_string).collect();
    Error::msg(format!("the {} kernels failed in {}: {}", step.call.name(), step.label, causes.join(": ")))
}
