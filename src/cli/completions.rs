//! `d2hu completions`

use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;

use super::terminal::print;

#[derive(clap::Args)]
pub struct Args {
    /// The shell that will read the script
    shell: Shell,
}

pub fn run(Args { shell }: Args) -> Result<()> {
    // The generator panics where it cannot write, as when a pipe is closed.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut super::Cli::command(), "d2hu", &mut script);
    print(String::from_utf8(script)?)
}
