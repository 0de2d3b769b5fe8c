// The C interface to seedbank. docs/c.md is its manual.
//
// A function that can fail returns SEEDBANK_OK or the reason, and writes its results only on success.
// Strings are UTF-8, and end in a zero. Any thread may use a handle, and several may at once. Each
// handle is freed once, in any order, when no call is using it.

#ifndef SEEDBANK_H
#define SEEDBANK_H

// Generated from c/src by `SEEDBANK_WRITE_HEADER=1 cargo test --package seedbank-c`.

#include <stdbool.h>
#include <stdint.h>

// The number of words in the CPU engine, which is std::mt19937_64.
#define SEEDBANK_CPU_WORDS 312

// How a call has ended. After SEEDBANK_UNAVAILABLE, SEEDBANK_SESSION_EXPIRED or SEEDBANK_INTERNAL,
// a change may or may not have happened. After any other failure, nothing has changed.
typedef enum seedbank_status {
  SEEDBANK_OK = 0,
  // A value is missing, malformed or too long, or a handle was inherited through fork().
  SEEDBANK_INVALID_ARGUMENT = 1,
  // There is no such run, generator or state.
  SEEDBANK_NOT_FOUND = 2,
  // The name is taken, the key has another count, or the run has another root seed.
  SEEDBANK_ALREADY_EXISTS = 3,
  // An offset would pass 2^64 - 1, or the node has declared fewer devices.
  SEEDBANK_OUT_OF_RANGE = 4,
  // The run has been restored or deleted. Connect anew to go on from there.
  SEEDBANK_STALE_INCARNATION = 5,
  // The key is under a retired prefix.
  SEEDBANK_KEY_RETIRED = 6,
  // The server no longer knows whether an earlier attempt took effect.
  SEEDBANK_SESSION_EXPIRED = 7,
  // A stated limit would be passed.
  SEEDBANK_LIMIT_EXCEEDED = 8,
  // The server asks for a token, and got none that it knows.
  SEEDBANK_UNAUTHENTICATED = 9,
  // The token does not allow the call.
  SEEDBANK_PERMISSION_DENIED = 10,
  // No server answered in time.
  SEEDBANK_UNAVAILABLE = 11,
  // The server cannot write to its store.
  SEEDBANK_STORAGE = 12,
  // A file or a thread on this machine could not be used.
  SEEDBANK_IO = 13,
  // Anything else.
  SEEDBANK_INTERNAL = 14,
  // The run has come from a backup, and has been neither restored nor skipped ahead since.
  SEEDBANK_RUN_FENCED = 15,
} seedbank_status;

// A generator on the server.
typedef struct seedbank_generator seedbank_generator;

// A generator's state on loan from the server.
typedef struct seedbank_lease seedbank_lease;

// A connection to one run, in the first incarnation that it sees.
typedef struct seedbank_run seedbank_run;

// A string, which the call does not keep.
typedef const char *seedbank_text;

// The offsets from `offset` up to `offset + count`, in every subsequence of `seed`. A kernel passes
// the first two to curand_init.
typedef struct seedbank_reservation {
  uint64_t seed;
  uint64_t offset;
  uint64_t count;
} seedbank_reservation;

// Everything that decides a generator's future output.
typedef struct seedbank_state {
  uint64_t seed;
  uint64_t offset;
  // If this is false, the CPU engine is seeded from `seed`, and the next two are not read.
  bool has_cpu_engine;
  // The index of the next word, which libstdc++ prints after the words.
  uint32_t cpu_position;
  uint64_t cpu_words[SEEDBANK_CPU_WORDS];
} seedbank_state;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Takes the next `count` offsets, with a call to the server.
//
// The start and the length are rounded up to a multiple of `alignment`, where 0 counts as 1. With
// a `key` other than NULL, asking again gives the same range.
enum seedbank_status seedbank_reserve(const struct seedbank_generator *generator,
                                      uint64_t count,
                                      uint32_t alignment,
                                      seedbank_text key,
                                      struct seedbank_reservation *reservation);

// Sets the seed, zeroes the offset, reseeds the CPU engine and forgets the keys.
enum seedbank_status seedbank_manual_seed(const struct seedbank_generator *generator,
                                          uint64_t seed);

// Copies out the state, always with its CPU engine.
enum seedbank_status seedbank_get_state(const struct seedbank_generator *generator,
                                        struct seedbank_state *state);

// Replaces the state, and forgets the keys.
enum seedbank_status seedbank_set_state(const struct seedbank_generator *generator,
                                        const struct seedbank_state *state);

// Frees the handle, or does nothing for NULL. The generator stays on the server.
void seedbank_generator_free(struct seedbank_generator *generator);

// Borrows the generator's state. A thread gives it back whenever anyone else needs it, and takes it
// again afterwards.
enum seedbank_status seedbank_lease_acquire(const struct seedbank_generator *generator,
                                            struct seedbank_lease **lease);

// Takes the offsets that seedbank_reserve would have given, and mostly without a call.
enum seedbank_status seedbank_lease_reserve(const struct seedbank_lease *lease,
                                            uint64_t count,
                                            uint32_t alignment,
                                            struct seedbank_reservation *reservation);

// Returns how many offsets have been skipped because this process was paused or cut off for three
// seconds while another needed the state.
uint64_t seedbank_lease_skipped(const struct seedbank_lease *lease);

// Gives the state back, and frees the lease even on a failure. It does nothing for NULL. A process
// that ends without this skips the offsets that it had been lent and had not used.
enum seedbank_status seedbank_lease_release(struct seedbank_lease *lease);

// Connects to a run, which need not exist yet.
//
// `endpoints` is "host:port", a URL, or several with commas. NULL stands for SEEDBANK_ENDPOINT, or
// else 127.0.0.1:50051. A `name` of NULL stands for SEEDBANK_RUN, or else "default". Later calls
// are retried for `timeout_seconds`, or for 60 if that is 0. Credentials come from the environment.
enum seedbank_status seedbank_connect(seedbank_text endpoints,
                                      seedbank_text name,
                                      double timeout_seconds,
                                      struct seedbank_run **run);

// Makes sure that the run exists with this root seed, from which the devices' seeds are derived.
// Every worker of a job can call this.
enum seedbank_status seedbank_join(const struct seedbank_run *run, uint64_t root_seed);

// Frees a run, or does nothing for NULL. Its generators and leases go on working.
void seedbank_run_free(struct seedbank_run *run);

// Creates a named generator. With `exist_ok`, it accepts one that was created with this same seed,
// and leaves that where it is.
enum seedbank_status seedbank_set_random_seed_generator(const struct seedbank_run *run,
                                                        seedbank_text name,
                                                        uint64_t seed,
                                                        bool exist_ok,
                                                        struct seedbank_generator **generator);

// Looks up a named generator.
enum seedbank_status seedbank_get_random_seed_generator(const struct seedbank_run *run,
                                                        seedbank_text name,
                                                        struct seedbank_generator **generator);

// Gives the generator of a device such as "cpu" or "cuda:1", which the server makes on first use.
// `node` is the label of the device's node. NULL stands for SEEDBANK_NODE, or else for no label.
enum seedbank_status seedbank_default_generator(const struct seedbank_run *run,
                                                seedbank_text device,
                                                seedbank_text node,
                                                struct seedbank_generator **generator);

// Returns the text of this thread's last failure, which lasts until its next.
const char *seedbank_last_error(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* SEEDBANK_H */
