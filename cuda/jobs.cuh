// Several independent jobs in one launch. A step has hundreds of small ones that nothing soon waits for, and a launch
// costs more than each of them. src/backend/cuda/merge.rs gathers them.
#pragma once

#include "common.cuh"

EXPORT constexpr int MOST_JOBS = 16;

template <class Job>
struct Jobs {
  // Each job's first block. Those of absent jobs lie past the grid.
  int starts[MOST_JOBS];
  Job jobs[MOST_JOBS];

  struct Own {
    const Job& job;
    int block;
  };

  // This block's job, and its number within that.
  DEVICE Own own() const {
    int index = -1;
    EACH (i, MOST_JOBS) index += int(blockIdx.x) >= starts[i];
    return {jobs[index], int(blockIdx.x) - starts[index]};
  }
};
