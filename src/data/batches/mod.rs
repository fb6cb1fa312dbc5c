//! From scans to the network's inputs, and from its logits back to masks.

mod augment;
mod domain;
mod from_dataset;
mod new_scans;
mod prediction;
mod preprocessing;
mod sampler;

pub use augment::{Augment, Augmenter};
pub use domain::Domain;
pub use new_scans::Given;
pub use prediction::Prediction;
pub(crate) use prediction::resize_logits;
pub use preprocessing::{Preprocessing, Slices};
pub use sampler::{Batch, Sampler};
