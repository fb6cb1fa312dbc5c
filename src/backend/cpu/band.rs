//! Bands of a convolution's input, copied with their padding so that every tap is one constant offset.
//!
//! Rows are laid end to end, and a strided input is dealt into one plane for each parity. Pixel `q` of the band
//! is output row `q / pitch` and column `q % pitch`; the columns past the output's width are computed and dropped.

use std::cell::RefCell;
use std::ops::Range;

use super::lanes::{Float, Lanes};
use super::memory::Memory;
use super::tile::PIXEL_GROUP;
use crate::backend::{Geometry, Shape, View};

/// How a convolution's output is cut into bands. A transposed convolution has several phases along each axis,
/// which all read the same band.
pub struct Bands {
    pub phases: usize,
    /// Rows and columns of one phase of the output.
    height: usize,
    pub width: usize,
    /// Output rows in a band.
    pub rows: usize,
    pub pitch: usize,
    /// For each pair of phases, each tap's index in the kernel and its offset in the band.
    pub taps: Vec<Vec<(usize, usize)>>,
    step: usize,
    first_offset: isize,
    halo: usize,
}

impl Bands {
    /// Bands of about `pixels` output pixels.
    pub fn new(geometry: Geometry, transposed: bool, [x, out]: [Shape; 2], pixels: usize) -> Self {
        let mut axis = geometry.taps(transposed);
        // On a small map, far taps read nothing but padding, and would only widen the band.
        let reach = -((out.h.max(out.w) * axis.step) as isize)..x.h.max(x.w) as isize;
        axis.phases.iter_mut().for_each(|taps| taps.retain(|tap| reach.contains(&tap.offset)));
        let (step, phases) = (axis.step, axis.phases.len());
        let offsets = || axis.phases.iter().flatten().map(|tap| tap.offset);
        let first_offset = offsets().min().unwrap_or(0);
        let halo = (offsets().max().unwrap_or(0) - first_offset) as usize / step;
        let (height, width) = (out.h.div_ceil(phases), out.w.div_ceil(phases));
        let pitch = width + halo;
        let rows = height.div_ceil(height.div_ceil(pixels.div_ceil(pitch).max(2 * halo)));
        let mut taps = Vec::new();
        for phase in 0..phases * phases {
            let pairs = axis.phases[phase / phases]
                .iter()
                .flat_map(|y| axis.phases[phase % phases].iter().map(move |x| (y, x)));
            let placed = pairs.map(|(y, x)| {
                let [down, across] = [y, x].map(|tap| (tap.offset - first_offset) as usize);
                let plane = down % step * step + across % step;
                (y.index * geometry.size + x.index, (plane * (rows + halo) + down / step) * pitch + across / step)
            });
            taps.push(placed.collect());
        }
        Self { phases, height, width, rows, pitch, taps, step, first_offset, halo }
    }

    pub fn count(&self) -> usize {
        self.height.div_ceil(self.rows)
    }

    /// The output rows of a band, within one phase.
    pub fn rows_of(&self, band: usize) -> Range<usize> {
        band * self.rows..self.height.min((band + 1) * self.rows)
    }

    /// Pixels from a band's first output to its last.
    pub fn pixels(&self, band: usize) -> usize {
        self.rows_of(band).len() * self.pitch - self.halo
    }

    /// Pixels that one channel block takes.
    pub fn block_len(&self) -> usize {
        self.step * self.step * (self.rows + self.halo) * self.pitch
    }

    /// Pixels that a buffer for `blocks` needs, so that a last tile can run over the end.
    pub fn buffer_len(&self, blocks: usize) -> usize {
        blocks * self.block_len() + PIXEL_GROUP
    }

    /// Copies one band of `blocks` of sample `n`.
    pub fn gather<T: Float>(
        &self,
        memory: &Memory<T>,
        x: View,
        (n, band): (usize, usize),
        blocks: Range<usize>,
        buffer: &mut [Lanes<T>],
    ) {
        let (Shape { h, w, .. }, step) = (x.shape, self.step);
        let mut lines = buffer.chunks_exact_mut(self.pitch);
        for block in blocks {
            let plane = memory.plane(x, n, block);
            for parity in 0..step * step {
                let left = self.first_offset + (parity % step) as isize;
                let inside_from = |column: isize| ((column - left).max(0) as usize).div_ceil(step).min(self.pitch);
                let inside = inside_from(0)..inside_from(w as isize);
                for (row, line) in (band * self.rows..).zip(lines.by_ref().take(self.rows + self.halo)) {
                    let y = (row * step + parity / step).wrapping_add_signed(self.first_offset);
                    if y >= h || inside.is_empty() {
                        line.fill(Lanes::default());
                        continue;
                    }
                    let source = &plane[y * w + (inside.start * step).wrapping_add_signed(left)..];
                    line[..inside.start].fill(Lanes::default());
                    line[inside.end..].fill(Lanes::default());
                    let line = &mut line[inside.clone()];
                    if step == 1 {
                        line.copy_from_slice(&source[..line.len()]);
                    } else {
                        line.iter_mut().zip(source.iter().step_by(step)).for_each(|(to, from)| *to = *from);
                    }
                }
            }
        }
    }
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
