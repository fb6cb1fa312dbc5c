//! `d2hu export`

use std::path::PathBuf;

use anyhow::{Result, ensure};

use crate::atomic;
use crate::checkpoint::Checkpoint;
use crate::messages::print;
use crate::predict::onnx;

#[derive(clap::Args)]
pub struct Args {
    /// A run folder or a checkpoint
    run: PathBuf,
    /// The ONNX file to write
    #[arg(long, value_name = "FILE")]
    onnx: PathBuf,
}

pub fn run(Args { run, onnx }: Args) -> Result<()> {
    let replaceable = !onnx.exists() || onnx.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("onnx"));
    ensure!(replaceable, "{} exists and is not an .onnx file; choose another name", onnx.display());
    let checkpoint = Checkpoint::of_run(&run)?;
    atomic::write(&onnx, onnx::export(&checkpoint)?)?;
    let (network, size) = (checkpoint.header.network, checkpoint.header.preprocessing.sizing.size);
    let [input, output] =
        [network.channels, network.classes].map(|c| format!("[batch, {c}, {}, {}]", size.height, size.width));
    print(format!("wrote {}: images {input} to probabilities {output}", onnx.display()))
}
