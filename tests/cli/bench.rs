use crate::sandbox::Sandbox;

#[test]
fn bench_reports_what_scripts_rely_on() {
    let sandbox = Sandbox::new();
    let bench = "bench --max-width 32 --size 64 --batch 2 --repeats 1 --json";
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
