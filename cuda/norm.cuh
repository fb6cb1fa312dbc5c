// One channel's batch norm, from the batch's sums or from running statistics.
#pragma once

#include "common.cuh"

// `weight` is null where there is only an activation, and `count` is 0 for running statistics.
EXPORT struct Normalization {
  const float *weight, *bias;
  Moments moments;
  float count, epsilon;
};

// One channel's norm. Without one, z = x.
struct alignas(16) Affine {
  float mean, scale, bias;
  // What the batch's own statistics take out of the gradient: tilt * (x - mean) + drift.
  float tilt, drift;
  float inverse_deviation, variance;

  DEVICE float z(float x) const { return (x - mean) * scale + bias; }
  // z = x * scale + shift
  DEVICE float shift() const { return bias - mean * scale; }
  DEVICE float dz(Activation activation, float x, float dy) const { return dy * slope(activation, z(x)); }
  DEVICE float dx(Activation activation, float x, float dy) const {
    return dz(activation, x, dy) * scale - ((x - mean) * tilt + drift);
  }

  // From the sums of dz and of dz * x̂.
  DEVICE void take_out(const Normalization& norm, float2 sums) {
    if (norm.count) drift = sums.x * (scale / norm.count), tilt = sums.y * (scale / norm.count) * inverse_deviation;
  }

  DEVICE void observe(const Normalization& norm, const Moments& observed, int channel) const {
    observed.first[channel] = mean;
    observed.second[channel] = variance * (norm.count / max(norm.count - 1, 1.f));
  }
};

// `moments` stand in for the norm's own.
DEVICE Affine affine_from(const Normalization& norm, float2 moments, float weight, float bias) {
  float mean = moments.x, variance = moments.y;
  if (norm.count) {
    // The two terms nearly cancel where the mean is large, so their difference is taken in double.
    variance = fma(double{variance}, double{norm.count}, -double{mean} * mean);
    variance = variance < 0 ? 0 : __fdividef(variance, norm.count * norm.count);
    mean /= norm.count;
  }
  const float inverse_deviation = rsqrtf(variance + norm.epsilon);
  return {mean, weight * inverse_deviation, bias, 0, 0, inverse_deviation, variance};
}

DEVICE float2 pair_at(const Moments& moments, int channel) {
  return make_float2(moments.first[channel], moments.second[channel]);
}

DEVICE Affine affine_of(const Normalization& norm, int channel) {
  if (!norm.weight) return {0, 1, 0, 0, 0, 1, 1};
  return affine_from(norm, pair_at(norm.moments, channel), norm.weight[channel], norm.bias[channel]);
}

// Calls `body` with the activation as a constant, so that the pixel loops hold no branch on it.
template <class Body>
DEVICE void specialize(Activation activation, Body body) {
  if (activation == RELU)
    body(RELU);
  else if (activation == IDENTITY)
    body(IDENTITY);
  else if (activation == SILU)
    body(SILU);
  else
    body(SIGMOID);
}
