// Binary cross-entropy plus Dice, from logits and a map of class indices: one pass for the sums and one for the
// gradient. The grid is (pixels, channel block, sample).
#include "common.cuh"

constexpr int IGNORED = 255;
constexpr float DICE_EPSILON = 1e-5f;
enum Sums { ENTROPY, OVERLAP, PREDICTED, TRUTH, PIXELS, SUMS };

// `sums` is [class][SUMS], with an axis of parts after them as the output of `loss_sums`.
EXPORT struct LossArgs {
  Map logits;
  const uint8_t* labels;
  float* sums;
  const float* dy;
  Map out;
  // From one pixel to the next in the labels. After each slice of `rows`, `skipped` rows of them are passed over.
  int stride, rows, skipped, label_rows;
  float bce_weight;

  DEVICE int label(int n, int pixel) const {
    const int row = pixel / logits.w, y = row * stride + (skipped ? row / rows * skipped : 0);
    return labels[(size_t(n) * label_rows + y) * logits.w * stride + pixel % logits.w * stride];
  }
};

SHARING_KERNEL(loss_sums, LossArgs, 3) {
  const int first = blockIdx.y * LANES;
  float sums[SUMS][LANES] = {};
  for (int n = blockIdx.z; n < args.logits.n; n += gridDim.z) {
#pragma unroll 4
    for (int pixel = thread_in_grid(); pixel < args.logits.area(); pixel += gridDim.x * THREADS) {
      const Lanes z = unpack(*args.logits.at(n, blockIdx.y, pixel));
      const int label = args.label(n, pixel);
      EACH (i, LANES)
        if (first + i < args.logits.c && label != IGNORED) {
          const float t = label == first + i + 1, p = sigmoid(z[i]);
          // This form of the cross-entropy neither overflows nor cancels.
          sums[ENTROPY][i] += (z[i] < 0 ? 0 : z[i]) - z[i] * t + log1pf(__expf(-fabsf(z[i])));
          sums[OVERLAP][i] += p * t, sums[PREDICTED][i] += p, sums[TRUTH][i] += t, sums[PIXELS][i] += 1;
        }
    }
  }
  EACH (k, SUMS) {
    const float total = block_sums<LANES>(sums[k]);
    const int channel = first + threadIdx.x;
    if (threadIdx.x < LANES && channel < args.logits.c) store_part(args.sums, channel * SUMS + k, total);
  }
}

// What divides one class's cross-entropy and its overlap.
DEVICE float pixels_of(const float* sums) { return max(sums[PIXELS], 1.f); }
DEVICE float size_of(const float* sums) { return sums[PREDICTED] + sums[TRUTH] + DICE_EPSILON; }

EXPORT struct LossValueArgs {
  const float *sums, *addend;
  float* out;
  int classes;
  float bce_weight;
};

KERNEL(loss_value, LossValueArgs) {
  float own = 0;
  for (int c = threadIdx.x; c < args.classes; c += THREADS) {
    const float* sums = args.sums + c * SUMS;
    own += args.bce_weight * sums[ENTROPY] / pixels_of(sums) + 1 - 2 * sums[OVERLAP] / size_of(sums);
  }
  const float total = block_sums<1>(&own);
  if (threadIdx.x == 0) *args.out = total / args.classes + (args.addend ? *args.addend : 0);
}

KERNEL(loss_gradient, LossArgs) {
  __shared__ Lanes entropy, everywhere, on_truth;
  const int first = blockIdx.y * LANES, classes = args.logits.c;
  if (threadIdx.x < LANES && first + int(threadIdx.x) < classes) {
    const float *sums = args.sums + (first + threadIdx.x) * SUMS, scale = *args.dy / classes, size = size_of(sums);
    entropy[threadIdx.x] = scale * args.bce_weight / pixels_of(sums);
    everywhere[threadIdx.x] = scale * 2 * sums[OVERLAP] / (size * size);
    on_truth[threadIdx.x] = scale * 2 / size;
  }
  __syncthreads();
  for (int pixel = thread_in_grid(); pixel < args.logits.area(); pixel += gridDim.x * THREADS) {
    const Lanes z = unpack(*args.logits.at(blockIdx.z, blockIdx.y, pixel));
    const int label = args.label(blockIdx.z, pixel);
    Lanes out = {};
    EACH (i, LANES)
      if (first + i < classes && label != IGNORED) {
        const float t = label == first + i + 1, p = sigmoid(z[i]);
        out[i] = entropy[i] * (p - t) + (everywhere[i] - on_truth[i] * t) * (p - p * p);
      }
    *args.out.at(blockIdx.z, blockIdx.y, pixel) = pack(out);
  }
}
