//! What each stretch of a run did, and what follows from it: the best weights, and how long nothing has improved.

use anyhow::Result;
use serde::{Deserialize, Serialize};

/// One row of `history.csv`: an epoch, or a twentieth of a run that is counted in steps.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Row {
    /// The one that its last step is in, counted from 1.
    pub epoch: usize,
    /// The mean over the steps that were applied.
    pub loss: Option<f64>,
    /// Only a schedule that follows it takes it.
    pub val_loss: Option<f64>,
    /// Where a validation was due.
    pub val_dice: Option<f64>,
    /// The learning rate of the last step.
    pub rate: f64,
    /// Steps left out because their loss or gradient was not finite.
    pub skipped: usize,
    /// Its last step, counted from 1. Checkpoints of version 1 have none.
    #[serde(default)]
    pub step: usize,
    /// Training and validation together.
    pub seconds: f64,
    /// Of training alone.
    pub images_per_second: f64,
}

/// Every finished row, in order.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct History(pub Vec<Row>);

impl History {
    /// The steps that the rows cover.
    pub fn steps(&self) -> usize {
        self.0.last().map_or(0, |row| row.step)
    }

    /// The row with the highest validation Dice. Of equals, the last has trained longest.
    pub fn best(&self) -> Option<&Row> {
        self.validated().max_by(|(_, a), (_, b)| a.total_cmp(b)).map(|(epoch, _)| epoch)
    }

    /// The number of epochs from the last rise of validation Dice to the last validation.
    pub fn epochs_without_gain(&self) -> usize {
        let best = self.best().and_then(|epoch| epoch.val_dice);
        let mut since = self.validated().skip_while(|&(_, dice)| Some(dice) != best).map(|(epoch, _)| epoch.epoch);
        let first = since.next();
        since.last().zip(first).map_or(0, |(last, first)| last - first)
    }

    fn validated(&self) -> impl Iterator<Item = (&Row, f64)> {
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
        let epoch = |(index, &score): (usize, _)| Row {
            epoch: index + 1,
            step: index + 1,
            loss: Some(1.0),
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
