//! The calls that end a training step: the check that it was finite, the update, and the running statistics.

use super::lowering::{Lowering, State, TrainingState};
use super::plan::Lifetime;
use super::{Parameter, Recording};
use crate::backend::call::{self, Adam, FiniteCheck, Momentum, MuonUpdate, Polynomial, UpdateRunning};
use crate::backend::{Geometry, Layout, Moments, Shape, Smoothing, View};

/// With PyTorch's constant momentum of 0.1, the first variance of 1 would linger and spoil a short run.
const OF_STATISTICS: Smoothing = Smoothing { pace: 1, least: 0.1, every: 1 };
/// Each Newton-Schulz step multiplies a matrix X by this polynomial of X·Xᵀ.
const NEWTON_SCHULZ: [f64; 3] = [3.4445, -4.775, 2.0315];
const NEWTON_SCHULZ_STEPS: usize = 5;
/// Times the root of a matrix's longer side, this gives its update the size of a typical Adam update.
const UPDATE_SCALE: f64 = 0.2;

/// How gradients become updates.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Optimizer {
    /// Adam for every parameter.
    Adam {
        /// L2 decay, which is added to the gradient.
        weight_decay: f64,
    },
    /// Muon (Jordan et al. 2024) for convolution kernels, each expert by itself, and AdamW for the rest, at one rate.
    Muon {
        /// AdamW's decoupled decay. Kernels do not decay.
        weight_decay: f64,
    },
}

impl Optimizer {
    /// How many of the flat weights Adam updates. They come before Muon's.
    pub(super) fn adam_len(self, graph: &Recording) -> usize {
        let kernels = graph.parameters.iter().filter(|p| matches!(self, Self::Muon { .. }) && p.matrix().is_some());
        kernels.map(|kernel| kernel.offset).min().unwrap_or(graph.flat_len(true))
    }

    /// The arithmetic of an update's matrix products.
    pub fn flops(self, graph: &Recording) -> usize {
        let kernels = graph.parameters.iter().filter(|_| matches!(self, Self::Muon { .. }));
        let step = |(count, [rows, columns]): (usize, [usize; 2])| {
            let (short, long) = (rows.min(columns), rows.max(columns));
            2 * count * short * short * (2 * long + short)
        };
        NEWTON_SCHULZ_STEPS
            * kernels.filter_map(|kernel| Some((kernel.shape.n, kernel.matrix()?))).map(step).sum::<usize>()
    }

    pub(super) fn emit(self, pass: &mut Lowering, state: &State, training: TrainingState, loss: View) {
        let TrainingState { gradients, moments, observed, rate, steps, finite } = training;
        pass.begin_update("optimizer");
        pass.emit(FiniteCheck { loss, gradients, observed, finite, steps });
        pass.emit(UpdateRunning { observed, finite, steps, running: state.running, smoothing: OF_STATISTICS });

        let (weight_decay, decoupled) = match self {
            Self::Adam { weight_decay } => (weight_decay, false),
            Self::Muon { weight_decay } => (weight_decay, true),
        };
        let [gradients, weights, first] =
            [gradients, state.weights, moments.first].map(|flat| flat.part(0, moments.second.shape));
        pass.emit(Adam {
            gradients,
            rate,
            finite,
            steps,
            weights,
            moments: Moments { first, ..moments },
            weight_decay,
            decoupled,
        });

        let mut kernels: Vec<_> =
            pass.graph.parameters.iter().filter(|p| p.trained && p.offset >= weights.shape.count()).collect();
        kernels.sort_by_key(|kernel| kernel.offset);
        let adjoin =
            |a: &&Parameter, b: &&Parameter| a.matrix() == b.matrix() && a.offset + a.shape.count() == b.offset;
        for group in kernels.chunk_by(adjoin) {
            let [rows, columns] = group[0].matrix().expect("only kernels come after Adam's weights");
            let shape = Shape::new(group.iter().map(|kernel| kernel.shape.n).sum(), 1, rows, columns);
            pass.begin_update(&format!("optimizer/{rows}x{columns}"));
            muon(
                pass,
                [training.gradients, moments.first, state.weights].map(|flat| flat.part(group[0].offset, shape)),
                training,
            );
        }
    }
}

/// A feature map that holds `count` matrices, with their rows as channels and their columns as pixels.
fn matrices(pass: &mut Lowering, count: usize, [rows, columns]: [usize; 2]) -> View {
    // Tensor-core tiles are 16 pixels wide.
    let width = 1 << columns.trailing_zeros().min(4);
    pass.program.buffer(Layout::Blocked, Shape::new(count, rows, columns / width, width), Lifetime::Temporary)
}

/// Updates matrices of one size together. The products run on the convolution kernels: X·Xᵀ is a 1×1 convolution's
/// weight gradient for each sample, and P·X is that convolution with each sample's own kernel.
fn muon(pass: &mut Lowering, [gradients, velocity, weights]: [View; 3], training: TrainingState) {
    let Shape { n: count, h: rows, w: columns, .. } = weights.shape;
    let (short, long, transposed) = (rows.min(columns), rows.max(columns), rows > columns);
    let (geometry, finite) = (Geometry::same(1), training.finite);
    let square = |pass: &mut Lowering| {
        pass.program.buffer(Layout::Contiguous, Shape::new(count, short, 1, short), Lifetime::Temporary)
    };
    let times_own_transpose = |pass: &mut Lowering, x: View| {
        let d_weight = square(pass);
        pass.emit(call::ConvGradient { x, dy: x, d_weight, experts: None, geometry });
        d_weight
    };

    let mut x = matrices(pass, count, [short, long]);
    pass.emit(Momentum { gradients, finite, velocity, out: x, transposed });
    for _ in 0..NEWTON_SCHULZ_STEPS {
        let (gram, as_map) = (times_own_transpose(pass, x), matrices(pass, count, [short; 2]));
        pass.emit(call::Warp {
            images: gram.part(0, as_map.shape),
            labels: None,
            warps: None,
            out: as_map,
            out_labels: None,
        });
        let (squared, weight, out) =
            (times_own_transpose(pass, as_map), square(pass), matrices(pass, count, [short, long]));
        pass.emit(Polynomial { x: gram, squared, out: weight, coefficients: NEWTON_SCHULZ });
        pass.emit(call::Conv::plain([x, weight, out], geometry, false));
        x = out;
    }
    let scale = UPDATE_SCALE * (long as f64).sqrt();
    pass.emit(MuonUpdate { x, rate: training.rate, finite, weights, scale, transposed });
}
