//! Times whole steps, and the heaviest call of each kernel family in them. A GPU gets the papers' sizes, and a
//! processor small ones.
//!
//!     cargo bench                  everything
//!     cargo bench -- d2hu/Conv     what matches

use std::collections::BTreeMap;
use std::time::Duration;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use d2hu::backend::{Augmentation, Device, DeviceChoice};
use d2hu::engine::{Model, Optimizer};
use d2hu::nets::{Architecture, BatchShape, D2huNet, DoubleUnetPlus, EfficientNet, NetworkSpec, Purpose};

const ADAM: Purpose = Purpose::Train(Optimizer::Adam { weight_decay: 1e-4 });
const MUON: Purpose = Purpose::Train(Optimizer::Muon { weight_decay: 1e-2 });

fn fed_model(device: &Device, network: NetworkSpec, shape: BatchShape, purpose: Purpose) -> Model {
    let mut model = network.blueprint(shape, purpose, device.backend().unwrap()).unwrap().build(0).unwrap();
    let pixels = shape.batch * shape.height * shape.width;
    let images: Vec<f32> = (0..network.channels * pixels).map(|index| (index as f32).sin()).collect();
    let labels: Vec<u8> = images[..pixels].iter().map(|&value| u8::from(value > 0.5)).collect();
    model.feed(&images, &labels, &vec![Augmentation::NONE; shape.batch]).unwrap();
    model
}

fn bench_network(
    criterion: &mut Criterion,
    device: &Device,
    name: &str,
    architecture: Architecture,
    [batch, side]: [usize; 2],
) {
    let (network, shape) = (
        NetworkSpec { channels: 3, classes: 1, architecture },
        BatchShape { batch, depth: 1, height: side, width: side },
    );
    let mut group = criterion.benchmark_group(name);
    group.sample_size(10).warm_up_time(Duration::from_millis(300)).measurement_time(Duration::from_secs(1));

    group.throughput(Throughput::Elements(batch as u64));
    for (name, purpose) in [("step", ADAM), ("step with Muon", MUON), ("inference", Purpose::Infer)] {
        let mut model = None;
        group.bench_function(name, |bencher| {
            let model = model.get_or_insert_with(|| fed_model(device, network, shape, purpose));
            bencher.iter(|| match purpose {
                Purpose::Infer => model.start_inference().and_then(|()| model.wait()).unwrap(),
                _ => model.start_step(3e-4).and_then(|()| model.finish_step()).map(drop).unwrap(),
            });
        });
    }

    let plan = network.blueprint(shape, ADAM, device.backend().unwrap()).unwrap().plan().clone();
    let mut steps: Vec<_> = plan.steps.iter().collect();
    steps.sort_by(|a, b| a.call.floor_seconds().total_cmp(&b.call.floor_seconds()));
    let heaviest: BTreeMap<_, _> = steps.into_iter().map(|step| (step.call.name(), step)).collect();
    let mut backend = device.backend().unwrap();
    backend.allocate(plan.bytes).unwrap();
    // Small normal numbers in either precision, and a true `finite` flag, so that no kernel takes a short cut.
    let filler = vec![0x3C; 1 << 24];
    for (family, step) in heaviest {
        for range in step.call.reads().into_iter().flat_map(|view| plan.placement.ranges(view)) {
            let write = |start: usize| backend.write(start, &filler[..filler.len().min(range.end - start)]);
            range.clone().step_by(filler.len()).try_for_each(write).unwrap();
        }
        let alone = backend.load(&plan.of(std::slice::from_ref(step))).unwrap();
        group.throughput(Throughput::Bytes(step.call.bytes(backend.precision()) as u64));
        group.bench_function(family, |bencher| {
            bencher.iter_custom(|runs| {
                (0..runs).map(|_| Duration::from_secs_f64(backend.run_timed(alone).unwrap()[0] / 1e3)).sum()
            });
        });
    }
}

fn networks(criterion: &mut Criterion) {
    let device = Device::open(DeviceChoice::Auto).unwrap();
    let (max_width, variant, [large, small]) =
        if device.is_gpu() { (512, 7, [[16, 512], [4, 256]]) } else { (32, 0, [[8, 64]; 2]) };
    let d2hu = D2huNet { max_width, ..D2huNet::default() };
    let unet = D2huNet { dml: false, shallow: false, msaf: false, ..d2hu };
    let double = DoubleUnetPlus::with(EfficientNet { variant, tensorflow: false });
    bench_network(criterion, &device, "d2hu", Architecture::D2hu(d2hu), large);
    bench_network(criterion, &device, "unet", Architecture::D2hu(unet), large);
    bench_network(criterion, &device, "double-unet-plus", Architecture::DoubleUnetPlus(double), small);
}

criterion_group!(benches, networks);
criterion_main!(benches);
