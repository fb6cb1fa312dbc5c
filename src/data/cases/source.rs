//! The files that make up one scan, and the search for scans under a folder.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;

use crate::data::formats::dicom::Content;
use crate::data::formats::{self, Format, Role, composed, dicom, text_of};
use crate::data::voxels::{Grid, Samples, Scan, checked_count, resampled};

/// A hidden file in a folder of a test's masks or figures, which are no part of a dataset that the folder lies in.
pub const RESULTS_MARKER: &str = ".d2hu-results";

/// One scan on disk: a file, the files of a DICOM series, or one file for each channel.
#[derive(Clone, Debug, PartialEq)]
pub struct Source {
    /// Its path below the folder that was searched, without the extension and with `/` between folders.
    pub name: String,
    pub paths: Vec<PathBuf>,
    pub(crate) parts: Parts,
}

/// What the files of a [`Source`] are.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Parts {
    File,
    /// A scan for each channel, and the one on whose grid the others are laid.
    Channels(Vec<Source>, usize),
    /// The slices of a DICOM series.
    Series,
    /// A DICOM SEG or RTSTRUCT.
    Annotation,
}

impl Source {
    pub(crate) fn file(name: String, path: PathBuf) -> Self {
        Self { name: composed(&name), paths: vec![path], parts: Parts::File }
    }

    /// The scan that has these `channels`, on the grid of the first.
    pub(crate) fn of_channels(name: String, mut channels: Vec<Self>) -> Self {
        let paths = channels.iter().flat_map(|channel| channel.paths.clone()).collect();
        let parts = if channels.len() == 1 { channels.remove(0).parts } else { Parts::Channels(channels, 0) };
        Self { name, paths, parts }
    }

    /// Lays its channels on the grid of this one.
    pub(crate) fn set_grid_channel(&mut self, channel: usize) {
        if let Parts::Channels(channels, grid) = &mut self.parts {
            *grid = channel.min(channels.len() - 1);
        }
    }

    /// The file at `path`, named by its place below `folder`.
    pub(crate) fn below(folder: &Path, path: &Path) -> Self {
        Self::file(relative(&path.with_file_name(stem(path)), folder), path.into())
    }

    /// The scan that is the file at `path`, or the only one in that folder.
    pub(crate) fn at(path: &Path) -> Result<Self> {
        let mut found = find_scans(path, 0)?;
        ensure!(found.len() == 1, "{} holds {} scans where one is needed", path.display(), found.len());
        Ok(found.remove(0))
    }

    /// The first of its files.
    pub fn path(&self) -> &Path {
        &self.paths[0]
    }

    /// The names that it may have, whichever of its folders is searched: `x`, `p1/x`, `data/p1/x` and so on.
    pub fn possible_names(&self) -> Vec<String> {
        let (path, own) = (self.path(), stem(self.path()));
        let whole = match path.parent() {
            Some(folder) if self.parts == Parts::Series => folder.to_owned(),
            _ => {
                path.with_file_name(own.strip_suffix("_0000").filter(|_| !self.name.ends_with("_0000")).unwrap_or(&own))
            }
        };
        whole.ancestors().skip(1).map(|folder| composed(&relative(&whole, folder))).collect()
    }

    /// Its name from the root of the file system.
    pub(crate) fn whole_name(&self) -> String {
        let folder = Path::new(".").join(self.path().parent().unwrap_or(Path::new("")));
        let folder = relative(&folder.canonicalize().unwrap_or(folder), Path::new("/"));
        composed(&if self.parts == Parts::Series { folder } else { format!("{folder}/{}", stem(self.path())) })
    }

    /// Every file that is read for it, with the data files of headers such as `.mhd`.
    pub fn files(&self) -> Vec<PathBuf> {
        self.paths.iter().flat_map(|path| [Some(path.clone()), formats::data_file(path)]).flatten().collect()
    }

    /// Its grid, from the headers alone. `None` for a format with no geometry, and for files that cannot be read.
    pub(crate) fn grid(&self) -> Option<Grid> {
        match &self.parts {
            Parts::Series => dicom::grid(&self.paths).ok(),
            Parts::Channels(channels, grid) => channels[*grid].grid(),
            _ => formats::grid(self.path()),
        }
    }

    /// Decodes the scan. An error names the file.
    pub fn read(&self) -> Result<Scan> {
        match &self.parts {
            Parts::Series if self.paths.len() > 1 => dicom::read_series(&self.paths),
            Parts::Channels(channels, grid) => read_channels(channels, *grid),
            _ => formats::read(self.path(), Role::Image),
        }
    }
}

fn read_channels(channels: &[Source], grid_channel: usize) -> Result<Scan> {
    let reference = channels[grid_channel].read()?;
    let (grid, mut reference, mut modality) = (reference.grid.clone(), Some(reference), None);
    let mut values = vec![0.0; checked_count(grid.shape, channels.len())?];
    for (at, channel) in channels.iter().enumerate() {
        let scan = reference.take_if(|_| at == grid_channel).map_or_else(|| channel.read(), Ok)?;
        let [own, other] = [channel, &channels[grid_channel]].map(|source| source.path().display());
        ensure!(scan.channels == 1, "{own}: a channel's file must be grey");
        modality = if at == 0 { scan.modality } else { modality };
        let plane = resampled(scan, &grid).with_context(|| format!("{own} does not fit {other}"))?;
        values[at..].iter_mut().step_by(channels.len()).zip(plane).for_each(|(target, value)| *target = value);
    }
    Ok(Scan { modality, ..Scan::new(grid, channels.len(), Samples::F32(values))? })
}

/// The length of the extension of a file's format.
fn ending_length(path: &Path) -> usize {
    Format::by_path(path).map_or(0, |(_, ending)| ending.len())
}

/// A file's name without the extension of its format: `a.b` for `a.b.nii.gz`.
pub fn stem(path: &Path) -> String {
    let name = text_of(path.file_name().unwrap_or_default());
    name[..name.len() - ending_length(path)].to_owned()
}

/// The path of `path` below `folder`, with `/` between its parts.
pub(crate) fn relative(path: &Path, folder: &Path) -> String {
    path.strip_prefix(folder).unwrap_or(path).iter().map(text_of).collect::<Vec<_>>().join("/")
}

/// The file beside `path` whose name has `suffix` in the place of as many bytes before the extension.
fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.file_name().unwrap_or_default().as_encoded_bytes().to_vec();
    let end = name.len() - ending_length(path);
    name.splice(end.saturating_sub(suffix.len())..end, suffix.bytes());
    #[cfg(unix)]
    let name: OsString = std::os::unix::ffi::OsStringExt::from_vec(name);
    #[cfg(not(unix))]
    let name: OsString = String::from_utf8_lossy(&name).into_owned().into();
    path.with_file_name(name)
}

/// Every file below `folder`, sorted, without hidden files and what file managers and archivers leave behind.
pub(crate) fn list_files(folder: &Path) -> Result<Vec<PathBuf>> {
    let wanted = |entry: &walkdir::DirEntry| {
        let name = entry.file_name().to_string_lossy().to_lowercase();
        let litter = ["__macosx", "thumbs.db", "desktop.ini", "@eadir", "dicomdir"].contains(&name.as_str());
        let is_result = entry.file_type().is_dir() && entry.path().join(RESULTS_MARKER).exists();
        entry.depth() == 0 || !(name.starts_with('.') || litter || is_result)
    };
    let mut files = Vec::new();
    for entry in walkdir::WalkDir::new(folder).follow_links(true).into_iter().filter_entry(wanted) {
        match entry {
            Ok(entry) if entry.file_type().is_file() => files.push(entry.into_path()),
            Ok(_) => {}
            Err(error) if error.loop_ancestor().is_some() => {}
            // A broken link is kept, so that it is named when it cannot be read.
            Err(error) => match error.path().filter(|path| path.is_symlink() && !path.exists()) {
                Some(link) => files.push(link.to_owned()),
                None => return Err(error).with_context(|| format!("cannot list {}", folder.display())),
            },
        }
    }
    files.sort();
    Ok(files)
}

/// The scans (or masks) at `path`, a file or a folder with its subfolders, sorted by name. Two files that differ only in
/// their extension have the same name.
///
/// `channel_files` is [`Preprocessing::channel_files`](crate::data::Preprocessing::channel_files), or 0. Above 0, the files
/// `a_0000`, `a_0001` and so on are the one scan `a`, also when `path` is just one of them.
pub fn find_scans(path: &Path, channel_files: usize) -> Result<Vec<Source>> {
    let kind = std::fs::metadata(path).with_context(|| format!("cannot open {}", path.display()))?;
    let mut sources =
        if kind.is_dir() { scans_among(&list_files(path)?, path) } else { vec![Source::file(stem(path), path.into())] };
    sources.retain(|source| source.parts != Parts::Annotation);
    Ok(join_channels(sources, channel_files))
}

/// The files in a format that can be read, with the slices of each DICOM series taken together.
pub(crate) fn scans_among(files: &[PathBuf], folder: &Path) -> Vec<Source> {
    let (mut sources, mut positions) = (Vec::new(), HashMap::new());
    let mut series = BTreeMap::<&Path, BTreeMap<(String, usize), Vec<PathBuf>>>::new();
    let mut planes = HashMap::<(&Path, &str), Vec<&dicom::Slice>>::new();
    let describe = |path| {
        // An `.img` is read through its `.hdr`.
        let format = Format::of(path).filter(|_| formats::header_file(path).is_none())?;
        Some((path, if format == Format::Dicom { dicom::content_of(path) } else { Ok(Content::Whole) }))
    };
    let described: Vec<_> = files.par_iter().map(PathBuf::as_path).filter_map(describe).collect();
    let parent = |path| Path::parent(path).unwrap_or(folder);
    for (path, key) in &described {
        if let Ok(Content::Slice(slice)) = key {
            let known = planes.entry((parent(path), &slice.series)).or_default();
            let plane = known.iter().position(|other| other.is_parallel_to(slice)).unwrap_or(known.len());
            known.extend((plane == known.len()).then_some(slice));
            positions.insert(*path, slice.position);
            series.entry(parent(path)).or_default().entry((slice.series.clone(), plane)).or_default().push(path.into());
        }
    }
    for (path, key) in described {
        // A damaged file among the slices of a series spoils that series, and must not leave it one slice short.
        let spoiled = series.get_mut(parent(path)).and_then(|all| all.values_mut().max_by_key(|paths| paths.len()));
        match (key, spoiled) {
            (Ok(Content::Slice(_)), _) => {}
            (Ok(Content::Annotation), _) => {
                sources.push(Source { parts: Parts::Annotation, ..Source::below(folder, path) })
            }
            (Err(_), Some(paths)) if paths.len() > 1 => paths.push(path.into()),
            _ => sources.push(Source::below(folder, path)),
        }
    }
    for (parent, all) in series {
        // Files that all lie at one position are versions of one picture.
        let stacked =
            |paths: &Vec<PathBuf>| paths.iter().any(|path| positions.get(&**path) != positions.get(&*paths[0]));
        let (volumes, single): (Vec<_>, Vec<_>) = all.into_values().partition(stacked);
        sources.extend(single.iter().flatten().map(|path| Source::below(folder, path)));
        let own_name = || {
            let path = if folder.file_name().is_some() {
                Ok(folder.into())
            } else {
                Path::new(".").join(folder).canonicalize()
            };
            stem(&path.unwrap_or_default())
        };
        let (name, several) =
            (composed(&if parent == folder { own_name() } else { relative(parent, folder) }), volumes.len() > 1);
        sources.extend(volumes.into_iter().map(|paths| Source {
            name: if several { format!("{name}_{}", stem(&paths[0])) } else { name.clone() },
            paths,
            parts: Parts::Series,
        }));
    }
    sources.sort_by(|a, b| (&a.name, &a.paths).cmp(&(&b.name, &b.paths)));
    sources
}

/// Takes together the slices of a DICOM series that were named one by one, as a shell does with `series/*.dcm`.
pub(crate) fn join_slices(sources: Vec<Source>) -> Vec<Source> {
    let mut by_folder = BTreeMap::<&Path, BTreeSet<PathBuf>>::new();
    for source in sources.iter().filter(|own| own.parts == Parts::File && Format::of(own.path()) == Some(Format::Dicom))
    {
        by_folder.entry(source.path().parent().unwrap_or(Path::new(""))).or_default().insert(source.path().into());
    }
    let found = by_folder.into_iter().flat_map(|(folder, files)| scans_among(&Vec::from_iter(files), folder));
    let joined: Vec<Source> = found.filter(|own| own.parts != Parts::File).collect();
    let taken: BTreeSet<&PathBuf> = joined.iter().flat_map(|own| &own.paths).collect();
    let mut sources: Vec<Source> = sources.into_iter().filter(|own| !taken.contains(&own.paths[0])).collect();
    // A SEG that lies among the slices is no scan.
    sources.extend(joined.iter().filter(|own| own.parts == Parts::Series).cloned());
    sources
}

pub(crate) fn join_channels(sources: Vec<Source>, channel_files: usize) -> Vec<Source> {
    let mut joined = BTreeMap::new();
    for mut source in sources {
        let channel = |channel: usize| format!("_{channel:04}");
        if let Some(name) = (0..channel_files).find_map(|at| source.name.strip_suffix(&channel(at))) {
            let sibling =
                |at: usize| Source::file(format!("{name}{}", channel(at)), with_suffix(source.path(), &channel(at)));
            source = Source::of_channels(name.to_owned(), (0..channel_files).map(sibling).collect());
        }
        joined.insert((source.name.clone(), source.paths.clone()), source);
    }
    joined.into_values().collect()
}

impl Scan {
    /// Reads one file, or a folder that holds one DICOM series.
    pub fn read(path: &Path) -> Result<Self> {
        Source::at(path)?.read()
    }
}
