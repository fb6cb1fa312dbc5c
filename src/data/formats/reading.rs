//! What every reader shares: the role of a file, and the handling of a damaged one.

use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Result, anyhow};

pub(crate) const DAMAGED: &str = "it is damaged or cut short";

/// What a file is read as. A mask's palette indices and transparency mean something; an image's do not.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Image,
    Mask,
}

/// A decoder's library may panic, on a damaged file or on a valid one. That file must then be named like any other.
pub(crate) fn without_panics<T>(decode: impl FnOnce() -> Result<T>) -> Result<T> {
    let failure = "its decoder gave up; if other programs open it, save it again with one of them";
    catch_unwind(AssertUnwindSafe(decode)).unwrap_or_else(|_| Err(anyhow!(failure)))
}
