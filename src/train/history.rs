//! What each epoch did, and what follows from it: the best epoch, and how long nothing has improved.

use anyhow::Result;
use serde::{Deserialize, Serialize};

/// One row of `history.csv`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Epoch {
    /// Counted from 1.
    pub epoch: usize,
    /// The mean over the steps that were applied.
    pub loss: f64,
    pub val_loss: Option<f64>,
    pub val_dice: Option<f64>,
    /// The learning rate of the last step.
    pub rate: f64,
    /// Steps left out because their loss or gradient was not finite.
    pub skipped: usize,
    /// Training and validation together.
    pub seconds: f64,
    pub images_per_second: f64,
}

/// Every finished epoch, in order.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct History(pub Vec<Epoch>);

impl History {
    /// The epoch with the highest validation Dice. Of equals, the last has trained longest.
    pub fn best(&self) -> Option<&Epoch> {
        self.validated().max_by(|(_, a), (_, b)| a.total_cmp(b)).map(|(epoch, _)| epoch)
    }

    /// The number of epochs from the last rise of validation Dice to the last validation.
    pub fn epochs_without_gain(&self) -> usize {
        let best = self.best().and_then(|epoch| epoch.val_dice);
        let mut since = self.validated().skip_while(|&(_, dice)| Some(dice) != best).map(|(epoch, _)| epoch.epoch);
        let first = since.next();
        since.last().zip(first).map_or(0, |(last, first)| last - first)
    }

    fn validated(&self) -> impl Iterator<Item = (&Epoch, f64)> {
        self.0.iter().filter_map(|epoch| Some((epoch, epoch.val_dice?)))
    }

    pub fn to_csv(&self) -> Result<Vec<u8>> {
        let mut csv = csv::Writer::from_writer(Vec::new());
        self.0.iter().try_for_each(|epoch| csv.serialize(epoch))?;
        Ok(csv.into_inner()?)
    }
}

#[cfg(test)]
impl History {
    /// A history with these validation scores, each serving as both Dice and loss.
    pub fn of(scores: &[Option<f64>]) -> Self {
        let epoch = |(index, &score): (usize, _)| Epoch {
            epoch: index + 1,
            loss: 1.0,
            val_loss: score,
            val_dice: score,
            rate: 0.1,
            skipped: 0,
            seconds: 1.0,
            images_per_second: 1.0,
        };
        Self(scores.iter().enumerate().map(epoch).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tie_is_kept_but_is_no_gain() {
        let history = History::of(&[Some(0.2), Some(0.5), None, Some(0.5), Some(0.4), None]);
        assert_eq!((history.best().unwrap().epoch, history.epochs_without_gain()), (4, 3));
        assert_eq!(History::of(&[None, Some(0.1)]).epochs_without_gain(), 0);
    }
}
