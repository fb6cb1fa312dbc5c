//! An image may have several kinds of mask, such as one for each observer or organ. The options choose among them.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::Path;

use anyhow::{Result, bail, ensure};

use super::names::Name;
use super::pairs::{Layout, MaskFile, Pair};
use crate::data::cases::options::DataOptions;
use crate::data::cases::source::Source;
use crate::data::formats::simplified;
use crate::data::voxels::MAX_CLASSES;

/// A scan or a mask that is not paired yet.
pub struct Entry {
    pub source: Source,
    pub name: Name,
    /// The series that it is one slice of, where slices have masks of their own.
    pub series: Option<String>,
}

/// A mask of an image, and its kind: what sets it apart from that image's other masks, such as an observer.
pub struct Found {
    pub file: MaskFile,
    pub kind: String,
}

/// Adds a pair for each image that has masks of the chosen kinds among those `found` for it.
pub fn add_chosen(
    images: Vec<Entry>,
    found: Vec<Vec<Found>>,
    folder: &Path,
    options: &DataOptions,
    layout: &mut Layout,
) -> Result<()> {
    let chosen = choose_kinds(&found, &images, options, layout)?;
    for (image, found) in images.into_iter().zip(found) {
        let mut masks = Vec::new();
        for Found { file, kind } in found {
            match chosen.get(&kind) {
                Some(&class) => masks.push(MaskFile { class, ..file }),
                None => layout.leave_out(folder, &file.path, "--masks does not name its kind"),
            }
        }
        match masks.is_empty() {
            true => layout.leave_out(folder, image.source.path(), "it has no mask"),
            false => layout.pairs.push(Pair {
                image: image.source,
                masks,
                group: image.series,
                likely_group: None,
                subset: image.name.subset,
            }),
        }
    }
    Ok(())
}

/// The kinds of mask to use, each with its class if it is one.
fn choose_kinds(
    found: &[Vec<Found>],
    images: &[Entry],
    options: &DataOptions,
    layout: &mut Layout,
) -> Result<BTreeMap<String, Option<u8>>> {
    let kinds_of = |masks: &[Found]| masks.iter().map(|mask| mask.kind.clone()).collect::<BTreeSet<_>>();
    let kinds: BTreeSet<String> = found.iter().flat_map(|masks| kinds_of(masks)).collect();
    let listed = |kinds: &BTreeSet<String>| kinds.iter().take(12).cloned().collect::<Vec<_>>().join(", ");
    let mut chosen: Vec<(String, BTreeSet<String>)> = Vec::new();
    for name in &options.masks {
        // The closest reading wins, so that `mask` is not also `mask_fov`.
        let wanted = simplified(name);
        let readings: [&dyn Fn(&str) -> bool; 3] = [
            &|kind| simplified(kind) == wanted,
            &|kind| kind.split('/').any(|part| simplified(part) == wanted),
            &|kind| simplified(kind).contains(&wanted),
        ];
        let matching =
            |test: &dyn Fn(&str) -> bool| kinds.iter().filter(|kind| test(kind)).cloned().collect::<BTreeSet<_>>();
        match readings.into_iter().map(matching).find(|kinds| !kinds.is_empty()) {
            Some(kinds) => chosen.push((name.clone(), kinds)),
            // The name was that of an extension.
            None if kinds.len() <= 1 && kinds.iter().all(String::is_empty) => {
                chosen.push((name.clone(), kinds.clone()))
            }
            None => bail!("--masks {name} names no kind of mask here; there are {}", listed(&kinds)),
        }
    }
    if options.masks.is_empty() && options.class_per_mask {
        let mut by_name = BTreeMap::<String, BTreeSet<String>>::new();
        for kind in &kinds {
            by_name.entry(kind.rsplit('/').next().unwrap_or(kind).into()).or_default().insert(kind.clone());
        }
        chosen = by_name.into_iter().collect();
    } else if options.masks.is_empty() {
        chosen.push((String::new(), kinds));
    }

    for (image, masks) in images.iter().zip(found.iter()) {
        for (_, kinds) in &chosen {
            let own = &kinds_of(masks) & kinds;
            if let (Some(first), 2..) = (
                own.iter().find(|kind| !kind.is_empty()),
                own.iter().map(|kind| simplified(kind)).collect::<HashSet<_>>().len(),
            ) {
                bail!(
                    "{} has {} kinds of mask: {}. Choose one with --masks {first:?}, join several by listing them there \
                     with commas, or make each a class with --class-per-mask",
                    image.source.name,
                    own.len(),
                    listed(&own)
                );
            }
        }
    }
    if options.class_per_mask {
        ensure!(
            chosen.len() <= MAX_CLASSES,
            "there are {} kinds of mask, and the limit is {MAX_CLASSES}",
            chosen.len()
        );
        layout.class_per_mask = chosen.iter().map(|(name, _)| name.clone()).collect();
    }
    let class = |at: usize| options.class_per_mask.then(|| at as u8 + 1);
    Ok(chosen
        .into_iter()
        .enumerate()
        .flat_map(|(at, (_, kinds))| kinds.into_iter().map(move |kind| (kind, class(at))))
        .collect())
}
