//! The `d2hu` command as users run it, on tiny generated datasets and networks.

mod bench;
mod checkpoints;
mod compare;
mod doctor;
mod encoder;
mod eval;
mod hub;
mod library;
mod plan;
mod predict;
mod python;
mod resume;
mod sandbox;
mod splits;
mod test;
mod train;
mod volumes;
