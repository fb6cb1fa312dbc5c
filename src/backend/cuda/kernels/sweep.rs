use super::TYPICAL_SMS;
use crate::backend::Shape;
use crate::backend::cuda::args::sweep::{SLOTS, THREADS};

/// The largest side of a grid, but for its first.
const MOST_GROUPS: usize = 65_535;

pub fn strips(shape: Shape) -> usize {
    shape.area().div_ceil(THREADS)
}

fn turns(shape: Shape) -> usize {
    (shape.n * strips(shape)).div_ceil(SLOTS)
}

/// For a kernel that has nothing to set up: a block for each turn.
pub fn grid(shape: Shape) -> [usize; 3] {
    [shape.blocks(), turns(shape).min(MOST_GROUPS), 1]
}

/// For one that has: about as many blocks as run at once, with `per_sm` on each multiprocessor.
pub fn resident_grid(shape: Shape, per_sm: usize) -> [usize; 3] {
    let most = (per_sm * TYPICAL_SMS / shape.blocks()).max(1);
    [shape.blocks(), turns(shape).div_ceil(turns(shape).div_ceil(most)), 1]
}
