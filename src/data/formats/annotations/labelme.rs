//! labelme's JSON, of which each image has one.

use std::collections::BTreeSet;
use std::f64::consts::TAU;

use anyhow::Result;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Deserialize;

use super::drawing::{Drawing, Object, Shape};

/// The value of shapes with the label `__ignore__`.
pub const IGNORE: i32 = -1;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct File {
    shapes: Vec<Entry>,
    #[serde(default)]
    image_path: String,
    image_width: Option<usize>,
    image_height: Option<usize>,
}

#[derive(Deserialize)]
struct Entry {
    label: String,
    points: Vec<[f64; 2]>,
    shape_type: Option<String>,
    mask: Option<String>,
}

/// The path that it gives for its image, and its drawing.
pub fn parse(text: &str) -> Result<(String, Drawing)> {
    let file: File = serde_json::from_str(text)?;
    let mut labels: BTreeSet<&str> = file.shapes.iter().map(|entry| entry.label.as_str()).collect();
    labels.retain(|label| !["_background_", "__ignore__"].contains(label));
    let object = |entry: &Entry| {
        let (name, value) = match labels.iter().position(|label| *label == entry.label) {
            Some(at) => (entry.label.clone(), at as i32 + 1),
            None => (String::new(), if entry.label == "__ignore__" { IGNORE } else { 0 }),
        };
        Ok(Object { name, value, shape: shape(entry)? })
    };
    let objects = file.shapes.iter().map(object).collect::<Result<_>>()?;
    let size = file.image_width.zip(file.image_height).map(Into::into);
    Ok((file.image_path, Drawing { size, objects, ..Drawing::default() }))
}

fn shape(entry: &Entry) -> Result<Shape> {
    const CIRCLE_POINTS: u32 = 360;
    let outline = match (entry.shape_type.as_deref().unwrap_or("polygon"), &entry.points[..], &entry.mask) {
        ("rectangle", &[[left, top], [right, bottom]], _) => {
            vec![[left, top], [right, top], [right, bottom], [left, bottom]]
        }
        ("polygon" | "rectangle" | "oriented_rectangle", points, _) => points.to_vec(),
        ("circle", &[[x, y], [rim_x, rim_y]], _) => {
            let (radius, angle) = ((rim_x - x).hypot(rim_y - y), |at| TAU * f64::from(at) / f64::from(CIRCLE_POINTS));
            (0..CIRCLE_POINTS).map(|at| [x + radius * angle(at).cos(), y + radius * angle(at).sin()]).collect()
        }
        ("mask", &[corner, ..], Some(png)) => {
            return Ok(Shape::Bitmap(corner, BASE64_STANDARD.decode(png.replace('\n', ""))?));
        }
        (other, ..) => return Ok(Shape::Other(format!("a {other}"))),
    };
    Ok(Shape::Polygons(vec![outline]))
}
