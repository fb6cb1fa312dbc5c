//! Defines a network, trains it on a folder of scans and masks, predicts with it, and exports it.
//!
//!     cargo run --release --example train_on_a_folder -- DATA NEW_SCANS

use anyhow::{Result, bail};
use d2hu::prelude::*;

/// A U-Net with one level.
struct TinyUnet;

impl Network for TinyUnet {
    fn forward<'g>(&self, net: &Scope<'g>, image: Tensor<'g>, classes: usize) -> Vec<Tensor<'g>> {
        let fine = conv_bn(&net.at("fine"), image, 16, Geometry::same(3));
        let coarse = conv_bn(&net.at("coarse"), fine.resampled(Resampling::MaxPool), 32, Geometry::same(3));
        let both = Tensor::concat(&[fine, up(&net.at("up"), coarse, 16, false)]);
        vec![pointwise(&net.at("head"), conv_bn(&net.at("merge"), both, 16, Geometry::same(3)), classes)]
    }

    fn multiple(&self) -> usize {
        2
    }
}

fn main() -> Result<()> {
    let [_, data, scans] = &Vec::from_iter(std::env::args_os())[..] else { bail!("give DATA and NEW_SCANS") };
    let mut options = Options { data: Some(data.into()), steps: Some(300.try_into()?), ..Options::default() };
    options.network.model = Some(ModelName::Custom(register("tiny-unet", TinyUnet)));
    let show = |event: &Event, state: &State| {
        if let Event::Row(Row { val_dice: Some(dice), .. }) = event {
            println!("step {} of {}: validation Dice {dice:.3}", state.step(), state.total_steps());
        }
    };
    let run = Training::new(options).observer(show).run()?.run;

    let mut model = TrainedModel::load(&run, DeviceChoice::Auto)?;
    let counts = model.predict_files(&[scans.into()], &run.join("masks"))?;
    model.export_onnx(&run.join("model.onnx"))?;
    println!("{} holds the checkpoints, {} masks and model.onnx", run.display(), counts.written);
    Ok(())
}
