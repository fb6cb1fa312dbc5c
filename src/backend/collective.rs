//! What a backend needs in order to train as one of several ranks, each with its own part of every batch.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;

use super::{Backend, Device};

/// One of the processes or threads that train a model together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rank {
    /// From 0.
    pub index: usize,
    /// How many there are.
    pub count: usize,
}

impl Rank {
    /// Its samples of a whole `batch`. Where that does not divide, the first ranks have one more.
    pub fn samples(self, batch: usize) -> Range<usize> {
        let start = |index: usize| index * (batch / self.count) + index.min(batch % self.count);
        start(self.index)..start(self.index + 1)
    }
}

/// One rank's end of a group. All ranks must make the same calls in the same order, those within plans included.
pub trait Collective: Send + Sync {
    /// Whose end this is.
    fn rank(&self) -> Rank;

    /// Waits for all ranks, and replaces each value with its sum over them. All get the same bits.
    fn sum(&self, values: &mut [f64]) -> Result<()>;

    /// Gives every rank the `bytes` of rank 0. All give as many.
    fn broadcast(&self, bytes: &mut [u8]) -> Result<()>;

    /// A backend on `device` that can run an [`AllReduce`](super::call::AllReduce) over this group.
    fn backend(self: Arc<Self>, device: &Device) -> Result<Box<dyn Backend>>;

    /// Ends a group whose ranks have all made their last sum and dropped their backends.
    fn close(&self) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ranks_cover_a_batch_with_the_largest_part_first() {
        assert_eq!([0, 1, 2].map(|index| Rank { index, count: 3 }.samples(16)), [0..6, 6..11, 11..16]);
    }
}
