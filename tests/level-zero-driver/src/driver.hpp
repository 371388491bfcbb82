// What every part shares: the settings, the one lock, handles, and the way to report a breach.
#pragma once

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "api.hpp"

#define REQUIRE(rule, ...) ((rule) ? (void)0 : ::driver::breach(__VA_ARGS__))
// Begins each entry point.
#define ENTER() ::driver::Call call(__func__, nullptr)
// Begins one that must not be called from two threads with the same handle.
#define ENTER_ALONE(handle) ::driver::Call call(__func__, handle)

namespace driver {

constexpr ze_result_t SUCCESS = ZE_RESULT_SUCCESS;
constexpr uint32_t MAX_GROUP_SIZE = 512, MAX_GROUP_COUNT = 65535, MAX_PATTERN = 16, MAX_ARGUMENTS = 2048;
constexpr uint64_t MAX_ALLOCATION = uint64_t(2) << 30;
enum Group : uint32_t { COMPUTE, COPY };

struct Settings {
    ze_api_version_t version;
    unsigned devices, tiles, engines, dawdle_us, lose_after;
    bool ipc, f64, denormals, copy_engine;
    bool pinning, host_pointers, external_mapping, peer_access, shared_rings, closing_imports;
    const char *import_log;
};
const Settings &settings();

// Aborts, unless ZE_TEST_DRIVER_OVERLOOK has this breach.
[[gnu::format(printf, 1, 2)]] void breach(const char *format, ...);

// Holds the lock on all of the driver's state.
class Call {
  public:
    Call(const char *name, const void *exclusive);
    ~Call();

    // Waits for `done`, as each of the API's timeouts does.
    ze_result_t wait(uint64_t timeout_ns, const std::function<bool()> &done);

    std::unique_lock<std::mutex> lock;

  private:
    const void *exclusive;
};

// The rings' threads never end, so what they use must outlive the destructors at exit.
template <class T> T &forever() { return *new T; }

// Notified whenever a command is added or finishes, and when an event is signalled.
extern std::condition_variable &changed;
extern bool is_lost;

struct Context;

struct Object {
    virtual ~Object() = default;
    std::shared_ptr<Context> context;
    // Commands that refer to it, and that are submitted but not finished.
    unsigned users = 0;
    bool is_destroyed = false;
};

struct Context : Object {
    static constexpr auto NAME = "context";
    ze_context_handle_t handle;
    // The lowest among its devices.
    unsigned first_card = 0;
};

struct Device : Object {
    static constexpr auto NAME = "device";
    ze_device_handle_t handle;
    // The tiles of a card always reach each other's memory.
    unsigned card;
    // Of a tile: its place in the card, and the whole card unless the hierarchy is flat.
    std::optional<unsigned> tile;
    const Device *root = nullptr;
    // Of a whole card that has several.
    std::vector<ze_device_handle_t> tiles;

    bool contains(const Device &other) const { return this == &other || this == other.root; }
};

// No handle is ever used twice, so that a stale one is always noticed.
void *publish_object(std::shared_ptr<Object> object);
std::shared_ptr<Object> find_object(const void *handle, const char *name);
void retire(const void *handle, const char *name);

template <class Handle> ze_result_t publish(std::shared_ptr<Object> object, Handle *handle) {
    *handle = Handle(publish_object(std::move(object)));
    return SUCCESS;
}

template <class T> std::shared_ptr<T> get(const void *handle) {
    auto object = std::dynamic_pointer_cast<T>(find_object(handle, T::NAME));
    REQUIRE(object, "%p is not a %s", handle, T::NAME);
    return object;
}

template <class T> std::shared_ptr<T> make_in(const void *context) {
    auto object = std::make_shared<T>();
    object->context = get<Context>(context);
    return object;
}

template <class T> ze_result_t destroy(const void *handle) {
    get<T>(handle);
    retire(handle, T::NAME);
    return SUCCESS;
}

void check_type(const void *structure, ze_structure_type_t type, const char *name);
#define CHECK_TYPE(structure, TYPE) ::driver::check_type(structure, ZE_STRUCTURE_TYPE_##TYPE, #TYPE)

// The extension of this type in a `pNext` chain, or null.
template <class T> T *chained(const void *next, ze_structure_type_t type) {
    auto link = static_cast<const ze_base_desc_t *>(next);
    while (link && link->stype != type)
        link = static_cast<const ze_base_desc_t *>(link->pNext);
    return reinterpret_cast<T *>(const_cast<ze_base_desc_t *>(link));
}

// Zeroes all of a structure of properties but its type and its chain.
template <class T> T &cleared(T *properties) {
    auto head = sizeof(ze_base_properties_t);
    memset(reinterpret_cast<char *>(properties) + head, 0, sizeof(T) - head);
    return *properties;
}

// Answers a query for a count or an array, and returns how many elements to write.
uint32_t listed(uint32_t *count, const void *array, uint32_t total);

} // namespace driver
