//! What d2hu hands on, opened by the real programs. `D2HU_PYTHON` names an interpreter that has them.

use crate::sandbox::{Sandbox, TINY, finish, repository};
use crate::volumes;

fn check(sandbox: &Sandbox, name: &str) {
    let mut python = sandbox.program(std::env::var_os("D2HU_PYTHON").expect("D2HU_PYTHON is not set"));
    python.arg(repository("tests/cli/handover.py")).arg(name).env("PYTHONPATH", repository("tools/reference"));
    print!("{}", finish(&mut python, 0).out);
}

/// A sandbox with the run `run`, and its probabilities for every image in `masks`.
fn trained(flags: &str, [width, height]: [u32; 2], values: &[u8]) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write_dataset("data", [width, height], values);
    let settings = format!("--size {width}x{height} --fit resize --batch 2 --epochs 20 --device cpu");
    // Early running statistics lag so far behind that logits reach a million, where even PyTorch's fp32 is far from its
    // fp64. So the run is long enough to settle, and its last weights are kept.
    sandbox.run(&format!("train data --out run {settings} --validate-every 20 {flags}"));
    sandbox.run("predict run data/images --out masks --probabilities --device cpu");
    sandbox
}

#[test]
#[ignore = "needs D2HU_PYTHON with onnx and onnxruntime"]
fn onnxruntime_gives_our_probabilities_at_any_batch_size() {
    // The first size needs padding, and is large enough for DML's folded form.
    for (flags, size, values) in [
        ("--max-width 32", [150, 120], &[1, 2][..]),
        ("--max-width 32 --without msaf", [64, 64], &[255]),
        // Planned networks, which have a stride and mirrored views.
        ("--stride 4 --mirror true", [150, 120], &[1, 2]),
        ("--model double-unet-plus --stride 2", [96, 64], &[255]),
        ("--model double-unet-plus --backbone b0", [96, 64], &[1, 2]),
        ("--model double-unet-plus --backbone b0", [64, 64], &[255]),
    ] {
        let sandbox = trained(flags, size, values);
        sandbox.run("export run --onnx model.onnx");
        check(&sandbox, "onnx");
    }
}

#[test]
#[ignore = "needs D2HU_PYTHON with onnx and onnxruntime"]
fn onnx_holds_the_normalization_of_ct_and_mri() {
    for (modality, name) in [("ct", "onnx"), ("mri", "onnx-each")] {
        let sandbox = trained(&format!("--model unet --max-width 32 --modality {modality}"), [64, 64], &[255]);
        sandbox.run("export run --onnx model.onnx");
        check(&sandbox, name);
    }
}

#[test]
#[ignore = "needs D2HU_PYTHON with onnx and onnxruntime"]
fn onnx_slides_its_window_and_holds_the_ensemble_of_folds() {
    let sandbox = Sandbox::new();
    sandbox.write_dataset("data", [150, 50], &[1, 2]);
    sandbox.run(&format!("train data --out run {TINY} --epochs 8 --fit patches --size 64 --downsample 1 --folds 2"));
    sandbox.run("predict run data/images --out masks --probabilities --device cpu");
    sandbox.run("export run --onnx model.onnx");
    check(&sandbox, "onnx");
}

#[test]
#[ignore = "needs D2HU_PYTHON with onnxruntime, SciPy and SimpleITK"]
fn the_manuals_onnx_script_gives_the_masks_of_predict() {
    let sandbox = Sandbox::new();
    let picture = image::open(sandbox.path("fixture/image.png")).unwrap();
    picture.resize_exact(211, 150, image::imageops::Triangle).save(sandbox.fresh("new/a.png")).unwrap();
    let compare = |run: &str| {
        sandbox.run(&format!("predict {run} new --out found --device cpu"));
        sandbox.run(&format!("export {run} --onnx model.onnx"));
        check(&sandbox, "script");
        ["new", "found"].iter().for_each(|folder| std::fs::remove_dir_all(sandbox.path(folder)).unwrap());
    };
    compare("fixture");

    // Sagittal slices, and then a scan that is larger than a patch, finer, and stored the other way round.
    (0..5).for_each(|case| volumes::write_case(&sandbox, case, &volumes::grid()));
    sandbox.run(&format!("train data --out run {TINY} --epochs 8 --rate 0.01 --modality mri --fit patches"));
    let turned = [[4.0, 0.0, 0.0, 0.0], [0.0, -0.4, 0.0, 5.0], [0.0, 0.0, -0.9, 7.0]];
    volumes::write_case(&sandbox, 5, &d2hu::data::Grid::plain([6, 120, 40]).with_affine(turned));
    [0, 5].iter().for_each(|case| sandbox.copy(&format!("data/images/v{case}.nii.gz"), &format!("new/v{case}.nii.gz")));
    compare("run");

    // A 3D network whose window slides along all axes, on its own slices, on finer ones and on thick ones.
    std::fs::remove_dir_all(sandbox.path("data")).unwrap();
    (0..6).for_each(|case| volumes::write_ball(&sandbox, "data", case, 1.0));
    sandbox.run(&format!("train data --out run3d {} --steps 80 --test-mirror true", volumes::IN_3D));
    for (case, mm) in [(1, 1.0), (2, 0.5), (3, 4.0)] {
        volumes::write_ball(&sandbox, "other", case, mm);
        sandbox.copy(&format!("other/images/v{case}.nii.gz"), &format!("new/v{case}.nii.gz"));
    }
    compare("run3d");
}

#[test]
#[ignore = "needs D2HU_PYTHON with highdicom, pynrrd and SimpleITK"]
fn viewers_formats_hold_the_same_voxels_in_the_same_place() {
    let sandbox = Sandbox::new();
    let mut checkpoint = sandbox.checkpoint("fixture/best.safetensors");
    let class = &mut checkpoint.header.preprocessing.classes.foreground[0];
    (class.name, class.colour) = ("Läsion <1>".into(), [200, 30, 90]);
    checkpoint.write(&sandbox.path("named")).unwrap();
    let mut python = sandbox.program(std::env::var_os("D2HU_PYTHON").expect("D2HU_PYTHON is not set"));
    finish(python.arg(repository("tests/cli/viewers.py")).arg(env!("CARGO_BIN_EXE_d2hu")), 0);
    assert_eq!(sandbox.run_json("eval slicer plain --json")["mean"]["dice"], 1.0);
    sandbox.refuses("predict named fixture/image.png --out none --format dicom-seg", 1, "use --format seg-nrrd");
}

#[test]
#[ignore = "needs D2HU_PYTHON with torch and safetensors"]
fn the_manuals_five_lines_load_a_checkpoint_into_pytorch() {
    for flags in ["--max-width 32", "--stride 2 --test-mirror false"] {
        check(&trained(flags, [64, 64], &[255]), "pytorch");
    }
}

#[test]
#[ignore = "needs D2HU_PYTHON with tensorboard"]
fn tensorboard_reads_the_history_of_a_resumed_run() {
    let sandbox = Sandbox::with_data();
    sandbox.run(&format!("train data --out run {TINY} --epochs 2"));
    sandbox.run("train run --resume --epochs 4");
    check(&sandbox, "tensorboard");
}
