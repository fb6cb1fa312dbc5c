//! Convolutions that reach the tiles which only large networks take. Many thin samples give enough tiles cheaply.

use anyhow::{Context, Result};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::{FailedStep, check_step};
use crate::backend::call::{Conv, ConvGradient};
use crate::backend::{Backend, Call, Epilogue, Geometry, Layout, Moments, Plan, Reduction, Shape, Step};
use crate::engine::plan::{Lifetime, Program};

/// One for each length of window.
const GEOMETRIES: [Geometry; 3] = [Geometry::same(1), Geometry::halving(4, 1), Geometry::same(3)];
const CHANNELS: [usize; 5] = [8, 16, 32, 64, 128];
/// Samples, rows and columns of the output.
const SIZES: [[usize; 3]; 3] = [[2, 19, 21], [101, 3, 15], [101, 3, 31]];

/// Compares the cheapest of these convolutions for each kernel that `is_new` wants.
pub fn check_tiles(backend: &mut dyn Backend, mut is_new: impl FnMut(&dyn Backend, &Step) -> bool) -> Result<()> {
    let mut plans = Vec::new();
    for (geometry, [n, h, w]) in GEOMETRIES.into_iter().flat_map(|geometry| SIZES.map(|size| (geometry, size))) {
        for (inputs, outputs) in CHANNELS.into_iter().flat_map(|inputs| CHANNELS.map(|outputs| (inputs, outputs))) {
            let x = Shape::new(n, inputs, geometry.transposed_side(h), geometry.transposed_side(w));
            plans.extend(programs(x, Shape::new(n, outputs, h, w), geometry).map(|program| program.place(backend)));
        }
    }
    plans.sort_by_key(|plan| plan.steps[0].call.flops());
    backend.allocate(plans.iter().map(|plan| plan.bytes).fold(0, usize::max))?;
    for plan in plans {
        if is_new(backend, &plan.steps[0]) {
            check(backend, &plan).with_context(|| FailedStep(plan.steps[0].clone()))?;
        }
    }
    Ok(())
}

/// A convolution with its moments, and its weight's gradient.
fn programs(x: Shape, y: Shape, geometry: Geometry) -> [Program; 2] {
    let (mut program, weight) = (Program::default(), Shape::new(1, y.c, geometry.size.pow(2), x.c));
    let [x, y] = [x, y].map(|shape| program.buffer(Layout::Blocked, shape, Lifetime::Persistent));
    let [weight, first, second] = [weight, Shape::vector(y.shape.c), Shape::vector(y.shape.c)]
        .map(|shape| program.buffer(Layout::Contiguous, shape, Lifetime::Persistent));
    let epilogue = Epilogue { reduction: Some(Reduction::Moments(Moments { first, second })), ..Epilogue::NONE };
    let calls: [Call; 2] = [
        Conv { epilogue, ..Conv::plain([x, weight, y], geometry, false) }.into(),
        ConvGradient { x, dy: y, d_weight: weight, experts: None, geometry }.into(),
    ];
    calls.map(|call| {
        let mut program = program.clone();
        program.push(call, "a convolution of noise");
        program
    })
}

fn check(backend: &mut dyn Backend, plan: &Plan) -> Result<()> {
    let mut random = ChaCha8Rng::seed_from_u64(0);
    for view in plan.steps[0].call.reads() {
        let noise = |_| random.random_range(-1.0..1.0);
        backend.store::<f32>(&plan.placement, view, &(0..view.stored_len()).map(noise).collect::<Vec<_>>())?;
    }
    check_step(backend, plan, &plan.steps[0])
}
