//! Compares the EfficientNet encoder with timm's own.

use std::env;
use std::process::Command;

use d2hu::backend::cpu::Cpu;
use d2hu::backend::{Layout, Shape};
use d2hu::engine::{Array, Arrays, Blueprint, Graph};
use d2hu::nets::EfficientNet;
use safetensors::SafeTensors;

use crate::assert_close;

/// `D2HU_IMAGE` may name another picture.
fn compare(name: &str, encoder: EfficientNet) {
    let (file, image) =
        (tempfile::NamedTempFile::new().unwrap(), env::var("D2HU_IMAGE").unwrap_or("docs/report.png".into()));
    let mut script = Command::new(env::var("D2HU_PYTHON").expect("D2HU_PYTHON names the interpreter"));
    assert!(script.args(["tests/engine/timm_features.py", name, &image]).arg(file.path()).status().unwrap().success());
    let bytes = std::fs::read(file.path()).unwrap();
    let array = |view: safetensors::tensor::TensorView| {
        let values = bytemuck::pod_collect_to_vec::<u8, f32>(view.data()).into_iter().map(f64::from).collect();
        Array { shape: view.shape().to_vec(), values }
    };
    let arrays: Arrays<f64> = SafeTensors::deserialize(&bytes)
        .unwrap()
        .tensors()
        .into_iter()
        .map(|(name, view)| (name, array(view)))
        .collect();

    let graph = Graph::default();
    let image = graph.input(Layout::Contiguous, Shape::new(1, 3, 96, 128));
    let features: Vec<_> =
        encoder.features(&graph.root(), image.to_map()).into_iter().map(|map| map.to_dense().id).collect();
    let image = image.id;
    let mut model =
        Blueprint::new(graph.finish().unwrap(), &features, None, Box::new(Cpu::<f32>::default())).build(0).unwrap();
    model.set_weights(&arrays).unwrap();
    model.set(image, &arrays["image"].values).unwrap();
    model.infer::<f32>().unwrap();
    for (index, &feature) in features.iter().enumerate() {
        let (found, wanted) = (model.get(feature).unwrap(), &arrays[&format!("feature.{index}")].values);

        assert_close(&format!("output {index} of {name}"), &found, wanted, 1e-4);
    }
}

#[test]
#[ignore = "needs D2HU_PYTHON with timm, and the Hugging Face hub"]
fn published_b0_weights_give_timms_features_in_python() {
    compare("efficientnet_b0.ra_in1k", EfficientNet { variant: 0, tensorflow: false });
}

#[test]
#[ignore = "needs D2HU_PYTHON with timm"]
fn a_tensorflow_b7_gives_timms_features_in_python() {
    compare("tf_efficientnet_b7", EfficientNet { variant: 7, tensorflow: true });
}
