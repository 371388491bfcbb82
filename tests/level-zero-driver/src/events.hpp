// Events, as command lists use them.
#pragma once

#include "engine.hpp"

namespace driver {

struct EventPool : Object {
    static constexpr auto NAME = "event pool";
    bool is_host_visible;
    // Which kinds of list may signal its counter-based events, or 0 if its events are ordinary.
    uint32_t counter_flags = 0;
    std::vector<bool> is_taken;
};

struct Event : Object {
    static constexpr auto NAME = "event";
    std::shared_ptr<EventPool> pool;
    uint32_t index;
    // A counter-based event gets a new one from each command that signals it, and earlier waits keep the old.
    std::shared_ptr<Flag> flag = std::make_shared<Flag>();

    bool is_counter_based() const { return pool->counter_flags != 0; }
};

} // namespace driver
