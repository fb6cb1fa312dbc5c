use crate::backend::View;
use crate::backend::cuda::launcher::{Launcher, THREADS, WARPS};

const MOST_OUTPUTS: usize = 3;
/// Parts that one warp adds in a single round of loads.
const SHORT_ROW: usize = 256;

/// Runs `launch` with places for `count` parts of each value of `outputs`, then adds the parts. The outputs have
/// one length, and absent ones come last.
pub fn in_parts<const N: usize>(
    launcher: &mut Launcher,
    outputs: [Option<View>; N],
    count: usize,
    launch: impl FnOnce(&mut Launcher, [Option<View>; N]),
) {
    let Some(rows) = outputs[0].map(|first| first.shape.count()).filter(|_| count > 1) else {
        return launch(launcher, outputs);
    };
    let parts = outputs.map(|output| output.map(|_| launcher.scratch(rows * count)));
    launch(launcher, parts);
    let padded = |views: [Option<View>; N]| (0..MOST_OUTPUTS).map(move |index| views.get(index).copied().flatten());
    let (name, blocks) =
        if count <= SHORT_ROW { ("sum_short_rows", rows.div_ceil(WARPS)) } else { ("sum_long_rows", rows) };
    let grid = [blocks, outputs.iter().flatten().count(), 1];
    launcher.kernel(name, grid).pointers(padded(parts)).outputs(padded(outputs)).ints([rows, count]).launch();
}

/// As [`in_parts`], for a kernel that writes `count` whole copies of `out`, one after another.
pub fn in_copies(launcher: &mut Launcher, out: View, count: usize, launch: impl FnOnce(&mut Launcher, View)) {
    if count == 1 {
        return launch(launcher, out);
    }
    let columns = out.shape.count();
    let parts = launcher.scratch(count * columns);
    launch(launcher, parts);
    launcher
        .kernel("sum_columns", [columns.div_ceil(THREADS), 1, 1])
        .pointer(parts)
        .outputs([out])
        .ints([columns, count])
        .launch();
}
