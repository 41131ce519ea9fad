/* Runs a list of kernels on OpenMP's threads, in one parallel region.
 *
 * Inside the region threads never sleep, and after it they sleep as OpenMP's settings say. A thread
 * waits for jobs and not for other threads, so one that has lost its core holds up the others only if
 * it had claimed a job. A long wait gives the core to whichever thread wants it.
 */

#define _GNU_SOURCE
#include <omp.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

#include "vectors.h"

#define SPINS 4096 /* pauses before a waiting thread starts to yield its core */

/* The jobs of all loops in a run are numbered on from 0. */
struct team {
    _Alignas(128) _Atomic size claimed;
    _Alignas(128) _Atomic size finished;
};

struct worker {
    struct team *team;
    size threads;
    size loop_start, loop_end; /* the jobs of the latest loop */
    size share;                /* the jobs in each of the loop's first claims, or 0 */
    size next, end;            /* the jobs that this thread has claimed and not begun */
    size unreported;           /* jobs that it has claimed and not yet added to `finished` */
};

/* A kernel's pointers and integers come before its floats. Linux's calling conventions pass the two
 * kinds apart, so a kernel that has fewer of either ignores the rest. */
struct call {
    void (*kernel)(struct worker *, size, size, size, size, size, size, size, size, size, size, size, size, size,
                   size, float, float);
    size integers[14];
    float floats[2];
};

const size lanes = LANES, has_bfloat16 = HAS_BFLOAT16, has_vnni = HAS_VNNI, has_amx = HAS_AMX;

size first_job(struct worker *worker, size count, int are_even) {
    worker->share = are_even ? count * 15 / 16 / worker->threads : 0;
    worker->loop_start = worker->loop_end;
    worker->loop_end += count;
    return next_job(worker);
}

/* Even jobs are mostly claimed as one long run for each thread, through which it can prefetch. Other
 * claims shrink as the loop nears its end, so that the threads finish together. */
size next_job(struct worker *worker) {
    if (worker->next == worker->end) {
        size first = atomic_load(&worker->team->claimed), count;
        do {
            if (first >= worker->loop_end) return -1;
            int is_first_round = first - worker->loop_start < worker->share * worker->threads;
            count = is_first_round ? worker->share : count_of(worker->loop_end - first, 2 * worker->threads - 1);
        } while (!atomic_compare_exchange_weak(&worker->team->claimed, &first, first + count));
        worker->next = first;
        worker->end = first + count;
        worker->unreported += count;
    }
    return worker->next++ - worker->loop_start;
}

int has_following_job(const struct worker *worker) { return worker->next < worker->end; }

void finish_jobs(struct worker *worker) {
    if (worker->unreported) atomic_fetch_add(&worker->team->finished, worker->unreported);
    worker->unreported = 0;
    for (size spins = 0; atomic_load(&worker->team->finished) < worker->loop_end; spins++) {
        if (spins > SPINS) sched_yield();
#ifdef __x86_64__
        __builtin_ia32_pause();
#endif
    }
}

/* Keep this thread off the CPU of the team's leader. Linux often wakes a thread on its waker's CPU,
 * and then leaves both there for whole steps, while another CPU idles. */
static void part_from(pthread_t leader, int leader_cpu) {
    static _Thread_local int avoided_cpu = -1;
    if (avoided_cpu == leader_cpu) return;
    avoided_cpu = leader_cpu;
    cpu_set_t cpus;
    if (omp_get_thread_num() == 0) {
        sched_yield(); /* to any thread that has woken here, so that it can leave */
    } else if (omp_get_proc_bind() == omp_proc_bind_false && !pthread_getaffinity_np(leader, sizeof cpus, &cpus)) {
        if (CPU_COUNT(&cpus) > 1) CPU_CLR(leader_cpu, &cpus);
        sched_setaffinity(0, sizeof cpus, &cpus);
    }
}

void run(const struct call *calls, size count) {
    struct team team = {0};
    pthread_t leader = pthread_self();
    int leader_cpu = sched_getcpu();
#pragma omp parallel
    {
        struct worker worker = {&team, omp_get_num_threads()};
        if (worker.threads > 1) part_from(leader, leader_cpu);
        for (const struct call *call = calls; call < calls + count; call++) {
            const size *n = call->integers;
            call->kernel(&worker, n[0], n[1], n[2], n[3], n[4], n[5], n[6], n[7], n[8], n[9], n[10], n[11], n[12],
                         n[13], call->floats[0], call->floats[1]);
            finish_jobs(&worker);
        }
#if HAS_AMX
        TILE_RELEASE();
#endif
    }
}
