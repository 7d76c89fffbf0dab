// Kernels with one bug each, one without and one that is only slow, for the tests of the emulator
// itself. Each runs as one block, on a buffer of 64 words.

#include "intrinsics.h"

namespace {

constexpr int THREADS = 64;

u32 own_word() { return shared_memory<THREADS * 4>() + threadIdx.x * 4; }
u32 mirrored_word() { return shared_memory<THREADS * 4>() + (THREADS - 1 - threadIdx.x) * 4; }

}  // namespace

KERNEL(THREADS, planted_nothing, u32* words) {
    store_shared(own_word(), threadIdx.x);
    barrier();
    store(words + threadIdx.x, load_shared<u32>(mirrored_word()));
}

KERNEL(THREADS, planted_read_after_write, u32*) {
    store_shared(own_word(), 0u);
    if (threadIdx.x == 1) load_shared<u32>(own_word() - 4);
}

KERNEL(THREADS, planted_write_after_read, u32*) {
    store_shared(own_word(), 0u);
    barrier();
    if (threadIdx.x == 0) load_shared<u32>(own_word() + 4);
    store_shared(own_word(), 1u);
}

KERNEL(THREADS, planted_unset_read, u32*) { load_shared<u32>(own_word()); }

KERNEL(THREADS, planted_shared_overrun, u32*) { store_shared(own_word() + 4, 0u); }

KERNEL(THREADS, planted_global_overrun, u32* words) { store(words + threadIdx.x + 1, 0u); }

KERNEL(THREADS, planted_misaligned_load, u32* words) { load((const Packed*)(words + 1)); }

KERNEL(THREADS, planted_skipped_barrier, u32*) {
    if (threadIdx.x < 32) barrier();
}

KERNEL(THREADS, planted_divergent_exchange, u32*) {
    if (threadIdx.x % 2) exchange(1.0f, 1);
}

KERNEL(THREADS, planted_unawaited_copy, u32* words) {
    if (threadIdx.x == 0) copy_async(own_word(), words, true);
    barrier();
    if (threadIdx.x == 0) load_shared<u32>(own_word());
    await_copies();
}

KERNEL(THREADS, planted_bank_conflict, u32*) {
    const u32 row = shared_memory<THREADS * 128>() + threadIdx.x * 128;
    store_shared(row, Packed{});
    barrier();
    u32 fragment[4];
    load_matrices(fragment, row);
}

KERNEL(THREADS, planted_waste, u32* words) {
    // Each warp takes half of each of eight sectors, and waits for that at once.
    const u32 row = shared_memory<THREADS * 128>() + threadIdx.x * 128;
    copy_async(row, words + threadIdx.x % 8 * 8, true);
    await_copies();
    // Rows of 128 bytes put all lanes in the same banks.
    load_shared<u32>(row);
    barrier();
    store(words + threadIdx.x, THREADS - 1 - threadIdx.x);
}
