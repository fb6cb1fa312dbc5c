//! From scans to masks, with one model or an ensemble. Validation, testing and `d2hu predict` all go through here.

mod assess;
mod compare;
mod files;
mod folder;
mod gallery;
mod lanes;
mod measurements;
pub mod onnx;
mod pairing;
mod results_folder;
mod scoring;
mod slabs;
mod test;
mod trained;
mod tune;
mod window;

pub use crate::postprocess::Postprocessing;
pub use assess::check_scoring_memory;
pub use compare::Comparison;
pub use files::{Counts, MaskFormat, Outputs, predict_files};
pub use scoring::Scoring;
pub use test::{Test, TestScores, save_figures};
pub use trained::TrainedModel;

use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;

use crate::CancellationToken;
use crate::backend::{Device, Pending};
use crate::checkpoint::Checkpoint;
use crate::data::{Given, Prediction, Preprocessing, Scan, Size, Sizing, Slices, resize_logits};
use crate::engine::Model;
use crate::nets::Purpose;
use crate::workload::Workload;
use lanes::groups;
use slabs::Slabs;
use window::{SlidingWindow, Tile};

/// A model, with the preprocessing that it was trained with.
pub struct Member {
    pub model: Model,
    pub preprocessing: Preprocessing,
    /// The batch size that the model was built for.
    pub batch: usize,
    /// Whether its checkpoint asks for mirrored views.
    pub mirror: bool,
    /// That of its checkpoint.
    pub postprocessing: Postprocessing,
}

/// One slice of one scan.
type SliceOf<'a> = (&'a Slices, usize);

impl Member {
    /// Loads checkpoints that share their classes. Without a `batch`, they share the free memory evenly.
    pub fn load_all(paths: &[PathBuf], device: &Device, batch: Option<usize>) -> Result<Vec<Self>> {
        let mut members: Vec<Self> = Vec::new();
        let share = device.free_bytes()? / (paths.len() as u64 + 1);
        for path in paths {
            let Checkpoint { header, arrays } = Checkpoint::read(path)?;
            let preprocessing = header.preprocessing;
            let meaning = |own: &Preprocessing| {
                let values: Vec<_> = own.classes.foreground.iter().map(|class| class.value).collect();
                (values, own.channel_files.max(1), own.channel_names.clone(), own.grid_channel)
            };
            // Runs on masks that name their classes may have numbered them differently.
            let swaps = |other: &Preprocessing| {
                let (own, other) = (preprocessing.classes.names(), other.classes.names());
                own.iter().any(|(value, name)| {
                    other.iter().any(|(at, same)| {
                        at != value && same.eq_ignore_ascii_case(name) && other.get(value) != Some(name)
                    })
                })
            };
            ensure!(
                members
                    .iter()
                    .all(|other| meaning(&other.preprocessing) == meaning(&preprocessing)
                        && !swaps(&other.preprocessing)),
                "{} and {} differ in their classes or input files, so they cannot form an ensemble",
                paths[0].display(),
                path.display()
            );
            let workload = Workload {
                network: header.network,
                window: preprocessing.window(),
                depth: preprocessing.sizing.depth(),
                purpose: Purpose::Infer,
                device,
                memory: Some(share),
            };
            // A processor gains little from a batch, and pays in full for the empty part of the last one.
            let most = (if device.is_gpu() { 16 } else { 2 } / if workload.depth > 1 { 4 } else { 1 }).max(1usize);
            let batch = batch.map_or_else(|| workload.largest_batch(most), Ok)?.max(1);
            let mut model = workload.blueprint(batch)?.build(0)?;
            model.set_weights(&arrays).with_context(|| format!("cannot use the checkpoint {}", path.display()))?;
            members.push(Self {
                model,
                preprocessing,
                batch,
                mirror: header.mirror,
                postprocessing: header.postprocessing,
            });
        }
        Ok(members)
    }
}

/// Averages the logits of its members.
pub struct Predictor<'a> {
    /// At least one. They share their classes.
    pub members: &'a mut [Member],
    /// Whether to average over mirrored views too.
    pub mirror: bool,
    pub postprocessing: Postprocessing,
    token: CancellationToken,
}

impl<'a> Predictor<'a> {
    /// Predicts as the members were tested: with mirrored views if they all were.
    pub fn new(members: &'a mut [Member]) -> Self {
        Self {
            mirror: members.iter().all(|member| member.mirror),
            postprocessing: Postprocessing::of_ensemble(members.iter().map(|member| member.postprocessing)),
            members,
            token: CancellationToken::default(),
        }
    }

    /// Makes it fail before its next pass once `token` is cancelled.
    pub fn cancelled_by(self, token: &CancellationToken) -> Self {
        Self { token: token.clone(), ..self }
    }

    /// The passes of the network that cover `count` slices of `size`, for each view.
    pub fn windows(size: Size, count: usize, sizing: &Sizing) -> usize {
        let slabs = sizing.volume.map_or(count, |depth| window::spans(count, depth.slices).len());
        slabs * SlidingWindow::new(size, sizing.window(), false).tiles().len()
    }

    /// Predicts scans, each given as every member's slices of it. At most a batch of slices is in memory as logits.
    pub fn predict(&mut self, scans: &[Vec<Slices>], probabilities: bool) -> Result<Vec<Prediction>> {
        self.shared().predict(scans, probabilities)
    }

    /// Predicts one scan, which is refused if it is clearly unlike the training scans.
    pub fn predict_scan(&mut self, scan: &Scan, given: &Given, probabilities: bool) -> Result<Prediction> {
        let views =
            self.members.iter().map(|member| member.preprocessing.checked_slices(scan, given)).collect::<Result<_>>();
        Ok(self.predict(&[sliced_alike(views?)?], probabilities)?.remove(0))
    }

    fn shared(&mut self) -> Shared<'_> {
        let members = self.members.iter_mut().map(|Member { model, preprocessing, batch, .. }| SharedMember {
            model: Mutex::new(model),
            preprocessing,
            batch: *batch,
            token: &self.token,
        });
        Shared {
            members: members.collect(),
            mirror: self.mirror,
            postprocessing: self.postprocessing,
            large: Mutex::new(()),
        }
    }
}

/// A [`Predictor`] that several [`lanes`] use at once.
struct Shared<'a> {
    members: Vec<SharedMember<'a>>,
    mirror: bool,
    postprocessing: Postprocessing,
    /// Held by the lane that has the logits of a large slice in memory.
    large: Mutex<()>,
}

struct SharedMember<'a> {
    model: Mutex<&'a mut Model>,
    preprocessing: &'a Preprocessing,
    batch: usize,
    token: &'a CancellationToken,
}

impl SharedMember<'_> {
    /// The logits of each slice, `[class][y][x]` at the slice's size.
    fn logits(&self, slices: &[SliceOf], mirror: bool) -> Result<Vec<Vec<f32>>> {
        let (window, classes) = (self.preprocessing.window(), self.preprocessing.classes.count());
        let inputs: Vec<_> = slices.par_iter().map(|(scan, index)| scan.get(*index)).collect::<Result<_>>()?;
        let windows: Vec<_> = slices.iter().map(|(scan, _)| SlidingWindow::new(scan.size(), window, mirror)).collect();
        let mut logits: Vec<_> = slices.iter().map(|(scan, _)| vec![0.0; classes * scan.size().pixels()]).collect();
        let tiles: Vec<(usize, Tile)> =
            windows.iter().enumerate().flat_map(|(slice, own)| own.tiles().map(move |tile| (slice, tile))).collect();
        let sample_len = self.preprocessing.channels * window.pixels();
        let mut images = vec![0.0; self.batch.min(tiles.len()) * sample_len];
        for batch in tiles.chunks(self.batch) {
            let samples = images.par_chunks_mut(sample_len).zip(batch);
            samples.for_each(|(sample, &(slice, tile))| {
                sample.fill(0.0);
                windows[slice].cut(tile, &inputs[slice], sample);
            });
            let results = self.start(&images[..batch.len() * sample_len])?.wait()?;
            for (sample, &(slice, tile)) in results.chunks(classes * window.pixels()).zip(batch) {
                windows[slice].blend(tile, sample, &mut logits[slice]);
            }
        }
        Ok(logits)
    }

    /// Holds the model only for as long as it takes to queue a pass.
    fn start(&self, images: &[f32]) -> Result<Pending<Vec<f32>>> {
        let mut model = self.model.lock().unwrap_or_else(PoisonError::into_inner);
        self.token.check()?;
        model.start_logits(images)
    }
}

impl Shared<'_> {
    fn predict(&self, scans: &[Vec<Slices>], probabilities: bool) -> Result<Vec<Prediction>> {
        // Members may see a scan at different sizes. The finest is the one that they are averaged at.
        let finest: Vec<&Slices> =
            scans.iter().flat_map(|views| views.iter().max_by_key(|v| v.size().pixels())).collect();
        let mut predictions: Vec<Prediction> = finest.iter().map(|scan| scan.prediction(probabilities)).collect();
        predictions.iter_mut().for_each(|prediction| prediction.threshold = self.postprocessing.threshold_logit());
        let slices: Vec<(usize, usize)> = finest
            .iter()
            .enumerate()
            .flat_map(|(scan, own)| (0..own.depth_resampling().from).map(move |index| (scan, index)))
            .collect();
        let (classes, share) = (self.members[0].preprocessing.classes.count(), 1.0 / self.members.len() as f32);
        let values = |&(scan, _): &(usize, usize)| classes * finest[scan].size().pixels();
        // Each 3D member's way through the scan that it is at.
        let mut slabs: Vec<Option<(usize, Slabs)>> = self.members.iter().map(|_| None).collect();
        for group in groups(&slices, self.batch(), values) {
            let _alone = (!lanes::is_small(group, values)).then(|| self.large.lock());
            let mut means = vec![Vec::new(); group.len()];
            for (at, member) in self.members.iter().enumerate() {
                let own: Vec<SliceOf> = group.iter().map(|&(scan, index)| (&scans[scan][at], index)).collect();
                let in_3d = |&(scan, index): &(usize, usize)| {
                    slabs[at].take_if(|(last, _)| *last != scan);
                    let start = || (scan, Slabs::new(member, &scans[scan][at], self.mirror));
                    slabs[at].get_or_insert_with(start).1.logits(member, index)
                };
                let logits = match member.preprocessing.sizing.volume {
                    Some(_) => group.iter().map(in_3d).collect::<Result<_>>()?,
                    None => member.logits(&own, self.mirror)?,
                };
                (&mut means, logits, group).into_par_iter().for_each(|(mean, logits, &(scan, _))| {
                    let logits = resize_logits(logits, scans[scan][at].size(), finest[scan].size());
                    if at == 0 {
                        *mean = logits;
                        mean.iter_mut().filter(|_| share < 1.0).for_each(|mean| *mean *= share);
                    } else {
                        mean.iter_mut().zip(logits).for_each(|(mean, logit)| *mean += share * logit);
                    }
                });
            }
            predictions.par_iter_mut().enumerate().for_each(|(scan, prediction)| {
                let own = group.iter().zip(&means).filter(|((owner, _), _)| *owner == scan);
                own.for_each(|(&(_, index), mean)| prediction.set_slice(index, mean));
            });
        }
        predictions.par_iter_mut().for_each(|prediction| self.postprocessing.remove_components(&mut prediction.mask));
        Ok(predictions)
    }

    fn batch(&self) -> usize {
        self.members.iter().map(|member| member.batch).max().unwrap_or(1)
    }
}

/// A scan's slices for each member, if their logits can be averaged slice by slice.
fn sliced_alike(views: Vec<Slices>) -> Result<Vec<Slices>> {
    let alike = views.iter().all(|view| view.is_cut_as(&views[0]));
    ensure!(alike, "the models of the ensemble slice it in different planes; train them with the same --plane");
    Ok(views)
}

/// The memory for predicting a slice of `size`: its input and its logits, and in an ensemble their mean too. A 3D
/// network holds those of a whole slab.
fn slice_bytes(size: Size, preprocessing: &Preprocessing, members: usize) -> usize {
    let (classes, slab) = (preprocessing.classes.count(), preprocessing.sizing.volume.map_or(0, |depth| depth.slices));
    let held = members * slab * (preprocessing.channels + classes);
    size.pixels() * (preprocessing.channels + members.min(2) * classes + held) * size_of::<f32>()
}
