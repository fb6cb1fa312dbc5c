//! From a network written in plain Rust to a running model.
//!
//! Calling methods on [`Tensor`]s records [`ops`] in a [`Graph`]. A [`Blueprint`] lowers the graph to kernel
//! calls, appends the backward calls, fuses them and places every buffer. A [`Model`] runs the result.
//!
//! `examples/own_network.rs` defines and trains a small network this way.

mod autograd;
mod average;
mod blueprint;
mod flat;
mod graph;
mod lowering;
mod model;
#[cfg(feature = "internals")]
pub mod ops;
#[cfg(not(feature = "internals"))]
pub(crate) mod ops;
mod optimizer;
mod parameter;
#[cfg(feature = "internals")]
pub mod plan;
#[cfg(not(feature = "internals"))]
pub(crate) mod plan;
mod snapshot;
mod tensor;

pub use blueprint::{Blueprint, Footprint, Objective};
pub use graph::{Graph, Node, Recording, Scope};
pub use model::{Model, Outcome};
pub use ops::{BatchNorm, ConvOptions};
pub use optimizer::Optimizer;
pub use parameter::{Array, Arrays, Init, Lent, Parameter};
pub use snapshot::Snapshot;
pub use tensor::{Tensor, TensorId};
