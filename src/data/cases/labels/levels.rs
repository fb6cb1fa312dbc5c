//! Tells the values that were meant from the greys of soft edges and the noise of compression.
//!
//! A *level* was meant. Of the rest, *noise* lies within a sixteenth of the range of some level, and a *blend* lies
//! between levels. `docs/labels.md` states the rule for users.

use anyhow::{Result, bail, ensure};

use super::census::{GREY_SPAN, Tallies, Tally};
use crate::data::voxels::{Label, MAX_CLASSES};

/// From this many values on, those that line edges are a soft edge and not small classes. Noise alone needs twice as many.
const MANY: usize = 4;

/// From this many on, scattered greys near the black and white of a binary mask are strays.
const MANY_STRAYS: usize = 12;

type Entry<'a> = (Label, &'a Tally);

/// `named` are values that the user has called classes.
pub fn find_levels(tallies: &Tallies, named: &[Label]) -> Result<Vec<Label>> {
    let extreme = |pick: fn(i32, i32) -> i32| tallies.keys().flat_map(|label| label.parts()).reduce(pick).unwrap_or(0);
    let (lowest, highest) = (extreme(i32::min), extreme(i32::max));
    if highest - lowest < GREY_SPAN && tallies.values().all(|tally| tally.exact) {
        return Ok(tallies.keys().copied().collect());
    }
    let tolerance = (highest - lowest) / 16;
    let is_noise = |levels: &[Label], label: Label| levels.iter().any(|level| level.distance(label) <= tolerance);
    let is_extreme = |label: Label| {
        tolerance > 0 && label.as_number().is_some_and(|number| (highest - number).min(number - lowest) <= tolerance)
    };

    let strays = strays(tallies, [lowest, highest], named);
    let mut ranked: Vec<Entry> = tallies.iter().map(|(label, tally)| (*label, tally)).collect();
    ranked.retain(|(label, _)| strays.binary_search(label).is_err());
    ranked.sort_by_key(|(label, tally)| std::cmp::Reverse((tally.interior, tally.pixels, *label)));
    let (mut levels, mut rest, mut numbered) = (Vec::new(), Vec::new(), false);
    for (label, tally) in ranked {
        let (close, fills) = (is_noise(&levels, label), fills(tally));
        // However thin it is, the darkest or brightest value is no blend of two others.
        let meant = if close { tally.exact && fills } else { fills || is_extreme(label) };
        numbered |= close && meant;
        if meant || (tally.exact && named.contains(&label)) {
            levels.push(label)
        } else {
            rest.push((label, tally))
        }
        ensure!(levels.len() <= MAX_CLASSES + 1, too_many(tallies.len()));
    }

    let (noise, blends): (Vec<Entry>, Vec<Entry>) = rest.iter().partition(|(label, _)| is_noise(&levels, *label));
    let on_edges = blends.iter().filter(|(_, tally)| 2 * tally.sharp <= tally.pixels).count();
    let near_edges = noise.iter().filter(|(_, tally)| 2 * tally.detached <= tally.pixels).count();
    let exact: Vec<Entry> = rest.iter().copied().filter(|(_, tally)| tally.exact).collect();
    let soft =
        exact.is_empty() || !strays.is_empty() || on_edges + near_edges >= if on_edges > 1 { MANY } else { 2 * MANY };
    let doubt = if numbered && exact.len() <= levels.len() {
        // Areas of neighbouring values show that the values number classes, so the few others do too.
        levels.extend(exact.iter().map(|(label, _)| *label));
        None
    } else if numbered {
        exact.first().copied()
    } else if soft {
        let far_from_edges = |(label, tally): &&Entry| {
            tally.exact && 2 * tally.detached > tally.pixels && ![lowest, highest].contains(&label.0)
        };
        odd_blend(&blends).filter(|_| tolerance > 0).or(noise.iter().find(far_from_edges).copied())
    } else {
        levels.extend(exact.iter().map(|(label, _)| *label));
        exact.into_iter().find(|(_, tally)| tally.interior == 0 && 2 * tally.detached <= tally.pixels)
    };
    if let Some((label, Tally { pixels, example, .. })) = doubt {
        bail!(
            "the mask value {label} ({pixels} pixels, as in {example}) may be a small class or a stray grey. Give \
             --labels exact if every value is a class, --labels threshold if there is one class with soft edges, \
             --labels nonzero if the values number instances, or --ignore {label} to leave those pixels out"
        );
    }
    // JPEG leaves black and white a little off.
    let restored = |level: Label| {
        let restore =
            |part: i32| [0, 255].into_iter().find(|end| (part - end).abs() <= tolerance.min(8)).unwrap_or(part);
        if tallies[&level].exact { level } else { Label::colour(level.parts().map(|part| restore(part) as u8)) }
    };
    Ok(levels.into_iter().map(restored).collect())
}

fn fills(tally: &Tally) -> bool {
    10 * tally.interior >= tally.pixels
}

/// The greys near black and white in a mask that has no third value of any size, if they are many and mostly scattered.
/// A brush or an earlier JPEG leaves such greys, and some of them in patches. Numbered organs beside a 255 are not scattered.
fn strays(tallies: &Tallies, [lowest, highest]: [i32; 2], named: &[Label]) -> Vec<Label> {
    let (Some(black), Some(white)) = (tallies.get(&Label(0)), tallies.get(&Label(highest))) else { return Vec::new() };
    let off = |label: Label| label.distance(Label(0)).min(label.distance(Label(highest)));
    let others = tallies.iter().filter(|(label, tally)| off(**label) > 0 && tally.exact && !named.contains(label));
    let (near, between): (Vec<_>, Vec<_>) = others.partition(|(label, _)| 5 * off(**label) < highest);
    let scattered = near.iter().filter(|(_, tally)| !fills(tally) || 20 * tally.specks >= tally.pixels).count();
    // Only the blocks of a JPEG make large areas that are no class, and those are next to black or white.
    let is_class = |(label, tally): &(&Label, &Tally)| {
        16 * off(**label) > highest
            && fills(tally)
            && 10 * tally.pixels >= white.pixels
            && 20 * tally.specks < tally.pixels
    };
    let binary =
        lowest == 0 && fills(black) && !between.iter().any(|(_, tally)| fills(tally)) && !near.iter().any(is_class);
    // Greys that just line the edge are a soft edge, among which a small class can still be told.
    let detached = near.iter().filter(|(_, tally)| 2 * tally.detached > tally.pixels).count();
    let untidy =
        4 * detached >= near.len() || near.iter().any(|(label, tally)| 16 * off(**label) <= highest && fills(tally));
    let stray = binary && untidy && highest >= 255 && near.len() >= MANY_STRAYS && 2 * scattered > near.len();
    near.into_iter().filter(|_| stray).map(|(label, _)| *label).collect()
}

/// A blend that does not behave as the greys of an edge do. Those are all alike, and they fade into each other.
fn odd_blend<'a>(blends: &[Entry<'a>]) -> Option<Entry<'a>> {
    let total = |count: fn(&Tally) -> u64| blends.iter().map(|(_, tally)| count(tally)).sum::<u64>();
    let others = blends.len().saturating_sub(1).max(1) as u64;
    let outlier = |count: fn(&Tally) -> u64| {
        let total = total(count);
        let stands_out = |own: u64, pixels: u64| own > 4 * (total - own) / others + 2 && 20 * own > pixels;
        blends.iter().find(|(_, tally)| stands_out(count(tally), tally.pixels))
    };
    // JPEG spreads a small class over several values, none of which stands out alone.
    let sharp = total(|tally| tally.sharp);
    let sharpest = blends.iter().max_by_key(|(_, tally)| tally.sharp);
    let sharpest = sharpest.filter(|_| sharp > 8 && 4 * sharp > total(|tally| tally.pixels));
    outlier(|tally| tally.sharp)
        .or_else(|| outlier(|tally| if tally.exact { tally.interior } else { 0 }))
        .or(sharpest)
        .copied()
}

/// A question on a value that was taken for part of a soft edge, and alone forms solid patches on it.
pub fn class_on_edge(tallies: &Tallies, levels: &[Label]) -> Option<String> {
    let edges = || tallies.iter().filter(|(label, _)| !levels.contains(label));
    let (label, Tally { blocks, example, .. }) = edges().max_by_key(|(_, tally)| tally.blocks)?;
    let others = edges().map(|(_, tally)| tally.blocks).sum::<u64>() - blocks;
    let classes = levels.iter().filter(|level| level.0 != 0).chain([label]).map(Label::to_string);
    (*blocks >= 2 + others / 2).then(|| {
        format!(
            "the mask value {label} (as in {example}) forms small patches on a soft edge, and may be a class. Give \
             --foreground {} if it is one, or the same without {label} if it is part of the edge",
            classes.collect::<Vec<_>>().join(",")
        )
    })
}

pub fn too_many(values: usize) -> String {
    format!(
        "the masks hold {values} different values, and the limit is {MAX_CLASSES} classes. Give --labels nonzero if \
         they number instances of one class, or --labels threshold if they are shades of one"
    )
}
