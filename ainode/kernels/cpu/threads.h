// Runs a kernel's independent tasks on several threads.
#pragma once

#include "common.h"

typedef struct {
    void (*run)(const void *argument, int64_t task, void *scratch);
    const void *argument;
    int64_t num_tasks;
    int64_t work;           // About how many multiply-adds all tasks take. Small work gets fewer threads.
    int64_t scratch_bytes;  // Each thread gets this much memory of its own, aligned to a cache line.
    int zeroed;             // Whether that memory must hold zeros before a thread's first task.
} Job;

// How many threads a job can get at most, if its caller was given `threads`.
int most_threads(int threads);

// A thread takes neighbouring tasks in order, as far as it can. Returns 0 if there was no memory.
int run_job(const Job *job, int threads);

// Moves the calling thread's `threads` from torch to the pool. Returns 0, and does nothing, if they are there already.
EXPORT int begin_own_threads(int threads);
EXPORT void end_own_threads(int threads);
