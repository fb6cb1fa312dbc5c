//! What the training scans were like. A checkpoint carries it, and a scan that is clearly of another kind is refused:
//! its mask would look plausible and be wrong. The margins are wide, since scans from another site must pass.

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::data::dataset::{DARKER, PreparedCase, SPACING_FACTOR};
use crate::data::voxels::{Grid, Intensities, Modality, Normalization, Scan, Values, bounds};

/// How many times higher than in training a scan's bright values may be.
const BRIGHTER: f32 = 3.0;

/// The range of the training scans.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Domain {
    /// One for each channel, or one for all three of colour pictures.
    channels: Vec<Channel>,
    /// Whether any volume had an orientation. `None` for pictures.
    pub(super) oriented: Option<bool>,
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

    pub(super) fn check_values(&self, scan: &Scan, own: &Intensities, rules: &[Normalization]) -> Result<()> {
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

    pub(super) fn check_spacing(&self, sliced: &Grid) -> Result<()> {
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

pub(super) fn other_channels(count: usize, wanted: usize) -> String {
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
