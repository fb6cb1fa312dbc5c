//! The way into the network for a scan that is not of the dataset, which is first held to the [`Domain`].

use anyhow::{Result, anyhow, bail, ensure};

use super::domain::other_channels;
use super::preprocessing::{Preprocessing, Slices};
use crate::data::cases::channels::{self, Joined};
use crate::data::cases::{Source, join_slices};
use crate::data::voxels::{Grid, Intensities, Normalization, Orientation, Outliers, Scan};

/// What the user says of scans whose files do not say it, or say it wrongly.
#[derive(clap::Args, Clone, Debug, Default)]
#[command(about = None, long_about = None)]
pub struct Given {
    /// For volumes with no orientation, whether the inputs or the training data: where their columns, rows and slices
    /// run, such as LPS
    #[arg(long, value_name = "XYZ")]
    pub orientation: Option<Orientation>,
    /// The mm between the inputs' columns, rows and slices, in place of what their files say
    #[arg(long, value_name = "X,Y[,Z]", value_delimiter = ',')]
    pub spacing: Vec<f64>,
    /// Also predict scans whose values, spacing, orientation or channels are unlike those of the training scans
    #[arg(long)]
    pub unchecked: bool,
}

impl Given {
    /// `grid` with the spacing that the user gave, if any.
    pub fn spaced(&self, grid: &Grid) -> Result<Grid> {
        if self.spacing.is_empty() {
            return Ok(grid.clone());
        }
        ensure!(self.spacing.len() == 3 || !grid.is_volume(), "it is a volume, so --spacing needs three numbers");
        let spacing = [0, 1, 2].map(|axis| self.spacing.get(axis).copied().unwrap_or(1.0));
        Ok(match grid.affine.zip(grid.spacing) {
            Some((affine, own)) => {
                let scale = |axis: usize| spacing.get(axis).map_or(1.0, |new| new / own[axis]);
                grid.clone().with_affine(affine.map(|row| [0, 1, 2, 3].map(|axis| row[axis] * scale(axis))))
            }
            None => grid.clone().with_spacing(spacing),
        })
    }
}

const ORDER: &str = "The order is columns, rows, slices, so an array's last axis comes first: an array from SimpleITK \
                     is usually LPS, and one from nibabel that is RAS there is SAR";

impl Preprocessing {
    /// The model's scans among all that [`find_scans`](crate::data::find_scans) has found for the inputs. The slices of a
    /// series and the files of named channels are taken together, and a case that lacks a channel is an error. Also
    /// the files that are none of the channels.
    pub fn assemble(&self, found: Vec<Source>) -> (Vec<Result<Source>>, Vec<Source>) {
        let found = join_slices(found);
        let joined = match self.channel_names.is_empty() {
            true => Joined { others: found, ..Joined::default() },
            // Whole paths, since the channels may have been found under different inputs.
            false => channels::join(found, &self.channel_names, Source::whole_name),
        };
        let (mut scans, others) = match joined.whole.is_empty() && joined.faulty.is_empty() {
            true => (joined.others, Vec::new()),
            false => (Vec::from_iter(joined.whole.into_iter().map(channels::with_short_name)), joined.others),
        };
        scans.iter_mut().for_each(|scan| scan.set_grid_channel(self.grid_channel));
        let faults = joined.faulty.into_iter().map(|(scan, fault)| Err(anyhow!("{}: {fault}", scan.path().display())));
        (scans.into_iter().map(Ok).chain(faults).collect(), others)
    }

    /// The network's inputs for one scan. Grey and colour pictures are converted to what the network was trained on.
    pub fn slices(&self, scan: &Scan) -> Result<Slices> {
        self.checked_slices(scan, &Given { unchecked: true, ..Given::default() })
    }

    /// [`Preprocessing::slices`] for a new scan, which is refused if it is clearly unlike the training scans.
    pub fn checked_slices(&self, scan: &Scan, given: &Given) -> Result<Slices> {
        let clamped = Outliers::of(scan).map(|outliers| outliers.clamp(scan.clone()));
        let (scan, placed) = (clamped.as_ref().unwrap_or(scan), self.placed(&scan.grid, given)?);
        if !given.unchecked {
            self.check(scan, &placed, given).map_err(|fault| anyhow!("{fault}. --unchecked predicts it as it is"))?;
        }
        self.resized(scan, &placed)
    }

    /// Whether the training volumes had an orientation. A checkpoint with no [`Domain`] shows it only by its spacing.
    pub(crate) fn oriented(&self) -> Option<bool> {
        self.domain.as_ref().map_or(self.sizing.spacing.map(|_| true), |domain| domain.oriented)
    }

    /// The voxels of `grid`, placed as this model is to see them.
    fn placed(&self, grid: &Grid, given: &Given) -> Result<Grid> {
        let grid = given.spaced(grid)?;
        Ok(match (given.orientation.filter(|_| grid.is_volume()), self.oriented(), grid.affine.is_some()) {
            (Some(orientation), Some(true), false) => orientation.given_to(&grid),
            (Some(orientation), Some(false), true) => orientation.as_stored(&grid),
            _ => grid,
        })
    }

    /// Refuses a scan that is clearly unlike the training scans, with the likely cause.
    fn check(&self, scan: &Scan, placed: &Grid, given: &Given) -> Result<()> {
        let grid = &scan.grid;
        if grid.is_volume() {
            let lacks_spacing = self.sizing.spacing.is_some() && grid.spacing.is_none() && given.spacing.is_empty();
            let spacing = if lacks_spacing { " and --spacing X,Y,Z" } else { "" };
            match self.oriented().filter(|_| given.orientation.is_none()) {
                Some(true) if grid.affine.is_none() && (self.domain.is_some() || lacks_spacing) => bail!(
                    "it has no orientation, and the training volumes had one; give --orientation XYZ{spacing}. {ORDER}"
                ),
                Some(false) if grid.affine.is_some() => bail!(
                    "it has an orientation, and the training volumes had none; give theirs with --orientation XYZ. {ORDER}"
                ),
                _ => ensure!(!lacks_spacing, "it has no spacing, and the training scans had one; give --spacing X,Y,Z"),
            }
        }
        let own = Intensities::of(scan);
        let Some(domain) = &self.domain else { return self.check_by_normalization(&own) };
        if self.sizing.spacing.is_some() && (grid.spacing.is_some() || !given.spacing.is_empty()) {
            domain.check_spacing(&placed.reordered(placed.sliced_in(self.plane)))?;
        }
        domain.check_values(scan, &own, &self.normalization)
    }

    /// A checkpoint with no [`Domain`] tells of its training scans only by their mean, deviation and window.
    fn check_by_normalization(&self, own: &Intensities) -> Result<()> {
        const MOST_DEVIATIONS: f32 = 50.0;
        // Colours count as one channel here. Three modalities would be mixed into a grey as if they were colours.
        ensure!(own.channels.len() <= self.channels, other_channels(own.channels.len(), self.channels));
        for (values, rule) in own.channels.iter().zip(&self.normalization) {
            match *rule {
                Normalization::Fixed { window: Some([low, high]), .. } => ensure!(
                    values.most >= low && values.low <= high && (low > -20.0 || values.may_be_hounsfield()),
                    "its values lie from {values}, and the model was trained on CT with tissue from {low} to {high}: {}",
                    values.why_not_hounsfield()
                ),
                Normalization::Fixed { mean, std, window: None } => ensure!(
                    (values.upper - mean).abs() <= MOST_DEVIATIONS * std
                        && (values.most > 1.0 || values.most == 0.0 || mean < 16.0),
                    "its values lie from {values}, and the training scans' around {mean:.2} ± {std:.2}, so it probably has \
                     another bit depth or was normalized; save it in their units"
                ),
                Normalization::PerScan => {}
            }
        }
        Ok(())
    }
}
