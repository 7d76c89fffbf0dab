#include "traffic.h"

#include <algorithm>
#include <map>
#include <set>

#include "emulator.h"
#include "races.h"

namespace standin::traffic {
namespace {

constexpr size_t WIDE = 16, SECTOR = 32, BANKS = 32, BANK_BYTES = 4;

// `Accesses` in the Rust code.
struct Counts {
    long wide, wide_sectors, narrow, async, overlapped, shared, conflicts;
} counts;

struct Lane {
    unsigned number;
    uint64_t address;
};
using Instruction = std::vector<Lane>;

struct Site {
    std::vector<Instruction> instructions;
    size_t visits[LANES] = {};
};
std::map<std::tuple<const void*, Space, size_t>, Site> sites;

// For each thread, the copies that it has started since its warp's last mma, and those before.
struct Copies {
    long fresh, overlapped;
} copies[MAX_THREADS];

void count_global(const Instruction& lanes, size_t bytes) {
    std::set<uint64_t> addresses, sectors;
    for (const Lane& lane : lanes) {
        addresses.insert(lane.address);
        sectors.insert(lane.address / SECTOR);
    }
    (bytes == WIDE ? counts.wide : counts.narrow) += addresses.size() * bytes;
    if (bytes == WIDE) counts.wide_sectors += sectors.size() * SECTOR;
}

// A card serves as many lanes at once as ask for 128 bytes. They conflict where they want different
// words of one bank.
void count_shared(const Instruction& lanes, size_t bytes) {
    const size_t at_once = BANKS * BANK_BYTES / bytes;
    for (size_t turn = 0; turn < LANES / at_once; turn++) {
        std::set<uint64_t> words[BANKS];
        size_t deepest = 1;
        for (const Lane& lane : lanes) {
            if (lane.number / at_once != turn) continue;
            // Wider accesses are aligned, so their first words speak for the rest.
            const uint64_t word = lane.address / BANK_BYTES;
            words[word % BANKS].insert(word);
            deepest = std::max(deepest, words[word % BANKS].size());
        }
        counts.conflicts += deepest - 1;
    }
    counts.shared++;
}

}  // namespace

const bool counted = settings().count_accesses;

void record(Space space, uint64_t address, size_t bytes) {
    if (alone) return;
    Site& site = sites[{__builtin_return_address(0), space, bytes}];
    const unsigned lane = thread_index.x % LANES;
    const size_t visit = site.visits[lane]++;
    if (visit == site.instructions.size()) site.instructions.emplace_back();
    site.instructions[visit].push_back({lane, address});
}

void end_stretch() {
    for (const auto& [key, site] : sites) {
        const auto [place, space, bytes] = key;
        for (const Instruction& lanes : site.instructions)
            (space == Space::GLOBAL ? count_global : count_shared)(lanes, bytes);
    }
    sites.clear();
}

void start_copy() {
    if (!alone) copies[thread_index.x].fresh++;
}

void note_mma(unsigned warp) {
    for (unsigned thread = warp * LANES; thread < (warp + 1) * LANES; thread++)
        copies[thread].overlapped += std::exchange(copies[thread].fresh, 0);
}

void await_copies() {
    const Copies landed = std::exchange(copies[thread_index.x], {});
    counts.async += (landed.fresh + landed.overlapped) * WIDE;
    counts.overlapped += landed.overlapped * WIDE;
}

void end_launch(const char* kernel) {
    const Counts all = std::exchange(counts, {});
    note("accesses %d %s %ld %ld %ld %ld %ld %ld %ld", current_task().gpu, kernel, all.wide,
         all.wide_sectors, all.narrow, all.async, all.overlapped, all.shared, all.conflicts);
}

}  // namespace standin::traffic
