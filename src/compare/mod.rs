//! Trains several networks on one split, and writes the tables that compare them.
//!
//! ```text
//! Study (folder, split, a run for each network and seed) ─► Findings ─► Document ─► Markdown, LaTeX, HTML
//!                                                                    └► CSV
//! ```

mod entrant;
mod findings;
mod render;
mod scores;
mod study;
mod tables;

pub use entrant::Entrant;

use std::path::PathBuf;

use anyhow::Result;

use crate::interrupt::Interrupted;
use crate::messages::say;
use crate::train::{Options, default_folder};
use findings::Findings;
use study::Study;

/// Trains whatever the folder `out` still lacks of `seeds` runs for each of `entrants`, and writes the tables there.
///
/// Returns them as Markdown, or `None` if a signal stopped and saved the comparison.
pub fn compare(options: Options, entrants: &[Entrant], seeds: u64, out: Option<PathBuf>) -> Result<Option<String>> {
    let out = out.unwrap_or_else(|| {
        let mut name = default_folder(&options).into_os_string();
        name.push("-compare");
        name.into()
    });
    let study = Study::open(&out, options, entrants, seeds)?;
    let findings = match study.train().and_then(|()| Findings::gather(&study)) {
        Err(error) if error.is::<Interrupted>() => {
            say(format!("saved in {}; the same command continues", out.display()));
            return Ok(None);
        }
        findings => findings?,
    };
    let document = tables::document(&study, &findings);
    let markdown = document.to_markdown();
    study.folder.write("comparison.md", &markdown)?;
    study.folder.write("comparison.csv", tables::csv(&study, &findings)?)?;
    study.folder.write("comparison.tex", document.to_latex())?;
    study.folder.write("comparison.html", document.to_html(&findings.gallery, &findings.classes))?;
    say(format!("\ncomparison.md, .csv, .tex and .html are in {}\n", out.display()));
    Ok(Some(markdown))
}
