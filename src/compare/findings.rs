//! What the finished runs show: their scores, what each network costs, and its predictions.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use serde_json::Value;

use super::Entrant;
use super::scores::{Figure, METRICS, Patients, RunScores, Sample};
use super::study::Study;
use crate::checkpoint::BEST;
use crate::data::Size;
use crate::engine::Footprint;
use crate::metrics::{ClassName, mean};
use crate::nets::Purpose;
use crate::predict::{Member, Predictor};
use crate::stopwatch::Stopwatch;
use crate::train::folder::{CONFIG, TEST};
use crate::train::{Job, Options};
use crate::workload::Workload;

/// Inference is timed this often, or as often as it starts within `PATIENCE`.
const REPEATS: usize = 15;
const PATIENCE: Duration = Duration::from_secs(5);
/// The cases that are shown, each with its place from the highest Dice to the lowest. With few cases the first win.
const RANKS: [(&str, f64); 5] =
    [("Best", 0.0), ("Worst", 1.0), ("Median", 0.5), ("Upper quartile", 0.25), ("Lower quartile", 0.75)];

/// Every list here has the networks in the study's order.
pub struct Findings {
    /// The scores over all classes, and then of each class if there are several.
    pub sections: Vec<Section>,
    pub classes: Vec<ClassName>,
    pub costs: Vec<Cost>,
    /// Each run's settings, by network and seed.
    pub settings: Vec<Vec<Options>>,
    pub gallery: Vec<Strip>,
    /// Of distances.
    pub unit: String,
    /// Among the test cases.
    pub patients: usize,
}

pub struct Section {
    pub class: Option<String>,
    /// For each network, each of [`METRICS`].
    pub figures: Vec<Vec<Figure>>,
}

/// Of predicting one input.
pub struct Cost {
    pub window: Size,
    pub parameters: usize,
    pub gflop: f64,
    pub ms: f64,
}

/// One test case as each network's first run sees it.
pub struct Strip {
    pub rank: &'static str,
    pub name: String,
    pub views: Vec<View>,
    case: usize,
}

pub struct View {
    pub network: &'static str,
    pub dice: Option<f64>,
    pub png: Vec<u8>,
}

impl Findings {
    pub fn gather(study: &Study) -> Result<Self> {
        let (scores, settings) =
            (of_each_run(study, TEST, RunScores::read)?, of_each_run(study, CONFIG, Options::read)?);
        let (cases, is_tested) = (study.dataset().cases(), |case: &usize| study.split.test.binary_search(case).is_ok());
        let names = |unit: Vec<usize>| unit.into_iter().filter(is_tested).map(|case| &*cases[case].name).collect();
        let mut groups: Vec<Vec<&str>> = study.dataset().units().into_iter().map(names).collect();
        groups.retain(|group| !group.is_empty());
        let patients = Patients::new(groups);

        let classes = ClassName::all(study.dataset().classes());
        let mut sections = vec![Section { class: None, figures: figures(&scores, None, &patients)? }];
        for class in classes.iter().filter(|_| classes.len() > 1) {
            let figures = figures(&scores, Some(&class.value), &patients)?;
            sections.push(Section { class: Some(class.name.clone()), figures });
        }

        let (mut gallery, mut costs) = (empty_gallery(study, &scores), Vec::new());
        for ((entrant, job), runs) in study.entrants.iter().zip(&scores) {
            job.group.token().check()?;
            log::info!("timing {}, and drawing its predictions", entrant.title());
            let workload = draw(study, *entrant, job, &runs[0], &mut gallery)?;
            let mut stopwatch = Stopwatch::new(workload, 1)?;
            let Footprint { parameters, gflop, .. } = stopwatch.model.blueprint().footprint();
            costs.push(Cost {
                window: workload.window,
                parameters,
                gflop,
                ms: 1e3 * stopwatch.median(REPEATS, PATIENCE)?,
            });
        }
        Ok(Self {
            sections,
            classes,
            costs,
            settings,
            gallery,
            unit: scores[0][0].unit.clone(),
            patients: patients.count,
        })
    }
}

/// Reads the file `name` of each network and seed.
fn of_each_run<T>(study: &Study, name: &str, read: fn(&std::path::Path) -> Result<T>) -> Result<Vec<Vec<T>>> {
    let seeds = |entrant| study.seeds.clone().map(|seed| read(&study.run_folder(entrant, seed).join(name))).collect();
    study.entrants.iter().map(|(entrant, _)| seeds(*entrant)).collect()
}

fn figures(scores: &[Vec<RunScores>], class: Option<&Value>, patients: &Patients) -> Result<Vec<Vec<Figure>>> {
    let mut figures = vec![Vec::new(); scores.len()];
    for metric in METRICS {
        let samples = scores.iter().map(|runs| Sample::new(runs, class, metric, patients));
        let samples: Vec<Sample> = samples.collect::<Result<_>>()?;
        for (index, sample) in samples.iter().enumerate() {
            figures[index].push(sample.figure((index > 0).then_some(&samples[0])));
        }
    }
    Ok(figures)
}

/// Chooses cases by their Dice over all the networks, so that the choice favours none.
fn empty_gallery(study: &Study, scores: &[Vec<RunScores>]) -> Vec<Strip> {
    let mut dice = BTreeMap::<&str, Vec<f64>>::new();
    // Only a true structure has a RAVD, and only with one is the same slice shown for every network.
    for own in scores.iter().flat_map(|runs| &runs[0].cases).filter(|own| own.metrics.ravd.is_some()) {
        dice.entry(&own.name).or_default().extend(own.metrics.dice);
    }
    let cases = study.dataset().cases();
    let scored = |&case: &usize| Some((case, mean(dice.remove(&*cases[case].name)?)?));
    let mut ranked: Vec<(usize, f64)> = study.split.test.iter().filter_map(scored).collect();
    ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
    let mut places = BTreeMap::new();
    for (rank, share) in RANKS.into_iter().take(ranked.len()) {
        places.entry((share * (ranked.len() - 1) as f64).round() as usize).or_insert(rank);
    }
    let strip = |(place, rank): (usize, &'static str)| {
        let case = ranked[place].0;
        Strip { rank, name: cases[case].name.clone(), views: Vec::new(), case }
    };
    places.into_iter().map(strip).collect()
}

/// Adds the predictions of a network's first run to `gallery`, and returns the work that one input of it is.
fn draw<'a>(
    study: &Study,
    entrant: Entrant,
    job: &'a Job,
    scores: &RunScores,
    gallery: &mut [Strip],
) -> Result<Workload<'a>> {
    let best = study.run_folder(entrant, study.seeds.start).join(BEST);
    let members = &mut Member::load_all(&[best], &job.device, Some(1))?;
    let shown: Vec<usize> = gallery.iter().map(|strip| strip.case).collect();
    let pictures = Predictor::new(members).cancelled_by(job.group.token()).pictures(&job.dataset, &shown)?;
    for (strip, png) in gallery.iter_mut().zip(pictures) {
        let dice = mean(scores.cases.iter().filter(|own| own.name == strip.name).filter_map(|own| own.metrics.dice));
        strip.views.push(View { network: entrant.title(), dice, png });
    }
    let preprocessing = &members[0].preprocessing;
    Ok(Workload { purpose: Purpose::Infer, ..job.config.workload(preprocessing, &job.device) })
}
