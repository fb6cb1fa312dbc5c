// One channel's batch norm, from the batch's sums or from running statistics.
#pragma once

#include "common.cuh"

// `weight` is null where there is only an activation, and `count` is 0 for running statistics.
struct Normalization {
  const float *weight, *bias;
  Moments moments;
  float count, epsilon;
};

// One channel's norm. Without one, x̂ = z = x.
struct alignas(16) Affine {
  float mean, inverse_deviation, weight, bias;
  // The means of dz and of dz * x̂, which the batch's own statistics take out of the gradient.
  float drift, tilt, variance;

  DEVICE float standard(float x) const { return (x - mean) * inverse_deviation; }
  DEVICE float z(float x) const { return standard(x) * weight + bias; }
  // z = x * scale + shift
  DEVICE float scale() const { return weight * inverse_deviation; }
  DEVICE float shift() const { return bias - mean * scale(); }
  DEVICE float dz(Activation activation, float x, float dy) const { return dy * slope(activation, z(x)); }
  DEVICE float dx(Activation activation, float x, float dy) const {
    return (dz(activation, x, dy) - drift - standard(x) * tilt) * scale();
  }
};

DEVICE Affine affine_of(const Normalization& norm, const Moments& sums, int channel) {
  if (!norm.weight) return {0, 1, 1, 0, 0, 0, 1};
  float mean = norm.moments.first[channel], variance = norm.moments.second[channel];
  if (norm.count) {
    // The two terms nearly cancel where the mean is large, so their difference is taken in double.
    variance = fma(double{variance}, double{norm.count}, -double{mean} * mean);
    variance = variance < 0 ? 0 : variance / norm.count / norm.count;
    mean /= norm.count;
  }
  const bool drifts = sums.first && norm.count;
  return {mean,
          rsqrtf(variance + norm.epsilon),
          norm.weight[channel],
          norm.bias[channel],
          drifts ? sums.first[channel] / norm.count : 0,
          drifts ? sums.second[channel] / norm.count : 0,
          variance};
}

// Eight threads work out the affines of the grid's channel block for all. The padding's are zero.
DEVICE const Affine* block_affines(const Normalization& norm, const Moments& sums, int channels) {
  __shared__ Affine affines[LANES];
  const int channel = blockIdx.y * LANES + threadIdx.x;
  if (threadIdx.x < LANES) affines[threadIdx.x] = channel < channels ? affine_of(norm, sums, channel) : Affine{};
  __syncthreads();
  return affines;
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
