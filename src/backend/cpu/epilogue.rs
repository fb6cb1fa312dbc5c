//! What dense and depthwise convolutions do with their sums.

use super::band::{Band, Bands};
use super::lanes::{Float, Lanes, Totals, activate_all};
use super::memory::{Memory, Rows};
use crate::backend::{Epilogue, LANES, View};

/// The sums of some results of one sample and block, and of their squares.
pub struct Partial {
    n: usize,
    block: usize,
    totals: Totals<2>,
}

/// Applies an epilogue, but for its broadcast, on the way to `out`.
pub struct Writer<B> {
    pub out: View,
    pub epilogue: Epilogue<B>,
}

impl<B> Writer<B> {
    /// Stores one block of a band. Pixel `q` is at `sums[q * spacing]`, and `affine` gives a sample's scale and shift.
    pub fn store<T: Float>(
        &self,
        memory: &Memory<T>,
        (bands, band, block): (&Bands, &Band, usize),
        (sums, spacing): (&[Lanes<T>], usize),
        affine: impl Fn(usize) -> (Lanes<T>, Lanes<T>),
        partials: &mut Vec<Partial>,
    ) {
        for (sample, n) in band.samples.clone().enumerate() {
            let (at, (scale, shift)) = (Rows { n, block, rows: band.rows.clone() }, affine(n));
            let (out, phases) = (memory.rows_mut(self.out, &at), bands.phases);
            vectorized!({
                for (row, line) in out.chunks_exact_mut(self.out.shape.w).enumerate() {
                    for phase in 0..phases {
                        let (mut from, mut to) = (bands.row_start(sample, row, phase) * spacing, phase);
                        while to < line.len() {
                            line[to] = sums[from] * scale + shift;
                            (from, to) = (from + spacing, to + phases);
                        }
                    }
                }
                if let Some(addend) = self.epilogue.addend {
                    out.iter_mut().zip(memory.rows(addend, &at)).for_each(|(out, &addend)| *out += addend);
                }
                activate_all(out, self.epilogue.activation());
                if self.epilogue.reduction.is_some() {
                    let mut totals = Totals::default();
                    totals.add_all(
                        out.len(),
                        #[inline(always)]
                        |i| [out[i], out[i] * out[i]],
                    );
                    partials.push(Partial { n, block, totals });
                }
            });
        }
    }

    /// Stores the moments or the means, from what each task summed.
    pub fn finish<T: Float>(&self, memory: &Memory<T>, partials: Vec<Vec<Partial>>) {
        let (shape, by_sample) = (self.out.shape, self.epilogue.means().is_some());
        let mut totals = vec![Totals::default(); shape.blocks() * if by_sample { shape.n } else { 1 }];
        for partial in partials.into_iter().flatten() {
            let first = if by_sample { partial.n * shape.blocks() } else { 0 };
            totals[first + partial.block].add(partial.totals.0);
        }
        if let Some(moments) = self.epilogue.moments() {
            memory.store_moments(moments, &totals);
        }
        let Some(means) = self.epilogue.means() else { return };
        for (n, totals) in totals.chunks(shape.blocks()).enumerate() {
            for (channel, mean) in memory.sample_mut(means, n).iter_mut().enumerate() {
                *mean = T::from_f64(totals[channel / LANES].0[0][channel % LANES] / shape.area() as f64);
            }
        }
    }
}
