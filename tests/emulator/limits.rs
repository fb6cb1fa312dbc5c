//! What the card or its driver would refuse, and the rule that makes a graph safe.

use anyhow::{Result, ensure};
use d2hu::backend::cuda::gpu::{Chip, Launch, TensorMapSpec};

use super::runtime::{Entry, merged};

pub fn check_launch(launch: &Launch, kernel: &Entry, chip: &Chip) -> Result<()> {
    let (given, wanted) = (launch.args.len(), kernel.argument_bytes as usize);
    ensure!(given == wanted, "it got {given} bytes of arguments, and its struct has {wanted}");
    ensure!(wanted <= 4096, "{wanted} bytes of arguments are more than 4,096");
    let [x, y, z] = launch.grid;
    let grid_fits = (1..1 << 31).contains(&x) && (1..1 << 16).contains(&y) && (1..1 << 16).contains(&z);
    ensure!(grid_fits, "the grid {:?} is empty or too large", launch.grid);
    let most = kernel.most_threads.min(1024);
    ensure!((1..=most).contains(&launch.threads), "{} threads are not from 1 to its bound, {most}", launch.threads);
    let (shared, most) = (launch.shared_bytes, chip.shared_bytes);
    ensure!(shared <= most, "{shared} bytes of shared memory exceed the chip's {most} bytes");
    Ok(())
}

/// The rules that cuda.h gives for `cuTensorMapEncodeTiled`.
pub fn check_tensor_map(spec: &TensorMapSpec, chip: &Chip) -> Result<()> {
    ensure!(chip.has_wgmma, "tensor maps need Hopper");
    ensure!(spec.address.is_multiple_of(16), "the address is not a multiple of 16");
    ensure!(spec.dims.iter().all(|dim| (1..=1 << 32).contains(dim)), "a dimension is not from 1 to 2^32");
    let strides_fit = spec.strides.iter().all(|&stride| stride.is_multiple_of(16) && stride < 1 << 40);
    ensure!(strides_fit, "a stride is not a multiple of 16 below 2^40");
    ensure!(spec.box_dims.iter().all(|side| (1..=256).contains(side)), "a side of the box is not from 1 to 256");
    ensure!(spec.box_dims[0].is_multiple_of(4), "a row of the box is not a multiple of 16 bytes");
    ensure!(spec.element_strides.iter().all(|step| (1..=8).contains(step)), "an element stride is not from 1 to 8");
    ensure!(spec.element_strides[0] == 1, "TMA ignores the element stride of axis 0");
    let sides = spec.box_dims.iter().zip(spec.element_strides).map(|(side, step)| u64::from(side.div_ceil(step)));
    ensure!(4 * sides.product::<u64>() <= chip.shared_bytes.into(), "the box is larger than shared memory");
    Ok(())
}

/// Two launches that the edges leave free to overlap must not use the same bytes, unless both only read them.
pub fn check_edges(launches: &[Launch], waits_for: &[Vec<usize>]) -> Result<()> {
    ensure!(launches.len() == waits_for.len(), "each launch needs its list of launches to wait for");
    let writes: Vec<_> = launches.iter().map(|launch| merged(launch.writes.iter())).collect();
    let uses: Vec<_> = launches.iter().map(|launch| merged(launch.reads.iter().chain(&launch.writes))).collect();
    let mut follows: Vec<Vec<bool>> = Vec::new();
    for (index, launch) in launches.iter().enumerate() {
        let mut before = vec![false; index];
        for &earlier in &waits_for[index] {
            ensure!(earlier < index, "{launch} waits for a later launch");
            before[earlier] = true;
            before.iter_mut().zip(&follows[earlier]).for_each(|(ours, theirs)| *ours |= theirs);
        }
        for other in (0..index).filter(|&other| !before[other]) {
            let clash = overlap(&writes[index], &uses[other]) || overlap(&uses[index], &writes[other]);
            ensure!(!clash, "{launch} does not wait for {}, and one writes what the other uses", launches[other]);
        }
        follows.push(before);
    }
    Ok(())
}

fn overlap(some: &[[u64; 2]], sorted: &[[u64; 2]]) -> bool {
    some.iter().any(|&[start, end]| {
        sorted.get(sorted.partition_point(|range| range[1] <= start)).is_some_and(|range| range[0] < end)
    })
}
