//! Networks that are defined outside this crate, by name.

use std::fmt;
use std::sync::{Mutex, PoisonError};

use serde::{Deserialize, Serialize};

use super::Network;

/// An alias, or serde would want to borrow it from what it reads.
type Name = &'static str;

static REGISTRY: Mutex<Vec<Registered>> = Mutex::new(Vec::new());

/// Makes `network` known to this program as `name`, for `--model` and for the runs and checkpoints that were made with it.
/// It takes the place of an earlier one of that name. A built-in network keeps its name.
pub fn register(name: &'static str, network: impl Network + 'static) -> Registered {
    let own = Registered { name, network: Box::leak(Box::new(network)) };
    let mut all = REGISTRY.lock().unwrap_or_else(PoisonError::into_inner);
    all.retain(|other| *other != own);
    all.push(own);
    own
}

/// A network that [`register`] has named. Files hold only that name.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Registered {
    name: Name,
    pub(super) network: &'static dyn Network,
}

impl Registered {
    /// The name that it was given.
    pub fn name(self) -> &'static str {
        self.name
    }

    pub(crate) fn all() -> Vec<Self> {
        REGISTRY.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

impl PartialEq for Registered {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl fmt::Debug for Registered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

impl From<Registered> for String {
    fn from(own: Registered) -> Self {
        own.name.into()
    }
}

impl TryFrom<String> for Registered {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let found = Self::all().into_iter().find(|own| own.name == name);
        found.ok_or_else(|| format!("this program has no network named {name:?}; use the program that defines it"))
    }
}
