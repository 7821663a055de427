/* A small pool of worker threads. OpenMP would clash with frameworks' own copies and with fork. */
#pragma once

#include <stdint.h>

typedef void (*ts_task)(void *context, int64_t index);

/* Calls task(context, i) once for each i in [0, count), in any order, and waits for them all. */
void ts_run_parallel(ts_task task, void *context, int64_t count);

/* How many threads, the caller among them, a job may use. */
int ts_thread_count(void);
void ts_limit_threads(int limit);
