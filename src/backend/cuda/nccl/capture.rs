//! Puts NCCL's calls into a step's graph. NCCL joins a graph only by stream capture, so all of its calls are captured
//! first, as one chain, and the kernels are then added to the graph that this gave.

use std::ptr::{null, null_mut};

use anyhow::{Context, Result};
use cudarc::driver::sys::{self, CUgraph, CUgraphNode, CUstream, CUstreamCaptureMode, CUstreamCaptureStatus};

use super::{Communicator, FLOAT32};
use crate::backend::cuda::gpu::Launch;

/// A new graph that holds the all-reduces of some launches, which do not yet wait for any kernel.
pub struct Captured {
    /// The caller's to destroy.
    pub graph: CUgraph,
    /// For each all-reduce, an empty node before NCCL's nodes and one after them.
    brackets: std::vec::IntoIter<[CUgraphNode; 2]>,
    last_exit: CUgraphNode,
}

impl Captured {
    /// All ranks must do this at the same point, since NCCL may connect them while it captures.
    pub fn new(communicator: Option<&Communicator>, launches: &[Launch], stream: CUstream) -> Result<Self> {
        let (mut graph, mut brackets) = (null_mut(), Ok(Vec::new()));
        let collectives: Vec<_> = launches.iter().filter(|launch| !launch.reductions.is_empty()).collect();
        if collectives.is_empty() {
            // SAFETY: it writes one handle.
            unsafe { sys::cuGraphCreate(&mut graph, 0) }.result()?;
        } else {
            let communicator = communicator.context("this GPU is not one of several")?;
            // SAFETY: the stream is alive, and capturing between these two calls. The addresses are the plan's concern.
            // The relaxed mode leaves NCCL's threads free to allocate meanwhile.
            unsafe {
                sys::cuStreamBeginCapture_v2(stream, CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED).result()?;
                let capture = |launch: &Launch| -> Result<_> {
                    let entry = gather(stream)?;
                    communicator.queue(&launch.reductions, FLOAT32, stream)?;
                    Ok([entry, gather(stream)?])
                };
                let named = |launch| capture(launch).with_context(|| format!("cannot capture {launch}"));
                brackets = collectives.into_iter().map(named).collect();
                let ended = sys::cuStreamEndCapture(stream, &mut graph).result().context("cannot capture NCCL's calls");
                brackets = brackets.and_then(|brackets| ended.map(|()| brackets));
            }
        }
        Ok(Self { graph, brackets: brackets?.into_iter(), last_exit: null_mut() })
    }

    /// Makes the next all-reduce wait for `after`, and returns the node at which it is done.
    pub fn connect(&mut self, after: &[CUgraphNode]) -> Result<CUgraphNode> {
        let [entry, exit] = self.brackets.next().context("no such all-reduce was captured")?;
        // The capture has made the edge from the all-reduce before, and the driver refuses an edge that is given twice.
        for node in after.iter().filter(|&&node| node != self.last_exit) {
            // SAFETY: the graph and its nodes are alive.
            unsafe { sys::cuGraphAddDependencies(self.graph, node, &entry, 1) }.result()?;
        }
        self.last_exit = exit;
        Ok(exit)
    }
}

/// Adds an empty node after all that `stream` has captured, for whatever it captures next to follow.
///
/// # Safety
/// The stream must be capturing.
unsafe fn gather(stream: CUstream) -> Result<CUgraphNode> {
    const REPLACE: u32 = sys::CUstreamUpdateCaptureDependencies_flags::CU_STREAM_SET_CAPTURE_DEPENDENCIES as u32;
    let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    let (mut graph, mut last, mut count, mut node) = (null_mut(), null(), 0, null_mut());
    // SAFETY: `last` is valid until the next call on the stream, and nodes may be added to a graph during its capture.
    unsafe {
        sys::cuStreamGetCaptureInfo_v2(stream, &mut status, null_mut(), &mut graph, &mut last, &mut count).result()?;
        sys::cuGraphAddEmptyNode(&mut node, graph, if count == 0 { null() } else { last }, count).result()?;
        sys::cuStreamUpdateCaptureDependencies(stream, &mut node, 1, REPLACE).result()?;
    }
    Ok(node)
}
