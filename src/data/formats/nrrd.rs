//! NRRD, raw or gzipped, with its voxels after the header or in a file beside it.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use flate2::bufread::MultiGzDecoder;
use nalgebra::Vector3;

use super::layers::Segment;
use super::raw::{self, Element, TextHeader};
use super::reading::DAMAGED;
use crate::data::voxels::{Grid, LPS, Scan, Space, checked_count};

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

    /// Slicer's segments. Files from before Slicer 4.11 give each a layer of its own, and the value 1.
    pub fn segments(&self) -> Vec<Segment> {
        let field = |at: usize, key: &str| self.pair(&format!("segment{at}_{key}"));
        let segment = |at: usize| {
            Some(Segment {
                name: field(at, "name")?.to_owned(),
                layer: field(at, "layer").and_then(|layer| layer.parse().ok()).unwrap_or(at),
                value: field(at, "labelvalue").and_then(|value| value.parse().ok()).unwrap_or(1),
            })
        };
        (0..).map_while(segment).collect()
    }

    /// The axis that is not one of space: the colours, or the channels.
    fn channel_axis(&self) -> Option<usize> {
        let position = |name: &str, test: fn(&str) -> bool| self.0.text(name)?.split_whitespace().position(test);
        let by_direction =
            self.0.text("spacedirections").and_then(|text| Some(text[..text.find("none")?].matches('(').count()));
        by_direction.or_else(|| position("kinds", |kind| !["domain", "space", "???", "none"].contains(&kind)))
    }

    /// The lengths of the axes of space, the number of channels, and whether each channel is an array of its own.
    fn sides(&self) -> Result<(Vec<usize>, usize, bool)> {
        let mut sides = self.0.numbers::<usize>("sizes")?;
        // A fourth axis of space is time or channels, as in NIfTI.
        let Some(axis) = self.channel_axis().or((sides.len() == 4).then_some(3)) else { return Ok((sides, 1, false)) };
        ensure!(axis < sides.len(), "{DAMAGED}: its axes do not add up");
        ensure!(axis == 0 || axis == sides.len() - 1, "its channels lie between its other axes; save it as NIfTI");
        let channels = sides.remove(axis);
        Ok((sides, channels, axis > 0))
    }

    pub fn grid(&self) -> Result<Grid> {
        let (fields, (sides, channels, _)) = (&self.0, self.sides()?);
        let mut spacings = fields.numbers::<f64>("spacings")?;
        spacings.retain(|step| !step.is_nan());
        let mut grid = raw::grid_of(&sides)?.with_spacing(raw::three(&spacings, 0.0));
        checked_count(grid.shape, channels)?;

        let (directions, count) = (fields.numbers::<f64>("spacedirections")?, fields.text("spacedirections"));
        if !directions.is_empty() {
            let parts = directions.len() / count.map_or(0, |text| text.matches('(').count()).max(sides.len());
            ensure!(parts > 0, "{DAMAGED}: its space directions are too few");
            let vectors: Vec<[f64; 3]> = directions.chunks(parts).map(|vector| raw::three(vector, 0.0)).collect();
            let mut axes = raw::three(&vectors, [0.0; 3]);
            if vectors.len() == 2 {
                axes[2] = Vector3::from(axes[0]).cross(&Vector3::from(axes[1])).normalize().into();
            }
            let origin = raw::three(&fields.numbers("spaceorigin")?, 0.0);
            let space = fields.text("space").unwrap_or("").to_lowercase();
            let signs = match space.trim_end_matches("-time") {
                "left-posterior-superior" | "lps" | "lpst" => Some(LPS),
                "left-anterior-superior" | "las" | "last" => Some([-1.0, 1.0, 1.0]),
                "right-anterior-superior" | "ras" | "rast" => Some([1.0; 3]),
                _ => None,
            };
            // ITK writes pictures with no name for their space, and takes any other space as its own.
            let space = Space::from_signed(axes, origin, signs.unwrap_or(LPS));
            grid.stated.hashed_as = signs.is_none().then(|| Box::new(grid.clone().with_spacing(space.spacing())));
            grid = grid.with_affine(space.into());
        }
        grid.stated.cropped =
            ["segment0_name", "segmentation_referenceimageextentoffset"].iter().any(|key| self.pair(key).is_some());
        Ok(if sides.len() == 2 && grid.spacing.is_some() { grid.with_axes(2) } else { grid })
    }
}

pub fn read(path: &Path) -> Result<Scan> {
    let header = Header::read(path)?;
    let (fields, element, class_names) =
        (&header.0, header.element()?, header.segments().into_iter().map(|own| (own.value, own.name)).collect());
    let (_, channels, planar) = header.sides()?;
    let grid = header.grid()?;
    let (count, planes) = (grid.voxels() * channels, if planar { channels } else { 1 });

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
