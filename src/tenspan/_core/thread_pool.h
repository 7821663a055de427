/* A small pool of worker threads. OpenMP would clash with frameworks' own copies and with fork. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef void (*ts_task)(void *context, int64_t index);

/* Calls task(context, i) once for each i in [0, count), in any order, and waits for them all. */
void ts_run_parallel(ts_task task, void *context, int64_t count);

/* The same in two halves, between which the workers run while the caller does something else.
   False says that no worker is free, and that nothing was started. */
bool ts_start_parallel(ts_task task, void *context, int64_t count);
void ts_finish_parallel(void);

/* How many threads, the caller among them, a job may use. */
int ts_thread_count(void);
void ts_limit_threads(int limit);
