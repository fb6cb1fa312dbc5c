//! clDice, on skeletons by the thinning of Lee, Kashyap and Chu (1994). Directions and voxels are taken in the order of
//! scikit-image's `skeletonize(method="lee")`, since the order decides which voxels stay.

use std::sync::LazyLock;

use super::surface::Voxel;

/// A voxel's 3x3x3 neighbourhood has bit `9z + 3y + x` for each voxel of the structure.
const CENTRE: usize = 13;
/// The face neighbours, in the order in which their sides are thinned. A picture has the first four.
const SIDES: [usize; 6] = [10, 16, 14, 12, 22, 4];

fn offset(bit: usize) -> [isize; 3] {
    [bit / 9, bit / 3 % 3, bit % 3].map(|at| at as isize - 1)
}

/// For each place of a neighbourhood, the places for which `related` holds on every axis. The centre is never one.
fn table(related: fn(isize, isize) -> bool) -> [u32; 27] {
    std::array::from_fn(|place| {
        let holds = |&other: &usize| offset(place).into_iter().zip(offset(other)).all(|(a, b)| related(a, b));
        (0..27).filter(|&other| other != CENTRE).filter(holds).map(|other| 1 << other).sum()
    })
}

static ADJACENT: LazyLock<[u32; 27]> = LazyLock::new(|| table(|a, b| (a - b).abs() <= 1));
/// Each place also names a corner, edge or face of the centre's cube. These are the neighbours that share it.
static SHARING: LazyLock<[u32; 27]> = LazyLock::new(|| table(|a, b| b == 0 || b == a));

/// Whether the cube's unshared corners, less edges, plus faces, less itself come to 0.
fn keeps_euler_characteristic(neighbours: u32) -> bool {
    let sign = |place: usize| if place.is_multiple_of(2) { 1 } else { -1 };
    SHARING.iter().enumerate().filter(|(_, sharing)| *sharing & neighbours == 0).map(|(at, _)| sign(at)).sum::<i32>()
        == 0
}

fn stay_connected(neighbours: u32) -> bool {
    let (mut front, mut rest) = (neighbours & neighbours.wrapping_neg(), neighbours & neighbours.wrapping_sub(1));
    while front != 0 {
        let reached = ADJACENT[front.trailing_zeros() as usize] & rest;
        (front, rest) = (front & (front - 1) | reached, rest & !reached);
    }
    rest == 0
}

/// The indices in `labels` of the skeleton of `class`, whose `surface` is not empty.
fn skeleton(labels: &[u8], [depth, height, width]: [usize; 3], class: u8, surface: &[Voxel]) -> Vec<usize> {
    // The structure's bounding box, with one voxel of background around it.
    let along = |axis: usize| surface.iter().map(move |voxel| voxel[axis] as usize);
    let low = [0, 1, 2].map(|axis| along(axis).min().unwrap_or(0));
    let sides = [0, 1, 2].map(|axis| along(axis).max().unwrap_or(0) - low[axis] + 3);
    let in_box = |at: [usize; 3]| (0..3).fold(0, |index, axis| index * sides[axis] + at[axis] + 1 - low[axis]);
    let mut inside = vec![false; sides.iter().product()];
    let rows = || (0..sides[0] - 2).flat_map(|z| (0..sides[1] - 2).map(move |y| [low[0] + z, low[1] + y]));
    let voxels = || {
        rows().flat_map(|[z, y]| {
            (low[2]..low[2] + sides[2] - 2).map(move |x| ((z * height + y) * width + x, in_box([z, y, x])))
        })
    };
    voxels().for_each(|(index, at)| inside[at] = labels[index] == class);

    let steps: [isize; 27] = std::array::from_fn(|bit| {
        offset(bit).into_iter().zip(sides).fold(0, |step, (by, side)| step * side as isize + by)
    });
    let beside = |at: usize, bit: usize| at.wrapping_add_signed(steps[bit]);
    let neighbours = |inside: &[bool], at: usize| {
        (0..27).map(|bit| u32::from(inside[beside(at, bit)]) << bit).sum::<u32>() & !(1 << CENTRE)
    };
    let faces = &SIDES[..if depth == 1 { 4 } else { 6 }];
    // Only voxels with an open face can go, so each pass costs the surface and not the volume.
    let is_open = |&at: &usize| inside[at] && faces.iter().any(|&face| !inside[beside(at, face)]);
    let mut border: Vec<usize> = voxels().map(|(_, at)| at).filter(is_open).collect();
    let mut idle = 0;
    for &side in faces.iter().cycle() {
        let is_candidate = |&at: &usize| {
            !inside[beside(at, side)] && {
                let around = neighbours(&inside, at);
                around.count_ones() != 1 && keeps_euler_characteristic(around) && stay_connected(around)
            }
        };
        let candidates: Vec<usize> = border.iter().copied().filter(is_candidate).collect();
        idle += 1;
        for at in candidates {
            if stay_connected(neighbours(&inside, at)) {
                (inside[at], idle) = (false, 0);
                border.extend(faces.iter().map(|&face| beside(at, face)));
            }
        }
        if idle == faces.len() {
            break;
        }
        border.retain(|&at| inside[at]);
        border.sort();
        border.dedup();
    }
    voxels().filter(|&(_, at)| inside[at]).map(|(index, _)| index).collect()
}

/// The harmonic mean of the shares of each skeleton that lie in the other map. `maps` come with their surfaces.
pub fn cl_dice(maps: [(&[u8], &[Voxel]); 2], shape: [usize; 3], class: u8) -> f64 {
    if maps.iter().any(|(_, surface)| surface.is_empty()) {
        return 0.0;
    }
    let covered = |own: usize| {
        let (labels, surface) = maps[own];
        let mut voxels = skeleton(labels, shape, class, surface);
        // Lee's thinning erases some small, even blocks altogether. Such a structure stands for its own skeleton.
        if voxels.is_empty() {
            voxels.extend((0..labels.len()).filter(|&index| labels[index] == class));
        }
        voxels.iter().filter(|&&index| maps[1 - own].0[index] == class).count() as f64 / voxels.len() as f64
    };
    let (precision, sensitivity) = rayon::join(|| covered(0), || covered(1));
    if precision + sensitivity > 0.0 { 2.0 * precision * sensitivity / (precision + sensitivity) } else { 0.0 }
}
