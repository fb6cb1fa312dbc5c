//! Trains and runs networks for medical image segmentation.

mod atomic;
pub mod backend;
pub mod checkpoint;
pub mod cli;
pub mod compare;
pub mod data;
pub mod engine;
mod interrupt;
mod messages;
pub mod metrics;
pub mod nets;
pub mod predict;
pub mod report;
pub mod train;
pub mod verify;
