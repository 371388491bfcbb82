// Key-value stores, through which the ranks of a new communicator meet.
#pragma once

#include <algorithm>
#include <cstring>
#include <mutex>

#include "aliases.hpp"
#include "exception.hpp"
#include "setup_attributes.hpp"

OXCCL_BEGIN_NAMESPACE

namespace detail {

class rendezvous;

// An id of the C API, padded with NULs.
using id_text = std::array<char, 256>;

inline id_text fresh_id() {
    onecclUniqueId id;
    check(onecclGetUniqueId(&id));
    id_text text = {};
    std::copy_n(id.data, std::strlen(id.data), text.begin());
    return text;
}

// The id of a built-in store's next communicator. Across hosts an id serves once, so each communicator
// passes on a fresh one. Ranks that are threads may share this.
class id_chain {
public:
    explicit id_chain(const id_text& first) : id_(first) {}

    id_text current() {
        std::lock_guard<std::mutex> lock(mutex_);
        return id_;
    }

    void advance(const id_text& used, const id_text& next) {
        std::lock_guard<std::mutex> lock(mutex_);
        if (id_ == used) id_ = next;
    }

private:
    std::mutex mutex_;
    id_text id_;
};

// Before C++17, only a template's static member can be defined in a header.
template <class = void>
struct address_limit {
    static constexpr std::size_t address_max_size = sizeof(id_text);
};

#if __cplusplus < 201703L
template <class T>
constexpr std::size_t address_limit<T>::address_max_size;
#endif

// Thrown by the built-in store's `get` and `set`. It carries that store's ids, so that ranks can still
// connect through a user's store that only forwards to it.
class holds_no_records : public unsupported {
public:
    explicit holds_no_records(std::shared_ptr<id_chain> ids)
        : unsupported("the built-in ccl::kvs only connects ranks, and has no records to get or set"),
          chain(std::move(ids)) {}

    std::shared_ptr<id_chain> chain;
};

}  // namespace detail

// A store of the program's own, which all ranks can reach. Rank 0 sets a record for each other rank, which
// polls for it until OXCCL_TIMEOUT, and then removes it.
class kvs_interface {
public:
    virtual ~kvs_interface() = default;

    // For a key that is not there, it may return nothing or wait.
    virtual vector_class<char> get(const string_class& key) = 0;
    // Empty data removes the record.
    virtual void set(const string_class& key, const vector_class<char>& data) = 0;
    // Some stores override this. It is never called.
    virtual int get_id() { return 0; }

private:
    friend class detail::rendezvous;

    virtual std::shared_ptr<detail::id_chain> built_in_chain() { return nullptr; }
};

// The built-in store. It serves any number of communicators, one after the other. Each gives it a new address
// on the ranks that took part, so a process that was left out must be sent `get_address()` again. Rank 0 of
// the last one listens on a TCP port for the next, for an hour or OXCCL_TIMEOUT if that is longer.
class kvs : public kvs_interface, public detail::address_limit<> {
public:
    using address_type = array_class<char, address_max_size>;

    explicit kvs(const address_type& address) : chain_(std::make_shared<detail::id_chain>(address)) {}

    // It is a secret: whoever holds it can join. It changes with each communicator that is made.
    address_type get_address() const { return chain_->current(); }

    vector_class<char> get(const string_class&) override { throw detail::holds_no_records(chain_); }
    void set(const string_class&, const vector_class<char>&) override {
        throw detail::holds_no_records(chain_);
    }

private:
    std::shared_ptr<detail::id_chain> built_in_chain() override { return chain_; }

    std::shared_ptr<detail::id_chain> chain_;
};

namespace detail {

inline void check(const kvs_attr& attr) {
    if (attr.is_valid<kvs_attr_id::ip_port>()) {
        throw unsupported(
            "ccl::kvs_attr_id::ip_port is not supported: give the main store's address to all "
            "ranks, or use a ccl::kvs_interface of your own");
    }
}

}  // namespace detail

// One process calls this, and gives the address to all ranks. That process must live until they have all
// joined.
inline shared_ptr_class<kvs> create_main_kvs(const kvs_attr& attr = {}) {
    detail::check(attr);
    return std::make_shared<kvs>(detail::fresh_id());
}

inline shared_ptr_class<kvs> create_kvs(const kvs::address_type& address, const kvs_attr& attr = {}) {
    detail::check(attr);
    return std::make_shared<kvs>(address);
}

OXCCL_END_NAMESPACE
