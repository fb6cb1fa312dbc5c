//! Scores a predictor on some cases of a dataset, each on its own grid.

use anyhow::{Context, Result, ensure};
use indicatif::HumanBytes;
use rayon::prelude::*;

use super::{Predictor, Scoring, Test, gallery, lanes, slice_bytes, sliced_alike};
use crate::backend::{Device, DeviceChoice};
use crate::data::{Dataset, Given, Mask, Prediction, Preprocessing, Slices};
use crate::metrics::{self, CaseScores, Evaluation, Overlap};
use crate::report::{Example, picture};

/// What scoring holds of a voxel: the prediction, the truth, a turned or masked copy, and its share of the surfaces.
const BYTES_PER_VOXEL: usize = 6;

/// Refuses `cases` if one of them could not be validated or tested in main memory, which is best known before training.
/// `members` is 1, or the size of the ensemble. `reserved` is what will be taken besides, such as a model on the CPU.
pub fn check_scoring_memory(
    dataset: &Dataset,
    cases: &[usize],
    preprocessing: &Preprocessing,
    members: usize,
    reserved: u64,
) -> Result<()> {
    let need = |&case: &usize| {
        let (slices, own) = (dataset.slices(case, preprocessing)?, &dataset.cases()[case]);
        Ok((slice_bytes(slices.size(), preprocessing, members) + BYTES_PER_VOXEL * own.grid.voxels(), own))
    };
    let largest = cases.iter().map(need).collect::<Result<Vec<_>>>()?.into_iter().max_by_key(|own| own.0);
    let Some((needed, case)) = largest else { return Ok(()) };
    let free = Device::open(DeviceChoice::Cpu)?.free_bytes()?.saturating_sub(reserved);
    ensure!(
        needed as u64 <= free,
        "scoring {} would need {} of memory, and {} will be free; cut it into parts, choose fewer classes with \
         --foreground, or predict it smaller with --downsample or --fit resize",
        case.image.path().display(),
        HumanBytes(needed as u64),
        HumanBytes(free)
    );
    Ok(())
}

impl Predictor<'_> {
    /// The mean Dice of [`Predictor::score`], without the cost of the other metrics.
    pub fn dice(&mut self, dataset: &Dataset, cases: &[usize]) -> Result<Option<f64>> {
        let count = |_, found: Prediction, truth: Mask| {
            Ok(Overlap::count(&found.mask.classes, &truth.classes, dataset.classes().count()))
        };
        Ok(metrics::mean(self.each(dataset, cases, None, false, count)?.iter().flatten().filter_map(Overlap::dice)))
    }

    /// Every metric of each of `cases`.
    pub fn score(&mut self, dataset: &Dataset, cases: &[usize]) -> Result<Vec<CaseScores>> {
        let mut test = Test::new(dataset, cases, dataset.classes(), &Scoring::default())?;
        test.run(self, cases).map(|()| test.into_scores())
    }

    /// A [`Test`] that writes nothing. All comes from the cache, so the dataset's files may be gone.
    pub fn assess(&mut self, dataset: &Dataset, cases: &[usize]) -> Result<(Evaluation, Vec<Example>)> {
        let mut test = Test::new(dataset, cases, dataset.classes(), &Scoring::default())?;
        test.run(self, cases).and_then(|()| test.finish())
    }

    /// A PNG of each case's fullest slice, with the truth and the prediction drawn on it.
    pub fn pictures(&mut self, dataset: &Dataset, cases: &[usize]) -> Result<Vec<Vec<u8>>> {
        self.each(dataset, cases, None, false, |case, found, truth| {
            let masks = [&truth, &found.mask];
            picture::png(&dataset.sections(case, &masks, &masks, gallery::SIDE, 1)?, dataset.classes())
        })
    }

    /// Applies `measure` to each case's index, prediction and truth. With `given`, scans are read from their files and
    /// checked against what the models were trained on.
    pub(super) fn each<T: Send>(
        &mut self,
        dataset: &Dataset,
        cases: &[usize],
        given: Option<&Given>,
        probabilities: bool,
        measure: impl Fn(usize, Prediction, Mask) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let (shared, voxels) = (self.shared(), |&case: &usize| dataset.cases()[case].grid.voxels());
        let views = |&case: &usize| {
            let image = &dataset.cases()[case].image;
            let scan = given.map(|_| image.read()).transpose()?;
            let slices = |preprocessing: &Preprocessing| match scan.as_ref().zip(given) {
                Some((scan, given)) => {
                    preprocessing.checked_slices(scan, given).with_context(|| image.path().display().to_string())
                }
                None => dataset.slices(case, preprocessing),
            };
            sliced_alike(shared.members.iter().map(|member| slices(member.preprocessing)).collect::<Result<_>>()?)
        };
        let measured = lanes::each_group(cases, shared.batch(), voxels, |group| {
            let scans: Vec<Vec<Slices>> = group.par_iter().map(views).collect::<Result<_>>()?;
            let pairs = group.par_iter().zip(shared.predict(&scans, probabilities)?);
            pairs.map(|(&case, found)| measure(case, found, dataset.truth(case)?)).collect::<Result<Vec<T>>>()
        });
        Ok(measured?.into_iter().flatten().collect())
    }
}
