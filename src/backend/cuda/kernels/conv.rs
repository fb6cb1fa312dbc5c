use super::conv_weights::{Cut, Packed, pack};
use super::operands::pair;
use super::pipeline::{operands, source};
use super::reduce::in_parts;
use super::windows::Windows;
use super::{TYPICAL_SMS, per_sample};
use crate::backend::call::Conv;
use crate::backend::cuda::args::conv::{ConvArgs, THREADS, TILE_ROWS, TILES, Tile, WARPS};
use crate::backend::cuda::args::{input, output};
use crate::backend::cuda::launcher::Launcher;
use crate::backend::{Activation, Part, View};

/// The most units, and a quarter of it the fewest, once each takes a run of tiles. Fewer units leave fewer parts of the
/// moments, and this many still spread evenly over any card.
const MOST_UNITS: usize = 32 * TYPICAL_SMS;

/// Cycles that a tile is taken to cost beyond each product, so that the larger of two equal tiles wins.
const TILE_COST: usize = 8;

/// A second launch takes about as long as two splits of this many products, so fewer splits would not pay for it.
const PRODUCTS_OF_A_SPLIT: usize = 64;
const LEAST_SPLITS: usize = 4;
const MOST_SPLITS: usize = 16;

impl Tile {
    /// The tile that finishes soonest, for `bands` of a tile's rows that are each `width` pixels wide.
    fn choose(channels: usize, bands: usize, width: usize, suits: impl Fn(&Self) -> bool) -> Self {
        let cost = |tile: &Self| {
            let tiles = bands * width.div_ceil(8 * tile.across) * channels.div_ceil(tile.channels);
            // Cycles of one product, by its reads of shared memory or by its arithmetic.
            let product = usize::max(16 + tile.channels / 4, tile.channels / 2);
            tiles.div_ceil(TYPICAL_SMS) * (2 * tile.across * product + TILE_COST)
        };
        TILES.iter().copied().filter(suits).min_by_key(cost).expect("the narrow tiles always suit")
    }
}

/// The chunks of each split, where few `units` have a long sum. `products` are those of one chunk.
fn split_len(units: usize, chunks: usize, products: usize) -> usize {
    let splits = (TYPICAL_SMS / units).min(chunks * products / PRODUCTS_OF_A_SPLIT).min(MOST_SPLITS);
    if splits >= LEAST_SPLITS { chunks.div_ceil(splits) } else { chunks }
}

/// The tiles in a unit, of the `tiles` of each of some `planes`.
fn choose_run(planes: usize, tiles: usize) -> usize {
    let runs = (planes * tiles).div_ceil(MOST_UNITS).min(tiles)..=(4 * planes * tiles).div_ceil(MOST_UNITS).min(tiles);
    let cost = |&run: &usize| (planes * tiles.div_ceil(run)).div_ceil(2 * TYPICAL_SMS) * run;
    runs.rev().min_by_key(cost).expect("the range is never empty")
}

pub fn conv(call: &Conv, launcher: &mut Launcher) {
    let (windows, [x, out]) =
        (Windows::new(call.geometry, call.transposed), operands(call.geometry, [call.x, call.out]));
    let (planar, out, [slices, height, width]) = (&windows.planar, out.shape, out.shape.sides());
    let (planes, width) = (out.n * windows.phases(), width.div_ceil(planar.phases()));
    let slices = slices / windows.layers.phases();
    let tiles_down = slices * height.div_ceil(planar.phases() * TILE_ROWS);
    let tile = Tile::choose(out.c, planes * tiles_down, width, |tile| {
        // Hopper's broad tiles load fewer weights for each pixel, and only a deep sum hides their longer epilogue.
        let is_deep = call.x.shape.c >= tile.channels;
        tile.window == planar.len
            && (tile.depth > 1 || call.x.shape.blocks() == 1)
            && (tile.per_sm80 > 0 || launcher.chip().has_wgmma && is_deep)
            && (call.epilogue.activation() != Activation::Silu || tile.channels * tile.across <= 64)
    });
    let Tile { window, channels, across, depth, per_sm80, per_sm90 } = tile;
    let (slabs, chunks) = (out.c.div_ceil(channels), call.x.shape.blocks().div_ceil(depth));
    let (tiles_across, halo) = (width.div_ceil(8 * across), planar.len - 1);
    let tiles = tiles_down * tiles_across;
    let run = choose_run(planes * slabs, tiles);
    let units = planes * slabs * tiles.div_ceil(run);

    // A strided box takes as long to load as all its pixels would.
    let products = windows.groups() * (planar.len * planar.step).pow(2) * depth / 2;
    let split = if across == 1 { split_len(units, chunks, products) } else { chunks };
    let (splits, chunks) = (chunks.div_ceil(split), chunks.next_multiple_of(split));

    let Packed { weights, sample_stages, bias } =
        pack(call, &windows, Cut { width: channels, slabs, depth, chunks }, launcher);
    if launcher.part == Part::Packing {
        return;
    }
    let partials = (splits > 1).then(|| launcher.scratch(splits * units * channels / 2 * THREADS));
    // Each launch sums `own` chunks in each of its `rows` of blocks, and `added` partials.
    let launch_for = |launcher: &mut Launcher, [rows, own, added]: [usize; 3], parts: [Option<View>; 2]| {
        let ending = |view: Option<View>| view.filter(|_| rows == 1);
        let args = ConvArgs {
            x: source(x, planar.step, [TILE_ROWS + halo, depth, 8 * across + halo]),
            weights: input(weights),
            bias: input(ending(bias)),
            mean_gradient: input(ending(call.epilogue.mean_gradient())),
            addend: input(ending(call.epilogue.addend)),
            out: output(call.out),
            moments: parts.map(output).into(),
            partials: output(partials),
            windows: windows.args(),
            sample_stages,
            slabs,
            chunks: own,
            all_chunks: chunks,
            splits: added,
            tiles_across,
            tiles,
            run,
            slice_tiles: if x.shape.d * out.d * call.geometry.depth().size > 1 { tiles / slices } else { 0 },
            rows: height,
            units,
            activation: call.epilogue.activation(),
        };
        let name = format!("conv_w{window}_n{channels}_a{across}_d{depth}");
        launcher.pipelined(&name, [units, rows], THREADS, [per_sm80, per_sm90], args);
    };
    let launch = |launcher: &mut Launcher, parts| {
        if partials.is_none() {
            return launch_for(launcher, [1, chunks, 0], parts);
        }
        launch_for(launcher, [splits, split, 0], [None; 2]);
        launch_for(launcher, [1, 0, splits], parts);
    };
    let count = units / slabs * WARPS;
    let Some(means) = call.epilogue.means() else {
        return in_parts(launcher, pair(call.epilogue.moments()), count, launch);
    };
    // A channel's parts lie in the order of the samples.
    let parts = launcher.scratch(out.c * count);
    launch(launcher, [Some(parts), None]);
    per_sample::sum(parts, [count / out.n, count], count / out.n, out.mean_factor(), means, launcher);
}
