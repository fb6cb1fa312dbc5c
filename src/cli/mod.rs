//! The command line: one module per subcommand, each with its `Args` and a `run`.
//!
//! Only this module prints, handles signals and starts other processes. A program that has
//! [registered](crate::nets::register) networks of its own can call [`main`], and gets every command for them.

mod bench;
mod compare;
mod completions;
mod doctor;
mod eval;
mod export;
mod inspect;
mod launcher;
mod model;
mod predict;
mod progress;
mod signals;
mod terminal;
mod test;
mod train;

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

use crate::messages::Usage;
#[cfg(feature = "python")]
pub(crate) use {
    eval::{EvalArgs, check_spacing},
    model::ModelArgs,
    progress::ProgressDisplay,
};

/// Trains and runs networks for medical image segmentation.
#[derive(Parser)]
#[command(name = "d2hu", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
#[allow(clippy::large_enum_variant, reason = "there is one in a process")]
enum Command {
    /// Show what is understood of a dataset: its pairs, classes and split, and a contact sheet
    Inspect(inspect::Args),
    /// Train a network on a folder of scans and masks, and test it
    Train(train::Args),
    /// Write masks for new scans with a trained network
    Predict(predict::Args),
    /// Predict, score and report on labelled data with a trained network
    Test(test::Args),
    /// Score any tool's masks against the true ones
    Eval(eval::Args),
    /// Write a trained network as an ONNX model
    Export(export::Args),
    /// Train several networks on one split, and write the tables that compare them
    Compare(compare::Args),
    /// Time a training step, or inference
    Bench(bench::Args),
    /// Show the GPU, its driver and the kernels built in, and test them against the CPU
    Doctor(doctor::Args),
    /// Print a shell's completion script
    Completions(completions::Args),
}

fn run(command: Command) -> Result<()> {
    match command {
        Command::Inspect(args) => inspect::run(args),
        Command::Train(args) => train::run(args),
        Command::Predict(args) => predict::run(args),
        Command::Test(args) => test::run(args),
        Command::Eval(args) => eval::run(args),
        Command::Export(args) => export::run(args),
        Command::Compare(args) => compare::run(args),
        Command::Bench(args) => bench::run(args),
        Command::Doctor(args) => doctor::run(args),
        Command::Completions(args) => completions::run(args),
    }
}

/// Runs the process's arguments. The status is 0, 1 for a failed job, or 2 for wrong usage.
pub fn main() -> ExitCode {
    run_arguments(std::env::args_os().collect()).into()
}

/// The first of `arguments` is the program's name.
pub(crate) fn run_arguments(arguments: Vec<OsString>) -> u8 {
    terminal::show_log();
    let Err(error) = run(Cli::parse_from(arguments).command) else { return 0 };
    log::error!("{error:#}");
    if error.is::<Usage>() { 2 } else { 1 }
}
