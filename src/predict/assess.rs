//! Scores a predictor on some cases of a dataset, each on its own grid.

use anyhow::Result;
use rayon::prelude::*;

use super::{Predictor, lanes, overlay};
use crate::data::{Classes, Dataset, Mask, Slices};
use crate::metrics::{self, CaseScores, ClassName, DEFAULT_TOLERANCE, Evaluation, Lattice, Overlap};
use crate::report::{Example, PREDICTION_COLOUR, TRUTH_COLOUR};

/// The longer side of an example's picture.
const EXAMPLE_SIDE: u32 = 384;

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
        self.each(dataset, cases, |case, found, truth| {
            Ok(case_scores(&dataset.cases()[case].name, found, truth, dataset.classes().count(), DEFAULT_TOLERANCE))
        })
    }

    /// The summary of [`Predictor::score`], and pictures of the best, the median and the worst case.
    pub fn assess(&mut self, dataset: &Dataset, cases: &[usize]) -> Result<(Evaluation, Vec<Example>)> {
        let scores = self.score(dataset, cases)?;
        let mut ranked: Vec<_> =
            cases.iter().zip(&scores).filter_map(|(&case, own)| Some((case, own.dice()?))).collect();
        ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
        let mut places = vec![("Best", 0), ("Median", ranked.len() / 2), ("Worst", ranked.len().saturating_sub(1))];
        places.retain(|&(rank, _)| ranked.len() > ["Best", "Worst"].iter().position(|end| *end == rank).unwrap_or(2));
        let shown: Vec<usize> = places.iter().map(|&(_, place)| ranked[place].0).collect();
        let pictures = self.pictures(dataset, &shown)?;
        let examples = places.into_iter().zip(pictures).map(|((rank, place), png)| {
            let (case, dice) = ranked[place];
            Example { rank, name: dataset.cases()[case].name.clone(), dice, png }
        });
        Ok((Evaluation::new(&scores, &class_names(dataset.classes()), DEFAULT_TOLERANCE), examples.collect()))
    }

    /// A PNG of each case's fullest slice, with the truth and the prediction outlined.
    pub fn pictures(&mut self, dataset: &Dataset, cases: &[usize]) -> Result<Vec<Vec<u8>>> {
        self.each(dataset, cases, |case, found, truth| {
            let slice = if truth.classes.iter().all(|&class| class == 0) { found } else { truth }.fullest_slice();
            let layers: [overlay::Layer; 2] = [(truth, &|_| TRUTH_COLOUR), (found, &|_| PREDICTION_COLOUR)];
            overlay::outlined_png(&dataset.cases()[case].image.read()?, slice, Some(EXAMPLE_SIDE), &layers)
        })
    }

    /// Applies `measure` to each case's index, prediction and truth.
    fn each<T: Send>(
        &mut self,
        dataset: &Dataset,
        cases: &[usize],
        measure: impl Fn(usize, &Mask, &Mask) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let (shared, voxels) = (self.shared(), |&case: &usize| dataset.cases()[case].grid.voxels());
        let views =
            |&case: &usize| shared.members.iter().map(|member| dataset.slices(case, member.preprocessing)).collect();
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
