//! `d2hu bench`

mod roofline;

use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::Result;
use indicatif::HumanCount;
use serde::Serialize;

use super::terminal::print;
use crate::backend::cuda::{Cuda, STAGING_BYTES};
use crate::backend::{Device, DeviceChoice};
use crate::data::Size;
use crate::engine::{Blueprint, Footprint};
use crate::messages::Usage;
use crate::nets::{Architecture, BatchShape, NetworkSpec, Purpose, Volume};
use crate::stopwatch::Stopwatch;
use crate::train::{Config, ModelOptions, Options, RecipeName, describe};
use crate::workload::Workload;

/// Without `--repeats`: this many steps, or as many as start within `PATIENCE`.
const REPEATS: usize = 15;
const PATIENCE: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
pub struct Args {
    /// The size of an image [default: the paper's]
    #[arg(long, value_name = "N|WxH")]
    size: Option<Size>,
    /// Time the 3D network, on patches of this many slices of cubic voxels
    #[arg(long, value_name = "N")]
    depth: Option<NonZeroUsize>,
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
    /// auto, cpu, cuda or cuda:N
    #[arg(long, default_value_t)]
    device: DeviceChoice,
    /// The most device memory to take, such as 7GiB [default: what is free]
    #[arg(long, value_name = "SIZE")]
    memory: Option<bytesize::ByteSize>,
    /// Time inference, in place of forward, loss, backward and the update
    #[arg(long)]
    infer: bool,
    /// Steps to time [default: 15, or fewer if they take over 20 seconds]
    #[arg(long, value_name = "N")]
    repeats: Option<NonZeroUsize>,
    /// Also list every call with its time, bytes, arithmetic and floor. With no GPU, list the plan for an H100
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
    /// The slices of a 3D patch.
    #[serde(skip_serializing_if = "Option::is_none")]
    depth: Option<NonZeroUsize>,
    batch: usize,
    infer: bool,
    /// The median step, unless it was only planned.
    ms: Option<f64>,
    peak_gib: f64,
    parameters: usize,
    gflop: f64,
    kernels: usize,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    calls: Vec<roofline::Row>,
}

pub fn run(args: Args) -> Result<()> {
    let mut architecture = args.network.architecture(Architecture::default())?;
    architecture.check().map_err(Usage::from)?;
    let (depth, halvings) = (args.depth.map_or(1, usize::from), architecture.multiple().ilog2() as usize);
    if let Architecture::D2hu(net) = &mut architecture {
        net.volume = args.depth.map(|_| Volume::new(halvings, depth, 1.0));
    }
    // A network with no paper of its own is timed as D2HU-Net is.
    let like = if let Architecture::Custom { .. } = architecture { Architecture::default() } else { architecture };
    let config = |recipe| Config::new(&Options { recipe: Some(recipe), ..Options::default() }, like);
    let (recipe, paper) = (config(args.recipe)?, config(RecipeName::Paper)?);
    let size = args.size.or(paper.reading.size).expect("each paper has a size").padded(architecture.multiple());
    let (batch, device) = (args.batch.map_or(paper.batch, usize::from), Device::open(args.device)?);
    let network = NetworkSpec { channels: args.channels, classes: args.classes, architecture };
    let purpose = if args.infer { Purpose::Infer } else { recipe.purpose() };
    let memory = args.memory.map(|size| size.0);
    let describe = |blueprint: &Blueprint, device: String, ms, calls| {
        let Footprint { parameters, bytes, gflop, kernels, .. } = blueprint.footprint();
        let (network, peak_gib) = (describe(architecture), bytes as f64 / f64::from(1 << 30));
        Timing {
            network,
            device,
            size,
            depth: args.depth,
            batch,
            infer: args.infer,
            ms,
            peak_gib,
            parameters,
            gflop,
            kernels,
            calls,
        }
    };
    let timing = if args.kernels && args.device == DeviceChoice::Auto && !device.is_gpu() {
        let shape = BatchShape { batch, depth, height: size.height, width: size.width };
        let blueprint = network.blueprint(shape, purpose, Box::new(Cuda::planning_for_h100())).map_err(Usage::from)?;
        let blueprint = blueprint.within(memory.unwrap_or(u64::MAX).saturating_sub(STAGING_BYTES as u64));
        let device = "none, so this is the plan for an H100; --device cpu times the CPU".into();
        describe(&blueprint, device, None, roofline::rows(blueprint.plan(), None, true))
    } else {
        let mut stopwatch =
            Stopwatch::new(Workload { network, window: size, depth, purpose, device: &device, memory }, batch)?;
        let (repeats, patience) = args.repeats.map_or((REPEATS, PATIENCE), |repeats| (repeats.get(), Duration::MAX));
        let (ms, times) =
            (1e3 * stopwatch.median(repeats, patience)?, args.kernels.then(|| stopwatch.model.profile()).transpose()?);
        let blueprint = stopwatch.model.blueprint();
        let calls = times.map_or(Vec::new(), |times| roofline::rows(blueprint.plan(), Some(&times), device.is_gpu()));
        describe(blueprint, device.to_string(), Some(ms), calls)
    };
    print(if args.json { serde_json::to_string(&timing)? } else { timing.to_text() })
}

impl Timing {
    fn to_text(&self) -> String {
        let Self { network, device, size, batch, peak_gib, gflop, kernels, .. } = self;
        let size = self.depth.map_or(size.to_string(), |depth| format!("{size}x{depth}"));
        let work = if self.infer { "inference" } else { "a training step" };
        let mut lines = vec![
            format!("device     {device}"),
            format!("network    {network}"),
            format!("parameters {}", HumanCount(self.parameters as u64)),
            format!("work       {work} of {batch} at {size}: {gflop:.1} GFLOP in {kernels} kernels"),
            format!("memory     {peak_gib:.2} GiB"),
        ];
        lines.extend(self.ms.map(|ms| {
            format!("time       {ms:.2} ms, {:.1} images/s, {:.3} TFLOP/s", 1e3 * *batch as f64 / ms, gflop / ms)
        }));
        lines.extend((!self.calls.is_empty()).then(|| format!("\n{}", roofline::table(&self.calls))));
        lines.join("\n")
    }
}
