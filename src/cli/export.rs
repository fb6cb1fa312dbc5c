//! `d2hu export`

use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::terminal::print;
use crate::atomic;
use crate::checkpoint::{self, Checkpoint};
use crate::predict::onnx;

#[derive(clap::Args)]
pub struct Args {
    /// A run folder or a checkpoint. A cross-validated run becomes the ensemble of its folds
    run: PathBuf,
    /// The ONNX file to write
    #[arg(long, value_name = "FILE")]
    onnx: PathBuf,
}

pub fn run(Args { run, onnx }: Args) -> Result<()> {
    let replaceable = !onnx.exists() || onnx.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("onnx"));
    ensure!(replaceable, "{} exists and is not an .onnx file; choose another name", onnx.display());
    let checkpoints: Vec<_> =
        checkpoint::find(&run)?.iter().map(|path| Checkpoint::read(path)).collect::<Result<_>>()?;
    atomic::write(&onnx, onnx::export(&checkpoints)?)?;
    let own = &checkpoints[0].header.preprocessing;
    let [input, output] = [own.channels, own.classes.count()].map(|count| format!("[batch, {count}, height, width]"));
    print(format!("wrote {}: images {input} to probabilities {output}", onnx.display()))
}
