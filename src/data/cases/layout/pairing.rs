//! Pairs masks with images by their names and folders.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use rayon::prelude::*;

use super::names::{Name, Vocabulary, shared_folders};
use super::pairs::{Layout, MaskFile, Pair};
use crate::data::cases::options::DataOptions;
use crate::data::cases::source::{Source, join_channels, relative, scans_among};
use crate::data::formats::{Role, holds_its_mask, simplified};
use crate::data::voxels::MAX_CLASSES;

struct Entry {
    source: Source,
    name: Name,
    /// The series that it is one slice of, where slices have masks of their own.
    series: Option<String>,
}

/// A mask of an image, and its kind: what sets it apart from that image's other masks, such as an observer.
struct Found {
    path: PathBuf,
    kind: String,
}

pub fn add_pairs(files: &[PathBuf], folder: &Path, options: &DataOptions, layout: &mut Layout) -> Result<()> {
    let vocabulary = Vocabulary::new(&options.masks);
    let sources = scans_among(files, folder);
    let shared = shared_folders(sources.iter().map(|source| source.name.as_str()));
    let entry = |source: Source| Entry { name: Name::new(&source.name, shared, &vocabulary), source, series: None };
    let (mut images, mut masks) = separate(sources.into_iter().map(entry).collect(), &vocabulary);

    // Where no file is called a mask, a name that is another's with a suffix is one: `Image_01L_1stHO`.
    let usual = Vocabulary::new(&[]);
    let is_usual = |name: Name| name.mask_word || name.folder_role == Some(Role::Mask);
    let by_suffix = !masks.iter().any(|mask| is_usual(Name::new(&mask.source.name, shared, &usual)));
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
            Some((image, kind)) => found[image].push(Found { path: mask.source.path().into(), kind }),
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
            Some(at) => found[at].push(Found { path: mask.source.path().into(), kind: kind(&mask.name, &[], tag) }),
            None => layout.leave_out(folder, mask.source.path(), "it is a mask without an image"),
        }
    }
    images.par_iter().zip(&mut found).filter(|(_, found)| found.is_empty()).for_each(|(image, found)| {
        found.extend(
            holds_its_mask(image.source.path())
                .then(|| Found { path: image.source.path().into(), kind: String::new() }),
        );
    });

    let chosen = choose_kinds(&found, &images, options, layout)?;
    for (image, found) in images.into_iter().zip(found) {
        let mut masks = Vec::new();
        for Found { path, kind } in found {
            match chosen.get(&kind) {
                Some(&class) => masks.push(MaskFile { path, class }),
                None => layout.leave_out(folder, &path, "--masks does not name its kind"),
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
    layout.description = "paired by name".into();
    Ok(())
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
        let slices: Vec<Entry> = image.paths.iter().filter(|_| image.series).map(slice).collect();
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
