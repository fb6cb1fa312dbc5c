pub mod detect;
pub mod driver;
pub mod gpu;
