//! `d2hu bench`

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::Result;
use indicatif::HumanCount;
use serde::Serialize;

use crate::backend::{Device, DeviceChoice};
use crate::data::Size;
use crate::engine::Model;
use crate::messages::print;
use crate::nets::{Network, Purpose};
use crate::predict::Workload;
use crate::train::{ModelOptions, Recipe, RecipeName, Stopwatch, default_architecture, describe};

/// Without `--repeats`: this many steps, or as many as start within `PATIENCE`.
const REPEATS: usize = 15;
const PATIENCE: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
pub struct Args {
    /// The size of an image [default: the paper's]
    #[arg(long, value_name = "N|WxH")]
    size: Option<Size>,
    /// Images in a step [default: the paper's]
    #[arg(long, value_name = "N")]
    batch: Option<NonZeroUsize>,
    /// The recipe whose optimizer is timed
    #[arg(long, default_value = "paper")]
    recipe: RecipeName,
    /// Input channels
    #[arg(long, value_name = "N", default_value_t = 3)]
    channels: usize,
    /// Foreground classes
    #[arg(long, value_name = "N", default_value_t = 1)]
    classes: usize,
    /// auto, cpu or cuda[:N]
    #[arg(long, default_value_t)]
    device: DeviceChoice,
    /// Time inference, in place of forward, loss, backward and Adam
    #[arg(long)]
    infer: bool,
    /// Steps to time [default: 15, or fewer if they take over 20 seconds]
    #[arg(long, value_name = "N")]
    repeats: Option<NonZeroUsize>,
    /// Also run the calls one at a time, and list the time of each kind
    #[arg(long)]
    kernels: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    network: ModelOptions,
}

#[derive(Serialize)]
struct Timing {
    network: String,
    device: String,
    size: Size,
    batch: usize,
    infer: bool,
    /// The median step.
    ms: f64,
    peak_gib: f64,
    parameters: usize,
    gflop: f64,
    kernels: usize,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    calls: Vec<CallKind>,
}

/// All the calls of one kind in a step.
#[derive(Default, Serialize)]
struct CallKind {
    name: &'static str,
    count: usize,
    ms: f64,
    gflop: f64,
}

pub fn run(args: Args) -> Result<()> {
    let architecture = args.network.architecture(default_architecture())?;
    let (recipe, paper) = (Recipe::new(args.recipe, architecture), Recipe::new(RecipeName::Paper, architecture));
    let size = args.size.or(paper.side.map(Size::square)).expect("each paper has a size").padded();
    let (batch, device) = (args.batch.map_or(recipe.batch, usize::from), Device::open(args.device)?);
    let network = Network { channels: args.channels, classes: args.classes, architecture };
    let purpose = if args.infer { Purpose::Infer } else { Purpose::Train(recipe.optimizer()) };
    let mut stopwatch = Stopwatch::new(Workload { network, window: size, purpose, device: &device }, batch)?;
    let (repeats, patience) = args.repeats.map_or((REPEATS, PATIENCE), |repeats| (repeats.get(), Duration::MAX));
    let footprint = stopwatch.model.blueprint().footprint();
    let timing = Timing {
        network: describe(architecture),
        device: device.to_string(),
        size,
        batch,
        infer: args.infer,
        ms: 1e3 * stopwatch.median(repeats, patience)?,
        peak_gib: footprint.bytes as f64 / f64::from(1 << 30),
        parameters: footprint.parameters,
        gflop: footprint.gflop,
        kernels: footprint.kernels,
        calls: if args.kernels { call_kinds(&mut stopwatch.model)? } else { Vec::new() },
    };
    print(if args.json { serde_json::to_string(&timing)? } else { timing.to_text() })
}

/// The slowest kind first.
fn call_kinds(model: &mut Model) -> Result<Vec<CallKind>> {
    let mut kinds = BTreeMap::<&str, CallKind>::new();
    for (ms, step) in model.profile()?.into_iter().zip(&model.blueprint().plan().steps) {
        let kind = kinds.entry(step.call.name()).or_insert(CallKind { name: step.call.name(), ..CallKind::default() });
        kind.count += 1;
        kind.ms += ms;
        kind.gflop += step.call.flops() as f64 / 1e9;
    }
    let mut kinds: Vec<CallKind> = kinds.into_values().collect();
    kinds.sort_by(|a, b| b.ms.total_cmp(&a.ms));
    Ok(kinds)
}

impl Timing {
    fn to_text(&self) -> String {
        let Self { network, device, size, batch, ms, peak_gib, gflop, kernels, .. } = self;
        let mut lines = vec![
            format!("device     {device}"),
            format!("network    {network}"),
            format!("parameters {}", HumanCount(self.parameters as u64)),
            format!(
                "work       {} of {batch} at {size}: {gflop:.1} GFLOP in {kernels} kernels",
                if self.infer { "inference" } else { "a training step" }
            ),
            format!("memory     {peak_gib:.2} GiB"),
            format!("time       {ms:.2} ms, {:.1} images/s, {:.3} TFLOP/s", 1e3 * *batch as f64 / ms, gflop / ms),
        ];
        if !self.calls.is_empty() {
            lines.push(format!("\n{:<20}{:>7}{:>11}{:>10}", "call", "count", "ms", "GFLOP"));
        }
        lines.extend(
            self.calls
                .iter()
                .map(|CallKind { name, count, ms, gflop }| format!("{name:<20}{count:>7}{ms:>11.3}{gflop:>10.2}")),
        );
        lines.join("\n")
    }
}
