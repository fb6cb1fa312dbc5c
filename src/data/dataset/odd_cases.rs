//! Holds a dataset's cases to each other, as `predict` holds a scan to the [`Domain`](crate::data::Domain).

use anyhow::{Result, bail};

use super::contents::Dataset;
use super::prepare::PreparedCase;
use crate::data::refusal::refuse_all;
use crate::data::voxels::{Grid, Modality, bounds};

/// Scanners differ by less than this factor in their spacing, and units by more.
pub(crate) const SPACING_FACTOR: f64 = 5.0;
/// Scans in the same units differ by less than this factor in their bright values.
pub(crate) const DARKER: f32 = 8.0;

/// A case, and how it differs from most.
type Odd = (usize, String);

impl Dataset {
    /// Refuses cases whose values, spacing, orientation or channels are clearly unlike those of the others, unless the
    /// options say `unchecked`. One preprocessing cannot suit both kinds.
    pub fn check_alike(&self) -> Result<()> {
        if self.0.options.unchecked {
            return Ok(());
        }
        let (cases, names) = (&self.0.prepared[..], &self.0.layout.channel_names);
        // A mask among the channels would give the answer away.
        let is_mask = |&channel: &usize| cases.iter().all(|case| case.intensities.channel(channel).are_few);
        if let Some(channel) =
            (0..names.len()).find(is_mask).filter(|_| self.0.options.channels.is_none() && names.len() > 1)
        {
            bail!(
                "the files named {} hold so few values that they seem to be masks. Name the scans among {} with --channels",
                names[channel],
                names.join(",")
            );
        }
        let mut values = odd_values(cases, &self.modalities().0);
        let per_scan = if values.is_empty() { "" } else { "normalize each scan by itself with --modality mri, " };
        values.extend(odd_orientation(cases).into_iter().chain(odd_channels(cases)));
        if self.0.sizing.0.spacing.is_some() {
            let sliced: Vec<Grid> = cases.iter().map(|case| case.grid.reordered(case.slicing)).collect();
            values.extend(odd_spacing(&sliced).into_iter().chain(lost_spacing(&sliced)));
        }
        values.sort();
        let line = |(case, how): &Odd| format!("{}: {how}", self.cases()[*case].image.path().display());
        let heading = format!(
            "these scans are unlike the others; correct them, leave them out with --exclude, {per_scan}or use them as \
             they are with --unchecked"
        );
        refuse_all(&heading, values.iter().map(line))
    }
}

/// The items outside the largest group, where a step of more than `factor` in their positive sizes parts two groups.
/// Also that group's least and greatest size.
fn apart(mut sizes: Vec<(usize, f64)>, factor: f64) -> (Vec<(usize, f64)>, [f64; 2]) {
    sizes.sort_by(|a, b| a.1.total_cmp(&b.1));
    let largest = sizes.chunk_by(|a, b| b.1 <= factor * a.1).max_by_key(|group| group.len()).unwrap_or_default();
    let [least, greatest] = bounds(largest.iter().map(|item| item.1)).unwrap_or_default();
    sizes.retain(|item| !(least..=greatest).contains(&item.1));
    (sizes, [least, greatest])
}

fn odd_values(cases: &[PreparedCase], modalities: &[Modality]) -> Vec<Odd> {
    let mut odd = Vec::new();
    let channels = cases.iter().map(|case| case.intensities.channels.len()).max().unwrap_or(1);
    for (channel, &modality) in modalities.iter().enumerate().take(channels).filter(|(_, own)| **own != Modality::Mri) {
        let all =
            || cases.iter().map(|case| case.intensities.channel(channel)).enumerate().filter(|own| own.1.most > 0.0);
        let mut note = |case: usize, how: &str| {
            odd.push((case, format!("its values lie from {}, {how}", cases[case].intensities.channel(channel))));
        };
        let is_ct = modality == Modality::Ct;
        if 2 * all().filter(|(_, own)| own.may_be_hounsfield()).count() >= all().count() {
            for (case, own) in all().filter(|_| is_ct) {
                if channel == 0 && cases[case].modality == Some(Modality::Mri) {
                    note(case, "and its DICOM tag says MRI, where the others are CT");
                } else if !own.may_be_hounsfield() {
                    note(case, &format!("and the others are CT in Hounsfield units: {}", own.why_not_hounsfield()));
                }
            }
        } else if all().any(|(_, own)| own.has_air) {
            all()
                .filter(|(_, own)| own.has_air)
                .for_each(|(case, _)| note(case, "as in CT in Hounsfield units, and the others' do not"));
        } else if is_ct {
            let (others, [_, top]) = apart(all().map(|(case, own)| (case, own.most.into())).collect(), DARKER.into());
            others.into_iter().for_each(|(case, _)| note(case, &format!("and the others' reach {}", top as f32)));
        }
    }
    odd
}

/// Those of the cases with a `kind` that have the rarer one.
fn minority(cases: &[PreparedCase], kind: impl Fn(&PreparedCase) -> Option<bool>, how: [&str; 2]) -> Vec<Odd> {
    let those = |wanted: bool| (0..cases.len()).filter(|&case| kind(&cases[case]) == Some(wanted)).collect::<Vec<_>>();
    let rarer = those(true).len() < those(false).len();
    those(rarer).into_iter().map(|case| (case, how[usize::from(rarer)].to_owned())).collect()
}

fn odd_orientation(cases: &[PreparedCase]) -> Vec<Odd> {
    let how = [
        "it has no orientation, and the other volumes have one",
        "it has an orientation, and the other volumes have none",
    ];
    minority(cases, |case| case.grid.is_volume().then_some(case.grid.affine.is_some()), how)
}

fn odd_channels(cases: &[PreparedCase]) -> Vec<Odd> {
    let how = [
        "it has one channel, and the others have three that are no colours",
        "it has three channels that are no colours, and the others have one",
    ];
    minority(cases, |case| Some(case.intensities.channels.len() > 1), how)
}

fn odd_spacing(sliced: &[Grid]) -> Vec<Odd> {
    let finest = sliced.iter().enumerate().filter_map(|(case, grid)| grid.spacing.map(|[x, y, _]| (case, x.min(y))));
    let (odd, [least, greatest]) = apart(finest.collect(), SPACING_FACTOR);
    let how = |own: f64| {
        format!(
            "its spacing is {} mm, and the others' is {} to {} mm, so the units probably differ",
            own as f32, least as f32, greatest as f32
        )
    };
    odd.into_iter().map(|(case, own)| (case, how(own))).collect()
}

/// Converters write 1 mm where they have lost the spacing. A scan that does have 1 mm, where the others have far more
/// or less, covers its patient with another number of voxels.
fn lost_spacing(sliced: &[Grid]) -> Vec<Odd> {
    let known = sliced.iter().enumerate().filter_map(|(case, grid)| Some((case, grid.shape, grid.spacing?)));
    let (ones, others): (Vec<_>, Vec<_>) = known.partition(|own| own.2 == [1.0; 3]);
    let mut odd = Vec::new();
    for axis in (0..3).filter(|_| ones.len() < others.len()) {
        let [fewest, most] = bounds(others.iter().map(|own| own.1[axis])).unwrap_or_default();
        let [least, greatest] = bounds(others.iter().map(|own| own.1[axis] as f64 * own.2[axis])).unwrap_or_default();
        let how = |side: usize| {
            format!(
                "it claims a spacing of exactly 1 mm and so spans {side} mm, where the others span {least:.0} to \
                 {greatest:.0} mm with as many voxels, so it has probably lost its own"
            )
        };
        let is_odd = |side: usize| {
            side > 1 && (fewest..=most).contains(&side) && !(least / 1.5..=greatest * 1.5).contains(&(side as f64))
        };
        odd.extend(ones.iter().filter(|own| is_odd(own.1[axis])).map(|own| (own.0, how(own.1[axis]))));
    }
    odd.sort();
    odd.dedup_by_key(|own| own.0);
    odd
}
