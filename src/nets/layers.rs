//! Layers that both networks use. Each declares its parameters under the names that PyTorch gives them.

use crate::backend::{Activation, Geometry};
use crate::engine::ops::ConvOptions;
use crate::engine::{Init, Scope, Tensor};

/// A convolution without bias.
pub fn conv<'g>(scope: &Scope<'g>, x: Tensor<'g>, channels: usize, geometry: Geometry) -> Tensor<'g> {
    x.conv(scope.kernel_for(1, [channels, x.shape.c], geometry), geometry, ConvOptions::default())
}

/// A 1×1 convolution with bias.
pub fn pointwise<'g>(scope: &Scope<'g>, x: Tensor<'g>, channels: usize) -> Tensor<'g> {
    let kernel = scope.kernel(1, [channels, x.shape.c], 1);
    let bias = Some(scope.parameter("bias", &[channels], Init::FanIn(x.shape.c)));
    x.conv(kernel, Geometry::same(1), ConvOptions { bias, ..ConvOptions::default() })
}

/// A transposed convolution with bias that doubles the size, across slices too if it `is_3d`.
pub fn up<'g>(scope: &Scope<'g>, x: Tensor<'g>, channels: usize, is_3d: bool) -> Tensor<'g> {
    let geometry = Geometry::halving(4, 1).in_3d(is_3d);
    let kernel = scope.kernel_for(1, [x.shape.c, channels], geometry);
    let bias = Some(scope.parameter("bias", &[channels], Init::FanIn(kernel.shape.area())));
    x.conv(kernel, geometry, ConvOptions { bias, transposed: true, routing: None })
}

/// A convolution without bias, batch norm and ReLU.
pub fn conv_bn<'g>(scope: &Scope<'g>, x: Tensor<'g>, channels: usize, geometry: Geometry) -> Tensor<'g> {
    conv(&scope.at("conv"), x, channels, geometry).batch_norm(&scope.at("bn"), Activation::Relu)
}

/// Two linear layers with a ReLU between them, along the last axis of a dense tensor.
pub fn mlp<'g>(scope: &Scope<'g>, x: Tensor<'g>, hidden: usize, outputs: usize) -> Tensor<'g> {
    let layers = [("fc1", Activation::Identity, hidden), ("fc2", Activation::Relu, outputs)];
    layers.into_iter().fold(x, |x, (name, activation, outputs)| {
        let (scope, init) = (scope.at(name), Init::FanIn(x.shape.w));
        let weight = scope.parameter("weight", &[outputs, x.shape.w], init);
        x.linear(activation, weight, Some(scope.parameter("bias", &[outputs], init)))
    })
}
