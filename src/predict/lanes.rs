//! Keeps both the device and the cores busy. A few threads each take a group of scans all the way from reading to
//! writing, and take turns at the models, so one group's pass runs while others are prepared or finished.

use std::sync::{Mutex, PoisonError};
use std::thread;

use anyhow::Result;

/// Scans are predicted together, so that pictures fill a batch, until they reach this many voxels.
const GROUP_VOXELS: usize = 1 << 24;

/// One group each to be read, to be queued on the device, to run there, and to be written.
const MOST_LANES: usize = 4;

/// Cuts `items` into runs of at most `batch`. A run also ends once it has [`GROUP_VOXELS`].
pub fn groups<T>(mut items: &[T], batch: usize, voxels: impl Fn(&T) -> usize) -> impl Iterator<Item = &[T]> {
    std::iter::from_fn(move || {
        let mut total = 0;
        let room = items.iter().take(batch).take_while(|item| {
            total += voxels(item);
            total - voxels(item) < GROUP_VOXELS
        });
        items.split_off(..room.count()).filter(|group| !group.is_empty())
    })
}

/// Whether a group may be in memory beside others.
pub fn is_small<I>(group: &[I], voxels: impl Fn(&I) -> usize) -> bool {
    group.iter().map(voxels).sum::<usize>() <= 2 * GROUP_VOXELS
}

/// The results of `work` on each of the [`groups`], in order. A group with a large scan has the memory to itself.
pub fn each_group<I: Sync, T: Send>(
    items: &[I],
    batch: usize,
    voxels: impl Fn(&I) -> usize,
    work: impl Fn(&[I]) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let groups: Vec<_> = groups(items, batch, &voxels).collect();
    let mut results = Vec::new();
    for together in groups.chunk_by(|a, b| is_small(a, &voxels) && is_small(b, &voxels)) {
        results.extend(side_by_side(together, |group| work(group))?);
    }
    Ok(results)
}

/// The lanes are threads of their own: one of rayon's could take up a second group while it holds a model.
fn side_by_side<I: Sync, T: Send>(items: &[I], work: impl Fn(&I) -> Result<T> + Sync) -> Result<Vec<T>> {
    let mut results: Vec<Option<Result<T>>> = items.iter().map(|_| None).collect();
    let waiting = Mutex::new(items.iter().zip(&mut results));
    let waiting = || waiting.lock().unwrap_or_else(PoisonError::into_inner);
    let next = || waiting().next();
    let lane = || {
        while let Some((item, result)) = next() {
            if result.insert(work(item)).is_err() {
                waiting().by_ref().for_each(drop);
            }
        }
    };
    let lanes = rayon::current_num_threads().min(MOST_LANES).min(items.len());
    thread::scope(|scope| {
        (1..lanes).for_each(|_| drop(scope.spawn(lane)));
        lane();
    });
    results.into_iter().flatten().collect()
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
    use std::time::Duration;

    use anyhow::ensure;

    use super::*;

    #[test]
    fn groups_end_at_a_batch_or_at_a_large_scan() {
        let sizes = [1, 1, 1, 1, GROUP_VOXELS, GROUP_VOXELS, 1];
        assert_eq!(groups(&sizes, 3, |&size| size).map(<[_]>::len).collect::<Vec<_>>(), [3, 2, 1, 1]);
    }

    #[test]
    fn results_keep_their_order_and_a_large_scan_runs_alone() {
        let (sizes, running) = ([9, 1, 2, 3 * GROUP_VOXELS, 8, 1, 3], AtomicUsize::new(0));
        let work = |group: &[usize]| {
            running.fetch_add(1, SeqCst);
            thread::sleep(Duration::from_millis(group[0].min(10) as u64));
            ensure!(running.fetch_sub(1, SeqCst) == 1 || group[0] < GROUP_VOXELS);
            Ok(group[0])
        };
        assert_eq!(each_group(&sizes, 1, |&size| size, work).unwrap(), sizes);
    }

    #[test]
    fn the_first_failure_is_the_one_reported() {
        let work = |&item: &usize| if item < 5 { Ok(item) } else { Err(anyhow::anyhow!("item {item}")) };
        assert_eq!(side_by_side(&Vec::from_iter(0..100), work).unwrap_err().to_string(), "item 5");
    }
}
