//! Pairs images with annotations, which say themselves what they belong to.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rayon::prelude::*;

use super::drawings::{self, Annotations, COCO, RUN_LENGTHS};
use super::endings::Endings;
use super::kinds::{Entry, Found, add_chosen};
use super::names::{Name, Vocabulary, folder_subset, shared_folders};
use super::pairs::{Layout, MaskFile};
use super::references::Uids;
use crate::data::cases::options::{DataOptions, RleOrder};
use crate::data::cases::source::{Parts, Source, relative};
use crate::data::formats::annotations::labelme;
use crate::data::formats::dicom::references_of;
use crate::data::refusal::all_or_refuse;
use crate::data::voxels::Label;

/// The images, and the annotations that have been found for each.
struct Annotated<'a> {
    folder: &'a Path,
    images: Vec<Entry>,
    found: Vec<Vec<Found>>,
    formats: BTreeSet<&'static str>,
}

/// Adds nothing where no image has an annotation.
pub fn add_pairs(
    files: &[PathBuf],
    sources: &[Source],
    folder: &Path,
    options: &DataOptions,
    layout: &mut Layout,
) -> Result<()> {
    let (dicom, images): (Vec<_>, Vec<_>) = sources.iter().partition(|source| source.parts == Parts::Annotation);
    let (shared, vocabulary) = (shared_folders(images.iter().map(|image| image.name.as_str())), Vocabulary::new(&[]));
    let entry = |source: &Source| Entry {
        name: Name::new(&source.name, shared, &vocabulary),
        source: source.clone(),
        series: None,
    };
    let (found, images) = (images.iter().map(|_| Vec::new()).collect(), images.into_iter().map(entry).collect());
    let mut annotated = Annotated { folder, images, found, formats: BTreeSet::new() };
    annotated.add_dicom(&dicom, layout)?;
    let endings = Endings::of(annotated.images.iter().map(|image| &image.source));
    for file in drawings::find(files, folder, &endings)? {
        annotated.add_drawings(file, &endings, options, layout)?;
    }
    let Annotated { images, mut found, formats, .. } = annotated;
    if formats.is_empty() {
        return Ok(());
    }

    let drawings = || found.iter().flatten().filter_map(|own| own.file.drawing.as_ref());
    let drawn = || drawings().filter(|drawing| !drawing.objects.is_empty());
    ensure!(
        drawn().next().is_none() || !drawn().all(|drawing| drawing.has_no_regions()),
        "the annotations in {} are boxes, lines or points, and segmentation needs outlines; export polygons or masks",
        folder.display()
    );
    if drawings().flat_map(|drawing| &drawing.objects).any(|object| object.value == labelme::IGNORE) {
        layout.labels.ignore.extend(Label::number(labelme::IGNORE.into()));
    }
    found.iter_mut().for_each(|own| number_equal_kinds(own));
    layout.description = format!("annotated with {}", Vec::from_iter(formats).join(" and "));
    add_chosen(images, found, folder, options, layout)
}

/// Two annotations of one image may be those of two observers, so they are not joined unasked.
fn number_equal_kinds(found: &mut [Found]) {
    let mut uses = HashMap::<String, usize>::new();
    found.iter().for_each(|own| *uses.entry(own.kind.clone()).or_default() += 1);
    for (own, number) in found.iter_mut().filter(|own| uses[&own.kind] > 1).zip(1..) {
        own.kind += &format!("/copy{number}");
    }
}

impl Annotated<'_> {
    fn add_dicom(&mut self, files: &[&Source], layout: &mut Layout) -> Result<()> {
        let references = files.par_iter().map(|file| references_of(file.path())).collect();
        let references = all_or_refuse("these annotations cannot be read", references)?;
        let uids = std::cell::LazyCell::new(|| Uids::of(&self.images));
        for (file, references) in files.iter().zip(references) {
            match uids.find(&references) {
                Ok(image) => {
                    self.formats.insert(if references.kind.starts_with("SEG") { "DICOM SEG" } else { "RTSTRUCT" });
                    self.found[image].push(Found { file: MaskFile::at(file.path()), kind: references.kind });
                }
                Err(reason) => layout.leave_out(self.folder, file.path(), reason),
            }
        }
        Ok(())
    }

    fn add_drawings(
        &mut self,
        file: Annotations,
        endings: &Endings,
        options: &DataOptions,
        layout: &mut Layout,
    ) -> Result<()> {
        let (Annotations { path, format, drawings }, mut placed, mut missing) = (file, Vec::new(), Vec::new());
        for (mut names, drawing) in drawings {
            match self.image_named(&names, path, endings)? {
                Some(image) => placed.push((image, drawing)),
                None => missing.extend(names.pop()),
            }
        }
        if let Some(first) = missing.first() {
            let reason = format!("{} of the images that it annotates are not here, such as {first}", missing.len());
            layout.leave_out(self.folder, path, reason);
        }
        let order = match format {
            RUN_LENGTHS => options.rle_order.or_else(|| drawings::rle_order(&placed, &self.images)),
            _ => Some(RleOrder::Columns),
        };
        let order = order.with_context(|| {
            format!(
                "the images do not show how the runs in {} count their pixels. Give --rle-order columns, which is \
                 Kaggle's usual order, or --rle-order rows. The sheet of `d2hu inspect` shows the result",
                path.display()
            )
        })?;
        // A file for many images may be one of several, such as `instances_train.json`.
        let own_name = [COCO, RUN_LENGTHS]
            .contains(&format)
            .then(|| relative(path.file_stem().unwrap_or_default().as_ref(), self.folder));
        for (image, mut drawing) in placed {
            drawing.runs_in_rows = order == RleOrder::Rows;
            let subset = &mut self.images[image].name.subset;
            *subset = subset.or(own_name.as_deref().and_then(folder_subset));
            let file = MaskFile { drawing: Some(drawing), ..MaskFile::at(path) };
            self.found[image].push(Found { file, kind: own_name.clone().unwrap_or(format.into()) });
            self.formats.insert(format);
        }
        Ok(())
    }

    /// The image that the annotation at `path` calls by one of these `names`. A name may be a path on another computer.
    fn image_named(&self, names: &[String], path: &Path, endings: &Endings) -> Result<Option<usize>> {
        let home = relative(path.parent().unwrap_or(path), self.folder);
        let texts = names.iter().flat_map(|name| {
            let shorter = name.match_indices(['/', '\\']).map(|(at, _)| name[at + 1..].to_owned());
            [format!("{home}/{name}"), name.clone()].into_iter().chain(shorter)
        });
        let Some(found) = texts.map(|text| endings.find(&text)).find(|found| !found.is_empty()) else {
            return Ok(None);
        };
        // Images of one name are told apart by their side of the split, and then by the folders that they share with it.
        let own = relative(&path.with_extension(""), self.folder);
        let side = own.rsplit('/').find_map(folder_subset);
        let nearness = |&at: &usize| {
            let Entry { name, source, .. } = &self.images[at];
            (
                name.subset == side,
                source.name.rsplit('/').skip(1).filter(|part| home.split('/').any(|own| own == *part)).count(),
            )
        };
        let nearest = found.iter().map(nearness).max();
        match Vec::from_iter(found.iter().copied().filter(|at| Some(nearness(at)) == nearest))[..] {
            [first, second, ..] => {
                let [first, second] = [first, second].map(|at| relative(self.images[at].source.path(), self.folder));
                bail!("{} could annotate {first} or {second}. Leave one out with --exclude PATTERN", path.display())
            }
            ref only => Ok(only.first().copied()),
        }
    }
}
