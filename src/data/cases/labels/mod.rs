//! From the values in mask files to classes.
//!
//! [`runs`] holds a mask as it was saved, [`legend`] renumbers those that name their classes, [`census`] counts how each
//! value behaves over a [`set`] of masks, [`levels`] finds from that which values were meant, and [`rule`] makes classes of
//! them.

mod census;
mod instances;
mod legend;
mod levels;
pub mod options;
pub mod rule;
pub mod runs;
pub mod set;
pub mod undrawn;
