//! What dense and depthwise convolutions do with their sums.

use super::band::{Band, Bands};
use super::lanes::{Float, Lanes, Totals, activate_all};
use super::memory::{Inputs, Memory, Output, Parts};
use crate::backend::{Epilogue, LANES, Reduction, Shape};

/// The sums of some results of one sample and block, and of their squares.
pub struct Partial {
    n: usize,
    block: usize,
    totals: Totals<2>,
}

/// Applies an epilogue, but for its broadcast, on the way to the output.
pub struct Writer<'a, T: Float, B> {
    out: Parts<'a, Lanes<T>>,
    shape: Shape,
    epilogue: Epilogue<B>,
}

impl<'a, T: Float, B> Writer<'a, T, B> {
    pub fn new(out: Output<'a>, shape: Shape, bands: &Bands, epilogue: Epilogue<B>) -> Self {
        Self { out: out.parts(shape.area() / shape.d, bands.height() * shape.w), shape, epilogue }
    }

    /// Stores one block of a band. Pixel `q` is at `sums[q * spacing]`, and `affine` gives a sample's scale and shift.
    pub fn store(
        &self,
        inputs: &Inputs<T>,
        (bands, band, block): (&Bands, &Band, usize),
        (sums, spacing): (&[Lanes<T>], usize),
        affine: impl Fn(usize) -> (Lanes<T>, Lanes<T>),
        partials: &mut Vec<Partial>,
    ) {
        for (slice, at) in bands.rows(band, block).enumerate() {
            let (n, (scale, shift)) = (at.n, affine(at.n));
            let (out, phases) = (self.out.take(at.span(self.shape)), bands.phases);
            vectorized!({
                for (row, line) in out.chunks_exact_mut(self.shape.w).enumerate() {
                    for phase in 0..phases {
                        let (mut from, mut to) = (bands.row_start(slice, row, phase) * spacing, phase);
                        while to < line.len() {
                            line[to] = sums[from] * scale + shift;
                            (from, to) = (from + spacing, to + phases);
                        }
                    }
                }
                if let Some(addend) = self.epilogue.addend {
                    out.iter_mut().zip(inputs.rows(addend, &at)).for_each(|(out, &addend)| *out += addend);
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
}

/// Stores the moments or the means of a result of `shape`, from what each task summed.
pub fn reduce<T: Float>(
    memory: &mut Memory<T>,
    reduction: Option<Reduction>,
    shape: Shape,
    partials: Vec<Vec<Partial>>,
) {
    let by_sample = matches!(reduction, Some(Reduction::Means(_)));
    let mut totals = vec![Totals::default(); shape.blocks() * if by_sample { shape.n } else { 1 }];
    for partial in partials.into_iter().flatten() {
        let first = if by_sample { partial.n * shape.blocks() } else { 0 };
        totals[first + partial.block].add(partial.totals.0);
    }
    match reduction {
        Some(Reduction::Moments(moments)) => memory.store_moments(moments, &totals),
        Some(Reduction::Means(means)) => memory.store(means, |_, index| {
            let (n, channel) = (index / shape.c, index % shape.c);
            T::from_f64(totals[n * shape.blocks() + channel / LANES].0[0][channel % LANES] / shape.area() as f64)
        }),
        None => {}
    }
}
