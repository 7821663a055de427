#define _GNU_SOURCE
#include "thread_pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <unistd.h>

enum {
    MOST_THREADS = 64, /* the work is bound by memory well before this */
    SPINS = 2000,      /* some tens of microseconds: about what sleeping and waking would cost */
};

/* The pool runs one job at a time. Whoever sets `taken` owns `job` and `workers`. */
static atomic_bool taken;
static int workers;
static struct job {
    ts_task task;
    void *context;
    int64_t count;
    _Alignas(64) _Atomic int64_t next;
} job;

/* A worker counts itself `inside` before it claims a seat. So once the owner has withdrawn the
   seats and seen nobody inside, nobody can reach the job, and late sleepers are not waited for. */
static _Alignas(64) atomic_int seats;
static _Alignas(64) atomic_int inside;

static pthread_mutex_t sleep_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t seats_offered = PTHREAD_COND_INITIALIZER;
static pthread_cond_t everyone_left = PTHREAD_COND_INITIALIZER;

static atomic_int user_limit = MOST_THREADS;
static int quota_limit = MOST_THREADS;

static int smaller(int64_t a, int b) { return a < b ? (int)a : b; }

static bool has_seats(void) { return seats > 0; }

static bool is_empty(void) { return inside == 0; }

static void wait_until(bool (*ready)(void), pthread_cond_t *changed) {
    for (int spin = 0; spin < SPINS; spin++) {
        if (ready()) return;
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        __asm__ volatile("isb");
#endif
    }
    pthread_mutex_lock(&sleep_lock);
    while (!ready()) pthread_cond_wait(changed, &sleep_lock);
    pthread_mutex_unlock(&sleep_lock);
}

static void wake(pthread_cond_t *changed, int sleepers) {
    /* Passing through the lock stops a waiter from missing the change between test and sleep. */
    pthread_mutex_lock(&sleep_lock);
    pthread_mutex_unlock(&sleep_lock);
    while (sleepers-- > 0) pthread_cond_signal(changed);
}

static void run_tasks(void) {
    for (int64_t index; (index = job.next++) < job.count;) job.task(job.context, index);
}

static bool claim_seat(void) {
    int free_seats = seats;
    while (free_seats > 0)
        if (atomic_compare_exchange_weak(&seats, &free_seats, free_seats - 1)) return true;
    return false;
}

static void *work(void *unused) {
    for (;;) {
        wait_until(has_seats, &seats_offered);
        inside++;
        if (claim_seat()) {
            /* Each worker wakes two more, which spares the owner a system call for every one. */
            if (has_seats()) wake(&seats_offered, 2);
            run_tasks();
        }
        if (--inside == 0) wake(&everyone_left, 1);
    }
    return unused;
}

/* If the system refuses a thread, the job runs on those there are. */
static void start_workers(int wanted) {
    /* Workers inherit this mask, so that signals go to threads that can act on them. Faults stay
       open: a blocked one would kill the process without its handler's traceback. */
    sigset_t blocked, before;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    for (pthread_t thread; workers < wanted && !pthread_create(&thread, NULL, work, NULL);) {
        pthread_setname_np(thread, "tenspan");
        pthread_detach(thread);
        workers++;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static void share_job(ts_task task, void *context, int64_t first, int64_t count, int helpers) {
    if (workers < helpers) start_workers(helpers);
    job.task = task;
    job.context = context;
    job.count = count;
    job.next = first;
    seats = helpers;
    wake(&seats_offered, smaller(helpers, 2));
    run_tasks();
    seats = 0;
    wait_until(is_empty, &everyone_left);
}

void ts_run_parallel(ts_task task, void *context, int64_t count) {
    int threads = count > 1 ? ts_thread_count() : 1;
    /* A caller that finds the pool taken never blocks: it works alone until the pool is free. */
    for (int64_t index = 0; index < count; index++) {
        int helpers = smaller(count - index, threads) - 1;
        if (helpers > 0 && !atomic_exchange(&taken, true)) {
            share_job(task, context, index, count, helpers);
            taken = false;
            return;
        }
        task(context, index);
    }
}

int ts_thread_count(void) {
    cpu_set_t allowed;
    long cpus = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                    ? CPU_COUNT(&allowed)
                    : sysconf(_SC_NPROCESSORS_ONLN);
    return cpus < 1 ? 1 : smaller(cpus, smaller(user_limit, quota_limit));
}

void ts_limit_threads(int limit) { user_limit = limit; }

/* A forked child has none of the workers, and they may have held the lock. */
static void forget_workers(void) {
    pthread_mutex_init(&sleep_lock, NULL);
    pthread_cond_init(&seats_offered, NULL);
    pthread_cond_init(&everyone_left, NULL);
    workers = seats = inside = 0;
    taken = false;
}

/* A container may see every CPU of its host, yet be stopped for using more than its share. */
static void read_cpu_quota(void) {
    FILE *file = fopen("/sys/fs/cgroup/cpu.max", "re");
    if (!file) return;
    long quota, period;
    if (fscanf(file, "%ld %ld", &quota, &period) == 2 && quota > 0 && period > 0)
        quota_limit = smaller((quota + period - 1) / period, MOST_THREADS);
    fclose(file);
}

__attribute__((constructor)) static void set_up(void) {
    read_cpu_quota();
    pthread_atfork(NULL, NULL, forget_workers);
}
