// GPUs and their streams. A task runs only when the host waits for something that depends on it.
#pragma once

#include <chrono>
#include <deque>
#include <functional>
#include <optional>

#include "races.h"

namespace standin {

using Time = std::chrono::steady_clock::time_point;

// A GPU, which is also its primary context.
struct Gpu {
    int ordinal = 0;
    int retained = 0;
    long computed = 0;  // kernels and products run so far
    bool lost = false;
    bool skipping = false;  // its work is only counted, until its context ends

    // Whether the next kernel or product is only counted. After the first that is, memory holds
    // nothing that later ones could compute on.
    bool skips(bool is_large) { return skipping |= is_large && settings().counting_only; }
};

// Null if there is no such GPU.
Gpu* gpu_at(int ordinal);
// The calling thread's context, or null.
Gpu*& current_gpu();

struct Stream {
    struct Queued {
        Task task;
        Clock clock;
        bool computes;
        std::function<void()> work;
    };

    Gpu* gpu;
    uint32_t index;
    bool urgent = false;    // it has the highest priority
    bool computes = false;  // it has a cuBLAS handle, or has launched a kernel and is not urgent
    Clock clock = {};       // all that its next task is ordered after
    std::deque<Queued> queue = {};
    std::vector<Time> ended = {};  // for each task that has run
};

// Streams live to the end of the process, as clocks refer to them by index.
Stream* new_stream(Gpu* gpu);

void queue_copy(Stream* stream, const char* name, std::function<void()> work);
void queue_compute(Stream* stream, const char* name, std::function<void()> work);

// When the last task that `clock` counts ended, or nothing if one has yet to run.
std::optional<Time> end_of(const Clock& clock);

// Runs all that `clock` counts, and orders every later task after it. Host threads tell each other
// what they know in ways that cannot be seen here, so they count as one.
void host_wait(const Clock& clock);
void host_wait(const Gpu* gpu);

}  // namespace standin
