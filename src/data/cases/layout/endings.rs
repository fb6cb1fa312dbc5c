//! Finds the image that a table or an annotation names.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use crate::data::cases::source::{Source, stem};

/// Images by each ending of their paths, in any letter case and with or without the extension.
pub struct Endings(HashMap<String, Vec<usize>>);

impl Endings {
    pub fn of<'a>(images: impl Iterator<Item = &'a Source>) -> Self {
        let mut places = HashMap::<String, Vec<usize>>::new();
        for (at, image) in images.enumerate() {
            let name = image.name.to_lowercase();
            let endings = [0].into_iter().chain(name.match_indices('/').map(|(at, _)| at + 1));
            endings.for_each(|start| places.entry(name[start..].into()).or_default().push(at));
        }
        Self(places)
    }

    /// For images whose names are no longer their paths.
    pub fn of_renamed<'a>(images: impl Iterator<Item = &'a Source>) -> Self {
        let mut places = HashMap::<String, Vec<usize>>::new();
        for (at, image) in images.enumerate() {
            let names = image.possible_names().into_iter().chain([image.name.clone()]).map(|name| name.to_lowercase());
            BTreeSet::from_iter(names).into_iter().for_each(|name| places.entry(name).or_default().push(at));
        }
        Self(places)
    }

    /// The images that `text` may mean.
    pub fn find(&self, text: &str) -> &[usize] {
        let text = text.trim().replace('\\', "/");
        let key = Path::new(text.trim_start_matches("./")).with_file_name(stem(text.as_ref()));
        self.0.get(&key.to_string_lossy().to_lowercase()).map_or(&[], Vec::as_slice)
    }
}
