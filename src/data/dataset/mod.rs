//! From cases to a dataset: decoded into a cache, checked against each other, and split.

mod cache;
mod contents;
mod copies;
pub mod defaults;
mod exif;
mod odd_cases;
mod prepare;
mod sets;
mod sizing;
mod split;
mod survey;
mod truth;

pub(crate) use cache::{Record, Store, stable_hash};
pub(crate) use contents::Contents;
pub use contents::{Case, Dataset};
pub(crate) use odd_cases::{DARKER, SPACING_FACTOR};
pub(crate) use prepare::{Anchor, PreparedCase};
pub(crate) use sizing::THICK;
pub use sizing::{Depth, Sizing};
pub use split::Ratios;
pub use split::caveats::Caveats;
pub use split::seen::{Seen, SeenImages};
pub use split::sides::Split;
pub use survey::{Survey, Thickness};
pub use truth::TrueMasks;
