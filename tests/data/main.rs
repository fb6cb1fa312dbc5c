//! Reading datasets, on small generated files.

mod annotated;
mod cache;
mod channels;
mod classes;
mod copies;
mod damaged;
mod domain;
mod folder;
mod formats;
mod geometry;
mod labels;
mod layouts;
mod questions;
mod splits;
mod training;
