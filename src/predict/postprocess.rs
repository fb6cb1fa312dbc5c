//! From probabilities to the final mask: a threshold, and the removal of small or lesser components.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::data::Mask;
use crate::metrics::{Components, Lattice};

/// How a model's masks are finished. The default is what models did before they had any.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Postprocessing {
    /// A voxel gets its most probable class if that is more probable than this.
    pub threshold: f64,
    /// Face-connected components of fewer voxels become background.
    pub min_size: usize,
    /// Whether each class keeps its largest component alone. Of equals, the first stays.
    pub largest_component: bool,
}

impl Default for Postprocessing {
    fn default() -> Self {
        Self { threshold: 0.5, min_size: 0, largest_component: false }
    }
}

impl Postprocessing {
    pub(super) fn threshold_logit(self) -> f32 {
        (self.threshold / (1.0 - self.threshold)).ln() as f32
    }

    pub(super) fn remove_components(self, mask: &mut Mask) {
        if self.min_size <= 1 && !self.largest_component {
            return;
        }
        let (components, mut largest) = (Components::of(&mask.classes, Lattice::of(&mask.grid).shape), [(0, 0); 256]);
        components.for_each(|class, size, runs| {
            let known = &mut largest[usize::from(class)];
            *known = if size > known.0 { (size, runs[0].start) } else { *known };
        });
        components.for_each(|class, size, runs| {
            if size < self.min_size || self.largest_component && runs[0].start != largest[usize::from(class)].1 {
                runs.iter().for_each(|run| mask.classes[run.clone()].fill(0));
            }
        });
    }
}

impl fmt::Display for Postprocessing {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "a threshold of {}", self.threshold)?;
        if self.min_size > 1 {
            write!(f, ", without components under {} voxels", self.min_size)?;
        }
        f.write_str(if self.largest_component { ", keeping each class's largest component" } else { "" })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::Grid;

    #[test]
    fn components_join_through_faces_and_slices_but_not_corners_or_row_ends() {
        let labels = [[[1, 0, 0, 1], [1, 0, 2, 0], [0, 1, 0, 2]], [[0, 0, 1, 1], [0, 0, 0, 0], [2, 0, 0, 2]]];
        let check = |min_size, largest_component, expected: [[[u8; 4]; 3]; 2]| {
            let mut mask = Mask { grid: Grid::plain([4, 3, 2]), classes: labels.as_flattened().concat() };
            Postprocessing { min_size, largest_component, ..Postprocessing::default() }.remove_components(&mut mask);
            assert_eq!(mask.classes, expected.as_flattened().concat());
        };
        check(0, true, [[[0, 0, 0, 1], [0, 0, 0, 0], [0, 0, 0, 2]], [[0, 0, 1, 1], [0, 0, 0, 0], [0, 0, 0, 2]]]);
        check(2, false, [[[1, 0, 0, 1], [1, 0, 0, 0], [0, 0, 0, 2]], [[0, 0, 1, 1], [0, 0, 0, 0], [0, 0, 0, 2]]]);
        check(3, true, [[[0, 0, 0, 1], [0; 4], [0; 4]], [[0, 0, 1, 1], [0; 4], [0; 4]]]);
    }
}
