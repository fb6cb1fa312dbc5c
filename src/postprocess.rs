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
    /// That of an ensemble: the median of each setting. Between two middle values, the one nearer the default counts.
    pub(crate) fn of_ensemble(members: impl Iterator<Item = Self> + Clone) -> Self {
        let median = |setting: fn(Self) -> f64| {
            let mut values = Vec::from_iter(members.clone().map(setting));
            values.sort_by(f64::total_cmp);
            setting(Self::default()).clamp(values[(values.len() - 1) / 2], values[values.len() / 2])
        };
        Self {
            threshold: median(|own| own.threshold),
            min_size: median(|own| own.min_size as f64) as usize,
            largest_component: median(|own| f64::from(own.largest_component)) > 0.0,
        }
    }

    pub(crate) fn threshold_logit(self) -> f32 {
        (self.threshold / (1.0 - self.threshold)).ln() as f32
    }

    pub(crate) fn remove_components(self, mask: &mut Mask) {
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
    fn an_ensemble_changes_only_what_most_of_its_members_do() {
        let own = |threshold, min_size, largest_component| Postprocessing { threshold, min_size, largest_component };
        let members = [own(0.3, 100, true), own(0.6, 0, false), own(0.4, 30, true)];
        assert_eq!(Postprocessing::of_ensemble(members.into_iter()), own(0.4, 30, true));
        assert_eq!(Postprocessing::of_ensemble(members.into_iter().take(2)), Postprocessing::default());
    }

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
