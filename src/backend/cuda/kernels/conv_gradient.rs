use super::TYPICAL_SMS;
use super::conv_weights::unmix;
use super::pipeline::{operands, source};
use super::reduce::in_copies;
use super::windows::Windows;
use crate::backend::LANES;
use crate::backend::call::ConvGradient;
use crate::backend::cuda::args::conv_gradient::{ConvGradientArgs, TILE_COLUMNS, TILES, Tile, WARPGROUP};
use crate::backend::cuda::args::output;
use crate::backend::cuda::launcher::Launcher;

/// Each unit writes a whole slab of fp32 sums, so a shorter run would spend more on that than on its pixels.
const LEAST_RUN: usize = 8;
/// What starting a unit and storing its sums costs, in tiles.
const UNIT_COST: usize = 4;

impl Tile {
    fn choose(inputs: usize, outputs: usize, window: usize, is_hopper: bool) -> Self {
        let size = match (inputs, outputs) {
            // With one tap, only a larger tile does enough with each byte. Two of its stages fit on Hopper alone.
            (97.., 97..) if window == 1 && is_hopper => (16, 128),
            // Two taps mean a stride, whose boxes are slow to load, so each is used for as many outputs as fit.
            (..=32, 33..) if window == 2 => (4, 64),
            (_, 97..) if window == 2 && is_hopper => (8, 128),
            (..=8, ..=8) if window == 3 => (1, 8),
            (..=8, _) if window == 3 => (1, 32),
            (..=16, ..=16) => (2, 16),
            (..=32, _) => (4, 32),
            (_, ..=32) => (8, 32),
            _ => (8, 64),
        };
        *TILES
            .iter()
            .find(|tile| tile.window == window && (tile.blocks, tile.channels) == size)
            .expect("it is in the table")
    }
}

/// The tiles of a set that one unit takes: what finishes soonest when `at_once` units run together.
fn choose_run(set_tiles: usize, units_per_part: usize, at_once: usize) -> usize {
    let runs = (1..=(4 * at_once).div_ceil(units_per_part)).map(|parts| set_tiles.div_ceil(parts).max(LEAST_RUN));
    let cost = |&run: &usize| (set_tiles.div_ceil(run) * units_per_part).div_ceil(at_once) * (run + UNIT_COST);
    runs.min_by_key(cost).expect("one part is always tried")
}

pub fn gradient(call: &ConvGradient, launcher: &mut Launcher) {
    let (windows, views) = (Windows::new(call.geometry, false), operands(call.geometry, [call.x, call.dy]));
    let [x, dy] = views.map(|view| view.shape);
    let is_hopper = launcher.chip().has_wgmma;
    let Tile { window, blocks, channels, stack, rows, per_sm80 } =
        Tile::choose(x.c, dy.c, windows.planar.len, is_hopper);
    let (in_slabs, out_slabs) = (x.blocks().div_ceil(blocks), dy.c.div_ceil(channels));
    let (sets, tiles_across) = (call.kernels(), dy.w.div_ceil(TILE_COLUMNS));
    let tiles = tiles_across * dy.sides()[1].div_ceil(rows);
    let (set_tiles, units_per_part) = (tiles * dy.d * x.n / sets, sets * in_slabs * out_slabs * windows.groups());
    // Other cards differ widely in size, and smaller units spread more evenly over them.
    let run = choose_run(set_tiles, units_per_part, if is_hopper { TYPICAL_SMS } else { 3 * TYPICAL_SMS });
    let (parts, halo) = (set_tiles.div_ceil(run), windows.planar.len - 1);

    let gradients =
        if call.experts.is_some() { launcher.scratch(sets * call.d_weight.sample_len()) } else { call.d_weight };
    in_copies(launcher, gradients, stack * parts, |launcher, out| {
        let units = parts * units_per_part;
        let args = ConvGradientArgs {
            x: source(views[0], windows.planar.step, [rows + halo, blocks, TILE_COLUMNS + halo]),
            dy: source(views[1], 1, [rows, channels / LANES, TILE_COLUMNS]),
            out: output(out),
            windows: windows.args(),
            in_slabs,
            out_slabs,
            parts,
            sets,
            tiles_across,
            tiles,
            set_tiles,
            run,
            units,
        };
        let name = format!("conv_gradient_w{window}_b{blocks}_n{channels}");
        launcher.pipelined(&name, [units, 1], window * WARPGROUP, [per_sm80, 1], args);
    });
    if let Some(experts) = call.experts {
        unmix(gradients, experts, call.d_weight, launcher);
    }
}
