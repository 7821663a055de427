#define _GNU_SOURCE
#include "thread_pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <unistd.h>

enum {
    MAX_THREADS = 64, /* the work is bound by memory well before this */
    SPINS = 2000,      /* some tens of microseconds: about what sleeping and waking would cost */
    LONG_JOB = 4,      /* tasks for each thread */
};

/* The pool runs one job at a time. Whoever sets `taken` owns the variables of this paragraph. */
static atomic_bool taken;
static int workers;
static pthread_t worker_threads[MAX_THREADS];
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
    } shares[MAX_THREADS];
} job;

/* An offer is a job's number times MAX_THREADS, plus how many workers it wants: the first ones,
   so that each gets the same share every time. A worker counts itself `inside` before it looks
   again. So once the owner has withdrawn the offer and seen nobody inside, nobody can reach the
   job, and late sleepers are not waited for. */
static _Alignas(64) _Atomic uint64_t offer;
static _Alignas(64) atomic_int inside;

/* Where one thread sleeps. */
typedef struct {
    _Alignas(64) pthread_mutex_t lock;
    pthread_cond_t changed;
    atomic_bool asleep;
} wait_point;
static wait_point worker_waits[MAX_THREADS], owner_wait;

static atomic_int thread_limit = MAX_THREADS;

static int smaller(int64_t a, int b) { return a < b ? (int)a : b; }

typedef struct {
    int number;
    uint64_t last_offer;
} worker;

static bool takes_offer(worker *self) {
    const uint64_t now = offer;
    if (now == self->last_offer || self->number >= (int)(now % MAX_THREADS)) return false;
    self->last_offer = now;
    return true;
}

static bool is_empty(worker *nobody) { return inside == 0; }

static void wait_until(bool (*ready)(worker *), worker *self, wait_point *own) {
    for (int spin = 0; spin < SPINS; spin++) {
        if (ready(self)) return;
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        __asm__ volatile("isb");
#endif
    }
    pthread_mutex_lock(&own->lock);
    own->asleep = true;
    while (!ready(self)) pthread_cond_wait(&own->changed, &own->lock);
    own->asleep = false;
    pthread_mutex_unlock(&own->lock);
}

static void wake(wait_point *other) {
    if (!other->asleep) return;
    /* Passing through the lock stops a waiter from missing the change between test and sleep. */
    pthread_mutex_lock(&other->lock);
    pthread_mutex_unlock(&other->lock);
    pthread_cond_signal(&other->changed);
}

static void wake_workers(int first, int end) {
    for (int number = first; number < end; number++) wake(&worker_waits[number]);
}

static void run_tasks(int own_share) {
    for (int turn = 0; turn < job.threads; turn++) {
        struct share *share = &job.shares[(own_share + turn) % job.threads];
        for (int64_t index; share->next < share->end && (index = share->next++) < share->end;)
            job.task(job.context, index);
    }
}

static void *work(void *number) {
    for (worker self = {(intptr_t)number};;) {
        wait_until(takes_offer, &self, &worker_waits[self.number]);
        /* Each wakes two more, before it enters: the owner waits for all who are inside. */
        const int first = 2 * self.number + 2;
        wake_workers(first, smaller(first + 2, self.last_offer % MAX_THREADS));
        inside++;
        if (offer == self.last_offer) run_tasks(1 + self.number);
        if (--inside == 0) wake(&owner_wait);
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

static bool start_job(ts_task task, void *context, int64_t first, int64_t count, int most,
                      const cpu_set_t *allowed) {
    const int threads = smaller(count - first, most), helpers = threads - 1;
    if (helpers < 1 || atomic_exchange(&taken, true)) return false;
    move_workers(allowed);
    if (workers < helpers) start_workers(helpers);
    job.task = task;
    job.context = context;
    job.threads = threads;
    for (int i = 0; i < threads; i++) {
        atomic_init(&job.shares[i].next, first + (count - first) * i / threads);
        job.shares[i].end = first + (count - first) * (i + 1) / threads;
    }
    offer += MAX_THREADS + helpers;
    /* A short job cannot repay a system call for each sleeper. A long one would lose more by
       waiting for them to wake one another. */
    wake_workers(0, count - first >= LONG_JOB * threads ? helpers : smaller(2, helpers));
    return true;
}

void ts_finish_parallel(void) {
    run_tasks(0);
    offer -= offer % MAX_THREADS;
    wait_until(is_empty, NULL, &owner_wait);
    taken = false;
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
        if (start_job(task, context, index, count, most, &allowed)) {
            ts_finish_parallel();
            return;
        }
        task(context, index);
    }
}

bool ts_start_parallel(ts_task task, void *context, int64_t count) {
    cpu_set_t allowed;
    return count > 1 && start_job(task, context, 0, count, count_threads(&allowed), &allowed);
}

int ts_thread_count(void) { return count_threads(&(cpu_set_t){0}); }

void ts_limit_threads(int limit) { thread_limit = smaller(limit, MAX_THREADS); }

static void init_wait_point(wait_point *new) {
    pthread_mutex_init(&new->lock, NULL);
    pthread_cond_init(&new->changed, NULL);
    new->asleep = false;
}

/* A forked child has none of the workers, and they may have held locks. */
static void forget_workers(void) {
    for (int number = 0; number < MAX_THREADS; number++) init_wait_point(&worker_waits[number]);
    init_wait_point(&owner_wait);
    workers = 0;
    offer = 0;
    inside = 0;
    taken = false;
}

__attribute__((constructor)) static void set_up(void) {
    forget_workers();
    pthread_atfork(NULL, NULL, forget_workers);
}
