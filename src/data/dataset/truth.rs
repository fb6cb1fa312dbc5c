//! A dataset's pairs and their true masks. No image is decoded for them, so this is all that scoring costs.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use rayon::prelude::*;

use super::cache::{self, Cache, stable_hash};
use super::defaults::CHOSEN;
use super::exif::Turns;
use super::prepare::{self, Truths};
use crate::data::cases::{DataOptions, LabelOptions, Layout, Source, layout, overlay_colour, recipes};
use crate::data::refusal::ask;
use crate::data::voxels::{Class, Classes, Grid, Label, Mask, Plane};
use crate::messages::usage;

/// The masks of a folder or a manifest, found and read as a [`Dataset`](crate::data::Dataset)'s are.
pub struct TrueMasks {
    pub(crate) folder: PathBuf,
    pub(crate) cache: Cache,
    pub(crate) options: DataOptions,
    pub(crate) layout: Layout,
    /// Changes with any of the files, and with how they are read.
    pub(crate) files: u64,
    pub(crate) truths: Truths,
    pub(crate) classes: Classes,
    /// For whoever starts a new run, or scores.
    pub(crate) question: Option<String>,
}

impl TrueMasks {
    pub fn open(path: &Path, options: &DataOptions) -> Result<Self> {
        Self::open_with_cache(path, options, &cache::default_root()?)
    }

    pub(crate) fn open_with_cache(path: &Path, options: &DataOptions, cache_root: &Path) -> Result<Self> {
        let path = path.canonicalize().with_context(|| format!("cannot open the dataset {}", path.display()))?;
        let folder = path.parent().filter(|_| path.is_file()).unwrap_or(&path).to_owned();
        let options = recipes::apply(options, &folder)?;
        let layout = layout::discover(&path, &folder, &options)?;
        let pairs = &layout.pairs;
        let stamps: Vec<Vec<_>> =
            pairs.par_iter().map(|pair| pair.files().map(|path| cache::stamp(&path)).collect()).collect();
        let changed = stamps.iter().flatten().map(|stamp| stamp.changed).max().unwrap_or(SystemTime::UNIX_EPOCH);
        let stamps: Vec<Vec<_>> = stamps.iter().map(|own| own.iter().map(|stamp| stamp.hash).collect()).collect();
        let drawings: Vec<_> =
            pairs.iter().flat_map(|pair| &pair.masks).filter_map(|mask| mask.drawing.as_ref()).collect();
        let files = stable_hash(&(
            stamps,
            layout.grid_channel,
            drawings,
            &options.labels.classes,
            options.ignore_mask_geometry,
        ));
        let cache = Cache::new(cache_root, &path, changed)?;

        let labels = options.labels.clone().or(layout.labels.clone());
        // Where each kind of mask is a class, what the files call their values is of no account.
        let fixed = layout.class_per_mask.is_empty().then(|| labels.names_by_value()).transpose()?;
        let build = |writer: &cache::Writer| prepare::store_masks(pairs, fixed.as_ref(), &options, writer);
        let (store, mut masks) = cache.load_or_build("masks", &(files, &fixed), build)?;
        let rule = masks.set.rule(&labels)?;
        let classes = classes(&rule.classes, &layout);
        let (given, is_volume) = (&options.spacing, masks.cases.iter().any(|case| case.grid.is_volume()));
        let is_whole = given.len() == 3 || given.len() == 2 && !is_volume;
        let is_valid = given.is_empty() || is_whole && given.iter().all(|mm| mm.is_finite() && *mm > 0.0);
        usage(is_valid, "--spacing takes three numbers above 0, or two for pictures")?;
        let spacing = (!given.is_empty()).then(|| [0, 1, 2].map(|axis| given.get(axis).copied().unwrap_or(1.0)));
        masks.cases.iter_mut().for_each(|case| case.grid.spacing = case.grid.spacing.or(spacing));
        let plane = Plane::of_most(masks.cases.iter().map(|case| &case.grid));
        let plane = plane.map(|usual| options.plane.map_or(usual, |plane| (plane, CHOSEN)));
        let mut truths = Truths { store, cases: masks.cases, rule, plane, spacing, turns: BTreeMap::new() };
        let find = |_: &cache::Writer| Ok(Turns::find(pairs, &truths, options.mask_orientation));
        let (_, turns) = cache.load_or_build("turns", &(files, &truths.rule, options.mask_orientation), find)?;
        truths.turns = turns.axes;
        let question = turns.question.or(truths.rule.question.clone().filter(|_| layout.class_per_mask.is_empty()));
        Ok(Self { folder, cache, options, layout, files, truths, classes, question })
    }

    /// Each case's image, which has the case's name.
    pub fn images(&self) -> impl Iterator<Item = &Source> {
        self.layout.pairs.iter().map(|pair| &pair.image)
    }

    /// The first of a case's mask files.
    pub fn path(&self, case: usize) -> &Path {
        &self.layout.pairs[case].masks[0].path
    }

    pub fn classes(&self) -> &Classes {
        &self.classes
    }

    /// Each case's cell in a column of the dataset's tables. It is empty for a case that they do not list.
    pub fn column(&self, heading: &str) -> Result<Vec<String>> {
        self.layout.column(heading, &self.folder)
    }

    /// As [`LabelRule::confirm`](crate::data::LabelRule::confirm).
    pub fn confirm(&self) -> Result<()> {
        ask(self.question.as_deref())
    }

    /// The options for labels, with what the dataset says of itself filled in.
    pub fn label_options(&self) -> LabelOptions {
        let own = &self.layout.labels;
        LabelOptions { rule: self.options.labels.rule, ..self.options.labels.clone().or(own.clone()) }
    }

    /// A case's masks joined and laid on its image, for comparing with a mask on `grid`.
    pub fn mask(&self, case: usize, grid: &Grid) -> Result<Mask> {
        let pair = &self.layout.pairs[case];
        let mask = self.truths.joined(case, pair)?;
        match pair.image.grid() {
            Some(image) => {
                let same_size = mask.grid.shape == image.shape;
                mask.onto(&image).map_err(|fault| prepare::misfit(pair, fault, same_size))
            }
            None if mask.grid.shape == grid.shape => Ok(mask),
            // Only the decoded photograph can tell whether its mask turns with it.
            None => prepare::read_image(pair, &mask.grid).map(|(scan, axes)| mask.reordered(axes, &scan.grid)),
        }
    }
}

fn classes(by_value: &Classes, layout: &Layout) -> Classes {
    if layout.class_per_mask.is_empty() {
        return by_value.clone();
    }
    let number = |value: usize| Label::number(value as i64).expect("there are few classes");
    let class =
        |(at, name): (usize, &String)| Class { value: number(at + 1), name: name.clone(), colour: overlay_colour(at) };
    Classes {
        background: number(0),
        foreground: layout.class_per_mask.iter().enumerate().map(class).collect(),
        paletted: false,
    }
}
