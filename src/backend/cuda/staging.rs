//! Copies between main memory and a GPU. They go through pinned pages, since only such a copy runs at the speed of
//! the bus and is sure not to make the host wait for the stream.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};
use cudarc::driver::sys::CUevent_flags;
use cudarc::driver::{CudaEvent, CudaStream, PinnedHostSlice, result};

use crate::backend::{Reading, copy_in_parallel};

const PAGE_BYTES: usize = 16 << 20;
/// Enough for two batches of 16 × 512² pictures: one for the step that is queued, and one for the step after it.
const MOST_UPLOAD_PAGES: usize = 8;
/// The most that copies take of the device's memory.
pub const STAGING_BYTES: usize = MOST_UPLOAD_PAGES * PAGE_BYTES;
/// A long read has this many pages under way, so that the bus stays busy while the host empties one.
const READ_PAGES: usize = 3;
/// Below this size, the calls of a detour cost more than the plain copy.
const LARGE_BYTES: usize = 256 << 10;
/// A read that is left to finish later pins all its bytes, so a longer one is done at once.
pub const MOST_PENDING_BYTES: usize = 4 * PAGE_BYTES;

/// Pinned memory, with an event after the last copy to or from it.
struct Page {
    bytes: PinnedHostSlice<u8>,
    copied: CudaEvent,
}

impl Page {
    fn new(stream: &CudaStream, len: usize) -> Result<Self> {
        // A thread that waits sleeps, which leaves its core to those that prepare the next batch.
        let copied = stream.context().new_event(Some(CUevent_flags::CU_EVENT_BLOCKING_SYNC))?;
        // SAFETY: bytes are written before they are read. Without flags the memory is cached, and so quick to read.
        let bytes = unsafe { stream.context().alloc_pinned_with_flags(len, 0) };
        Ok(Self { bytes: bytes.context("cannot pin main memory for copies to and from the GPU")?, copied })
    }

    fn wait(&self) -> Result<()> {
        self.copied.synchronize().context("the GPU failed")
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        let _ = self.wait();
    }
}

/// A page on the way to the device.
struct Upload {
    page: Page,
    /// As many bytes on the device, if it could spare them.
    on_device: Option<u64>,
    used: usize,
}

impl Drop for Upload {
    fn drop(&mut self) {
        if let (Some(on_device), Ok(())) = (self.on_device, self.page.wait()) {
            // SAFETY: the block is ours, and the last copy from it has finished.
            let _ = unsafe { result::free_sync(on_device) };
        }
    }
}

/// The copies of one stream. It takes no memory until it is used. The stream's context must be current for each call.
pub struct Staging {
    stream: Arc<CudaStream>,
    /// Fills the device's pages while `stream` computes, which leaves to `stream` only a copy within the device.
    side: Arc<CudaStream>,
    arrived: CudaEvent,
    /// From the oldest to the one that is being filled.
    uploads: VecDeque<Upload>,
    /// Pages that reads have finished with.
    spare: Arc<Mutex<Vec<Page>>>,
}

impl Staging {
    pub fn new(stream: &Arc<CudaStream>) -> Result<Self, result::DriverError> {
        let (side, arrived) = (stream.context().new_stream()?, stream.context().new_event(None)?);
        Ok(Self { stream: stream.clone(), side, arrived, uploads: VecDeque::new(), spare: Arc::default() })
    }

    /// As [`Gpu::write`](super::gpu::Gpu::write).
    pub fn write(&mut self, address: u64, bytes: &[u8]) -> Result<()> {
        for (address, chunk) in (address..).step_by(PAGE_BYTES).zip(bytes.chunks(PAGE_BYTES)) {
            self.make_room(chunk.len())?;
            let Upload { page, on_device, used } = self.uploads.back_mut().expect("there is room");
            let start = std::mem::replace(used, (*used + chunk.len()).next_multiple_of(256));
            let staged = &mut page.bytes.as_mut_slice()?[start..][..chunk.len()];
            copy_in_parallel(chunk, staged);
            // SAFETY: this part of the page and of its counterpart on the device is not used again until the stream has passed `copied`.
            unsafe {
                if let Some(on_device) =
                    on_device.filter(|_| chunk.len() >= LARGE_BYTES).map(|on_device| on_device + start as u64)
                {
                    result::memcpy_htod_async(on_device, staged, self.side.cu_stream())?;
                    self.arrived.record(&self.side)?;
                    self.stream.wait(&self.arrived)?;
                    result::memcpy_dtod_async(address, on_device, chunk.len(), self.stream.cu_stream())?;
                } else {
                    result::memcpy_htod_async(address, staged, self.stream.cu_stream())?;
                }
            }
            page.copied.record(&self.stream)?;
        }
        Ok(())
    }

    /// Sees to it that the last upload has `len` free bytes.
    fn make_room(&mut self, len: usize) -> Result<()> {
        if self.uploads.back().is_some_and(|upload| upload.used + len <= PAGE_BYTES) {
            return Ok(());
        }
        let full = self.uploads.len() == MOST_UPLOAD_PAGES;
        let mut upload = match self.uploads.pop_front_if(|oldest| full || oldest.page.copied.is_complete()) {
            Some(oldest) => oldest,
            None => {
                let page = Page::new(&self.stream, PAGE_BYTES)?;
                // SAFETY: bytes are written before they are read.
                Upload { page, on_device: unsafe { result::malloc_sync(PAGE_BYTES) }.ok(), used: 0 }
            }
        };
        upload.page.wait()?;
        upload.used = 0;
        self.uploads.push_back(upload);
        Ok(())
    }

    /// As [`Gpu::read`](super::gpu::Gpu::read).
    pub fn read(&mut self, address: u64, bytes: &mut [u8]) -> Result<()> {
        if bytes.len() < LARGE_BYTES {
            if !bytes.is_empty() {
                // SAFETY: `bytes` stays borrowed until the stream is idle.
                unsafe { result::memcpy_dtoh_async(bytes, address, self.stream.cu_stream()) }?;
            }
            return self.stream.synchronize().context("the GPU failed");
        }
        let mut under_way = VecDeque::<(Reading, &mut [u8])>::new();
        for (address, chunk) in (address..).step_by(PAGE_BYTES).zip(bytes.chunks_mut(PAGE_BYTES)) {
            if under_way.len() == READ_PAGES {
                under_way.pop_front().map_or(Ok(()), |(reading, chunk)| reading(chunk))?;
            }
            under_way.push_back((self.start_read(address, chunk.len())?, chunk));
        }
        under_way.into_iter().try_for_each(|(reading, chunk)| reading(chunk))
    }

    /// As [`Gpu::start_read`](super::gpu::Gpu::start_read), for at least one byte.
    pub fn start_read(&mut self, address: u64, len: usize) -> Result<Reading> {
        let (spare, size) = (self.spare.clone(), len.next_power_of_two());
        let found =
            spare.lock().unwrap_or_else(PoisonError::into_inner).extract_if(.., |page| page.bytes.len() == size).next();
        let mut page = found.map_or_else(|| Page::new(&self.stream, size), Ok)?;
        // SAFETY: the page is neither read nor freed until the stream has passed `copied`.
        unsafe { result::memcpy_dtoh_async(&mut page.bytes.as_mut_slice()?[..len], address, self.stream.cu_stream()) }?;
        page.copied.record(&self.stream)?;
        Ok(Box::new(move |bytes| {
            page.wait()?;
            copy_in_parallel(&page.bytes.as_slice()?[..len], bytes);
            spare.lock().unwrap_or_else(PoisonError::into_inner).push(page);
            Ok(())
        }))
    }
}
