//! Between a convolution's weight, `[expert][out][tap][in]`, and the kernels that the register tile reads.

use std::array::from_fn;
use std::ops::Range;

use super::band::with_buffers;
use super::lanes::{Float, Lanes, transposed};
use super::memory::{Inputs, Memory, tasks};
use super::tile::Tile;
use super::winograd;
use crate::backend::call::{Conv, ConvGradient, MAX_EXPERTS};
use crate::backend::{Geometry, LANES, Shape, View};

/// Kernels, or their gradients, as `[sample][slab][input block][tap][8][width]`. A slab is one tile's output channels.
/// For Winograd, the taps are those of the six mixes, and an unmixed kernel takes the first half of them.
/// Each layer of a 3D kernel has input blocks of its own.
pub struct Packing<T: Float> {
    pub tile: Tile<T>,
    pub samples: usize,
    pub slabs: usize,
    /// Of all layers.
    pub blocks: usize,
    layers: usize,
    /// In one layer.
    pub taps: usize,
    pub winograd: bool,
}

impl<T: Float> Packing<T> {
    pub fn new(x: View, out: View, geometry: Geometry, samples: usize) -> Self {
        let (tile, winograd) = (T::tile(out.shape.c), winograd::pays(geometry, out.shape));
        let taps = geometry.size * if winograd { winograd::MIXES } else { geometry.size };
        let (layers, slabs) = (geometry.depth().size, out.shape.c.div_ceil(tile.width));
        Self { tile, samples, slabs, blocks: layers * x.shape.blocks(), layers, taps, winograd }
    }

    /// Output blocks in a slab.
    pub fn spacing(&self) -> usize {
        self.tile.width / LANES
    }

    pub fn block_len(&self) -> usize {
        self.taps * LANES * self.tile.width
    }

    pub fn len(&self) -> usize {
        self.samples * self.slabs * self.blocks * self.block_len()
    }

    /// Where some input blocks of one sample's slab lie.
    #[inline(always)]
    pub fn span(&self, n: usize, slab: usize, blocks: Range<usize>) -> Range<usize> {
        let first = (n * self.slabs + slab) * self.blocks;
        (first + blocks.start) * self.block_len()..(first + blocks.end) * self.block_len()
    }

    pub fn out_blocks(&self, slab: usize, out: Shape) -> Range<usize> {
        slab * self.spacing()..out.blocks().min((slab + 1) * self.spacing())
    }
}

/// The kernels that a sample mixes, by their indices in the weight, and its routing weight for each.
fn mixture<T: Float>(inputs: &Inputs<T>, routing: Option<View>, kernels: usize, n: usize) -> (Range<usize>, Lanes<T>) {
    match routing {
        Some(routing) => (0..kernels, Lanes::load(&inputs.dense(routing)[n * kernels..][..kernels])),
        None => (n % kernels..n % kernels + 1, Lanes::splat(T::one())),
    }
}

/// Where all inputs of one output and tap lie in a weight.
#[inline(always)]
fn line(weight: Shape, kernel: usize, output: usize, tap: usize) -> Range<usize> {
    let start = ((kernel * weight.c + output) * weight.h + tap) * weight.w;
    start..start + weight.w
}

#[inline(always)]
fn add_scaled<T: Float>(sums: &mut [T], values: &[T], factor: T) {
    sums.iter_mut().zip(values).for_each(|(sum, &value)| *sum += value * factor);
}

/// Mixes each sample's kernel into the scratch. A task reads whole lines of the weight, which stream well from memory.
pub fn pack<T: Float>(call: &Conv, memory: &mut Memory<T>, packing: &Packing<T>) {
    let (inputs, [scratch]) = memory.split_scratch();
    let packed = scratch.chunks::<T>(packing.block_len());
    let (weight, shape, spacing) = (inputs.dense(call.filter.weight), call.filter.weight.shape, packing.spacing());
    let (layers, blocks, taps) = (packing.layers, packing.blocks / packing.layers, shape.h / packing.layers);
    // A task's outputs of the weight are a slab, or if it is transposed, a block of inputs.
    let (outputs, groups, pieces, line_len) = match call.transposed {
        false => (packing.tile.width, packing.slabs, blocks, blocks),
        true => (LANES, blocks, packing.slabs, packing.slabs * spacing),
    };
    tasks(packing.samples * groups * layers, outputs * taps * line_len, |task| {
        let (n, group, layer) = (task / layers / groups, task / layers % groups, task % layers);
        let (experts, routing) = mixture(&inputs, call.filter.routing, shape.n, n);
        let piece = |piece: usize| {
            let (slab, block) = if call.transposed { (piece, group) } else { (group, piece) };
            let block = layer * blocks + block;
            bytemuck::cast_slice_mut(packed.take(packing.span(n, slab, block..block + 1)))
        };
        let mut pieces: Vec<&mut [Lanes<T>]> = (0..pieces).map(piece).collect();
        with_buffers::<T, _>([outputs * line_len, 0], |lines, _| {
            vectorized!({
                for tap in 0..taps {
                    lines.fill(Lanes::default());
                    for (output, mixed) in (group * outputs..shape.c).zip(lines.chunks_exact_mut(line_len)) {
                        for (expert, &factor) in experts.clone().zip(routing.iter()) {
                            add_scaled(
                                bytemuck::cast_slice_mut(mixed),
                                &weight[line(shape, expert, output, layer * taps + tap)],
                                factor,
                            );
                        }
                    }
                    for (index, piece) in pieces.iter_mut().enumerate() {
                        let rows = &mut piece[tap * LANES * spacing..][..LANES * spacing];
                        for column in 0..spacing {
                            let square = match call.transposed {
                                false => transposed(from_fn(|i| lines[(column * LANES + i) * line_len + index])),
                                true => from_fn(|i| lines[i * line_len + index * spacing + column]),
                            };
                            (0..LANES).for_each(|row| rows[row * spacing + column] = square[row]);
                        }
                    }
                }
            });
        });
        if packing.winograd {
            pieces.into_iter().for_each(|piece| winograd::kernel(piece, call.transposed));
        }
    });
}

/// From each sample's gradient G: `d_weight[k] = Σ routing[n, k] * G[n]` and `d_routing[n, k] = ⟨G[n], weight[k]⟩`.
pub fn unmix<T: Float>(call: &ConvGradient, memory: &mut Memory<T>, packing: &Packing<T>) {
    let (inputs, [d_weight]) = memory.split([call.d_weight]);
    let d_weight = d_weight.chunks::<T>(call.d_weight.shape.w);
    let (shape, weight) = (call.d_weight.shape, call.experts.map(|experts| inputs.dense(experts.weight)));
    let (packed, &Packing { samples, layers, .. }, spacing) = (inputs.scratch(), packing, packing.spacing());
    // A kernel's gradient may come in several parts.
    let (blocks, taps, per_kernel) = (packing.blocks / layers, shape.h / layers, samples / call.kernels());
    let mixtures: Vec<_> = (0..samples)
        .map(|n| mixture(&inputs, call.experts.map(|experts| experts.routing), shape.n, n / per_kernel))
        .collect();
    let parts = tasks(packing.slabs * shape.h, samples * packing.tile.width * blocks, |task| {
        let (slab, tap) = (task / shape.h, task % shape.h);
        let (mut products, mut sums) = (vec![[T::zero(); MAX_EXPERTS]; samples], Vec::new());
        with_buffers::<T, _>([LANES * samples * blocks, 0], |lines, _| {
            vectorized!({
                for (column, out_block) in packing.out_blocks(slab, shape).enumerate() {
                    for n in 0..samples {
                        for block in 0..blocks {
                            let own = tap / taps * blocks + block;
                            let rows: &[Lanes<T>] = bytemuck::cast_slice(&packed[packing.span(n, slab, own..own + 1)]);
                            let square = transposed(from_fn(|row| rows[(tap % taps * LANES + row) * spacing + column]));
                            (0..LANES).for_each(|i| lines[(i * samples + n) * blocks + block] = square[i]);
                        }
                    }
                    for (output, lines) in (out_block * LANES..shape.c).zip(lines.chunks_exact(samples * blocks)) {
                        sums.clear();
                        sums.extend((0..shape.n).map(|kernel| d_weight.take(line(shape, kernel, output, tap))));
                        sums.iter_mut().for_each(|sums| sums.fill(T::zero()));
                        for ((g, (experts, routing)), products) in
                            lines.chunks_exact(blocks).zip(&mixtures).zip(&mut products)
                        {
                            for (expert, &factor) in experts.clone().zip(routing.iter()) {
                                add_scaled(sums[expert], bytemuck::cast_slice(g), factor);
                                let Some(weight) = weight else { continue };
                                let mut product = Lanes::default();
                                for (&g, weight) in g.iter().zip(weight[line(shape, expert, output, tap)].chunks(LANES))
                                {
                                    product += g * Lanes::load(weight);
                                }
                                products[expert] += product.sum();
                            }
                        }
                    }
                }
            });
        });
        products
    });
    memory.store(call.experts.map(|experts| experts.d_routing), |_, index| {
        let own = parts.iter().flat_map(|part| &part[index / shape.n * per_kernel..][..per_kernel]);
        own.map(|products| products[index % shape.n]).sum()
    });
}
