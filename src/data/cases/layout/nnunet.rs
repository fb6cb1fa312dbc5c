//! What an nnU-Net or Medical Segmentation Decathlon folder says of itself: `dataset.json` and `splits_final.json`.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::names::{Name, Vocabulary};
use super::pairs::Layout;
use crate::data::cases::labels::options::{LabelMode, LabelOptions};
use crate::data::cases::options::DataOptions;
use crate::data::cases::source::stem;
use crate::data::cases::subset::Subset;
use crate::data::formats::{Role, read_text};
use crate::data::refusal::refuse_all;
use crate::data::voxels::{Label, Modality};

#[derive(Deserialize)]
struct Description {
    /// By channel number.
    #[serde(default)]
    channel_names: BTreeMap<usize, String>,
    /// The Decathlon's word for them, which converted datasets keep beside the new one. Some give a list, or one name.
    #[serde(default)]
    modality: Value,
    /// nnU-Net maps names to values, or to lists of them for a region. The Decathlon maps values to names.
    #[serde(default)]
    labels: BTreeMap<String, Value>,
}

#[derive(Deserialize)]
struct Fold {
    train: Vec<String>,
    val: Vec<String>,
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let read = || anyhow::Ok(serde_json::from_str(&read_text(path)?)?);
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// `--channels` may give the names that `dataset.json` has for the files `_0000`, `_0001` and so on.
pub fn with_numbered_channels(options: &DataOptions, folder: &Path) -> Result<DataOptions> {
    let (mut options, path) = (options.clone(), folder.join("dataset.json"));
    if let Some(channels) = options.channels.as_mut().filter(|own| !own.is_empty() && path.is_file()) {
        let declared = read_json::<Description>(&path)?.channel_names;
        for channel in channels {
            let number = declared.iter().find(|(_, name)| name.eq_ignore_ascii_case(channel));
            *channel = number.map_or(channel.clone(), |(number, _)| format!("{number:04}"));
        }
    }
    Ok(options)
}

pub fn describe(folder: &Path, layout: &mut Layout) -> Result<()> {
    let path = folder.join("dataset.json");
    if path.is_file() {
        add_description(read_json(&path)?, layout).with_context(|| format!("cannot use {}", path.display()))?;
    }
    // nnU-Net itself keeps the folds beside the preprocessed copy.
    let preprocessed = folder.join("../../nnUNet_preprocessed").join(folder.file_name().unwrap_or_default());
    if let Some(path) =
        [folder, &preprocessed].map(|at| at.join("splits_final.json")).into_iter().find(|at| at.is_file())
    {
        add_folds(read_json(&path)?, layout).with_context(|| format!("cannot use {}", path.display()))?;
    }
    Ok(())
}

/// What a `dataset.json` says of the masks at `path`: one in their folder, or beside it where that is `labelsTr` or the like.
pub fn declared_labels(path: &Path) -> Result<LabelOptions> {
    let path = path.canonicalize().with_context(|| format!("cannot open {}", path.display()))?;
    let folder = path.parent().filter(|_| path.is_file()).unwrap_or(&path);
    let holds_masks =
        Name::new(&format!("{}/", stem(folder)), 0, &Vocabulary::new(&[])).folder_role == Some(Role::Mask);
    let mut homes = folder.ancestors().take(1 + usize::from(holds_masks)).map(|home| home.join("dataset.json"));
    let mut layout = Layout::default();
    if let Some(path) = homes.find(|path| path.is_file()) {
        add_description(read_json(&path)?, &mut layout).with_context(|| format!("cannot use {}", path.display()))?;
    }
    Ok(layout.labels)
}

fn add_description(description: Description, layout: &mut Layout) -> Result<()> {
    let modality = |name: &String| match name.trim().to_lowercase().as_str() {
        "ct" => Modality::Ct,
        "r" | "g" | "b" | "red" | "green" | "blue" | "rgb" | "rgb_to_0_1" | "rescale_to_0_1" | "nonorm" => {
            Modality::Picture
        }
        _ => Modality::Mri,
    };
    let names: Vec<String> = match description.modality {
        _ if !description.channel_names.is_empty() => description.channel_names.into_values().collect(),
        Value::Null => Vec::new(),
        Value::String(name) => vec![name; layout.channel_files.max(1)],
        list @ Value::Array(_) => serde_json::from_value(list)?,
        numbered => serde_json::from_value::<BTreeMap<usize, String>>(numbered)?.into_values().collect(),
    };
    layout.modalities = names.iter().map(modality).collect();
    if !layout.channel_names.is_empty() {
        let picked =
            layout.channel_names.iter().map(|number| layout.modalities.get(number.parse::<usize>().ok()?).copied());
        layout.modalities = picked.collect::<Option<_>>().unwrap_or_default();
    }
    let (declared, files) = (layout.modalities.len(), layout.channel_files);
    // One RGB file holds three channels.
    let agrees = declared == 0 || files == 0 || declared == files || (declared, files) == (3, 1);
    ensure!(agrees, "it names {declared} channels, and the images have {files} files each");

    for (key, value) in description.labels {
        let (label, name) = match (key.parse::<Label>(), value) {
            (Ok(label), Value::String(name)) => (label, name),
            (_, Value::String(value)) => (value.parse()?, key),
            (_, Value::Array(values)) if values.len() == 1 => (values[0].to_string().parse()?, key),
            (_, values @ Value::Array(_)) => {
                layout.labels.regions.insert(key, serde_json::from_value(values)?);
                continue;
            }
            (_, value) => (value.to_string().parse()?, key),
        };
        layout.labels.ignore.extend((name == "ignore").then_some(label));
        layout.labels.names.insert(label.to_string(), name);
    }
    // Declared classes are classes however small they are. One alone may still have soft edges.
    layout.labels.rule = (layout.labels.names.len() > 2).then_some(LabelMode::Exact);
    layout.description.push_str(", described by dataset.json");
    Ok(())
}

fn add_folds(folds: Vec<Fold>, layout: &mut Layout) -> Result<()> {
    let is_test = |at: usize| layout.pairs[at].subset == Some(Subset::Test);
    let names = layout.pairs.iter().enumerate().filter(|(at, _)| !is_test(*at));
    let by_name: HashMap<&str, usize> = names.map(|(at, pair)| (pair.image.name.as_str(), at)).collect();
    let mut splits = Vec::new();
    for fold in folds {
        let mut subsets: Vec<_> = (0..layout.pairs.len()).map(|at| is_test(at).then_some(Subset::Test)).collect();
        let mut faults = Vec::new();
        for (names, subset) in [(fold.train, Subset::Train), (fold.val, Subset::Val)] {
            for name in names {
                match by_name.get(name.as_str()).map(|&at| subsets[at].replace(subset)) {
                    None => faults.push(format!("{name} is not among the cases")),
                    Some(Some(other)) if other != subset => faults.push(format!("{name} is in both train and val")),
                    Some(_) => {}
                }
            }
        }
        refuse_all(&format!("in fold {}", splits.len()), faults)?;
        splits.push(subsets);
    }
    layout.splits = splits;
    Ok(())
}
