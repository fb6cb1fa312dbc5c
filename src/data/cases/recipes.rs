//! A `dataset.toml`: a dataset's options, with its source and credit. The public datasets' recipes are built in.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::options::DataOptions;
use crate::data::formats::read_text;
use crate::merge::merge;

macro_rules! recipes {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../../../data/", $name, ".toml")))),*] };
}

/// The files of `data/`, by the names that `--dataset` takes.
pub const RECIPES: [(&str, &str); 11] = recipes![
    "busi",
    "chase-db1",
    "chest-xray",
    "cvc-clinicdb",
    "drive",
    "dsb2018",
    "isbi2012",
    "isic2018",
    "kvasir-seg",
    "luna",
    "synapse"
];

/// `options`, with what they leave unset taken from the recipe that they name, or else from the folder's own.
pub(crate) fn apply(options: &DataOptions, folder: &Path) -> Result<DataOptions> {
    let own = folder.join("dataset.toml");
    let built_in = RECIPES.iter().find(|(name, _)| options.dataset.as_deref() == Some(name));
    let path = options.dataset.as_deref().map_or(&*own, Path::new);
    let text = match built_in {
        Some((_, text)) => Ok((*text).to_owned()),
        None if path.is_file() => read_text(path),
        None => {
            let names = RECIPES.map(|(name, _)| name).join(", ");
            ensure!(options.dataset.is_none(), "--dataset {} is neither a file nor one of {names}", path.display());
            return Ok(options.clone());
        }
    };
    let recipe = text.and_then(|text| parse(&text)).with_context(|| format!("cannot read {}", path.display()))?;
    merge(options, &recipe)
}

fn parse(text: &str) -> Result<DataOptions> {
    let mut table: toml::Table = text.parse()?;
    // This one is for people.
    table.remove("about");
    Ok(table.try_into()?)
}
