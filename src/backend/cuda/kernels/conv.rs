use super::conv_weights::{Packed, pack};
use super::pair;
use super::reduce::in_parts;
use super::windows::Windows;
use crate::backend::call::Conv;
use crate::backend::cuda::launcher::{Launcher, THREADS, WARPS};
use crate::backend::{Activation, Part};

const TILE_ROWS: usize = 16;
const STAGE_BLOCKS: usize = 2;
/// Tiles below which a narrower tile is taken, to give more of a large card work.
const FEW_TILES: usize = 96;
/// Units above which each takes a run of tiles. Fewer units leave fewer parts of the moments, and this many still
/// spread evenly over any card.
const MANY_UNITS: usize = 4096;

#[derive(Clone, Copy)]
struct Tile {
    channels: usize,
    columns: usize,
    per_sm: [usize; 2],
}

const TILES: [Tile; 5] = [
    Tile { channels: 8, columns: 32, per_sm: [2, 2] },
    Tile { channels: 16, columns: 32, per_sm: [2, 2] },
    Tile { channels: 32, columns: 16, per_sm: [2, 2] },
    Tile { channels: 64, columns: 16, per_sm: [1, 2] },
    Tile { channels: 128, columns: 16, per_sm: [1, 1] },
];

/// The narrowest tile that takes all channels, or the widest that wastes little and leaves enough tiles.
/// `squares` is the number of 16×16 squares of pixels.
fn choose_tile(channels: usize, squares: usize, activation: Activation) -> Tile {
    let suits = |tile: &Tile| {
        let slabs = channels.div_ceil(tile.channels);
        let is_wide = tile.channels > 32;
        channels > tile.channels / 2
            && !(is_wide
                && (activation == Activation::Silu
                    || slabs * squares < FEW_TILES
                    || 3 * slabs * tile.channels > 4 * channels))
    };
    TILES.into_iter().rfind(suits).unwrap_or(TILES[0])
}

pub fn conv(call: &Conv, launcher: &mut Launcher) {
    let (windows, out) = (Windows::new(call.geometry, call.transposed), call.out.shape);
    let (planes, width) = (out.n * windows.phases().pow(2), out.w.div_ceil(windows.phases()));
    let tiles_down = out.h.div_ceil(windows.phases() * TILE_ROWS);
    let tile = choose_tile(out.c, planes * tiles_down * width.div_ceil(16), call.activation);
    let (slabs, chunks) = (out.c.div_ceil(tile.channels), call.x.shape.blocks().div_ceil(STAGE_BLOCKS));
    let (tiles_across, halo) = (width.div_ceil(tile.columns), windows.len - 1);
    let tiles = tiles_down * tiles_across;
    let run = (planes * slabs * tiles / MANY_UNITS).clamp(1, tiles);
    let units = planes * slabs * tiles.div_ceil(run);

    let Packed { weights, sample_stages, bias } = pack(call, &windows, [tile.channels, slabs, chunks], launcher);
    if launcher.part == Part::Packing {
        return;
    }
    in_parts(launcher, pair(call.moments), units / slabs * WARPS, |launcher, parts| {
        launcher
            .pipelined(&format!("conv_w{}_n{}", windows.len, tile.channels), units, THREADS, tile.per_sm)
            .source(call.x, windows.step, [TILE_ROWS + halo, STAGE_BLOCKS, tile.columns + halo])
            .pointer(weights)
            .pointers([bias, call.mean_gradient])
            .map(call.addend)
            .output_map(call.out)
            .outputs(parts)
            .windows(&windows)
            .ints([sample_stages, slabs, chunks, tiles_across, tiles, run, units, call.activation as usize])
            .launch();
    });
}
