//! A folder of scans and masks, checked and cached.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;

use super::cache::{self, Cache, Store, stable_hash};
use super::copies::Copies;
use super::defaults;
use super::prepare::{self, PreparedCase, Truths};
use super::sizing::Sizing;
use super::survey::Survey;
use super::truth::TrueMasks;
use crate::data::cases::{DataOptions, Fit, Layout, LeftOut, MAX_DOWNSAMPLE, Pair, Source};
use crate::data::refusal::refuse_all;
use crate::data::voxels::{Classes, Grid, Mask, Modality};
use crate::messages::usage;

/// One image or volume with its masks.
#[derive(Clone, Debug)]
pub struct Case {
    /// Unique in the dataset. It may hold `/`, and any character that a file name can.
    pub name: String,
    pub image: Source,
    pub masks: Vec<PathBuf>,
    pub grid: Grid,
}

/// The cases of one folder, ready to be trained on. A clone shares the data.
#[derive(Clone)]
pub struct Dataset(pub(crate) Arc<Contents>);

pub(crate) struct Contents {
    pub folder: PathBuf,
    pub cache: Cache,
    pub options: DataOptions,
    pub layout: Layout,
    pub cases: Vec<Case>,
    pub truths: Truths,
    pub classes: Classes,
    pub channels: usize,
    pub sizing: (Sizing, String),
    pub store: Arc<Store>,
    pub prepared: Vec<PreparedCase>,
    pub copies: Copies,
    pub question: Option<String>,
}

impl Dataset {
    /// Finds the pairs in a folder or a CSV manifest, checks every file, and decodes them into the cache unless they are
    /// there already. Nothing is written into the dataset's folder. Slices keep their typical size, unless `options` give one.
    ///
    /// The cache is the folder that `D2HU_CACHE` names, or else `d2hu` in the user's cache folder.
    pub fn open(path: &Path, options: &DataOptions) -> Result<Self> {
        Self::open_with_cache(path, options, &cache::default_root()?)
    }

    /// [`Dataset::open`] with the cache in `cache_root`.
    pub fn open_with_cache(path: &Path, options: &DataOptions, cache_root: &Path) -> Result<Self> {
        Self::open_in(
            path,
            options,
            cache_root,
            |options, survey| Ok(survey.sizing(options, Sizing::papers_multiple())),
        )
    }

    /// [`Dataset::open`] at the sizing that `plan` chooses, with its reason, before any image is read. It is given the
    /// options with those of the dataset's own recipe filled in.
    pub fn open_planned(
        path: &Path,
        options: &DataOptions,
        plan: impl FnOnce(&DataOptions, &Survey) -> Result<(Sizing, String)>,
    ) -> Result<Self> {
        Self::open_in(path, options, &cache::default_root()?, plan)
    }

    fn open_in(
        path: &Path,
        options: &DataOptions,
        cache_root: &Path,
        plan: impl FnOnce(&DataOptions, &Survey) -> Result<(Sizing, String)>,
    ) -> Result<Self> {
        let TrueMasks { folder, cache, options, layout, files, truths, classes, question } =
            TrueMasks::open_with_cache(path, options, cache_root)?;
        let pairs = &layout.pairs;
        let is_factor = options.downsample.is_none_or(|factor| (1.0..=MAX_DOWNSAMPLE).contains(&factor));
        usage(is_factor, format!("--downsample must be from 1 to {MAX_DOWNSAMPLE}"))?;
        let sizing = plan(&options, &Survey::new(pairs, &truths, classes.count())?)?;

        let inputs =
            (files, &truths.rule, &layout.class_per_mask, sizing.0, truths.plane(), &truths.turns, truths.spacing);
        let build = |writer: &cache::Writer| prepare::store_images(pairs, &truths, &sizing.0, writer);
        let (store, prepared) = cache.load_or_build("images", &inputs, build)?;
        let case = |(pair, prepared): (&Pair, &PreparedCase)| Case {
            name: pair.image.name.clone(),
            image: pair.image.clone(),
            masks: pair.masks.iter().map(|mask| mask.path.clone()).collect(),
            grid: prepared.grid.clone(),
        };
        let cases: Vec<Case> = pairs.iter().zip(&prepared).map(case).collect();
        let channels = common_channels(&cases, &prepared)?;
        let signatures: Vec<_> = prepared.iter().map(|case| case.signature).collect();
        let (_, copies) = cache.load_or_build("copies", &files, |_| Copies::find(pairs, &signatures, &store))?;
        let store = Arc::new(store);
        Ok(Self(Arc::new(Contents {
            folder,
            cache,
            options,
            layout,
            cases,
            truths,
            classes,
            channels,
            sizing,
            store,
            prepared,
            copies,
            question,
        })))
    }

    /// The cases, sorted by name. Everything else refers to a case by its index here.
    pub fn cases(&self) -> &[Case] {
        &self.0.cases
    }

    pub fn classes(&self) -> &Classes {
        &self.0.classes
    }

    /// Where this dataset's decoded copies are. It may be deleted at any time.
    pub fn cache_folder(&self) -> &Path {
        &self.0.cache.folder
    }

    /// The files that are not part of any case, each with the reason.
    pub fn left_out(&self) -> &[LeftOut] {
        &self.0.layout.left_out
    }

    /// The options with the recipe's choices and the sizing filled in. Opening the folder with them gives this dataset.
    pub fn resolved_options(&self) -> DataOptions {
        let Sizing { fit, size, downsample, volume, .. } = self.0.sizing.0;
        let downsample = (fit == Fit::Patches).then_some(downsample);
        DataOptions {
            dataset: None,
            channels: self.0.options.channels.clone().or(Some(self.0.layout.channel_names.clone())),
            size: Some(size),
            fit: Some(fit),
            downsample,
            // A size with no depth means slices, as it does in the settings of earlier releases.
            dimensions: volume.map(|_| 3),
            depth: volume.map(|depth| depth.slices),
            plane: self.0.truths.plane().or(self.0.options.plane),
            ..self.0.options.clone()
        }
    }

    /// A hash of every case's name, image and masks. It survives moving or copying the folder, and no edit.
    pub fn fingerprint(&self) -> u64 {
        let contents =
            self.0.prepared.iter().zip(&self.0.truths.cases).map(|(image, masks)| (image.content, masks.content));
        stable_hash(&self.cases().iter().map(|case| &case.name).zip(contents).collect::<Vec<_>>())
    }

    /// The same for the scans' spacings, to four digits.
    pub fn spacings_fingerprint(&self) -> u64 {
        let rounded = |case: &Case| case.grid.spacing.map(|spacing| spacing.map(|mm| format!("{mm:.3e}")));
        stable_hash(&self.cases().iter().map(rounded).collect::<Vec<_>>())
    }

    /// As [`TrueMasks::column`].
    pub fn column(&self, heading: &str) -> Result<Vec<String>> {
        self.0.layout.column(heading, &self.0.folder)
    }

    pub fn has_foreground(&self, case: usize) -> bool {
        !self.prepared(case).extents.is_empty()
    }

    /// A case's true mask on the image's own grid, from the cache.
    pub fn truth(&self, case: usize) -> Result<Mask> {
        let prepared = self.prepared(case);
        Ok(self.0.truths.joined(case, &self.0.layout.pairs[case])?.reordered(prepared.mask_axes, &prepared.grid))
    }

    pub(crate) fn modalities(&self) -> (Vec<Modality>, &'static str) {
        defaults::modalities(&self.0.options, &self.0.layout.modalities, &self.0.prepared, self.0.channels)
    }

    pub(crate) fn prepared(&self, case: usize) -> &PreparedCase {
        &self.0.prepared[case]
    }

    pub(crate) fn store(&self) -> &Store {
        &self.0.store
    }
}

/// Grey pictures mix with colour ones. Any other difference in channels is a fault.
fn common_channels(cases: &[Case], prepared: &[PreparedCase]) -> Result<usize> {
    let channels = prepared.iter().map(|case| case.channels).max().unwrap_or(1);
    let differing =
        cases.iter().zip(prepared).filter(|(_, own)| own.channels != channels && (own.channels, channels) != (1, 3));
    let lines = differing.map(|(case, own)| format!("{} has {}", case.image.path().display(), own.channels));
    refuse_all(&format!("some scans have {channels} channels, but"), lines)?;
    Ok(channels)
}
