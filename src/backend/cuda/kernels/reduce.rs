use super::per_sample;
use crate::backend::View;
use crate::backend::cuda::args::reduce::{SampleSums, SumColumnsArgs, SumRowsArgs, THREADS, WARPS};
use crate::backend::cuda::args::{input, output};
use crate::backend::cuda::launcher::Launcher;

/// Parts that one warp adds in a single round of loads.
const SHORT_ROW: usize = 256;
/// Enough to keep a large card's memory busy.
const MANY_THREADS: usize = 1 << 16;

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
    let padded = |views: [Option<View>; N]| std::array::from_fn(|index| views.get(index).copied().flatten());
    let (name, blocks) =
        if count <= SHORT_ROW { ("sum_short_rows", rows.div_ceil(WARPS)) } else { ("sum_long_rows", rows) };
    let grid = [blocks, outputs.iter().flatten().count(), 1];
    let args = SumRowsArgs { parts: padded(parts).map(input), out: padded(outputs).map(output), rows, count };
    launcher.launch(name, grid, args);
}

/// As [`in_parts`], for a kernel that writes `count` whole copies of `out`, one after another.
pub fn in_copies(launcher: &mut Launcher, out: View, count: usize, launch: impl FnOnce(&mut Launcher, View)) {
    if count == 1 {
        return launch(launcher, out);
    }
    let columns = out.shape.count();
    let parts = launcher.scratch(count * columns);
    launch(launcher, parts);
    // Threads share a column until there are enough of them, or each has one round of loads.
    let ways = MANY_THREADS.div_ceil(columns).min(count.div_ceil(8)).next_power_of_two().min(32);
    let args = SumColumnsArgs { parts: input(parts), out: output(out), columns, count, ways };
    launcher.job("sum_columns", columns.div_ceil(THREADS / ways), args);
}

/// As [`in_parts`], for `factor` times the sums in `out`, whose first axis is the sample.
pub fn in_sample_parts(
    launcher: &mut Launcher,
    out: Option<View>,
    count: usize,
    factor: f64,
    launch: impl FnOnce(&mut Launcher, SampleSums),
) {
    let Some(out) = out.filter(|_| count > 1) else {
        return launch(launcher, SampleSums { data: output(out), stride: out.map_or(0, |out| out.stride), factor });
    };
    let (parts, channels) = (launcher.scratch(out.stored_len() * count), out.sample_len());
    launch(launcher, SampleSums { data: output(parts), stride: channels, factor });
    per_sample::sum(parts, [channels * count, count], count, 1.0, out, launcher);
}
