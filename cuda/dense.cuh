// Channel mixes and softmax of dense fp32 tensors, for one pixel.
#pragma once

#include "common.cuh"

EXPORT constexpr int MAX_MIXED_CHANNELS = 4;

// Where a pixel's channel lies, in a tensor of `channels`.
DEVICE size_t channel_at(int sample, int pixel, int area, int channels, int channel) {
  return size_t(sample) * (channels * area) + (channel * area + pixel);
}

EXPORT struct ChannelMixArgs {
  const float *x, *addend;
  float* out;
  int count, area, inputs, outputs;
  float weights[MAX_MIXED_CHANNELS][MAX_MIXED_CHANNELS], constant;

  DEVICE void run(int sample, int pixel) const {
    float values[MAX_MIXED_CHANNELS], sums[MAX_MIXED_CHANNELS];
    EACH (i, MAX_MIXED_CHANNELS) {
      values[i] = i < inputs ? x[channel_at(sample, pixel, area, inputs, i)] : 0;
      sums[i] = constant + (addend && i < outputs ? addend[channel_at(sample, pixel, area, outputs, i)] : 0);
    }
    EACH (i, MAX_MIXED_CHANNELS) {
      EACH (j, MAX_MIXED_CHANNELS) sums[i] += weights[i][j] * values[j];
      if (i < outputs) out[channel_at(sample, pixel, area, outputs, i)] = sums[i];
    }
  }
};

// With `dy`, this is the gradient of a softmax whose result was `x`.
EXPORT struct SoftmaxArgs {
  const float *x, *dy;
  float* out;
  int count, area, channels;

  // Calls `each(index, x, dy)` for a pixel's channels, which are loaded eight at a time.
  template <class Each>
  DEVICE void for_channels(int sample, int pixel, Each each) const {
    const size_t start = channel_at(sample, pixel, area, channels, 0);
    for (int first = 0; first < channels; first += LANES) {
      Lanes xs, dys;
      EACH (i, LANES) {
        const size_t at = start + min(first + i, channels - 1) * area;
        xs[i] = x[at], dys[i] = dy ? dy[at] : 0;
      }
      EACH (i, LANES)
        if (first + i < channels) each(start + (first + i) * area, xs[i], dys[i]);
    }
  }

  DEVICE void run(int sample, int pixel) const {
    float largest = -INFINITY, total = 0;
    if (dy) {
      for_channels(sample, pixel, [&](size_t, float y, float dy) { total += y * dy; });
      for_channels(sample, pixel, [&](size_t at, float y, float dy) { out[at] = y * (dy - total); });
    } else {
      for_channels(sample, pixel, [&](size_t, float z, float) { largest = max(largest, z); });
      for_channels(sample, pixel, [&](size_t, float z, float) { total += __expf(z - largest); });
      for_channels(sample, pixel, [&](size_t at, float z, float) { out[at] = __fdividef(__expf(z - largest), total); });
    }
  }
};
