//! Several ranks against one, with threads standing in for NCCL.

mod runs;
mod steps;

use std::sync::Arc;

use d2hu::backend::InProcess;

/// Does `work` on each of `count` ranks at once.
fn on_ranks<R: Send>(count: usize, work: impl Fn(Arc<InProcess>) -> R + Sync) -> Vec<R> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = InProcess::group(count).into_iter().map(|end| scope.spawn(|| work(end))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}
