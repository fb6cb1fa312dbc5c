//! A header's two transforms, the qform and the sform: which one places a scan, and what its mask's header holds.
//!
//! nibabel takes the sform wherever there is one. ITK takes its spacing from `pixdim` alone, and needs a transform
//! without shear.

use nalgebra::{Matrix3, Quaternion, Rotation3, UnitQuaternion, Vector3};
use nifti::NiftiHeader;

use super::header::{Analyze, Header};
use crate::data::voxels::{Grid, Space};

const UNKNOWN: i16 = 0;
const SCANNER: i16 = 1;
const ALIGNED: i16 = 2;
const MILLIMETRES: u8 = 2;

/// The grid of a NIfTI file, which remembers the header for its masks.
pub fn grid(header: &Header) -> Grid {
    let (fields, shape) = (&header.fields, header.shape());
    let millimetres = match fields.xyzt_units & 7 {
        1 => 1e3,
        3 => 1e-3,
        _ => 1.0,
    };
    let pixdim = [1, 2, 3].map(|axis| f64::from(fields.pixdim[axis].abs()) * millimetres);
    let usable = |code: i16, form: Space| Some(form.scaled(millimetres)).filter(|form| code > 0 && form.is_usable());
    let sform = Space::from([fields.srow_x, fields.srow_y, fields.srow_z].map(|row| row.map(f64::from)));
    let (qform, sform) = (usable(fields.qform_code, qform(fields)), usable(fields.sform_code, sform));

    let (chosen, other) = match sform {
        None => (qform, None),
        Some(sform) => {
            let own = sform.spacing();
            let stated = [0, 1, 2]
                .map(|axis| if shape[axis] > 1 && pixdim[axis].is_normal() { pixdim[axis] } else { own[axis] });
            let rescaled = sform.with_spacing(stated);
            let in_itk = qform.filter(|_| fields.sform_code != SCANNER || sform.is_sheared()).unwrap_or(rescaled);
            match (0..3).all(|axis| (stated[axis] / own[axis] - 1.0).abs() <= 1e-3) {
                true => (Some(sform), Some(in_itk)),
                false => (Some(in_itk), Some(sform)),
            }
        }
    };
    let mut grid = Grid::plain(shape).with_spacing(pixdim);
    if let Some(chosen) = chosen {
        grid = grid.with_affine(chosen.into());
    }
    grid.stated.other = other.filter(|other| Some(*other) != chosen).map(|other| Box::new(other.into()));
    let passed_over = sform.filter(|_| sform != chosen);
    grid.stated.hashed_as = passed_over.map(|sform| Box::new(Grid::plain(shape).with_affine(sform.into())));
    grid.stated.header = Some(Box::new(NiftiHeader {
        dim: [axes(header), 1, 1, 1, 1, 1, 1, 1],
        pixdim: fields.pixdim,
        xyzt_units: fields.xyzt_units,
        qform_code: fields.qform_code,
        sform_code: fields.sform_code,
        quatern_b: fields.quatern_b,
        quatern_c: fields.quatern_c,
        quatern_d: fields.quatern_d,
        quatern_x: fields.quatern_x,
        quatern_y: fields.quatern_y,
        quatern_z: fields.quatern_z,
        srow_x: fields.srow_x,
        srow_y: fields.srow_y,
        srow_z: fields.srow_z,
        ..NiftiHeader::default()
    }));
    grid
}

/// The number of axes of a mask: those of its scan, without the channels.
fn axes(header: &Header) -> u16 {
    match header.sides[..] {
        _ if header.planes() == 1 => header.sides.len().max(2) as u16,
        // A picture of vectors, as ITK stores it.
        [_, _, 1, 1, _] => 2,
        _ => 3,
    }
}

/// The grid of an Analyze file. It has a position only in the usual orientation, since programs ignore the others.
pub fn analyze_grid(header: &Header, analyze: Option<&Analyze>) -> Grid {
    let shape = header.shape();
    let grid = Grid::plain(shape).with_spacing([1, 2, 3].map(|axis| header.fields.pixdim[axis].into()));
    let (Some(Analyze { orient: 0, origin }), Some([x, y, z])) = (analyze, grid.spacing) else {
        return grid.with_axes(axes(header));
    };
    // ITK puts the first voxel at the origin, with y running back. nibabel puts SPM's voxel there, or else the middle
    // one, with y running forward as the format says.
    let in_itk = Space { axes: Matrix3::from_diagonal(&Vector3::new(-x, -y, z)), origin: Vector3::zeros() };
    let (origin, sides) = (Vector3::from(origin.map(f64::from)), Vector3::from(shape.map(|side| side as f64)));
    let given = origin != Vector3::zeros() && origin > -sides && origin < 2.0 * sides;
    let voxel = if given { origin.add_scalar(-1.0) } else { sides.add_scalar(-1.0) / 2.0 };
    let steps = Matrix3::from_diagonal(&Vector3::new(-x, y, z));
    let in_nibabel = Space { axes: steps, origin: -steps * voxel };

    let mut grid = grid.with_affine(in_nibabel.into());
    let mut own = NiftiHeader { sform_code: ALIGNED, ..mask_header(&grid) };
    own.dim[0] = axes(header);
    set_qform(&mut own, in_itk);
    (grid.stated.other, grid.stated.header) = (Some(Box::new(in_itk.into())), Some(Box::new(own)));
    grid
}

impl Grid {
    /// Notes that its file has this number of axes, so that its masks will too.
    pub(crate) fn with_axes(mut self, axes: u16) -> Self {
        let mut header = mask_header(&self);
        header.dim[0] = axes;
        self.stated.header = Some(Box::new(header));
        self
    }
}

/// The header of a mask on `grid`. Of `dim` it gives the number of axes alone.
pub fn mask_header(grid: &Grid) -> NiftiHeader {
    if let Some(header) = &grid.stated.header {
        return (**header).clone();
    }
    let mut header = NiftiHeader { qform_code: UNKNOWN, sform_code: UNKNOWN, ..NiftiHeader::default() };
    header.dim[0] = 3;
    if let Some(spacing) = grid.spacing {
        header.pixdim[1..4].copy_from_slice(&spacing.map(|step| step as f32));
        header.xyzt_units = MILLIMETRES;
    }
    if let Some(affine) = grid.affine {
        [header.srow_x, header.srow_y, header.srow_z] = affine.map(|row| row.map(|value| value as f32));
        header.sform_code = SCANNER;
        set_qform(&mut header, Space::from(affine).without_shear());
    }
    header
}

fn qform(header: &NiftiHeader) -> Space {
    let vector = Vector3::new(header.quatern_b, header.quatern_c, header.quatern_d).cast::<f64>();
    // Below the rounding of three floats, this is a half turn.
    let scalar = Some(1.0 - vector.norm_squared()).filter(|&square| square > 3e-7).map_or(0.0, f64::sqrt);
    let rotation = UnitQuaternion::new_normalize(Quaternion::from_parts(scalar, vector)).to_rotation_matrix();
    let mut steps =
        [1, 2, 3].map(|axis| if header.pixdim[axis] == 0.0 { 1.0 } else { f64::from(header.pixdim[axis].abs()) });
    steps[2] *= if header.pixdim[0] < 0.0 { -1.0 } else { 1.0 };
    Space {
        axes: rotation.matrix() * Matrix3::from_diagonal(&steps.into()),
        origin: Vector3::new(header.quatern_x, header.quatern_y, header.quatern_z).cast(),
    }
}

/// `space` has no shear.
fn set_qform(header: &mut NiftiHeader, space: Space) {
    let handedness = space.axes.determinant().signum();
    let rotation = Rotation3::from_matrix_unchecked(space.with_spacing([1.0, 1.0, handedness]).axes);
    let turn = UnitQuaternion::from_rotation_matrix(&rotation);
    // The header leaves out the scalar part, which it takes to be positive.
    [header.quatern_b, header.quatern_c, header.quatern_d] = (turn.imag() * turn.w.signum()).cast::<f32>().into();
    [header.quatern_x, header.quatern_y, header.quatern_z] = space.origin.cast::<f32>().into();
    (header.qform_code, header.pixdim[0]) = (SCANNER, handedness as f32);
}
