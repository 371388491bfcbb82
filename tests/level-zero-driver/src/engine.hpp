// Runs commands on a thread of its own, late, and in any order that the specification allows.
#pragma once

#include <array>
#include <chrono>
#include <list>
#include <optional>

#include "memory.hpp"

namespace driver {

struct Flag : Object {
    bool is_signalled = false;
    bool flushes_to_host = true;
    // It was signalled after writes to the host's memory, and nothing has flushed them.
    bool hides_writes = false;
};

struct EventPool;

struct Event : Flag {
    static constexpr auto NAME = "event";
    std::shared_ptr<EventPool> pool;
    uint32_t index;
};

struct Command {
    std::vector<std::shared_ptr<Flag>> waits;
    std::shared_ptr<Flag> signal, reset;
    // Otherwise commands only start in order, and finish in any.
    bool follows_all = false, precedes_all = false;
    bool writes_to_host = false;
    // Runs without the lock.
    std::function<void()> work;
    // All that must live until it has finished.
    std::vector<std::shared_ptr<Object>> uses;
    uint64_t serial = 0;
    // Set when it starts.
    std::optional<std::chrono::steady_clock::time_point> due;
};

// A command queue, or the one inside an immediate list.
struct Engine {
    std::list<Command> pending;
    // Its device, group, index and priority.
    std::array<uint32_t, 4> ring;
    bool has_unflushed_writes = false;

    bool is_idle() const { return pending.empty(); }
};

void submit(const std::shared_ptr<Engine> &engine, Command command);

} // namespace driver
