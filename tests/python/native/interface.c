// Calls every function of seedbank.h, from C, with good and bad arguments.

#include <assert.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include <seedbank.h>

#define OK(call) assert((call) == SEEDBANK_OK || !puts(seedbank_last_error()))
#define FAILS(call, status, text) assert((call) == status && strstr(seedbank_last_error(), text))

enum { THREADS = 3, TURNS = 100000 };
static char is_taken[THREADS * TURNS];

static void *take_turns(void *lease) {
  for (int turn = 0; turn < TURNS; turn++) {
    seedbank_reservation range;
    OK(seedbank_lease_reserve(lease, 1, 1, &range));
    assert(range.offset < sizeof is_taken && !is_taken[range.offset]++);
  }
  return NULL;
}

int main(void) {
  seedbank_run *run;
  seedbank_generator *generator, *same, *gpu;
  seedbank_lease *lease;
  seedbank_reservation range;
  seedbank_state state;

  FAILS(seedbank_connect("no port", NULL, 0, &run), SEEDBANK_INVALID_ARGUMENT, "no port");
  FAILS(seedbank_connect(NULL, "\xff", 0, &run), SEEDBANK_INVALID_ARGUMENT, "not UTF-8");
  FAILS(seedbank_connect(NULL, NULL, -1, &run), SEEDBANK_INVALID_ARGUMENT, "timeout");
  FAILS(seedbank_connect(NULL, NULL, 0, NULL), SEEDBANK_INVALID_ARGUMENT, "NULL");
  OK(seedbank_connect(NULL, "job", 1e15, &run));
  OK(seedbank_join(run, 1234));
  FAILS(seedbank_join(run, 1), SEEDBANK_ALREADY_EXISTS, "root seed");
  FAILS(seedbank_join(NULL, 1), SEEDBANK_INVALID_ARGUMENT, "the run is NULL");

  FAILS(seedbank_get_random_seed_generator(run, "g", &same), SEEDBANK_NOT_FOUND, "\"g\"");
  OK(seedbank_set_random_seed_generator(run, "g", 42, false, &generator));
  FAILS(seedbank_set_random_seed_generator(run, "g", 42, false, &same), SEEDBANK_ALREADY_EXISTS, "g");
  OK(seedbank_get_random_seed_generator(run, "g", &same));
  FAILS(seedbank_default_generator(run, "cuda:x", NULL, &gpu), SEEDBANK_INVALID_ARGUMENT, "index");
  OK(seedbank_default_generator(run, "cuda:1", "node3", &gpu));
  seedbank_run_free(run);

  for (int again = 0; again < 2; again++) {
    OK(seedbank_reserve(generator, 5, 4, "step0", &range));
    assert(range.seed == 42 && range.offset == 0 && range.count == 8);
  }
  FAILS(seedbank_reserve(generator, 0, 0, NULL, &range), SEEDBANK_INVALID_ARGUMENT, "count is 0");
  FAILS(seedbank_reserve(generator, UINT64_MAX, 0, NULL, &range), SEEDBANK_OUT_OF_RANGE, "2^64");

  OK(seedbank_get_state(same, &state));
  assert(state.seed == 42 && state.offset == 8);
  state.offset = 77;
  OK(seedbank_set_state(gpu, &state));
  state.cpu_position = 313;
  FAILS(seedbank_set_state(gpu, &state), SEEDBANK_INVALID_ARGUMENT, "313");
  OK(seedbank_set_state(same, &(seedbank_state){.seed = 9, .offset = 3}));

  OK(seedbank_lease_acquire(generator, &lease));
  seedbank_generator_free(generator);
  OK(seedbank_lease_reserve(lease, 1, 0, &range));
  assert(range.seed == 9 && range.offset == 3);
  FAILS(seedbank_lease_reserve(lease, 0, 1, &range), SEEDBANK_INVALID_ARGUMENT, "count is 0");
  FAILS(seedbank_lease_reserve(lease, 1, 1, NULL), SEEDBANK_INVALID_ARGUMENT, "NULL");
  OK(seedbank_manual_seed(same, 5));

  pthread_t threads[THREADS];
  for (int i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, take_turns, lease);
  for (int i = 0; i < 20; i++) OK(seedbank_get_state(same, &state));
  for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);

  OK(seedbank_lease_reserve(lease, 1, 1, &range));
  if (fork() == 0) {
    FAILS(seedbank_lease_reserve(lease, 1, 1, &range), SEEDBANK_INVALID_ARGUMENT, "forked");
    FAILS(seedbank_get_state(same, &state), SEEDBANK_INVALID_ARGUMENT, "forked");
    OK(seedbank_lease_release(lease));
    seedbank_generator_free(same);
    OK(seedbank_connect(NULL, "job", 0, &run));
    OK(seedbank_get_random_seed_generator(run, "g", &same));
    OK(seedbank_reserve(same, 1, 1, NULL, &range));
    _exit(range.offset != THREADS * TURNS + 1);
  }
  int status;
  assert(wait(&status) > 0 && status == 0);

  OK(seedbank_lease_reserve(lease, 1, 1, &range));
  assert(range.offset == THREADS * TURNS + 2 && seedbank_lease_skipped(lease) == 0);
  OK(seedbank_lease_release(lease));
  seedbank_generator_free(same);
  seedbank_generator_free(gpu);
  seedbank_run_free(NULL);
  seedbank_generator_free(NULL);
  OK(seedbank_lease_release(NULL));
}
