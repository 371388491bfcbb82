#include "engine.hpp"

#include <unistd.h>

#include <thread>

namespace driver {

using Clock = std::chrono::steady_clock;

static auto &active_engines = forever<std::vector<std::shared_ptr<Engine>>>();

// From half of the setting to all of it, and now and then twenty times that.
static Clock::duration dawdle() {
    static unsigned seed = getpid();
    uint64_t most = uint64_t(settings().dawdle_us) * (rand_r(&seed) % 64 == 0 ? 20 : 1);
    return std::chrono::microseconds(most - rand_r(&seed) % (most / 2 + 1));
}

struct Choice {
    std::shared_ptr<Engine> engine;
    std::list<Command>::iterator command;
};

// As in Intel's driver, where a wait stops all the later commands of every queue on the same ring.
static bool is_behind_another_queue(const Engine &engine, const Command &command) {
    for (auto &other : active_engines)
        if (other.get() != &engine && other->ring == engine.ring)
            for (auto &earlier : other->pending)
                if (!earlier.due && earlier.serial < command.serial)
                    return true;
    return false;
}

// Starts all that can start, and finds the one that is due first.
static Choice choose() {
    Choice first;
    for (auto &engine : active_engines)
        for (auto command = engine->pending.begin(); command != engine->pending.end(); ++command) {
            if (!command->due) {
                bool is_waiting = std::any_of(command->waits.begin(), command->waits.end(),
                                              [](auto &event) { return !event->is_signalled; });
                if (is_waiting || (command->follows_all && command != engine->pending.begin()))
                    break;
                if (!settings().own_rings && is_behind_another_queue(*engine, *command))
                    break;
                command->due = Clock::now() + dawdle();
            }
            if (!first.engine || command->due < first.command->due)
                first = {engine, command};
            if (command->precedes_all)
                break;
        }
    return first;
}

static void let_go(const Command &command) {
    for (auto &object : command.uses)
        object->users--;
}

static void finish(const Choice &choice) {
    Engine &engine = *choice.engine;
    Command &command = *choice.command;
    for (auto &object : command.uses)
        if (auto allocation = dynamic_cast<Allocation *>(object.get()))
            allocation->check_end();
    engine.has_unflushed_writes |= command.writes_to_host;
    if (command.signal) {
        engine.has_unflushed_writes &= !command.signal->flushes_to_host;
        command.signal->is_signalled = true;
        command.signal->hides_writes = engine.has_unflushed_writes;
    }
    if (command.reset)
        command.reset->is_signalled = false;
    let_go(command);
    engine.pending.erase(choice.command);
    if (engine.is_idle())
        active_engines.erase(std::find(active_engines.begin(), active_engines.end(), choice.engine));
}

static void lose_devices() {
    is_lost = true;
    for (auto &engine : std::exchange(active_engines, {}))
        for (auto &command : std::exchange(engine->pending, {}))
            let_go(command);
}

static void run_engines() {
    Call call("a command", nullptr);
    for (uint64_t finished = 0;;) {
        Choice choice = choose();
        if (!choice.engine) {
            changed.wait(call.lock);
        } else if (Clock::now() < *choice.command->due) {
            changed.wait_until(call.lock, *choice.command->due);
        } else {
            if (choice.command->work) {
                call.lock.unlock();
                choice.command->work();
                call.lock.lock();
            }
            finish(choice);
            if (++finished == settings().lose_after)
                lose_devices();
            changed.notify_all();
        }
    }
}

void submit(const std::shared_ptr<Engine> &engine, Command command) {
    static std::once_flag once;
    std::call_once(once, [] { std::thread(run_engines).detach(); });
    if (is_lost)
        return;
    for (auto &object : command.uses) {
        REQUIRE(!object->is_destroyed, "a command refers to something that has been destroyed or freed");
        object->users++;
    }
    if (engine->is_idle())
        active_engines.push_back(engine);
    static uint64_t submitted = 0;
    command.serial = submitted++;
    engine->pending.push_back(std::move(command));
    changed.notify_all();
}

} // namespace driver
