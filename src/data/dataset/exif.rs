//! Some programs show a photograph as its EXIF tag turns it, and others as it is stored. A mask fits both ways after a
//! half turn, a flip, or any turn of a square, so the way in which the masks were drawn is decided for the dataset.

use std::collections::BTreeMap;

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::prepare::Truths;
use crate::data::cases::{MaskOrientation, Pair};
use crate::data::formats;
use crate::data::voxels::{Axes, outline};

#[derive(Default, Serialize, Deserialize)]
pub struct Turns {
    /// For the cases whose masks fit both ways and turn with their photographs.
    pub axes: BTreeMap<usize, Axes>,
    /// Where nothing tells. The masks are then left upright, as a run that has begun has had them.
    pub question: Option<String>,
}

/// What one turned photograph says on whether its mask was drawn on it as stored.
enum Evidence {
    Size(bool),
    Outline(Axes, Option<bool>),
}

impl Turns {
    pub fn find(pairs: &[Pair], truths: &Truths, chosen: Option<MaskOrientation>) -> Self {
        let cases = pairs.par_iter().enumerate().filter_map(|(case, pair)| Some((case, evidence(case, pair, truths)?)));
        let (mut sizes, mut votes, mut axes) = (Vec::new(), Vec::new(), BTreeMap::new());
        for (case, evidence) in cases.collect::<Vec<_>>() {
            match evidence {
                Evidence::Size(stored) => sizes.push(stored),
                Evidence::Outline(turn, vote) => {
                    axes.insert(case, turn);
                    votes.push(vote);
                }
            }
        }
        let stored = chosen.map(|own| own == MaskOrientation::Stored).or_else(|| outline::agreed(&sizes, &votes));
        let question = axes.keys().next().filter(|_| stored.is_none()).map(|&case| {
            format!(
                "an EXIF tag turns {} of the photographs, such as {}, and it is unclear whether their masks were drawn \
                 with that turn. Give --mask-orientation upright if the drawing program showed them as a photo viewer \
                 does, or --mask-orientation stored if it ignored the tag. The sheet of `d2hu inspect` shows the result",
                axes.len(),
                pairs[case].image.path().display()
            )
        });
        axes.retain(|_, _| stored == Some(true));
        Self { axes, question }
    }
}

/// `None` where the turn makes no difference. A file that cannot be read is named later.
fn evidence(case: usize, pair: &Pair, truths: &Truths) -> Option<Evidence> {
    // A mask with a tag of its own has been turned by it.
    if !formats::is_turned(pair.image.path()) || formats::is_turned(&pair.masks[0].path) {
        return None;
    }
    let (scan, upright) = (pair.image.read().ok()?, truths.joined(case, pair).ok()?);
    let (turn, shape) = (scan.turned, scan.grid.shape);
    if turn.pick(shape) != shape || upright.grid.shape != shape {
        return Some(Evidence::Size(upright.grid.shape != shape));
    }
    let turned = turn.apply(upright.classes.clone(), shape, 1);
    let first_slices = [&upright.classes, &turned].map(|classes| &classes[..shape[0] * shape[1]]);
    (turned != upright.classes).then(|| Evidence::Outline(turn, outline::second_fits(&scan, first_slices)))
}
