// Muon's steps before and after its matrix products, which run on the convolution kernels. Those take a matrix as a
// feature map, with its shorter side as the channels. The grid is (pixels, channel block, matrix).
#include "common.cuh"

// Pixels to a thread.
EXPORT constexpr int BATCH = 2;

// `flat` is the velocity, or the weights. `squares` has one part for each block of a matrix.
EXPORT struct MuonArgs {
  const float *gradients, *finite, *rate;
  float *flat, *squares;
  Map map;
  int transposed;
  float momentum, epsilon, scale;

  DEVICE int pixel(int j) const { return (blockIdx.x * BATCH + j) * THREADS + threadIdx.x; }
  DEVICE bool holds(int j, int lane) const { return pixel(j) < map.area() && int(blockIdx.y) * LANES + lane < map.c; }

  DEVICE size_t index(int j, int lane) const {
    const int channel = blockIdx.y * LANES + lane;
    return size_t(blockIdx.z) * map.c * map.area() +
           (transposed ? pixel(j) * map.c + channel : channel * map.area() + pixel(j));
  }

  DEVICE void load(const float* values, Lanes (&out)[BATCH]) const {
    EACH (k, BATCH * LANES)
      out[k / LANES][k % LANES] = holds(k / LANES, k % LANES) ? values[index(k / LANES, k % LANES)] : 0;
  }

  DEVICE void store(const Lanes (&values)[BATCH]) const {
    EACH (k, BATCH * LANES)
      if (holds(k / LANES, k % LANES)) flat[index(k / LANES, k % LANES)] = values[k / LANES][k % LANES];
  }

  DEVICE int parts() const { return gridDim.x * gridDim.y; }
  // Nesterov's direction.
  DEVICE float nesterov(float gradient, float velocity) const { return gradient + momentum * (velocity - gradient); }
};

KERNEL(muon_velocity, MuonArgs) {
  float squares = 0;
  if (*args.finite != 0) {
    Lanes gradients[BATCH], velocity[BATCH];
    args.load(args.gradients, gradients), args.load(args.flat, velocity);
    EACH (j, BATCH)
      EACH (i, LANES) {
        velocity[j][i] += (1 - args.momentum) * (gradients[j][i] - velocity[j][i]);
        const float direction = args.nesterov(gradients[j][i], velocity[j][i]);
        squares += direction * direction;
      }
    args.store(velocity);
  }
  const float total = block_sums<1>(&squares);
  if (threadIdx.x == 0) args.squares[blockIdx.z * args.parts() + blockIdx.y * gridDim.x + blockIdx.x] = total;
}

KERNEL(muon_direction, MuonArgs) {
  float squares = 0;
  for (int part = threadIdx.x; part < args.parts(); part += THREADS)
    squares += args.squares[blockIdx.z * args.parts() + part];
  // With one value, every thread gets the block's sum.
  const float scale = 1 / (sqrtf(block_sums<1>(&squares)) + args.epsilon);
  // Loaded any earlier, these would spill around the square root.
  Lanes gradients[BATCH] = {}, velocity[BATCH] = {};
  if (*args.finite != 0) args.load(args.gradients, gradients), args.load(args.flat, velocity);
  EACH (j, BATCH) {
    Lanes out;
    EACH (i, LANES) out[i] = args.nesterov(gradients[j][i], velocity[j][i]) * scale;
    if (args.holds(j, 0)) *args.map.at(blockIdx.z, blockIdx.y, args.pixel(j)) = pack(out);
  }
}

KERNEL(muon_update, MuonArgs) {
  if (*args.finite == 0) return;
  Lanes weights[BATCH];
  args.load(args.flat, weights);
  EACH (j, BATCH)
    weights[j].add(unpack(args.map.load_if(args.holds(j, 0), blockIdx.z, blockIdx.y, args.pixel(j))),
                   -*args.rate * args.scale);
  args.store(weights);
}

EXPORT struct PolynomialArgs {
  const float *x, *squared;
  float* out;
  int count, side;
  float constant, linear, quadratic;
};

KERNEL(polynomial, PolynomialArgs) {
  const int i = thread_in_grid();
  if (i >= args.count) return;
  const bool on_diagonal = i / args.side % args.side == i % args.side;
  args.out[i] = args.linear * args.x[i] + args.quadratic * args.squared[i] + (on_diagonal ? args.constant : 0);
}
