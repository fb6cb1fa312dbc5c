//! `d2hu doctor` under drivers that stand in for NVIDIA's, and `d2hu completions`.
#![cfg(target_os = "linux")]

use std::process::Command;

use crate::sandbox::{Sandbox, finish, repository};

/// What `cuInit` returns.
const SUCCESS: u32 = 0;
const STUB_LIBRARY: u32 = 34;
const NO_DEVICE: u32 = 100;
const DRIVER_MISMATCH: u32 = 803;

fn doctor(sandbox: &Sandbox, [init, major, version]: [u32; 3], flags: &str) -> Command {
    let defines = [format!("-DINIT={init}"), format!("-DMAJOR={major}"), format!("-DVERSION={version}")];
    let mut compiler = sandbox.program("g++");
    compiler.args(["-shared", "-fPIC", "-o", "libcuda.so"]).args(defines);
    finish(compiler.arg(repository("tests/cli/fake_driver.cpp")), 0);
    let mut command = sandbox.d2hu(&format!("doctor {flags}"));
    command.env("LD_LIBRARY_PATH", sandbox.path(".")).env("D2HU_NCCL", "absent.so").env_remove("CUDA_VISIBLE_DEVICES");
    command
}

#[track_caller]
fn assert_says(text: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(text.contains(phrase), "{phrase:?} is not in:\n{text}");
    }
}

#[test]
fn with_no_gpu_it_says_why_and_tests_the_cpu() {
    let sandbox = Sandbox::new();
    let out = finish(doctor(&sandbox, [NO_DEVICE, 9, 13000], "").env("CUDA_VISIBLE_DEVICES", "7"), 0).out;
    assert_says(&out, &["CUDA_VISIBLE_DEVICES is \"7\"", "small DoubleU-NetPlus", "No GPU kernel was tested"]);
}

#[test]
fn a_gpu_that_is_missing_when_asked_for_or_unusable_fails_with_its_remedy() {
    let sandbox = Sandbox::new();
    for (driver, flags, phrases) in [
        ([NO_DEVICE, 9, 13000], "--device cuda", ["none: the NVIDIA driver shows no GPU", "needs a GPU"]),
        ([STUB_LIBRARY, 9, 13000], "", ["toolkit's stub", "LD_LIBRARY_PATH"]),
        ([46, 9, 13000], "", ["(46)", "exclusive mode"]),
        ([221, 9, 13000], "", ["(221)", "ptxjitcompiler"]),
        ([802, 9, 13000], "", ["(802)", "fabricmanager"]),
        // These two are later than the bindings.
        ([226, 9, 13000], "", ["(226)", "--resume"]),
        ([721, 9, 13000], "", ["(721)", "--resume"]),
        ([DRIVER_MISMATCH, 9, 13000], "", ["SYSTEM_DRIVER_MISMATCH", "reboot"]),
        ([SUCCESS, 7, 12040], "", ["cuda:1, Fake card, sm_70, 16.0 GiB", "sm_80 or later"]),
        ([SUCCESS, 8, 11080], "", ["for CUDA 11.8", "error: "]),
        ([SUCCESS, 9, 13000], "--device cuda:2", ["sm_90", "The last one is cuda:1"]),
        ([SUCCESS, 9, 13000], "--device cuda:0,1", ["several GPUs need NCCL", "pip install nvidia-nccl"]),
    ] {
        let printed = finish(&mut doctor(&sandbox, driver, flags), 1);
        assert_says(&(printed.out + &printed.err), &phrases);
    }
}

#[test]
fn bash_completes_commands_and_flags() {
    let sandbox = Sandbox::new();
    let script = sandbox.run("completions bash").out;
    std::fs::write(sandbox.path("d2hu.bash"), script).unwrap();
    let complete = |words: &str| {
        let ask = format!(
            "source d2hu.bash; COMP_WORDS=({words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); \
             _d2hu d2hu ${{COMP_WORDS[-1]}} ${{COMP_WORDS[-2]}}; echo ${{COMPREPLY[@]}}"
        );
        finish(sandbox.program("bash").args(["-c", &ask]), 0).out
    };
    assert_eq!([complete("d2hu doc"), complete("d2hu train --max-w")], ["doctor\n", "--max-width\n"]);
    sandbox.refuses("completions cmd", 2, "zsh");
}
