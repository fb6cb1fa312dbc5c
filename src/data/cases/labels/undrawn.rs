//! Notices volumes in which a class was drawn on some slices only, so that it would be background on those between.

use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::backend::IGNORED;
use crate::data::refusal::refuse_all;
use crate::data::voxels::{Classes, Mask, class_runs, median};

/// It takes this many drawn slices to make a pattern.
const LEAST_SLICES: usize = 3;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Undrawn {
    class: u8,
    /// The usual distance from one drawn slice to the next.
    step: usize,
}

impl Undrawn {
    /// The first class that stops and starts again in the same place, slice after slice, along any axis.
    pub fn find(mask: &Mask) -> Option<Self> {
        let shape @ [width, height, _] = mask.grid.shape;
        if !mask.grid.is_volume() {
            return None;
        }
        // For each class and axis, the slices that hold it.
        let mut drawn: Vec<Option<[Vec<bool>; 3]>> = vec![None; 256];
        for (class, columns, row) in class_runs(&mask.classes, width).filter(|run| run.0 != 0) {
            let [x, y, z] = drawn[usize::from(class)].get_or_insert_with(|| shape.map(|side| vec![false; side]));
            x[columns].fill(true);
            (y[row % height], z[row / height]) = (true, true);
        }
        let mut classes = (0..IGNORED).zip(&drawn).filter_map(|(class, drawn)| Some((class, drawn.as_ref()?)));
        classes.find_map(|(class, drawn)| (0..3).rev().find_map(|axis| Self::along(mask, class, axis, &drawn[axis])))
    }

    /// Fails with a question that names each of these masks and its pattern, unless there is none.
    pub fn ask<'a>(masks: impl Iterator<Item = (&'a Path, Self)>, classes: &Classes) -> Result<()> {
        let line = |(path, Self { class, step }): (&Path, Self)| {
            let class = &classes.foreground[usize::from(class) - 1].name;
            let ending = match step % 10 {
                1..=3 if step % 100 / 10 != 1 => ["st", "nd", "rd"][step % 10 - 1],
                _ => "th",
            };
            format!("{}: class {class} is on every {step}{ending} slice", path.display())
        };
        let heading = "these volumes seem to be drawn on some slices only, and those between would count as background. \
            Fill them in, or give them a value of their own and name it with --ignore. If the masks are complete, give \
            --labels exact";
        refuse_all(heading, masks.map(line))
    }

    fn along(mask: &Mask, class: u8, axis: usize, drawn: &[bool]) -> Option<Self> {
        let slices: Vec<usize> = (0..drawn.len()).filter(|&slice| drawn[slice]).collect();
        let gaps: Vec<&[usize]> = slices.windows(2).filter(|pair| pair[1] > pair[0] + 1).collect();
        let are_most = |count: usize| slices.len() >= LEAST_SLICES && 4 * count >= 3 * (slices.len() - 1);
        if !are_most(gaps.len()) {
            return None;
        }
        // Small lesions that each fill one slice lie in different places. Slices that are to be ignored do no harm.
        let stride = mask.grid.shape[..axis].iter().product::<usize>();
        let plane = |slice: usize| {
            mask.classes.chunks(stride * drawn.len()).flat_map(move |block| &block[slice * stride..][..stride])
        };
        let is_interrupted = |pair: &&[usize]| {
            let size = |slice: usize| plane(slice).filter(|&&own| own == class).count();
            let columns = plane(pair[0]).zip(plane(pair[0] + 1)).zip(plane(pair[1]));
            let broken =
                columns.filter(|&((&before, &between), &after)| [before, after] == [class; 2] && between != IGNORED);
            3 * broken.count() >= size(pair[0]).min(size(pair[1]))
        };
        let steps: Vec<f64> = gaps.into_iter().filter(is_interrupted).map(|pair| (pair[1] - pair[0]) as f64).collect();
        are_most(steps.len()).then(|| median(steps)).flatten().map(|step| Self { class, step: step as usize })
    }
}
