// The rings of the devices' engines. Each runs its commands on a thread of its own, one at a time and late.
#pragma once

#include <chrono>
#include <optional>

#include "memory.hpp"

namespace driver {

// What a command waits for or signals: a fence, or the state of an event.
struct Flag {
    bool is_signalled = false;
    bool flushes_to_host = true;
    // It was signalled after writes to the host's memory, and nothing has flushed them.
    bool hides_writes = false;
};

struct Command {
    std::vector<std::shared_ptr<Flag>> waits;
    std::shared_ptr<Flag> signal, reset;
    // The signal is that of a counter-based event, which each submission makes pending again.
    bool is_counted = false;
    // Otherwise the commands of a stream only start in order, and finish in any.
    bool follows_all = false, precedes_all = false;
    bool writes_to_host = false;
    // It finishes as soon as it can start.
    bool is_prompt = false;
    // Runs without the lock.
    std::function<void()> work;
    // All that must live until it has finished.
    std::vector<std::shared_ptr<Object>> uses;
};

struct Ring;

// The commands of a command queue, or of an immediate list.
struct Stream {
    Stream(const Device &device, const ze_command_queue_desc_t &desc);
    Stream(const Stream &) = delete;
    ~Stream();

    Ring &ring;
    unsigned unfinished = 0;
    bool has_unflushed_writes = false;
};

void submit(const std::shared_ptr<Stream> &stream, Command command);

uint64_t commands_submitted();

// Waits for all that has been submitted so far to the card of `device`, or to any if that is null. It ignores
// the rings that have had no command since `since` were submitted.
void wait_for_engines(Call &call, const Device *device, uint64_t since = 0);

} // namespace driver
