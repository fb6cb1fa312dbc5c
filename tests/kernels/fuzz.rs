//! Drives the table of cases with proptest.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use d2hu::backend::cuda::Cuda;
use d2hu::backend::{Backend, Plan};
use d2hu::verify::{POISON, check_step};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestError, TestRunner};

use crate::case::{Case, TAPE_LEN};
use crate::emulator::{Emulator, KERNELS, Path};
use crate::table::{Line, TABLE};
use crate::target::Target;

const DEFAULT_CASES: u32 = 16;

pub fn fuzz(target: Target, line: &Line) {
    let given = Config::default();
    let cases = if std::env::var_os("PROPTEST_CASES").is_some() { given.cases } else { DEFAULT_CASES };
    let seed = if let RngSeed::Fixed(seed) = given.rng_seed { seed } else { 0 };
    for_each_case(line, cases, seed, |case, seed| check(target, case, seed));
}

#[test]
fn the_default_cases_reach_every_kernel() {
    let reached = Arc::default();
    for (line, path) in TABLE.iter().flat_map(|line| [(line, Path::Hopper), (line, Path::Sm80)]) {
        for_each_case(line, DEFAULT_CASES, 0, |case, seed| {
            let mut backend = Cuda::new(Box::new(Emulator::new(path, seed).noting_kernels_in(&reached)));
            backend.load(&case.program.place(&backend)).map(drop)
        });
    }
    let reached = reached.lock().unwrap();
    assert_eq!(KERNELS.names().filter(|&name| !reached.contains(name)).collect::<Vec<_>>(), [""; 0]);
}

fn for_each_case(line: &Line, cases: u32, seed: u64, test: impl Fn(&Case, u64) -> Result<()>) {
    let config = Config {
        cases: cases.div_ceil(line.fewer),
        // With one seed for all, every line would draw the same shapes.
        rng_seed: RngSeed::Fixed(line.name.bytes().fold(seed, |seed, byte| seed.wrapping_mul(31) ^ u64::from(byte))),
        failure_persistence: None,
        max_shrink_iters: 2000,
        max_shrink_time: 10_000,
        ..Config::default()
    };
    let strategy = (prop::collection::vec(any::<u16>(), TAPE_LEN), any::<u32>().no_shrink());
    let outcome = TestRunner::new(config).run(&strategy, |(tape, seed)| {
        let mut case = Case::new(tape, seed.into());
        let call = (line.describe)(&mut case);
        case.program.push(call.clone(), "case");
        case.guard();
        test(&case, seed.into()).map_err(|error| TestCaseError::fail(format!("{error:#}\nin {call:?}")))
    });
    if let Err(TestError::Fail(reason, _) | TestError::Abort(reason)) = outcome {
        panic!("{reason}");
    }
}

/// The call agrees with its CPU reference, touches nothing but its outputs, and gives the same bits under another seed.
fn check(target: Target, case: &Case, seed: u64) -> Result<()> {
    let (mut backend, plan) = set_up(target, case, seed)?;
    let (step, before) = (&plan.steps[0], memory(&mut *backend, &plan)?);
    check_step(&mut *backend, &plan, step)?;
    let (mut after, mut outputs) = (memory(&mut *backend, &plan)?, vec![]);
    for range in step.call.writes().into_iter().flat_map(|view| plan.placement.ranges(view)) {
        outputs.push(after[range.clone()].to_vec());
        after[range.clone()].copy_from_slice(&before[range]);
    }
    after[step.scratch.clone()].fill(POISON);
    ensure!(
        after == before,
        "it wrote byte {:?}, outside its outputs",
        after.iter().zip(&before).position(|(a, b)| a != b)
    );

    let (mut backend, plan) = set_up(target, case, seed + 1)?;
    let loaded = backend.load(&plan)?;
    backend.run(loaded).context("on the second run")?;
    let again = memory(&mut *backend, &plan)?;
    let ranges = step.call.writes().into_iter().flat_map(|view| plan.placement.ranges(view));
    ensure!(ranges.map(|range| &again[range]).eq(&outputs), "a second run gave other bits");
    Ok(())
}

/// All memory but the inputs is poison.
fn set_up(target: Target, case: &Case, seed: u64) -> Result<(Box<dyn Backend>, Plan)> {
    let mut backend = target.backend(seed);
    let plan = case.program.place(&*backend);
    backend.allocate(plan.bytes)?;
    backend.write(0, &vec![POISON; plan.bytes])?;
    case.inputs.iter().try_for_each(|(view, values)| backend.store(&plan.placement, *view, values))?;
    Ok((backend, plan))
}

fn memory(backend: &mut dyn Backend, plan: &Plan) -> Result<Vec<u8>> {
    let mut bytes = vec![0; plan.bytes];
    backend.read(0, &mut bytes).map(|()| bytes)
}
