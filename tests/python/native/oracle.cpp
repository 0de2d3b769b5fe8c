// Writes raw values from the real libstdc++, or from cuRAND's device code compiled for the host.
//
//   oracle mt19937_64|minstd SEED LOW MAX COUNT
//   oracle u32|uniform|uniform64|normal SEED SUBSEQUENCE OFFSET COUNT

#include <cstdio>
#include <random>
#include <string>

#include <cuda_runtime.h>
#define QUALIFIERS static inline
#include <curand_kernel.h>

template <class Draw> static int emit(const char *count, Draw draw) {
  for (auto left = std::stoull(count); left > 0; left--) {
    auto value = draw();
    fwrite(&value, sizeof value, 1, stdout);
  }
  return 0;
}

template <class Engine> static int randint(char **arguments) {
  Engine engine(std::stoull(arguments[2]));
  std::uniform_int_distribution<int64_t> range(std::stoll(arguments[3]), std::stoll(arguments[4]));
  return emit(arguments[5], [&] { return range(engine); });
}

int main(int, char **arguments) {
  std::string kind = arguments[1];
  if (kind == "mt19937_64") return randint<std::mt19937_64>(arguments);
  if (kind == "minstd") return randint<std::minstd_rand>(arguments);

  curandStatePhilox4_32_10_t state;
  curand_init(std::stoull(arguments[2]), std::stoull(arguments[3]), std::stoull(arguments[4]), &state);
  if (kind == "u32") return emit(arguments[5], [&] { return curand(&state); });
  if (kind == "uniform") return emit(arguments[5], [&] { return curand_uniform(&state); });
  if (kind == "normal") return emit(arguments[5], [&] { return curand_normal(&state); });
  // This one gives two values at a time.
  return emit(arguments[5], [&] { return curand_uniform2_double(&state); });
}
