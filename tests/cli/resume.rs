//! Real runs are stopped in every way, and must end with the very weights of a run that never stopped.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};
use std::time::Duration;

use d2hu::data::Scan;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::sandbox::{Sandbox, TINY, finish, largest_difference, repository};

/// Starts a run, and waits until it has done a few steps or has ended.
fn start(sandbox: &Sandbox, arguments: &str) -> Child {
    // The tests may run under `nohup` themselves, which a child inherits.
    let mut command = sandbox.program("env");
    command.args(["--default-signal=HUP", env!("CARGO_BIN_EXE_d2hu")]).args(arguments.split_whitespace());
    let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    // The pipe is then closed, as by `head`, which must not hurt the run.
    BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap).find(|line| line.starts_with("time "));
    child
}

#[track_caller]
fn assert_same_run(sandbox: &Sandbox, run: &str, unbroken: &str) {
    let [last, expected] = [run, unbroken].map(|run| sandbox.checkpoint(&format!("{run}/last.safetensors")).arrays);
    assert!(last == expected, "the last weights or moments differ");
    for file in ["best.safetensors", "test.json", "config.toml"] {
        assert!(
            sandbox.bytes(&format!("{run}/{file}")) == sandbox.bytes(&format!("{unbroken}/{file}")),
            "{file} differs"
        );
    }
    let untimed = |run: &str| -> Vec<String> {
        sandbox
            .text(&format!("{run}/history.csv"))
            .lines()
            .map(|line| line.rsplitn(3, ',').last().unwrap().into())
            .collect()
    };
    assert_eq!(untimed(run), untimed(unbroken));
}

#[test]
fn kill_9_at_random_moments_changes_nothing() {
    let sandbox = Sandbox::with_data();
    let train = format!("train data {TINY} --steps 65 --average true --save-every 0s");
    sandbox.run(&format!("{train} --out unbroken"));
    let (resume, mut random, mut kills) = (format!("{train} --out run --resume"), ChaCha8Rng::seed_from_u64(0), 0);
    for attempt in 0..16 {
        // Every other kill falls in the start-up.
        let mut child = match attempt % 2 {
            0 => sandbox.d2hu(&resume).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap(),
            _ => start(&sandbox, &resume),
        };
        std::thread::sleep(Duration::from_micros(random.random_range(0..80_000)));
        child.kill().unwrap();
        let status = child.wait().unwrap();
        assert!(status.code().is_none_or(|code| code == 0), "a resumed run failed with {status}");
        kills += usize::from(sandbox.path("run/last.safetensors").exists() && !sandbox.path("run/test.json").exists());
    }
    assert!(kills > 0, "no kill fell inside training");
    sandbox.run(&resume);
    assert_same_run(&sandbox, "run", "unbroken");
}

#[test]
fn signals_save_and_exit_cleanly_and_the_folder_is_for_one_process() {
    let sandbox = Sandbox::with_data();
    let train = format!("train data {TINY} --schedule constant");
    for signal in ["INT", "TERM", "HUP"] {
        let mut child = start(&sandbox, &format!("{train} --out run --resume --epochs 1000000"));
        let second = sandbox.d2hu("train run --resume --time-limit 1s").output().unwrap();
        finish(sandbox.program("sh").args(["-c", &format!("kill -{signal} {}", child.id())]), 0);
        assert_eq!(child.wait().unwrap().code(), Some(0));
        assert!(String::from_utf8_lossy(&second.stderr).contains("in use by another") && !second.status.success());
        assert!(sandbox.text("run/report.html").contains("Interrupted") && !sandbox.path("run/test.json").exists());
    }
    let epochs = sandbox.checkpoint("run/last.safetensors").header.epoch + 2;
    assert!(sandbox.run(&format!("train --out run --resume --epochs {epochs}")).err.contains("resuming"));
    sandbox.run(&format!("{train} --out unbroken --epochs {epochs}"));
    assert_same_run(&sandbox, "run", "unbroken");
}

#[test]
fn a_full_disk_loses_no_checkpoint_and_a_finished_run_can_be_extended() {
    let sandbox = Sandbox::with_data();
    let train = format!("train data {TINY} --schedule constant --save-every 0s");
    sandbox.run(&format!("{train} --out unbroken --epochs 4"));
    sandbox.run(&format!("{train} --out run --epochs 2"));
    let last = sandbox.bytes("run/last.safetensors");
    // A limit on file size fails a write halfway, as a full disk does.
    let limited = "trap '' XFSZ; ulimit -f 3000; exec \"$0\" train run --resume --epochs 4";
    let message = finish(sandbox.program("sh").args(["-c", limited, env!("CARGO_BIN_EXE_d2hu")]), 1).err;
    assert!(message.contains("cannot write") && message.contains("last.safetensors"), "{message}");
    assert!(sandbox.bytes("run/last.safetensors") == last);
    sandbox.run("train run --resume");
    assert_same_run(&sandbox, "run", "unbroken");
}

#[test]
fn a_run_under_nohup_outlives_its_terminal() {
    let sandbox = Sandbox::with_data();
    let train = format!("trap '' HUP; exec \"$0\" train data --out run {TINY} --steps 80");
    let mut command = sandbox.program("sh");
    let mut child = command
        .args(["-c", &train, env!("CARGO_BIN_EXE_d2hu")])
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap).find(|line| line.starts_with("time "));
    finish(sandbox.program("sh").args(["-c", &format!("kill -HUP {}", child.id())]), 0);
    assert!(child.wait().unwrap().success() && sandbox.path("run/test.json").exists());
}

#[test]
fn an_error_saves_the_run_and_a_copy_of_it_resumes() {
    let sandbox = Sandbox::with_data();
    let train = format!("train data {TINY} --schedule constant --average false");
    let mut child = start(&sandbox, &format!("{train} --out run --epochs 1000000"));
    // Each epoch removes stale test scores, and cannot remove a folder.
    fs::create_dir(sandbox.path("run/test.json")).unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(1));
    for file in ["config.toml", "split.csv", "best.safetensors", "last.safetensors"] {
        sandbox.copy(&format!("run/{file}"), &format!("copy/{file}"));
    }
    let epochs = sandbox.checkpoint("run/last.safetensors").header.epoch + 1;
    sandbox.run(&format!("train copy --resume --epochs {epochs}"));
    sandbox.run(&format!("{train} --out unbroken --epochs {epochs}"));
    assert_same_run(&sandbox, "copy", "unbroken");
}

/// `stopped/` was written by the first release, and is never written again.
#[test]
fn a_run_on_volumes_that_the_first_release_stopped_predicts_and_resumes() {
    let (sandbox, stored) = (Sandbox::new(), repository("tests/cli/stopped"));
    for file in walkdir::WalkDir::new(&stored).into_iter().map(Result::unwrap).filter(|file| file.path().is_file()) {
        fs::copy(file.path(), sandbox.fresh(file.path().strip_prefix(&stored).unwrap().to_str().unwrap())).unwrap();
    }
    sandbox.run("predict run data/images/v0.nii.gz --out masks --probabilities --device cpu");
    let [found, expected] = ["masks/probabilities/1/v0.nii.gz", "probabilities.nii.gz"]
        .map(|name| Scan::read(&sandbox.path(name)).unwrap().samples.into_f32());
    assert!(largest_difference(&found, &expected) < 1e-4);

    // That release rounded these steps up to its six epochs.
    assert!(sandbox.run("train run --resume --steps 50").err.contains("after 39 steps"));
    let (unbroken, losses) = (sandbox.text("unbroken.csv"), sandbox.column("run", "loss"));
    assert_eq!(losses.len(), 6);
    // Another processor rounds differently.
    for (row, loss) in unbroken.lines().skip(1).zip(losses) {
        let [expected, found] = [row.split(',').nth(1).unwrap(), &loss].map(|loss| loss.parse::<f64>().unwrap());
        assert!((found / expected - 1.0).abs() < 5e-3, "{found} in place of {expected}");
    }
}

#[test]
fn other_settings_or_other_data_cannot_be_resumed_but_moved_data_can() {
    let sandbox = Sandbox::with_data();
    sandbox.run(&format!("train data --out run {TINY} --epochs 2"));
    let config = sandbox.text("run/config.toml");
    sandbox.refuses("train run --resume --batch 3", 2, "batch from 2 to 3");
    sandbox.refuses("train run --resume --model d2hu", 2, "model from");
    sandbox.refuses("train run --resume --epochs 1", 2, "reached epoch 2");
    assert_eq!(sandbox.text("run/config.toml"), config);

    fs::rename(sandbox.path("data"), sandbox.path("moved")).unwrap();
    sandbox.run("train moved --out run --resume");
    sandbox.copy("moved/masks/case01.png", "moved/masks/case00.png");
    sandbox.refuses("train run --resume --epochs 3", 1, "dataset has changed");
}
