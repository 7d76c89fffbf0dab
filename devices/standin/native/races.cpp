#include "races.h"

#include <algorithm>
#include <unordered_map>

namespace standin {
namespace {

// What has happened to a cell. Cells hold indices into one table, as runs of them share a history.
struct History {
    Task writer = {};
    std::vector<Task> readers;  // the latest of each stream
};

std::vector<History> histories(1);
Task task;
Clock clock;
bool detecting = !settings().counting_only;
// The history that each older one becomes when the current task reads, or writes.
std::unordered_map<uint32_t, uint32_t> successors[2];

void require_order(const Task& earlier, const char* did, Touch touch, const char* kind, size_t at) {
    if (earlier.serial <= clock.at(earlier.stream)) return;
    race(
        "%s (cuda:%d, stream %u) %s byte %zu of %s memory, which %s (cuda:%d, stream %u) %s, "
        "and no event orders the two",
        task.name, task.gpu, task.stream, touch == Touch::WRITE ? "writes" : "reads", at, kind,
        earlier.name, earlier.gpu, earlier.stream, did);
}

uint32_t successor(uint32_t old, Touch touch, const char* kind, size_t at) {
    auto& known = successors[touch == Touch::WRITE];
    if (const auto found = known.find(old); found != known.end()) return found->second;

    History history = histories[old];
    require_order(history.writer, "writes", touch, kind, at);
    if (touch == Touch::WRITE) {
        for (const Task& reader : history.readers) require_order(reader, "reads", touch, kind, at);
        history = {task, {}};
    } else {
        std::erase_if(history.readers,
                      [](const Task& other) { return other.stream == task.stream; });
        history.readers.push_back(task);
    }
    const uint32_t next = histories.size();
    histories.push_back(std::move(history));
    known[next] = next;
    return known[old] = next;
}

}  // namespace

void Clock::tick(size_t stream) {
    counts_.resize(std::max(counts_.size(), stream + 1));
    counts_[stream]++;
}

void Clock::join(const Clock& other) {
    counts_.resize(std::max(counts_.size(), other.streams()));
    for (size_t i = 0; i < other.streams(); i++) counts_[i] = std::max(counts_[i], other.at(i));
}

void begin_task(const Task& next, const Clock& after) {
    task = next;
    clock = after;
    for (auto& known : successors) known.clear();
}

const Task& current_task() { return task; }

void stop_detecting_races() { detecting = false; }

void Shadow::touch(size_t offset, size_t bytes, Touch touch) {
    if (!detecting) return;
    uint32_t* const cells = cells_.as<uint32_t>();
    for (size_t i = offset / 2, end = (offset + bytes + 1) / 2; i < end;) {
        const uint32_t old = cells[i], next = successor(old, touch, kind_, 2 * i);
        for (; i < end && cells[i] == old; i++) cells[i] = next;
    }
}

}  // namespace standin
