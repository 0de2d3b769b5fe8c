// Holds a lease on cuda:0. For each number that it reads, it reserves that many offsets and prints
// the seed and the offset. When the run has been restored, it joins it again.

#include <iostream>
#include <optional>

#include "generator.h"

int main() {
  // As in Paddle, it is destroyed only at exit.
  static std::optional<Generator> generator(std::in_place, 1234, "cuda:0");
  for (uint64_t count; std::cin >> count;) {
    std::pair<uint64_t, uint64_t> range;
    try {
      range = generator->IncrementOffset(count);
    } catch (const SeedbankError &error) {
      if (error.status != SEEDBANK_STALE_INCARNATION) throw;
      range = generator.emplace(1234, "cuda:0").IncrementOffset(count);
    }
    std::cout << range.first << ' ' << range.second << std::endl;
  }
}
