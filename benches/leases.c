// The C side of benches/leases.py. It prints the nanoseconds of a mutex and an addition, which is
// what Paddle's IncrementOffset does, and those of a leased reservation.

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include <seedbank.h>

enum { TURNS = 30000000 };

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static volatile uint64_t offset;

static void check(seedbank_status status) {
  if (status == SEEDBANK_OK) return;
  fprintf(stderr, "%s\n", seedbank_last_error());
  exit(1);
}

static double nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1e9 + now.tv_nsec;
}

int main(int count, char **arguments) {
  if (count != 2) return 2;
  seedbank_run *run;
  seedbank_generator *generator;
  seedbank_lease *lease;
  seedbank_reservation range;
  // This starts a thread. Until a process has one, glibc's mutex uses no atomic instruction.
  check(seedbank_connect(arguments[1], "c", 0, &run));
  check(seedbank_set_random_seed_generator(run, "g", 7, true, &generator));
  check(seedbank_lease_acquire(generator, &lease));

  double start = nanoseconds();
  for (int turn = 0; turn < TURNS; turn++) {
    pthread_mutex_lock(&mutex);
    offset += 4;
    pthread_mutex_unlock(&mutex);
  }
  double middle = nanoseconds();
  for (int turn = 0; turn < TURNS; turn++) check(seedbank_lease_reserve(lease, 4, 4, &range));
  printf("%f %f\n", (middle - start) / TURNS, (nanoseconds() - middle) / TURNS);

  check(seedbank_lease_release(lease));
  seedbank_generator_free(generator);
  seedbank_run_free(run);
}
