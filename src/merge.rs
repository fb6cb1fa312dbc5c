//! The one way in which settings are layered: flags over a file, a file over a recipe.

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;
use toml::{Table, Value};

/// The keys of `top`, and those of `base` that it leaves out. Tables within them are merged in the same way.
pub fn merge<T: Serialize, Merged: DeserializeOwned>(top: &T, base: &T) -> Result<Merged> {
    Ok(over(Table::try_from(top)?, Table::try_from(base)?).try_into()?)
}

fn over(top: Table, mut base: Table) -> Table {
    for (key, value) in top {
        let merged = match (value, base.remove(&key)) {
            (Value::Table(top), Some(Value::Table(base))) => over(top, base).into(),
            (value, _) => value,
        };
        base.insert(key, merged);
    }
    base
}
