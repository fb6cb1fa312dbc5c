//! [`Gpu`] on a real card, through the CUDA driver.

use std::collections::HashMap;
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use cudarc::driver::sys::{self, CUdevice_attribute as DeviceAttribute, CUevent_flags};
use cudarc::driver::{CudaContext, CudaFunction, CudaModule, CudaStream, result};

use super::detect::{self, Unavailable};
use super::error::failure;
use super::gpu::{Chip, Gpu, Launch, LaunchList, TensorMapSpec};
use super::nccl::{Captured, Communicator};
use super::order;
use super::staging::{MOST_PENDING_BYTES, Staging};
use crate::backend::transfer::read_at_once;
use crate::backend::{Collective, Rank, Reading};

/// The most bytes of arguments that every supported driver takes.
const MOST_ARGUMENT_BYTES: usize = 4096;

/// Names the launches that are made while it lives, for Nsight. Without a profiler it does nothing.
struct ProfilerRange;

impl ProfilerRange {
    fn new(name: &str) -> Self {
        nvtx::range_push!("{name}");
        Self
    }
}

impl Drop for ProfilerRange {
    fn drop(&mut self) {
        nvtx::range_pop!();
    }
}

pub struct Driver {
    chip: Chip,
    /// From Hopper on, and under drivers from CUDA 12.3 on, which have edges for it.
    starts_kernels_early: bool,
    context: Arc<CudaContext>,
    stream: Arc<CudaStream>,
    modules: Vec<Arc<CudaModule>>,
    functions: HashMap<String, CudaFunction>,
    blocks: Vec<u64>,
    lists: Vec<Option<Prepared>>,
    staging: Staging,
    communicator: Option<Arc<Communicator>>,
}

impl Driver {
    /// Opens GPU number `ordinal`, counted as CUDA counts them.
    pub fn open(ordinal: usize) -> Result<Self, Unavailable> {
        let (context, modules) = detect::open(ordinal)?;
        Self::on(context, modules)
    }

    /// Another stream on the same GPU, which shares the kernels that are loaded.
    pub fn sibling(&self) -> Result<Self, Unavailable> {
        Self::on(self.context.clone(), self.modules.clone())
    }

    fn on(context: Arc<CudaContext>, modules: Vec<Arc<CudaModule>>) -> Result<Self, Unavailable> {
        let attribute = |which| context.attribute(which).map(|value| value as u32);
        let chip = Chip {
            name: context.name()?,
            // The Hopper kernels are machine code alone, which this variable makes the driver pass over.
            has_wgmma: context.compute_capability()? == (9, 0)
                && !std::env::var("CUDA_FORCE_PTX_JIT").is_ok_and(|value| value == "1"),
            multiprocessors: attribute(DeviceAttribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_bytes: attribute(DeviceAttribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
        };
        let stream = context.new_stream()?;
        let staging = Staging::new(&stream)?;
        Ok(Self {
            starts_kernels_early: context.compute_capability()? >= (9, 0) && detect::driver_release()? >= (12, 3),
            chip,
            context,
            stream,
            modules,
            functions: HashMap::new(),
            blocks: vec![],
            lists: vec![],
            staging,
            communicator: None,
        })
    }

    /// Makes a Hopper card take the sm_80 path, within the shared memory of an RTX card.
    pub fn without_wgmma(mut self) -> Self {
        (self.chip.has_wgmma, self.starts_kernels_early) = (false, false);
        self.chip.shared_bytes = self.chip.shared_bytes.min(99 << 10);
        self
    }

    /// Lets it run all-reduces.
    pub(super) fn among(mut self, communicator: Arc<Communicator>) -> Self {
        self.communicator = Some(communicator);
        self
    }

    /// The stream, with its context made current, since a `Driver` may move between threads.
    fn bound_stream(&self) -> Result<sys::CUstream> {
        self.context.bind_to_thread()?;
        Ok(self.stream.cu_stream())
    }

    fn load_function(&mut self, name: &str) -> Result<()> {
        if self.functions.contains_key(name) {
            return Ok(());
        }
        let mut found = self.modules.iter().map(|module| module.load_function(name));
        let function = found
            .find(|found| !matches!(found, Err(error) if error.0 == sys::CUresult::CUDA_ERROR_NOT_FOUND))
            .context("there is no such kernel")??;
        // A launch gets more than 48 KB only if its kernel has asked for it.
        function.set_attribute(
            sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
            self.chip.shared_bytes as i32 - function.shared_size_bytes()?,
        )?;
        self.functions.insert(name.to_owned(), function);
        Ok(())
    }

    /// Calls `submit` with the launch in the driver's form, which is valid for that call only.
    fn with_parameters(
        &self,
        launch: &Launch,
        submit: impl FnOnce(&sys::CUDA_KERNEL_NODE_PARAMS) -> sys::CUresult,
    ) -> Result<()> {
        // The driver copies as many bytes as the kernel's struct has, whatever `launch.args` holds.
        #[repr(C, align(64))]
        struct Arguments([u8; MOST_ARGUMENT_BYTES]);
        let mut arguments = Arguments([0; MOST_ARGUMENT_BYTES]);
        let used = arguments.0.get_mut(..launch.args.len()).context("the arguments are too long")?;
        used.copy_from_slice(&launch.args);
        let mut pointers = [arguments.0.as_mut_ptr().cast::<c_void>()];
        let parameters = sys::CUDA_KERNEL_NODE_PARAMS {
            func: self.functions[&launch.kernel].cu_function(),
            gridDimX: launch.grid[0],
            gridDimY: launch.grid[1],
            gridDimZ: launch.grid[2],
            blockDimX: launch.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: launch.shared_bytes,
            kernelParams: pointers.as_mut_ptr(),
            extra: null_mut(),
            kern: null_mut(),
            ctx: null_mut(),
        };
        Ok(submit(&parameters).result()?)
    }

    fn add_node(&mut self, graph: sys::CUgraph, launch: &Launch) -> Result<sys::CUgraphNode> {
        self.load_function(&launch.kernel)?;
        let mut node = null_mut();
        self.with_parameters(launch, |parameters| {
            // SAFETY: the graph is alive, and the driver copies the parameters during the call.
            unsafe { sys::cuGraphAddKernelNode_v2(&mut node, graph, std::ptr::null(), 0, parameters) }
        })?;
        Ok(node)
    }

    fn list(&self, list: LaunchList) -> Result<&Prepared> {
        self.lists.get(list.0).and_then(Option::as_ref).context("the launch list was released")
    }
}

impl Gpu for Driver {
    fn chip(&self) -> &Chip {
        &self.chip
    }

    fn rank(&self) -> Option<Rank> {
        self.communicator.as_ref().map(|communicator| communicator.rank())
    }

    fn free_bytes(&self) -> Result<u64> {
        let (free, _) = self.context.bind_to_thread().and_then(|()| self.context.mem_get_info()).map_err(failure)?;
        Ok(free as u64)
    }

    fn allocate(&mut self, bytes: u64) -> Result<u64> {
        // The driver refuses an empty block.
        let (stream, bytes) = (self.bound_stream()?, bytes.max(1) as usize);
        // SAFETY: the block is zeroed on the stream before anything can read it.
        let address = unsafe { result::malloc_sync(bytes) }
            .with_context(|| format!("cannot allocate {} MiB on the {}", bytes >> 20, self.chip.name))?;
        self.blocks.push(address);
        // SAFETY: exactly the new block.
        unsafe { result::memset_d8_async(address, 0, bytes, stream) }?;
        Ok(address)
    }

    fn free(&mut self, address: u64) -> Result<()> {
        let index = self.blocks.iter().position(|&block| block == address).context("no block has this address")?;
        self.synchronize()?;
        // SAFETY: the block is ours, and the stream is idle.
        Ok(unsafe { result::free_sync(self.blocks.swap_remove(index)) }?)
    }

    fn write(&mut self, address: u64, bytes: &[u8]) -> Result<()> {
        self.bound_stream()?;
        self.staging.write(address, bytes)
    }

    fn read(&mut self, address: u64, bytes: &mut [u8]) -> Result<()> {
        self.bound_stream()?;
        self.staging.read(address, bytes)
    }

    fn start_read(&mut self, address: u64, len: usize) -> Result<Reading> {
        if !(1..=MOST_PENDING_BYTES).contains(&len) {
            return read_at_once(len, |bytes| self.read(address, bytes));
        }
        self.bound_stream()?;
        self.staging.start_read(address, len)
    }

    fn encode(&self, spec: &TensorMapSpec) -> Result<[u8; 128]> {
        // CUDA 12 asks for an alignment of 64 here, and the header of CUDA 13 for 128.
        #[repr(C, align(128))]
        struct Encoded([u8; 128]);
        let mut map = Encoded([0; 128]);
        self.bound_stream()?;
        // SAFETY: the arrays have the lengths that rank 5 calls for, and the device address is not followed.
        let status = unsafe {
            sys::cuTensorMapEncodeTiled(
                (&raw mut map).cast(),
                sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT32,
                5,
                spec.address as *mut c_void,
                spec.dims.as_ptr(),
                spec.strides.as_ptr(),
                spec.box_dims.as_ptr(),
                spec.element_strides.as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_NONE,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_NONE,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        };
        status.result().with_context(|| format!("cannot encode {spec:?}"))?;
        Ok(map.0)
    }

    fn prepare(&mut self, launches: Vec<Launch>, waits_for: Vec<Vec<usize>>) -> Result<LaunchList> {
        ensure!(launches.len() == waits_for.len(), "each launch needs its list of launches to wait for");
        let stream = self.bound_stream()?;
        let mut collectives = Captured::new(self.communicator.as_deref(), &launches, stream)?;
        let mut graph = Graph { template: collectives.graph, executable: null_mut() };
        let mut nodes = Vec::with_capacity(launches.len());
        ensure!(
            waits_for.iter().enumerate().all(|(index, earlier)| earlier.iter().all(|&other| other < index)),
            "a launch waits for a later one"
        );
        // A kernel that starts early holds its multiprocessors while it waits, so side branches do not.
        let chains = order::chains(&waits_for);
        for ((launch, mut earlier), follows) in launches.iter().zip(waits_for).zip(chains) {
            // The driver refuses an edge that is given twice.
            earlier.sort_unstable();
            earlier.dedup();
            let is_kernel = |launch: &Launch| launch.reductions.is_empty();
            let mut add = || {
                if !is_kernel(launch) {
                    return collectives.connect(&earlier.iter().map(|&index| nodes[index]).collect::<Vec<_>>());
                }
                let node = self.add_node(graph.template, launch)?;
                // In the PTX for compute_80, which a driver is free to choose, `await_earlier_kernels` is empty.
                let awaits = self.starts_kernels_early && self.functions[&launch.kernel].ptx_version()? >= 90;
                for &index in &earlier {
                    let early = awaits && follows == Some(index) && is_kernel(&launches[index]);
                    graph.connect(nodes[index], node, early)?;
                }
                Ok(node)
            };
            nodes.push(add().with_context(|| format!("cannot launch {launch}"))?);
        }
        // SAFETY: both handles are alive. The upload spares the first run that work.
        unsafe {
            graph.executable = result::graph::instantiate(graph.template, sys::CUgraphInstantiate_flags(0))?;
            result::graph::upload(graph.executable, stream)?;
        }
        self.lists.push(Some(Prepared { launches, graph }));
        Ok(LaunchList(self.lists.len() - 1))
    }

    fn release(&mut self, list: LaunchList) -> Result<()> {
        self.list(list)?;
        self.bound_stream()?;
        self.lists[list.0] = None; // the driver lets a running graph finish
        Ok(())
    }

    fn run(&mut self, list: LaunchList) -> Result<()> {
        // SAFETY: both handles are alive. What the kernels touch is device memory, and the plan's concern.
        unsafe { result::graph::launch(self.list(list)?.graph.executable, self.bound_stream()?) }
            .context("the GPU failed")
    }

    fn run_timed(&mut self, list: LaunchList) -> Result<Vec<f32>> {
        let (stream, launches) = (self.bound_stream()?, &self.list(list)?.launches);
        ensure!(launches.iter().all(|launch| launch.reductions.is_empty()), "all-reduces cannot be timed one by one");
        let events = (0..=launches.len()).map(|_| self.context.new_event(Some(CUevent_flags::CU_EVENT_DEFAULT)));
        let events = events.collect::<Result<Vec<_>, _>>()?;
        events[0].record(&self.stream)?;
        let _step = ProfilerRange::new("step");
        for (launch, finished) in launches.iter().zip(&events[1..]) {
            let _layer = ProfilerRange::new(&launch.label);
            // SAFETY: the driver copies the parameters during the call.
            self.with_parameters(launch, |p| unsafe {
                let [x, y, z] = launch.grid;
                sys::cuLaunchKernel(
                    p.func,
                    x,
                    y,
                    z,
                    p.blockDimX,
                    1,
                    1,
                    p.sharedMemBytes,
                    stream,
                    p.kernelParams,
                    p.extra,
                )
            })
            .with_context(|| format!("cannot launch {launch}"))?;
            finished.record(&self.stream)?;
        }
        self.synchronize()?;
        events.windows(2).map(|pair| Ok(pair[0].elapsed_ms(&pair[1])?)).collect()
    }

    fn synchronize(&mut self) -> Result<()> {
        self.stream.synchronize().context("the GPU failed")
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        // After a kernel's fault every call fails, and the memory goes with the process.
        let _ = self.synchronize();
        self.lists.clear();
        while let Some(&block) = self.blocks.last()
            && self.free(block).is_ok()
        {}
    }
}

struct Prepared {
    launches: Vec<Launch>,
    graph: Graph,
}

struct Graph {
    template: sys::CUgraph,
    executable: sys::CUgraphExec,
}

impl Graph {
    /// With `early`, the kernel `to` starts once all blocks of `from` have, and must itself wait for their results.
    fn connect(&self, from: sys::CUgraphNode, to: sys::CUgraphNode, early: bool) -> Result<()> {
        /// `CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC` and `CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC`.
        const EARLY: sys::CUgraphEdgeData =
            sys::CUgraphEdgeData { from_port: 1, to_port: 0, type_: 1, reserved: [0; 5] };
        // SAFETY: the graph and its nodes are alive.
        let status = unsafe {
            if early {
                sys::cuGraphAddDependencies_v2(self.template, &from, &to, &EARLY, 1)
            } else {
                sys::cuGraphAddDependencies(self.template, &from, &to, 1)
            }
        };
        Ok(status.result()?)
    }
}

// SAFETY: the driver's graphs may be used from any one thread at a time.
unsafe impl Send for Graph {}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: each handle is null or alive, and is not used again.
        unsafe {
            if !self.executable.is_null() {
                let _ = result::graph::exec_destroy(self.executable);
            }
            if !self.template.is_null() {
                let _ = result::graph::destroy(self.template);
            }
        }
    }
}
