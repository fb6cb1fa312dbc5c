//! A strict GPU emulator: it runs the real `cuda/*.cu`, compiled for the host, behind the launch interface.
//!
//! docs/testing.md lists what it catches. A device address is a host address.

mod compile;
mod limits;
mod runtime;
mod tests;

use std::collections::BTreeSet;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use d2hu::backend::cuda::gpu::{Chip, Gpu, Launch, LaunchList, TensorMapSpec};
use memmap2::MmapMut;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use runtime::Kernels;

const MEMORY_BYTES: u64 = 8 << 30;

/// The product's kernels.
pub static KERNELS: LazyLock<Kernels> = LazyLock::new(|| compiled("cuda"));

fn compiled(folder: &str) -> Kernels {
    Kernels::compile(&compile::project_path(folder)).unwrap_or_else(|error| panic!("{error:#}"))
}

/// Which tensor-core instructions a chip has.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Path {
    Hopper,
    /// With the 99 KB of shared memory of an RTX card.
    Sm80,
}

pub struct Emulator {
    kernels: &'static Kernels,
    chip: Chip,
    random: ChaCha8Rng,
    blocks: Vec<Block>,
    lists: Vec<Option<Prepared>>,
    prepared_kernels: Arc<Mutex<BTreeSet<String>>>,
}

struct Block {
    memory: MmapMut,
    bytes: u64,
}

impl Block {
    fn address(&self) -> u64 {
        self.memory.as_ptr() as u64
    }
}

struct Prepared {
    launches: Vec<Launch>,
    waits_for: Vec<Vec<usize>>,
}

impl Emulator {
    /// The seed sets the order of launches, blocks, warps and lanes, and the number of multiprocessors.
    pub fn new(path: Path, seed: u64) -> Self {
        Self::with_kernels(&KERNELS, path, seed)
    }

    fn with_kernels(kernels: &'static Kernels, path: Path, seed: u64) -> Self {
        let chip = Chip {
            name: format!("emulated {path:?}"),
            has_wgmma: path == Path::Hopper,
            // With few of them, a persistent block takes several tiles even of a small tensor.
            multiprocessors: [1, 3, 132][(seed % 3) as usize],
            shared_bytes: if path == Path::Hopper { 227 << 10 } else { 99 << 10 },
        };
        Self {
            kernels,
            chip,
            random: ChaCha8Rng::seed_from_u64(seed),
            blocks: vec![],
            lists: vec![],
            prepared_kernels: Arc::default(),
        }
    }

    /// Adds to `names` the kernel of every launch that is prepared from now on.
    pub fn noting_kernels_in(self, names: &Arc<Mutex<BTreeSet<String>>>) -> Self {
        Self { prepared_kernels: names.clone(), ..self }
    }

    fn bytes_at(&mut self, address: u64, bytes: u64) -> Result<&mut [u8]> {
        let holds = |block: &&mut Block| address >= block.address() && address + bytes <= block.address() + block.bytes;
        let block = self.blocks.iter_mut().find(holds);
        let block = block.with_context(|| format!("{bytes} bytes at {address:#x} are outside every allocation"))?;
        let offset = (address - block.address()) as usize;
        Ok(&mut block.memory[offset..][..bytes as usize])
    }

    fn list(&self, list: LaunchList) -> Result<&Prepared> {
        self.lists.get(list.0).and_then(Option::as_ref).context("the launch list was released")
    }

    fn launch(&mut self, list: LaunchList, index: usize) -> Result<()> {
        let launch = self.list(list)?.launches[index].clone();
        let mut run = || {
            for range in launch.reads.iter().chain(&launch.writes).filter(|range| !range.is_empty()) {
                self.bytes_at(range.start, range.end - range.start)?;
            }
            // SAFETY: `prepare` checked the launch, and its ranges lie in blocks that `self` owns.
            unsafe { self.kernels.run(&launch, &self.chip, self.random.random()) }
        };
        run().with_context(|| launch.to_string())
    }
}

impl Gpu for Emulator {
    fn chip(&self) -> &Chip {
        &self.chip
    }

    fn free_bytes(&self) -> Result<u64> {
        Ok(MEMORY_BYTES - self.blocks.iter().map(|block| block.bytes).sum::<u64>())
    }

    fn allocate(&mut self, bytes: u64) -> Result<u64> {
        ensure!(bytes <= self.free_bytes()?, "cannot allocate {} MiB on the {}", bytes >> 20, self.chip.name);
        // The spare bytes keep two blocks from touching.
        let block = Block { memory: MmapMut::map_anon(bytes as usize + 256)?, bytes };
        Ok(self.blocks.push_mut(block).address())
    }

    fn free(&mut self, address: u64) -> Result<()> {
        let index = self.blocks.iter().position(|block| block.address() == address);
        self.blocks.swap_remove(index.context("no block has this address")?);
        Ok(())
    }

    fn write(&mut self, address: u64, bytes: &[u8]) -> Result<()> {
        self.bytes_at(address, bytes.len() as u64)?.copy_from_slice(bytes);
        Ok(())
    }

    fn read(&mut self, address: u64, bytes: &mut [u8]) -> Result<()> {
        bytes.copy_from_slice(self.bytes_at(address, bytes.len() as u64)?);
        Ok(())
    }

    /// In the form of `Tensor` in runtime/copies.cpp.
    fn encode(&self, spec: &TensorMapSpec) -> Result<[u8; 128]> {
        use bytemuck::bytes_of;
        limits::check_tensor_map(spec, &self.chip).with_context(|| format!("cannot encode {spec:?}"))?;
        let (dims, strides) = (bytes_of(&spec.dims), bytes_of(&spec.strides));
        let (box_dims, steps) = (bytes_of(&spec.box_dims), bytes_of(&spec.element_strides));
        Ok([b"tnsormap", bytes_of(&spec.address), dims, strides, box_dims, steps].concat()[..].try_into()?)
    }

    fn prepare(&mut self, launches: Vec<Launch>, waits_for: Vec<Vec<usize>>) -> Result<LaunchList> {
        for launch in &launches {
            let kernel = self.kernels.entry(&launch.kernel);
            kernel
                .and_then(|kernel| limits::check_launch(launch, kernel, &self.chip))
                .with_context(|| launch.to_string())?;
        }
        limits::check_edges(&launches, &waits_for)?;
        self.prepared_kernels.lock().unwrap().extend(launches.iter().map(|launch| launch.kernel.clone()));
        self.lists.push(Some(Prepared { launches, waits_for }));
        Ok(LaunchList(self.lists.len() - 1))
    }

    fn release(&mut self, list: LaunchList) -> Result<()> {
        self.list(list)?;
        self.lists[list.0] = None;
        Ok(())
    }

    /// Takes a random order among those that the edges allow.
    fn run(&mut self, list: LaunchList) -> Result<()> {
        let waits_for = &self.list(list)?.waits_for;
        let mut missing: Vec<_> = waits_for.iter().map(Vec::len).collect();
        let mut followers = vec![vec![]; missing.len()];
        for (index, earlier) in waits_for.iter().enumerate() {
            earlier.iter().for_each(|&earlier| followers[earlier].push(index));
        }
        let mut ready: Vec<_> = (0..missing.len()).filter(|&index| missing[index] == 0).collect();
        while !ready.is_empty() {
            let index = ready.swap_remove(self.random.random_range(0..ready.len()));
            self.launch(list, index)?;
            for &follower in &followers[index] {
                missing[follower] -= 1;
                if missing[follower] == 0 {
                    ready.push(follower);
                }
            }
        }
        Ok(())
    }

    /// The times are the host's.
    fn run_timed(&mut self, list: LaunchList) -> Result<Vec<f32>> {
        let count = self.list(list)?.launches.len();
        let timed = |index| {
            let start = Instant::now();
            self.launch(list, index).map(|()| start.elapsed().as_secs_f32() * 1e3)
        };
        (0..count).map(timed).collect()
    }

    fn synchronize(&mut self) -> Result<()> {
        Ok(())
    }
}
