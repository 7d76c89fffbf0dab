// Counts what a launch's accesses to memory would cost a card, if `StandIn::count_accesses` asks.
//
// Lanes run one after another here. The n-th time that each comes to one place in the code, between
// two meetings of the warp, is taken for one instruction.
#pragma once

#include <cstddef>
#include <cstdint>

namespace standin::traffic {

extern const bool counted;

enum class Space { GLOBAL, SHARED };

// The place in the code is that of the call.
void record(Space space, uint64_t address, size_t bytes);
void end_stretch();

// A copy to shared memory is overlapped if its warp multiplies before it waits for it.
void start_copy();
void note_mma(unsigned warp);
void await_copies();

// Writes the launch's counts to the journal, and starts again.
void end_launch(const char* kernel);

}  // namespace standin::traffic
