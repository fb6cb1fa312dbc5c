//! What was understood of a dataset, as text and as JSON.

use std::fmt;
use std::path::PathBuf;

use serde::Serialize;

use crate::data::batches::Preprocessing;
use crate::data::cases::{LeftOut, Subset};
use crate::data::dataset::{Caveats, Dataset, Split, defaults};
use crate::data::voxels::{Label, Modality, Normalization, median};
use crate::messages::counted;

/// How many lines a list gets in the text. The JSON has them all.
const LISTED: usize = 10;

/// Prints as a few aligned lines, and serializes as `d2hu inspect --json` does.
#[derive(Serialize)]
pub struct Summary {
    folder: String,
    layout: String,
    cases: usize,
    volumes: usize,
    shape: Spread<usize>,
    spacing: Option<Spread<f64>>,
    /// The lowest value, and the lowest and highest of the cases' maxima.
    intensity: [f32; 3],
    modality: Vec<Modality>,
    classes: Vec<ClassSummary>,
    edge_values: usize,
    empty_masks: usize,
    split: SplitSummary,
    preprocessing: Preprocessing,
    reasons: Reasons,
    left_out: Vec<LeftOut>,
    pairs: Vec<PairSummary>,
}

/// Along x, y and z.
#[derive(Serialize)]
struct Spread<T> {
    min: [T; 3],
    median: [T; 3],
    max: [T; 3],
}

impl<T: fmt::Display + PartialEq> Spread<T> {
    fn of(values: &[[f64; 3]], convert: fn(f64) -> T) -> Option<Self> {
        let each = |pick: &dyn Fn(Vec<f64>) -> Option<f64>| {
            let [x, y, z] = [0, 1, 2].map(|axis| pick(values.iter().map(|value| value[axis]).collect()).map(convert));
            Some([x?, y?, z?])
        };
        let (min, max) =
            (each(&|all| all.into_iter().reduce(f64::min))?, each(&|all| all.into_iter().reduce(f64::max))?);
        Some(Self { min, median: each(&median)?, max })
    }

    fn describe(&self, axes: usize) -> String {
        let show = |values: &[T; 3]| values[..axes].iter().map(T::to_string).collect::<Vec<_>>().join("x");
        match self.min[..axes] == self.max[..axes] {
            true => show(&self.min),
            false => format!("{} to {}, median {}", show(&self.min), show(&self.max), show(&self.median)),
        }
    }
}

#[derive(Serialize)]
struct ClassSummary {
    value: Label,
    name: String,
    pixels: u64,
    share: f64,
    cases: usize,
}

#[derive(Serialize)]
struct SplitSummary {
    train: usize,
    val: usize,
    test: usize,
    given: bool,
    /// How many sets of cases there are that share neither a patient nor an image.
    groups: usize,
    /// The test cases that are nearly equal to a training case, or may be of its patient.
    near_training: Vec<String>,
    #[serde(flatten)]
    caveats: Caveats,
}

#[derive(Serialize)]
struct Reasons {
    fit: String,
    plane: Option<&'static str>,
    modality: &'static str,
    mirror: String,
}

#[derive(Serialize)]
struct PairSummary {
    name: String,
    image: String,
    masks: Vec<String>,
    shape: [usize; 3],
    spacing: Option<[f64; 3]>,
    range: [f32; 2],
    group: Option<String>,
    split: Option<Subset>,
}

impl Summary {
    /// Says that the split was given, if it came from a file of the user's.
    #[must_use]
    pub fn split_from_file(mut self, from_file: bool) -> Self {
        self.split.given |= from_file;
        self
    }

    pub fn new(dataset: &Dataset, split: &Split, preprocessing: &Preprocessing) -> Self {
        let (contents, cases) = (&*dataset.0, dataset.cases());
        let voxels: usize = cases.iter().map(|case| case.grid.voxels()).sum();
        let mut totals = [(0, 0); 256];
        for extent in contents.prepared.iter().flat_map(|case| &case.extents) {
            let (pixels, cases) = &mut totals[usize::from(extent.class)];
            (*pixels, *cases) = (*pixels + extent.pixels, *cases + 1);
        }
        let classes =
            contents.classes.foreground.iter().zip(&totals[1..]).map(|(class, &(pixels, cases))| ClassSummary {
                value: class.value,
                name: class.name.clone(),
                pixels,
                share: pixels as f64 / voxels as f64,
                cases,
            });
        let shown = |path: &PathBuf| path.strip_prefix(&contents.folder).unwrap_or(path).display().to_string();
        let pairs = cases.iter().zip(&contents.layout.pairs).enumerate().map(|(index, (case, own))| PairSummary {
            name: case.name.clone(),
            image: shown(&case.image.paths[0]),
            masks: case.masks.iter().map(shown).collect(),
            shape: case.grid.shape,
            spacing: case.grid.spacing,
            range: dataset.prepared(index).intensities.range,
            group: own.group.clone().or(own.likely_group.clone()),
            split: split.subset_of(index),
        });
        let (mut pairs, units): (Vec<PairSummary>, _) = (pairs.collect(), dataset.units());
        // Cases that only their content ties together go by the name of the first.
        for unit in units.iter().filter(|unit| unit.len() > 1) {
            unit.iter().for_each(|&case| _ = pairs[case].group.get_or_insert_with(|| cases[unit[0]].name.clone()));
        }
        let extreme = |end: usize, pick: fn(f32, f32) -> f32| {
            pairs.iter().map(|pair| pair.range[end]).reduce(pick).unwrap_or(0.0)
        };
        let shapes: Vec<_> = cases.iter().map(|case| case.grid.shape.map(|side| side as f64)).collect();
        let spacings: Vec<_> = cases.iter().filter_map(|case| case.grid.spacing).collect();
        let (modality, modality_reason) = dataset.modalities();
        let [train, val, test] = Subset::ALL.map(|subset| split.cases(subset).len());
        let caveats = dataset.caveats(split);
        let near_training = caveats.near_training.iter().map(|&case| cases[case].name.clone()).collect();
        Self {
            folder: contents.folder.display().to_string(),
            layout: contents.layout.description.clone(),
            cases: cases.len(),
            volumes: cases.iter().filter(|case| case.grid.is_volume()).count(),
            shape: Spread::of(&shapes, |side| side as usize).expect("a dataset has cases"),
            spacing: Spread::of(&spacings, |step| (step * 1e4).round() / 1e4),
            intensity: [extreme(0, f32::min), extreme(1, f32::min), extreme(1, f32::max)],
            modality,
            classes: classes.collect(),
            edge_values: contents.truths.rule.edge_values,
            empty_masks: contents.prepared.iter().filter(|case| case.extents.is_empty()).count(),
            split: SplitSummary {
                train,
                val,
                test,
                given: dataset.has_own_split(),
                groups: units.len(),
                near_training,
                caveats,
            },
            preprocessing: preprocessing.clone(),
            reasons: Reasons {
                fit: contents.sizing.1.clone(),
                plane: contents.truths.plane.map(|(_, reason)| reason),
                modality: modality_reason,
                mirror: defaults::mirror(&contents.options, &contents.classes, &contents.prepared).1,
            },
            left_out: dataset.left_out().to_vec(),
            pairs,
        }
    }

    fn case_lines(&self) -> Vec<String> {
        let kind = match self.volumes {
            0 => "pictures".into(),
            volumes if volumes == self.cases => "volumes".into(),
            volumes => format!("cases, {volumes} of them volumes"),
        };
        let example = &self.pairs[0];
        let more = match example.masks.len() {
            1 => String::new(),
            masks => format!(" and {} more", masks - 1),
        };
        vec![
            format!("{} {kind}, {}", self.cases, self.layout),
            format!("such as {} with {}{more}", example.image, example.masks[0]),
        ]
    }

    fn class_lines(&self) -> Vec<String> {
        let line = |class: &ClassSummary| {
            let ClassSummary { value, name, pixels, share, cases } = class;
            let name = if *name == value.to_string() { String::new() } else { format!(" {name}") };
            format!("{value}{name}: {pixels} pixels ({:.2}%) in {cases} cases", 100.0 * share)
        };
        let mut lines: Vec<String> = self.classes.iter().map(line).collect();
        if self.edge_values > 0 {
            lines
                .push(format!("{} other values are soft edges or noise, and join the nearest class", self.edge_values));
        }
        if self.empty_masks > 0 {
            lines.push(format!("the mask is empty in {} of the cases", self.empty_masks));
        }
        if let [ClassSummary { share: 0.5.., value, .. }] = &self.classes[..] {
            let background = self.preprocessing.classes.background;
            lines.push(format!("{value} covers most of the images; --foreground {background} would pick the rest"));
        }
        lines
    }

    fn split_lines(&self) -> Vec<String> {
        let SplitSummary { train, val, test, given, groups, caveats, .. } = &self.split;
        let mut sides =
            format!("{train} train, {val} val, {test} test, {}", if *given { "as given" } else { "at random" });
        if *groups < self.cases {
            sides += &format!(", in {} of one patient or nearly equal images", counted(*groups, "group"));
        }
        [sides].into_iter().chain(caveats.notes.iter().cloned()).collect()
    }

    /// What the scans are taken for, and how each channel is therefore normalized.
    fn modality_lines(&self) -> Vec<String> {
        let mut kinds = Vec::from_iter(self.modality.iter().map(|modality| match modality {
            Modality::Ct => "CT",
            Modality::Mri if self.modality.contains(&Modality::Ct) => "PET or MRI",
            Modality::Mri if self.reasons.modality != defaults::RANGES_DIFFER => "MRI",
            _ => "pictures",
        }));
        let mut rules = Vec::from_iter(self.preprocessing.normalization.iter().map(|rule| match rule {
            Normalization::PerScan => "each scan is normalized by its own mean and standard deviation".into(),
            Normalization::Fixed { mean, std, window } => {
                let clipped = window.map(|[low, high]| format!("windowed from {low} to {high}, and "));
                format!("{}normalized by mean {mean:.2} and standard deviation {std:.2}", clipped.unwrap_or_default())
            }
        }));
        kinds.dedup();
        let names = &self.preprocessing.channel_names;
        if rules.iter().all(|rule| *rule == rules[0]) {
            rules.truncate(1);
        } else {
            let name = |channel: usize| names.get(channel).cloned().unwrap_or(format!("channel {channel}"));
            rules.iter_mut().enumerate().for_each(|(channel, rule)| *rule = format!("{}: {rule}", name(channel)));
        }
        [format!("{} ({})", kinds.join(" and "), self.reasons.modality)].into_iter().chain(rules).collect()
    }

    fn input_lines(&self) -> Vec<String> {
        let Preprocessing { sizing, mirror, .. } = &self.preprocessing;
        let plane =
            self.preprocessing.plane.zip(self.reasons.plane).map(|(plane, why)| format!("{plane} slices ({why})"));
        let lines = [
            format!("{sizing} ({})", self.reasons.fit),
            format!("mirroring {} ({})", if *mirror { "on" } else { "off" }, self.reasons.mirror),
        ];
        plane.into_iter().chain(lines).collect()
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let axes = if self.volumes > 0 { 3 } else { 2 };
        let [lowest, lowest_top, highest] = self.intensity;
        let tops =
            if highest > 2.0 * lowest_top { format!(" (the lowest maximum is {lowest_top})") } else { String::new() };
        let channels = self.preprocessing.channels;
        let values = format!("{lowest} to {highest}{tops}, {channels} channel{}", if channels == 1 { "" } else { "s" });
        let mut left_out: Vec<String> = self.left_out.iter().take(LISTED).map(LeftOut::to_string).collect();
        if self.left_out.len() > LISTED {
            left_out.push(format!("and {} more, which `d2hu inspect --json` lists", self.left_out.len() - LISTED));
        }
        let sections = [
            ("data", vec![self.folder.clone()]),
            ("cases", self.case_lines()),
            ("left out", left_out),
            ("size", vec![self.shape.describe(axes)]),
            ("spacing", self.spacing.iter().map(|spacing| format!("{} mm", spacing.describe(axes))).collect()),
            ("values", vec![values]),
            (
                "channels",
                Vec::from_iter(Some(self.preprocessing.channel_names.join(", ")).filter(|names| !names.is_empty())),
            ),
            ("modality", self.modality_lines()),
            ("classes", self.class_lines()),
            ("split", self.split_lines()),
            ("input", self.input_lines()),
        ];
        let lines = sections.iter().flat_map(|(heading, lines)| {
            lines.iter().enumerate().map(move |(at, line)| format!("{:<10} {line}", if at == 0 { heading } else { "" }))
        });
        // A file name must not be able to steer the terminal.
        let lines: Vec<String> = lines.map(|line| line.replace(char::is_control, "?")).collect();
        f.write_str(&lines.join("\n"))
    }
}
