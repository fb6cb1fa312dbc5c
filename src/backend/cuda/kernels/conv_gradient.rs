use super::conv_weights::unmix;
use super::reduce::in_copies;
use super::windows::Windows;
use crate::backend::LANES;
use crate::backend::call::ConvGradient;
use crate::backend::cuda::launcher::Launcher;

const TILE_ROWS: usize = 8;
const TILE_COLUMNS: usize = 16;
/// Each unit writes a whole slab of fp32 sums, so a shorter run would spend more on that than on its pixels.
const LEAST_RUN: usize = 8;

/// Input blocks, output channels, and the units to aim for. Units come in whole rounds of a 132-SM card, and
/// a small tile's sums are cheap enough to spread more evenly over other cards.
fn choose_tile(inputs: usize, outputs: usize, is_hopper_1x1: bool) -> [usize; 3] {
    match (inputs, outputs) {
        // With one tap, only a larger tile does enough with each byte. Two of its stages fit on Hopper alone.
        (97.., 97..) if is_hopper_1x1 => [16, 128, 132],
        (..=16, ..=16) => [2, 16, 528],
        (..=32, _) => [4, 32, 528],
        (_, ..=32) => [8, 32, 264],
        _ => [8, 64, 264],
    }
}

pub fn gradient(call: &ConvGradient, launcher: &mut Launcher) {
    let (windows, x, dy) = (Windows::new(call.geometry, false), call.x.shape, call.dy.shape);
    let [blocks, channels, wanted_units] = choose_tile(x.c, dy.c, windows.len == 1 && launcher.chip().has_wgmma);
    let (in_slabs, out_slabs) = (x.blocks().div_ceil(blocks), dy.c.div_ceil(channels));
    let (sets, tiles_across) = (call.kernels(), dy.w.div_ceil(TILE_COLUMNS));
    let tiles = tiles_across * dy.h.div_ceil(TILE_ROWS);
    let (set_tiles, units_per_part) = (tiles * x.n / sets, sets * in_slabs * out_slabs * windows.groups().pow(2));
    let run = set_tiles.div_ceil((wanted_units / units_per_part).max(1)).max(LEAST_RUN);
    let (parts, halo) = (set_tiles.div_ceil(run), windows.len - 1);

    let gradients =
        if call.shares.is_some() { launcher.scratch(sets * call.d_weight.sample_len()) } else { call.d_weight };
    in_copies(launcher, gradients, parts, |launcher, out| {
        launcher
            .pipelined(
                &format!("conv_gradient_w{}_b{blocks}_n{channels}", windows.len),
                parts * units_per_part,
                windows.len * 128,
                [1, 1],
            )
            .source(call.x, windows.step, [TILE_ROWS + halo, blocks, TILE_COLUMNS + halo])
            .source(call.dy, 1, [TILE_ROWS, channels / LANES, TILE_COLUMNS])
            .outputs([out])
            .windows(&windows)
            .ints([in_slabs, out_slabs, sets, tiles_across, tiles, set_tiles, run, parts * units_per_part])
            .launch();
    });
    if let (Some(weight), Some(shares), Some(d_shares)) = (call.weight, call.shares, call.d_shares) {
        unmix(gradients, [weight, shares], [call.d_weight, d_shares], launcher);
    }
}
