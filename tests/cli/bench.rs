use d2hu::backend::cuda::Cuda;
use d2hu::engine::Optimizer;
use d2hu::nets::{Architecture, BatchShape, D2huNet, NetworkSpec, Purpose};

use crate::sandbox::Sandbox;

#[test]
fn bench_reports_what_scripts_rely_on() {
    let sandbox = Sandbox::new();
    let bench = "bench --max-width 32 --size 64 --batch 2 --repeats 1 --device cpu --json";
    let (step, inference) =
        (sandbox.run_json(&format!("{bench} --kernels")), sandbox.run_json(&format!("{bench} --infer")));
    assert_eq!(step["parameters"], 2_803_822);
    assert!(
        step["ms"].as_f64().unwrap() > 0.0
            && step["calls"].as_array().unwrap().iter().any(|call| call["name"] == "Adam")
    );
    for key in ["peak_gib", "gflop", "kernels"] {
        assert!(step[key].as_f64() > inference[key].as_f64() && inference[key].as_f64() > Some(0.0), "{key}");
    }
}

#[test]
fn the_papers_step_is_planned_within_an_8_gb_card() {
    let plan = |bytes: u64| {
        let network = NetworkSpec { channels: 3, classes: 1, architecture: Architecture::D2hu(D2huNet::default()) };
        let (shape, purpose) = (
            BatchShape { batch: 16, depth: 1, height: 512, width: 512 },
            Purpose::Train(Optimizer::Adam { weight_decay: 1e-4 }),
        );
        network.blueprint(shape, purpose, Box::new(Cuda::planning_for_h100())).unwrap().within(bytes).footprint()
    };
    let (roomy, tight) = (plan(u64::MAX), plan(7 << 30));
    assert!(roomy.bytes < 13 << 30 && tight.bytes <= 7 << 30, "{roomy:?} {tight:?}");
    assert!(roomy.recomputed == 0.0 && 1.0 / (1.0 - tight.recomputed) < 1.35, "{tight:?}");
}
