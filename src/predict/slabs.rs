//! The sliding window of a 3D network. It moves through a volume slab by slab, and holds only the logits of the slices that
//! its last slab covers, however many the volume has.

use std::collections::VecDeque;

use anyhow::Result;
use rayon::prelude::*;

use super::SharedMember;
use super::window::{SlidingWindow, Span, spans};
use crate::data::Slices;

/// One member's way through one volume.
pub struct Slabs<'a> {
    scan: &'a Slices,
    window: SlidingWindow,
    /// Those that are still to run.
    slabs: VecDeque<Span>,
    /// `[class][y][x]` for each slice from `first` on. A slice is whole once no slab to come covers it.
    logits: VecDeque<Vec<f32>>,
    first: usize,
}

impl<'a> Slabs<'a> {
    pub fn new(member: &SharedMember, scan: &'a Slices, mirror: bool) -> Self {
        let window = SlidingWindow::new(scan.size(), member.preprocessing.window(), mirror);
        let slabs = spans(scan.count(), member.preprocessing.sizing.depth()).into();
        Self { scan, window, slabs, logits: VecDeque::new(), first: 0 }
    }

    /// The logits at the place of the scan's own slice `index`. They must be asked for in order.
    pub fn logits(&mut self, member: &SharedMember, index: usize) -> Result<Vec<f32>> {
        // However thick the slices, logits are mixed: the nearest would leave steps in the mask.
        let weights = self.scan.depth_resampling().reversed().weights(index);
        let (first, last) = (weights[0].0, weights[weights.len() - 1].0);
        self.logits.drain(..(first - self.first).min(self.logits.len()));
        self.first = first;
        while let Some(slab) = self.slabs.pop_front_if(|slab| slab.pixels.start <= last) {
            self.run(member, &slab)?;
        }
        let mut mixed = vec![0.0; self.logits[0].len()];
        for (logits, (_, weight)) in self.logits.iter().zip(weights) {
            mixed.iter_mut().zip(logits).for_each(|(sum, logit)| *sum += weight * logit);
        }
        Ok(mixed)
    }

    fn run(&mut self, member: &SharedMember, slab: &Span) -> Result<()> {
        let (preprocessing, window) = (member.preprocessing, &self.window);
        let (classes, depth) = (preprocessing.classes.count(), preprocessing.sizing.depth());
        let voxels = depth * preprocessing.window().pixels();
        let inputs: Vec<_> = slab.pixels.clone().into_par_iter().map(|z| self.scan.get(z)).collect::<Result<_>>()?;
        self.logits.resize_with(slab.pixels.end - self.first, || vec![0.0; classes * self.scan.size().pixels()]);
        let passed = self.first.saturating_sub(slab.pixels.start);
        let covered = &mut self.logits.make_contiguous()[slab.pixels.start + passed - self.first..];
        for batch in Vec::from_iter(window.tiles()).chunks(member.batch) {
            let mut images = vec![0.0; batch.len() * preprocessing.channels * voxels];
            images.par_chunks_mut(preprocessing.channels * voxels).zip(batch).for_each(|(sample, &tile)| {
                (slab.offset..).zip(&inputs).for_each(|(z, slice)| window.cut(tile.at(z, depth, 1.0), slice, sample));
            });
            let results = member.start(&images)?.wait()?;
            covered.par_iter_mut().enumerate().for_each(|(index, logits)| {
                let (z, weight) = (slab.offset + passed + index, slab.weights[passed + index]);
                for (sample, &tile) in results.chunks(classes * voxels).zip(batch) {
                    window.blend(tile.at(z, depth, weight), sample, logits);
                }
            });
        }
        Ok(())
    }
}
