//! The choices that come from the data unless the user makes them. Each is returned with its reason.

use std::collections::BTreeMap;

use super::prepare::PreparedCase;
use crate::data::cases::DataOptions;
use crate::data::voxels::{Classes, Modality};

pub(crate) const CHOSEN: &str = "as chosen";
/// Such pictures are normalized as MRI is.
pub(crate) const RANGES_DIFFER: &str = "their ranges of intensity differ widely";

/// The modality of each channel. `declared` is what the dataset's own description says of them.
pub(crate) fn modalities(
    options: &DataOptions,
    declared: &[Modality],
    cases: &[PreparedCase],
    channels: usize,
) -> (Vec<Modality>, &'static str) {
    let most = |test: &dyn Fn(&PreparedCase) -> bool| 2 * cases.iter().filter(|case| test(case)).count() > cases.len();
    let highest = || cases.iter().map(|case| case.intensities.range[1]).filter(|&highest| highest > 0.0);
    let (top, eight_bit) =
        (highest().fold(0.0, f32::max), cases.iter().filter(|case| case.intensities.eight_bit).count());
    // Eight bits share a scale, and so do values that someone has already brought to 0..1.
    let fixed_scale = eight_bit == cases.len() || top <= 1.0;
    let scales_differ =
        !fixed_scale && top > highest().fold(f32::MAX, f32::min) * if eight_bit > 0 { 4.0 } else { 16.0 };
    let (modality, reason) = match options.modality {
        Some(modality) => (modality, CHOSEN),
        None if declared.len() == channels => return (declared.to_vec(), "as dataset.json says"),
        None if most(&|case| case.modality == Some(Modality::Ct)) => (Modality::Ct, "as the DICOM files say"),
        None if most(&|case| case.modality == Some(Modality::Mri)) => (Modality::Mri, "as the DICOM files say"),
        None if most(&|case| case.intensities.channel(0).has_air) => (Modality::Ct, "the values are Hounsfield units"),
        None if most(&|case| case.grid.is_volume() && case.grid.spacing.is_some()) => {
            (Modality::Mri, "the values are not those of CT")
        }
        None if scales_differ => (Modality::Mri, RANGES_DIFFER),
        None => (Modality::Picture, "they share one range of intensities"),
    };
    // The channels beside CT are other modalities, such as PET or MRI, unless they have air too.
    let is_ct = |channel: usize| {
        channel == 0 && modality == Modality::Ct || most(&|case| case.intensities.channel(channel).has_air)
    };
    if options.modality.is_none()
        && (0..channels).any(is_ct)
        && cases.iter().all(|case| case.intensities.channels.len() > 1)
    {
        let own = (0..channels).map(|channel| if is_ct(channel) { Modality::Ct } else { Modality::Mri });
        return (own.collect(), "the CT is in Hounsfield units");
    }
    (vec![modality; channels], reason)
}

/// Whether images may be mirrored: not if a class is named after a side, or two classes keep to their sides.
pub(crate) fn mirror(options: &DataOptions, classes: &Classes, cases: &[PreparedCase]) -> (bool, String) {
    if let Some(mirror) = options.mirror {
        return (mirror, CHOSEN.into());
    }
    let sided = |name: &str| {
        let mut words = name.split(|c: char| !c.is_alphabetic()).map(str::to_lowercase);
        words.any(|word| word.starts_with("left") || word.starts_with("right") || word == "l" || word == "r")
    };
    if let Some(class) = classes.foreground.iter().find(|class| sided(&class.name)) {
        return (false, format!("the class {} is named after a side", class.name));
    }
    // For each two classes and each axis: how often the first lies clearly before, beside or after the second.
    let mut orders = BTreeMap::<(u8, u8, usize), [usize; 3]>::new();
    for case in cases {
        for (at, first) in case.extents.iter().enumerate() {
            for (second, axis) in case.extents[at + 1..].iter().flat_map(|second| [(second, 0), (second, 1)]) {
                let gap = second.centre[axis] - first.centre[axis];
                let order = usize::from(gap > -0.02) + usize::from(gap > 0.02);
                orders.entry((first.class, second.class, axis)).or_default()[order] += 1;
            }
        }
    }
    let name = |class: u8| &classes.foreground[usize::from(class) - 1].name;
    match orders.iter().find(|(_, counts)| 5 * counts[0].max(counts[2]) >= 4 * counts.iter().sum::<usize>()) {
        Some((&(first, second, _), _)) => {
            (false, format!("class {} is nearly always on the same side of class {}", name(first), name(second)))
        }
        None => (true, "no class depends on left and right".into()),
    }
}
