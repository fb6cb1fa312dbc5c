//! The command line: one module per subcommand, each with its `Args` and a `run`.
//!
//! Results go to standard output and progress to standard error.

use std::fmt;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

/// Trains and runs networks for medical image segmentation.
#[derive(Parser)]
#[command(name = "d2hu", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {}

fn run(command: Command) -> Result<()> {
    match command {}
}

/// Wrong usage that shows only after parsing, such as a flag that does not suit the chosen model.
#[derive(Debug)]
pub struct Usage(pub String);

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Usage {}

/// Runs the process's arguments. The status is 0, 1 for a failed job, or 2 for wrong usage.
pub fn main() -> ExitCode {
    match Cli::try_parse().map(|cli| run(cli.command)) {
        Ok(Ok(())) => ExitCode::SUCCESS,
        Ok(Err(error)) => {
            eprintln!("error: {error:#}");
            ExitCode::from(if error.is::<Usage>() { 2 } else { 1 })
        }
        Err(usage) => usage.exit(),
    }
}
