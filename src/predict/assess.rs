//! Scores a predictor on some cases of a dataset, each on its own grid.

use anyhow::{Result, ensure};
use indicatif::HumanBytes;
use rayon::prelude::*;

use super::{Predictor, lanes, overlay, slice_bytes, sliced_alike};
use crate::backend::{Device, DeviceChoice};
use crate::data::{Classes, Dataset, Mask, Preprocessing, Size, Slices};
use crate::metrics::{self, CaseScores, ClassName, DEFAULT_TOLERANCE, Evaluation, Lattice, Overlap};
use crate::report::{Example, PREDICTION_COLOUR, TRUTH_COLOUR};

/// The longer side of an example's picture.
const EXAMPLE_SIDE: usize = 384;
/// Up to this many cases each keep their [`Outlines`]. Among more, predicting three again costs little.
const MOST_OUTLINES: usize = 128;
/// What scoring holds of a voxel: the prediction, the truth, a turned or masked copy, and its share of the surfaces.
const BYTES_PER_VOXEL: usize = 6;

/// The truth and the prediction in a case's fullest slice, at the size of an example's picture.
struct Outlines {
    case: usize,
    slice: usize,
    size: Size,
    classes: [Vec<u8>; 2],
}

impl Outlines {
    fn of(dataset: &Dataset, case: usize, found: &Mask, truth: &Mask) -> Self {
        let (slice, own, classes) = dataset.fullest_slice(case, [truth, found]);
        let side = |side: usize| (side * EXAMPLE_SIDE).div_ceil(own.width.max(own.height));
        let size = Size { width: side(own.width), height: side(own.height) };
        Self { case, slice, size, classes: classes.map(|classes| overlay::resized_classes(&classes, own, size)) }
    }

    fn png(&self, dataset: &Dataset) -> Result<Vec<u8>> {
        let [truth, found] = &self.classes;
        let layers: [overlay::Layer; 2] = [(truth, &|_| TRUTH_COLOUR), (found, &|_| PREDICTION_COLOUR)];
        overlay::outlined_png(&dataset.picture(self.case, self.slice)?, self.size, &layers)
    }
}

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

fn scores_in(dataset: &Dataset, case: usize, found: &Mask, truth: &Mask) -> CaseScores {
    case_scores(&dataset.cases()[case].name, found, truth, dataset.classes().count(), DEFAULT_TOLERANCE)
}

impl Predictor<'_> {
    /// The mean Dice of [`Predictor::score`], without the cost of the distances.
    pub fn dice(&mut self, dataset: &Dataset, cases: &[usize]) -> Result<Option<f64>> {
        let classes = dataset.classes().count();
        let overlaps =
            self.each(dataset, cases, |_, found, truth| Ok(Overlap::count(&found.classes, &truth.classes, classes)))?;
        Ok(metrics::mean(overlaps.iter().flatten().filter_map(Overlap::dice)))
    }

    /// Every metric of each of `cases`.
    pub fn score(&mut self, dataset: &Dataset, cases: &[usize]) -> Result<Vec<CaseScores>> {
        self.each(dataset, cases, |case, found, truth| Ok(scores_in(dataset, case, found, truth)))
    }

    /// The summary of [`Predictor::score`], and pictures of the best, the median and the worst case. All comes from the
    /// cache, so the dataset's files may be gone.
    pub fn assess(&mut self, dataset: &Dataset, cases: &[usize]) -> Result<(Evaluation, Vec<Example>)> {
        let measured = self.each(dataset, cases, |case, found, truth| {
            let outlines = (cases.len() <= MOST_OUTLINES).then(|| Outlines::of(dataset, case, found, truth));
            Ok((scores_in(dataset, case, found, truth), outlines))
        });
        let (scores, outlines): (Vec<_>, Vec<_>) = measured?.into_iter().unzip();
        let mut ranked: Vec<_> =
            cases.iter().zip(&scores).filter_map(|(&case, own)| Some((case, own.dice()?))).collect();
        ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
        let mut places = vec![("Best", 0), ("Median", ranked.len() / 2), ("Worst", ranked.len().saturating_sub(1))];
        places.retain(|&(rank, _)| ranked.len() > ["Best", "Worst"].iter().position(|end| *end == rank).unwrap_or(2));
        let shown: Vec<usize> = places.iter().map(|&(_, place)| ranked[place].0).collect();
        let kept = |&case: &usize| outlines.iter().flatten().find(|own| own.case == case).map(|own| own.png(dataset));
        let pictures =
            shown.iter().map(kept).collect::<Option<_>>().unwrap_or_else(|| self.pictures(dataset, &shown))?;
        let examples = places.into_iter().zip(pictures).map(|((rank, place), png)| {
            let (case, dice) = ranked[place];
            Example { rank, name: dataset.cases()[case].name.clone(), dice, png }
        });
        Ok((Evaluation::new(&scores, &class_names(dataset.classes()), DEFAULT_TOLERANCE), examples.collect()))
    }

    /// A PNG of each case's fullest slice, with the truth and the prediction outlined.
    pub fn pictures(&mut self, dataset: &Dataset, cases: &[usize]) -> Result<Vec<Vec<u8>>> {
        self.each(dataset, cases, |case, found, truth| Outlines::of(dataset, case, found, truth).png(dataset))
    }

    /// Applies `measure` to each case's index, prediction and truth.
    fn each<T: Send>(
        &mut self,
        dataset: &Dataset,
        cases: &[usize],
        measure: impl Fn(usize, &Mask, &Mask) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let (shared, voxels) = (self.shared(), |&case: &usize| dataset.cases()[case].grid.voxels());
        let views = |&case: &usize| {
            sliced_alike(
                shared
                    .members
                    .iter()
                    .map(|member| dataset.slices(case, member.preprocessing))
                    .collect::<Result<_>>()?,
            )
        };
        let measured = lanes::each_group(cases, shared.batch(), voxels, |group| {
            let scans: Vec<Vec<Slices>> = group.iter().map(views).collect::<Result<_>>()?;
            let pairs = group.par_iter().zip(shared.predict(&scans, false)?);
            pairs.map(|(&case, found)| measure(case, &found.mask, &dataset.truth(case)?)).collect::<Result<Vec<T>>>()
        });
        Ok(measured?.into_iter().flatten().collect())
    }
}

/// Scores a mask that lies on the grid of `truth`.
pub fn case_scores(name: &str, predicted: &Mask, truth: &Mask, classes: usize, tolerance: f64) -> CaseScores {
    let (predicted, truth) = (predicted.evened(), truth.evened());
    let ([width, height, depth], [dx, dy, dz]) = (truth.grid.shape, truth.grid.spacing.unwrap_or([1.0; 3]));
    let lattice = Lattice { shape: [depth, height, width], spacing: [dz, dy, dx] };
    CaseScores {
        name: name.to_owned(),
        unit: if truth.grid.spacing.is_some() { "mm" } else { "px" },
        classes: metrics::score(&predicted.classes, &truth.classes, lattice, classes, tolerance),
    }
}

/// How scores name the foreground classes.
pub fn class_names(classes: &Classes) -> Vec<ClassName> {
    let name =
        |class: &crate::data::Class| ClassName { value: serde_json::json!(class.value), name: class.name.clone() };
    classes.foreground.iter().map(name).collect()
}
