//! Predicts files and folders, and gives every result a name that harms no other file.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result, ensure};
use indicatif::HumanBytes;
use rayon::prelude::*;

use super::measurements::MeasurementsFile;
use super::{Predictor, folder, lanes, slice_bytes, sliced_alike};
use crate::atomic;
use crate::backend::{Device, DeviceChoice};
use crate::data::{
    Class, Classes, Given, Grid, Prediction, Preprocessing, Scan, Slices, Source, SourceImages, find_scans, masks_among,
};
use crate::messages::{Progress, counted};
use crate::metrics::{ClassName, Measurement};
use crate::report::picture;

/// A file's size is all that is known before it is read. Compression rarely packs a scan tighter than this.
const VOXELS_PER_BYTE: usize = 4;

const PROBABILITIES: &str = "probabilities";
const OVERLAYS: &str = "overlays";
/// A smaller slice is enlarged until its longer side is this.
const OVERLAY_SIDE: usize = 512;

/// Whether a path below the output folder is that of something other than a mask.
pub(super) fn is_extra(name: &str) -> bool {
    name.split_once('/').is_some_and(|(folder, _)| [PROBABILITIES, OVERLAYS].contains(&folder))
}

/// Where the probabilities of a class lie, in a folder of masks.
pub(super) fn probability_folder(out: &Path, class: &Class) -> PathBuf {
    out.join(PROBABILITIES).join(class.value.to_string().trim_start_matches('#'))
}

/// A format for viewers, which holds the names and colours of the classes.
#[derive(clap::ValueEnum, Clone, Copy, Debug, PartialEq)]
pub enum MaskFormat {
    /// 3D Slicer's segmentation
    SegNrrd,
    /// A DICOM Segmentation that refers to the input's images
    DicomSeg,
}

/// What to write, and where.
#[derive(clap::Args, Clone, Debug, Default)]
pub struct Outputs {
    /// The folder for the masks
    #[arg(long, short, value_name = "DIR")]
    pub out: PathBuf,
    /// The format of the masks [default: PNG for a picture, NIfTI for a volume]
    #[arg(long)]
    pub format: Option<MaskFormat>,
    /// Also write each class's probabilities, under DIR/probabilities
    #[arg(long)]
    pub probabilities: bool,
    /// Also write each picture, or each volume's fullest slice, with the mask outlined, under DIR/overlays
    #[arg(long, alias = "overlay")]
    pub overlays: bool,
    /// Replace files that are already in DIR. An input is never replaced
    #[arg(long)]
    pub overwrite: bool,
    /// Keep files that are already in DIR and write the rest, as after a call that was cut short
    #[arg(long, conflicts_with = "overwrite")]
    pub skip_existing: bool,
}

/// The files of one scan's results.
struct Targets {
    name: String,
    mask: PathBuf,
    probabilities: Vec<PathBuf>,
    overlay: Option<PathBuf>,
}

/// What became of the inputs.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub written: usize,
    /// Those of the written masks that have no foreground.
    pub empty: usize,
    pub skipped: usize,
    /// Each has been reported.
    pub failed: usize,
}

/// Predicts every scan under `inputs`. One that fails is reported and the others go on, unless the disk is full.
pub fn predict_files(
    predictor: &mut Predictor,
    inputs: &[PathBuf],
    given: &Given,
    outputs: &Outputs,
) -> Result<Counts> {
    let preprocessings: Vec<_> = predictor.members.iter().map(|member| member.preprocessing.clone()).collect();
    let Preprocessing { classes, channel_files, .. } = &preprocessings[0];
    fs::create_dir_all(&outputs.out).with_context(|| format!("cannot make the folder {}", outputs.out.display()))?;
    let failures = Failures { count: AtomicUsize::new(0) };
    let found = inputs.iter().map(|input| scans_at(input, &outputs.out, *channel_files));
    let found = failures.report(found);
    let protected: HashSet<PathBuf> =
        found.iter().flatten().flat_map(|source| &source.paths).map(|path| real(path)).collect();
    let (scans, others) = preprocessings[0].assemble(found.into_iter().flat_map(without_masks).collect());
    if let Some(first) = others.first() {
        let (count, first) = (counted(others.len(), "file"), first.path().display());
        log::info!("left out   {count} of other channels than the model's, such as {first}");
    }
    let mut jobs = named(failures.report(scans));
    outputs.check_folder(&jobs, &protected, classes)?;
    let all = jobs.len();
    jobs.retain(|(_, name)| !outputs.is_done(name, &protected, classes));
    let measurements = MeasurementsFile::open(&outputs.out)?;
    if !jobs.is_empty() {
        folder::note_classes(&outputs.out, classes)?;
    }
    let free_bytes = Device::open(DeviceChoice::Cpu)?.free_bytes()?;

    let prepare = |(source, name): &(Source, String)| -> Result<(_, Vec<Slices>)> {
        let scan = source.read()?;
        let targets = outputs.targets(name, [classes.mask_extension(&scan.grid), scan.grid.mask_extension()], classes);
        let view = |preprocessing: &Preprocessing| {
            let slices = preprocessing.checked_slices(&scan, given)?;
            outputs.check_memory(&slices, preprocessing, preprocessings.len(), free_bytes).map(|()| slices)
        };
        let views = || {
            outputs.check(&targets, source, name, &protected)?;
            folder::refuse_more_channels(source, if given.unchecked { 0 } else { *channel_files })?;
            preprocessings.iter().map(view).collect::<Result<Vec<_>>>().and_then(sliced_alike)
        };
        let views = views().with_context(|| source.path().display().to_string())?;
        let images =
            (outputs.format == Some(MaskFormat::DicomSeg)).then(|| SourceImages::read(&source.paths)).transpose();
        let images = images.with_context(|| source.path().display().to_string())?;
        Ok(((targets, outputs.overlays.then_some(scan), images), views))
    };
    let bytes = |path: &PathBuf| fs::metadata(path).map_or(0, |file| file.len() as usize);
    // A voxel's probabilities take as much as two voxels do for each class.
    let per_byte = VOXELS_PER_BYTE * if outputs.probabilities { 1 + 2 * classes.count() } else { 1 };
    let voxels = |(source, _): &(Source, String)| per_byte * source.paths.iter().map(bytes).sum::<usize>();
    let predictor = predictor.shared();
    let progress = Progress::new("predicting", jobs.len());
    // Whole batches, and a file for every core.
    let together = rayon::current_num_threads().next_multiple_of(predictor.batch());
    let emptiness = lanes::each_group(&jobs, together, voxels, |group| {
        let prepared: Vec<_> = group.par_iter().map(prepare).collect();
        let (ready, scans): (Vec<_>, Vec<_>) = failures.report(prepared).into_iter().unzip();
        let results = ready.into_par_iter().zip(predictor.predict(&scans, outputs.probabilities)?);
        let results = results.map(|((targets, scan, images), mut prediction)| {
            if outputs.write(&targets, &prediction, scan, images, classes)? {
                prediction.mask.grid = given.spaced(&prediction.mask.grid)?;
                measurements.add(&Measurement::all(&targets.name, &prediction.mask, &ClassName::all(classes)))?;
            }
            Ok(prediction.mask.classes.iter().all(|&class| class == 0))
        });
        let mut results: Vec<_> = results.collect();
        if let Some(full) = results.iter().position(|result| result.as_ref().is_err_and(folder::is_disk_full)) {
            let remedy = "the disk is full; make room, and then go on with --skip-existing";
            results.swap_remove(full).context(remedy)?;
        }
        progress.advance(group.len());
        Ok(failures.report(results))
    });
    let emptiness = emptiness?.concat();
    measurements.rewrite()?;
    Ok(Counts {
        written: emptiness.len(),
        empty: emptiness.iter().filter(|&&empty| empty).count(),
        skipped: all - jobs.len(),
        failed: failures.count.into_inner(),
    })
}

struct Failures {
    count: AtomicUsize,
}

impl Failures {
    /// Logs and counts the errors, and returns the rest.
    fn report<T>(&self, results: impl IntoIterator<Item = Result<T>>) -> Vec<T> {
        let note = |error: &anyhow::Error| {
            log::error!("{error:#}");
            self.count.fetch_add(1, Ordering::Relaxed);
        };
        results.into_iter().filter_map(|result| result.inspect_err(note).ok()).collect()
    }
}

/// Each scan once, however often it was given, with the name of its results.
fn named(mut sources: Vec<Source>) -> Vec<(Source, String)> {
    let mut seen = HashSet::new();
    sources.retain(|source| seen.insert(absolute(source.path())));
    let scans: Vec<_> = sources.iter().map(|source| (source.name.as_str(), absolute(source.path()))).collect();
    let names = distinct_names(&scans);
    sources.into_iter().zip(names).collect()
}

fn scans_at(input: &Path, out: &Path, channel_files: usize) -> Result<Vec<Source>> {
    let (sources, shown) = (find_scans(input, channel_files)?, input.display());
    ensure!(!sources.is_empty(), "{shown} holds no picture, volume or DICOM series");
    // Files there may be scans or earlier results, and neither guess is safe.
    let (out, input) = (real(out), real(input));
    let nested =
        out != input && out.starts_with(&input) && sources.iter().any(|own| real(own.path()).starts_with(&out));
    ensure!(!nested, "{} lies inside the input {shown} and is not empty; choose another --out", out.display());
    Ok(sources)
}

/// The folder of a dataset also holds its masks, which are no scans to predict on.
fn without_masks(mut sources: Vec<Source>) -> Vec<Source> {
    let masks = masks_among(&sources);
    if let Some(first) = masks.first() {
        let (count, first) = (counted(masks.len(), "mask"), first.path().display());
        log::info!("left out   {count} of the scans, such as {first}; to predict on one, name the file itself");
    }
    let masks: HashSet<&Path> = masks.iter().map(Source::path).collect();
    sources.retain(|source| !masks.contains(source.path()));
    sources
}

/// The path from the root. A link to a file stays a link, since its name is the one that the user knows.
fn absolute(path: &Path) -> PathBuf {
    path.parent()
        .zip(path.file_name())
        .map_or(path.to_owned(), |(folder, name)| real(&Path::new(".").join(folder)).join(name))
}

/// The file behind any links. One that does not exist is its own.
fn real(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| path.to_owned())
}

/// Each scan's name, unless others have it too in any letter case. Those are told apart by the folders in which they
/// differ, then by their whole file names, then by a number.
fn distinct_names(scans: &[(&str, PathBuf)]) -> Vec<String> {
    // For each name: how many have it, and the folder that they all lie in.
    let mut namesakes = HashMap::<String, (usize, &Path)>::new();
    let mut neighbours = HashMap::<(String, Option<&Path>), usize>::new();
    for (name, path) in scans {
        let (count, common) = namesakes.entry(name.to_lowercase()).or_insert((0, path.parent().unwrap_or(path)));
        *count += 1;
        *common = common.ancestors().find(|folder| path.starts_with(folder)).unwrap_or(Path::new(""));
        *neighbours.entry((name.to_lowercase(), path.parent())).or_default() += 1;
    }
    let mut taken: HashSet<String> =
        namesakes.iter().filter(|(_, (count, _))| *count == 1).map(|(name, _)| name.clone()).collect();
    let name_of = |(name, path): &(&str, PathBuf)| {
        let (count, common) = namesakes[&name.to_lowercase()];
        if count == 1 {
            return name.to_string();
        }
        let below = path.strip_prefix(common).ok().filter(|below| below.is_relative()).unwrap_or(name.as_ref());
        let alone = neighbours[&(name.to_lowercase(), path.parent())] == 1;
        let wanted = if alone { below.with_file_name(name.rsplit('/').next().unwrap_or(name)) } else { below.into() };
        let wanted = wanted.to_string_lossy();
        let candidates =
            (1..).map(|number| if number == 1 { wanted.to_string() } else { format!("{wanted}-{number}") });
        candidates.into_iter().find(|candidate| taken.insert(candidate.to_lowercase())).expect("numbers do not run out")
    };
    scans.iter().map(name_of).collect()
}

fn result_bytes(grid: &Grid, classes: &Classes, probabilities: bool) -> usize {
    let maps = if probabilities { classes.count() } else { 0 };
    grid.voxels() * (1 + maps * size_of::<u16>()) + classes.writing_bytes(grid, probabilities)
}

impl Targets {
    fn all(&self) -> impl Iterator<Item = &PathBuf> {
        [&self.mask].into_iter().chain(&self.probabilities).chain(&self.overlay)
    }
}

impl Outputs {
    /// `endings` are those of the mask and of the probabilities.
    fn targets(&self, name: &str, endings: [&str; 2], classes: &Classes) -> Targets {
        let own = self.format.map(|format| if format == MaskFormat::SegNrrd { "seg.nrrd" } else { "seg.dcm" });
        let [mask, map] = [own.unwrap_or(endings[0]), endings[1]].map(|ending| format!("{name}.{ending}"));
        let wanted = classes.foreground.iter().filter(|_| self.probabilities);
        Targets {
            name: name.to_owned(),
            mask: self.out.join(mask),
            probabilities: wanted.map(|class| probability_folder(&self.out, class).join(&map)).collect(),
            overlay: self.overlays.then(|| self.out.join(OVERLAYS).join(format!("{name}.png"))),
        }
    }

    /// The files that a scan's results may have, before it is read.
    fn possible_targets(&self, name: &str, classes: &Classes) -> [Targets; 3] {
        [["png"; 2], ["nii.gz"; 2], ["nii.gz", "png"]].map(|endings| self.targets(name, endings, classes))
    }

    /// Before anything is written: the folder may hold true masks, and then no prediction belongs in it.
    fn check_folder(&self, jobs: &[(Source, String)], inputs: &HashSet<PathBuf>, classes: &Classes) -> Result<()> {
        let masks = jobs.iter().flat_map(|(_, name)| self.possible_targets(name, classes).map(|own| own.mask));
        let existing: BTreeSet<PathBuf> = masks.filter(|path| path.exists() && !inputs.contains(&real(path))).collect();
        folder::refuse_other_masks(&self.out, jobs, |path| existing.contains(path) || inputs.contains(&real(path)))?;
        existing.first().map_or(Ok(()), |path| self.check_replaceable(path))
    }

    fn check_replaceable(&self, path: &Path) -> Result<()> {
        ensure!(
            self.overwrite || self.skip_existing,
            "{} exists; choose another --out, add --overwrite, or go on from an earlier call with --skip-existing",
            path.display()
        );
        Ok(())
    }

    fn is_done(&self, name: &str, inputs: &HashSet<PathBuf>, classes: &Classes) -> bool {
        let is_whole = |targets: &Targets| targets.all().all(|path| path.exists() && !inputs.contains(&real(path)));
        self.skip_existing && self.possible_targets(name, classes).iter().any(is_whole)
    }

    fn check(&self, targets: &Targets, source: &Source, name: &str, inputs: &HashSet<PathBuf>) -> Result<()> {
        for path in targets.all().filter(|path| path.exists()) {
            let shown = path.display();
            ensure!(!inputs.contains(&real(path)), "its result would replace the input {shown}; choose another --out");
            self.check_replaceable(path)?;
        }
        for path in ["png", "nii.gz"].map(|ending| self.out.join(format!("{name}.{ending}"))) {
            let is_other = path != targets.mask && path.exists() && !inputs.contains(&real(&path));
            ensure!(!is_other, folder::other_mask(&path, source.path()));
        }
        Ok(())
    }

    /// Besides one slice's logits, the whole scan is held as a mask and any probabilities, and encoded for its files.
    fn check_memory(&self, slices: &Slices, preprocessing: &Preprocessing, members: usize, free: u64) -> Result<()> {
        let slice = slice_bytes(slices.size(), preprocessing, members);
        let whole = result_bytes(slices.grid(), &preprocessing.classes, self.probabilities);
        let (needed, free) = (HumanBytes((slice + whole) as u64), HumanBytes(free));
        let remedy =
            if whole > slice && self.probabilities { "leave out --probabilities" } else { "cut it into parts" };
        ensure!(needed.0 <= free.0, "its results need {needed} of memory, and {free} is free; {remedy}");
        Ok(())
    }

    /// Returns whether the mask was written. One that is there already may be kept.
    fn write(
        &self,
        targets: &Targets,
        prediction: &Prediction,
        scan: Option<Scan>,
        images: Option<SourceImages>,
        classes: &Classes,
    ) -> Result<bool> {
        for folder in targets.all().filter_map(|path| path.parent()) {
            fs::create_dir_all(folder).with_context(|| format!("cannot make the folder {}", folder.display()))?;
        }
        let (mask, is_wanted) = (&prediction.mask, |path: &Path| !(self.skip_existing && path.exists()));
        let is_new = is_wanted(&targets.mask);
        match images {
            _ if !is_new => {}
            Some(images) => images.write_seg(&targets.mask, mask, classes)?,
            None if self.format == Some(MaskFormat::SegNrrd) => mask.write_seg_nrrd(&targets.mask, classes)?,
            None => mask.write(&targets.mask, classes)?,
        }
        for (class, path) in targets.probabilities.iter().enumerate().filter(|(_, path)| is_wanted(path)) {
            prediction.write_probabilities(class, path)?;
        }
        if let Some((path, scan)) = targets.overlay.as_ref().filter(|path| is_wanted(path)).zip(scan) {
            atomic::write(path, picture::png(&[scan.section(mask, OVERLAY_SIDE)], classes)?)?;
        }
        Ok(is_new)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::{Class, Label};

    #[test]
    fn the_memory_for_results_includes_their_encoded_copy() {
        let one = |value: Label| Classes {
            background: Label::colour([0; 3]),
            foreground: vec![Class { value, name: String::new(), colour: [0; 3] }],
            paletted: false,
        };
        let (grey, red, grid) = (one(Label::colour([255; 3])), one(Label::colour([255, 0, 0])), Grid::plain([10; 3]));
        assert_eq!(result_bytes(&grid, &grey, false), 1000 + 1000);
        assert_eq!(result_bytes(&grid, &red, false), 1000 + 3000);
        assert_eq!(result_bytes(&grid, &grey, true), 1000 + 2000 + 4000);
    }

    #[test]
    fn namesakes_are_told_apart_and_other_names_stay() {
        let scans = [
            ("a", "/d/left/a.png", "left/a-2"),
            ("A", "/d/right/A.png", "right/A"),
            ("left/a", "/e/left/a.png", "left/a"),
            ("b", "/d/b.jpg", "b.jpg"),
            ("b", "/d/b.png", "b.png"),
            ("c", "/d/c.png", "c"),
        ];
        assert_eq!(distinct_names(&scans.map(|(name, path, _)| (name, path.into()))), scans.map(|scan| scan.2));
    }
}
