// DPC++ links these in at run time, from a second module, which the test driver cannot do.
#pragma once

#include <sycl/sycl.hpp>

#ifdef __SYCL_DEVICE_ONLY__
extern "C" SYCL_EXTERNAL uint16_t __devicelib_ConvertFToBF16INTEL(const float &value) noexcept {
    const uint32_t bits = sycl::bit_cast<uint32_t>(value);
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

extern "C" SYCL_EXTERNAL float __devicelib_ConvertBF16ToFINTEL(const uint16_t &bits) noexcept {
    return sycl::bit_cast<float>(uint32_t(bits) << 16);
}
#endif
