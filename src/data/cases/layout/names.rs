//! What the words in a path say about a file: image or mask, of which case, on which side of a split.

use crate::data::cases::subset::Subset;
use crate::data::formats::{Role, simplified};

const MASK_WORDS: [&str; 16] = [
    "mask",
    "msk",
    "dseg",
    "label",
    "gt",
    "groundtruth",
    "truth",
    "seg",
    "segmentation",
    "annotation",
    "annot",
    "ann",
    "anno",
    "manual",
    "lbl",
    "labelmap",
];
const IMAGE_WORDS: [&str; 12] =
    ["image", "img", "imaging", "original", "scan", "volume", "input", "photo", "raw", "ct", "mri", "dicom"];
/// Words whose number tells people apart, where after any other it counts objects.
const PEOPLE: [&str; 8] = ["manual", "rater", "observer", "annotator", "reader", "expert", "grader", "obs"];

/// The words of a name in lower case, with digits apart from the word that they follow: `img0001` is `img`, `0001`.
/// Anything more mixed stays whole, so that no random name holds a word by chance.
fn words(name: &str) -> Vec<String> {
    spelled_words(name).iter().map(|word| word.to_lowercase()).collect()
}

fn spelled_words(name: &str) -> Vec<&str> {
    let mut words = Vec::new();
    for word in name.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()) {
        let (letters, digits) = word.split_at(word.trim_end_matches(|c: char| c.is_ascii_digit()).len());
        match !letters.is_empty() && !digits.is_empty() && letters.chars().all(char::is_alphabetic) {
            true => words.extend([letters, digits]),
            false => words.push(word),
        }
    }
    words
}

/// The words of a folder's name, which also start at a capital: `labelsTr`, `GroundTruth`, `JPEGImages`.
fn folder_words(name: &str) -> Vec<String> {
    let letters: Vec<char> = name.chars().collect();
    let mut spaced = String::new();
    for (at, letter) in letters.iter().enumerate() {
        let beside_lower =
            [at.wrapping_sub(1), at + 1].iter().any(|&at| letters.get(at).is_some_and(|c| c.is_lowercase()));
        spaced.extend((letter.is_uppercase() && beside_lower).then_some(' ').into_iter().chain([*letter]));
    }
    words(&spaced)
}

fn is_number(word: &str) -> bool {
    word.chars().all(|c| c.is_ascii_digit())
}

fn is_among(word: &str, list: &[&str]) -> bool {
    list.contains(&word) || word.strip_suffix('s').is_some_and(|word| list.contains(&word))
}

/// The usual words for masks, and the user's own.
pub struct Vocabulary(Vec<String>);

impl Vocabulary {
    pub fn new(mask_names: &[String]) -> Self {
        Self(mask_names.iter().map(|name| simplified(name)).collect())
    }

    pub fn is_own(&self, name: &str) -> bool {
        self.0.contains(&simplified(name))
    }

    fn is_mask(&self, word: &str) -> bool {
        is_among(word, &MASK_WORDS) || self.0.iter().any(|own| own == word)
    }

    fn folder_role(&self, name: &str) -> Option<Role> {
        let words = folder_words(name);
        // `scan_017` and `seg_017` are the folders of a case.
        let numbered = words.last().is_some_and(|last| is_number(last) && last.len() > 1);
        let role = |word: &String| match () {
            () if self.is_mask(word) => Some(Role::Mask),
            () => is_among(word, &IMAGE_WORDS).then_some(Role::Image),
        };
        let masks = words.iter().any(|word| role(word) == Some(Role::Mask)) && !words.iter().any(|word| word == "with");
        match () {
            () if self.is_own(name) || (masks && !numbered) => Some(Role::Mask),
            () => words.iter().filter_map(role).find(|&role| role == Role::Image && !numbered),
        }
    }
}

/// The side of a split that a folder's name shows.
pub fn folder_subset(name: &str) -> Option<Subset> {
    match name.to_lowercase().as_str() {
        "imagestr" | "labelstr" => Some(Subset::Train),
        "imagests" | "labelsts" => Some(Subset::Test),
        _ => folder_words(name).iter().find_map(|word| Subset::from_word(word)),
    }
}

/// Whether a folder is named for a side of the split alone. `test_001` is on the test side, and the folder of a case.
pub fn is_side(folder: &str) -> bool {
    folder_subset(folder).is_some() && !folder.ends_with(|c: char| c.is_ascii_digit())
}

/// Whether a word says no more than that its file is an image, or on which side of a split it is.
pub fn says_no_modality(word: &str) -> bool {
    let words = folder_words(word);
    is_side(word) || words.iter().any(|word| is_among(word, &IMAGE_WORDS) && !["ct", "mri"].contains(&word.as_str()))
}

/// A path, taken apart.
pub struct Name {
    /// What the innermost folder that says anything says.
    pub folder_role: Option<Role>,
    /// Whether the file's own name has a word for masks.
    pub mask_word: bool,
    pub subset: Option<Subset>,
    /// The folders that are not named after a role or a side of the split: a patient's, or a diagnosis's.
    pub context: Vec<String>,
    /// The folders that are named for masks.
    pub mask_folders: Vec<String>,
    pub stem: String,
    words: Vec<String>,
    /// For each word, whether it is part of the case's identity.
    identifying: Vec<bool>,
}

impl Name {
    /// The first `skipped` folders are not looked at.
    pub fn new(path: &str, skipped: usize, vocabulary: &Vocabulary) -> Self {
        let mut folders: Vec<&str> = path.split('/').skip(skipped).collect();
        let stem = folders.pop().unwrap_or_default().to_owned();
        let words = words(&stem);
        let says_role = |word: &str| vocabulary.is_mask(word) || is_among(word, &IMAGE_WORDS);
        let mut name = Self {
            folder_role: None,
            mask_word: words.iter().any(|word| vocabulary.is_mask(word)),
            subset: None,
            context: Vec::new(),
            mask_folders: Vec::new(),
            identifying: words.iter().map(|word| !says_role(word)).collect(),
            stem,
            words,
        };
        for folder in folders {
            let (role, subset) = (vocabulary.folder_role(folder), folder_subset(folder));
            (name.folder_role, name.subset) = (role.or(name.folder_role), subset.or(name.subset));
            match role {
                Some(Role::Mask) => name.mask_folders.push(folder.into()),
                None if !is_side(folder) => name.context.push(folder.into()),
                _ => {}
            }
        }
        name
    }

    /// The whole name. Equal names pair whatever words they hold.
    pub fn exact_key(&self) -> String {
        self.stem.to_lowercase()
    }

    /// The first `count` words without those for roles, so that `img0001` and `label0001` agree.
    pub fn key(&self, count: usize) -> String {
        let kept = self.words.iter().zip(&self.identifying).take(count).filter(|(_, kept)| **kept);
        kept.map(|(word, _)| word.as_str()).collect::<Vec<_>>().join(" ")
    }

    /// The keys under which an image is found. DRIVE's `21_training` also goes with `21_manual1`.
    pub fn image_keys(&self) -> Vec<String> {
        let sided = self.words.last().is_some_and(|word| Subset::from_word(word).is_some()) && self.words.len() > 1;
        (self.words.len() - usize::from(sided)..=self.words.len()).map(|count| self.key(count)).collect()
    }

    /// How many of a mask's words may be its image's name, most first. What follows must start with a word for masks,
    /// or come in a folder for masks: `a_2` is another case than `a`, and never its mask.
    pub fn cuts(&self, vocabulary: &Vocabulary, any_suffix: bool) -> Vec<usize> {
        let tagged = |&count: &usize| {
            let rest = &self.words[count..];
            let named = self.mask_word && rest.iter().any(|word| vocabulary.is_mask(word));
            let free = any_suffix || self.folder_role == Some(Role::Mask);
            let suffix = vocabulary.is_mask(&rest[0]) || (!is_number(&rest[0]) && (named || free));
            suffix && !self.key(count).is_empty()
        };
        [self.words.len()].into_iter().chain((1..self.words.len()).rev().filter(tagged)).collect()
    }

    /// What the words from `count` on say about the kind of mask, without the numbers that count objects.
    pub fn tag(&self, count: usize) -> String {
        let mut tag = String::new();
        for (at, word) in spelled_words(&self.stem).into_iter().enumerate().skip(count) {
            if at > 0 && is_number(word) && is_among(&self.words[at - 1], &PEOPLE) {
                tag.push_str(word);
            } else if !is_number(word) && Subset::from_word(word).is_none() {
                tag.push_str(if tag.is_empty() { "" } else { "_" });
                tag.push_str(word);
            }
        }
        tag
    }

    /// The words for masks in the name: all that sets it apart from an image with the same key.
    pub fn mask_words(&self, vocabulary: &Vocabulary) -> String {
        self.words.iter().filter(|word| vocabulary.is_mask(word)).cloned().collect::<Vec<_>>().join("_")
    }

    pub fn word_count(&self) -> usize {
        self.words.len()
    }
}

/// The keys by which the masks of a scan with this file name find it.
pub fn case_keys(stem: &str) -> [String; 2] {
    let name = Name::new(stem, 0, &Vocabulary::new(&[]));
    [format!("/{}", name.exact_key()), name.key(usize::MAX)]
}

/// Those of the [`case_keys`] that a file of this name would be a mask of, were it among masks.
pub fn mask_keys(stem: &str) -> Vec<String> {
    let vocabulary = Vocabulary::new(&[]);
    let name = Name::new(stem, 0, &vocabulary);
    let shortened = name.cuts(&vocabulary, false).into_iter().filter(|_| name.mask_word).map(|count| name.key(count));
    shortened.chain([format!("/{}", name.exact_key())]).collect()
}

/// How many folders all of these paths start with.
pub fn shared_folders<'a>(mut paths: impl Iterator<Item = &'a str>) -> usize {
    let folders = |path: &'a str| path.rsplit_once('/').into_iter().flat_map(|(folders, _)| folders.split('/'));
    let Some(first) = paths.next() else { return 0 };
    let common = |path| folders(first).zip(folders(path)).take_while(|(a, b)| a == b).count();
    paths.map(common).fold(folders(first).count(), usize::min)
}

/// A short name for the image at `path`: without the first `skipped` folders, and without parts such as `images`.
pub fn case_name(path: &str, skipped: usize) -> String {
    let is_plain = |part: &&str| {
        let words = folder_words(part);
        is_among(&simplified(part), &IMAGE_WORDS)
            || matches!(&words[..], [first, side] if first == "images" && ["tr", "ts"].contains(&side.as_str()))
    };
    let mut parts: Vec<&str> = path.split('/').skip(skipped).filter(|part| !is_plain(part)).collect();
    parts.dedup();
    if parts.is_empty() { path.into() } else { parts.join("/") }
}
