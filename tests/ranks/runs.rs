//! Whole runs, in f32 on the CPU.

use std::fs;
use std::path::Path;
use std::sync::{Arc, Once};

use anyhow::Result;
use clap::Parser;
use d2hu::CancellationToken;
use d2hu::backend::{Collective, DeviceChoice, InProcess};
use d2hu::train::{Options, Outcome, ProcessGroup, Training};
use tempfile::TempDir;

use crate::on_ranks;

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    options: Options,
}

/// Sixteen of the demo's cases, in `data`.
fn workplace() -> TempDir {
    static CACHE: Once = Once::new();
    // SAFETY: nothing in these tests reads the environment but through Rust, which locks it.
    CACHE
        .call_once(|| unsafe { std::env::set_var("D2HU_CACHE", Path::new(env!("CARGO_TARGET_TMPDIR")).join("cache")) });
    let folder = TempDir::new().unwrap();
    d2hu::data::write_demo(&folder.path().join("data")).unwrap();
    for (kind, case) in (16..160).flat_map(|case| [("images", case), ("masks", case)]) {
        fs::remove_file(folder.path().join(format!("data/{kind}/synthetic_{case:03}.png"))).unwrap();
    }
    folder
}

fn options(folder: &TempDir, flags: &str) -> Options {
    let flags = format!("d2hu --model unet --max-width 32 --device cpu {flags}");
    Options { data: Some(folder.path().join("data")), ..Flags::parse_from(flags.split(' ')).options }
}

fn run_as(end: Arc<InProcess>, folder: &TempDir, name: &str, flags: &str) -> Result<Option<Outcome>> {
    let group = ProcessGroup::new(end.clone(), DeviceChoice::Cpu, &CancellationToken::default());
    if end.rank().index > 0 {
        return group.work().map(|()| None);
    }
    Training::new(options(folder, flags)).out(folder.path().join(name)).resume(true).among(group).run().map(Some)
}

fn run(count: usize, folder: &TempDir, name: &str, flags: &str) {
    let outcomes = on_ranks(count, |end| run_as(end, folder, name, flags).unwrap().is_some());
    assert!(outcomes[0] && !outcomes[1..].contains(&true));
}

/// The training and validation loss of each epoch.
fn losses(folder: &TempDir, name: &str) -> Vec<f64> {
    let history = fs::read_to_string(folder.path().join(name).join("history.csv")).unwrap();
    history.lines().skip(1).flat_map(|line| line.split(',').skip(1).take(2)).map(|loss| loss.parse().unwrap()).collect()
}

#[test]
fn a_run_that_resumes_on_other_ranks_has_the_losses_of_one_rank() {
    // Ranks add in another order, and Adam magnifies that rounding from step to step unless its rate is low.
    let (folder, flags) = (workplace(), "--batch 5 --optimizer adam --rate 2e-5 --schedule plateau --epochs");
    Training::new(options(&folder, &format!("{flags} 3"))).out(folder.path().join("alone")).run().unwrap();
    for (epochs, count) in [(1, 3), (2, 2), (3, 4)] {
        run(count, &folder, "shared", &format!("{flags} {epochs}"));
    }
    let (alone, shared) = (losses(&folder, "alone"), losses(&folder, "shared"));
    assert_eq!([alone.len(), shared.len()], [6, 6]);
    assert!(alone[1] / alone[5] > 1.002, "the loss must fall by ten times what the runs may differ: {alone:?}");
    assert!(alone.iter().zip(&shared).all(|(a, b)| (a / b - 1.0).abs() < 2e-4), "{alone:?}\n{shared:?}");
}

#[test]
fn resuming_on_as_many_ranks_changes_no_bit() {
    let (folder, flags) = (workplace(), "--batch 5 --schedule constant --epochs");
    for (name, epochs) in [("whole", 2), ("parts", 1), ("parts", 2)] {
        run(2, &folder, name, &format!("{flags} {epochs}"));
    }
    let last = |name: &str| d2hu::checkpoint::Checkpoint::read(&folder.path().join(name).join("last.safetensors"));
    assert!(last("whole").unwrap().arrays == last("parts").unwrap().arrays);
}

#[test]
fn the_ranks_follow_through_folds_and_a_time_limit() {
    let folder = workplace();
    run(2, &folder, "run", "--batch 3 --folds 2 --time-limit 3s");
    assert!(folder.path().join("run/validation.json").exists());
}

#[test]
fn a_refusal_on_rank_0_ends_the_others() {
    let folder = workplace();
    let errors = on_ranks(3, |end| format!("{:#}", run_as(end, &folder, "run", "--batch 2").err().unwrap()));
    assert!(errors[0].starts_with("a batch of 2 cannot be shared among 3 GPUs"), "{errors:?}");
    assert!(errors[2].starts_with("rank 2: rank 0 has failed"), "{errors:?}");
}

#[test]
fn a_lost_rank_fails_the_run() {
    let (folder, first) = (workplace(), InProcess::group(2).remove(0));
    let error = run_as(first, &folder, "run", "--batch 2 --epochs 1").err().unwrap();
    assert!(error.to_string().contains("is lost"), "{error:#}");
}
