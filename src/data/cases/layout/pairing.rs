//! Pairs masks with images by their names and folders.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use rayon::prelude::*;

use super::kinds::{Entry, Found, add_chosen};
use super::names::{Name, Vocabulary, says_no_modality, shared_folders};
use super::pairs::{Layout, MaskFile};
use crate::data::cases::channels::{self, Joined};
use crate::data::cases::options::DataOptions;
use crate::data::cases::source::{Parts, Source, join_channels, relative};
use crate::data::formats::{Role, holds_its_mask, may_have_spacing};

pub fn add_pairs(sources: Vec<Source>, folder: &Path, options: &DataOptions, layout: &mut Layout) -> Result<()> {
    let vocabulary = Vocabulary::new(&options.masks);
    let depth = shared_folders(sources.iter().map(|source| source.name.as_str()));
    let shared: String = sources.iter().take(1).flat_map(|first| first.name.split_inclusive('/').take(depth)).collect();
    let entry = |source: Source| Entry {
        name: Name::new(source.name.strip_prefix(&shared).unwrap_or(&source.name), 0, &vocabulary),
        source,
        series: None,
    };
    let (mut images, mut masks) = separate(sources.into_iter().map(entry).collect(), &vocabulary);
    // An annotation whose references lead nowhere may still be a mask by its name, where there are no others.
    let is_annotation = |entry: &mut Entry| entry.source.parts == Parts::Annotation;
    for unused in images.extract_if(.., is_annotation) {
        layout.leave_out(
            folder,
            unused.source.path(),
            "it is an annotation whose images are not here, or have mask files",
        );
    }
    if !masks.iter_mut().all(is_annotation) {
        for unused in masks.extract_if(.., is_annotation) {
            layout.leave_out(folder, unused.source.path(), "it is an annotation, and the mask files are used");
        }
    }

    layout.channel_names = match options.channels.as_deref() {
        Some(names) => names.to_vec(),
        None => find_channels(&images, &masks, &vocabulary, entry).unwrap_or_default(),
    };
    if !layout.channel_names.is_empty() {
        let sources = images.into_iter().map(|image| image.source).collect();
        let Joined { whole, faulty, others } = channels::join(sources, &layout.channel_names, |own| own.name.clone());
        let names = layout.channel_names.join(", ");
        let others = others.into_iter().map(|source| (source, format!("it is none of the channels {names}")));
        faulty.into_iter().chain(others).for_each(|(source, reason)| layout.leave_out(folder, source.path(), reason));
        images = whole.into_iter().map(entry).collect();
    }

    // Where no file is called a mask, a name that is another's with a suffix is one: `Image_01L_1stHO`.
    let usual = Vocabulary::new(&[]);
    let is_usual = |name: Name| name.mask_word || name.folder_role == Some(Role::Mask);
    let by_suffix = !masks.iter().any(|mask| is_usual(Name::new(&mask.source.name, depth, &usual)));
    if by_suffix {
        let keys: HashSet<_> =
            images.iter().map(|image| (image.name.context.clone(), image.name.key(usize::MAX))).collect();
        let masked: HashSet<String> = masks.iter().map(|mask| mask.name.key(usize::MAX)).collect();
        let suffixed: Vec<Entry>;
        (suffixed, images) = images.into_iter().partition(|Entry { name, source, .. }| {
            let mut shorter = name.cuts(&vocabulary, true).into_iter().map(|count| name.key(count));
            shorter.any(|key| key != name.key(usize::MAX) && keys.contains(&(name.context.clone(), key)))
                && !masked.contains(&name.key(usize::MAX))
                && !holds_its_mask(source.path())
        });
        masks.extend(suffixed);
    }
    layout.channel_files = channel_files(&images, &masks);
    let images = join_channels(images.into_iter().map(|image| image.source).collect(), layout.channel_files);
    let images = with_masked_slices(images, &masks, folder, entry);
    // A series of masks is read one file at a time, beside a series of images that has been taken apart.
    let slices = |mask: Entry| mask.source.paths.into_iter().map(|path| entry(Source::below(folder, &path)));
    let masks: Vec<Entry> = masks.into_iter().flat_map(slices).collect();

    let matcher = Matcher::new(&images, &vocabulary, by_suffix);
    let (mut found, mut unnamed) = (Vec::from_iter(images.iter().map(|_| Vec::new())), Vec::new());
    for mask in &masks {
        match matcher.by_name(&mask.name, mask.source.path(), folder)? {
            Some((image, kind)) => found[image].push(Found { file: MaskFile::at(mask.source.path()), kind }),
            None => unnamed.push(mask),
        }
    }
    let owners: Vec<_> =
        unnamed.iter().map(|mask| matcher.by_folder(&mask.name).filter(|&at| found[at].is_empty())).collect();
    // An object's name is a kind of mask if other cases use it too, as `liver` is and a random name is not.
    let mut users = HashMap::<String, HashSet<usize>>::new();
    unnamed.iter().zip(&owners).for_each(|(mask, owner)| users.entry(mask.name.tag(0)).or_default().extend(owner));
    for (mask, owner) in unnamed.into_iter().zip(owners) {
        let tag = Some(mask.name.tag(0)).filter(|tag| users[tag].len() > 1).unwrap_or_default();
        match owner {
            Some(at) => {
                found[at].push(Found { file: MaskFile::at(mask.source.path()), kind: kind(&mask.name, &[], tag) })
            }
            None => layout.leave_out(folder, mask.source.path(), "it is a mask without an image"),
        }
    }
    images.par_iter().zip(&mut found).filter(|(_, found)| found.is_empty()).for_each(|(image, found)| {
        found.extend(
            holds_its_mask(image.source.path())
                .then(|| Found { file: MaskFile::at(image.source.path()), kind: String::new() }),
        );
    });

    layout.description = "paired by name".into();
    add_chosen(images, found, folder, options, layout)
}

/// The names of the channels, where most cases have the same few scans beside one mask.
fn find_channels(
    images: &[Entry],
    masks: &[Entry],
    vocabulary: &Vocabulary,
    entry: impl Fn(Source) -> Entry,
) -> Option<Vec<String>> {
    let names: Vec<&str> = images.iter().map(|image| image.source.name.as_str()).collect();
    let with_masks = |images: &[Entry], by_folder: bool| -> HashSet<usize> {
        let matcher = Matcher::new(images, vocabulary, false);
        let by_name = |mask: &Entry| Some(matcher.by_name(&mask.name, mask.source.path(), Path::new("")).ok()??.0);
        masks
            .iter()
            .filter_map(|mask| by_name(mask).or_else(|| matcher.by_folder(&mask.name).filter(|_| by_folder)))
            .collect()
    };
    let owners = std::cell::LazyCell::new(|| with_masks(images, false));
    // Beside `images`, a folder of the same names holds something made from them, such as overlays or predictions.
    channels::candidates(&names).filter(|found| !found.iter().any(|name| says_no_modality(name))).find(|found| {
        // Scans with a mask each are cases of their own. So is a picture with one, since its neighbour may be the other eye.
        let mut cases = HashSet::new();
        let is_shared = |&at: &usize| {
            let case = channels::channel_and_case(names[at], found);
            case.is_none_or(|(_, case)| cases.insert(case) && may_have_spacing(images[at].source.path()))
        };
        let joined = || {
            let sources = images.iter().map(|image| image.source.clone()).collect();
            Vec::from_iter(channels::join(sources, found, |own| own.name.clone()).whole.into_iter().map(&entry))
        };
        owners.iter().all(is_shared) && 2 * with_masks(&joined(), true).len() > owners.len()
    })
}

/// Those of a folder's scans that are called masks, and have their image among the others.
pub fn masks_among(sources: &[Source]) -> Vec<Source> {
    let (vocabulary, shared) = (Vocabulary::new(&[]), shared_folders(sources.iter().map(|own| own.name.as_str())));
    let entry = |source: Source| Entry { name: Name::new(&source.name, shared, &vocabulary), source, series: None };
    let (images, masks) = separate(sources.iter().cloned().map(entry).collect(), &vocabulary);
    let matcher = Matcher::new(&images, &vocabulary, false);
    // An error means that it has several images.
    let has_image = |Entry { name, source, .. }: &Entry| {
        !matches!(matcher.by_name(name, source.path(), Path::new("")), Ok(None))
            || !name.context.is_empty() && matcher.by_folder(name).is_some()
    };
    masks.into_iter().filter(has_image).map(|mask| mask.source).collect()
}

/// The images and the masks. A mask's name among the images marks a mask, unless a masks' folder has that very name.
fn separate(entries: Vec<Entry>, vocabulary: &Vocabulary) -> (Vec<Entry>, Vec<Entry>) {
    let in_folders = entries.iter().filter(|entry| entry.name.folder_role == Some(Role::Mask));
    let in_folders: HashSet<String> = in_folders.map(|entry| entry.name.exact_key()).collect();
    let plain = entries.iter().filter(|entry| entry.name.folder_role != Some(Role::Mask) && !entry.name.mask_word);
    let plain: HashSet<String> = plain.map(|entry| entry.name.key(usize::MAX)).collect();
    entries.into_iter().partition(|Entry { name, source, .. }| {
        let own_ending = source.path().extension().is_some_and(|ending| vocabulary.is_own(&ending.to_string_lossy()));
        let has_image = || name.cuts(vocabulary, false).into_iter().any(|count| plain.contains(&name.key(count)));
        let named = name.mask_word && (!in_folders.contains(&name.exact_key()) || has_image());
        !(name.folder_role == Some(Role::Mask) || named || own_ending)
    })
}

/// The number of channels, where every image ends in `_0000`, `_0001` and so on and no mask does.
fn channel_files(images: &[Entry], masks: &[Entry]) -> usize {
    let channel = |entry: &Entry| {
        let (_, number) = entry.name.stem.rsplit_once("_00").filter(|(_, number)| number.len() == 2)?;
        number.parse::<usize>().ok()
    };
    let stems: HashSet<&str> = masks.iter().map(|mask| mask.name.stem.as_str()).collect();
    let has_mask = |image: &Entry| image.name.stem.strip_suffix("_0000").is_some_and(|case| stems.contains(case));
    let highest = images.iter().try_fold(0, |highest, image| Some(channel(image)?.max(highest)));
    highest.filter(|_| images.iter().any(has_mask)).map_or(0, |highest| highest + 1)
}

/// Takes apart each series whose slices have masks of their own.
fn with_masked_slices(
    images: Vec<Source>,
    masks: &[Entry],
    folder: &Path,
    entry: impl Fn(Source) -> Entry,
) -> Vec<Entry> {
    let files = masks.iter().flat_map(|mask| &mask.source.paths);
    let keys: HashSet<String> = files.map(|path| entry(Source::below(folder, path)).name.key(usize::MAX)).collect();
    let mut entries = Vec::new();
    for image in images {
        let slice = |path: &PathBuf| Entry { series: Some(image.name.clone()), ..entry(Source::below(folder, path)) };
        let slices: Vec<Entry> = image.paths.iter().filter(|_| image.parts == Parts::Series).map(slice).collect();
        match slices.iter().filter(|slice| keys.contains(&slice.name.key(usize::MAX))).count() > 1 {
            true => entries.extend(slices),
            false => entries.push(entry(image)),
        }
    }
    entries
}

struct Matcher<'a> {
    images: &'a [Entry],
    vocabulary: &'a Vocabulary,
    by_suffix: bool,
    /// The images under each key, and under each key with a context. Exact keys start with a slash, which no other has.
    by_key: HashMap<String, Namesakes<'a>>,
    by_place: HashMap<(String, &'a [String]), Vec<usize>>,
    /// The images in or below each context.
    below: HashMap<&'a [String], Vec<usize>>,
}

/// The images that share a key. There may be one for each case, so they are found by their folders.
#[derive(Default)]
struct Namesakes<'a> {
    all: Vec<usize>,
    by_folder: HashMap<&'a str, Vec<usize>>,
    /// Each image under the rarest of its folders alone, if it has any.
    by_rarest: HashMap<Option<&'a str>, Vec<usize>>,
}

impl<'a> Namesakes<'a> {
    fn index(&mut self, images: &'a [Entry]) {
        let folders = |at: usize| images[at].name.context.iter().map(String::as_str);
        for &at in &self.all {
            folders(at).for_each(|folder| self.by_folder.entry(folder).or_default().push(at));
        }
        for &at in &self.all {
            let rarest = folders(at).min_by_key(|folder| self.by_folder[folder].len());
            self.by_rarest.entry(rarest).or_default().push(at);
        }
    }

    /// At least those whose folders all come in `context`, and those that have all of its folders.
    fn near(&self, context: &[String]) -> Vec<usize> {
        let holding = context.iter().map(|folder| self.by_folder.get(folder.as_str()).map_or(&[][..], Vec::as_slice));
        let deeper = holding.min_by_key(|images| images.len()).filter(|_| self.all.len() > 1).unwrap_or(&self.all);
        let folders = context.iter().map(|folder| Some(folder.as_str())).chain([None]);
        let higher = folders.filter_map(|folder| self.by_rarest.get(&folder)).flatten();
        deeper.iter().chain(higher).copied().collect::<BTreeSet<_>>().into_iter().collect()
    }
}

impl<'a> Matcher<'a> {
    fn new(images: &'a [Entry], vocabulary: &'a Vocabulary, by_suffix: bool) -> Self {
        let (by_key, by_place, below) = Default::default();
        let mut matcher = Self { images, vocabulary, by_suffix, by_key, by_place, below };
        for (at, Entry { name, .. }) in images.iter().enumerate() {
            for key in name.image_keys().into_iter().chain([format!("/{}", name.exact_key())]) {
                matcher.by_place.entry((key.clone(), &name.context)).or_default().push(at);
                matcher.by_key.entry(key).or_default().all.push(at);
            }
            (0..=name.context.len())
                .for_each(|depth| matcher.below.entry(&name.context[..depth]).or_default().push(at));
        }
        matcher.by_key.values_mut().filter(|own| own.all.len() > 1).for_each(|own| own.index(images));
        matcher
    }

    fn same_side(&self, image: usize, mask: &Name) -> bool {
        self.images[image].name.subset.zip(mask.subset).is_none_or(|(image, mask)| image == mask)
    }

    /// The image that a mask is named after, and the mask's kind.
    fn by_name(&self, mask: &Name, path: &Path, folder: &Path) -> Result<Option<(usize, String)>> {
        let tag =
            |count: usize| if count == mask.word_count() { mask.mask_words(self.vocabulary) } else { mask.tag(count) };
        let cuts = mask.cuts(self.vocabulary, self.by_suffix).into_iter().map(|count| (mask.key(count), tag(count), 0));
        // `masks/case7/nucleus3.png` goes with `images/case7.png`.
        let own_folder = mask.context.last().map(|last| (format!("/{}", last.to_lowercase()), String::new(), 1));
        let keys = [(format!("/{}", mask.exact_key()), String::new(), 0)].into_iter().chain(cuts).chain(own_folder);
        for (key, tag, dropped) in keys {
            let context = &mask.context[..mask.context.len() - dropped];
            let candidates = self.by_place.get(&(key.clone(), context)).cloned();
            let candidates = candidates.or_else(|| Some(self.by_key.get(&key)?.near(context)));
            // One may lie deeper than the other, but `benign/4` never goes with `malignant/4`.
            let distance = |image: usize| {
                let own = &self.images[image].name.context;
                let nested = is_within(own, context) || is_within(context, own);
                (nested && self.same_side(image, mask)).then(|| (own.len().abs_diff(context.len()), image))
            };
            let mut near: Vec<_> = candidates.into_iter().flatten().filter_map(distance).collect();
            near.sort();
            match near[..] {
                [] => {}
                [(nearest, first), (next, second), ..] if nearest == next => {
                    let [first, second] = [first, second].map(|at| relative(self.images[at].source.path(), folder));
                    let mask = relative(path, folder);
                    bail!(
                        "{mask} could be the mask of {first} or of {second}. Leave one kind out with --exclude PATTERN"
                    );
                }
                [(_, image), ..] => {
                    let own = &self.images[image].name.context;
                    let extra: Vec<&String> = context.iter().filter(|folder| !own.contains(folder)).collect();
                    return Ok(Some((image, kind(mask, &extra, tag))));
                }
            }
        }
        Ok(None)
    }

    /// The only image in the folder of the case that a mask lies in.
    fn by_folder(&self, mask: &Name) -> Option<usize> {
        let own_folder = !mask.context.is_empty() || self.images.len() == 1;
        let mut inside =
            self.below.get(&mask.context[..])?.iter().copied().filter(|&image| self.same_side(image, mask));
        inside.next().filter(|_| own_folder && inside.next().is_none())
    }
}

/// Whether the folders of `short` all come in `long`, in their order.
fn is_within(short: &[String], long: &[String]) -> bool {
    let mut rest = long.iter();
    short.iter().all(|folder| rest.any(|other| other == folder))
}

fn kind(mask: &Name, extra_folders: &[&String], tag: String) -> String {
    let parts = mask.mask_folders.iter().chain(extra_folders.iter().copied()).chain([&tag]);
    parts.filter(|part| !part.is_empty()).map(String::as_str).collect::<Vec<_>>().join("/")
}
