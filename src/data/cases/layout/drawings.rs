//! Finds the annotations of pictures in a folder. The content of a file tells its format, and names its images.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rayon::prelude::*;

use super::endings::Endings;
use super::kinds::Entry;
use crate::data::cases::options::RleOrder;
use crate::data::cases::source::relative;
use crate::data::formats::annotations::{Drawing, coco, labelme, run_lengths, yolo};
use crate::data::formats::{Wanted, read_text};
use crate::data::refusal::all_or_refuse;
use crate::data::voxels::outline;

/// An annotation file is held in memory whole.
const LARGEST_FILE: u64 = 1 << 30;
const UNREADABLE: &str = "these annotations cannot be read; repair them, or leave them out with --exclude";

/// What one file draws.
pub struct Annotations<'a> {
    pub path: &'a Path,
    pub format: &'static str,
    /// Each with the names that its image may have, the likeliest first.
    pub drawings: Vec<(Vec<String>, Drawing)>,
}

pub const COCO: &str = "COCO";
pub const RUN_LENGTHS: &str = "run lengths";

/// Every annotation among `files`. Other files with the same extensions are passed over.
pub fn find<'a>(files: &'a [PathBuf], folder: &Path, images: &Endings) -> Result<Vec<Annotations<'a>>> {
    let read = |path: &'a PathBuf| {
        let found = match path.extension()?.to_ascii_lowercase().to_str()? {
            "json" => read_json(path, folder),
            "csv" | "tsv" => read_table(path),
            _ => return None,
        };
        found.with_context(|| path.display().to_string()).transpose()
    };
    let mut found = all_or_refuse(UNREADABLE, files.par_iter().filter_map(read).collect())?;
    found.extend(find_yolo(files, folder, images)?);
    Ok(found)
}

fn check_size(path: &Path) -> Result<()> {
    ensure!(path.metadata()?.len() <= LARGEST_FILE, "it is too large, as the limit is 1 GiB; split it");
    Ok(())
}

/// The path of a file without its extension, which is that of its image if that lies beside it.
fn namesake(path: &Path, folder: &Path) -> String {
    relative(&path.with_extension(""), folder)
}

fn read_json<'a>(path: &'a Path, folder: &Path) -> Result<Option<Annotations<'a>>> {
    check_size(path)?;
    // The keys are looked for in the text, so that a file that is cut short or in another encoding is named.
    let text = read_text(path);
    let seen = if text.is_ok() { String::new() } else { String::from_utf8_lossy(&std::fs::read(path)?).into_owned() };
    let has = |key: &str| text.as_ref().unwrap_or(&seen).contains(&format!("\"{key}\""));
    let (format, drawings) = if has("shapes") && has("flags") || has("imagePath") {
        let (image, drawing) = labelme::parse(&text?)?;
        // Files are often renamed together, which leaves the path inside out of date.
        ("labelme", vec![(vec![namesake(path, folder), image], drawing)])
    } else if has("images") && has("file_name") || has("annotations") && has("image_id") {
        // A test set lists its images alone.
        if !has("image_id") && serde_json::from_str::<serde::de::IgnoredAny>(text.as_ref().unwrap_or(&seen)).is_ok() {
            return Ok(None);
        }
        (COCO, coco::parse(&text?)?.into_iter().map(|(image, drawing)| (vec![image], drawing)).collect())
    } else {
        return Ok(None);
    };
    Ok(Some(Annotations { path, format, drawings }))
}

fn read_table(path: &Path) -> Result<Option<Annotations<'_>>> {
    // A competition's `sample_submission.csv` has made-up runs for its test images.
    if path.file_name().is_some_and(|name| name.to_string_lossy().to_lowercase().contains("submission")) {
        return Ok(None);
    }
    check_size(path)?;
    let named =
        |drawings: Vec<(String, Drawing)>| drawings.into_iter().map(|(image, own)| (vec![image], own)).collect();
    Ok(run_lengths::read(path)?.map(|drawings| Annotations { path, format: RUN_LENGTHS, drawings: named(drawings) }))
}

/// Text files that are named after images are YOLO's labels, if any of them reads as such.
fn find_yolo<'a>(files: &'a [PathBuf], folder: &Path, images: &Endings) -> Result<Vec<Annotations<'a>>> {
    let has_image =
        |path: &Path| !images.find(&relative(Path::new(path.file_stem().unwrap_or_default()), folder)).is_empty();
    let labels: Vec<&PathBuf> =
        files.iter().filter(|path| path.extension().is_some_and(|own| own == "txt") && has_image(path)).collect();
    let parse = |path: &Path, names: &yolo::ClassNames| {
        let drawing = check_size(path).and_then(|()| yolo::parse(&read_text(path)?, names));
        drawing.with_context(|| path.display().to_string())
    };
    if !labels.iter().any(|path| parse(path, &Default::default()).is_ok_and(|own| !own.objects.is_empty())) {
        return Ok(Vec::new());
    }
    let mut lists = Vec::new();
    for path in files {
        lists.extend(yolo::class_names(path).with_context(|| path.display().to_string())?.map(|names| (path, names)));
    }
    if let Some((other, _)) = lists.iter().find(|(_, names)| *names != lists[0].1) {
        bail!("{} and {} name different classes; leave one out with --exclude", lists[0].0.display(), other.display());
    }
    let names = lists.pop().map(|(_, names)| names).unwrap_or_default();
    let read = |path: &'a PathBuf| {
        let image = format!("/{}", namesake(path, folder)).replace("/labels/", "/images/");
        Ok(Annotations { path, format: "YOLO", drawings: vec![(vec![image[1..].into()], parse(path, &names)?)] })
    };
    all_or_refuse(UNREADABLE, labels.into_par_iter().map(read).collect())
}

/// The order in which a table's runs count the pixels, if some of its `drawings` tell it. The wrong order breaks an object
/// into streaks. On a square image it only transposes it, and the image's edges have to tell.
pub fn rle_order(drawings: &[(usize, Drawing)], images: &[Entry]) -> Option<RleOrder> {
    const SAMPLED: usize = 16;
    let drawn: Vec<_> = drawings.iter().filter(|(_, drawing)| !drawing.objects.is_empty()).collect();
    let vote = |(image, drawing): &&(usize, Drawing)| {
        let scan = images[*image].source.read().ok()?;
        let paint = |runs_in_rows| Drawing { runs_in_rows, ..drawing.clone() }.paint(&scan.grid, Wanted::default());
        let [columns, rows] = [paint(false).ok()?, paint(true).ok()?]
            .map(|mask| Vec::from_iter(mask.samples.into_f32().into_iter().map(|value| u8::from(value != 0.0))));
        let [in_columns, in_rows] = [&columns, &rows].map(|mask| outline::outline(mask, scan.grid.shape[0]).count());
        let by_shape = (in_columns.max(in_rows) > 2 * in_columns.min(in_rows)).then_some(in_rows < in_columns);
        Some(by_shape.or_else(|| outline::second_fits(&scan, [&columns, &rows])))
    };
    let votes: Vec<_> = drawn.par_iter().step_by(drawn.len().div_ceil(SAMPLED).max(1)).filter_map(vote).collect();
    // Where no case can be read, the order does not matter, and the files are named next.
    let in_rows = if votes.is_empty() { false } else { outline::agreed(&[], &votes)? };
    Some(if in_rows { RleOrder::Rows } else { RleOrder::Columns })
}
