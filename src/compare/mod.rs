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

use crate::train::{Observer, Options, folder};
use crate::{CancellationToken, Cancelled};
use findings::Findings;
use study::Study;

/// Trains whatever the folder `out` still lacks of `seeds` runs for each of `entrants`, and writes the tables there.
///
/// Returns them as Markdown, or fails with [`Cancelled`] once it is stopped and saved.
pub fn compare(
    options: Options,
    entrants: &[Entrant],
    seeds: u64,
    out: Option<PathBuf>,
    token: &CancellationToken,
    observer: &mut dyn Observer,
) -> Result<String> {
    let out = out.unwrap_or_else(|| {
        let mut name = folder::default_for(options.data.as_deref()).into_os_string();
        name.push("-compare");
        name.into()
    });
    let study = Study::open(&out, options, entrants, seeds, token)?;
    let findings = study.train(observer).and_then(|()| Findings::gather(&study));
    if findings.as_ref().is_err_and(|error| error.is::<Cancelled>()) {
        log::info!("saved in {}; the same command continues", out.display());
    }
    let findings = findings?;
    let document = tables::document(&study, &findings);
    let markdown = document.to_markdown();
    study.folder.write("comparison.md", &markdown)?;
    study.folder.write("comparison.csv", tables::csv(&study, &findings)?)?;
    study.folder.write("comparison.tex", document.to_latex())?;
    study.folder.write("comparison.html", document.to_html(&findings.gallery, &findings.classes))?;
    log::info!("\ncomparison.md, .csv, .tex and .html are in {}\n", out.display());
    Ok(markdown)
}
