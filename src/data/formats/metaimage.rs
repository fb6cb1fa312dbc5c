//! MetaImage: `.mha`, or `.mhd` with its voxels in a file beside it.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use flate2::bufread::ZlibDecoder;

use super::raw::{self, Element, TextHeader};
use super::reading::DAMAGED;
use crate::data::voxels::{Grid, Scan, Space, checked_count};

pub struct Header(TextHeader);

impl Header {
    pub fn read(path: &Path) -> Result<Self> {
        TextHeader::read(path, "=", |line| line.starts_with("ElementDataFile")).map(Self)
    }

    pub fn data_file(&self, path: &Path) -> Option<PathBuf> {
        self.0
            .text("elementdatafile")
            .filter(|name| !name.eq_ignore_ascii_case("local"))
            .map(|name| path.with_file_name(name))
    }

    fn is_true(&self, name: &str) -> bool {
        self.0.text(name).is_some_and(|value| value.starts_with(['T', 't', '1']))
    }

    /// The numbers under the first of a field's synonyms that is there.
    fn numbers(&self, names: &[&str]) -> Result<Vec<f64>> {
        self.0.numbers(names.iter().find(|name| self.0.text(name).is_some()).unwrap_or(&names[0]))
    }

    /// The number of channels, and of the arrays that they lie in. A fourth axis holds channels, as in NIfTI.
    fn channels(&self) -> Result<(usize, usize)> {
        let interleaved = self.0.numbers("elementnumberofchannels")?.first().copied().unwrap_or(1);
        let planes = self.0.numbers("dimsize")?.get(3).copied().unwrap_or(1);
        ensure!(interleaved == 1 || planes == 1, "it holds several volumes of several channels");
        Ok((interleaved * planes, planes))
    }

    pub fn grid(&self) -> Result<Grid> {
        let sides = self.0.numbers::<usize>("dimsize")?;
        let grid = raw::grid_of(if sides.len() == 4 { &sides[..3] } else { &sides })?;
        checked_count(grid.shape, self.channels()?.0)?;

        // The matrix lists the direction of each voxel axis in turn.
        let matrix = self.numbers(&["transformmatrix", "orientation", "rotation"])?;
        ensure!(matrix.is_empty() || matrix.len() == sides.len().pow(2), "{DAMAGED}: its matrix has the wrong size");
        let spacing = raw::three(&self.numbers(&["elementspacing", "elementsize"])?, 1.0);
        let mut axes = [[1.0, 0.0, 0.0], [0.0, 1.0, 0.0], [0.0, 0.0, 1.0]];
        axes.iter_mut()
            .zip(matrix.chunks(sides.len()))
            .for_each(|(axis, direction)| *axis = raw::three(direction, 0.0));
        let axes = [0, 1, 2].map(|axis| axes[axis].map(|part| part * spacing[axis]));
        let origin = raw::three(&self.numbers(&["offset", "position", "origin"])?, 0.0);
        let grid = grid.with_affine(Space::from_lps(axes, origin).into());
        Ok(if sides.len() == 2 { grid.with_axes(2) } else { grid })
    }
}

pub fn read(path: &Path) -> Result<Scan> {
    let header = Header::read(path)?;
    let fields = &header.0;
    fields.required("elementdatafile")?;
    let element = match fields.required("elementtype")?.trim_end_matches("_ARRAY") {
        "MET_UCHAR" => Element::U8,
        "MET_CHAR" => Element::I8,
        "MET_USHORT" => Element::U16,
        "MET_SHORT" => Element::I16,
        "MET_UINT" | "MET_ULONG" => Element::U32,
        "MET_INT" | "MET_LONG" => Element::I32,
        "MET_ULONG_LONG" => Element::U64,
        "MET_LONG_LONG" => Element::I64,
        "MET_FLOAT" => Element::F32,
        "MET_DOUBLE" => Element::F64,
        other => bail!("its type {other:?} is not one of numbers"),
    };
    ensure!(
        fields.text("binarydata").is_none() || header.is_true("binarydata"),
        "its voxels are text; save it as binary"
    );
    let (grid, (channels, planes)) = (header.grid()?, header.channels()?);
    let count = grid.voxels() * channels;

    let skip = fields.numbers("headersize")?.first().copied().unwrap_or(0);
    let mut input = raw::open_data(path, fields.end, header.data_file(path).as_deref(), skip, count * element.bytes())?;
    let big_endian = header.is_true("binarydatabyteordermsb") || header.is_true("elementbyteordermsb");
    let samples = match header.is_true("compresseddata") {
        true => element.read_to_end(&mut ZlibDecoder::new(input), count, big_endian)?,
        false => element.read(&mut input, count, big_endian)?,
    };
    Scan::new(grid, channels, raw::interleave(samples, planes))
}
