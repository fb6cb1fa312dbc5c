//! Pairs a DICOM SEG or RTSTRUCT with the series that it refers to, wherever the two lie and whatever they are called.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::PathBuf;

use rayon::prelude::*;

use super::kinds::Entry;
use crate::data::formats::Format;
use crate::data::formats::dicom::{References, identity_of};

/// The DICOM images, by their UIDs.
#[derive(Default)]
pub struct Uids<'a> {
    images: &'a [Entry],
    by_series: HashMap<String, Vec<usize>>,
    by_frame_of_reference: HashMap<String, Vec<usize>>,
    /// Those that are one file. Radiographs may share a series.
    by_instance: HashMap<String, Vec<usize>>,
}

impl<'a> Uids<'a> {
    pub fn of(images: &'a [Entry]) -> Self {
        let identity = |image: &Entry| {
            identity_of(Some(image.source.path()).filter(|path| Format::of(path) == Some(Format::Dicom))?)
        };
        let (identities, mut uids): (Vec<_>, _) =
            (images.par_iter().map(identity).collect(), Self { images, ..Self::default() });
        for (at, identity) in identities.into_iter().enumerate().filter_map(|(at, own)| Some((at, own?))) {
            if images[at].source.paths.len() == 1 {
                uids.by_instance.entry(identity.instance).or_default().push(at);
            } else {
                uids.by_series.entry(identity.series).or_default().push(at);
                uids.by_frame_of_reference.entry(identity.frame_of_reference).or_default().push(at);
            }
        }
        uids
    }

    /// The one image that an annotation is of, or why there is none.
    pub fn find(&self, references: &References) -> Result<usize, &'static str> {
        let among = |index: &HashMap<String, Vec<usize>>, uids: &HashSet<String>| -> BTreeSet<usize> {
            uids.iter().filter_map(|uid| index.get(uid)).flatten().copied().collect()
        };
        // Several series may share a frame of reference, so that counts only where the annotation names none.
        let mut found = match references.series.is_empty() {
            true => among(&self.by_frame_of_reference, &references.frames_of_reference),
            false => among(&self.by_series, &references.series),
        };
        let is_named =
            |path: &PathBuf| identity_of(path).is_some_and(|own| references.instances.contains(&own.instance));
        if found.len() > 1 && !references.instances.is_empty() {
            found.retain(|&at| self.images[at].source.paths.iter().any(is_named));
        }
        if found.is_empty() {
            found = among(&self.by_instance, &references.instances);
        }
        match Vec::from_iter(found)[..] {
            [image] => Ok(image),
            [] => Err("the images that it refers to are not here"),
            _ => Err("it refers to several scans; name its own in a manifest"),
        }
    }
}
