#include "engine.hpp"

#include <unistd.h>

#include <list>
#include <thread>

#include "spinning.hpp"

namespace driver {

using Clock = std::chrono::steady_clock;

struct Submitted : Command {
    std::shared_ptr<Stream> stream;
    uint64_t serial;
    // Set when it starts.
    std::optional<Clock::time_point> due;
};

struct Ring {
    const Device *device;
    uint32_t group, index;
    bool is_low_priority;
    unsigned streams = 0;
    bool has_thread = false;
    // In the order of submission.
    std::list<Submitted> pending = {};
};

static auto &rings = forever<std::list<Ring>>();
static uint64_t next_serial = 0;

// A device has one ring of low priority, unless it spans tiles. High priority counts as normal.
static Ring &ring_for(const Device &device, const ze_command_queue_desc_t &desc) {
    bool is_low = desc.priority == ZE_COMMAND_QUEUE_PRIORITY_PRIORITY_LOW && desc.ordinal == COMPUTE &&
                  device.tiles.empty();
    uint32_t index = is_low ? 0 : desc.index;
    for (Ring &ring : rings)
        if (ring.device == &device && ring.group == desc.ordinal && ring.index == index &&
            ring.is_low_priority == is_low && (settings().shared_rings || ring.streams == 0))
            return ring;
    return rings.emplace_back(Ring{&device, desc.ordinal, index, is_low});
}

Stream::Stream(const Device &device, const ze_command_queue_desc_t &desc) : ring(ring_for(device, desc)) {
    ring.streams++;
}

Stream::~Stream() { ring.streams--; }

// From half of the setting to all of it, and now and then twenty times that.
static Clock::duration dawdle() {
    static unsigned seed = getpid();
    uint64_t most = uint64_t(settings().dawdle_us) * (rand_r(&seed) % 64 == 0 ? 20 : 1);
    return std::chrono::microseconds(most - rand_r(&seed) % (most / 2 + 1));
}

// A ring of low priority gets no time while another ring of its engine has a command, even a wait.
static bool is_starved(const Ring &ring) {
    return ring.is_low_priority && std::any_of(rings.begin(), rings.end(), [&](const Ring &other) {
               return !other.is_low_priority && !other.pending.empty() &&
                      other.device->contains(*ring.device) && other.group == ring.group &&
                      other.index == ring.index;
           });
}

// Starts all that can start, and finds the one that is due first. No command passes one of another stream.
static std::list<Submitted>::iterator choose(Ring &ring) {
    auto begin = ring.pending.begin(), end = ring.pending.end(), first = end;
    if (is_starved(ring))
        return end;
    for (auto command = begin; command != end && command->stream == begin->stream; ++command) {
        if (!command->due) {
            bool is_waiting = std::any_of(command->waits.begin(), command->waits.end(),
                                          [](auto &flag) { return !flag->is_signalled; });
            if (is_waiting || (command->follows_all && command != begin))
                break;
            command->due = Clock::now() + (command->is_prompt ? Clock::duration::zero() : dawdle());
        }
        if (first == end || command->due < first->due)
            first = command;
        if (command->precedes_all)
            break;
    }
    return first;
}

static void let_go(const Submitted &command) {
    for (auto &object : command.uses)
        object->users--;
    command.stream->unfinished--;
}

static void finish(const Submitted &command) {
    Stream &stream = *command.stream;
    for (auto &object : command.uses)
        if (auto allocation = dynamic_cast<Allocation *>(object.get()))
            allocation->check_end();
    stream.has_unflushed_writes |= command.writes_to_host;
    if (command.signal) {
        stream.has_unflushed_writes &= !command.signal->flushes_to_host;
        command.signal->is_signalled = true;
        command.signal->hides_writes = stream.has_unflushed_writes;
    }
    if (command.reset)
        command.reset->is_signalled = false;
    let_go(command);
}

static void lose_devices() {
    is_lost = true;
    stop_spinning_kernels();
    for (Ring &ring : rings)
        for (auto &command : std::exchange(ring.pending, {}))
            let_go(command);
}

static void run_ring(Ring &ring) {
    static uint64_t finished = 0;
    Call call("a command", nullptr);
    for (;;) {
        auto command = choose(ring);
        if (command == ring.pending.end()) {
            changed.wait(call.lock);
        } else if (auto due = *command->due; Clock::now() < due) {
            changed.wait_until(call.lock, due);
        } else {
            if (auto work = std::move(command->work)) {
                call.lock.unlock();
                work();
                call.lock.lock();
            }
            if (is_lost)
                continue;
            finish(*command);
            ring.pending.erase(command);
            if (++finished == settings().lose_after)
                lose_devices();
            changed.notify_all();
        }
    }
}

void submit(const std::shared_ptr<Stream> &stream, Command command) {
    if (is_lost)
        return;
    for (auto &object : command.uses) {
        REQUIRE(!object->is_destroyed, "a command refers to something that has been destroyed or freed");
        object->users++;
    }
    if (command.is_counted)
        command.signal->is_signalled = false;
    Ring &ring = stream->ring;
    stream->unfinished++;
    ring.pending.push_back({std::move(command), stream, next_serial++, {}});
    if (!std::exchange(ring.has_thread, true))
        std::thread(run_ring, std::ref(ring)).detach();
    changed.notify_all();
}

uint64_t commands_submitted() { return next_serial; }

void wait_for_engines(Call &call, const Device *device, uint64_t since) {
    std::vector<const Ring *> awaited;
    for (const Ring &ring : rings)
        if ((!device || ring.device->card == device->card) && !ring.pending.empty() &&
            ring.pending.back().serial >= since)
            awaited.push_back(&ring);
    call.wait(UINT64_MAX, [&, end = next_serial] {
        return std::all_of(awaited.begin(), awaited.end(), [&](const Ring *ring) {
            return ring->pending.empty() || ring->pending.front().serial >= end;
        });
    });
}

} // namespace driver
