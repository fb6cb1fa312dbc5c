//! A paragraph for a paper's methods, made from what a run really did.

use super::{Config, Job, OptimizerName, Schedule, describe};
use crate::data::{Augment, Fit, Normalization, Preprocessing, Split};
use crate::messages::counted;
use crate::predict::Predictor;

/// `steps` has those that each model took, and `weights` completes "We evaluated ...".
pub fn paragraph(
    job: &Job,
    config: &Config,
    split: &Split,
    steps: &[usize],
    weights: &str,
    predictor: &Predictor,
) -> String {
    let preprocessing = &predictor.members[0].preprocessing;
    let start = match (&config.init, &config.encoder_weights) {
        (Some(_), _) => "from the weights of an earlier run",
        (_, Some(_)) => "from a pretrained encoder",
        _ => "from random weights",
    };
    let (network, version) = (describe(config.architecture), env!("CARGO_PKG_VERSION"));
    let sentences = [
        format!("We trained {network} {start}, with d2hu {version}."),
        cases(job, split, steps.len()),
        inputs(preprocessing),
        optimization(config, steps),
        augmentation(config.augment, preprocessing.mirror),
        format!("We evaluated {weights}."),
        prediction(predictor),
        "Scores were computed for each case at its original resolution, and the 95% intervals of their means from 2,000 \
         bootstrap resamples of the cases."
            .into(),
    ];
    sentences.join(" ")
}

fn cases(job: &Job, Split { train, val, test }: &Split, models: usize) -> String {
    let [train, val, test] = [train, val, test].map(Vec::len);
    let (all, groups) = (train + val + test, job.dataset.units().len());
    let together = match groups < job.dataset.cases().len() {
        true => format!(" The dataset's cases form {groups} groups of one patient or of near copies."),
        false => String::new(),
    };
    match (models, test) {
        (1, _) => format!(
            "Of {all} cases, {train} were used for training, {val} for validation and {test} for testing.{together}"
        ),
        (_, 0) => format!("All {all} cases were used for {models}-fold cross-validation.{together}"),
        _ => format!(
            "Of {all} cases, {test} were held out for testing, and the others used for {models}-fold cross-validation.{together}"
        ),
    }
}

fn inputs(Preprocessing { sizing, plane, normalization, .. }: &Preprocessing) -> String {
    let rule = |rule: &Normalization| match rule {
        Normalization::PerScan => "normalized by each scan's own mean and standard deviation".to_owned(),
        Normalization::Fixed { window: Some([low, high]), .. } => {
            format!("clipped to {low:.0} to {high:.0} and normalized by a fixed mean and standard deviation")
        }
        Normalization::Fixed { .. } => "normalized by a fixed mean and standard deviation".to_owned(),
    };
    let mut rules = Vec::from_iter(normalization.iter().map(rule));
    if rules.iter().all(|own| *own == rules[0]) {
        rules.truncate(1);
    }
    let plane = plane.map_or(String::new(), |plane| format!(", in the {plane} plane"));
    let channels = if rules.len() > 1 { ", channel by channel," } else { "" };
    format!("Inputs were {sizing}{plane}. Intensities were{channels} {}.", rules.join("; "))
}

fn optimization(config: &Config, steps: &[usize]) -> String {
    let Config { rate, weight_decay, batch, seed, .. } = config;
    let optimizer = match config.optimizer {
        OptimizerName::Adam => "Adam",
        OptimizerName::Muon => "Muon for convolution kernels and AdamW for the other parameters",
    };
    let schedule = match config.schedule {
        Schedule::Constant => "was constant",
        Schedule::Cosine => "was reached after a warm-up and fell to 0 along a cosine",
        Schedule::Linear => "was reached after a warm-up, held, and then fell linearly to 0",
        Schedule::Plateau => "was cut tenfold when the validation loss stalled",
    };
    let steps = match (steps.iter().min(), steps.iter().max()) {
        (Some(least), Some(most)) if least < most => format!("{least} to {most} steps"),
        _ => counted(steps.first().copied().unwrap_or(0), "step"),
    };
    let average = if config.average { " A moving average of the weights was kept." } else { "" };
    format!(
        "The sum of binary cross-entropy and Dice loss was minimized for {steps} in batches of {batch}, using {optimizer} \
         (weight decay {weight_decay}, seed {seed}). The learning rate of {rate} {schedule}.{average}"
    )
}

fn augmentation(augment: Augment, mirror: bool) -> String {
    let changes = match augment {
        Augment::Paper => "rotation and enlargement",
        Augment::Shape => "rotation, scaling, shifts, shear and elastic deformation",
        Augment::Full => "rotation, scaling, shifts, shear, elastic deformation, changes of intensity, blur and noise",
    };
    format!("Training samples were augmented by {}{changes}.", if mirror { "mirroring, " } else { "" })
}

fn prediction(predictor: &Predictor) -> String {
    let how = match predictor.members[0].preprocessing.sizing.fit {
        Fit::Resize => "Logits were resized bilinearly to the original image",
        Fit::Patches => "Logits came from a sliding window with half overlap and Gaussian weights",
    };
    let views = if predictor.mirror { ", averaged over four mirrored views" } else { "" };
    let tuned = if predictor.postprocessing == Default::default() { "" } else { ", as chosen on the validation cases" };
    format!("{how}{views}. Masks were taken at {}{tuned}.", predictor.postprocessing)
}
