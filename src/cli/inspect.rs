//! `d2hu inspect`: what was understood of a dataset, before any training.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::data::{DataOptions, Dataset, Ratios, Summary};
use crate::train::open_as_planned;

#[derive(clap::Args)]
pub struct Args {
    /// A folder of scans and masks, or a CSV manifest
    data: PathBuf,
    /// Print JSON, which also lists every pair and every file that is left out
    #[arg(long)]
    json: bool,
    /// Where to write the contact sheet, a PNG of some cases with their masks [default: in the cache, unless --json]
    #[arg(long, value_name = "FILE")]
    sheet: Option<PathBuf>,
    /// The seed of the split that is shown
    #[arg(long, default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    options: DataOptions,
}

pub fn run(args: Args) -> Result<()> {
    let dataset = open_as_planned(&args.data, args.options)?;
    dataset.check_alike()?;
    let split = dataset.split(Ratios::default(), args.seed)?;
    let summary = Summary::new(&dataset, &split, &dataset.preprocessing(&split)?);
    let mut out = std::io::stdout().lock();
    match args.json {
        true => writeln!(out, "{}", serde_json::to_string_pretty(&summary)?)?,
        false => writeln!(out, "{summary}")?,
    }
    let in_cache = (!args.json).then(|| dataset.cache_folder().join("sheet.png"));
    if let Some(path) = args.sheet.or(in_cache) {
        write_sheet(&dataset, &path).with_context(|| format!("cannot write {}", path.display()))?;
        if !args.json {
            writeln!(out, "{:<10} {}", "sheet", path.display())?;
        }
    }
    Ok(())
}

fn write_sheet(dataset: &Dataset, path: &Path) -> Result<()> {
    if let Ok(existing) = path.canonicalize() {
        let mut inputs = dataset.cases().iter().flat_map(|case| case.image.paths.iter().chain(&case.masks));
        ensure!(
            !inputs.any(|input| input.canonicalize().is_ok_and(|input| input == existing)),
            "it is part of the dataset"
        );
    }
    Ok(crate::report::contact_sheet(dataset)?.save_with_format(path, image::ImageFormat::Png)?)
}
