//! The three kinds of header, as the fields of `nifti1.h`.

use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use nifti::header::MAGIC_CODE_NI1;
use nifti::{Endianness, NiftiHeader};

use crate::data::formats::raw;
use crate::data::formats::reading::DAMAGED;

pub struct Header {
    pub fields: NiftiHeader,
    /// The length of each axis, which NIfTI-2 lets exceed the 16 bits of `fields.dim`.
    pub sides: Vec<usize>,
    /// The header's size in the file.
    pub bytes: u64,
    pub analyze: Option<Analyze>,
}

/// What Analyze 7.5 has in the place of NIfTI's qform and sform.
pub struct Analyze {
    /// 0 is axial and unflipped.
    pub orient: u8,
    /// SPM's voxel at the origin, counted from 1.
    pub origin: [i16; 3],
}

/// The fields of a header by their offsets.
struct Bytes<'a> {
    bytes: &'a [u8],
    big_endian: bool,
}

impl Bytes<'_> {
    /// A field in little-endian order.
    fn at<const N: usize>(&self, offset: usize) -> [u8; N] {
        std::array::from_fn(|byte| self.bytes[offset + if self.big_endian { N - 1 - byte } else { byte }])
    }

    fn doubles<const N: usize>(&self, offset: usize) -> [f32; N] {
        std::array::from_fn(|index| f64::from_le_bytes(self.at(offset + 8 * index)) as f32)
    }
}

impl Header {
    pub fn read(input: &mut dyn Read) -> Result<Self> {
        const FIRST: usize = 348;
        const SECOND: usize = 540;
        let mut bytes = vec![0; FIRST];
        input.read_exact(&mut bytes).context(DAMAGED)?;
        let size = *bytes.first_chunk().expect("a header is longer");
        if let Some(order) =
            [u32::from_le_bytes(size), u32::from_be_bytes(size)].iter().position(|&own| own == SECOND as u32)
        {
            bytes.resize(SECOND, 0);
            input.read_exact(&mut bytes[FIRST..]).context(DAMAGED)?;
            return Self::second_version(Bytes { bytes: &bytes, big_endian: order == 1 });
        }
        let is_analyze = !matches!(bytes[FIRST - 4..], [b'n', b'i' | b'+', b'1', 0]);
        if is_analyze && ![u32::from_le_bytes(size), u32::from_be_bytes(size)].contains(&(FIRST as u32)) {
            bail!("it is damaged, or neither NIfTI nor Analyze");
        }
        // NIfTI-1 kept Analyze's layout for all that describes the voxels.
        bytes[FIRST - 4..].copy_from_slice(MAGIC_CODE_NI1);
        let fields = NiftiHeader::from_reader(&bytes[..]).context(DAMAGED)?;
        let sides = fields.dim().context(DAMAGED)?.iter().map(|&side| side.into()).collect();
        let bytes = Bytes { bytes: &bytes, big_endian: fields.endianness == Endianness::Big };
        let analyze = is_analyze.then(|| Analyze {
            orient: bytes.bytes[252],
            origin: [253, 255, 257].map(|offset| i16::from_le_bytes(bytes.at(offset))),
        });
        Ok(Self { fields, sides, bytes: FIRST as u64, analyze })
    }

    /// The `nifti` crate reads the first version only. The offsets are those of `nifti2.h`.
    fn second_version(header: Bytes) -> Result<Self> {
        let long = |offset| u64::from_le_bytes(header.at(offset));
        let int = |offset| i32::from_le_bytes(header.at(offset));
        ensure!(matches!(header.bytes[4..8], [b'n', b'i' | b'+', b'2', 0]) && (1..=7).contains(&long(16)), DAMAGED);
        let [quatern_b, quatern_c, quatern_d, quatern_x, quatern_y, quatern_z] = header.doubles(352);
        let [scl_slope, scl_inter] = header.doubles(176);
        let fields = NiftiHeader {
            datatype: i16::from_le_bytes(header.at(12)),
            pixdim: header.doubles(104),
            vox_offset: long(168) as f32,
            scl_slope,
            scl_inter,
            qform_code: int(344) as i16,
            sform_code: int(348) as i16,
            quatern_b,
            quatern_c,
            quatern_d,
            quatern_x,
            quatern_y,
            quatern_z,
            srow_x: header.doubles(400),
            srow_y: header.doubles(432),
            srow_z: header.doubles(464),
            xyzt_units: int(500) as u8,
            endianness: if header.big_endian { Endianness::Big } else { Endianness::Little },
            ..NiftiHeader::default()
        };
        let sides = (0..long(16) as usize).map(|axis| long(24 + 8 * axis) as usize).collect();
        Ok(Self { fields, sides, bytes: header.bytes.len() as u64, analyze: None })
    }

    pub fn shape(&self) -> [usize; 3] {
        raw::three(&self.sides, 1)
    }

    /// How many volumes follow each other. They are the channels.
    pub fn planes(&self) -> usize {
        self.sides.iter().skip(3).fold(1, |planes, &side| planes.saturating_mul(side))
    }
}
