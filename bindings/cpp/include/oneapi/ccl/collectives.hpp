// The collectives. Each has a form with a datatype, and one that takes it from its pointers.
//
// Counts are in elements. A block is what one rank sends to one other, and a buffer of several holds them in
// rank order. A call is in place if this rank's own block has one address in both buffers.
#pragma once

#include <cstddef>
#include <numeric>

#include "detail/call.hpp"
#include "reduction.hpp"

OXCCL_BEGIN_NAMESPACE

namespace detail {

using counts = vector_class<std::size_t>;

template <class T>
bool has_one_for_each_rank(const vector_class<T>& values, const communicator& comm) {
    return values.size() == static_cast<std::size_t>(comm.size());
}

inline std::size_t total(const counts& elements) {
    return std::accumulate(elements.begin(), elements.end(), std::size_t(0));
}

// The bytes in the first `blocks` blocks.
inline std::size_t bytes_in(const counts& elements, int blocks, datatype dtype) {
    return std::accumulate(elements.begin(), elements.begin() + blocks, std::size_t(0)) *
           get_datatype_size(dtype);
}

inline void check_gathered(const call& gather, std::size_t send_count, const counts& recv_counts,
                           const communicator& comm) {
    gather.require(has_one_for_each_rank(recv_counts, comm), "allgatherv needs a count for each rank");
    gather.require(recv_counts[static_cast<std::size_t>(comm.rank())] == send_count,
                   "the send_count of allgatherv differs from this rank's entry in recv_counts");
}

}  // namespace detail

// Every rank gets the reduction of all inputs.
inline event allreduce(const void* send_buf, void* recv_buf, std::size_t count, datatype dtype,
                       reduction rtype, OXCCL_CALL_PARAMETERS(allreduce_attr)) {
    return detail::call(OXCCL_CALL_ARGUMENTS)
        .writes(recv_buf, count, dtype)
        .start(onecclAllReduce, send_buf, recv_buf, count, detail::to_c(dtype), detail::to_c(rtype));
}

// The specification has these two in this order, and oneCCL in the other.
inline event allreduce(const void* send_buf, void* recv_buf, std::size_t count, reduction rtype,
                       datatype dtype, OXCCL_CALL_PARAMETERS(allreduce_attr)) {
    return allreduce(send_buf, recv_buf, count, dtype, rtype, OXCCL_CALL_ARGUMENTS);
}

template <class T>
event allreduce(const T* send_buf, T* recv_buf, std::size_t count, reduction rtype,
                OXCCL_CALL_PARAMETERS(allreduce_attr)) {
    return allreduce(send_buf, recv_buf, count, detail::datatype_of<T>(), rtype, OXCCL_CALL_ARGUMENTS);
}

// The root gets the reduction of all inputs.
inline event reduce(const void* send_buf, void* recv_buf, std::size_t count, datatype dtype, reduction rtype,
                    int root, OXCCL_CALL_PARAMETERS(reduce_attr)) {
    return detail::call(OXCCL_CALL_ARGUMENTS)
        .writes(recv_buf, comm.rank() == root ? count : 0, dtype)
        .start(onecclReduce, send_buf, recv_buf, count, detail::to_c(dtype), detail::to_c(rtype), root);
}

template <class T>
event reduce(const T* send_buf, T* recv_buf, std::size_t count, reduction rtype, int root,
             OXCCL_CALL_PARAMETERS(reduce_attr)) {
    return reduce(send_buf, recv_buf, count, detail::datatype_of<T>(), rtype, root, OXCCL_CALL_ARGUMENTS);
}

// Rank i gets the reduction of every rank's block i. The two buffers may also start at one address.
inline event reduce_scatter(const void* send_buf, void* recv_buf, std::size_t recv_count, datatype dtype,
                            reduction rtype, OXCCL_CALL_PARAMETERS(reduce_scatter_attr)) {
    detail::call call(OXCCL_CALL_ARGUMENTS);
    if (send_buf == recv_buf && comm.rank() != 0) {
        send_buf = call.copy_of(
            send_buf, recv_count * static_cast<std::size_t>(comm.size()) * get_datatype_size(dtype));
    }
    call.writes(recv_buf, recv_count, dtype);
    return call.start(onecclReduceScatter, send_buf, recv_buf, recv_count, detail::to_c(dtype),
                      detail::to_c(rtype));
}

template <class T>
event reduce_scatter(const T* send_buf, T* recv_buf, std::size_t recv_count, reduction rtype,
                     OXCCL_CALL_PARAMETERS(reduce_scatter_attr)) {
    return reduce_scatter(send_buf, recv_buf, recv_count, detail::datatype_of<T>(), rtype,
                          OXCCL_CALL_ARGUMENTS);
}

// Every rank gets the root's input.
inline event broadcast(const void* send_buf, void* recv_buf, std::size_t count, datatype dtype, int root,
                       OXCCL_CALL_PARAMETERS(broadcast_attr)) {
    return detail::call(OXCCL_CALL_ARGUMENTS)
        .writes(recv_buf, send_buf == recv_buf && comm.rank() == root ? 0 : count, dtype)
        .start(onecclBroadcast, send_buf, recv_buf, count, detail::to_c(dtype), root);
}

template <class T>
event broadcast(const T* send_buf, T* recv_buf, std::size_t count, int root,
                OXCCL_CALL_PARAMETERS(broadcast_attr)) {
    return broadcast(send_buf, recv_buf, count, detail::datatype_of<T>(), root, OXCCL_CALL_ARGUMENTS);
}

inline event broadcast(void* buf, std::size_t count, datatype dtype, int root,
                       OXCCL_CALL_PARAMETERS(broadcast_attr)) {
    return broadcast(buf, buf, count, dtype, root, OXCCL_CALL_ARGUMENTS);
}

template <class T>
event broadcast(T* buf, std::size_t count, int root, OXCCL_CALL_PARAMETERS(broadcast_attr)) {
    return broadcast(buf, buf, count, detail::datatype_of<T>(), root, OXCCL_CALL_ARGUMENTS);
}

// Every rank gets all inputs.
inline event allgather(const void* send_buf, void* recv_buf, std::size_t send_count, datatype dtype,
                       OXCCL_CALL_PARAMETERS(allgather_attr)) {
    return detail::call(OXCCL_CALL_ARGUMENTS)
        .writes(recv_buf, send_count * static_cast<std::size_t>(comm.size()), dtype)
        .start(onecclAllGather, send_buf, recv_buf, send_count, detail::to_c(dtype));
}

template <class T>
event allgather(const T* send_buf, T* recv_buf, std::size_t send_count,
                OXCCL_CALL_PARAMETERS(allgather_attr)) {
    return allgather(send_buf, recv_buf, send_count, detail::datatype_of<T>(), OXCCL_CALL_ARGUMENTS);
}

// Likewise, with a count for each rank. If the two buffers are one, the input is this rank's block of it.
inline event allgatherv(const void* send_buf, std::size_t send_count, void* recv_buf,
                        const detail::counts& recv_counts, datatype dtype,
                        OXCCL_CALL_PARAMETERS(allgatherv_attr)) {
    detail::call call(OXCCL_CALL_ARGUMENTS);
    detail::check_gathered(call, send_count, recv_counts, comm);
    if (send_buf && send_buf == recv_buf) {
        send_buf = static_cast<const char*>(recv_buf) + detail::bytes_in(recv_counts, comm.rank(), dtype);
    }
    call.writes(recv_buf, detail::total(recv_counts), dtype);
    return call.start(oxcclAllGatherV, send_buf, recv_buf, recv_counts.data(), detail::to_c(dtype));
}

template <class T>
event allgatherv(const T* send_buf, std::size_t send_count, T* recv_buf, const detail::counts& recv_counts,
                 OXCCL_CALL_PARAMETERS(allgatherv_attr)) {
    return allgatherv(send_buf, send_count, recv_buf, recv_counts, detail::datatype_of<T>(),
                      OXCCL_CALL_ARGUMENTS);
}

// Likewise, with a buffer for each rank.
inline event allgatherv(const void* send_buf, std::size_t send_count, const vector_class<void*>& recv_bufs,
                        const detail::counts& recv_counts, datatype dtype,
                        OXCCL_CALL_PARAMETERS(allgatherv_attr)) {
    detail::call call(OXCCL_CALL_ARGUMENTS);
    detail::check_gathered(call, send_count, recv_counts, comm);
    call.require(detail::has_one_for_each_rank(recv_bufs, comm), "allgatherv needs a buffer for each rank");
    for (std::size_t i = 0; i < recv_bufs.size(); ++i) call.writes(recv_bufs[i], recv_counts[i], dtype);
    return call.start([&](onecclComm_t handle, void* queue) -> onecclResult_t {
        onecclResult_t result = onecclSuccess;
        for (std::size_t root = 0; root < recv_bufs.size() && result == onecclSuccess; ++root) {
            result = onecclBroadcast(send_buf, recv_bufs[root], recv_counts[root], detail::to_c(dtype),
                                     static_cast<int>(root), handle, queue);
        }
        return result;
    });
}

template <class T>
event allgatherv(const T* send_buf, std::size_t send_count, const vector_class<T*>& recv_bufs,
                 const detail::counts& recv_counts, OXCCL_CALL_PARAMETERS(allgatherv_attr)) {
    return allgatherv(send_buf, send_count, vector_class<void*>(recv_bufs.begin(), recv_bufs.end()),
                      recv_counts, detail::datatype_of<T>(), OXCCL_CALL_ARGUMENTS);
}

// Rank i gets every rank's block i, of `count` elements.
inline event alltoall(const void* send_buf, void* recv_buf, std::size_t count, datatype dtype,
                      OXCCL_CALL_PARAMETERS(alltoall_attr)) {
    return detail::call(OXCCL_CALL_ARGUMENTS)
        .writes(recv_buf, count * static_cast<std::size_t>(comm.size()), dtype)
        .start(onecclAllToAll, send_buf, recv_buf, count, detail::to_c(dtype));
}

template <class T>
event alltoall(const T* send_buf, T* recv_buf, std::size_t count, OXCCL_CALL_PARAMETERS(alltoall_attr)) {
    return alltoall(send_buf, recv_buf, count, detail::datatype_of<T>(), OXCCL_CALL_ARGUMENTS);
}

// Likewise, with counts for each rank. The two buffers may be the same, even if the counts are not.
inline event alltoallv(const void* send_buf, const detail::counts& send_counts, void* recv_buf,
                       const detail::counts& recv_counts, datatype dtype,
                       OXCCL_CALL_PARAMETERS(alltoallv_attr)) {
    detail::call call(OXCCL_CALL_ARGUMENTS);
    call.require(detail::has_one_for_each_rank(send_counts, comm) && recv_counts.size() == send_counts.size(),
                 "alltoallv needs a send count and a receive count for each rank");
    if (send_buf == recv_buf && send_counts != recv_counts) {
        send_buf = call.copy_of(send_buf, detail::bytes_in(send_counts, comm.size(), dtype));
    }
    call.writes(recv_buf, detail::total(recv_counts), dtype);
    return call.start(onecclAllToAllV, send_buf, send_counts.data(), recv_buf, recv_counts.data(),
                      detail::to_c(dtype));
}

template <class T>
event alltoallv(const T* send_buf, const detail::counts& send_counts, T* recv_buf,
                const detail::counts& recv_counts, OXCCL_CALL_PARAMETERS(alltoallv_attr)) {
    return alltoallv(send_buf, send_counts, recv_buf, recv_counts, detail::datatype_of<T>(),
                     OXCCL_CALL_ARGUMENTS);
}

// No rank's event happens before all ranks have called it.
inline event barrier(OXCCL_CALL_PARAMETERS(barrier_attr)) {
    return detail::call(OXCCL_CALL_ARGUMENTS).start(oxcclBarrier);
}

OXCCL_END_NAMESPACE
