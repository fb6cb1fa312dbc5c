//! `--encoder-weights`, with made-up weights and a stand-in for the hub.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use d2hu::data::Normalization;
use d2hu::nets::{Architecture, BatchShape, DoubleUnetPlus, EfficientNet, NetworkSpec};
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use crate::sandbox::{Sandbox, finish};

const TRAIN: &str = "train data --model double-unet-plus --epochs 1 --time-limit 1ms";

/// An encoder's tensors under timm's names, with every value 0.01.
fn timm_file(variant: usize) -> Vec<u8> {
    let architecture = Architecture::DoubleUnetPlus(DoubleUnetPlus::with(EfficientNet { variant, tensorflow: false }));
    let traced = NetworkSpec { channels: 3, classes: 1, architecture }.trace(BatchShape {
        batch: 1,
        depth: 1,
        height: 64,
        width: 64,
    });
    let values = vec![0.01f32; 1 << 21];
    let tensors = traced.unwrap().graph.parameters.into_iter().filter_map(|parameter| {
        let bytes = bytemuck::cast_slice(&values[..parameter.shape.count()]);
        Some((
            parameter.name.strip_prefix("backbone.")?.to_owned(),
            TensorView::new(Dtype::F32, parameter.dims, bytes).unwrap(),
        ))
    });
    safetensors::serialize(tensors, None).unwrap()
}

#[test]
fn weights_that_do_not_fit_are_refused_with_the_first_tensor_that_differs() {
    let sandbox = Sandbox::with_data();
    fs::write(sandbox.path("b1.safetensors"), timm_file(1)).unwrap();
    let train = format!("{TRAIN} --encoder-weights b1.safetensors");
    sandbox.refuses(&format!("{train} --backbone b3"), 1, "conv_stem.weight has the shape [32, 3, 3, 3]");
    sandbox.refuses(&format!("{train} --backbone b0"), 1, "the encoder has no blocks.0.1.");
    sandbox.refuses(&format!("{TRAIN} --encoder-weights fixture/best.safetensors"), 1, "conv_stem.weight is missing");
    sandbox.refuses(&format!("{TRAIN} --encoder-weights timm/absent"), 1, "HF_HUB_OFFLINE");
    assert!(sandbox.run(&train).err.contains("EfficientNet-B1"));
}

#[test]
fn a_hub_name_brings_weights_padding_and_normalization_and_is_downloaded_once() {
    let (sandbox, listener) = (Sandbox::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    sandbox.write_dataset("data", [64, 64], &[255]);
    for case in 0..crate::sandbox::CASES {
        let name = format!("data/images/case{case:02}.png");
        sandbox.grey(&name).save(sandbox.path(&name)).unwrap();
    }
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    let config =
        r#"{"architecture": "tf_efficientnet_b0", "pretrained_cfg": {"mean": [0.5, 0.5, 1], "std": [1, 1, 0.5]}}"#;
    let hub = std::thread::spawn(move || {
        [config.into(), timm_file(0)].map(|body: Vec<u8>| {
            let mut stream = listener.accept().unwrap().0;
            let request: Vec<_> =
                BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
            write!(stream, "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {}\r\n\r\n", body.len()).unwrap();
            stream.write_all(&body).unwrap();
            request[0].clone()
        })
    });
    let train = format!("{TRAIN} --encoder-weights timm/made.up");
    finish(sandbox.d2hu(&train).env("HF_ENDPOINT", endpoint).env("NO_PROXY", "*").env_remove("HF_HUB_OFFLINE"), 0);
    assert_eq!(hub.join().unwrap()[1], "GET /timm/made.up/resolve/main/model.safetensors HTTP/1.1");

    sandbox.run(&format!("{train} --out offline"));
    let checkpoint = sandbox.checkpoint("offline/best.safetensors");
    let backbone = EfficientNet { variant: 0, tensorflow: true };
    assert!(
        matches!(checkpoint.header.network.architecture, Architecture::DoubleUnetPlus(net) if net.backbone == backbone)
    );
    assert_eq!(
        checkpoint.header.preprocessing.normalization[2],
        Normalization::Fixed { mean: 255.0, std: 127.5, window: None }
    );
    assert!(checkpoint.arrays["backbone.blocks.4.2.conv_dw.weight"].values.iter().all(|&value| value == 0.01));
    sandbox.run("train offline --resume");
}
