//! The objects that are drawn on one picture.

use anyhow::{Result, bail, ensure};
use serde::Serialize;

use crate::data::formats::picture;
use crate::data::formats::reading::{Role, without_panics};
use crate::data::formats::structures::{Line, Structure, Wanted, fill, label_map, marked};
use crate::data::voxels::{Grid, Scan, checked_count};

#[derive(Clone, Default, Serialize)]
pub struct Drawing {
    /// The picture's width and height, where the annotation states them.
    pub size: Option<[usize; 2]>,
    pub objects: Vec<Object>,
    /// Whether runs go along the rows. They usually go down the columns.
    pub runs_in_rows: bool,
}

#[derive(Clone, Serialize)]
pub struct Object {
    /// That of its class. It may be empty.
    pub name: String,
    pub value: i32,
    pub shape: Shape,
}

#[derive(Clone, Serialize)]
pub enum Shape {
    /// The parts of one object, in pixels from the picture's corner.
    Polygons(Vec<Vec<[f64; 2]>>),
    /// In shares of the picture's width and height.
    RelativePolygon(Vec<[f64; 2]>),
    /// The first pixel of each run, counted from 0, and its length.
    Runs(Vec<[usize; 2]>),
    /// A PNG that is laid on the picture at this column and row.
    Bitmap([f64; 2], Vec<u8>),
    /// What it is, if it is no region: a box, a line or a point.
    Other(String),
}

impl Drawing {
    /// Whether it has objects, and none of them is a region.
    pub fn has_no_regions(&self) -> bool {
        !self.objects.is_empty() && self.objects.iter().all(|object| matches!(object.shape, Shape::Other(_)))
    }

    /// The label map for an image on this grid. It has the size that the annotation states, so that a difference shows.
    pub fn paint(&self, image: &Grid, wanted: Wanted) -> Result<Scan> {
        ensure!(!image.is_volume(), "it annotates a picture, and its image is a volume");
        let stated = self.size.map(|[width, height]| [width, height, 1]).filter(|shape| *shape != image.shape);
        let grid = stated.map_or(image.clone(), Grid::plain);
        checked_count(grid.shape, 1)?;
        let structure = |object: &Object| {
            Ok(Structure { name: object.name.clone(), value: object.value, lines: self.lines(object, &grid)? })
        };
        // Background and ignored areas apply whichever classes are wanted.
        let objects = self.objects.iter().filter(|object| object.value <= 0 || wanted.includes(&object.name));
        without_panics(|| label_map(&grid, objects.map(structure).collect::<Result<_>>()?))
    }

    fn lines(&self, object: &Object, grid: &Grid) -> Result<Vec<Line>> {
        let ([width, height, _], mut lines) = (grid.shape, Vec::new());
        match &object.shape {
            Shape::Polygons(parts) => {
                for part in parts.chunks(1) {
                    lines.extend(fill(part, grid, 0)?);
                }
            }
            Shape::RelativePolygon(points) => {
                lines = fill(&[points.iter().map(|[x, y]| [x * width as f64, y * height as f64]).collect()], grid, 0)?;
            }
            Shape::Runs(runs) => {
                for &[mut start, length] in runs {
                    let end = start.saturating_add(length);
                    ensure!(end <= grid.voxels(), "a run ends at pixel {end}, and the image has {grid} pixels");
                    while start < end {
                        let line = match self.runs_in_rows {
                            true => Line { first: start, step: 1, count: length },
                            false => {
                                let (x, y) = (start / height, start % height);
                                Line { first: y * width + x, step: width, count: (end - start).min(height - y) }
                            }
                        };
                        start += line.count;
                        lines.push(line);
                    }
                }
            }
            Shape::Bitmap(corner, png) => {
                let (bitmap, [left, top]) = (picture::read_png(png, Role::Mask)?, corner.map(|at| at as usize));
                let [columns, rows, _] = bitmap.grid.shape;
                let inside = corner.iter().all(|&at| at > -1.0)
                    && left.saturating_add(columns) <= width
                    && top.saturating_add(rows) <= height;
                ensure!(
                    inside && bitmap.samples.len() == columns * rows,
                    "the mask of a shape does not lie on the image"
                );
                for (row, y) in bitmap.samples.into_f32().chunks(columns).zip(top..) {
                    lines.extend(marked(row, y * width + left, |value| value != 0.0));
                }
            }
            Shape::Other(kind) => bail!(
                "an object of the class {:?} is {kind}, which outlines no region; draw it as a polygon, or name the \
                 other classes with --classes",
                object.name
            ),
        }
        Ok(lines)
    }
}

/// The points of a list such as `x1, y1, x2, y2`.
pub fn points(numbers: &[f64]) -> Result<Vec<[f64; 2]>> {
    ensure!(numbers.len().is_multiple_of(2), "a polygon has an odd number of coordinates");
    Ok(numbers.as_chunks().0.to_vec())
}
