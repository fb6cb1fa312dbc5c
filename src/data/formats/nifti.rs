//! NIfTI-1, plain or gzipped. The field names are those of `nifti1.h`.

use std::io::{self, BufRead, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use flate2::bufread::MultiGzDecoder;
use nifti::{Endianness, NiftiHeader};

use super::DAMAGED;
use super::raw::{self, Element};
use crate::data::grid::{Affine, Grid, checked_count};
use crate::data::scan::{Samples, Scan};

const HEADER_BYTES: u64 = 348;

pub fn read(path: &Path) -> Result<Scan> {
    let mut file = raw::open(path)?;
    let gzipped = file.fill_buf()?.starts_with(&[0x1f, 0x8b]);
    let mut input: Box<dyn Read> = if gzipped { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) };
    let header = NiftiHeader::from_reader(&mut input).context("it is damaged, or not NIfTI-1")?;
    let sides: Vec<usize> = header.dim().context(DAMAGED)?.iter().map(|&side| side.into()).collect();
    let (element, colours) = match header.datatype {
        2 => (Element::U8, 1),
        4 => (Element::I16, 1),
        8 => (Element::I32, 1),
        16 => (Element::F32, 1),
        64 => (Element::F64, 1),
        128 => (Element::U8, 3),
        256 => (Element::I8, 1),
        512 => (Element::U16, 1),
        768 => (Element::U32, 1),
        1024 => (Element::I64, 1),
        1280 => (Element::U64, 1),
        other => bail!("its data type {other} is not one of real numbers or RGB"),
    };
    let (shape, planes) = (raw::three(&sides, 1), sides.iter().skip(3).product::<usize>());
    let count = checked_count(shape, planes.saturating_mul(colours))?;
    ensure!(planes == 1 || colours == 1, "it holds several colour volumes");

    // Header extensions lie between the header and `vox_offset`.
    let skip = (header.vox_offset as u64).max(HEADER_BYTES + 4) - HEADER_BYTES;
    io::copy(&mut input.by_ref().take(skip), &mut io::sink()).context(DAMAGED)?;
    let mut samples = element.read_to_end(&mut input, count, header.endianness == Endianness::Big)?;
    // A slope of 0 or NaN means that the values are not scaled.
    let (slope, intercept) = (header.scl_slope, if header.scl_inter.is_finite() { header.scl_inter } else { 0.0 });
    if slope.is_finite() && slope != 0.0 && (slope, intercept) != (1.0, 0.0) && colours == 1 {
        samples = Samples::F32(samples.into_f32().into_iter().map(|value| value.mul_add(slope, intercept)).collect());
    }

    let millimetres = match header.xyzt_units & 7 {
        1 => 1e3,
        3 => 1e-3,
        _ => 1.0,
    };
    let mut grid = Grid::plain(shape).with_spacing([1, 2, 3].map(|axis| f64::from(header.pixdim[axis]) * millimetres));
    // The sform wins where both are usable, as in nibabel.
    let sform = [header.srow_x, header.srow_y, header.srow_z].map(|row| row.map(f64::from));
    for (code, affine) in [(header.qform_code, qform(&header)), (header.sform_code, sform)] {
        if code > 0 {
            grid = grid.with_affine(affine.map(|row| row.map(|value| value * millimetres)));
        }
    }
    Scan::new(grid, planes * colours, raw::interleave(samples, planes))
}

fn qform(header: &NiftiHeader) -> Affine {
    let [b, c, d] = [header.quatern_b, header.quatern_c, header.quatern_d].map(f64::from);
    // Below the rounding of three floats, this is a half turn.
    let a = Some(1.0 - b * b - c * c - d * d).filter(|&square| square > 3e-7).map_or(0.0, f64::sqrt);
    let columns = [
        [a * a + b * b - c * c - d * d, 2.0 * (b * c + a * d), 2.0 * (b * d - a * c)],
        [2.0 * (b * c - a * d), a * a + c * c - b * b - d * d, 2.0 * (c * d + a * b)],
        [2.0 * (b * d + a * c), 2.0 * (c * d - a * b), a * a + d * d - b * b - c * c],
    ];
    let mut steps =
        [1, 2, 3].map(|axis| if header.pixdim[axis] == 0.0 { 1.0 } else { f64::from(header.pixdim[axis].abs()) });
    steps[2] *= if header.pixdim[0] < 0.0 { -1.0 } else { 1.0 };
    let origin = [header.quatern_x, header.quatern_y, header.quatern_z].map(f64::from);
    raw::from_axes([0, 1, 2].map(|axis| columns[axis].map(|part| part * steps[axis])), origin, [1.0; 3])
}
