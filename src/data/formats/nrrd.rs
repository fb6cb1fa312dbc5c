//! NRRD, raw or gzipped, with its voxels after the header or in a file beside it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use flate2::bufread::MultiGzDecoder;

use super::DAMAGED;
use super::raw::{self, Element, TextHeader};
use crate::data::grid::{checked_count, length};
use crate::data::scan::Scan;

pub struct Header(TextHeader);

impl Header {
    pub fn read(path: &Path) -> Result<Self> {
        TextHeader::read(path, ":", str::is_empty).map(Self)
    }

    pub fn data_file(&self, path: &Path) -> Option<PathBuf> {
        Some(path.with_file_name(self.0.text("datafile")?))
    }

    fn element(&self) -> Result<Element> {
        let name = self.0.required("type")?;
        let unsigned = name.starts_with('u');
        let size = name.trim_start_matches("unsigned").trim_start_matches("signed").trim_start_matches(['u', ' ']);
        let (kind, bytes) = match size.trim_end_matches("_t") {
            "float" => return Ok(Element::F32),
            "double" => return Ok(Element::F64),
            "char" | "int8" => ('i', 1),
            "short" | "short int" | "int16" => ('i', 2),
            "int" | "int32" => ('i', 4),
            "longlong" | "long long" | "long long int" | "int64" => ('i', 8),
            _ => bail!("its type {name:?} is not one of numbers"),
        };
        Ok(Element::of(if unsigned { 'u' } else { kind }, bytes).expect("these sizes exist"))
    }

    /// The value of a `key:=value` line, which is how programs add fields of their own.
    fn pair(&self, key: &str) -> Option<&str> {
        self.0.text(key)?.strip_prefix('=').map(str::trim)
    }

    /// The names of Slicer's segments, by label value. Files from before Slicer 4.11 give no value, and use 1.
    fn segments(&self) -> BTreeMap<i32, String> {
        let field = |at: usize, key: &str| self.pair(&format!("segment{at}_{key}"));
        let value = |at: usize| field(at, "labelvalue").and_then(|value| value.parse().ok()).unwrap_or(1);
        (0..).map_while(|at| Some((value(at), field(at, "name")?.to_owned()))).collect()
    }

    /// The axis that is not one of space: the colours, or the channels.
    fn channel_axis(&self) -> Option<usize> {
        let position = |name: &str, test: fn(&str) -> bool| self.0.text(name)?.split_whitespace().position(test);
        let by_direction =
            self.0.text("spacedirections").and_then(|text| Some(text[..text.find("none")?].matches('(').count()));
        by_direction.or_else(|| position("kinds", |kind| !["domain", "space", "???", "none"].contains(&kind)))
    }
}

pub fn read(path: &Path) -> Result<Scan> {
    let header = Header::read(path)?;
    let (fields, element) = (&header.0, header.element()?);
    let (mut sides, mut spacings) = (fields.numbers::<usize>("sizes")?, fields.numbers::<f64>("spacings")?);
    let (mut channels, mut planes) = (1, 1);
    if let Some(axis) = header.channel_axis() {
        ensure!(!sides.is_empty() && (axis == 0 || axis == sides.len() - 1), "{DAMAGED}: its axes do not add up");
        channels = sides.remove(axis);
        planes = if axis == 0 { 1 } else { channels };
        spacings.retain(|step| !step.is_nan());
    }
    let class_names = header.segments();
    ensure!(
        class_names.is_empty() || channels == 1,
        "its segments lie in {channels} layers, and overlapping segments cannot be read; in Slicer, export them to one \
         labelmap"
    );
    let mut grid = raw::grid_of(&sides)?.with_spacing(raw::three(&spacings, 0.0));
    let count = checked_count(grid.shape, channels)?;

    let directions = fields.numbers::<f64>("spacedirections")?;
    if !directions.is_empty() {
        let parts = directions.len() / sides.len();
        ensure!(parts > 0, "{DAMAGED}: its space directions are too few");
        let vectors: Vec<[f64; 3]> = directions.chunks(parts).map(|vector| raw::three(vector, 0.0)).collect();
        let (axes, origin) = (raw::three(&vectors, [0.0, 0.0, 1.0]), raw::three(&fields.numbers("spaceorigin")?, 0.0));
        grid = match fields.text("space").unwrap_or("").to_lowercase().as_str() {
            "left-posterior-superior" | "lps" => grid.with_affine(raw::from_lps(axes, origin)),
            "left-anterior-superior" | "las" => grid.with_affine(raw::from_axes(axes, origin, [-1.0, 1.0, 1.0])),
            "right-anterior-superior" | "ras" => grid.with_affine(raw::from_axes(axes, origin, [1.0; 3])),
            _ => grid.with_spacing(axes.map(length)),
        };
    }

    let skip = fields.numbers::<i64>("byteskip")?.first().copied().unwrap_or(0);
    let encoding = fields.required("encoding")?.to_lowercase();
    let skips = fields.numbers::<i64>("lineskip")?.iter().any(|&lines| lines != 0) || (skip != 0 && encoding != "raw");
    ensure!(!skips, "it skips lines or compressed bytes, which is not supported; save it again as .nrrd");
    let mut input = raw::open_data(path, fields.end, header.data_file(path).as_deref(), skip, count * element.bytes())?;
    let big_endian = fields.text("endian") == Some("big");
    let samples = match encoding.as_str() {
        "raw" => element.read(&mut input, count, big_endian)?,
        "gzip" | "gz" => element.read_to_end(&mut MultiGzDecoder::new(input), count, big_endian)?,
        other => bail!("its encoding {other:?} is not supported; save it as raw or gzip"),
    };
    Ok(Scan { class_names, ..Scan::new(grid, channels, raw::interleave(samples, planes))? })
}
