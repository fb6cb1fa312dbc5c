//! The CPU's convolutions against their definition, on shapes that fill no band, quad, slab or group of rows.

use d2hu::backend::call::{Conv, ConvGradient};
use d2hu::backend::cpu::{Cpu, Float};
use d2hu::backend::{Backend, Call, Geometry, LANES, Layout, Shape, View};
use d2hu::engine::plan::{Lifetime, Program};
use rayon::ThreadPoolBuilder;

use crate::{assert_close, generate};

/// The input, the output's channels, how many kernels the samples have, and their footprint.
const CASES: [(Shape, usize, usize, Geometry); 15] = [
    (Shape::new(5, 9, 8, 8), 40, 1, Geometry::same(3)),
    (Shape::new(3, 12, 9, 11), 13, 3, Geometry::same(3)),
    (Shape::new(2, 70, 31, 21), 5, 1, Geometry::same(3)),
    (Shape::new(1, 3, 10, 150), 100, 1, Geometry::same(3)),
    (Shape::new(7, 20, 4, 3), 33, 1, Geometry::same(7)),
    (Shape::new(7, 170, 5, 4), 70, 1, Geometry::same(1)),
    (Shape::new(3, 9, 13, 10), 9, 1, Geometry::halving(3, 1)),
    (Shape::new(2, 9, 46, 50), 17, 2, Geometry::halving(4, 1)),
    (Shape::new(3, 9, 9, 12), 9, 1, Geometry::dilated(3, 10)),
    (Shape::volume(3, 9, [5, 9, 8]), 20, 3, Geometry::same(3).in_3d(true)),
    (Shape::volume(4, 20, [3, 2, 5]), 9, 1, Geometry::same(3).in_3d(true)),
    (Shape::volume(2, 3, [1, 4, 4]), 9, 2, Geometry::same(3).in_3d(true)),
    (Shape::volume(2, 9, [6, 6, 10]), 17, 1, Geometry::halving(4, 1).in_3d(true)),
    (Shape::volume(2, 9, [3, 10, 9]), 9, 2, Geometry::same(3)),
    (Shape::volume(2, 9, [3, 4, 6]), 9, 1, Geometry::halving(4, 1)),
];

/// A convolution's three tensors, which each of the three calls makes one of from the other two.
struct Case {
    program: Program,
    geometry: Geometry,
    views: [View; 3],
    values: [Vec<f64>; 3],
}

const X: usize = 0;
const WEIGHT: usize = 1;
const Y: usize = 2;

impl Case {
    fn new((x, c, kernels, geometry): (Shape, usize, usize, Geometry)) -> Self {
        let y = geometry.output(x, c, false);
        let weight = Shape::new(kernels, c, geometry.tap_count(), x.c);
        let mut program = Program::default();
        let views = [(Layout::Blocked, x), (Layout::Contiguous, weight), (Layout::Blocked, y)]
            .map(|(layout, shape)| program.buffer(layout, shape, Lifetime::Persistent));
        let values = views.map(|view| {
            let mut values = generate(&format!("{view:?}"), view.stored_len());
            for (index, value) in values.iter_mut().enumerate().filter(|_| view.layout == Layout::Blocked) {
                let channel = index % view.sample_len() / (LANES * view.shape.area()) * LANES + index % LANES;
                *value *= f64::from(channel < view.shape.c);
            }
            values
        });
        Self { program, geometry, views, values }
    }

    /// The tensor `wanted`, one product at a time.
    fn by_definition(&self, wanted: usize) -> Vec<f64> {
        let ([x, weight, y], geometry) = (self.views, self.geometry);
        let (size, taps, [slices, rows, columns], [_, out_rows, _]) =
            (geometry.size, geometry.tap_count(), x.shape.sides(), y.shape.sides());
        let at = |view: View, n: usize, c: usize, pixel: usize| {
            n * view.sample_len() + (c / LANES * view.shape.area() + pixel) * LANES + c % LANES
        };
        let mut sums = vec![0.0; self.values[wanted].len()];
        for (pixel, tap) in (0..y.shape.area()).flat_map(|pixel| (0..taps).map(move |tap| (pixel, tap))) {
            let (row, column) = (pixel / y.shape.w, pixel % y.shape.w);
            let axes = [
                (geometry.depth(), row / out_rows, tap / size / size),
                (geometry, row % out_rows, tap / size % size),
                (geometry, column, tap % size),
            ];
            let [slice, row, column] =
                axes.map(|(axis, out, tap)| (out * axis.stride + tap * axis.dilation).wrapping_sub(axis.padding[0]));
            if slice >= slices || row >= rows || column >= columns {
                continue;
            }
            for (n, out) in (0..y.shape.n).flat_map(|n| (0..y.shape.c).map(move |out| (n, out))) {
                let line = ((n % weight.shape.n * y.shape.c + out) * taps + tap) * x.shape.c;
                for input in 0..x.shape.c {
                    let places =
                        [at(x, n, input, (slice * rows + row) * columns + column), line + input, at(y, n, out, pixel)];
                    let [a, b] = [1, 2].map(|step| (wanted + step) % 3).map(|other| self.values[other][places[other]]);
                    sums[places[wanted]] += a * b;
                }
            }
        }
        sums
    }

    fn on_cpu<T: Float>(&self, wanted: usize) -> Vec<f64> {
        let ([x, weight, y], geometry, mut program) = (self.views, self.geometry, self.program.clone());
        let call: Call = match wanted {
            X => Conv::plain([y, weight, x], geometry, true).into(),
            Y => Conv::plain([x, weight, y], geometry, false).into(),
            _ => ConvGradient { x, dy: y, d_weight: weight, experts: None, geometry }.into(),
        };
        program.push(call, "convolution");
        let cpu: &mut dyn Backend = &mut Cpu::<T>::default();
        let plan = program.place(cpu);
        cpu.allocate(plan.bytes).unwrap();
        self.views
            .iter()
            .zip(&self.values)
            .for_each(|(&view, values)| cpu.store(&plan.placement, view, values).unwrap());
        let loaded = cpu.load(&plan).unwrap();
        cpu.run(loaded).unwrap();
        cpu.fetch(&plan.placement, self.views[wanted]).unwrap()
    }
}

#[test]
fn both_floats_give_the_definition_on_any_number_of_threads() {
    let pools = [1, 7].map(|threads| ThreadPoolBuilder::new().num_threads(threads).build().unwrap());
    for (case, wanted) in CASES.into_iter().flat_map(|case| [X, WEIGHT, Y].map(|wanted| (case, wanted))) {
        let (name, case) = (format!("tensor {wanted} of {case:?}"), Case::new(case));
        let expected = case.by_definition(wanted);
        let [one, many] = pools.each_ref().map(|pool| pool.install(|| case.on_cpu::<f32>(wanted)));
        assert!(one == many, "{name} depends on the threads");
        assert_close(&name, &one, &expected, 2e-6);
        assert_close(&name, &case.on_cpu::<f64>(wanted), &expected, 1e-14);
    }
}

/// Winograd mixes rows before it multiplies, so each row of a group has a way of its own to the results.
#[test]
fn what_is_not_finite_reaches_every_result_that_it_is_a_factor_of() {
    for (poison, wanted) in
        [f64::NAN, f64::INFINITY].into_iter().flat_map(|poison| [X, WEIGHT, Y].map(|wanted| (poison, wanted)))
    {
        for (other, row) in [1, 2].into_iter().flat_map(|step| (0..9).map(move |row| ((wanted + step) % 3, row))) {
            let mut case = Case::new(CASES[1]);
            let Shape { w, .. } = case.views[other].shape;
            case.values[other][row * w * if other == WEIGHT { 1 } else { LANES }] = poison;
            let (expected, found) = (case.by_definition(wanted), case.on_cpu::<f32>(wanted));
            assert!(expected.iter().any(|value| !value.is_finite()));
            let kept = expected.iter().zip(found).all(|(expected, found)| expected.is_finite() || !found.is_finite());
            assert!(kept, "{poison} in row {row} of tensor {other} is lost in tensor {wanted}");
        }
    }
}
