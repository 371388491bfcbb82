// Every reduction and conversion, with the bits that the CPU backend gives. After a change, run build.sh.
//
// A kernel reduces up to eight sources. A longer reduction is a chain of launches that pass partial results
// along, and a conversion is one link of such a chain. A work-item takes 16 bytes of each source, at any
// alignment. With F64 defined, only the kernel for doubles is compiled: some chips refuse a module that has
// one.

#pragma OPENCL FP_CONTRACT OFF

// As in oxccl_backend::{DataType, ReduceOp}.
enum { I8, U8, I16, U16, I32, U32, I64, U64, F16, BF16, F32, E4M3 = F32 + 2, E5M2 };
enum { SUM, PRODUCT, MIN, MAX, AVERAGE, PRE_MUL_SUM, AND, OR, XOR, WRAPPING_AVERAGE };

typedef global const uchar *Source;

// `bytes` is the length of a buffer of elements. With `reads_partials` the first source holds partial
// results, and with `writes_partials` the destination gets them. The result is divided by `divisor`.
#define PARAMETERS \
    Source s0, Source s1, Source s2, Source s3, Source s4, Source s5, Source s6, Source s7, \
    global uchar *destination, ulong8 scales, uint bytes, uint sources, uint type, uint op, \
    uint divisor, uint reads_partials, uint writes_partials

// An array would spill from registers to memory.
#define PICK(i, a, b, c, d, e, f, g, h) \
    (i < 4 ? (i < 2 ? (i == 0 ? a : b) : (i == 2 ? c : d)) : (i < 6 ? (i == 4 ? e : f) : (i == 6 ? g : h)))
#define SOURCE(i) PICK(i, s0, s1, s2, s3, s4, s5, s6, s7)
#define SCALE(i) \
    PICK(i, scales.s0, scales.s1, scales.s2, scales.s3, scales.s4, scales.s5, scales.s6, scales.s7)
#define ITEM get_global_id(0)
#define FINISH(bits) store(destination + offset, length, bits)

// Declares which bytes of the elements this work-item takes.
#define CLAIM_BYTES(most) \
    const uint offset = (uint)ITEM * (most); \
    if (offset >= bytes) return; \
    const uint length = bytes - offset < (most) ? bytes - offset : (most)

// Reads up to 16 bytes, in the widest accesses that their address allows. The rest is zero.
static uint4 load(Source from, uint length) {
    const uint misalignment = (uint)(uintptr_t)from | (length != 16);
    if (misalignment % 16 == 0) return *(global const uint4 *)from;
    if (misalignment % 4 == 0) return vload4(0, (global const uint *)from);
    if (misalignment % 2 == 0) return as_uint4(vload8(0, (global const ushort *)from));
    ulong low = 0, high = 0;
#pragma unroll 1
    while (length-- > 0) {
        high = high << 8 | low >> 56;
        low = low << 8 | from[length];
    }
    return as_uint4((ulong2)(low, high));
}

static void store(global uchar *to, uint length, uint4 bits) {
    const uint misalignment = (uint)(uintptr_t)to | (length != 16);
    if (misalignment % 16 == 0) {
        *(global uint4 *)to = bits;
    } else if (misalignment % 4 == 0) {
        vstore4(bits, 0, (global uint *)to);
    } else if (misalignment % 2 == 0) {
        vstore8(as_ushort8(bits), 0, (global ushort *)to);
    } else {
        ulong low = as_ulong2(bits).x, high = as_ulong2(bits).y;
#pragma unroll 1
        for (uint i = 0; i < length; i++) {
            to[i] = (uchar)low;
            low = low >> 8 | high << 56;
            high >>= 8;
        }
    }
}

// For floats that accumulate in their own type. `Bits` is the unsigned integer of the same size.
#define FLOAT_KERNEL(name, Float, Bits, lanes, nan) \
    kernel void name(PARAMETERS) { \
        CLAIM_BYTES(16); \
        Float##lanes result = 0; \
        for (uint i = 0; i < sources; i++) { \
            Float##lanes next = as_##Float##lanes(load(SOURCE(i) + offset, length)); \
            if (op == PRE_MUL_SUM && i >= reads_partials) next *= as_##Float((Bits)SCALE(i)); \
            if (i == 0) result = next; \
            else if (op == PRODUCT) result *= next; \
            else result += next; \
        } \
        if (divisor > 1) result /= (Float)divisor; \
        const Bits##lanes bits = result != result ? (Bits##lanes)(nan) : as_##Bits##lanes(result); \
        FINISH(as_uint4(bits)); \
    }

#ifdef F64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
FLOAT_KERNEL(reduce_f64, double, ulong, 2, 0x7ff8000000000000)
#else

FLOAT_KERNEL(reduce_f32, float, uint, 4, 0x7fc00000)

static float8 widen_halves(uint4 halves, uint type) {
    if (type == F16) return vload_half8(0, (const half *)&halves);
    const uint4 even = halves << 16, odd = halves & 0xffff0000;
    return as_float8((uint8)(even.x, odd.x, even.y, odd.y, even.z, odd.z, even.w, odd.w));
}

// Rounds to nearest, with ties to even.
static uint4 narrow_halves(float8 wide, uint type) {
    if (type == F16) {
        uint4 halves;
        vstore_half8_rte(wide, 0, (half *)&halves);
        const ushort8 bits = as_ushort8(halves);
        return as_uint4((bits & (ushort)0x7fff) > (ushort)0x7c00 ? (ushort8)(0x7e00) : bits);
    }
    const uint8 bits = wide != wide ? (uint8)(0x7fc00000) : as_uint8(wide);
    const uint8 rounded = bits + 0x7fff + (bits >> 16 & 1);
    return rounded.even >> 16 | (rounded.odd & 0xffff0000);
}

// f16 and bf16, whose partials are floats.
kernel void reduce_halves(PARAMETERS) {
    CLAIM_BYTES(16);
    const uint low_length = length < 8 ? 2 * length : 16, high_length = 2 * length - low_length;
    float8 result = 0;
    if (reads_partials) {
        Source partials = s0 + 2 * offset;
        result = as_float8((uint8)(load(partials, low_length), load(partials + 16, high_length)));
    }
    for (uint i = reads_partials; i < sources; i++) {
        float8 next = widen_halves(load(SOURCE(i) + offset, length), type);
        if (op == PRE_MUL_SUM) next *= widen_halves((uint4)((uint)SCALE(i)), type).s0;
        if (i == 0) result = next;
        else if (op == PRODUCT) result *= next;
        else result += next;
    }
    if (writes_partials) {
        store(destination + 2 * offset, low_length, as_uint4(result.lo));
        store(destination + 2 * offset + 16, high_length, as_uint4(result.hi));
        return;
    }
    if (divisor > 1) result /= (float)divisor;
    FINISH(narrow_halves(result, type));
}

// As oxccl_backend::Float8Format.
#define FLOAT8_FORMAT \
    const uint extra_bits = type == E4M3 ? 20 : 21, greatest = type == E4M3 ? 0x7e : 0x7b; \
    const uint rebias = (type == E4M3 ? 120 : 112) << 23, min_normal = rebias + (1 << 23)

static float4 widen_float8s(uint word, uint type) {
    FLOAT8_FORMAT;
    const uint4 bits = (uint4)(word) >> (uint4)(0, 8, 16, 24), magnitude = bits & 0x7f;
    const float4 normal = as_float4((magnitude << extra_bits) + rebias);
    const float4 subnormal = normal + normal - as_float(min_normal);
    const uint4 finite = as_uint4(subnormal < normal ? subnormal : normal);
    return as_float4((bits & 0x80) << 24 | finite | (as_uint4(magnitude > greatest) & 0x7f800000));
}

static uint narrow_float8s(float4 wide, uint type) {
    FLOAT8_FORMAT;
    const uint base = min_normal + (extra_bits << 23);
    const uint4 magnitude = as_uint4(wide) & 0x7fffffff, rebiased = magnitude - rebias;
    uint4 bits = min((rebiased + (1 << (extra_bits - 1)) - 1 + (rebiased >> extra_bits & 1)) >> extra_bits, greatest);
    bits = magnitude < min_normal ? as_uint4(as_float4(magnitude) + as_float(base)) - base : bits;
    bits = magnitude > 0x7f800000 ? (uint4)(type == E4M3 ? 0x7f : 0x7e) : bits | (as_uint4(wide) >> 24 & 0x80);
    return bits.x | bits.y << 8 | bits.z << 16 | bits.w << 24;
}

// 8-bit floats, four to a work-item. Their partials are floats.
kernel void reduce_float8s(PARAMETERS) {
    CLAIM_BYTES(4);
    const size_t partial_offset = ITEM * 16;
    float4 result = 0;
    if (reads_partials) result = as_float4(load(s0 + partial_offset, 4 * length));
    for (uint i = reads_partials; i < sources; i++) {
        float4 next = widen_float8s(load(SOURCE(i) + offset, length).x, type);
        if (op == PRE_MUL_SUM) next *= widen_float8s(SCALE(i), type).x;
        if (i == 0) result = next;
        else if (op == PRODUCT) result *= next;
        else result += next;
    }
    if (writes_partials) {
        store(destination + partial_offset, 4 * length, as_uint4(result));
        return;
    }
    if (divisor > 1) result /= (float)divisor;
    FINISH((uint4)(narrow_float8s(result, type)));
}

static bool is_unsigned(uint type) {
    return type < F16 && type % 2 == 1;
}

// The bits of a float's fraction, all set. An integer has none, and E4M3 counts as having one.
static ulong fraction_of(uint type) {
    if (type >= E4M3) return type == E4M3 ? 1 : 3;
    return type < F16 ? 0 : type == F16 ? 0x3ff : type == BF16 ? 0x7f : type == F32 ? 0x7fffff : 0xfffffffffffff;
}

// For integers, and for the minimum and maximum of floats, which need no arithmetic.
//
// The minimum and maximum compare keys: signed integers, ordered so that the result has the greatest. In IEEE
// 754's total order the NaNs lie at both ends, `fraction` of them at each, and subtracting that many wraps
// the lower ones round to the top.
#define KEY(Signed, lanes, x) \
    as_##Signed##lanes((x ^ (as_u##Signed##lanes(as_##Signed##lanes(x) < (Signed)0) & magnitude) ^ flip) - fraction)
#define BITS_KERNEL(name, Signed, lanes) \
    kernel void name(PARAMETERS) { \
        CLAIM_BYTES(16); \
        const u##Signed all = ~(u##Signed)0, sign = all ^ all >> 1; \
        const u##Signed fraction = fraction_of(type); \
        const u##Signed magnitude = fraction ? all >> 1 : 0; \
        const u##Signed flip = (is_unsigned(type) ? sign : 0) ^ (op == MIN ? all : 0); \
        uint4 result = 0; \
        for (uint i = 0; i < sources; i++) { \
            uint4 next = load(SOURCE(i) + offset, length); \
            if (op == PRE_MUL_SUM && i >= reads_partials) \
                next = as_uint4(as_u##Signed##lanes(next) * (u##Signed)SCALE(i)); \
            const u##Signed##lanes a = as_u##Signed##lanes(result), b = as_u##Signed##lanes(next); \
            if (i == 0) result = next; \
            else if (op == SUM || op == PRE_MUL_SUM) result = as_uint4(a + b); \
            else if (op == PRODUCT) result = as_uint4(a * b); \
            else if (op == AND) result &= next; \
            else if (op == OR) result |= next; \
            else if (op == XOR) result ^= next; \
            else result = as_uint4(KEY(Signed, lanes, b) > KEY(Signed, lanes, a) ? b : a); \
        } \
        if (fraction) { \
            const u##Signed infinity = magnitude ^ fraction, nan = magnitude ^ fraction >> 1; \
            const u##Signed##lanes bits = as_u##Signed##lanes(result); \
            result = as_uint4((bits & magnitude) > infinity ? (u##Signed##lanes)(nan) : bits); \
        } \
        FINISH(result); \
    }

BITS_KERNEL(reduce_8, char, 16)
BITS_KERNEL(reduce_16, short, 8)
BITS_KERNEL(reduce_32, int, 4)
BITS_KERNEL(reduce_64, long, 2)

// The value of an integer of `size` bytes.
static long extend(ulong bits, uint size, bool is_signed) {
    const uint spare = 64 - 8 * size;
    return is_signed ? (long)(bits << spare) >> spare : (long)bits;
}

// The exact average of integers, one element to a work-item. The sum is `high` * 2^32 + `low`.
kernel void average_integers(PARAMETERS) {
    const uint size = 1 << type / 2, partial_size = size < 4 ? 4 : 2 * size;
    CLAIM_BYTES(size);
    const size_t partial_offset = ITEM * partial_size;
    // The partials of a sum that wraps are elements, whose divisor is 1.
    if (op == WRAPPING_AVERAGE) reads_partials = writes_partials = 0;
    long low = 0, high = 0;
    if (reads_partials) {
        const long2 partial = as_long2(load(s0 + partial_offset, partial_size));
        low = size < 4 ? (int)partial.x : partial.x;
        high = partial.y;
    }
    for (uint i = reads_partials; i < sources; i++) {
        const long next = extend(as_ulong2(load(SOURCE(i) + offset, length)).x, size, !is_unsigned(type));
        low += size < 8 ? next : next & 0xffffffff;
        if (size == 8) high += is_unsigned(type) ? (long)((ulong)next >> 32) : next >> 32;
    }
    if (writes_partials) {
        store(destination + partial_offset, partial_size, as_uint4((long2)(low, high)));
        return;
    }
    if (op == WRAPPING_AVERAGE && size < 8) low = extend(low & ~0ul >> (64 - 8 * size), size, !is_unsigned(type));
    if (op == WRAPPING_AVERAGE && size == 8)
        high = extend((high + (low >> 32)) & 0xffffffff, 4, !is_unsigned(type)), low &= 0xffffffff;
    // Long division of the magnitude, with digits of 32 bits.
    const bool is_negative = high + (low >> 32) < 0;
    if (is_negative) low = -low, high = -high;
    const ulong top = high + (low >> 32), upper = top / divisor;
    const ulong quotient = (upper << 32) + ((top - upper * divisor) << 32 | (low & 0xffffffff)) / divisor;
    FINISH(as_uint4((ulong2)(is_negative ? -quotient : quotient, 0)));
}

#endif
