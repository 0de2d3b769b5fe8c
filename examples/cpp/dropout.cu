// Launches a dropout kernel with a seed and an offset from a lease, and prints what it has dropped.
// nvcc builds it for a GPU. A C++ compiler builds it for the host, where the threads take turns.
//
//   dropout [LAUNCHES]

#include <cinttypes>
#include <cstdio>
#include <string>
#include <vector>

#include <cuda_runtime.h>
#ifndef __CUDACC__
#define QUALIFIERS static inline
#endif
#include <curand_kernel.h>

#include "generator.h"

constexpr int kThreads = 8, kValues = 64;
constexpr float kDropped = 0.25f;

__device__ void DropFour(float *values, int thread, uint64_t seed, uint64_t offset) {
  curandStatePhilox4_32_10_t state;
  curand_init(seed, thread, offset, &state);
  for (int first = 4 * thread; first < kValues; first += 4 * kThreads) {
    float4 four = curand_uniform4(&state);
    const float draws[] = {four.x, four.y, four.z, four.w};
    for (int i = 0; i < 4; i++) values[first + i] *= draws[i] < kDropped ? 0 : 1 / (1 - kDropped);
  }
}

#ifdef __CUDACC__
__global__ void Dropout(float *values, uint64_t seed, uint64_t offset) {
  DropFour(values, threadIdx.x, seed, offset);
}

static void Check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

static void Launch(std::vector<float> &values, uint64_t seed, uint64_t offset) {
  float *on_gpu;
  Check(cudaMalloc(&on_gpu, kValues * sizeof(float)));
  Check(cudaMemcpy(on_gpu, values.data(), kValues * sizeof(float), cudaMemcpyHostToDevice));
  Dropout<<<1, kThreads>>>(on_gpu, seed, offset);
  Check(cudaGetLastError());
  Check(cudaMemcpy(values.data(), on_gpu, kValues * sizeof(float), cudaMemcpyDeviceToHost));
  Check(cudaFree(on_gpu));
}
#else
static void Launch(std::vector<float> &values, uint64_t seed, uint64_t offset) {
  for (int thread = 0; thread < kThreads; thread++) DropFour(values.data(), thread, seed, offset);
}
#endif

int main(int count, char **arguments) try {
  Generator generator(1234, "cuda:0");
  for (int left = count > 1 ? std::stoi(arguments[1]) : 3; left > 0; left--) {
    std::vector<float> values(kValues, 1);
    auto [seed, offset] = generator.IncrementOffset(kValues / kThreads);
    Launch(values, seed, offset);

    printf("%" PRIu64 " %" PRIu64 " ", seed, offset);
    for (float value : values) putchar(value == 0 ? '.' : '#');
    putchar('\n');
  }
} catch (const std::exception &error) {
  fprintf(stderr, "dropout: %s\n", error.what());
  return 1;
}
