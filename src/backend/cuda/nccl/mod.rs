//! A [`Collective`] over NCCL, with one process for each GPU, as NCCL advises where its calls are part of a graph.

mod capture;
mod library;

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use cudarc::driver::{CudaContext, CudaStream, result, sys};

use super::Cuda;
use super::error::failure;
use super::gpu::Reduction;
use crate::backend::{Backend, Collective, Device, Rank};
pub(super) use capture::Captured;
use library::{FLOAT32, FLOAT64, Handle, IN_PROGRESS, Library, SUCCESS, SUM, UINT8, UniqueId};

/// Where rank 0 listens for the others, as `HOST:PORT`. NCCL reads it.
pub const ADDRESS_VARIABLE: &str = "NCCL_COMM_ID";
/// The bytes of main memory that are summed or broadcast at a time.
const STAGED: usize = 8 << 20;

/// The NCCL library, loaded.
pub struct Nccl(Library);

impl Nccl {
    /// Loads the library, or says how to get it.
    pub fn load() -> Result<Self> {
        Library::load().map(Self)
    }

    /// Such as `2.27.5`.
    pub fn release(&self) -> Result<String> {
        self.0.release()
    }

    /// Waits for all ranks to meet at `address`, with no limit of its own. This rank works on GPU number `ordinal`.
    pub fn join(self, address: &str, rank: Rank, ordinal: usize) -> Result<Communicator> {
        // SAFETY: Rust's own reads of the environment take a lock, and NCCL, whose reads do not, has no thread yet.
        unsafe { std::env::set_var(ADDRESS_VARIABLE, address) };
        let (Self(library), context) = (self, CudaContext::new(ordinal).map_err(failure)?);
        let (stream, mut id, mut handle) = (context.new_stream().map_err(failure)?, UniqueId([0; 128]), null_mut());
        // SAFETY: the context is current, and each call writes one value. Given the address, all ranks get the same
        // id, so none has to be sent.
        let staging = unsafe {
            library.check((library.unique_id)(&mut id))?;
            library.check((library.join)(&mut handle, rank.count as c_int, id, rank.index as c_int))?;
            result::malloc_sync(STAGED).map_err(failure)?
        };
        Ok(Communicator { library, rank, handle: Mutex::new(Some(Exclusive(handle))), stream, staging: staging.into() })
    }
}

/// How many GPUs this process can see.
pub fn visible_gpus() -> usize {
    // SAFETY: this only tries to load NVIDIA's library.
    if unsafe { sys::is_culib_present() } { CudaContext::device_count().unwrap_or(0) as usize } else { 0 }
}

struct Exclusive(Handle);

// SAFETY: NCCL lets any thread use a communicator, as long as only one does at a time.
unsafe impl Send for Exclusive {}

/// One rank of an NCCL communicator. Only [`Collective::close`] frees it, which would hang if a rank were lost.
///
/// It is never aborted: a step would then run on with half-made sums, and might be saved.
pub struct Communicator {
    library: Library,
    rank: Rank,
    handle: Mutex<Option<Exclusive>>,
    /// For sums of main memory. NCCL keeps them in order with the graphs of other streams.
    stream: Arc<CudaStream>,
    staging: Mutex<u64>,
}

impl Communicator {
    /// What has gone wrong in NCCL's own threads, such as a connection that broke. This never waits.
    pub fn failure(&self) -> Option<anyhow::Error> {
        let (handle, mut status) = (self.handle.try_lock().ok()?, SUCCESS);
        // SAFETY: the communicator is alive, and it writes one integer.
        unsafe { (self.library.async_error)(handle.as_ref()?.0, &mut status) };
        self.library.check(status).err().filter(|_| status != IN_PROGRESS)
    }

    /// Queues `reductions` of numbers of this `kind` as one group, which NCCL runs as one kernel.
    ///
    /// # Safety
    /// Their addresses must be this GPU's, and stay valid for as long as the stream or a graph of it may run them.
    unsafe fn queue(&self, reductions: &[Reduction], kind: c_int, stream: sys::CUstream) -> Result<()> {
        let (library, handle) = (&self.library, self.handle.lock().expect("NCCL does not panic"));
        let handle = handle.as_ref().context("the ranks have parted")?.0;
        // SAFETY: the caller's. The group is ended even if a call within it fails, as NCCL asks.
        unsafe {
            library.check((library.group_start)())?;
            let queued = reductions.iter().try_for_each(|&Reduction { part, sum, len }| {
                let (part, sum) = (part as *const c_void, sum as *mut c_void);
                library.check((library.all_reduce)(part, sum, len, kind, SUM, handle, stream))
            });
            queued.and(library.check((library.group_end)()))
        }
    }

    /// Passes `bytes` through the staging block, for `call` to queue a collective on its address and length.
    fn staged(&self, bytes: &mut [u8], call: impl Fn(u64, usize, sys::CUstream) -> Result<()>) -> Result<()> {
        let (staging, stream) = (self.staging.lock().expect("NCCL does not panic"), self.stream.cu_stream());
        self.stream.context().bind_to_thread().map_err(failure)?;
        for bytes in bytes.chunks_mut(STAGED) {
            // SAFETY: the chunk fits the staging block, and stays borrowed until the stream is idle.
            unsafe {
                result::memcpy_htod_async(*staging, bytes, stream).map_err(failure)?;
                call(*staging, bytes.len(), stream)?;
                // The wait for the other ranks may be long, and should not be spent inside a copy.
                self.stream.synchronize().map_err(failure)?;
                result::memcpy_dtoh_async(bytes, *staging, stream).map_err(failure)?;
                self.stream.synchronize().map_err(failure)?;
            }
        }
        Ok(())
    }
}

impl Collective for Communicator {
    fn rank(&self) -> Rank {
        self.rank
    }

    fn sum(&self, values: &mut [f64]) -> Result<()> {
        self.staged(bytemuck::cast_slice_mut(values), |at, bytes, stream| {
            // SAFETY: the staging block is this GPU's, and lives as long as the communicator.
            unsafe { self.queue(&[Reduction { part: at, sum: at, len: bytes / size_of::<f64>() }], FLOAT64, stream) }
        })
    }

    fn broadcast(&self, bytes: &mut [u8]) -> Result<()> {
        self.staged(bytes, |at, bytes, stream| {
            let handle = self.handle.lock().expect("NCCL does not panic");
            let handle = handle.as_ref().context("the ranks have parted")?.0;
            // SAFETY: as above. NCCL broadcasts in place where both addresses are the same.
            self.library.check(unsafe { (self.library.broadcast)(at as _, at as _, bytes, UINT8, 0, handle, stream) })
        })
    }

    fn backend(self: Arc<Self>, device: &Device) -> Result<Box<dyn Backend>> {
        let driver = device.driver()?.context("NCCL needs a GPU")?;
        Ok(Box::new(Cuda::new(Box::new(driver.among(self)))))
    }

    fn close(&self) {
        let staging = self.staging.lock().expect("NCCL does not panic");
        if let Some(Exclusive(handle)) = self.handle.lock().expect("NCCL does not panic").take() {
            // SAFETY: neither is used again. What cannot be freed goes with the process.
            unsafe {
                (self.library.destroy)(handle);
                let _ = self.stream.context().bind_to_thread().and_then(|()| result::free_sync(*staging));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::call::AllReduce;
    use crate::backend::cuda::order;
    use crate::backend::{Layout, Part, Shape, View};

    #[test]
    fn all_reduces_that_share_no_byte_still_keep_their_order() {
        let (cuda, view) =
            (Cuda::planning_for_h100(), |buffer| View::whole(buffer, Layout::Contiguous, Shape::vector(5)));
        let launch = |buffer| {
            let call = AllReduce { parts: Vec::new(), sums: vec![view(buffer)] };
            cuda.dry_run(&call.into(), Part::Whole).finish().unwrap().remove(0).launch
        };
        assert_eq!(order::dependencies(&[0, 1, 2].map(launch)), [vec![], vec![0], vec![1]]);
    }

    #[test]
    #[ignore = "needs NCCL, as from `pip install nvidia-nccl-cu13`"]
    fn nccl_is_found_and_explains_its_errors() {
        let nccl = Nccl::load().unwrap();
        assert!(nccl.release().unwrap().starts_with("2."));
        assert!(nccl.0.check(4).unwrap_err().to_string().contains("invalid argument"));
    }
}
