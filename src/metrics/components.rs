//! The face-connected components of a label map, as `scipy.ndimage.label` finds them for each class.

use std::ops::Range;

use super::is_background;
use crate::data::IGNORED;

/// A label map as runs of one class along its rows, so that time and memory follow the outlines and not the voxels.
pub struct Components {
    runs: Vec<(Range<usize>, u8)>,
    shape: [usize; 3],
}

impl Components {
    /// The last axis of `shape` is contiguous. Background and ignored voxels belong to no component.
    pub fn of(labels: &[u8], shape: [usize; 3]) -> Self {
        let mut runs = Vec::new();
        for (row, line) in labels.chunks(shape[2]).enumerate().filter(|(_, line)| !is_background(line)) {
            let mut start = row * shape[2];
            for run in line.chunk_by(|a, b| a == b) {
                runs.extend((run[0] != 0 && run[0] != IGNORED).then(|| (start..start + run.len(), run[0])));
                start += run.len();
            }
        }
        Self { runs, shape }
    }

    /// Visits each component's class, its number of voxels and their indices, in the order of the first voxels.
    pub fn for_each(&self, mut visit: impl FnMut(u8, usize, &[Range<usize>])) {
        let (mut seen, mut members) = (vec![false; self.runs.len()], Vec::new());
        for (seed, (run, class)) in self.runs.iter().enumerate() {
            if std::mem::replace(&mut seen[seed], true) {
                continue;
            }
            members.clear();
            members.push(run.clone());
            let mut next = 0;
            while let Some(run) = members.get(next).cloned() {
                for other in self.touching(run).filter(|&other| self.runs[other].1 == *class) {
                    if !std::mem::replace(&mut seen[other], true) {
                        members.push(self.runs[other].0.clone());
                    }
                }
                next += 1;
            }
            visit(*class, members.iter().map(Range::len).sum(), &members);
        }
    }

    /// The runs that share a face with `run`, in the rows and slices on either side of it.
    fn touching(&self, run: Range<usize>) -> impl Iterator<Item = usize> {
        let ([depth, height, width], length) = (self.shape, run.len());
        let starts = [(height, width), (depth, height * width)].into_iter().flat_map(move |(side, stride)| {
            let at = run.start / stride % side;
            [(at > 0).then(|| run.start - stride), (at + 1 < side).then_some(run.start + stride)]
        });
        starts.flatten().flat_map(move |start| {
            let first = self.runs.partition_point(|(other, _)| other.end <= start);
            (first..self.runs.len()).take_while(move |&other| self.runs[other].0.start < start + length)
        })
    }
}
