//! Several ranks against one, with threads standing in for NCCL.

mod runs;
mod steps;

use std::sync::Arc;

use d2hu::backend::StandIn;

/// Does `work` on each of `count` ranks at once.
fn on_ranks<R: Send>(count: usize, work: impl Fn(Arc<StandIn>) -> R + Sync) -> Vec<R> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = StandIn::group(count).into_iter().map(|end| scope.spawn(|| work(end))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}
