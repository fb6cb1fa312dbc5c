//! COCO's JSON for instance segmentation: polygons, and run lengths as a list or as pycocotools' text.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::drawing::{Drawing, Object, Shape, points};

#[derive(Deserialize)]
struct File {
    images: Vec<Image>,
    annotations: Vec<Annotation>,
    #[serde(default)]
    categories: Vec<Category>,
}

#[derive(Deserialize)]
struct Image {
    /// A number, or in some exports a text.
    id: Value,
    file_name: String,
    width: Option<f64>,
    height: Option<f64>,
}

#[derive(Deserialize)]
struct Category {
    id: u16,
    name: String,
}

#[derive(Deserialize)]
struct Annotation {
    image_id: Value,
    category_id: u16,
    segmentation: Option<Segmentation>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a segmentation that is a list of polygons, or has size and counts")]
enum Segmentation {
    Polygons(Vec<Vec<f64>>),
    Counts { size: [usize; 2], counts: Vec<usize> },
    Text { size: [usize; 2], counts: String },
}

/// Each image's file name and drawing. An image without annotations has an empty one.
pub fn parse(text: &str) -> Result<Vec<(String, Drawing)>> {
    let File { images, annotations, categories } = serde_json::from_str(text)?;
    let names: BTreeMap<u16, String> = categories.into_iter().map(|own| (own.id, own.name)).collect();
    // 0 is the background's value.
    let offset = i32::from(annotations.iter().any(|own| own.category_id == 0));
    let key = |id: &Value| id.as_str().map_or_else(|| id.to_string(), str::to_owned);
    let places: HashMap<String, usize> = images.iter().enumerate().map(|(at, image)| (key(&image.id), at)).collect();
    ensure!(places.len() == images.len(), "several of its images have one id");
    let empty = |image: Image| {
        let size = image.width.zip(image.height).map(|(width, height)| [width as usize, height as usize]);
        (image.file_name, Drawing { size: size.filter(|size| !size.contains(&0)), ..Drawing::default() })
    };
    let mut drawings: Vec<_> = images.into_iter().map(empty).collect();
    for Annotation { image_id, category_id, segmentation } in annotations {
        let at = places
            .get(&key(&image_id))
            .with_context(|| format!("it annotates the image {image_id}, and does not list it"))?;
        let (file, drawing) = &mut drawings[*at];
        let name = names.get(&category_id).cloned().unwrap_or_else(|| format!("category {category_id}"));
        let shape = shape(segmentation, &mut drawing.size).with_context(|| format!("in an annotation of {file}"))?;
        drawing.objects.push(Object { name, value: i32::from(category_id) + offset, shape });
    }
    Ok(drawings)
}

fn shape(segmentation: Option<Segmentation>, image: &mut Option<[usize; 2]>) -> Result<Shape> {
    let ([height, width], counts) = match segmentation {
        Some(Segmentation::Polygons(parts)) if parts.iter().any(|part| part.len() > 4) => {
            return Ok(Shape::Polygons(parts.iter().map(|part| points(part)).collect::<Result<_>>()?));
        }
        None | Some(Segmentation::Polygons(_)) => return Ok(Shape::Other("a box".into())),
        Some(Segmentation::Counts { size, counts }) => (size, counts),
        Some(Segmentation::Text { size, counts }) => (size, unpack(&counts).context("its counts are damaged")?),
    };
    ensure!(*image.get_or_insert([width, height]) == [width, height], "its size is not that of its image");
    // The counts are of background and foreground in turn.
    let (mut runs, mut end) = (Vec::new(), 0usize);
    for (at, count) in counts.into_iter().enumerate() {
        runs.extend((at % 2 == 1).then_some([end, count]));
        end = end.saturating_add(count);
    }
    ensure!(Some(end) == width.checked_mul(height), "its counts do not add up to its size");
    Ok(Shape::Runs(runs))
}

/// Each letter, counted from `0`, holds five bits of a signed number, lowest first, and a sixth that says that more
/// follow. From the fourth on, a number is the difference from the count two before it.
fn unpack(text: &str) -> Option<Vec<usize>> {
    let (mut counts, mut number, mut bits) = (Vec::<usize>::new(), 0isize, 0);
    for letter in text.bytes() {
        let digit = isize::from(letter.checked_sub(b'0').filter(|&digit| digit < 64 && bits < 40)?);
        (number, bits) = (number | (digit & 31) << bits, bits + 5);
        if digit & 32 == 0 {
            let signed = if digit & 16 == 0 { number } else { number - (1 << bits) };
            let before = if counts.len() > 2 { counts[counts.len() - 2] } else { 0 };
            counts.push(before.checked_add_signed(signed)?);
            (number, bits) = (0, 0);
        }
    }
    (bits == 0).then_some(counts)
}
