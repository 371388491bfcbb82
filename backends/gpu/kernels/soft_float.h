// IEEE 754 arithmetic in integers, for what some of Intel's GPUs lack: f64, subnormals and exact division.

enum { ADD, MULTIPLY, DIVIDE };

// The value `significand` * 2^(`exponent` - 62). Unless it is 0, bit 62 is its highest.
typedef struct {
    ulong significand;
    int exponent;
} Unpacked;

INLINE Unpacked normalized(ulong significand, int exponent) {
    if (significand >> 63) return (Unpacked){significand >> 1 | (significand & 1), exponent + 1};
    const int shift = significand ? (int)clz(significand) - 1 : 0;
    return (Unpacked){significand << shift, exponent - shift};
}

// The lowest bit records whether any that was shifted out was set.
INLINE ulong shift_sticky(ulong bits, int shift) {
    return shift > 62 ? bits != 0 : bits >> shift | (bits & ((1ul << shift) - 1) ? 1 : 0);
}

INLINE Unpacked unpack(ulong magnitude, int fraction_bits, int bias) {
    const int biased = magnitude >> fraction_bits;
    const ulong hidden = 1ul << fraction_bits, significand = (magnitude & (hidden - 1)) | (biased ? hidden : 0);
    return normalized(significand << (62 - fraction_bits), (biased ? biased : 1) - bias);
}

// Rounds to nearest, with ties to even. A carry out of the fraction raises the exponent.
INLINE ulong pack(Unpacked value, int fraction_bits, int bias) {
    if (value.significand == 0) return 0;
    if (value.exponent > bias) return (ulong)(2 * bias + 1) << fraction_bits;
    const int biased = value.exponent + bias, spare = 62 - fraction_bits;
    const ulong bits = shift_sticky(value.significand, biased < 1 ? 1 - biased : 0);
    const ulong rounded = (bits + (1ul << (spare - 1)) - 1 + (bits >> spare & 1)) >> spare;
    return ((ulong)(biased < 1 ? 0 : biased - 1) << fraction_bits) + rounded;
}

// On the bits of two f32 or two f64. To divide, `b` is a number of ranks.
OUTLINED ulong soft_float(uint operation, ulong a, ulong b, bool is_double) {
    const int fraction_bits = is_double ? 52 : 23, bias = is_double ? 1023 : 127;
    const ulong sign = is_double ? 1ul << 63 : 1ul << 31, infinity = (ulong)(2 * bias + 1) << fraction_bits;
    const ulong nan = sign - 1;
    if (operation != DIVIDE && (b & nan) > (a & nan)) {
        const ulong greater = b;
        b = a;
        a = greater;
    }
    const ulong large = a & nan, small = b & nan, signs_differ = (a ^ b) & sign;
    const ulong result_sign = operation == MULTIPLY ? signs_differ : a & sign;
    if (large >= infinity) {
        const bool is_invalid = operation == ADD ? small == infinity && signs_differ : operation == MULTIPLY && !small;
        return large > infinity || is_invalid ? nan : result_sign | infinity;
    }
    const Unpacked x = unpack(large, fraction_bits, bias), y = unpack(small, fraction_bits, bias);
    Unpacked result;
    if (operation == DIVIDE) {
        result = normalized(x.significand / b | (x.significand % b != 0), x.exponent);
    } else if (operation == MULTIPLY) {
        const ulong inexact = x.significand * y.significand != 0;
        result = normalized(mul_hi(x.significand, y.significand) | inexact, x.exponent + y.exponent + 2);
    } else {
        if (large == small && signs_differ) return 0;
        const ulong aligned = small ? shift_sticky(y.significand, x.exponent - y.exponent) : 0;
        result = normalized(signs_differ ? x.significand - aligned : x.significand + aligned, x.exponent);
    }
    return result_sign | pack(result, fraction_bits, bias);
}
