//! Tells which of two readings of a mask lies on its picture: the one whose outline follows the picture's edges.

use super::grid::Axes;
use super::resize;
use super::scan::Scan;
use super::size::Size;

/// Pictures are compared at up to this side, where noise has gone and a roughly drawn outline still meets its edge.
const SIDE: usize = 128;
/// How many times stronger the edges under one outline must be. On polyps, breast lesions, vessels and membranes, four
/// in five true masks beat their turned copies by this much, and no copy did.
const CLEARLY: f32 = 1.5;

/// Whether the second of two masks on the picture's grid fits it better. `None` if neither clearly does.
pub fn second_fits(picture: &Scan, masks: [&[u8]; 2]) -> Option<bool> {
    let [width, height, _] = picture.grid.shape;
    let (own, small) = (Size { width, height }, Size { width: width.min(SIDE), height: height.min(SIDE) });
    let values = resize::scan_slice(picture, Axes::SAME, 0, small).into_f32();
    let grey: Vec<f32> = values.chunks(picture.channels).map(|pixel| pixel.iter().sum()).collect();
    // One grey level, so that flat areas count for something.
    let floor = (grey.iter().copied().fold(f32::MIN, f32::max) - grey.iter().copied().fold(f32::MAX, f32::min)) / 255.0;
    let [first, second] = masks.map(|mask| {
        let mask = resize::labels(mask, own, small);
        let steps: Vec<f32> =
            outline(&mask, small.width).map(|[a, b]| ((grey[a] - grey[b]).abs() + floor).ln()).collect();
        // The geometric mean, which a few strong edges cannot sway.
        (steps.iter().sum::<f32>() / steps.len() as f32).exp()
    });
    (first > CLEARLY * second || second > CLEARLY * first).then_some(second > first)
}

/// The pairs of neighbouring pixels whose classes differ.
pub fn outline(mask: &[u8], width: usize) -> impl Iterator<Item = [usize; 2]> {
    let across = (1..mask.len()).filter(move |at| at % width != 0).map(|at| [at - 1, at]);
    across.chain((width..mask.len()).map(move |at| [at - width, at])).filter(|&[a, b]| mask[a] != mask[b])
}

/// The reading that a dataset's cases agree on. Those that are `certain` must all agree. Without any, half of the
/// `votes` of [`second_fits`] must. Either way, few may vote against it.
pub fn agreed(certain: &[bool], votes: &[Option<bool>]) -> Option<bool> {
    let count = |reading: bool| votes.iter().filter(|&&vote| vote == Some(reading)).count();
    [false, true].into_iter().find(|&reading| {
        let supported = match certain {
            [] => !votes.is_empty() && 2 * count(reading) >= votes.len(),
            _ => !certain.contains(&!reading),
        };
        supported && 10 * count(!reading) <= count(reading) + certain.len()
    })
}
