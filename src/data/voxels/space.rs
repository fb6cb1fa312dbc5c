//! The algebra of affines.

use nalgebra::{Matrix3, Vector3};

/// The rows of the matrix from voxel indices `(x, y, z, 1)` to millimetres right, anterior and superior, as in NIfTI.
pub type Affine = [[f64; 4]; 3];

/// The signs that turn left, posterior and superior into right, anterior and superior.
pub(crate) const LPS: [f64; 3] = [-1.0, -1.0, 1.0];

/// An [`Affine`] to compute with.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Space {
    /// Each column is the step from one voxel to the next.
    pub axes: Matrix3<f64>,
    pub origin: Vector3<f64>,
}

impl From<Affine> for Space {
    fn from(affine: Affine) -> Self {
        Self { axes: Matrix3::from_fn(|row, column| affine[row][column]), origin: affine.map(|row| row[3]).into() }
    }
}

impl From<Space> for Affine {
    fn from(Space { axes, origin }: Space) -> Self {
        // Adding 0 turns -0 into 0.
        [0, 1, 2].map(|row| [axes[(row, 0)], axes[(row, 1)], axes[(row, 2)], origin[row]].map(|value| value + 0.0))
    }
}

impl Space {
    /// From millimetres left, posterior and superior, in which DICOM and ITK give positions.
    pub fn from_lps(axes: [[f64; 3]; 3], origin: [f64; 3]) -> Self {
        Self::from_signed(axes, origin, LPS)
    }

    /// `signs` turn each coordinate into right, anterior and superior.
    pub fn from_signed(axes: [[f64; 3]; 3], origin: [f64; 3], signs: [f64; 3]) -> Self {
        let turn = Matrix3::from_diagonal(&signs.into());
        Self { axes: turn * Matrix3::from(axes), origin: turn * Vector3::from(origin) }
    }

    pub fn spacing(&self) -> [f64; 3] {
        [0, 1, 2].map(|axis| self.axes.column(axis).norm())
    }

    /// The same directions with steps of these lengths.
    pub fn with_spacing(self, spacing: [f64; 3]) -> Self {
        let factors = Vector3::from(spacing).component_div(&Vector3::from(self.spacing()));
        Self { axes: self.axes * Matrix3::from_diagonal(&factors), ..self }
    }

    pub fn scaled(self, factor: f64) -> Self {
        Self { axes: self.axes * factor, origin: self.origin * factor }
    }

    pub fn is_usable(&self) -> bool {
        self.spacing().iter().all(|step| step.is_normal()) && self.origin.iter().all(|part| part.is_finite())
    }

    /// By ITK's tolerance.
    pub fn is_sheared(&self) -> bool {
        !self.with_spacing([1.0; 3]).axes.is_orthogonal(1e-4)
    }

    /// The same slices stacked at right angles, which is how ITK loads a series from a tilted gantry.
    pub fn without_shear(self) -> Self {
        let along = self.axes.column(0).normalize();
        let normal = along.cross(&self.axes.column(1)).normalize();
        let axes = [along, normal.cross(&along), normal * normal.dot(&self.axes.column(2)).signum()];
        Self { axes: Matrix3::from_columns(&axes), ..self }.with_spacing(self.spacing())
    }

    /// The position of a voxel.
    pub fn at(&self, index: [f64; 3]) -> Vector3<f64> {
        self.axes * Vector3::from(index) + self.origin
    }

    /// The indices at a position.
    pub fn index_of(&self, position: Vector3<f64>) -> Option<[f64; 3]> {
        Some((self.axes.try_inverse()? * (position - self.origin)).into())
    }
}
