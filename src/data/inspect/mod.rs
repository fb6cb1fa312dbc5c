//! A dataset as people see it: the summary, the contact sheet and the examples in a report.

mod examples;
mod sheet;
mod summary;

pub use summary::Summary;
