//! Scans whose channels are files with names, such as `p1_t1.nii.gz` with `p1_flair.nii.gz`, or `ct/p1` with `pet/p1`.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::source::Source;
use crate::data::voxels::MAX_CHANNELS;

const SEPARATORS: [char; 4] = ['_', '-', '.', ' '];
/// The folders that BIDS puts between a subject and its scans, and above the subjects.
const BIDS_FOLDERS: [&str; 6] = ["anat", "dwi", "func", "perf", "pet", "rawdata"];
/// Stands in a case's name for that of a file which says nothing but its channel.
const UNNAMED: &str = "image";

/// Which of the `channels` the scan with this name is, and the name of its case. A channel's name ends the file's, or
/// else is that of a folder.
pub fn channel_and_case(name: &str, channels: &[String]) -> Option<(usize, String)> {
    let mut folders: Vec<&str> = name.split('/').collect();
    let stem = folders.pop()?;
    let before = |channel: &String| {
        let (start, end) = stem.split_at_checked(stem.len().checked_sub(channel.len())?)?;
        (end.eq_ignore_ascii_case(channel) && (start.is_empty() || start.ends_with(SEPARATORS))).then_some(start)
    };
    let named = |folder: &&str| channels.iter().position(|channel| channel.eq_ignore_ascii_case(folder));
    // The longest name wins, so that `t1_ce` is not `ce`.
    let by_ending = channels
        .iter()
        .enumerate()
        .filter_map(|(at, channel)| Some((at, before(channel)?)))
        .min_by_key(|own| own.1.len());
    let (channel, start) = by_ending.or_else(|| Some((folders.iter().rev().find_map(named)?, stem)))?;
    folders.retain(|folder| named(folder).is_none() && !BIDS_FOLDERS.contains(folder));
    folders.push(Some(start.trim_end_matches(SEPARATORS)).filter(|start| !start.is_empty()).unwrap_or(UNNAMED));
    Some((channel, folders.join("/")))
}

/// Sets of names that most cases have a scan for each of: by the last word of the files, and by each level of folders.
pub fn candidates<'a>(names: &[&'a str]) -> impl Iterator<Item = Vec<String>> {
    let deepest = names.iter().map(|name| name.matches('/').count()).max().unwrap_or(0);
    (0..=deepest).filter_map(move |level| {
        let mut cases = HashMap::<String, BTreeSet<&'a str>>::new();
        for name in names {
            let word = if level == 0 {
                name.rsplit('/').next()?.rsplit(SEPARATORS).next()
            } else {
                name.rsplit('/').nth(level)
            };
            if let Some(word) = word.filter(|word| word.starts_with(char::is_alphabetic))
                && let Some((_, case)) = channel_and_case(name, &[word.into()])
            {
                cases.entry(case).or_default().insert(word);
            }
        }
        let mut counts = HashMap::<&BTreeSet<&str>, usize>::new();
        cases.values().for_each(|words| *counts.entry(words).or_default() += 1);
        let (words, _) = counts.into_iter().find(|(_, count)| 2 * count > cases.len())?;
        let mut words = Vec::from_iter(words.iter().map(|&word| word.to_owned()));
        words.sort_by_key(|word| word.to_lowercase());
        (2..=MAX_CHANNELS).contains(&words.len()).then_some(words)
    })
}

/// Scans, sorted into cases.
#[derive(Default)]
pub struct Joined {
    pub whole: Vec<Source>,
    /// A scan of each case that lacks a channel or has one twice, and the fault.
    pub faulty: Vec<(Source, String)>,
    /// Those that are none of the channels.
    pub others: Vec<Source>,
}

/// `path_of` gives the name by which a scan is sorted, which is the case's once the channel is taken out of it.
pub fn join(sources: Vec<Source>, channels: &[String], path_of: impl Fn(&Source) -> String) -> Joined {
    let (mut cases, mut joined) = (BTreeMap::<String, Vec<Vec<Source>>>::new(), Joined::default());
    for source in sources {
        match channel_and_case(&path_of(&source), channels) {
            Some((channel, case)) => {
                cases.entry(case).or_insert(vec![Vec::new(); channels.len()])[channel].push(source)
            }
            None => joined.others.push(source),
        }
    }
    for (case, mut found) in cases {
        // A file may have been given twice.
        found.iter_mut().for_each(|own| own.dedup_by(|a, b| a.paths == b.paths));
        let fault = found.iter().zip(channels).find(|(own, _)| own.len() != 1).map(|(own, channel)| match own.len() {
            0 => format!("its case lacks the channel {channel}"),
            count => format!("its case has {count} files for the channel {channel}"),
        });
        match fault {
            Some(fault) => joined.faulty.push((found.concat().remove(0), fault)),
            None => joined.whole.push(Source::of_channels(case, found.concat())),
        }
    }
    joined
}

/// A case that was joined by whole paths, under the last part that says anything.
pub fn with_short_name(case: Source) -> Source {
    let name = case.name.rsplit('/').find(|part| *part != UNNAMED).unwrap_or(UNNAMED).to_owned();
    Source { name, ..case }
}
