#include "driver.hpp"

#include <cstdarg>
#include <map>
#include <set>

namespace driver {

std::condition_variable &changed = forever<std::condition_variable>();
bool is_lost = false;

static auto &state_lock = forever<std::mutex>();
static auto &objects = forever<std::map<const void *, std::shared_ptr<Object>>>();
// Under a lock of their own, so that a thread that waits for the main one counts as inside its call.
static auto &busy_lock = forever<std::mutex>();
static auto &busy_handles = forever<std::set<const void *>>();
static thread_local const char *current_call = "zeInit";

void breach(const char *format, ...) {
    char message[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    const char *overlooked = getenv("ZE_TEST_DRIVER_OVERLOOK");
    if (overlooked && strstr(overlooked, (std::string(current_call) + ": " + message).c_str()))
        return;
    fprintf(stderr, "Level Zero test driver: %s: %s\n", current_call, message);
    abort();
}

static unsigned number(const char *name, unsigned fallback) {
    const char *text = getenv(name);
    if (!text || !*text)
        return fallback;
    char *end;
    unsigned long value = strtoul(text, &end, 10);
    REQUIRE(!*end && value <= UINT32_MAX, "%s=%s is not a number", name, text);
    return value;
}

static Settings read_settings() {
    const char *text = getenv("ZE_TEST_DRIVER_WITHOUT");
    std::string left = "," + std::string(text ? text : "") + ",";
    auto has = [&](const std::string &feature) {
        size_t at = left.find("," + feature + ",");
        if (at != left.npos)
            left.erase(at, feature.size() + 1);
        return at == left.npos;
    };
    Settings read;
    read.version = api(has("in-order") ? 9 : 3);
    read.devices = number("ZE_TEST_DRIVER_DEVICES", 1);
    read.tiles = number("ZE_TEST_DRIVER_TILES", 1);
    read.engines = number("ZE_TEST_DRIVER_ENGINES", 1);
    read.import_log = getenv("ZE_TEST_DRIVER_IMPORT_LOG");
    read.dawdle_us = number("ZE_TEST_DRIVER_DAWDLE_US", 100);
    read.lose_after = number("ZE_TEST_DRIVER_LOSE_AFTER", 0);
    read.ipc = has("ipc");
    read.f64 = has("f64");
    read.denormals = has("denormals");
    read.copy_engine = has("copy-engine");
    read.pinning = has("pinning");
    read.host_pointers = has("host-pointers");
    read.external_mapping = has("external-mapping") && read.version >= api(9);
    read.shared_rings = has("shared-rings");
    read.closing_imports = has("closing-imports");
    read.peer_access = has("peer-access");
    REQUIRE(left.find_first_not_of(',') == left.npos, "ZE_TEST_DRIVER_WITHOUT has an unknown feature in %s",
            left.c_str());
    return read;
}

const Settings &settings() {
    static const Settings once = read_settings();
    return once;
}

Call::Call(const char *name, const void *exclusive) : exclusive(exclusive) {
    current_call = name;
    if (exclusive) {
        std::lock_guard guard(busy_lock);
        REQUIRE(busy_handles.insert(exclusive).second, "two threads are using the same handle");
    }
    lock = std::unique_lock(state_lock);
}

Call::~Call() {
    if (exclusive) {
        std::lock_guard guard(busy_lock);
        busy_handles.erase(exclusive);
    }
}

ze_result_t Call::wait(uint64_t timeout_ns, const std::function<bool()> &done) {
    // Longer than any test, and short enough not to overflow the clock.
    constexpr uint64_t DAY_NS = 86'400'000'000'000;
    if (timeout_ns > 0)
        changed.wait_for(lock, std::chrono::nanoseconds(std::min(timeout_ns, DAY_NS)),
                         [&] { return is_lost || done(); });
    return is_lost ? ZE_RESULT_ERROR_DEVICE_LOST : done() ? SUCCESS : ZE_RESULT_NOT_READY;
}

void *publish_object(std::shared_ptr<Object> object) {
    static uintptr_t last = 0x7e57'0000'0000'0000;
    auto handle = reinterpret_cast<void *>(last += 16);
    objects[handle] = std::move(object);
    return handle;
}

std::shared_ptr<Object> find_object(const void *handle, const char *name) {
    auto found = objects.find(handle);
    REQUIRE(found != objects.end(), "%p is not a live %s", handle, name);
    auto &context = found->second->context;
    REQUIRE(!context || !context->is_destroyed, "the context of this %s has been destroyed", name);
    return found->second;
}

void retire(const void *handle, const char *name) {
    auto object = find_object(handle, name);
    REQUIRE(object->users == 0, "the device is still using this %s", name);
    object->is_destroyed = true;
    objects.erase(handle);
}

void check_type(const void *structure, ze_structure_type_t type, const char *name) {
    REQUIRE(structure && static_cast<const ze_base_desc_t *>(structure)->stype == type,
            "stype is not ZE_STRUCTURE_TYPE_%s", name);
}

uint32_t listed(uint32_t *count, const void *array, uint32_t total) {
    bool is_query = *count == 0;
    *count = is_query ? total : std::min(*count, total);
    return is_query || !array ? 0 : *count;
}

} // namespace driver
