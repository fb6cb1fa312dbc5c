//! Trains and runs networks for medical image segmentation.

mod atomic;
pub mod backend;
mod cancel;
pub mod checkpoint;
pub mod cli;
pub mod compare;
pub mod data;
pub mod engine;
mod merge;
mod messages;
pub mod metrics;
pub mod nets;
mod postprocess;
pub mod predict;
pub mod prelude;
#[cfg(feature = "python")]
mod python;
pub mod report;
mod stopwatch;
pub mod train;
pub mod verify;
mod workload;

pub use cancel::{CancellationToken, Cancelled};
