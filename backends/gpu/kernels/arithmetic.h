// Every reduction, on 16 bytes at a time, with the bits that the CPU backend gives.
//
// An accumulator has 32 bytes, since halves accumulate as f32 and integers are averaged exactly. 8-bit floats take two.

#pragma OPENCL FP_CONTRACT OFF

// As in oxccl_backend::{DataType, ReduceOp}.
enum { I8, U8, I16, U16, I32, U32, I64, U64, F16, BF16, F32, F64, E4M3, E5M2 };
enum { SUM, PRODUCT, MIN, MAX, AVERAGE, PRE_MUL_SUM, AND, OR, XOR, WRAPPING_AVERAGE };

typedef struct {
    uint type, op, ranks;
    bool emulates_f32;
} Reduction;

#if HAS_F64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
INLINE ulong add_f64(ulong a, ulong b) { return as_ulong(as_double(a) + as_double(b)); }
INLINE ulong multiply_f64(ulong a, ulong b) { return as_ulong(as_double(a) * as_double(b)); }
INLINE ulong divide_f64(ulong a, uint ranks) { return as_ulong(as_double(a) / ranks); }
INLINE float divide_f32(float a, uint ranks) { return a / ranks; }
#else
#include "soft_float.h"
INLINE ulong add_f64(ulong a, ulong b) { return soft_float(ADD, a, b, true); }
INLINE ulong multiply_f64(ulong a, ulong b) { return soft_float(MULTIPLY, a, b, true); }
INLINE ulong divide_f64(ulong a, uint ranks) { return soft_float(DIVIDE, a, ranks, true); }
INLINE float divide_f32(float a, uint ranks) { return as_float((uint)soft_float(DIVIDE, as_uint(a), ranks, false)); }
#endif

INLINE float8 add_or_multiply(Reduction reduction, bool multiplies, float8 a, float8 b) {
#if !HAS_F64
    if (reduction.emulates_f32) {
#pragma unroll 1
        for (int i = 0; i < 8; i++)
            a[i] = as_float((uint)soft_float(multiplies ? MULTIPLY : ADD, as_uint(a[i]), as_uint(b[i]), false));
        return a;
    }
#endif
    return multiplies ? a * b : a + b;
}

OUTLINED float4 divide_floats(float4 a, uint ranks) {
    return (float4)(divide_f32(a.x, ranks), divide_f32(a.y, ranks), divide_f32(a.z, ranks), divide_f32(a.w, ranks));
}

// The even halves, and then the odd ones.
INLINE float8 widen(uint4 bits, uint type) {
    if (type == F32) return as_float8((uint8)(bits, bits));
    if (type == BF16) return as_float8((uint8)(bits << 16, bits & 0xffff0000));
    float8 wide;
#pragma unroll
    for (int i = 0; i < 4; i++) wide[i] = widen_f16(bits[i]), wide[4 + i] = widen_f16(bits[i] >> 16);
    return wide;
}

// Rounds to nearest, with ties to even. Every NaN becomes the positive quiet one.
INLINE uint4 narrow(uint8 wide, uint type) {
    wide = (wide & 0x7fffffff) > 0x7f800000 ? (uint8)(0x7fc00000) : wide;
    if (type == F32) return wide.lo;
    if (type == BF16) {
        wide += 0x7fff + (wide >> 16 & 1);
        return wide.lo >> 16 | (wide.hi & 0xffff0000);
    }
#pragma unroll
    for (int i = 0; i < 8; i++) wide[i] = wide[i] == 0x7fc00000 ? 0x7e00 : narrow_f16(as_float(wide[i]));
    return wide.lo | wide.hi << 16;
}

// As oxccl_backend::Float8Format, for the four 8-bit floats of a word.
typedef struct {
    uint extra_bits, rebias, max, nan;
} Float8Format;

INLINE Float8Format format_of(uint type) {
    return type == E4M3 ? (Float8Format){20, 120 << 23, 0x7e, 0x7f} : (Float8Format){21, 112 << 23, 0x7b, 0x7e};
}

OUTLINED float4 widen_float8s(uint word, uint type) {
    const Float8Format format = format_of(type);
    const uint4 bits = (uint4)(word) >> (uint4)(0, 8, 16, 24), magnitude = bits & 0x7f;
    const float4 normal = as_float4((magnitude << format.extra_bits) + format.rebias);
    const float4 subnormal = normal + normal - as_float(format.rebias + (1 << 23));
    const uint4 finite = as_uint4(subnormal < normal ? subnormal : normal);
    return as_float4((bits & 0x80) << 24 | finite | (as_uint4(magnitude > format.max) & 0x7f800000));
}

OUTLINED uint narrow_float8s(float4 wide, uint type) {
    const Float8Format format = format_of(type);
    const uint min_normal = format.rebias + (1 << 23), base = min_normal + (format.extra_bits << 23);
    const uint4 magnitude = as_uint4(wide) & 0x7fffffff, rebiased = magnitude - format.rebias;
    uint4 bits = (rebiased + (1 << (format.extra_bits - 1)) - 1 + (rebiased >> format.extra_bits & 1)) >> format.extra_bits;
    bits = bits < format.max ? bits : (uint4)(format.max);
    bits = magnitude < min_normal ? as_uint4(as_float4(magnitude) + as_float(base)) - base : bits;
    bits = magnitude > 0x7f800000 ? (uint4)(format.nan) : bits | (as_uint4(wide) >> 24 & 0x80);
    return bits.x | bits.y << 8 | bits.z << 16 | bits.w << 24;
}

// The other reductions work on words of 64 bits, whose lanes are elements.

INLINE uint lane_bits(uint type) { return type < F16 ? 8 << type / 2 : type < F32 ? 16 : type <= F64 ? 32 << (type - F32) : 8; }
INLINE bool is_signed_integer(uint type) { return type < F16 && type % 2 == 0; }

// The highest bit of each lane.
INLINE ulong sign_bits(uint bits) {
    return bits == 8 ? 0x8080808080808080 : bits == 16 ? 0x8000800080008000 : bits == 32 ? 0x8000000080000000 : 1ul << 63;
}

// The bits of a float's fraction, all set, in an element that has been shifted to the top of a word. E4M3 counts as
// having one, since it has one NaN of each sign.
INLINE ulong fraction_mask(uint type) {
    if (type >= E4M3) return (type == E4M3 ? 1ul : 3ul) << 56;
    return type < F16 ? 0 : type == F16 ? 0x3fful << 48 : type == BF16 ? 0x7ful << 48 : type == F32 ? 0x7ffffful << 32 : ~0ul >> 12;
}

// A signed integer that is greater the more an element deserves to win a minimum or a maximum. In IEEE 754's total
// order the NaNs lie at both ends, and subtracting the number at one end wraps the lower ones round to the top.
INLINE long key_of(ulong element, uint type, uint op, ulong lane) {
    const ulong sign = 1ul << 63;
    if (type >= F16 && element & sign) element ^= lane ^ sign;
    if (type < F16 && !is_signed_integer(type)) element ^= sign;
    return (op == MIN ? element ^ lane : element) - fraction_mask(type);
}

OUTLINED ulong combine_lanes(uint type, uint op, ulong a, ulong b) {
    const uint bits = lane_bits(type);
    const ulong signs = sign_bits(bits), lane = ~0ul << (64 - bits);
    if (op == AND) return a & b;
    if (op == OR) return a | b;
    if (op == XOR) return a ^ b;
    if (op != MIN && op != MAX) {
        if (type == F64) return op == PRODUCT ? multiply_f64(a, b) : add_f64(a, b);
        if (op != PRODUCT) return ((a & ~signs) + (b & ~signs)) ^ ((a ^ b) & signs);
    }
    ulong result = 0;
#pragma unroll 1
    for (uint shift = 0; shift < 64; shift += bits) {
        const ulong x = a << shift & lane, y = b << shift & lane;
        const bool y_wins = key_of(y, type, op, lane) > key_of(x, type, op, lane);
        result |= (op == PRODUCT ? x * (y >> (64 - bits)) : y_wins ? y : x) >> shift;
    }
    return result;
}

// For an exact sum, the even and the odd lanes lie in two words, with room for their carries. A 64-bit element is two
// lanes. Signed elements are biased, so that all are positive.
INLINE ulong2 spread_lanes(ulong word, uint type) {
    const uint bits = lane_bits(type), half_bits = bits < 64 ? bits : 32;
    const ulong even = bits == 8 ? 0x00ff00ff00ff00ff : bits == 16 ? 0x0000ffff0000ffff : 0xffffffff;
    if (is_signed_integer(type)) word ^= sign_bits(bits);
    return (ulong2)(word & even, word >> half_bits & even);
}

// Truncates toward zero. The sum of a lane is `high` * 2^32 + `low`.
OUTLINED ulong average_lanes(uint type, uint ranks, ulong even, ulong odd) {
    const uint bits = lane_bits(type);
    const long bias = is_signed_integer(type) ? (long)ranks << (bits < 64 ? bits - 1 : 31) : 0;
    ulong result = 0;
#pragma unroll 1
    for (uint shift = 0; shift < 64; shift += bits) {
        long low = even, high = odd - bias;
        if (bits < 64) low = ((shift & bits ? odd : even) >> (shift & ~bits) & ~0ul >> (64 - 2 * bits)) - bias, high = 0;
        const bool is_negative = high + (low >> 32) < 0;
        if (is_negative) low = -low, high = -high;
        const ulong top = high + (low >> 32), upper = top / ranks;
        const ulong quotient = (upper << 32) + ((top - upper * ranks) << 32 | (low & 0xffffffff)) / ranks;
        result |= ((is_negative ? -quotient : quotient) & ~0ul >> (64 - bits)) << shift;
    }
    return result;
}

OUTLINED ulong finish_float_lanes(uint type, uint op, uint ranks, ulong word) {
    const uint bits = lane_bits(type);
    const ulong lane = ~0ul << (64 - bits), magnitude = lane << 1 >> 1, fraction = fraction_mask(type);
    if (op == AVERAGE) word = divide_f64(word, ranks);
#pragma unroll 1
    for (uint shift = 0; shift < 64; shift += bits) {
        const ulong nan = (magnitude ^ fraction >> 1) & lane;
        if ((word << shift & magnitude) > (magnitude ^ fraction)) word = (word & ~(lane >> shift)) | nan >> shift;
    }
    return word;
}

INLINE bool accumulates_as_f32(Reduction reduction) {
    return reduction.type >= F16 && reduction.type != F64 && reduction.op != MIN && reduction.op != MAX;
}

INLINE uint8 accumulate_floats(Reduction reduction, uint8 accumulator, float8 wide, float scale, bool is_first) {
    if (reduction.op == PRE_MUL_SUM) wide = add_or_multiply(reduction, true, wide, scale);
    return as_uint8(is_first ? wide : add_or_multiply(reduction, reduction.op == PRODUCT, as_float8(accumulator), wide));
}

// For all but sums and products of 8-bit floats.
INLINE uint8 accumulate(Reduction reduction, uint8 accumulator, uint4 next, ulong scale, bool is_first) {
    const uint type = reduction.type, op = reduction.op;
    if (accumulates_as_f32(reduction))
        return accumulate_floats(reduction, accumulator, widen(next, type), widen((uint)scale, type).s0, is_first);
    const ulong4 old = as_ulong4(accumulator);
    ulong2 words = as_ulong2(next);
    if (op == AVERAGE && type < F16)
        return as_uint8((is_first ? 0 : old) + (ulong4)(spread_lanes(words.x, type), spread_lanes(words.y, type)));
    if (op == PRE_MUL_SUM) {
        const uint bits = lane_bits(type);
        scale *= sign_bits(bits) >> (bits - 1);
        words = (ulong2)(combine_lanes(type, PRODUCT, words.x, scale), combine_lanes(type, PRODUCT, words.y, scale));
    }
    if (!is_first) words = (ulong2)(combine_lanes(type, op, old.x, words.x), combine_lanes(type, op, old.y, words.y));
    return as_uint8((ulong4)(words, words));
}

INLINE uint4 finish(Reduction reduction, uint8 accumulator) {
    const uint type = reduction.type, op = reduction.op, ranks = reduction.ranks;
    if (accumulates_as_f32(reduction)) {
        float8 wide = as_float8(accumulator);
        if (op == AVERAGE && (ranks & (ranks - 1)) == 0) {
            wide = add_or_multiply(reduction, true, wide, as_float((127 - lowest_one(ranks)) << 23));
        } else if (op == AVERAGE) {
            wide.lo = divide_floats(wide.lo, ranks);
            if (type != F32) wide.hi = divide_floats(wide.hi, ranks);
        }
        return narrow(as_uint8(wide), type);
    }
    ulong4 all = as_ulong4(accumulator);
    if (type >= F16)
        return as_uint4((ulong2)(finish_float_lanes(type, op, ranks, all.x), finish_float_lanes(type, op, ranks, all.y)));
    // The average of the sum and of zeros.
    if (op == WRAPPING_AVERAGE)
        all = (ulong4)(spread_lanes(all.x, type), spread_lanes(all.y, type)) + (ulong)(ranks - 1) * spread_lanes(0, type).xyxy;
    else if (op != AVERAGE) return accumulator.lo;
    return as_uint4((ulong2)(average_lanes(type, ranks, all.x, all.y), average_lanes(type, ranks, all.z, all.w)));
}

INLINE bool takes_two_accumulators(Reduction reduction) { return reduction.type >= E4M3 && accumulates_as_f32(reduction); }

// Takes in the next rank's elements, of any type. `scale` is that rank's scalar.
INLINE uint16 accumulate_any(Reduction reduction, uint16 both, uint4 next, ulong scale, bool is_first) {
    const uint type = reduction.type;
    if (!takes_two_accumulators(reduction)) return (uint16)(accumulate(reduction, both.lo, next, scale, is_first), both.hi);
    const float factor = reduction.op == PRE_MUL_SUM ? widen_float8s(scale, type).x : 1;
#pragma unroll 1
    for (int pass = 0; pass < 2; pass++, next = next.zwxy) {
        const float8 wide = (float8)(widen_float8s(next.x, type), widen_float8s(next.y, type));
        both = (uint16)(both.hi, accumulate_floats(reduction, both.lo, wide, factor, is_first));
    }
    return both;
}

INLINE uint4 finish_any(Reduction reduction, uint16 both) {
    if (!takes_two_accumulators(reduction)) return finish(reduction, both.lo);
    uint4 item = 0;
#pragma unroll 1
    for (int pass = 0; pass < 4; pass++, both = (uint16)(both.lo.hi, both.hi, both.lo.lo)) {
        float4 wide = as_float4(both.lo.lo);
        if (reduction.op == AVERAGE) wide = divide_floats(wide, reduction.ranks);
        item = (uint4)(item.yzw, narrow_float8s(wide, reduction.type));
    }
    return item;
}
