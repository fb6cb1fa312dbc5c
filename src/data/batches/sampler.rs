//! Training batches, each a pure function of the seed, the epoch and the step.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rayon::prelude::*;

use super::augment::{Augment, Augmenter};
use super::preprocessing::{Cut, Preprocessing, Slices};
use crate::backend::{Augmentation, IGNORED};
use crate::data::dataset::{Anchor, Dataset, stable_hash};
use crate::data::voxels::Size;

/// The input of one training step, at the size [`Preprocessing::window`]. In 3D, `y` runs through all slices of a patch.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Batch {
    /// `[sample][channel][y][x]`, normalized. Padding is 0.
    pub images: Vec<f32>,
    /// `[sample][y][x]`: 0 is background, `k` the k-th foreground class, and [`IGNORED`] is left out of the loss.
    pub labels: Vec<u8>,
    /// What the device is to do to each sample.
    pub warps: Vec<Augmentation>,
}

/// A position in `Sampler::cases`, and a slice of that case.
type SliceId = (usize, usize);
type Order = Arc<[SliceId]>;

/// Draws batches from the training cases. It can be shared with, or sent to, a prefetching thread.
pub struct Sampler {
    /// At first the papers', as far as the data allows it.
    pub augmenter: Augmenter,
    /// The samples of each batch that are filled. At first, all.
    pub samples: Range<usize>,
    dataset: Dataset,
    cases: Vec<(usize, Slices)>,
    /// What one epoch visits: each slice once for every patch that it would take to cover it. In 3D, only as many
    /// slices as it takes patches to cover the volume's depth.
    visits: Vec<SliceId>,
    /// With patches: each class and the slices that hold it.
    holders: Vec<(u8, Vec<SliceId>)>,
    batch: usize,
    channels: usize,
    window: Size,
    /// The slices in a patch.
    depth: usize,
    /// The visits as last shuffled, and the seed and epoch that did it.
    shuffled: Mutex<(Option<[u64; 2]>, Order)>,
}

/// One patch in this many is placed on a class, each class as often as any other however rare it is.
const PLACED_ON_A_CLASS: u32 = 3;

impl Sampler {
    /// `cases` are indices into [`Dataset::cases`], such as [`Split::train`](crate::data::Split::train).
    pub fn new(dataset: &Dataset, cases: &[usize], preprocessing: &Preprocessing, batch: usize) -> Result<Self> {
        ensure!(!cases.is_empty(), "there is no case to train on");
        ensure!(preprocessing.sizing == dataset.0.sizing.0, "the dataset was opened at another size than the model's");
        let same_plane =
            preprocessing.plane.is_none_or(|plane| dataset.0.truths.plane().is_none_or(|own| own == plane));
        ensure!(same_plane, "the dataset was opened in another plane than the model's");
        ensure!(batch > 0, "the batch size must be at least 1");
        let (window, depth) = (preprocessing.window(), preprocessing.sizing.depth());
        let cases = cases.iter().map(|&case| Ok((case, dataset.slices(case, preprocessing)?)));
        let cases: Vec<_> = cases.collect::<Result<_>>()?;
        let (mut visits, mut holders) = (Vec::new(), BTreeMap::<u8, Vec<SliceId>>::new());
        for (position, (case, slices)) in cases.iter().enumerate() {
            let patches = (slices.size().pixels() as f64 / window.pixels() as f64).round().max(1.0) as usize;
            for (index, slice) in dataset.prepared(*case).slices.iter().enumerate() {
                visits.extend(
                    std::iter::repeat_n((position, index), patches)
                        .filter(|_| index % depth == 0 && (index == 0 || index + depth / 2 < slices.count())),
                );
                slice.classes.iter().for_each(|&class| holders.entry(class).or_default().push((position, index)));
            }
        }
        Ok(Self {
            augmenter: Augmenter::new(Augment::Paper, preprocessing),
            samples: 0..batch,
            dataset: dataset.clone(),
            cases,
            visits,
            holders: holders.into_iter().collect(),
            batch,
            channels: preprocessing.channels,
            window,
            depth,
            shuffled: Mutex::default(),
        })
    }

    /// Whole batches only, and at least one: a dataset smaller than a batch repeats its cases.
    pub fn steps_per_epoch(&self) -> usize {
        (self.visits.len() / self.batch).max(1)
    }

    /// Sizes and fills `batch`. The result depends on the arguments and the data alone. `step` counts within the epoch.
    pub fn fill(&self, seed: u64, epoch: usize, step: usize, batch: &mut Batch) -> Result<()> {
        let (pixels, count) = (self.depth * self.window.pixels(), self.samples.len());
        batch.images.resize(count * self.channels * pixels, 0.0);
        batch.labels.resize(count * pixels, 0);
        batch.warps.resize(count, Augmentation::NONE);
        let order = self.order([seed, epoch as u64]);
        let images = batch.images.par_chunks_mut(self.channels * pixels);
        let samples = images.zip(batch.labels.par_chunks_mut(pixels)).zip(&mut batch.warps);
        samples.enumerate().try_for_each(|(sample, ((image, labels), warp))| {
            let position = step * self.batch + self.samples.start + sample;
            let mut random = ChaCha8Rng::seed_from_u64(stable_hash(&(seed, epoch, position)));
            *warp = self.augmenter.draw(&mut random);
            self.fill_sample(order[position % order.len()], &mut random, image, labels)
        })
    }

    fn order(&self, key: [u64; 2]) -> Order {
        let mut shuffled = self.shuffled.lock().expect("shuffling does not panic");
        if shuffled.0 != Some(key) {
            let mut order = self.visits.clone();
            order.shuffle(&mut ChaCha8Rng::seed_from_u64(stable_hash(&key)));
            *shuffled = (Some(key), order.into());
        }
        shuffled.1.clone()
    }

    fn fill_sample(&self, visit: SliceId, random: &mut ChaCha8Rng, image: &mut [f32], labels: &mut [u8]) -> Result<()> {
        let placed = self.holders.choose(random).filter(|_| random.random_ratio(1, PLACED_ON_A_CLASS));
        let (position, index) = *placed.and_then(|(_, holders)| holders.choose(random)).unwrap_or(&visit);
        let (case, slices) = &self.cases[position];
        let (store, slice) = (self.dataset.store(), &self.dataset.prepared(*case).slices[index]);
        let mut anchor = None;
        if let Some(&(class, _)) = placed {
            let anchors: &[Anchor] = bytemuck::cast_slice(store.get(slice.anchors)?);
            let own: Vec<&Anchor> = anchors.iter().filter(|anchor| anchor.class == u32::from(class)).collect();
            anchor = own.choose(random).copied();
        }

        let size = slices.size();
        let (columns, left) = place(size.width, self.window.width, anchor.map(|anchor| anchor.x), random);
        let (rows, top) = place(size.height, self.window.height, anchor.map(|anchor| anchor.y), random);
        let (own, front) = match self.depth {
            1 => (index..index + 1, 0),
            depth => place(slices.count(), depth, anchor.map(|_| index as u32), random),
        };
        if columns.len() * rows.len() * own.len() < labels.len() {
            image.fill(0.0);
            labels.fill(IGNORED);
        }
        let target = Size { height: self.depth * self.window.height, ..self.window };
        own.zip(front..).try_for_each(|(index, z)| {
            let start = (z * self.window.height + top) * self.window.width + left;
            let cut = Cut { columns: columns.clone(), rows: rows.clone(), target, start };
            let classes = store.get(self.dataset.prepared(*case).slices[index].labels)?;
            cut.lines(size.width).for_each(|(from, to)| labels[to].copy_from_slice(&classes[from]));
            slices.copy(index, &cut, image)
        })
    }
}

/// Along one axis: the part of a slice that a patch takes, and where that starts in the window.
fn place(side: usize, window: usize, anchor: Option<u32>, random: &mut ChaCha8Rng) -> (Range<usize>, usize) {
    if side <= window {
        return (0..side, random.random_range(0..=window - side));
    }
    // An anchor stays in the middle half, which survives any turn and enlargement. Other patches may be drawn past the
    // edge and pushed back, or the rim of a slice would hardly ever be seen.
    let centre = match anchor {
        Some(anchor) => (anchor as usize + random.random_range(0..=window / 2)).saturating_sub(window / 4),
        None => random.random_range(window / 4..=side - window / 4),
    };
    let start = centre.saturating_sub(window / 2).min(side - window);
    (start..start + window, 0)
}
