//! Trains and runs networks for medical image segmentation.

pub mod backend;
pub mod cli;
pub mod data;
pub mod engine;
pub mod metrics;
pub mod nets;
