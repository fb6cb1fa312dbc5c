//! `d2hu compare`

use std::path::PathBuf;

use anyhow::Result;

use super::terminal::print;
use super::train::Console;
use crate::compare::{Entrant, compare};
use crate::messages::usage;
use crate::train::Options;
use crate::{CancellationToken, Cancelled};

/// The flags of `train` that choose one network or one way to split, which a comparison does itself.
const NOT_FOR_COMPARE: [&str; 5] = ["model", "without", "init", "folds", "fold"];

#[derive(clap::Args)]
#[command(mut_args = reworded)]
pub struct Args {
    /// The networks. Each is compared with the first
    #[arg(long, value_name = "NAMES", value_delimiter = ',', default_value = "d2hu,unet,double-unet-plus")]
    models: Vec<Entrant>,
    /// Add unet-dml, unet-double-branch and d2hu-without-msaf
    #[arg(long)]
    ablations: bool,
    /// How often each network is trained, with seeds that count up from --seed
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u64).range(1..=100))]
    seeds: u64,
    /// The folder for the runs and tables. A comparison that is already there continues [default: runs/DATASET-compare]
    #[arg(long, short, value_name = "FOLDER")]
    out: Option<PathBuf>,
    /// Take settings from a file, such as the config.toml of a run. Flags override it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// A comparison always resumes, but those who come from `train` will type this
    #[arg(long, hide = true)]
    resume: bool,
    #[command(flatten)]
    options: Options,
}

fn reworded(flag: clap::Arg) -> clap::Arg {
    match flag.get_id().as_str() {
        "seed" => flag.help("Decides the one split, and is the first run's seed [default: 0]"),
        "time_limit" => flag.help("Stop each run after this long, such as 10m or 2h, and test its best weights so far"),
        id if NOT_FOR_COMPARE.contains(&id) => flag.hide(true),
        _ => flag,
    }
}

pub fn run(Args { mut models, ablations, seeds, out, config, mut options, .. }: Args) -> Result<()> {
    let network = &options.network;
    usage(network.model.is_none() && network.without.is_empty(), "choose the networks with --models and --ablations")?;
    models.extend(Entrant::ABLATIONS.iter().filter(|_| ablations));
    Entrant::check_flags(&models, &options)?;
    if let Some(config) = config {
        options = options.with_absolute_paths()?.or(Options::read(&config)?)?;
    }
    let token = CancellationToken::default();
    match compare(options, &models, seeds, out, &token, &mut Console::new(&token)) {
        Err(error) if error.is::<Cancelled>() => Ok(()),
        markdown => print(markdown?),
    }
}
