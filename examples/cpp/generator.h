// The part of Paddle's phi::Generator that kernels use, on a seedbank lease.

#pragma once

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <utility>

#include <seedbank.h>

struct SeedbankError : std::runtime_error {
  explicit SeedbankError(seedbank_status status)
      : std::runtime_error(seedbank_last_error()), status(status) {}
  seedbank_status status;
};

class Generator {
public:
  // Leases a device's generator, from the server and the run that the environment names.
  Generator(uint64_t root_seed, const char *device) {
    auto run = Make(seedbank_connect, seedbank_run_free, nullptr, nullptr, 0.0);
    Check(seedbank_join(run.get(), root_seed));
    generator_ = Make(seedbank_default_generator, seedbank_generator_free, run.get(), device, nullptr);
    lease_ = Make(seedbank_lease_acquire, seedbank_lease_release, generator_.get());
  }

  // Returns the seed and the offset for a kernel whose threads each draw `increment` 32-bit words.
  std::pair<uint64_t, uint64_t> IncrementOffset(uint64_t increment) {
    seedbank_reservation range;
    Check(seedbank_lease_reserve(lease_.get(), increment, 1, &range));
    return {range.seed, range.offset};
  }

  void SetCurrentSeed(uint64_t seed) { Check(seedbank_manual_seed(generator_.get(), seed)); }

  seedbank_state GetState() {
    seedbank_state state;
    Check(seedbank_get_state(generator_.get(), &state));
    return state;
  }

  void SetState(const seedbank_state &state) { Check(seedbank_set_state(generator_.get(), &state)); }

private:
  static void Check(seedbank_status status) {
    if (status != SEEDBANK_OK) throw SeedbankError(status);
  }

  template <class Open, class Result, class Handle, class... Arguments>
  static std::shared_ptr<Handle> Make(Open open, Result (*close)(Handle *), Arguments... arguments) {
    Handle *handle;
    Check(open(arguments..., &handle));
    return {handle, close};
  }

  std::shared_ptr<seedbank_generator> generator_;
  std::shared_ptr<seedbank_lease> lease_;
};
