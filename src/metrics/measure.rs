//! The sizes of a mask's structures: what `measurements.csv` holds.

use nalgebra::Matrix3;
use serde::Serialize;

use super::{ClassName, Components, Lattice};
use crate::data::{Grid, Mask};

/// The volume of a voxel, or the area of a picture's pixel.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct VoxelSize {
    pub size: f64,
    /// `mm3` or `mm2`, or `voxels` where the spacing is not known.
    pub unit: &'static str,
}

impl VoxelSize {
    pub fn of(grid: &Grid) -> Self {
        let Some([x, y, z]) = grid.spacing else { return Self { size: 1.0, unit: "voxels" } };
        if !grid.is_volume() {
            return Self { size: x * y, unit: "mm2" };
        }
        // The voxels of a tilted series are sheared, and smaller than the product of their sides.
        let shear = grid.affine.map_or(1.0, |affine| {
            let axes = Matrix3::from_fn(|row, column| affine[row][column]);
            axes.determinant().abs() / axes.column_iter().map(|axis| axis.norm()).product::<f64>()
        });
        Self { size: x * y * z * shear, unit: "mm3" }
    }

    fn times(self, voxels: usize, unit: &str) -> Option<f64> {
        (self.unit == unit).then_some(voxels as f64 * self.size)
    }
}

/// One class in one mask. Sizes in millimetres are missing where the spacing is not known.
#[derive(Clone, Debug, Serialize)]
pub struct Measurement {
    pub name: String,
    #[serde(flatten)]
    pub class: ClassName,
    pub voxels: usize,
    pub volume_mm3: Option<f64>,
    pub area_mm2: Option<f64>,
    /// The number of face-connected components.
    pub objects: usize,
    pub largest_voxels: usize,
    pub largest_mm3: Option<f64>,
    pub largest_mm2: Option<f64>,
}

impl Measurement {
    pub const HEADINGS: [&str; 10] = [
        "name",
        "class",
        "class_name",
        "voxels",
        "volume_mm3",
        "area_mm2",
        "objects",
        "largest_voxels",
        "largest_mm3",
        "largest_mm2",
    ];

    /// One for each of `classes`, also where the mask has none of it.
    pub fn all(name: &str, mask: &Mask, classes: &[ClassName]) -> Vec<Self> {
        let (mask, mut totals) = (mask.evened(), [[0; 3]; 256]);
        Components::of(&mask.classes, Lattice::of(&mask.grid).shape).for_each(|class, size, _| {
            let [voxels, objects, largest] = totals[usize::from(class)];
            totals[usize::from(class)] = [voxels + size, objects + 1, largest.max(size)];
        });
        let voxel = VoxelSize::of(&mask.grid);
        let measure = |(class, &[voxels, objects, largest]): (&ClassName, &[usize; 3])| Self {
            name: name.to_owned(),
            class: class.clone(),
            voxels,
            volume_mm3: voxel.times(voxels, "mm3"),
            area_mm2: voxel.times(voxels, "mm2"),
            objects,
            largest_voxels: largest,
            largest_mm3: voxel.times(largest, "mm3"),
            largest_mm2: voxel.times(largest, "mm2"),
        };
        classes.iter().zip(&totals[1..]).map(measure).collect()
    }

    /// Its CSV cells, under [`Measurement::HEADINGS`].
    pub fn cells(&self) -> Vec<String> {
        let count = |count: usize| Some(count as f64);
        let numbers = [
            count(self.voxels),
            self.volume_mm3,
            self.area_mm2,
            count(self.objects),
            count(self.largest_voxels),
            self.largest_mm3,
            self.largest_mm2,
        ];
        self.class.cells(&self.name).into_iter().chain(numbers.map(super::table::number_cell)).collect()
    }
}
