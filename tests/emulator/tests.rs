//! The emulator's own tests, on the kernels in samples/.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use anyhow::Result;
use bytemuck::{bytes_of, cast_slice, cast_slice_mut};
use d2hu::backend::cuda::gpu::{Gpu, Launch, TensorMapSpec};
use half::bf16;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::{Emulator, Kernels, Path, compiled};

static SAMPLES: LazyLock<Kernels> = LazyLock::new(|| compiled("tests/emulator/samples"));

/// An emulator with one input and one output, and a launch to adjust.
struct Bench {
    gpu: Emulator,
    launch: Launch,
}

impl Bench {
    fn new(kernel: &str, input: &[u32], output_words: usize, values: &[i32], seed: u64) -> Self {
        let mut gpu = Emulator::with_kernels(&SAMPLES, Path::Hopper, seed);
        // Both lie well inside one allocation, as in the arena.
        let from = gpu.allocate(1 << 20).unwrap() + 256;
        let to = from + (1 << 19);
        gpu.write(from, cast_slice(input)).unwrap();
        let mut args = [&[0; 128], bytes_of(&from), bytes_of(&to), cast_slice(values)].concat();
        args.resize(192, 0);
        let launch = Launch {
            kernel: kernel.into(),
            grid: [1; 3],
            threads: 128,
            shared_bytes: 4096,
            args,
            reads: std::iter::once(from..from + 4 * input.len() as u64).collect(),
            writes: std::iter::once(to..to + 4 * output_words as u64).collect(),
            label: "a label".into(),
            ..Launch::default()
        };
        Self { gpu, launch }
    }

    fn with(mut self, adjust: impl FnOnce(&mut Launch)) -> Self {
        adjust(&mut self.launch);
        self
    }

    fn run(self) -> Result<Vec<u32>> {
        let launch = self.launch.clone();
        self.run_graph(vec![launch], vec![vec![]])
    }

    fn run_graph(mut self, launches: Vec<Launch>, waits_for: Vec<Vec<usize>>) -> Result<Vec<u32>> {
        let list = self.gpu.prepare(launches, waits_for)?;
        self.gpu.run(list)?;
        let range = &self.launch.writes[0];
        let mut output = vec![0; (range.end - range.start) as usize / 4];
        self.gpu.read(range.start, cast_slice_mut(&mut output))?;
        Ok(output)
    }
}

fn words() -> Vec<u32> {
    (1..=128).collect()
}

fn copier(kernel: &str, fault: bool, seed: u64) -> Bench {
    Bench::new(kernel, &words(), 128, &[fault.into()], seed)
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: Result<T>, words: &[&str]) {
    let message = format!("{:#}", result.expect_err(&words.join(": ")));
    assert!(words.iter().all(|word| message.contains(word)), "{message:?} lacks one of {words:?}");
}

#[test]
fn faults_are_errors_that_name_the_kernel() {
    for (kernel, message) in [
        ("writes_past_output", "thread 127: writes 4 bytes"),
        ("writes_past_output", "at faults.cu:8"),
        ("writes_input", "outside what the launch declares"),
        ("reads_before_input", "thread 0: reads 4 bytes"),
        ("misaligns_vector", "not aligned for its type"),
        ("overruns_dynamic_shared", "outside its 4096 bytes of dynamic shared memory"),
        ("overruns_static_shared", "index is out of bounds"),
        ("divides_by_zero", "divided by zero"),
        ("overflows_index", "overflows"),
        ("splits_block_barrier", "the block diverged"),
        ("multiplies_with_half_a_warp", "mma needs all 32 lanes"),
        ("misaligns_ldmatrix", "not aligned to 16 bytes"),
        ("copies_past_input", "reads 16 bytes"),
        ("expects_too_much", "deadlock: 128 threads wait forever, this one in barrier_wait"),
        ("expects_too_little", "16 bytes more were copied"),
        ("lacks_fence_after_init", "no async_proxy_fence followed barrier_init"),
        ("abandons_copy", "was in flight"),
        ("lacks_fence_before_wgmma", "with no async_proxy_fence"),
        ("lacks_wgmma_begin", "no wgmma_begin"),
        ("splits_warpgroup", "did not issue the same wgmmas"),
        ("multiplies_past_shared", "outside its 4096 bytes"),
    ] {
        for seed in 0..4 {
            assert_fails(copier(kernel, true, seed).run(), &[kernel, "a label", message]);
            assert_eq!(copier(kernel, false, seed).run().unwrap(), words(), "{kernel}");
        }
    }
}

#[test]
fn races_give_wrong_values_at_every_seed() {
    for kernel in [
        "reads_fresh_static_shared",
        "lacks_block_barrier",
        "lacks_warp_barrier",
        "overwrites_too_soon",
        "shuffles_from_returned_lane",
        "waits_for_too_few_copies",
        "reads_before_barrier",
        "refills_too_soon",
        "reads_accumulator_too_soon",
        "rewrites_operand_in_flight",
    ] {
        for seed in 0..8 {
            // The sound run comes first, and leaves the right values behind in shared memory.
            assert_eq!(copier(kernel, false, seed).run().unwrap(), words(), "{kernel}");
            assert_ne!(copier(kernel, true, seed).run().unwrap(), words(), "{kernel}");
        }
    }
}

#[test]
fn launches_past_the_hardware_limits_are_refused() {
    let refuses = |kernel, adjust: fn(&mut Launch), message| {
        assert_fails(copier(kernel, false, 0).with(adjust).run(), &[kernel, message]);
    };
    refuses("missing", |_| {}, "no such kernel");
    refuses("has_bound", |launch| launch.args.truncate(188), "188 bytes of arguments, and its struct has 192");
    refuses("has_bound", |launch| launch.grid[0] = 0, "empty or too large");
    refuses("has_bound", |launch| launch.grid[1] = 65536, "empty or too large");
    refuses("has_bound", |launch| launch.threads = 513, "its bound, 512");
    refuses("writes_input", |launch| launch.threads = 257, "its bound, 256");
    refuses("has_bound", |launch| launch.shared_bytes = (227 << 10) + 1, "exceed the chip's");
    refuses("overruns_static_shared", |launch| launch.shared_bytes = (227 << 10) - 511, "exceed the chip's");
    refuses("has_bound", |launch| launch.reads[0].end += 1 << 20, "outside every allocation");
    copier("overruns_static_shared", false, 0).with(|launch| launch.shared_bytes = (227 << 10) - 512).run().unwrap();

    let mut bench = copier("abandons_copy", false, 0);
    bench.gpu.chip = Emulator::with_kernels(&SAMPLES, Path::Sm80, 0).chip;
    assert_fails(bench.run(), &["needs Hopper"]);
}

#[test]
fn the_seed_shuffles_blocks() {
    let order =
        |seed| Bench::new("note_order", &[], 4, &[], seed).with(|l| (l.grid[0], l.threads) = (3, 1)).run().unwrap();
    assert_eq!((0..50).map(order).collect::<BTreeSet<_>>().len(), 6);
    assert_eq!(order(7), order(7));
}

#[test]
fn launches_that_share_bytes_need_an_edge() {
    let run = |waits_for| {
        let bench = Bench::new("note_order", &[], 4, &[], 0).with(|launch| launch.threads = 1);
        let mut launches = vec![bench.launch.clone(); 3];
        launches.iter_mut().zip(7..).for_each(|(launch, value)| launch.args[144] = value);
        bench.run_graph(launches, waits_for)
    };
    assert_eq!(run(vec![vec![], vec![0], vec![1]]).unwrap(), [3, 7, 8, 9]);
    assert_fails(run(vec![vec![], vec![0], vec![0]]), &["does not wait for"]);
}

#[test]
fn pack_bf16_rounds_as_the_half_crate_does() {
    let values = [1.0, -2.5, 1.003_906_3, 1.011_718_8, 1.003_907, f32::MAX, 1e-40, -0.0];
    let bench = Bench::new("round_pairs", cast_slice(&values), 4, &[], 0).with(|launch| launch.threads = 4);
    assert_eq!(bench.run().unwrap(), cast_slice::<_, u32>(&values.map(bf16::from_f32)));
}

fn small_integers(random: &mut ChaCha8Rng, count: usize) -> Vec<f32> {
    (0..count).map(|_| random.random_range(-8..8) as f32).collect()
}

fn packed(values: &[f32]) -> Vec<u32> {
    bytemuck::pod_collect_to_vec(&values.iter().map(|&value| bf16::from_f32(value)).collect::<Vec<_>>())
}

/// The PTX manual's fragments for m16n8k16, in the form that CUTLASS gives them: each bit of the lane and of the
/// value's index has a stride in the column-major matrix.
#[test]
fn mma_follows_the_manuals_fragments() {
    let place = |lane: usize, lane_stride: usize, value: usize, value_strides: &[usize]| {
        let within: usize = value_strides.iter().enumerate().map(|(bit, stride)| (value >> bit & 1) * stride).sum();
        lane % 4 * lane_stride + lane / 4 + within
    };
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let (a, b) = (small_integers(&mut random, 256), small_integers(&mut random, 128));
    let mut fragments = vec![];
    for lane in 0..32 {
        fragments.extend((0..8).map(|value| a[place(lane, 32, value, &[16, 8, 128])]));
        fragments.extend((0..4).map(|value| b[place(lane, 16, value, &[8, 64])]));
    }
    let bench = Bench::new("mma_fragments", &packed(&fragments), 128, &[], 0).with(|launch| launch.threads = 32);
    for (index, found) in bench.run().unwrap().into_iter().enumerate() {
        let at = place(index / 4, 32, index % 4, &[16, 8]);
        let product: f32 = (0..16).map(|k| a[at % 16 + 16 * k] * b[at / 16 + 8 * k]).sum();
        assert_eq!(f32::from_bits(found), 100.0 * (index % 4 + 1) as f32 + product);
    }
}

/// The manual: lanes 8i to 8i + 7 name the rows of matrix i, and four consecutive lanes get one row.
#[test]
fn ldmatrix_follows_the_manuals_fragments() {
    let elements: Vec<u16> = (0..256).collect();
    let bench = Bench::new("ldmatrix_fragments", &bytemuck::pod_collect_to_vec(&elements), 192, &[], 0);
    let output = bench.with(|launch| launch.threads = 32).run().unwrap();
    let lanes: &[[[u16; 2]; 6]] = cast_slice(&output);
    for (matrix, row, column) in (0..256).map(|i| (i / 64, i / 8 % 8, i % 8)) {
        let element = elements[(31 - 8 * matrix - row) * 8 + column];
        assert_eq!(lanes[4 * row + column / 2][matrix][column % 2], element);
        if matrix < 2 {
            assert_eq!(lanes[4 * column + row / 2][4 + matrix][row % 2], element);
        }
    }
}

/// These address and accumulator rules were measured on an H100, on descriptors drawn from the same ranges.
#[test]
fn wgmma_follows_the_measured_rules() {
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let tile = small_integers(&mut random, 20_000);
    for case in 0..100 {
        let mn_major = case % 2;
        let fields = [500, 400, 200, 500, 400, 200].map(|most| 16 * random.random_range(0..most));
        let element = |operand: usize, mn: i32, k: i32| {
            let [start, k_stride, mn_stride] = fields.as_chunks().0[operand];
            let inner = if mn_major == 1 { k % 8 * 16 + mn % 8 * 2 } else { mn % 8 * 16 + k % 8 * 2 };
            tile[(start + mn / 8 * mn_stride + k / 8 * k_stride + inner) as usize / 2]
        };
        let bench = Bench::new("wgmma_rules", &packed(&tile), 2048, &[&fields[..], &[mn_major]].concat(), case as u64);
        for (index, found) in (0..).zip(bench.with(|launch| launch.shared_bytes = 40_000).run().unwrap()) {
            let (warp, lane, i) = (index / 512, index / 16 % 32, index % 16);
            let (m, n) = (warp * 16 + lane / 4 + i / 2 % 2 * 8, i / 4 * 8 + lane % 4 * 2 + i % 2);
            assert_eq!(f32::from_bits(found), (0..16).map(|k| element(0, m, k) * element(1, n, k)).sum::<f32>());
        }
    }
}

/// Two planes of 3x3 pixels, a pixel being four equal words: 1 to 9, then 10 to 18. Returns one word per pixel.
fn tma(corner: [i32; 5], pixels: usize, adjust: impl FnOnce(&mut TensorMapSpec)) -> Result<Vec<u32>> {
    let input: Vec<u32> = (0..72).map(|word| word / 4 + 1).collect();
    let mut bench = Bench::new("tma_box", &input, 4 * pixels, &[&corner[..], &[16 * pixels as i32]].concat(), 0);
    let mut spec = TensorMapSpec {
        address: bench.launch.reads[0].start,
        dims: [4, 3, 3, 2, 1],
        strides: [16, 48, 144, 288],
        box_dims: [4, 2, 2, 1, 1],
        element_strides: [1; 5],
    };
    adjust(&mut spec);
    bench.launch.args[..128].copy_from_slice(&bench.gpu.encode(&spec)?);
    Ok(bench.run()?.into_iter().step_by(4).collect())
}

#[test]
fn tma_cuts_boxes_and_fills_with_zeros() -> Result<()> {
    assert_eq!(tma([0, 1, 1, 1, 0], 4, |_| {})?, [14, 15, 17, 18]);
    assert_eq!(tma([0, -1, 2, 0, 0], 4, |_| {})?, [0, 7, 0, 0]);
    assert_eq!(tma([0, 0, 0, 2, 0], 4, |_| {})?, [0; 4]);
    assert_eq!(tma([0; 5], 4, |spec| spec.strides = [48, 16, 144, 288])?, [1, 4, 2, 5]);
    let every_other =
        |spec: &mut TensorMapSpec| (spec.box_dims, spec.element_strides) = ([4, 3, 4, 1, 1], [1, 2, 2, 1, 1]);
    assert_eq!(tma([0; 5], 4, every_other)?, [1, 3, 7, 9]);
    assert_eq!(tma([0, -1, -1, 0, 0], 4, every_other)?, [0, 0, 0, 5]);
    // The form measured on an H100: a row of pixels is axis 0, and the halo is the zero fill.
    let halo = |spec: &mut TensorMapSpec| {
        (spec.dims, spec.strides, spec.box_dims) = ([12, 3, 2, 1, 1], [48, 144, 288, 288], [20, 2, 1, 1, 1]);
    };
    assert_eq!(tma([-4, -1, 1, 0, 0], 10, halo)?, [0, 0, 0, 0, 0, 0, 10, 11, 12, 0]);
    assert_fails(tma([-2, -1, 1, 0, 0], 10, halo), &["not aligned to 16 bytes"]);
    assert_fails(tma([0, 0, 0, 2, 0], 4, |spec| spec.dims[3] = 3), &["outside what the launch declares"]);
    Ok(())
}

#[test]
fn tensor_maps_that_the_driver_refuses_are_refused() {
    let refuses = |adjust: fn(&mut TensorMapSpec), message| assert_fails(tma([0; 5], 4, adjust), &[message]);
    refuses(|spec| spec.address += 8, "the address");
    refuses(|spec| spec.dims[4] = 0, "a dimension");
    refuses(|spec| spec.strides[1] = 40, "a stride");
    refuses(|spec| spec.box_dims[1] = 257, "a side of the box");
    refuses(|spec| spec.box_dims[0] = 2, "a row of the box");
    refuses(|spec| spec.box_dims = [256, 256, 1, 1, 1], "larger than shared memory");
    refuses(|spec| spec.element_strides[2] = 9, "an element stride");
    refuses(|spec| spec.element_strides[0] = 2, "axis 0");
    assert_fails(Bench::new("tma_box", &[], 4, &[], 0).run(), &["not one that was encoded"]);
}
