// What every collective, send and receive has in common: its options, its dependencies and its event.
#pragma once

#include <cstdlib>
#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "../communicator.hpp"
#include "../datatype.hpp"
#include "../group.hpp"
#include "../operation_attributes.hpp"

OXCCL_BEGIN_NAMESPACE
namespace detail {

struct any_option {
    const stream* given_stream;
    const operation_attr* attr;
    const std::vector<event>* dependencies;
};

// One of a call's last three arguments. As each can be any of them, each of them can be left out.
template <class Attr>
struct option : any_option {
    option() : any_option{nullptr, nullptr, nullptr} {}
    option(const stream& given) : any_option{&given, nullptr, nullptr} {}
    option(const Attr& given) : any_option{nullptr, &given, nullptr} {}
    option(const std::vector<event>& given) : any_option{nullptr, nullptr, &given} {}
};

inline bool all_calls_block() {
    const char* value = std::getenv("CCL_OP_SYNC");
    return value && std::strtol(value + std::strspn(value, " \t\"'"), nullptr, 10) != 0;
}

enum class call_kind { collective, point_to_point };

class call {
public:
    // Orders the call after its dependencies. With no queue to wait in, the calling thread waits for them
    // here.
    call(const communicator& comm, const any_option& a, const any_option& b, const any_option& c,
         call_kind kind = call_kind::collective)
        : comm_(comm), handle_(comm.handle()) {
        static const bool always_blocks = all_calls_block();
        const stream* given_stream = only(a.given_stream, b.given_stream, c.given_stream);
        const operation_attr* attr = only(a.attr, b.attr, c.attr);
        if (given_stream) queue_ = given_stream->queue_;
        blocks_ = always_blocks || (attr && attr->get<operation_attr_id::synchronous>());
        order_ = kind == call_kind::collective && !queue_ ? handle_ : nullptr;
        if (const auto* dependencies = only(a.dependencies, b.dependencies, c.dependencies)) {
            for (const event& dependency : *dependencies) depend_on(dependency);
        }
    }

    // A copy of an input that the output is about to overwrite. It lasts as long as the call.
    const void* copy_of(const void* input, std::size_t bytes) {
        if (!input || bytes == 0) return input;
        if (queue_) {
            copy_ = queue_->copy(input, bytes);
        } else {
            for (const event* earlier : implicit_waits_) earlier->wait();
            await_writers_of(input, bytes);
            copy_.reset(std::malloc(bytes), std::free);
            if (!copy_) throw host_bad_alloc("cannot allocate " + std::to_string(bytes) + " bytes");
            std::memcpy(copy_.get(), input, bytes);
        }
        return copy_.get();
    }

    // Records a part of the output, for a later call that has to copy it.
    call& writes(const void* buffer, std::size_t count, datatype dtype) {
        if (order_) outputs_.push_back({buffer, count, dtype});
        return *this;
    }

    // Throws unless `condition` holds. The call still takes a sequence number, so that peers get an error and
    // not this rank's next collective.
    void require(bool condition, const char* message) const {
        if (!condition) check(oxcclRefuseCollective(handle_, message));
    }

    // Calls `function(arguments..., comm, stream)` of the C API.
    template <class Function, class... Arguments>
    event start(Function function, Arguments... arguments) {
        const auto add_to = [&](group& calls) -> event {
            check(function(arguments..., handle_, queue_ ? queue_->native() : nullptr));
            return track(calls);
        };
        if (group* open = this_threads_group().outermost) return add_to(*open);
        group alone;
        event end = add_to(alone);
        alone.end();
        return end;
    }

private:
    struct output {
        const void* buffer;
        std::size_t count;
        datatype dtype;
    };

    template <class T>
    static const T* only(const T* a, const T* b, const T* c) {
        if ((a && (b || c)) || (b && c)) {
            throw invalid_argument(
                "a call takes at most one stream, one attribute object and one list of events");
        }
        return a ? a : b ? b : c;
    }

    void depend_on(const event& dependency) {
        if (order_ && dependency.order_ == order_) return implicit_waits_.push_back(&dependency);
        void* native = queue_ ? dependency.native() : nullptr;
        if (native) {
            queue_->wait_for(native);
        } else {
            dependency.wait();
        }
    }

    void await_writers_of(const void* input, std::size_t bytes) const {
        for (const auto& writer : comm_.outputs_->writers_of(input, bytes)) {
            require(!writer->is_deferred(),
                    "the call must copy its input, which an earlier collective of its group writes: end the "
                    "group between them");
            try {
                writer->wait();
            } catch (const exception&) {
                // The writer's own event reports this. If it ended the communicator, this call fails too.
            }
        }
    }

    event track(group& calls) {
        std::shared_ptr<pending> work = calls.add(comm_.comm_, queue_, blocks_);
        if (copy_) work->keep(std::move(copy_));
        for (const output& part : outputs_) {
            comm_.outputs_->add(part.buffer, part.count * get_datatype_size(part.dtype), work);
        }
        event end(std::move(work));
        end.order_ = order_;
        return end;
    }

    const communicator& comm_;
    onecclComm_t handle_;
    onecclComm_t order_;
    std::shared_ptr<queue> queue_;
    // Dependencies that the order of collectives already satisfies. A copy on the host must still wait for
    // them.
    std::vector<const event*> implicit_waits_;
    std::vector<output> outputs_;
    std::shared_ptr<void> copy_;
    bool blocks_;
};

}  // namespace detail
OXCCL_END_NAMESPACE

// The parameters that end every call: a communicator, and then any of a stream, an `Attr` and a vector of
// events to wait for.
#define OXCCL_CALL_PARAMETERS(Attr)                                                              \
    const communicator& comm, detail::option<Attr> first = {}, detail::option<Attr> second = {}, \
        detail::option<Attr> third = {}
#define OXCCL_CALL_ARGUMENTS comm, first, second, third
