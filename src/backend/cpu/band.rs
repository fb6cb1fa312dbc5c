//! Bands of a convolution's input, copied with their padding so that every tap is one constant offset.
//!
//! A band is some rows of one sample, or several small samples. Its input is `[block][sample][plane][line][pitch]`,
//! with a plane for each parity of a strided input, or for each of Winograd's mixes. Its sums are
//! `[pass][sample][line][column]`, with a pass for each phase of a transposed convolution, or again for each mix.
//! Columns are rounded up to whole quads, and those past the output's width are computed and dropped.

use std::array::from_fn;
use std::cell::RefCell;
use std::ops::Range;

use super::lanes::{Float, Lanes};
use super::memory::{Inputs, Rows};
use super::tile::QUAD;
use super::winograd::{self, MIXES};
use crate::backend::{Geometry, Shape, View};

/// A part of a convolution's output.
pub struct Band {
    pub samples: Range<usize>,
    pub rows: Range<usize>,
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
    out: Shape,
    samples: usize,
    lines: usize,
    /// Output rows that share one line.
    rows_per_line: usize,
    columns: usize,
    pitch: usize,
    plane_len: usize,
    sample_len: usize,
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
        let mut axis = geometry.taps(transposed);
        // On a small map, far taps read nothing but padding, and would only widen the band.
        let reach = -((out.h.max(out.w) * axis.step) as isize)..x.h.max(x.w) as isize;
        axis.phases.iter_mut().for_each(|taps| taps.retain(|tap| reach.contains(&tap.offset)));
        let (step, phases, winograd) = (axis.step, axis.phases.len(), cut.winograd);
        let offsets = || axis.phases.iter().flatten().map(|tap| tap.offset);
        let first_offset = offsets().min().unwrap_or(0);
        let halo = (offsets().max().unwrap_or(0) - first_offset) as usize / step;
        let (rows_per_line, planes, extra_lines) =
            if winograd { (winograd::ROWS, MIXES, 0) } else { (phases, step * step, halo) };
        let (height, columns) = (out.h.div_ceil(rows_per_line), out.w.div_ceil(phases).next_multiple_of(QUAD));
        let wanted = cut.pixels.div_ceil(rows_per_line * out.w).max(extra_lines.min(height));
        let lines = even_share(height, wanted);
        let samples = if cut.joins_samples { even_share(out.n, (wanted / height).max(1)) } else { 1 };
        let pitch = columns + halo;
        let plane_len = (lines + extra_lines) * pitch;
        let sample_len = planes * plane_len;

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
        let starts = (0..samples * lines).map(|line| line / lines * sample_len + line % lines * pitch);
        let quads = starts.flat_map(|start| (start..start + columns).step_by(QUAD)).collect();
        Self {
            winograd,
            phases,
            taps,
            quads,
            out,
            samples,
            lines,
            rows_per_line,
            columns,
            pitch,
            plane_len,
            sample_len,
            step,
            first_offset,
        }
    }

    /// Output rows in a band.
    pub fn height(&self) -> usize {
        self.lines * self.rows_per_line
    }

    fn down(&self) -> usize {
        self.out.h.div_ceil(self.height())
    }

    pub fn count(&self) -> usize {
        self.out.n.div_ceil(self.samples) * self.down()
    }

    /// Bands are ordered by sample, then row.
    pub fn get(&self, index: usize) -> Band {
        let part = |index: usize, len: usize, end: usize| index * len..end.min((index + 1) * len);
        let rows = part(index % self.down(), self.height(), self.out.h);
        Band { samples: part(index / self.down(), self.samples, self.out.n), rows }
    }

    /// Where each quad of a pass over `band` starts in the input.
    pub fn quads(&self, band: &Band) -> &[usize] {
        &self.quads[..band.samples.len() * band.rows.len().div_ceil(self.rows_per_line) * self.columns / QUAD]
    }

    /// Pixels that one channel block of the input takes.
    pub fn block_len(&self) -> usize {
        self.samples * self.sample_len
    }

    /// Pixels that the sums of one pass take.
    pub fn pass_len(&self) -> usize {
        self.quads.len() * QUAD
    }

    /// Pixels that the sums of all passes take.
    pub fn sums_len(&self) -> usize {
        self.taps.len() * self.pass_len()
    }

    /// Where one phase of a row starts in the sums. The sample and the row count from the band's first.
    #[inline(always)]
    pub fn row_start(&self, sample: usize, row: usize, phase: usize) -> usize {
        // It is 1, 2 or 4, and a division would cost as much as a short row.
        let (line, within) = (row >> self.rows_per_line.ilog2(), row & (self.rows_per_line - 1));
        (within * self.phases + phase) * self.pass_len() + (sample * self.lines + line) * self.columns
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
        for (block, buffer) in blocks.zip(buffer.chunks_exact_mut(self.block_len())) {
            for (n, buffer) in band.samples.clone().zip(buffer.chunks_exact_mut(self.sample_len)) {
                let plane = inputs.plane(x, n, block);
                if self.winograd {
                    self.mix(plane, &zeros, band, buffer);
                } else {
                    self.deal(plane, x.shape, band, buffer);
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
                for (sample, n) in band.samples.clone().enumerate() {
                    let rows = inputs.rows(dy, &Rows { n, block, rows: band.rows.clone() });
                    for (row, line) in rows.chunks_exact(self.out.w).enumerate() {
                        let start = self.row_start(sample, row, 0) * spacing + lane_block;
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
        let Shape { h, w, .. } = self.out;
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

    fn deal<T: Float>(&self, plane: &[Lanes<T>], Shape { h, w, .. }: Shape, band: &Band, buffer: &mut [Lanes<T>]) {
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
