//! Reading datasets, on small generated files.

mod cache;
mod damaged;
mod folder;
mod formats;
mod geometry;
mod labels;
mod layouts;
mod splits;
mod training;
