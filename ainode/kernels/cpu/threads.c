// A pool of threads that shares the machine with other programs.
//
// - There is no barrier. Threads claim tasks, and the caller waits only for tasks that have been claimed, so a worker
//   that has no core is simply absent.
// - Nothing spins for long. An idle worker offers its core to others and soon sleeps, and so does a waiting caller.
// - A thread can still lose its core in the middle of a task. The pool measures the time that this costs, and uses
//   fewer threads for as long as that is faster.
//
// The pool serves only between `begin_own_threads` and `end_own_threads`, where torch is kept to one thread. Elsewhere
// torch's OpenMP threads are awake and would compete with it, so jobs run on those.
#define _GNU_SOURCE
#include "threads.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

// The OpenMP runtime that torch has loaded. They are null in a process without one.
__attribute__((weak)) void GOMP_parallel(void (*body)(void *), void *argument, unsigned threads, unsigned flags);
__attribute__((weak)) int omp_get_thread_num(void);
__attribute__((weak)) void omp_set_num_threads(int threads);

enum { MAX_THREADS = 256, WORK_PER_THREAD = 200000 };
// Times are in nanoseconds. A worker spins long enough to bridge the Python code between two kernels of a step.
enum { WORKER_SPIN = 250000, CALLER_SPIN = 150000, STRETCH = 1000000, WINDOW = 30000000 };
enum { SHORTEST_PAUSE = 30000000, LONGEST_PAUSE = 1000000000 };

// The tasks that one thread starts on: `first << 32 | end`. It takes from the front, and others from the back.
typedef struct {
    _Alignas(CACHE_LINE) _Atomic uint64_t range;
} Share;

// A counter that one thread waits on.
typedef struct {
    _Alignas(CACHE_LINE) atomic_uint count;
    atomic_int asleep;
} Signal;

// A job under way. A thread may read `job` only while it holds a task that it has not yet reported as finished.
typedef struct {
    const Job *job;
    uint64_t number;
    atomic_int threads, failed;
    Signal finished;
    Share shares[MAX_THREADS];
} Board;

typedef struct {
    void *memory;
    int64_t bytes;
    uint64_t job_number;
} Scratch;

// How many threads have been given up to other programs, and the measurements that decide it.
typedef struct {
    int yielded;
    int64_t elapsed, lost, progress, pause, retry_at;
} Pace;

// Some jobs in a row, which are measured together. Reading a thread's processor time is a system call, and two of
// those for every job would cost a small one several percent.
typedef struct {
    int threads;                      // 0 if no stretch is open.
    int64_t start, used, in_jobs;     // The time and the thread's processor time at its start, and the time spent in its jobs.
    double work, weighted_speed;      // The sums of its jobs' work, and of that times how many times as fast as alone it went.
} Stretch;

static struct {
    atomic_flag busy;
    int num_workers;
    Pace pace;
    Board board;
    Signal wake[MAX_THREADS];
} pool;

static _Thread_local int own_threads;
static _Thread_local Stretch stretch;
static atomic_int fixed_threads;

static int64_t now(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

static void raise_signal(Signal *signal, unsigned amount) {
    signal->count += amount;
    if (signal->asleep) syscall(SYS_futex, &signal->count, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0);
}

// Returns the count once it differs from `seen`. While it spins, a `polite` thread lets any other have its core.
static unsigned await_signal(Signal *signal, unsigned seen, int64_t spin, int polite) {
    unsigned count;
    for (int64_t deadline = 0;;) {
        for (int i = 0; i < 64; i++) {
            if ((count = signal->count) != seen) return count;
#ifdef __aarch64__
            __asm__ volatile("isb");
#else
            _mm_pause();
#endif
        }
        if (!deadline) deadline = now(CLOCK_MONOTONIC) + spin;
        else if (now(CLOCK_MONOTONIC) > deadline) break;
        else if (polite) sched_yield();
    }
    signal->asleep = 1;
    while ((count = signal->count) == seen) syscall(SYS_futex, &signal->count, FUTEX_WAIT_PRIVATE, seen, NULL, NULL, 0);
    signal->asleep = 0;
    return count;
}

// Returns -1 if the share is empty.
static int64_t claim(Share *share, int from_front) {
    for (uint64_t range = share->range; range >> 32 < (uint32_t)range;)
        if (atomic_compare_exchange_weak(&share->range, &range, from_front ? range + (1ull << 32) : range - 1))
            return from_front ? range >> 32 : (uint32_t)range - 1;
    return -1;
}

// Returns 0 if there was no memory.
static int prepare(Scratch *scratch, const Job *job, uint64_t job_number) {
    if (scratch->bytes < job->scratch_bytes) {
        free(scratch->memory);
        scratch->memory = aligned_alloc(CACHE_LINE, round_up(job->scratch_bytes, CACHE_LINE));
        scratch->bytes = scratch->memory ? job->scratch_bytes : 0;
        if (!scratch->memory) return 0;
    }
    if (job->zeroed && scratch->job_number != job_number) memset(scratch->memory, 0, job->scratch_bytes);
    scratch->job_number = job_number;
    return 1;
}

// Runs the thread's own share, and then what is left of the others. Returns how many tasks that was.
static unsigned take_part(Board *board, int thread, Scratch *scratch) {
    unsigned count = 0;
    for (int turn = 0, threads = board->threads; turn < threads; turn++)
        for (int64_t task; (task = claim(&board->shares[(thread + turn) % threads], turn == 0)) >= 0; count++) {
            const Job *job = board->job;
            if (prepare(scratch, job, board->number)) job->run(job->argument, task, scratch->memory);
            else board->failed = 1;
        }
    return count;
}

static void post(Board *board, const Job *job, int threads) {
    board->job = job, board->number++;
    board->threads = threads, board->failed = 0, board->finished.count = 0;
    for (int i = 0; i < threads; i++)
        board->shares[i].range = (uint64_t)(job->num_tasks * i / threads) << 32 | job->num_tasks * (i + 1) / threads;
}

static void *work(void *argument) {
    int thread = (int)(intptr_t)argument;
    Scratch scratch = {0};
    pthread_setname_np(pthread_self(), "ainode-kernels");
    for (unsigned seen = 0;;) {
        seen = await_signal(&pool.wake[thread], seen, WORKER_SPIN, 1);
        unsigned count = take_part(&pool.board, thread, &scratch);
        if (count) raise_signal(&pool.board.finished, count);
    }
}

// If the system refuses a thread, the others take its share.
static void start_workers(int count) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);  // Workers inherit this, so signals go to Python's threads.
    for (pthread_t id; pool.num_workers < count && !pthread_create(&id, NULL, work, (void *)(intptr_t)(pool.num_workers + 1));)
        pthread_detach(id), pool.num_workers++;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

// A forked child has none of its parent's threads.
static void forget_workers(void) { memset(&pool, 0, sizeof pool); }
__attribute__((constructor)) static void watch_for_forks(void) { pthread_atfork(NULL, NULL, forget_workers); }

// Takes in one stretch: the time for which the caller ran, how many times as fast as alone the work went meanwhile, and the
// time that it lost, pushed off its core or asleep while it waited for a worker that was. A thread is given up when time
// is lost and the whole is hardly faster than one thread fewer would be. It is tried again after a pause, which doubles
// each time that the trial fails.
static void adapt(Pace *pace, int threads, int64_t ran, double speed, int64_t lost, int64_t time) {
    lost = min(lost, WINDOW / 4);  // One long stop, as when the process is suspended, says little about what comes next.
    pace->elapsed += ran + lost, pace->lost += lost, pace->progress += ran * speed;
    if (pace->elapsed < WINDOW) return;
    int disturbed = pace->lost > 0.1 * pace->elapsed || pace->lost * threads > 0.7 * pace->elapsed;
    if (disturbed && pace->progress < (threads - 0.7) * pace->elapsed) {
        pace->yielded += 1 + (threads - 1) * pace->lost / pace->elapsed / 4;
        pace->pause = min(LONGEST_PAUSE, pace->pause ? 2 * pace->pause : SHORTEST_PAUSE);
        pace->retry_at = time + pace->pause;
    } else {
        pace->pause /= 2;
    }
    pace->elapsed = pace->lost = pace->progress = 0;
}

static void close_stretch(int64_t time) {
    if (!stretch.threads) return;
    int64_t lost = min(stretch.in_jobs, max(0, time - stretch.start - (now(CLOCK_THREAD_CPUTIME_ID) - stretch.used)));
    adapt(&pool.pace, stretch.threads, stretch.in_jobs - lost, stretch.weighted_speed / stretch.work, lost, time);
    stretch.threads = 0;
}

static int usable_threads(Pace *pace, int threads, int64_t time) {
    pace->yielded = (int)min(pace->yielded, threads - 1);
    if (pace->yielded && time >= pace->retry_at) {
        // The longer the pause has been over, the less the last measurement says.
        pace->yielded -= time - pace->retry_at > LONGEST_PAUSE ? pace->yielded : 1 + pace->yielded / 4;
        pace->retry_at = time + WINDOW + pace->pause;
    }
    return threads - pace->yielded;
}

static int run_alone(const Job *job) {
    Scratch scratch = {0};
    if (!prepare(&scratch, job, 1)) return 0;
    for (int64_t task = 0; task < job->num_tasks; task++) job->run(job->argument, task, scratch.memory);
    free(scratch.memory);
    return 1;
}

static int run_in_pool(const Job *job, int most) {
    int64_t start = now(CLOCK_MONOTONIC);
    int fixed = fixed_threads, usable = fixed ? fixed : usable_threads(&pool.pace, own_threads, start), threads = (int)min(most, usable);
    if (threads == 1) return run_alone(job);
    if (pool.num_workers < threads - 1) start_workers(threads - 1);

    if (!fixed && !stretch.threads) stretch = (Stretch){usable, start, now(CLOCK_THREAD_CPUTIME_ID)};
    Board *board = &pool.board;
    post(board, job, threads);
    for (int i = 1; i < threads; i++) raise_signal(&pool.wake[i], 1);
    Scratch scratch = {0};
    unsigned own = take_part(board, 0, &scratch), others = (unsigned)job->num_tasks - own;
    free(scratch.memory);
    for (unsigned finished = 0; finished != others;) finished = await_signal(&board->finished, finished, CALLER_SPIN, 0);

    int64_t end = now(CLOCK_MONOTONIC);
    double helpers = (int64_t)own * threads > job->num_tasks ? (double)others / own : threads - 1;
    stretch.in_jobs += end - start, stretch.work += job->work;
    stretch.weighted_speed += job->work * (1 + helpers) * usable / threads;
    if (end - stretch.start >= STRETCH) close_stretch(end);
    return !board->failed;
}

static void take_part_in_team(void *board) {
    Scratch scratch = {0};
    take_part(board, omp_get_thread_num(), &scratch);
    free(scratch.memory);
}

static int run_in_team(const Job *job, int threads) {
    Board board;
    board.number = 0;
    post(&board, job, threads);
    GOMP_parallel(take_part_in_team, &board, threads, 0);
    return !board.failed;
}

int most_threads(int threads) { return own_threads ? own_threads : (int)min(threads, MAX_THREADS); }

int run_job(const Job *job, int threads) {
    threads = (int)min(most_threads(threads), min(job->num_tasks, 1 + job->work / WORK_PER_THREAD));
    if (threads <= 1) return run_alone(job);
    if (!own_threads) return GOMP_parallel ? run_in_team(job, threads) : run_alone(job);
    if (atomic_flag_test_and_set(&pool.busy)) return run_alone(job);  // Another thread's job has the workers.
    int done = run_in_pool(job, threads);
    atomic_flag_clear(&pool.busy);
    return done;
}

EXPORT int begin_own_threads(int threads) {
    if (own_threads) return 0;
    own_threads = (int)min(threads, MAX_THREADS);
    if (omp_set_num_threads) omp_set_num_threads(1);
    return 1;
}

// For benchmarks: the pool uses this many threads whatever else runs. With 0 it adapts again.
EXPORT void fix_threads(int threads) { fixed_threads = threads; }

EXPORT void end_own_threads(int threads) {
    // The thread may go to sleep now, which must not count as lost time.
    if (!atomic_flag_test_and_set(&pool.busy)) close_stretch(now(CLOCK_MONOTONIC)), atomic_flag_clear(&pool.busy);
    own_threads = stretch.threads = 0;
    if (omp_set_num_threads) omp_set_num_threads(threads);
}
