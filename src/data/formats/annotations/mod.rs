//! Annotations of pictures, as drawing tools and competitions export them. Each reader gives a [`Drawing`] for each image.

pub mod coco;
mod drawing;
pub mod labelme;
pub mod run_lengths;
pub mod yolo;

pub use drawing::Drawing;
