//! The rule that turns mask values into classes. It is decided once, over a whole set of masks.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::census::{Census, Tallies, is_two_level};
use super::instances;
use super::legend::Legend;
use super::levels::{class_on_edge, find_levels, too_many};
use super::options::{LabelMode, LabelOptions};
use super::runs::{RawMask, Run, rows, spans};
use crate::backend::IGNORED;
use crate::data::formats::Wanted;
use crate::data::refusal::ask;
use crate::data::voxels::{Class, Classes, Grid, Label, MAX_CLASSES, Mask, Names};

/// How far a blend of two classes looks for them, in pixels.
const BLEND_REACH: usize = 2;

/// Colours that most people can tell apart, for classes that bring none.
const COLOURS: [[u8; 3]; 8] = [
    [0, 200, 130],
    [230, 159, 0],
    [86, 180, 233],
    [213, 94, 0],
    [204, 121, 167],
    [240, 228, 66],
    [0, 114, 178],
    [150, 90, 255],
];

/// Turns the values of mask files into classes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LabelRule {
    pub classes: Classes,
    /// How many values were taken for soft edges or compression noise.
    pub edge_values: usize,
    #[serde(skip)]
    pub(crate) question: Option<String>,
    mode: Option<LabelMode>,
    /// The values that were really meant, each with its class.
    levels: BTreeMap<Label, u8>,
    ignore: Vec<Label>,
    /// `--classes`. The other layers of a mask must leave no holes in these.
    wanted: Vec<String>,
    /// What 1 or 65535 stands for in a mask that holds only that and 0.
    full_scale: Option<Label>,
    legend: Legend,
}

impl LabelRule {
    /// Fails with a question if the values may number instances, are parts of regions, or hide a class. Call it before a new run or a
    /// scoring: a run that has begun is not asked.
    pub fn confirm(&self) -> Result<()> {
        ask(self.question.as_deref())
    }

    /// Reads one mask of any format. It should be one of those that the rule was decided over.
    pub fn read(&self, path: &Path) -> Result<Mask> {
        let mut raw = RawMask::read(path, Wanted(&self.wanted))?;
        self.legend.renumber(&mut raw, path)?;
        Ok(self.apply(&raw.grid, &raw.runs))
    }

    pub(super) fn from_census(census: &Census, legend: &Legend, options: &LabelOptions) -> Result<Self> {
        check_palettes(census)?;
        let twice = options.map.iter().find(|own| options.renamed(own.old) != own.new);
        twice.map_or(Ok(()), |own| bail!("--map gives {} two new values", own.old))?;
        // Levels are found among the files' own values. `--foreground` and `--ignore` speak of the renamed ones.
        let candidates = options.map.iter().map(|own| own.old).chain(options.ignore.iter().copied());
        let ignore: Vec<Label> = candidates.filter(|&value| options.ignore.contains(&options.renamed(value))).collect();
        let kept = |tallies: &Tallies| -> Tallies {
            tallies.iter().filter(|(label, _)| !ignore.contains(label)).map(|(l, t)| (*l, t.clone())).collect()
        };
        let (mut tallies, two_level) = (kept(&census.others), kept(&census.two_level));
        let full_scale = full_scale(&tallies, &two_level, options);
        for (&label, tally) in &two_level {
            tallies.entry(full_scale.filter(|_| label.0 != 0).unwrap_or(label)).or_default().add(tally);
        }

        let highest = tallies.keys().map(|&label| label.distance(Label(0))).max().unwrap_or(0).max(1);
        let mut levels = match options.rule {
            None => {
                let known = options.map.iter().map(|own| own.old).chain(legend.names.keys().copied());
                find_levels(&tallies, &Vec::from_iter(known.chain(options.foreground.iter().copied())))?
            }
            Some(LabelMode::Exact) => tallies.keys().copied().collect(),
            Some(LabelMode::Threshold) => vec![Label(0), Label(highest)],
            Some(LabelMode::Nonzero) => vec![Label(0), Label(if highest == 255 { 255 } else { 1 })],
        };
        levels.sort();
        let edge_values = if options.rule.is_none() { tallies.len().saturating_sub(levels.len()) } else { 0 };
        let hidden = class_on_edge(&tallies, &levels).filter(|_| !options.choose_classes());
        let names = renamed_names(legend.names.clone().into_iter().chain(options.names_by_value()?).collect(), options);
        let renamed = Vec::from_iter(levels.iter().map(|&level| options.renamed(level)).collect::<BTreeSet<_>>());
        let (background, foreground) = choose_foreground(&renamed, &tallies, &names, options)?;
        let class_of = |level: &Label| {
            foreground.iter().position(|&other| other == options.renamed(*level)).map_or(0, |at| at as u8 + 1)
        };

        let palette_colour = |value: &Label| tallies.get(value).and_then(|tally| tally.colour);
        let class = |(index, &value): (usize, &Label)| {
            let own = value.as_number().is_none().then(|| value.parts().map(|part| part as u8));
            let name = names.get(&value).cloned().unwrap_or_else(|| value.to_string());
            Class { value, name, colour: own.or(palette_colour(&value)).unwrap_or(overlay_colour(index)) }
        };
        let classes = Classes {
            background,
            paletted: !foreground.is_empty() && foreground.iter().all(|value| palette_colour(value).is_some()),
            foreground: foreground.iter().enumerate().map(class).collect(),
        };
        let mut levels: BTreeMap<Label, u8> = levels.iter().map(|level| (*level, class_of(level))).collect();
        levels.entry(background).or_insert(0);
        // Noise around an ignored value is ignored with it.
        let noisy = ignore.iter().filter(|label| census.others.get(label).is_some_and(|tally| !tally.exact));
        levels.extend(noisy.map(|&label| (label, IGNORED)));
        let question = options.question_on_regions().or_else(|| instances::question(census, &classes, options));
        Ok(Self {
            classes,
            edge_values,
            question: question.or(hidden),
            mode: options.rule,
            levels,
            ignore,
            wanted: options.classes.clone(),
            full_scale,
            legend: legend.clone(),
        })
    }

    /// The level closest to `label`, its class and its distance. Halfway goes up, as 128 goes to 255.
    fn nearest(&self, label: Label, allowed: impl Fn(u8) -> bool) -> Option<(u8, i32)> {
        let levels = self.levels.iter().rev().filter(|(_, class)| allowed(**class));
        levels.map(|(level, &class)| (class, level.distance(label))).min_by_key(|&(_, distance)| distance)
    }

    /// The class of a value, or `None` for a blend whose class depends on what lies around it.
    fn class_of(&self, label: Label, two_level: bool) -> Option<u8> {
        if self.ignore.contains(&label) {
            return Some(IGNORED);
        }
        let label = match (self.mode, self.full_scale) {
            (Some(LabelMode::Nonzero), _) if label.0 != 0 => *self.levels.keys().next_back()?,
            (_, Some(full_scale)) if two_level && label.0 != 0 => full_scale,
            (Some(LabelMode::Threshold), _) => Label(label.distance(Label(0))),
            _ => label,
        };
        let (class, distance) = self.nearest(label, |_| true)?;
        (self.levels.len() <= 2 || distance == 0).then_some(class)
    }

    /// About how many pixels [`LabelRule::apply`] gives a class.
    pub(crate) fn foreground_size(&self, runs: &[Run], width: usize) -> usize {
        let two_level = self.full_scale.is_some() && is_two_level(runs);
        let counted = |label: Label| !matches!(self.class_of(label, two_level), Some(0 | IGNORED));
        rows(runs, width).flat_map(spans).filter(|(label, _)| counted(*label)).map(|(_, span)| span.len()).sum()
    }

    pub(crate) fn apply(&self, grid: &Grid, runs: &[Run]) -> Mask {
        let [width, height, _] = grid.shape;
        let two_level = self.full_scale.is_some() && is_two_level(runs);
        let (mut bytes, mut rare) = ([None; 256], BTreeMap::new());
        let (mut classes, mut blends) = (vec![0; grid.voxels()], Vec::new());
        for (y, row) in rows(runs, width).enumerate() {
            for (label, span) in spans(row) {
                let known = bytes.get_mut(label.0 as usize).unwrap_or_else(|| rare.entry(label).or_default());
                let span = y * width + span.start..y * width + span.end;
                match *known.get_or_insert_with(|| self.class_of(label, two_level)) {
                    Some(0) => {}
                    Some(class) => classes[span].fill(class),
                    None => blends.extend(span.map(|at| (at, label))),
                }
            }
        }
        // The edge from 0 to 255 passes through 85 and 170 without being either. So a blend takes the closest of the
        // levels that lie around it, unless it is no more than noise away from another.
        let mut settled = vec![true; if blends.is_empty() { 0 } else { classes.len() }];
        blends.iter().for_each(|&(at, _)| settled[at] = false);
        for (at, label) in blends {
            let (x, y) = (at % width, at / width % height);
            let mut around = [false; 256];
            for row in y.saturating_sub(BLEND_REACH)..height.min(y + BLEND_REACH + 1) {
                let start = at - y * width - x + row * width;
                let near = start + x.saturating_sub(BLEND_REACH)..start + width.min(x + BLEND_REACH + 1);
                near.filter(|&at| settled[at]).for_each(|at| around[usize::from(classes[at])] = true);
            }
            let between = around.iter().filter(|&&found| found).count() > 1;
            classes[at] =
                self.nearest(label, |class| !between || around[usize::from(class)]).map_or(0, |found| found.0);
        }
        Mask { grid: grid.clone(), classes }
    }
}

pub(crate) fn overlay_colour(index: usize) -> [u8; 3] {
    let dimming = 1.0 - 0.25 * (index / COLOURS.len() % 3) as f32;
    COLOURS[index % COLOURS.len()].map(|part| (f32::from(part) * dimming) as u8)
}

/// Some editors renumber a palette on saving. Reading such files by index would swap classes.
fn check_palettes(census: &Census) -> Result<()> {
    for (colour, indices) in &census.indices {
        let reused = |index: &Label| census.indices.values().filter(|other| other.contains_key(index)).count() > 1;
        if let [(first, one), (second, other), ..] = indices.iter().collect::<Vec<_>>()[..]
            && indices.keys().any(reused)
        {
            bail!(
                "the masks' palettes disagree: the colour {colour} is index {first} in {one} and index {second} in \
                 {other}. Save the masks with one palette, or as RGB"
            );
        }
    }
    Ok(())
}

/// The value that the 1 or 65535 of two-level masks stands for, where the other masks have one class under another value.
fn full_scale(others: &Tallies, two_level: &Tallies, options: &LabelOptions) -> Option<Label> {
    let tops: Vec<Label> = two_level.keys().copied().filter(|label| label.0 != 0).collect();
    let mut own = match options.rule {
        _ if tops.is_empty() || options.map.iter().any(|own| tops.contains(&own.old)) => return None,
        None => find_levels(others, &options.foreground).ok()?,
        Some(LabelMode::Threshold) => others.keys().next_back().copied().into_iter().collect(),
        Some(_) => return None,
    };
    own.retain(|label| label.0 != 0);
    match own[..] {
        [] if tops.len() == 2 => Some(Label(1)),
        [top] if top.0 == 255 || top.0 == 65535 || options.rule.is_some() => Some(top),
        _ => None,
    }
}

/// A class that is made of several values has all their names.
fn renamed_names(names: Names, options: &LabelOptions) -> Names {
    let mut renamed = Names::new();
    for (value, name) in names {
        renamed.entry(options.renamed(value)).and_modify(|all| *all += &format!(" + {name}")).or_insert(name);
    }
    renamed
}

/// The background's value, and the classes' values.
fn choose_foreground(
    levels: &[Label],
    tallies: &Tallies,
    names: &Names,
    options: &LabelOptions,
) -> Result<(Label, Vec<Label>)> {
    let listed = || levels.iter().take(20).map(Label::to_string).collect::<Vec<_>>().join(", ");
    let mut foreground = Vec::new();
    let value_of = |wanted: &String| {
        let found = names.iter().find(|(_, name)| Wanted(std::slice::from_ref(wanted)).includes(name));
        let remedy = "`d2hu inspect` without that flag lists the names";
        found
            .map(|(&value, _)| value)
            .with_context(|| format!("--classes names {wanted:?}, and no mask does; {remedy}"))
    };
    let by_name: Vec<Label> = options.classes.iter().map(value_of).collect::<Result<_>>()?;
    for &wanted in options.foreground.iter().chain(&by_name) {
        // A class that these masks lack is kept, as other masks may have it. JPEG may have shifted a level a little.
        let shifted = |level: &&Label| level.distance(wanted) <= 8 && tallies.get(level).is_some_and(|t| !t.exact);
        let value = *levels.iter().filter(shifted).min_by_key(|level| level.distance(wanted)).unwrap_or(&wanted);
        ensure!(!options.ignore.contains(&wanted), "{wanted} is given both as --foreground and as --ignore");
        if !foreground.contains(&value) {
            foreground.push(value);
        }
    }
    if foreground.is_empty() {
        ensure!(
            levels.len() < 2 || levels.contains(&Label(0)),
            "the masks hold {} and no 0, so the background is unclear. Name the classes with --foreground",
            listed()
        );
        foreground = levels.iter().copied().filter(|level| level.0 != 0).collect();
    }
    ensure!(foreground.len() <= MAX_CLASSES, too_many(tallies.len()));
    let spare = levels.iter().copied().filter(|level| !foreground.contains(level));
    let commonest = spare.max_by_key(|level| (level.0 == 0, tallies.get(level).map(|tally| tally.pixels)));
    let unused = || [0, 255].into_iter().chain(1..).map(Label).find(|label| !foreground.contains(label));
    Ok((commonest.or_else(unused).expect("there are more numbers than classes"), foreground))
}
