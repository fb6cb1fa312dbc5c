//! Whether a run is in two dimensions or three.

use anyhow::Result;

use super::tiers::Choice;
use crate::data::Fit;
use crate::messages::usage;
use crate::nets::Architecture;

/// With fewer slices, a 3D network finds too little to learn across them.
const LEAST_SLICES: usize = 16;
/// Slices that are this many times thicker than a pixel of the network's first level differ too much from each other.
const THICKEST_SLICES: f64 = 3.0;

/// `Ok` with the reason for three dimensions, or `Err` with that for two.
pub type Decision = Result<String, String>;

/// What the options or the network settle, if they do.
pub fn given(Choice { survey, reading, base, given, .. }: Choice, is_init: bool) -> Result<Option<Decision>> {
    let asked = reading.dimensions.or(reading.depth.map(|_| 3));
    usage(asked.is_none_or(|asked| [2, 3].contains(&asked)), "--dimensions is 2 or 3")?;
    usage(asked != Some(2) || reading.depth.is_none(), "--depth is for --dimensions 3")?;
    let is_3d = base.depth_multiple().is_some();
    let is_fixed = is_3d || is_init || !matches!(base, Architecture::D2hu(_));
    let own = if is_3d { 3 } else { 2 };
    usage(
        !is_fixed || asked.is_none_or(|asked| asked == own),
        format!("this network has {own} dimensions; leave out --dimensions and --depth"),
    )?;
    if is_3d || asked == Some(3) {
        usage(survey.volumes, "a 3D network needs volumes, and these are pictures")?;
        usage(
            reading.fit != Some(Fit::Resize),
            "a 3D network trains on patches, so it takes no --fit resize or --recipe paper",
        )?;
        return Ok(Some(Ok("as chosen".into())));
    }
    let is_planar =
        given.is_none_or(|given| given.stride == Some(4)) || reading.size.is_some() || reading.fit == Some(Fit::Resize);
    Ok(match (is_fixed || asked.is_some(), is_planar) {
        (true, _) => Some(Err("as chosen".into())),
        (_, true) => Some(Err("the size or the network that was given is for slices".into())),
        _ => (!survey.volumes).then(|| Err(String::new())),
    })
}

/// What suits the data, for a 3D network whose first level would have pixels of this many of the scans' own.
pub fn suited(choice: Choice, pixel: f64, has_time: bool) -> Decision {
    let (slices, thickness) = (choice.survey.depth, choice.survey.anisotropy() / pixel);
    match () {
        () if slices < LEAST_SLICES => Err(format!("the volumes have only about {slices} slices")),
        () if thickness >= THICKEST_SLICES => {
            Err(format!("slices are {thickness:.0} times as thick as the network's pixels"))
        }
        () if !has_time => Err("the time is too short for a 3D network".into()),
        () => Ok(format!("the volumes have about {slices} slices that lie close together")),
    }
}
