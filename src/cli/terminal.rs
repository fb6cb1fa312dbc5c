//! All that the command prints: results on standard output, and the library's log with one progress bar on standard error.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::{LazyLock, Mutex, PoisonError};

use anyhow::{Context, Result};
use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use log::{Level, LevelFilter, Log, Metadata, Record};

use crate::messages::PROGRESS;

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Shows the library's log from now on, unless the program has a logger of its own.
pub fn show_log() {
    static TERMINAL: Terminal = Terminal(Mutex::new(None));
    let _ = log::set_logger(&TERMINAL).map(|()| log::set_max_level(LevelFilter::Debug));
}

/// A bar that lines of the log pass above, and that goes when it is dropped.
pub fn bar(template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    BARS.add(ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear))
}

/// A result. A reader that has seen enough, such as `head`, is no error.
pub fn print(result: impl Display) -> Result<()> {
    match writeln!(io::stdout(), "{}", harmless(result).trim_end()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to standard output"),
    }
}

/// It holds the bar of a [`Progress`](crate::messages::Progress) that is under way.
struct Terminal(Mutex<Option<ProgressBar>>);

impl Log for Terminal {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.target().starts_with(env!("CARGO_CRATE_NAME"))
    }

    fn log(&self, record: &Record) {
        if record.target() == PROGRESS {
            let count = |key: &str| record.key_values().get(key.into()).and_then(|count| count.to_u64()).unwrap_or(0);
            let mut slot = self.0.lock().unwrap_or_else(PoisonError::into_inner);
            let bar = slot.get_or_insert_with(|| bar("{msg} {bar:30} {pos}/{len}"));
            bar.update(|state| (state.set_len(count("total")), state.set_pos(count("done"))).0);
            bar.set_message(record.args().to_string());
            slot.take_if(|_| count("done") == count("total"));
        } else if self.enabled(record.metadata()) && record.level() <= Level::Info {
            let prefix = if record.level() == Level::Error { "error: " } else { "" };
            // A log that is closed or full is no reason to stop a run, as it would be for `eprintln!`.
            let _ = BARS.suspend(|| writeln!(io::stderr(), "{prefix}{}", harmless(record.args())));
        }
    }

    fn flush(&self) {}
}

/// File and class names must not be able to steer a terminal.
fn harmless(text: impl Display) -> String {
    text.to_string().replace(|c: char| c.is_control() && c != '\n' && c != '\t', "?")
}
