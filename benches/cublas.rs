//! Checks the GEMM-shaped kernels against cuBLAS's SGEMM, and times them beside it. It needs a GPU and libcublas.
//!
//!     cargo bench --features cublas --bench cublas

use std::ptr::null_mut;
use std::time::Instant;

use cublas_sys::{cublasCreate_v2, cublasOperation_t, cublasSgemm_v2, cublasStatus_t};
use cudarc::driver::{CudaContext, DevicePtr};
use d2hu::backend::call::{Conv, ConvGradient, Matmul};
use d2hu::backend::{Call, Device, DeviceChoice, Geometry, LANES, Layout, Shape, View};
use d2hu::engine::plan::{Lifetime, Program};

const RUNS: usize = 20;

/// A row-major matrix of small whole numbers, whose products bf16 inputs and fp32 sums get exactly.
fn matrix(rows: usize, columns: usize, salt: usize) -> Vec<f32> {
    (0..rows * columns).map(|index| (((index + salt).wrapping_mul(2_654_435_761) >> 13) % 5) as f32 - 2.0).collect()
}

/// Where element `index` of a view, read as a row-major matrix, is stored. A feature map's rows are its channels.
fn stored_at(view: View, index: usize) -> usize {
    let (channel, pixel) = (index / view.shape.area(), index % view.shape.area());
    if view.layout == Layout::Blocked {
        (channel / LANES * view.shape.area() + pixel) * LANES + channel % LANES
    } else {
        index
    }
}

/// `a · b`, or `a · bᵀ`, and its milliseconds.
fn by_cublas([m, n, k]: [usize; 3], a: &[f32], b: &[f32], transposed: bool) -> (Vec<f32>, f64) {
    let context = CudaContext::new(0).unwrap();
    let stream = context.default_stream();
    let buffers = [a, b, &vec![0.0; m * n]].map(|values| stream.clone_htod(values).unwrap());
    let [a, b, out] = buffers.each_ref().map(|buffer| buffer.device_ptr(&stream).0 as *mut f32);
    let ([m, n, k], mut handle) = ([m, n, k].map(|len| len as i32), null_mut());
    // SAFETY: it writes one handle.
    assert!(matches!(unsafe { cublasCreate_v2(&mut handle) }, cublasStatus_t::CUBLAS_STATUS_SUCCESS));
    let run = || {
        // cuBLAS is column-major, so it is asked for the transposed product.
        let (plain, flipped) = (cublasOperation_t::CUBLAS_OP_N, cublasOperation_t::CUBLAS_OP_T);
        let (operation, stride) = if transposed { (flipped, k) } else { (plain, n) };
        // SAFETY: the buffers hold matrices of these sizes, and live until the stream has been awaited.
        let status = unsafe { cublasSgemm_v2(handle, operation, plain, n, m, k, &1.0, b, stride, a, k, &0.0, out, n) };
        assert!(matches!(status, cublasStatus_t::CUBLAS_STATUS_SUCCESS));
    };
    run();
    stream.synchronize().unwrap();
    let started = Instant::now();
    (0..RUNS).for_each(|_| run());
    stream.synchronize().unwrap();
    let ms = 1e3 * started.elapsed().as_secs_f64() / RUNS as f64;
    (stream.clone_dtoh(&buffers[2]).unwrap(), ms)
}

/// Compares the call that `make` builds from the views of `a`, `b` and the product, which `views` describes.
fn compare(
    device: &Device,
    size @ [m, n, k]: [usize; 3],
    transposed: bool,
    views: [(Layout, Shape); 3],
    make: fn([View; 3]) -> Call,
) {
    let (mut program, mut backend) = (Program::default(), device.backend().unwrap());
    let views = views.map(|(layout, shape)| program.buffer(layout, shape, Lifetime::Persistent));
    program.push(make(views), "product");
    let (plan, factors) = (program.place(&*backend), [matrix(m, k, 0), matrix(k, n, 7)]);
    backend.allocate(plan.bytes).unwrap();
    for (view, values) in views.into_iter().zip(&factors) {
        let mut stored = vec![0.0; values.len()];
        values.iter().enumerate().for_each(|(index, &value)| stored[stored_at(view, index)] = value);
        backend.store(&plan.placement, view, &stored).unwrap();
    }
    let loaded = backend.load(&plan).unwrap();
    let ms = (0..RUNS).map(|_| backend.run_timed(loaded).unwrap()[0]).fold(f64::INFINITY, f64::min);
    let (found, (wanted, cublas_ms)) = (
        backend.fetch::<f32>(&plan.placement, views[2]).unwrap(),
        by_cublas(size, &factors[0], &factors[1], transposed),
    );

    let name = make(views).name();
    for (index, &wanted) in wanted.iter().enumerate() {
        let rounded = if views[2].layout == Layout::Blocked { half::bf16::from_f32(wanted).to_f32() } else { wanted };
        assert_eq!(found[stored_at(views[2], index)], rounded, "{name} {size:?} at {index}");
    }
    println!("{name:<13}{m:>6}{n:>8}{k:>8}{ms:>10.4}{cublas_ms:>10.4}{:>8.2}", cublas_ms / ms);
}

fn main() {
    let device = Device::open(DeviceChoice::Cuda(0)).unwrap();
    let map = |rows: usize, columns: usize| (Layout::Blocked, Shape::new(1, rows, columns / 64, 64));
    let dense = |rows: usize, columns: usize| (Layout::Contiguous, Shape::new(1, rows, 1, columns));
    println!("{:<13}{:>6}{:>8}{:>8}{:>10}{:>10}{:>8}", "call", "m", "n", "k", "ms", "SGEMM ms", "ratio");
    for [outputs, inputs, pixels] in [[32, 32, 1 << 20], [128, 256, 1 << 16], [512, 512, 1 << 14], [40, 240, 1 << 12]] {
        compare(
            &device,
            [outputs, pixels, inputs],
            false,
            [dense(outputs, inputs), map(inputs, pixels), map(outputs, pixels)],
            |[weight, x, out]| Conv::plain([x, weight, out], Geometry::same(1), false).into(),
        );
        compare(
            &device,
            [outputs, inputs, pixels],
            true,
            [map(outputs, pixels), map(inputs, pixels), dense(outputs, inputs)],
            |[dy, x, d_weight]| ConvGradient { x, dy, d_weight, experts: None, geometry: Geometry::same(1) }.into(),
        );
    }
    for size @ [m, n, k] in [[16, 256, 1024], [9216, 128, 128]] {
        compare(&device, size, false, [dense(m, k), dense(k, n), dense(m, n)], |[a, b, out]| {
            Matmul::plain(a.into(), b.into(), out).into()
        });
    }
}
