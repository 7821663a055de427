#define _GNU_SOURCE
#include "thread_pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <unistd.h>

enum {
    MOST_THREADS = 64, /* the work is bound by memory well before this */
    SPINS = 2000,      /* some tens of microseconds: about what sleeping and waking would cost */
};

/* The pool runs one job at a time. Whoever sets `taken` owns the variables of this paragraph. */
static atomic_bool taken;
static int workers;
static pthread_t worker_threads[MOST_THREADS];
static cpu_set_t worker_cpus;
static struct job {
    ts_task task;
    void *context;
    int threads;
    /* Each thread starts on its own run of tasks, and then helps with the others. So it streams
       through pages that no other faults in, and a repeated call finds its data in the cache. */
    struct share {
        _Alignas(64) _Atomic int64_t next;
        int64_t end;
    } shares[MOST_THREADS];
} job;

/* A worker counts itself `inside` before it claims a seat. So once the owner has withdrawn the
   seats and seen nobody inside, nobody can reach the job, and late sleepers are not waited for. */
static _Alignas(64) atomic_int seats;
static _Alignas(64) atomic_int inside;

static pthread_mutex_t sleep_lock = PTHREAD_MUTEX_INITIALIZER;
typedef struct {
    pthread_cond_t changed;
    atomic_int sleepers;
} event;
static _Alignas(64) event seats_offered = {PTHREAD_COND_INITIALIZER};
static event everyone_left = {PTHREAD_COND_INITIALIZER};

static atomic_int thread_limit = MOST_THREADS;

static int smaller(int64_t a, int b) { return a < b ? (int)a : b; }

static bool has_seats(void) { return seats > 0; }

static bool is_empty(void) { return inside == 0; }

static void wait_until(bool (*ready)(void), event *news) {
    for (int spin = 0; spin < SPINS; spin++) {
        if (ready()) return;
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        __asm__ volatile("isb");
#endif
    }
    pthread_mutex_lock(&sleep_lock);
    news->sleepers++;
    while (!ready()) pthread_cond_wait(&news->changed, &sleep_lock);
    news->sleepers--;
    pthread_mutex_unlock(&sleep_lock);
}

static void wake(event *news, int count) {
    if (news->sleepers == 0) return;
    /* Passing through the lock stops a waiter from missing the change between test and sleep. */
    pthread_mutex_lock(&sleep_lock);
    pthread_mutex_unlock(&sleep_lock);
    while (count-- > 0) pthread_cond_signal(&news->changed);
}

static void run_tasks(int own_share) {
    for (int turn = 0; turn < job.threads; turn++) {
        struct share *share = &job.shares[(own_share + turn) % job.threads];
        for (int64_t index; share->next < share->end && (index = share->next++) < share->end;)
            job.task(job.context, index);
    }
}

static void *work(void *number) {
    for (;;) {
        wait_until(has_seats, &seats_offered);
        /* Each worker wakes two more, which spares the owner a system call for every one. It does
           so before it enters, since the owner waits for all who are inside. */
        if (seats > 1) wake(&seats_offered, 2);
        inside++;
        if (seats-- > 0) run_tasks(1 + (intptr_t)number % (job.threads - 1));
        if (--inside == 0) wake(&everyone_left, 1);
    }
    return NULL;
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
    for (; workers < wanted; workers++) {
        pthread_t *thread = &worker_threads[workers];
        if (pthread_create(thread, NULL, work, (void *)(intptr_t)workers)) break;
        pthread_setname_np(*thread, "tenspan");
        pthread_detach(*thread);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

/* Setting the affinity of a process moves only one thread, so the workers follow their caller. */
static void move_workers(const cpu_set_t *cpus) {
    if (CPU_COUNT(cpus) == 0 || CPU_EQUAL(cpus, &worker_cpus)) return;
    worker_cpus = *cpus;
    for (int i = 0; i < workers; i++) pthread_setaffinity_np(worker_threads[i], sizeof *cpus, cpus);
}

static void share_job(ts_task task, void *context, int64_t first, int64_t count, int threads) {
    const int helpers = threads - 1;
    if (workers < helpers) start_workers(helpers);
    job.task = task;
    job.context = context;
    job.threads = threads;
    for (int i = 0; i < threads; i++) {
        atomic_init(&job.shares[i].next, first + (count - first) * i / threads);
        job.shares[i].end = first + (count - first) * (i + 1) / threads;
    }
    seats = helpers;
    wake(&seats_offered, smaller(helpers, 2));
    run_tasks(0);
    seats = 0;
    wait_until(is_empty, &everyone_left);
}

/* Leaves `allowed` empty on a machine with more CPUs than it can hold. */
static int count_threads(cpu_set_t *allowed) {
    CPU_ZERO(allowed);
    long cpus = sched_getaffinity(0, sizeof *allowed, allowed) == 0 ? CPU_COUNT(allowed)
                                                                    : sysconf(_SC_NPROCESSORS_ONLN);
    return cpus < 1 ? 1 : smaller(cpus, thread_limit);
}

void ts_run_parallel(ts_task task, void *context, int64_t count) {
    cpu_set_t allowed;
    const int most = count > 1 ? count_threads(&allowed) : 1;
    /* A caller that finds the pool taken never blocks: it works alone until the pool is free. */
    for (int64_t index = 0; index < count; index++) {
        int threads = smaller(count - index, most);
        if (threads > 1 && !atomic_exchange(&taken, true)) {
            move_workers(&allowed);
            share_job(task, context, index, count, threads);
            taken = false;
            return;
        }
        task(context, index);
    }
}

int ts_thread_count(void) { return count_threads(&(cpu_set_t){0}); }

void ts_limit_threads(int limit) { thread_limit = smaller(limit, MOST_THREADS); }

/* A forked child has none of the workers, and they may have held the lock. */
static void forget_workers(void) {
    pthread_mutex_init(&sleep_lock, NULL);
    pthread_cond_init(&seats_offered.changed, NULL);
    pthread_cond_init(&everyone_left.changed, NULL);
    workers = 0;
    seats = 0;
    inside = 0;
    seats_offered.sleepers = 0;
    everyone_left.sleepers = 0;
    taken = false;
}

__attribute__((constructor)) static void set_up(void) {
    pthread_atfork(NULL, NULL, forget_workers);
}
