//! The choices that come from the data unless the user makes them. Each is returned with its reason.

use std::collections::BTreeMap;

use super::intensity::Modality;
use super::labels::Classes;
use super::options::DataOptions;
use super::prepare::PreparedCase;

pub(super) const CHOSEN: &str = "as chosen";

/// The modality of each channel. `declared` is what the dataset's own description says of them.
pub(super) fn modalities(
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
        None if declared.len() == channels => return (declared.to_vec(), "by dataset.json"),
        None if most(&|case| case.modality == Some(Modality::Ct)) => (Modality::Ct, "by its DICOM tag"),
        None if most(&|case| case.modality == Some(Modality::Mri)) => (Modality::Mri, "by its DICOM tag"),
        None if most(&|case| case.intensities.channel(0).has_air) => (Modality::Ct, "air lies near -1000"),
        None if most(&|case| case.grid.is_volume() && case.grid.spacing.is_some()) => {
            (Modality::Mri, "volumes without air at -1000")
        }
        None if scales_differ => (Modality::Mri, "the scans' scales differ"),
        None => (Modality::Picture, "the images share one scale"),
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
        return (own.collect(), "by each channel's air near -1000");
    }
    (vec![modality; channels], reason)
}

/// Whether images may be mirrored: not if a class is named after a side, or two classes keep to their sides.
pub(super) fn mirror(options: &DataOptions, classes: &Classes, cases: &[PreparedCase]) -> (bool, String) {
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
            (false, format!("classes {} and {} keep to their sides", name(first), name(second)))
        }
        None => (true, "no class is known by its side".into()),
    }
}
