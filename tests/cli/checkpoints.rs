//! `fixture/` is a run of format version 1. It is never written again: every later release must open it.

use std::fs;

use crate::sandbox::{Sandbox, largest_difference};

#[test]
fn the_first_releases_checkpoint_gives_pytorchs_probabilities() {
    let sandbox = Sandbox::new();
    sandbox.run("predict fixture fixture/image.png --out masks --probabilities --device cpu");
    let [found, expected] =
        ["masks/probabilities/255/image.png", "fixture/pytorch.png"].map(|map| sandbox.probabilities(map));
    assert!(largest_difference(&found, &expected) < 1e-4);
}

#[test]
fn the_first_releases_settings_still_run() {
    let sandbox = Sandbox::new();
    sandbox.run("train --config fixture/config.toml --out run --time-limit 1ms");
    let (old, new) = (sandbox.text("fixture/config.toml"), sandbox.text("run/config.toml"));
    let mut settings = old.lines().filter(|line| !line.starts_with("version")).chain(["average = false"]);
    assert!(settings.all(|line| new.lines().any(|own| own == line)), "{new}");
}

#[test]
fn a_damaged_checkpoint_is_refused_by_name() {
    let sandbox = Sandbox::new();
    let whole = sandbox.bytes("fixture/best.safetensors");
    let changed = |text: &str, to: u8| {
        let mut bytes = whole.clone();
        bytes[whole.windows(text.len()).position(|window| window == text.as_bytes()).unwrap() + text.len()] = to;
        bytes
    };
    let mut flipped = whole.clone();
    flipped[whole.len() / 2] ^= 1;
    for (bytes, words) in [
        (Vec::new(), "damaged"),
        (whole[..whole.len() - 1].to_vec(), "damaged"),
        (flipped, "checksum"),
        (changed(r#"\"mean\":"#, b'7'), "checksum"),
        (changed(r#"\"version\":"#, b'9'), "update d2hu"),
    ] {
        fs::write(sandbox.path("fixture/best.safetensors"), bytes).unwrap();
        let message = sandbox.refuses("predict fixture fixture/image.png --out masks", 1, words);
        assert!(message.contains("fixture/best.safetensors"), "{message}");
    }
    fs::write(sandbox.path("fixture/last.safetensors"), &whole[..1000]).unwrap();
    sandbox.refuses("train --out fixture --resume", 1, "last.safetensors");
}

#[test]
fn values_that_are_not_finite_are_never_written() {
    let sandbox = Sandbox::new();
    let mut checkpoint = sandbox.checkpoint("fixture/best.safetensors");
    checkpoint.arrays.get_mut("heads.0.bias").unwrap().values[0] = f32::NAN;
    assert!(format!("{:#}", checkpoint.write(&sandbox.path("bad")).unwrap_err()).contains("heads.0.bias"));
    assert!(!sandbox.path("bad").exists());
}

#[test]
fn export_replaces_no_checkpoint() {
    let sandbox = Sandbox::new();
    sandbox.refuses("export fixture --onnx fixture/best.safetensors", 1, "not an .onnx file");
    assert!(sandbox.run("export fixture --onnx model.onnx").out.contains("[batch, 3, height, width]"));
}
