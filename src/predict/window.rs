//! Covers a slice of any size with the network's fixed window, and blends the windows' logits.

use std::ops::Range;

use crate::data::Size;

/// The Gaussian's standard deviation as a share of the window, as in nnU-Net. A window's rim lacks context.
pub(super) const SIGMA: f32 = 1.0 / 8.0;

/// One window's place along one axis.
#[derive(Clone)]
pub struct Span {
    pub pixels: Range<usize>,
    /// Where `pixels` start in the window. A slice that is smaller than the window lies in its middle.
    pub offset: usize,
    /// One for each of `pixels`. A pixel's weights sum to 1 over all spans, so blending needs no map of totals.
    pub weights: Vec<f32>,
}

/// Evenly spread windows that overlap by at least half.
pub fn spans(side: usize, window: usize) -> Vec<Span> {
    let (length, slack) = (side.min(window), side.saturating_sub(window));
    let gaps = slack.div_ceil((window / 2).max(1));
    let bell = |at: usize| (-0.5 * (((at as f32 + 0.5) / length as f32 - 0.5) / SIGMA).powi(2)).exp();
    let starts = || (0..=gaps).map(|index| index * slack / gaps.max(1));
    let mut totals = vec![0.0; side];
    starts().for_each(|start| (0..length).for_each(|at| totals[start + at] += bell(at)));
    let weights = |start: usize| (0..length).map(|at| bell(at) / totals[start + at]).collect();
    starts()
        .map(|start| Span { pixels: start..start + length, offset: (window - length) / 2, weights: weights(start) })
        .collect()
}

/// One pass of the network over part of a slice.
#[derive(Clone, Copy)]
pub struct Tile {
    row: usize,
    column: usize,
    flip_x: bool,
    flip_y: bool,
    /// The slice's place among the `depth` of a sample, and its weight.
    z: usize,
    depth: usize,
    weight: f32,
}

impl Tile {
    /// The same for one slice of a 3D sample.
    pub fn at(self, z: usize, depth: usize, weight: f32) -> Self {
        Self { z, depth, weight, ..self }
    }
}

/// All the tiles of a slice.
pub struct SlidingWindow {
    size: Size,
    window: Size,
    rows: Vec<Span>,
    columns: Vec<Span>,
    views: usize,
}

impl SlidingWindow {
    /// With `mirror`, each window is also seen flipped along either axis and along both.
    pub fn new(size: Size, window: Size, mirror: bool) -> Self {
        let (rows, columns) = (spans(size.height, window.height), spans(size.width, window.width));
        Self { size, window, rows, columns, views: if mirror { 4 } else { 1 } }
    }

    pub fn tiles(&self) -> impl ExactSizeIterator<Item = Tile> {
        (0..self.rows.len() * self.columns.len() * self.views).map(|index| {
            let (place, view) = (index / self.views, index % self.views);
            let (row, column) = (place / self.columns.len(), place % self.columns.len());
            Tile { row, column, flip_x: view & 1 != 0, flip_y: view & 2 != 0, z: 0, depth: 1, weight: 1.0 }
        })
    }

    /// Copies part of `slice`, `[channel][y][x]`, into one sample of a batch, `[channel][z][y][x]`, that holds zeros.
    pub fn cut(&self, tile: Tile, slice: &[f32], sample: &mut [f32]) {
        for (in_slice, in_sample, _) in self.lines(tile, slice.len() / self.size.pixels()) {
            let line = &mut sample[in_sample];
            line.copy_from_slice(&slice[in_slice]);
            if tile.flip_x {
                line.reverse();
            }
        }
    }

    /// Adds one sample's logits, by their weights, to those of the slice.
    pub fn blend(&self, tile: Tile, sample: &[f32], slice: &mut [f32]) {
        for (in_slice, in_sample, row_weight) in self.lines(tile, slice.len() / self.size.pixels()) {
            let (line, sums) = (&sample[in_sample], slice[in_slice].iter_mut().zip(&self.columns[tile.column].weights));
            let add = |((sum, weight), logit): ((&mut f32, &f32), &f32)| *sum += logit * weight * row_weight;
            if tile.flip_x { sums.zip(line.iter().rev()).for_each(add) } else { sums.zip(line).for_each(add) }
        }
    }

    /// For each row of each plane of a tile: its place in the slice, its place in the sample, and its weight.
    fn lines(&self, tile: Tile, planes: usize) -> impl Iterator<Item = (Range<usize>, Range<usize>, f32)> {
        let (rows, columns) = (&self.rows[tile.row], &self.columns[tile.column]);
        let (height, width) = (rows.pixels.len(), columns.pixels.len());
        (0..planes * height).map(move |index| {
            let (plane, line) = (index / height, index % height);
            let y = rows.offset + if tile.flip_y { height - 1 - line } else { line };
            let in_slice =
                (plane * self.size.height + rows.pixels.start + line) * self.size.width + columns.pixels.start;
            let in_sample =
                ((plane * tile.depth + tile.z) * self.window.height + y) * self.window.width + columns.offset;
            (
                in_slice..in_slice + width,
                in_sample..in_sample + width,
                tile.weight * rows.weights[line] / self.views as f32,
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const WINDOW: Size = Size { width: 16, height: 8 };

    fn through(windows: &SlidingWindow, slice: &[f32], network: impl Fn(&mut [f32])) -> Vec<f32> {
        let (mut blended, mut sample) = (vec![0.0; slice.len()], vec![f32::NAN; 2 * WINDOW.pixels()]);
        for tile in windows.tiles() {
            sample.fill(0.0);
            windows.cut(tile, slice, &mut sample);
            network(&mut sample);
            windows.blend(tile, &sample, &mut blended);
        }
        blended
    }

    proptest! {
        #[test]
        fn a_network_that_copies_its_input_gives_back_the_slice(width in 1..50usize, height in 1..30usize, mirror: bool) {
            let slice: Vec<f32> = (0..2 * width * height).map(|at| (at * 37 % 101) as f32).collect();
            let blended = through(&SlidingWindow::new(Size { width, height }, WINDOW, mirror), &slice, |_| {});
            prop_assert!(blended.iter().zip(&slice).all(|(found, expected)| (found - expected).abs() < 1e-3));
        }
    }

    #[test]
    fn a_fault_at_the_rim_of_a_window_is_outweighed_by_its_neighbour() {
        let windows = SlidingWindow::new(Size { width: 40, height: 8 }, WINDOW, false);
        let blended =
            through(&windows, &[0.0; 2 * 40 * 8], |sample| sample.iter_mut().step_by(16).for_each(|v| *v = 1.0));
        assert!(blended[0] == 1.0 && blended[1..40].iter().all(|&value| value < 0.001), "{:?}", &blended[..40]);
    }

    #[test]
    fn mirroring_shows_the_network_all_four_views() {
        let blended = through(&SlidingWindow::new(WINDOW, WINDOW, true), &[0.0; 256], |sample| sample[0] = 4.0);
        assert_eq!([0, 15, 112, 127, 1].map(|at| blended[at]), [1.0, 1.0, 1.0, 1.0, 0.0]);
    }
}
