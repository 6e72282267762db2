// Runs kernels: one item on the calling thread, or a whole job on a pool of threads.

#include <stdatomic.h>

#include "kernel.h"

#ifdef _WIN32
#define NOMINMAX
#include <windows.h>
typedef SRWLOCK Mutex;
typedef CONDITION_VARIABLE Condition;
#define NEW_MUTEX SRWLOCK_INIT
#define NEW_CONDITION CONDITION_VARIABLE_INIT
#define lock AcquireSRWLockExclusive
#define unlock ReleaseSRWLockExclusive
#define wait_for(condition, mutex) SleepConditionVariableSRW(condition, mutex, INFINITE, 0)
#define wake_one WakeConditionVariable
#define wake_all WakeAllConditionVariable
#else
#include <pthread.h>
typedef pthread_mutex_t Mutex;
typedef pthread_cond_t Condition;
#define NEW_MUTEX PTHREAD_MUTEX_INITIALIZER
#define NEW_CONDITION PTHREAD_COND_INITIALIZER
#define lock pthread_mutex_lock
#define unlock pthread_mutex_unlock
#define wait_for pthread_cond_wait
#define wake_one pthread_cond_signal
#define wake_all pthread_cond_broadcast
#endif

EXPORT Status run_item(Kernel *kernel, const void *job, int64_t item, uint8_t *memory, int64_t size) {
    int64_t skipped = min(-(intptr_t)memory & (CACHE_LINE - 1), size);
    Status status = kernel(job, item, (Scratch){memory + skipped, size - skipped, 0});
    ASAN_UNPOISON_MEMORY_REGION(memory, size);
#ifdef __x86_64__
    // Other threads must see what was written past the cache before they hear that the item is done.
    __builtin_ia32_sfence();
#endif
    return status > 0 ? status + CACHE_LINE : status;
}

// A job whose items are being shared out. It lives on the stack of the thread that waits for it.
typedef struct SharedJob {
    Kernel *kernel;
    const void *job;
    Status *statuses;
    int64_t count;
    atomic_llong next_item;
    // The pool's mutex guards the rest.
    int helpers;  // How many threads are working on it.
    bool is_queued;
    struct SharedJob *following;
} SharedJob;

// A queue of jobs. Python owns its memory and starts its threads, each of which stays in `pool_serve`.
typedef struct {
    Mutex mutex;
    Condition job_came, job_ended;
    SharedJob *first;
    bool is_stopped;
} Pool;

EXPORT const int64_t pool_bytes = sizeof(Pool);

EXPORT void pool_start(Pool *pool) {
    *pool = (Pool){.mutex = NEW_MUTEX, .job_came = NEW_CONDITION, .job_ended = NEW_CONDITION};
}

// Has `pool_serve` return once the queue is empty.
EXPORT void pool_stop(Pool *pool) {
    lock(&pool->mutex);
    pool->is_stopped = true;
    unlock(&pool->mutex);
    wake_all(&pool->job_came);
}

// Works on the oldest job that has items left, with `memory` as the scratch, until the pool is stopped.
EXPORT void pool_serve(Pool *pool, uint8_t *memory, int64_t size) {
    lock(&pool->mutex);
    while (pool->first || !pool->is_stopped) {
        SharedJob *shared = pool->first;
        if (!shared) {
            wait_for(&pool->job_came, &pool->mutex);
            continue;
        }
        shared->helpers++;
        unlock(&pool->mutex);
        for (int64_t item; (item = atomic_fetch_add(&shared->next_item, 1)) < shared->count;) {
            shared->statuses[item] = run_item(shared->kernel, shared->job, item, memory, size);
        }
        lock(&pool->mutex);
        if (shared->is_queued) {
            pool->first = shared->following;
            shared->is_queued = false;
        }
        if (--shared->helpers == 0) wake_all(&pool->job_ended);
    }
    unlock(&pool->mutex);
}

// Has the pool's threads run every item of a job, and waits until they have. Returns how many statuses are
// not DONE. Ctrl-C takes effect only after this returns, so no memory is freed while a thread uses it.
EXPORT int64_t pool_run(Pool *pool, Kernel *kernel, const void *job, Status *statuses, int64_t count) {
    if (count < 1) return 0;
    SharedJob shared = {
        .kernel = kernel, .job = job, .statuses = statuses, .count = count, .is_queued = true};
    lock(&pool->mutex);
    SharedJob **end = &pool->first;
    while (*end) end = &(*end)->following;
    *end = &shared;
    for (int64_t item = 0; item < count; item++) wake_one(&pool->job_came);
    while (shared.is_queued || shared.helpers) wait_for(&pool->job_ended, &pool->mutex);
    unlock(&pool->mutex);
    int64_t unfinished = 0;
    for (int64_t item = 0; item < count; item++) unfinished += statuses[item] != DONE;
    return unfinished;
}
