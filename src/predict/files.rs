//! Predicts files and folders, and gives every result a name that harms no other file.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result, ensure};
use indicatif::{HumanBytes, ProgressBar};
use rayon::prelude::*;

use super::{Predictor, components, lanes, overlay};
use crate::atomic;
use crate::backend::{Device, DeviceChoice};
use crate::data::{Classes, Grid, Prediction, Preprocessing, Scan, Slices, Source, find_scans, masks_among};
use crate::messages::{counted, say};

/// A file's size is all that is known before it is read. Compression rarely packs a scan tighter than this.
const VOXELS_PER_BYTE: usize = 4;

const PROBABILITIES: &str = "probabilities";
const OVERLAYS: &str = "overlays";

/// Whether a path below the output folder is that of something other than a mask.
pub(super) fn is_extra(name: &str) -> bool {
    name.split_once('/').is_some_and(|(folder, _)| [PROBABILITIES, OVERLAYS].contains(&folder))
}

/// What to write, and where.
#[derive(clap::Args, Clone, Debug)]
pub struct Outputs {
    /// The folder for the masks
    #[arg(long, short, value_name = "DIR")]
    pub out: PathBuf,
    /// Also write each class's probabilities, under DIR/probabilities
    #[arg(long)]
    pub probabilities: bool,
    /// Also write each picture, or each volume's fullest slice, with the mask outlined, under DIR/overlays
    #[arg(long, alias = "overlay")]
    pub overlays: bool,
    /// Keep only the largest connected component of each class
    #[arg(long)]
    pub largest_component: bool,
    /// Replace files that are already in DIR. An input is never replaced
    #[arg(long)]
    pub overwrite: bool,
}

/// The files of one scan's results.
struct Targets {
    mask: PathBuf,
    probabilities: Vec<PathBuf>,
    overlay: Option<PathBuf>,
}

/// Predicts every scan under `inputs`, and returns how many. One that fails is reported and the others go on.
pub fn predict_files(predictor: &mut Predictor, inputs: &[PathBuf], outputs: &Outputs) -> Result<usize> {
    let preprocessings: Vec<_> = predictor.members.iter().map(|member| member.preprocessing.clone()).collect();
    let Preprocessing { classes, channel_files, .. } = &preprocessings[0];
    fs::create_dir_all(&outputs.out).with_context(|| format!("cannot make the folder {}", outputs.out.display()))?;
    let failures = Failures { bar: ProgressBar::no_length(), count: AtomicUsize::new(0) };
    let found = inputs.iter().map(|input| scans_at(input, &outputs.out, *channel_files));
    let found = failures.report(found);
    let protected: HashSet<PathBuf> =
        found.iter().flatten().flat_map(|source| &source.paths).map(|path| real(path)).collect();
    let jobs = named(found.into_iter().flat_map(without_masks).collect());
    let free_bytes = Device::open(DeviceChoice::Cpu)?.free_bytes()?;

    let prepare = |(source, name): &(Source, String)| -> Result<(_, Vec<Slices>)> {
        let scan = source.read()?;
        let targets = outputs.targets(name, &scan.grid, classes);
        let view = |preprocessing: &Preprocessing| {
            let slices = preprocessing.slices(&scan)?;
            outputs.check_memory(&slices, preprocessing, free_bytes)?;
            check_scale(&slices).map(|()| slices)
        };
        let views = outputs.check(&targets, &protected).and_then(|()| preprocessings.iter().map(view).collect());
        let views = views.with_context(|| source.path().display().to_string())?;
        Ok(((targets, outputs.overlays.then_some(scan)), views))
    };
    let bytes = |path: &PathBuf| fs::metadata(path).map_or(0, |file| file.len() as usize);
    // A voxel's probabilities take as much as two voxels do for each class.
    let per_byte = VOXELS_PER_BYTE * if outputs.probabilities { 1 + 2 * classes.count() } else { 1 };
    let voxels = |(source, _): &(Source, String)| per_byte * source.paths.iter().map(bytes).sum::<usize>();
    let predictor = predictor.shared();
    failures.bar.set_length(jobs.len() as u64);
    // Whole batches, and a file for every core.
    let together = rayon::current_num_threads().next_multiple_of(predictor.batch());
    let written = lanes::each_group(&jobs, together, voxels, |group| {
        let prepared: Vec<_> = group.par_iter().map(prepare).collect();
        let (ready, scans): (Vec<_>, Vec<_>) = failures.report(prepared).into_iter().unzip();
        let results = ready.into_par_iter().zip(predictor.predict(&scans, outputs.probabilities)?);
        let results = results.map(|((targets, scan), prediction)| outputs.write(&targets, prediction, scan, classes));
        let written = failures.report(results.collect::<Vec<_>>()).len();
        failures.bar.inc(group.len() as u64);
        Ok(written)
    });
    let (written, count) = (written?.into_iter().sum(), failures.count.into_inner());
    failures.bar.finish_and_clear();
    ensure!(count == 0, "{count} of the inputs failed; masks written to {}: {written}", outputs.out.display());
    Ok(written)
}

/// Refuses a scan in other units than the training images, such as 16 bits for 8, whose mask would be nonsense.
fn check_scale(slices: &Slices) -> Result<()> {
    const MOST_DEVIATIONS: f64 = 50.0;
    let values = slices.get(slices.count() / 2)?;
    let away = values.iter().map(|&value| f64::from(value.abs())).sum::<f64>() / values.len() as f64;
    ensure!(
        away <= MOST_DEVIATIONS,
        "its values lie {away:.0} standard deviations from those of the training images; save it with their bit depth and units"
    );
    Ok(())
}

struct Failures {
    bar: ProgressBar,
    count: AtomicUsize,
}

impl Failures {
    /// Prints and counts the errors, and returns the rest.
    fn report<T>(&self, results: impl IntoIterator<Item = Result<T>>) -> Vec<T> {
        let note = |error: &anyhow::Error| {
            self.bar.suspend(|| say(format!("error: {error:#}")));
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
        say(format!("left out   {count} of the scans, such as {first}; to predict on one, name the file itself"));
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
    let mut namesakes = HashMap::<String, Vec<&Path>>::new();
    scans.iter().for_each(|(name, path)| namesakes.entry(name.to_lowercase()).or_default().push(path));
    let mut taken: HashSet<String> =
        namesakes.iter().filter(|(_, all)| all.len() == 1).map(|(name, _)| name.clone()).collect();
    let name_of = |(name, path): &(&str, PathBuf)| {
        let all = &namesakes[&name.to_lowercase()];
        if all.len() == 1 {
            return name.to_string();
        }
        let common = path.ancestors().skip(1).find(|folder| all.iter().all(|other| other.starts_with(folder)));
        let below = common.and_then(|common| path.strip_prefix(common).ok()).unwrap_or(name.as_ref());
        let alone = all.iter().filter(|other| other.parent() == path.parent()).count() == 1;
        let wanted = if alone { below.with_file_name(name.rsplit('/').next().unwrap_or(name)) } else { below.into() };
        let wanted = wanted.to_string_lossy();
        let candidates =
            (1..).map(|number| if number == 1 { wanted.to_string() } else { format!("{wanted}-{number}") });
        candidates.into_iter().find(|candidate| taken.insert(candidate.to_lowercase())).expect("numbers do not run out")
    };
    scans.iter().map(name_of).collect()
}

impl Targets {
    fn all(&self) -> impl Iterator<Item = &PathBuf> {
        [&self.mask].into_iter().chain(&self.probabilities).chain(&self.overlay)
    }
}

impl Outputs {
    fn targets(&self, name: &str, grid: &Grid, classes: &Classes) -> Targets {
        let file = format!("{name}.{}", grid.mask_extension());
        let wanted = classes.foreground.iter().filter(|_| self.probabilities);
        let folder = |value: String| self.out.join(PROBABILITIES).join(value.trim_start_matches('#'));
        Targets {
            mask: self.out.join(format!("{name}.{}", classes.mask_extension(grid))),
            probabilities: wanted.map(|class| folder(class.value.to_string()).join(&file)).collect(),
            overlay: self.overlays.then(|| self.out.join(OVERLAYS).join(format!("{name}.png"))),
        }
    }

    fn check(&self, targets: &Targets, inputs: &HashSet<PathBuf>) -> Result<()> {
        for path in targets.all().filter(|path| path.exists()) {
            let shown = path.display();
            ensure!(!inputs.contains(&real(path)), "its result would replace the input {shown}; choose another --out");
            ensure!(self.overwrite, "{shown} exists; choose another --out, or add --overwrite");
        }
        Ok(())
    }

    /// One slice is held as an input and twice as logits, and the whole scan as a mask and any probabilities.
    fn check_memory(&self, slices: &Slices, preprocessing: &Preprocessing, free: u64) -> Result<()> {
        let classes = preprocessing.classes.count();
        let slice = slices.size().pixels() * (preprocessing.channels + 2 * classes) * size_of::<f32>();
        let whole = slices.grid().voxels() * (1 + usize::from(self.probabilities) * classes * size_of::<u16>());
        let (needed, free) = (HumanBytes((slice + whole) as u64), HumanBytes(free));
        let remedy =
            if whole > slice && self.probabilities { "leave out --probabilities" } else { "cut it into parts" };
        ensure!(needed.0 <= free.0, "its results need {needed} of memory, and {free} is free; {remedy}");
        Ok(())
    }

    fn write(
        &self,
        targets: &Targets,
        mut prediction: Prediction,
        scan: Option<Scan>,
        classes: &Classes,
    ) -> Result<()> {
        for folder in targets.all().filter_map(|path| path.parent()) {
            fs::create_dir_all(folder).with_context(|| format!("cannot make the folder {}", folder.display()))?;
        }
        if self.largest_component {
            let [width, height, depth] = prediction.mask.grid.shape;
            components::keep_largest(&mut prediction.mask.classes, [depth, height, width]);
        }
        prediction.mask.write(&targets.mask, classes)?;
        for (class, path) in targets.probabilities.iter().enumerate() {
            prediction.write_probabilities(class, path)?;
        }
        if let Some((path, scan)) = targets.overlay.as_ref().zip(scan) {
            let (mask, colour) = (&prediction.mask, |class: u8| classes.foreground[usize::from(class) - 1].colour);
            atomic::write(path, overlay::outlined_png(&scan, mask.fullest_slice(), None, &[(mask, &colour)])?)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
