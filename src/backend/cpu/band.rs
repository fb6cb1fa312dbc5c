//! Bands of a convolution's input, copied with their padding so that every tap is one constant offset.
//!
//! A band is some rows of one slice, or several small slices. Its input is `[block][slice][plane][line][pitch]`,
//! with a plane for each parity of a strided input, or for each of Winograd's mixes. Its sums are
//! `[pass][slice][line][column]`, with a pass for each phase of a transposed convolution, or again for each mix.
//! Columns are rounded up to whole quads, and those past the output's width are computed and dropped.
//!
//! A kernel's taps across slices, its layers, count as further input blocks: all those of the first layer, and so on.

use std::array::from_fn;
use std::cell::RefCell;
use std::ops::Range;

use super::lanes::{Float, Lanes};
use super::memory::{Inputs, Rows};
use super::tile::QUAD;
use super::winograd::{self, MIXES};
use crate::backend::geometry::Taps;
use crate::backend::{Geometry, Shape, View};

/// A part of a convolution's output.
pub struct Band {
    /// Counted through all samples, and within each by their phase first: see [`Bands::slice`].
    slices: Range<usize>,
    /// Of each.
    rows: Range<usize>,
}

/// How a convolution's output is cut into bands.
pub struct Bands {
    pub winograd: bool,
    /// Output columns that share one column of the sums.
    pub phases: usize,
    /// For each pass, each tap's index in the kernel and its offset in the input.
    pub taps: Vec<Vec<(usize, usize)>>,
    /// Where each quad of a pass starts in the input.
    quads: Vec<usize>,
    /// The output's slices in a sample, the rows of each, and its columns.
    out: [usize; 3],
    depth: Taps,
    /// The slices are cut into `runs` of `run_len` that share a kernel, and a band has up to `slices` of one run.
    runs: usize,
    run_len: usize,
    slices: usize,
    lines: usize,
    /// Output rows that share one line.
    rows_per_line: usize,
    columns: usize,
    pitch: usize,
    plane_len: usize,
    slice_len: usize,
    step: usize,
    first_offset: isize,
}

/// The size that bands should have.
pub struct Cut {
    pub pixels: usize,
    /// Whether samples have the same kernel, and so may share a band.
    pub joins_samples: bool,
    pub winograd: bool,
}

impl Bands {
    pub fn new(geometry: Geometry, transposed: bool, [x, out]: [Shape; 2], cut: Cut) -> Self {
        let (mut axis, depth) = (geometry.taps(transposed), geometry.depth().taps(transposed));
        let (sides @ [d, h, w], all) = (out.sides(), out.n * out.d);
        // On a small map, far taps read nothing but padding, and would only widen the band.
        let reach = -((h.max(w) * axis.step) as isize)..x.sides()[1].max(x.w) as isize;
        axis.phases.iter_mut().for_each(|taps| taps.retain(|tap| reach.contains(&tap.offset)));
        let (step, phases, winograd) = (axis.step, axis.phases.len(), cut.winograd);
        let offsets = || axis.phases.iter().flatten().map(|tap| tap.offset);
        let first_offset = offsets().min().unwrap_or(0);
        let halo = (offsets().max().unwrap_or(0) - first_offset) as usize / step;
        let (rows_per_line, planes, extra_lines) =
            if winograd { (winograd::ROWS, MIXES, 0) } else { (phases, step * step, halo) };
        let (height, columns) = (h.div_ceil(rows_per_line), w.div_ceil(phases).next_multiple_of(QUAD));
        let wanted = cut.pixels.div_ceil(rows_per_line * w).max(extra_lines.min(height));
        let lines = even_share(height, wanted);
        let run_len = if cut.joins_samples && depth.phases.len() == 1 { all } else { d / depth.phases.len() };
        let slices = even_share(run_len, (wanted / height).max(1));
        let pitch = columns + halo;
        let plane_len = (lines + extra_lines) * pitch;
        let slice_len = planes * plane_len;

        let shifts =
            |phase: usize| axis.phases[phase].iter().map(|tap| (tap.index, (tap.offset - first_offset) as usize));
        let mixed =
            |mix: usize| shifts(0).map(|(x, across)| (mix * geometry.size + x, mix * plane_len + across)).collect();
        let direct = |phase: usize| {
            let pairs = shifts(phase / phases).flat_map(|y| shifts(phase % phases).map(move |x| (y, x)));
            let placed = pairs.map(|((y, down), (x, across))| {
                let plane = down % step * step + across % step;
                (y * geometry.size + x, plane * plane_len + down / step * pitch + across / step)
            });
            placed.collect()
        };
        let taps = if winograd { (0..MIXES).map(mixed).collect() } else { (0..phases * phases).map(direct).collect() };
        let starts = (0..slices * lines).map(|line| line / lines * slice_len + line % lines * pitch);
        let quads = starts.flat_map(|start| (start..start + columns).step_by(QUAD)).collect();
        Self {
            winograd,
            phases,
            taps,
            quads,
            out: sides,
            depth,
            runs: all / run_len,
            run_len,
            slices,
            lines,
            rows_per_line,
            columns,
            pitch,
            plane_len,
            slice_len,
            step,
            first_offset,
        }
    }

    /// Output rows in a band.
    pub fn height(&self) -> usize {
        self.lines * self.rows_per_line
    }

    fn down(&self) -> usize {
        self.out[1].div_ceil(self.height())
    }

    pub fn count(&self) -> usize {
        self.runs * self.run_len.div_ceil(self.slices) * self.down()
    }

    /// Bands are ordered by slice, then row.
    pub fn get(&self, index: usize) -> Band {
        let part = |index: usize, len: usize, end: usize| index * len..end.min((index + 1) * len);
        let rows = part(index % self.down(), self.height(), self.out[1]);
        let (across, per_run) = (index / self.down(), self.run_len.div_ceil(self.slices));
        let (first, own) = (across / per_run * self.run_len, part(across % per_run, self.slices, self.run_len));
        Band { slices: first + own.start..first + own.end, rows }
    }

    /// The sample of a band's slice, and its place in that. Slices of one phase of a transposed convolution come together.
    fn slice(&self, index: usize) -> (usize, usize) {
        let (within, phases) = (index % self.out[0], self.depth.phases.len());
        (index / self.out[0], within % (self.out[0] / phases) * phases + within / (self.out[0] / phases))
    }

    /// The first sample of `band`.
    pub fn sample(&self, band: &Band) -> usize {
        band.slices.start / self.out[0]
    }

    /// The output's rows that each slice of `band` has in one block.
    pub fn rows<'a>(&'a self, band: &'a Band, block: usize) -> impl Iterator<Item = Rows> + 'a {
        band.slices.clone().map(|index| self.slice(index)).map(move |(n, z)| {
            let top = z * self.out[1];
            Rows { n, block, rows: top + band.rows.start..top + band.rows.end }
        })
    }

    /// The input blocks that reach `band`, of `blocks` in each layer, in runs of at most `most`.
    pub fn input_blocks(&self, band: &Band, blocks: usize, most: usize) -> impl Iterator<Item = Range<usize>> {
        let taps = &self.depth.phases[self.slice(band.slices.start).1 % self.depth.phases.len()];
        let runs = taps.chunk_by(|a, b| a.index.abs_diff(b.index) == 1).map(move |run| {
            let first = run[0].index.min(run[run.len() - 1].index);
            first * blocks..(first + run.len()) * blocks
        });
        runs.flat_map(move |run| run.clone().step_by(most).map(move |first| first..run.end.min(first + most)))
    }

    /// Where each quad of a pass over `band` starts in the input.
    pub fn quads(&self, band: &Band) -> &[usize] {
        &self.quads[..band.slices.len() * band.rows.len().div_ceil(self.rows_per_line) * self.columns / QUAD]
    }

    /// Pixels that one channel block of the input takes.
    pub fn block_len(&self) -> usize {
        self.slices * self.slice_len
    }

    /// Pixels that the sums of one pass take.
    pub fn pass_len(&self) -> usize {
        self.quads.len() * QUAD
    }

    /// Pixels that the sums of all passes take.
    pub fn sums_len(&self) -> usize {
        self.taps.len() * self.pass_len()
    }

    /// Where one phase of a row starts in the sums. The slice and the row count from the band's first.
    #[inline(always)]
    pub fn row_start(&self, slice: usize, row: usize, phase: usize) -> usize {
        // It is 1, 2 or 4, and a division would cost as much as a short row.
        let (line, within) = (row >> self.rows_per_line.ilog2(), row & (self.rows_per_line - 1));
        (within * self.phases + phase) * self.pass_len() + (slice * self.lines + line) * self.columns
    }

    /// Copies `blocks` of the input of `band`.
    pub fn gather<T: Float>(
        &self,
        inputs: &Inputs<T>,
        x: View,
        band: &Band,
        blocks: Range<usize>,
        buffer: &mut [Lanes<T>],
    ) {
        let zeros = vec![Lanes::default(); if self.winograd { x.shape.w } else { 0 }];
        let (sides @ [slices, h, w], phases) = (x.shape.sides(), self.depth.phases.len());
        for (block, buffer) in blocks.zip(buffer.chunks_exact_mut(self.block_len())) {
            let (layer, block) = (block / x.shape.blocks(), block % x.shape.blocks());
            for (index, buffer) in band.slices.clone().zip(buffer.chunks_exact_mut(self.slice_len)) {
                let (n, z) = self.slice(index);
                let tap = self.depth.phases[z % phases].iter().find(|tap| tap.index == layer);
                let source = tap.map(|tap| (z / phases * self.depth.step).wrapping_add_signed(tap.offset));
                // Past either end of the volume there is padding, and never another sample.
                let Some(source) = source.filter(|&source| source < slices) else {
                    buffer.fill(Lanes::default());
                    continue;
                };
                let plane = &inputs.plane(x, n, block)[source * h * w..][..h * w];
                if self.winograd {
                    self.mix(plane, &zeros, band, buffer);
                } else {
                    self.deal(plane, sides, band, buffer);
                }
            }
        }
    }

    /// Lays out `blocks` of the gradient of `band` as its sums are, side by side. What lies outside them is zero.
    pub fn spread<T: Float>(
        &self,
        inputs: &Inputs<T>,
        dy: View,
        band: &Band,
        blocks: Range<usize>,
        buffer: &mut [Lanes<T>],
    ) {
        let spacing = buffer.len() / self.sums_len();
        buffer.fill(Lanes::default());
        vectorized!({
            for (lane_block, block) in blocks.enumerate() {
                for (slice, at) in self.rows(band, block).enumerate() {
                    let rows = inputs.rows(dy, &at);
                    for (row, line) in rows.chunks_exact(self.out[2]).enumerate() {
                        let start = self.row_start(slice, row, 0) * spacing + lane_block;
                        line.iter().enumerate().for_each(|(x, &value)| buffer[start + x * spacing] = value);
                    }
                }
            }
        });
        if self.winograd {
            winograd::output_gradient(buffer);
        }
    }

    fn mix<T: Float>(&self, plane: &[Lanes<T>], zeros: &[Lanes<T>], band: &Band, buffer: &mut [Lanes<T>]) {
        let [_, h, w] = self.out;
        for line in buffer.chunks_exact_mut(self.pitch) {
            line[0] = Lanes::default();
            line[1 + w..].fill(Lanes::default());
        }
        for (line, top) in band.rows.clone().step_by(winograd::ROWS).enumerate() {
            let row = |y: usize| if y < h { &plane[y * w..][..w] } else { zeros };
            let rows = from_fn(|down| row((top + down).wrapping_sub(1)));
            winograd::input(rows, &mut buffer[line * self.pitch + 1..], self.plane_len);
        }
    }

    fn deal<T: Float>(&self, plane: &[Lanes<T>], [_, h, w]: [usize; 3], band: &Band, buffer: &mut [Lanes<T>]) {
        let (step, top) = (self.step, band.rows.start / self.phases);
        // With no padding, the rows are one run.
        if self.pitch == w && (step, self.first_offset) == (1, 0) && self.plane_len == self.lines * w && top < h {
            let rows = &plane[top * w..h.min(top + self.lines) * w];
            buffer[..rows.len()].copy_from_slice(rows);
            return buffer[rows.len()..].fill(Lanes::default());
        }
        for (parity, buffer) in buffer.chunks_exact_mut(self.plane_len).enumerate() {
            let left = self.first_offset + (parity % step) as isize;
            let inside_from = |column: isize| ((column - left).max(0) as usize).div_ceil(step).min(self.pitch);
            let inside = inside_from(0)..inside_from(w as isize);
            if inside.len() < self.pitch {
                buffer.fill(Lanes::default());
            }
            let rows = (top * step + parity / step..).step_by(step).map(|y| y.wrapping_add_signed(self.first_offset));
            vectorized!({
                for (y, line) in rows.zip(buffer.chunks_exact_mut(self.pitch)) {
                    let line = &mut line[inside.clone()];
                    if y >= h || line.is_empty() {
                        line.fill(Lanes::default());
                        continue;
                    }
                    let source = &plane[y * w + (inside.start * step).wrapping_add_signed(left)..];
                    if step == 1 {
                        line.copy_from_slice(&source[..line.len()]);
                    } else {
                        line.iter_mut().enumerate().for_each(|(x, to)| *to = source[x * step]);
                    }
                }
            });
        }
    }
}

/// The size of the parts, of at most `most`, that cut `len` most evenly.
pub fn even_share(len: usize, most: usize) -> usize {
    len.div_ceil(len.div_ceil(most))
}

/// Lends two buffers of this thread's, which keep whatever they last held and start on cache lines.
pub fn with_buffers<T: Float, R>(lens: [usize; 2], f: impl FnOnce(&mut [Lanes<T>], &mut [Lanes<T>]) -> R) -> R {
    const CACHE_LINE: usize = 64;
    thread_local!(static BYTES: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) });
    BYTES.with_borrow_mut(|bytes| {
        let [first, second] = lens.map(|len| (len * size_of::<Lanes<T>>()).next_multiple_of(CACHE_LINE));
        bytes.resize(bytes.len().max(CACHE_LINE + first + second), 0);
        let start = bytes.as_ptr().align_offset(CACHE_LINE);
        let (first, second) = bytes[start..][..first + second].split_at_mut(first);
        f(bytemuck::cast_slice_mut(first), bytemuck::cast_slice_mut(second))
    })
}
