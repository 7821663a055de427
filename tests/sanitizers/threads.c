/* Drives the thread pool, and the kernels through it, for ThreadSanitizer: several callers at once,
   jobs within jobs, and a limit that keeps changing. Usage: threads ROUNDS */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "kernels.h"

enum { PRETENDED_CPUS = 8, CALLERS = 3, MAX_TASKS = 24, ROWS = 8, COLUMNS = 1 << 17 };

/* Takes the place of libc's, as the pool would start a single worker on a small machine. */
int sched_getaffinity(pid_t process, size_t size, cpu_set_t *allowed) {
    CPU_ZERO_S(size, allowed);
    for (int cpu = 0; cpu < PRETENDED_CPUS; cpu++) CPU_SET_S(cpu, size, allowed);
    return 0;
}

#define CHECK(condition) \
    if (!(condition)) fprintf(stderr, "line %d: not %s\n", __LINE__, #condition), _exit(1)

static int rounds;

/* These counts are plain memory, so each hand-over that the pool fails to order is a race. */
static void count_call(void *calls, int64_t index) {
    ((int *)calls)[index]++;
    sched_yield();
}

static void run_counted(ts_task task, int count) {
    int calls[MAX_TASKS] = {0};
    ts_run_parallel(task, calls, count);
    for (int index = 0; index < MAX_TASKS; index++) CHECK(calls[index] == (index < count));
}

static void nest(void *calls, int64_t index) {
    run_counted(count_call, index % 5);
    ((int *)calls)[index]++;
}

static void *call_pool(void *caller) {
    unsigned seed = (uintptr_t)caller;
    for (int round = 0; round < 200 * rounds; round++) {
        if (rand_r(&seed) % 8 == 0) ts_limit_threads(1 + rand_r(&seed) % PRETENDED_CPUS);
        if (rand_r(&seed) % 32 == 0) usleep(2000); /* long enough for the workers to sleep */
        run_counted(rand_r(&seed) % 4 ? count_call : nest, rand_r(&seed) % (MAX_TASKS + 1));
    }
    return NULL;
}

/* The kernels rearrange their views, so each call gets new ones. */
#define BY_ROWS(data, type) &(ts_view){(char *)(data), 0, type, 2, {ROWS, COLUMNS}, {COLUMNS, 1}}
#define BY_COLUMNS(data, type) &(ts_view){(char *)(data), 0, type, 2, {ROWS, COLUMNS}, {1, ROWS}}
/* Neighbouring rows share a byte, which two threads must not both write. */
#define ODD_ROWS(data, type) \
    &(ts_view){(char *)(data), 1, type, 2, {ROWS, COLUMNS}, {COLUMNS + 1, 1}}

static void *call_kernels(void *unused) {
    float *values = calloc(ROWS * COLUMNS, sizeof(float));
    void *other = calloc(ROWS * COLUMNS, sizeof(float));
    ts_tolerance exact = {0};
    for (int round = 0; round < rounds; round++) {
        ts_tally tally = {0};
        ts_row_metrics rows[ROWS];
        for (int index = 0; index < ROWS * COLUMNS; index++) values[index] = index % 3;

        ts_convert(ODD_ROWS(other, INT4), BY_ROWS(values, FLOAT32), false, false);
        CHECK(ts_compare(ODD_ROWS(other, INT4), BY_ROWS(values, FLOAT32), exact, &tally));
        CHECK(tally.mismatches == 0);

        ts_convert(BY_COLUMNS(other, BFLOAT16), BY_ROWS(values, FLOAT32), false, false);
        ts_float_power(BY_ROWS(values, FLOAT32), BY_ROWS(values, FLOAT32), 2);
        tally = (ts_tally){0};
        CHECK(ts_compare_logits(BY_COLUMNS(other, BFLOAT16), BY_ROWS(values, FLOAT32), exact,
                                &tally, rows));
        CHECK(tally.mismatches == ROWS * COLUMNS / 3); /* squaring changed the twos */
    }
    free(values);
    free(other);
    return unused;
}

static bool never(void) { return false; }

static void run_callers(void *(*call)(void *)) {
    pthread_t callers[CALLERS];
    for (uintptr_t caller = 0; caller < CALLERS; caller++)
        CHECK(pthread_create(&callers[caller], NULL, call, (void *)caller) == 0);
    for (int caller = 0; caller < CALLERS; caller++) pthread_join(callers[caller], NULL);
}

int main(int count, char **arguments) {
    CHECK(count == 2 && (rounds = atoi(arguments[1])) > 0);
    CHECK(ts_thread_count() == PRETENDED_CPUS);
    ts_use_hooks(ts_run_parallel, never);
    run_callers(call_pool);
    ts_limit_threads(PRETENDED_CPUS);
    call_kernels(NULL); /* alone, so that every job is shared */
    run_callers(call_kernels);
}
