//! A dataset as people see it: its summary, and slices through its cases.

mod sections;
mod summary;

pub use sections::Section;
pub use summary::Summary;
