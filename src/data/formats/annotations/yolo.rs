//! YOLO's labels for segmentation: a text file for each image, with a line `class x1 y1 x2 y2 ...` for each object.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::drawing::{Drawing, Object, Shape, points};
use crate::data::formats::text::read_text;

/// The names of the classes, by their numbers.
pub type ClassNames = BTreeMap<u16, String>;

/// The names in a dataset's YAML file, or in a `classes.txt` or `.names` file of one a line. `None` for any other file.
pub fn class_names(path: &Path) -> Result<Option<ClassNames>> {
    #[derive(Deserialize)]
    struct Description {
        names: Listed,
        kpt_shape: Option<Vec<usize>>,
    }
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "a list of names, or names by number")]
    enum Listed {
        InOrder(Vec<serde_yaml_ng::Value>),
        ByNumber(BTreeMap<u16, serde_yaml_ng::Value>),
    }
    let ending = path.extension().unwrap_or_default();
    if ending == "names" || path.ends_with("classes.txt") {
        return Ok(Some((0..=u16::MAX).zip(read_text(path)?.lines().map(|name| name.trim().to_owned())).collect()));
    }
    let text = if ending == "yaml" || ending == "yml" { read_text(path)? } else { return Ok(None) };
    if !text.lines().any(|line| line.starts_with("names")) {
        return Ok(None);
    }
    let description: Description = serde_yaml_ng::from_str(&text)?;
    ensure!(description.kpt_shape.is_none(), "its labels are key points, and not outlines");
    let names = match description.names {
        Listed::InOrder(names) => (0..=u16::MAX).zip(names).collect(),
        Listed::ByNumber(names) => names,
    };
    // A name such as 1 is a number to YAML.
    let text = |name: serde_yaml_ng::Value| match name {
        serde_yaml_ng::Value::String(name) => Ok(name),
        other => anyhow::Ok(serde_yaml_ng::to_string(&other)?.trim().to_owned()),
    };
    names.into_iter().map(|(number, name)| Ok((number, text(name)?))).collect::<Result<_>>().map(Some)
}

/// An empty file is an image with nothing on it.
pub fn parse(text: &str, names: &ClassNames) -> Result<Drawing> {
    let object = |line: &str| -> Result<Object> {
        let numbers: Vec<f64> =
            line.split_whitespace().map(str::parse).collect::<Result<_, _>>().context("it holds more than numbers")?;
        let (class, shares) = (numbers[0] as u16, &numbers[1..]);
        ensure!(f64::from(class) == numbers[0], "it does not start with the number of a class");
        ensure!(shares.iter().all(|share| (-0.5..1.5).contains(share)), "its coordinates are not from 0 to 1");
        ensure!(shares.len() >= 4, "it has too few coordinates");
        let shape =
            if shares.len() == 4 { Shape::Other("a box".into()) } else { Shape::RelativePolygon(points(shares)?) };
        let name = names.get(&class).cloned().unwrap_or_else(|| format!("class {class}"));
        Ok(Object { name, value: i32::from(class) + 1, shape })
    };
    let lines = text.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty());
    let objects = lines.map(|(line, number)| object(line).with_context(|| format!("line {number}")));
    Ok(Drawing { objects: objects.collect::<Result<_>>()?, ..Drawing::default() })
}
