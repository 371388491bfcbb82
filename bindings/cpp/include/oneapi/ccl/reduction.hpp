// Reductions: the fixed ones, and pre-multiplied sums.
#pragma once

#include "communicator.hpp"
#include "datatype.hpp"

OXCCL_BEGIN_NAMESPACE

enum class reduction : int {
    sum = onecclSum,
    prod = onecclProd,
    min = onecclMin,
    max = onecclMax,
    avg = onecclAvg,
    // A call with it throws.
    custom = onecclNumOps
};

enum class scalar_residence_type : int {
    // Read each time a call uses the reduction.
    scalar_device = onecclScalarDevice,
    // Read once, when the reduction is created.
    scalar_host_immediate = onecclScalarHostImmediate
};

namespace detail {

inline onecclRedOp_t to_c(reduction rtype) {
    if (rtype == reduction::custom) {
        throw unsupported("ccl::reduction::custom is not supported: use sum, prod, min, max or avg");
    }
    return static_cast<onecclRedOp_t>(rtype);
}

}  // namespace detail

// A reduction, for `comm` and `dtype` only, that sums each rank's input times that rank's scalar.
inline void reduction_create_pre_mul_sum(reduction* rtype, void* scalar, datatype dtype,
                                         scalar_residence_type residence, const communicator& comm) {
    onecclRedOp_t op = onecclSum;
    detail::check(onecclRedOpCreatePreMulSum(rtype ? &op : nullptr, scalar, detail::to_c(dtype),
                                             static_cast<onecclScalarResidence_t>(residence), comm.handle()));
    *rtype = static_cast<reduction>(op);
}

// Calls that have been made with it go on.
inline void reduction_destroy(reduction rtype, const communicator& comm) {
    detail::check(onecclRedOpDestroy(detail::to_c(rtype), comm.handle()));
}

OXCCL_END_NAMESPACE
