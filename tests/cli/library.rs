//! The public API, as a program outside the crate uses it.

use std::path::Path;

use d2hu::prelude::*;

use crate::sandbox::Sandbox;

/// With the channels of its head's input, which fit at 8.
struct Tiny(usize);

impl Network for Tiny {
    fn forward<'g>(&self, net: &Scope<'g>, image: Tensor<'g>, classes: usize) -> Vec<Tensor<'g>> {
        let x = conv_bn(&net.at("first"), image, 8, Geometry::same(3));
        vec![pointwise(&net.at("head"), x + conv_bn(&net.at("second"), x, self.0, Geometry::same(3)), classes)]
    }

    fn multiple(&self) -> usize {
        1
    }
}

fn options(sandbox: &Sandbox, name: &'static str, network: Tiny) -> Options {
    // SAFETY: nothing in these tests reads the environment but through Rust, which locks it.
    unsafe { std::env::set_var("D2HU_CACHE", Path::new(env!("CARGO_TARGET_TMPDIR")).join("cache")) };
    let mut options: Options = toml::from_str("device = 'cpu'\nsteps = 60\nbatch = 4\nrate = 0.02\nsize = 32").unwrap();
    (options.data, options.network.model) =
        (Some(sandbox.path("data")), Some(ModelName::Custom(register(name, network))));
    options
}

#[test]
fn a_network_from_outside_trains_stops_resumes_predicts_and_exports() {
    let (sandbox, token, mut steps) = (Sandbox::with_data(), CancellationToken::default(), Vec::new());
    let start = |out: &str| Training::new(options(&sandbox, "tiny", Tiny(8))).out(sandbox.path(out));
    let stop = |_: &Event, state: &State| {
        if state.step() == 10 {
            token.cancel();
        }
    };
    assert!(start("run").cancelled_by(&token).observer(stop).run().err().unwrap().is::<Cancelled>());

    // One cancelled run must not spoil what the process does next.
    let count = |event: &Event, state: &State| steps.extend(matches!(event, Event::Step).then(|| state.step()));
    let resumed = start("run").resume(true).observer(count).run().unwrap();
    assert_eq!(steps, Vec::from_iter(11..=60));
    assert!(resumed.test.unwrap().overall.mean.dice.unwrap() > 0.7);
    start("unbroken").run().unwrap();
    assert!(sandbox.bytes("run/best.safetensors") == sandbox.bytes("unbroken/best.safetensors"));

    let mut model = TrainedModel::load(&resumed.run, DeviceChoice::Cpu).unwrap();
    let counts = model.predict_files(&[sandbox.path("data/images/case00.png")], &sandbox.path("masks")).unwrap();
    assert_eq!([counts.written, counts.empty, counts.failed], [1, 0, 0]);
    model.export_onnx(&sandbox.path("model.onnx")).unwrap();
    assert!(sandbox.path("model.onnx").metadata().unwrap().len() > 4 * 8 * 8 * 9);
    sandbox.refuses("predict run data/images --out other", 1, "no network named \"tiny\"");
}

#[test]
fn shapes_that_do_not_fit_are_an_error_that_names_the_layer() {
    let sandbox = Sandbox::with_data();
    let error = Training::new(options(&sandbox, "misfit", Tiny(16))).out(sandbox.path("run")).run().err().unwrap();
    assert!(
        error.to_string().contains("layer second.bn: [4, 16, 32, 32] cannot be added to [4, 8, 32, 32]"),
        "{error}"
    );
}
