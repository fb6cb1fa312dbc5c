//! What the training scans were like. A checkpoint carries it, and a scan that is clearly of another kind is refused:
//! its mask would look plausible and be wrong. The margins are wide, since scans from another site must pass.

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::grid::Grid;
use super::intensity::{Intensities, Modality, Normalization, Values};
use super::plane::Orientation;
use super::prepare::PreparedCase;
use super::preprocessing::Preprocessing;
use super::scan::Scan;

/// Scanners differ by less than this factor in their spacing, and units by more.
pub(super) const SPACING_FACTOR: f64 = 5.0;
/// How many times higher, and how many times lower, than in training a scan's bright values may be.
const BRIGHTER: f32 = 3.0;
pub(super) const DARKER: f32 = 8.0;

/// The range of the training scans.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Domain {
    /// One for each channel, or one for all three of colour pictures.
    channels: Vec<Channel>,
    /// Whether any volume had an orientation. `None` for pictures.
    oriented: Option<bool>,
    /// The least and the greatest spacing within the slices.
    spacing: Option<[f64; 2]>,
    /// The least and the greatest side of the slices, in pixels.
    sides: [usize; 2],
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Channel {
    modality: Modality,
    /// The least of the scans' 0.5th percentiles.
    low: f32,
    /// The least and the greatest of the magnitudes of their bright values.
    bright: [f32; 2],
    eight_bit: bool,
    /// Whether any scan had air at -1000.
    air: bool,
    /// Whether all could be in Hounsfield units.
    hounsfield: bool,
}

/// The least and the greatest.
pub(super) fn bounds<T: Copy + PartialOrd>(values: impl Iterator<Item = T>) -> Option<[T; 2]> {
    let widen = |[a, b]: [T; 2], [c, d]: [T; 2]| [if c < a { c } else { a }, if d > b { d } else { b }];
    values.map(|value| [value; 2]).reduce(widen)
}

impl Domain {
    pub(super) fn of(cases: &[PreparedCase], modalities: &[Modality]) -> Self {
        let count = cases.iter().map(|case| case.intensities.channels.len()).max().unwrap_or(1);
        let channel = |channel: usize| {
            let all = || cases.iter().map(move |case| case.intensities.channel(channel));
            Channel {
                modality: modalities[channel],
                low: all().map(|own| own.low).fold(f32::MAX, f32::min),
                bright: bounds(all().map(Values::bright).filter(|&bright| bright > 0.0)).unwrap_or_default(),
                eight_bit: all().all(|own| own.low >= 0.0 && own.most <= 255.0) && all().any(|own| own.most > 64.0)
                    || cases.iter().all(|case| case.intensities.eight_bit),
                air: all().any(|own| own.has_air),
                hounsfield: all().all(Values::may_be_hounsfield),
            }
        };
        let sliced = || cases.iter().map(|case| case.grid.reordered(case.slicing));
        let volumes = cases.iter().filter(|case| case.grid.is_volume());
        Self {
            channels: (0..count).map(channel).collect(),
            oriented: volumes.map(|case| case.grid.affine.is_some()).max(),
            spacing: bounds(sliced().filter_map(|grid| grid.spacing).flat_map(|[x, y, _]| [x, y])),
            sides: bounds(sliced().flat_map(|grid| [grid.shape[0], grid.shape[1]])).unwrap_or_default(),
        }
    }

    fn check_values(&self, scan: &Scan, own: &Intensities, rules: &[Normalization]) -> Result<()> {
        let (count, wanted) = (own.channels.len(), self.channels.len());
        // Three planes of floats are colours only to a model that has seen pictures.
        let stacked = scan.channels == 3 && wanted == 1 && !own.eight_bit && self.oriented.is_some();
        ensure!(count == wanted && !stacked, other_channels(scan.channels, wanted));
        for (at, ((channel, values), rule)) in self.channels.iter().zip(&own.channels).zip(rules).enumerate() {
            // A file's tag is that of its first channel.
            if let Some(cause) = channel.fault(values, scan.modality.filter(|_| at == 0), rule) {
                let subject = if wanted > 1 { format!("the values of its channel {at}") } else { "its values".into() };
                bail!("{subject} lie from {values}, {cause}");
            }
        }
        Ok(())
    }

    fn check_spacing(&self, sliced: &Grid) -> Result<()> {
        let (Some([least, greatest]), Some([x, y, z])) = (self.spacing, sliced.spacing) else { return Ok(()) };
        let trained = format!("the training scans' was {least:.3} to {greatest:.3} mm");
        // Only the finer side counts, since a thick slice that is cut across is coarse along the other.
        ensure!(
            (least / SPACING_FACTOR..=greatest * SPACING_FACTOR).contains(&x.min(y)),
            "its spacing is {} mm, and {trained}, so it is probably in other units, such as metres; correct its \
             header, or give --spacing X,Y,Z",
            x.min(y) as f32
        );
        // Converters write 1 where they have lost the spacing. A scan that does have it has fewer or more pixels.
        let as_many = sliced.shape[..2].iter().all(|side| (self.sides[0]..=self.sides[1]).contains(side));
        ensure!(
            [x, y, z] != [1.0; 3] || !as_many || (least / 2.0..=greatest * 2.0).contains(&1.0),
            "it claims a spacing of exactly 1 mm, and {trained} for as many pixels, so it has probably lost its own; \
             correct its header, or give --spacing X,Y,Z"
        );
        Ok(())
    }
}

fn other_channels(count: usize, wanted: usize) -> String {
    format!(
        "it has {} and the model was trained on {}, and they are not the colours of a picture; give it the modalities \
         that it was trained on",
        crate::messages::counted(count, "channel"),
        if wanted == 1 { "one".into() } else { wanted.to_string() }
    )
}

impl Channel {
    /// Why these values are not of this kind, and what to do.
    fn fault(&self, own: &Values, tag: Option<Modality>, rule: &Normalization) -> Option<String> {
        let is_ct = self.modality == Modality::Ct;
        if is_ct && tag == Some(Modality::Mri) {
            return Some("and its DICOM tag says MRI, where the model was trained on CT".into());
        }
        if is_ct && self.hounsfield {
            let cause = own.why_not_hounsfield();
            return (!own.may_be_hounsfield())
                .then(|| format!("and the model was trained on CT in Hounsfield units: {cause}"));
        }
        if own.has_air && !self.air && self.low > -500.0 {
            let trained = if is_ct { "CT in other units" } else { "other scans" };
            return Some(format!("as in CT in Hounsfield units, and the model was trained on {trained}"));
        }
        if *rule == Normalization::PerScan || own.most == 0.0 {
            return None;
        }
        let [dimmest, brightest] = self.bright;
        // Any picture may be dark or bright within 8 bits, and none goes beyond them.
        let (floor, ceiling) = match self.eight_bit {
            true => ((dimmest / DARKER).min(4.0), (BRIGHTER * brightest).clamp(255.0, 320.0)),
            false => (dimmest / DARKER, BRIGHTER * brightest),
        };
        let outside = own.most < floor || own.bright() > ceiling || own.low < self.low - 0.5 * brightest;
        outside.then(|| {
            format!(
                "and the training scans' from {} to {brightest}, so it probably has another bit depth or was \
                 normalized; save it in their units",
                self.low
            )
        })
    }
}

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

const ORDER: &str = "The order is columns, rows, slices, so an array's last axis comes first: an array from SimpleITK \
                     is usually LPS, and one from nibabel that is RAS there is SAR";

impl Preprocessing {
    /// Whether the training volumes had an orientation. A checkpoint with no [`Domain`] shows it only by its spacing.
    fn oriented(&self) -> Option<bool> {
        self.domain.as_ref().map_or(self.sizing.spacing.map(|_| true), |domain| domain.oriented)
    }

    /// The voxels of `grid`, placed as this model is to see them.
    pub(super) fn placed(&self, grid: &Grid, given: &Given) -> Result<Grid> {
        let mut grid = grid.clone();
        if !given.spacing.is_empty() {
            ensure!(given.spacing.len() == 3 || !grid.is_volume(), "it is a volume, so --spacing needs three numbers");
            let spacing = [0, 1, 2].map(|axis| given.spacing.get(axis).copied().unwrap_or(1.0));
            grid = match grid.affine.zip(grid.spacing) {
                Some((affine, own)) => {
                    let scale = |axis: usize| spacing.get(axis).map_or(1.0, |new| new / own[axis]);
                    grid.with_affine(affine.map(|row| [0, 1, 2, 3].map(|axis| row[axis] * scale(axis))))
                }
                None => grid.with_spacing(spacing),
            };
        }
        Ok(match (given.orientation.filter(|_| grid.is_volume()), self.oriented(), grid.affine.is_some()) {
            (Some(orientation), Some(true), false) => orientation.given_to(&grid),
            (Some(orientation), Some(false), true) => orientation.as_stored(&grid),
            _ => grid,
        })
    }

    /// Refuses a scan that is clearly unlike the training scans, with the likely cause.
    pub(super) fn check(&self, scan: &Scan, placed: &Grid, given: &Given) -> Result<()> {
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
