//! Finds, by content, the cases that are copies of each other or nearly equal.
//!
//! Each scan gets a [`signature`] while it is decoded. The [`forest`] proposes pairs, and the [`search`] judges them.

mod forest;
mod search;
mod signature;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::cache::{Record, Store, Writer};
use crate::data::cases::Pair;
use crate::data::voxels::{Samples, Scan};
use signature::Signature;

/// Stores what [`Copies::find`] needs of a scan. That is nothing for one that is blank or tiny.
pub(crate) fn store_signature(scan: &Scan, writer: &Writer) -> Record {
    /// What rounding to 8 bits and JPEG leave in the mean of some pixels.
    const EIGHT_BIT_NOISE: f64 = 0.3;
    let signature = match &scan.samples {
        Samples::U8(values) => Signature::of(values, scan.grid.shape, scan.channels, EIGHT_BIT_NOISE),
        Samples::F32(values) => Signature::of(values, scan.grid.shape, scan.channels, 0.0),
    };
    writer.put(bytemuck::cast_slice(signature.as_slice()))
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Copies {
    /// For each case, the one that stands for all its copies. That is itself if it has none.
    pub originals: Vec<usize>,
    /// Originals that are nearly equal, such as neighbouring frames.
    pub near: Vec<[usize; 2]>,
}

impl Copies {
    /// `records` are those of [`store_signature`], one for each pair.
    pub fn find(pairs: &[Pair], records: &[Record], store: &Store) -> Result<Self> {
        let mut order = Vec::from_iter(0..pairs.len());
        order.sort_by_cached_key(|&case| natural_key(&pairs[case].image.name));
        let (mut cases, mut signatures) = (Vec::new(), Vec::new());
        for case in order {
            if let [signature] = bytemuck::cast_slice::<u8, Signature>(store.get(records[case])?) {
                cases.push(case);
                signatures.push(signature);
            }
        }
        let (firsts, near) = search::search(&signatures);
        let mut originals = Vec::from_iter(0..pairs.len());
        cases.iter().zip(firsts).for_each(|(&case, first)| originals[case] = cases[first]);
        Ok(Self { originals, near: near.into_iter().map(|pair| pair.map(|at| cases[at])).collect() })
    }
}

/// Sorts `frame9` before `frame10`.
pub(crate) fn natural_key(name: &str) -> Vec<u8> {
    const DIGITS: usize = 20;
    let parts = name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    let zeros = |part: &[u8]| if part[0].is_ascii_digit() { DIGITS.saturating_sub(part.len()) } else { 0 };
    parts.flat_map(|part| std::iter::repeat_n(b'0', zeros(part)).chain(part.iter().copied())).collect()
}
