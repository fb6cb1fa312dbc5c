//! The plane in which volumes are sliced, and the orientation of those whose files give none.

use std::fmt;
use std::str::FromStr;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::grid::{Axes, Grid};

/// The slices of a volume that the network sees. One with no orientation is taken to be stored in axial slices.
#[derive(clap::ValueEnum, Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Plane {
    Sagittal,
    Coronal,
    Axial,
    /// Across each volume's own coarsest axis. Runs whose settings name no plane began so, and go on so.
    #[value(skip)]
    Coarsest,
}

impl Plane {
    /// By the patient axis that they lie across.
    const ANATOMICAL: [Self; 3] = [Self::Sagittal, Self::Coronal, Self::Axial];

    /// The plane that most of these volumes have as their own, with the reason. `None` for pictures.
    pub(crate) fn of_most<'a>(grids: impl Iterator<Item = &'a Grid>) -> Option<(Self, &'static str)> {
        let own: Vec<Self> = grids.filter(|grid| grid.is_volume()).map(Grid::own_plane).collect();
        let plane = Self::ANATOMICAL.into_iter().max_by_key(|plane| own.iter().filter(|own| *own == plane).count())?;
        let reason = match plane {
            Self::Axial => "the default",
            _ => "most volumes were acquired in that plane",
        };
        (!own.is_empty()).then_some((plane, reason))
    }
}

impl fmt::Display for Plane {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

impl Grid {
    fn directions_or_axial(&self) -> [(usize, bool); 3] {
        self.directions().unwrap_or([(0, false), (1, false), (2, false)])
    }

    /// Axial, unless the voxels are at least twice as long along another axis as along the rest.
    pub(crate) fn own_plane(&self) -> Plane {
        let spacing = self.spacing.unwrap_or([1.0; 3]);
        // Files store spacing in single precision, where 1.4 may be less than twice 0.7.
        let is_thick = |&axis: &usize| (0..3).all(|other| other == axis || spacing[axis] >= 1.999 * spacing[other]);
        (0..3).find(is_thick).map_or(Plane::Axial, |axis| Plane::ANATOMICAL[self.directions_or_axial()[axis].0])
    }

    /// [`Grid::sliced_in`] its own plane, in which it is shown to people.
    pub(crate) fn slicing(&self) -> Axes {
        self.sliced_in(None)
    }

    /// The order in which the networks see this grid: slices in `plane`, or else in its own, each turned as
    /// radiologists view it, however the file stores it. A single slice stays one.
    pub(crate) fn sliced_in(&self, plane: Option<Plane>) -> Axes {
        if !self.is_volume() {
            return Axes::SAME;
        }
        let (directions, spacing) = (self.directions_or_axial(), self.spacing.unwrap_or([1.0; 3]));
        let (plane, coarsest) = (plane.unwrap_or_else(|| self.own_plane()), spacing.into_iter().fold(0.0, f64::max));
        let may_be_across = |&axis: &usize| match plane {
            _ if self.shape.contains(&1) => self.shape[axis] == 1,
            Plane::Coarsest => spacing[axis] >= 0.95 * coarsest,
            _ => plane == Plane::ANATOMICAL[directions[axis].0],
        };
        let across = (0..3).filter(may_be_across).max_by_key(|&axis| directions[axis].0);
        let mut from = [0, 1, 2];
        from.sort_by_key(|&axis| (Some(axis) == across, directions[axis].0));
        Axes { from, flip: from.map(|axis| directions[axis].1) }
    }
}

/// The side of the patient towards which each of x, y and z runs, written `LPS` or `RAS`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Orientation([(usize, bool); 3]);

impl FromStr for Orientation {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let direction = |letter: char| "LRPAIS".find(letter.to_ascii_uppercase()).map(|at| (at / 2, at % 2 == 1));
        let directions: Vec<_> = text.chars().filter_map(direction).collect();
        let has_each = text.len() == 3 && (0..3).all(|world| directions.iter().any(|own| own.0 == world));
        ensure!(has_each, "give one letter each of L or R, P or A, and I or S, such as LPS");
        Ok(Self([0, 1, 2].map(|axis| directions[axis])))
    }
}

impl Orientation {
    /// `grid`, which has no orientation, with this one.
    pub(crate) fn given_to(self, grid: &Grid) -> Grid {
        let (spacing, mut affine) = (grid.spacing.unwrap_or([1.0; 3]), [[0.0; 4]; 3]);
        for (axis, (world, forward)) in self.0.into_iter().enumerate() {
            affine[world][axis] = if forward { spacing[axis] } else { -spacing[axis] };
        }
        grid.clone().with_affine(affine)
    }

    /// `grid`, turned in space so that it is sliced as a volume would be that is stored in this orientation and does
    /// not say so.
    pub(crate) fn as_stored(self, grid: &Grid) -> Grid {
        let Some(affine) = grid.affine else { return grid.clone() };
        let row = |(world, forward): (usize, bool)| affine[world].map(|part| if forward { -part } else { part });
        grid.clone().with_affine(self.0.map(row))
    }
}
