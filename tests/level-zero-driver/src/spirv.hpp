// What a driver has to know about a SPIR-V module before it compiles it.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace driver {

constexpr uint32_t HEADER_WORDS = 5, BOUND_WORD = 3;
constexpr uint32_t WORKGROUP_CLASS = 4, CROSS_WORKGROUP_CLASS = 5, FUNCTION_CLASS = 7, GENERIC_CLASS = 8;

enum Op : uint32_t {
    ENTRY_POINT = 15,
    EXECUTION_MODE = 16,
    CAPABILITY = 17,
    TYPE_VOID = 19,
    TYPE_BOOL = 20,
    TYPE_INT = 21,
    TYPE_FLOAT = 22,
    TYPE_VECTOR = 23,
    TYPE_ARRAY = 28,
    TYPE_STRUCT = 30,
    TYPE_POINTER = 32,
    TYPE_FUNCTION = 33,
    CONSTANT = 43,
    FUNCTION = 54,
    FUNCTION_PARAMETER = 55,
    FUNCTION_END = 56,
    CALL = 57,
    VARIABLE = 59,
    LOAD = 61,
    STORE = 62,
    TO_INTEGER = 117,
    TO_POINTER = 120,
    ADD = 128,
    SELECT = 169,
    NOT_EQUAL = 171,
    SHIFT_RIGHT = 194,
    SHIFT_LEFT = 196,
    AND = 199,
    LABEL = 248,
    RETURN = 253,
    RETURN_VALUE = 254,
};

struct Parameter {
    enum Kind { VALUE, POINTER, LOCAL } kind;
    // Of the value, or of what is pointed to. It is 0 for a structure.
    size_t bytes;
    // It is a pointer, or a structure with a member of such a type.
    bool has_pointers = false;
};

struct Signature {
    std::vector<Parameter> parameters;
    // Zeros if the kernel takes any.
    std::array<uint32_t, 3> group_size{};
};

struct Outline {
    uint32_t version;
    bool needs_f64 = false;
    std::map<std::string, Signature> kernels;
};

std::optional<Outline> outline_of(const std::vector<uint32_t> &words);

// On a GPU they bypass caches. A CPU's would lose their order, and the runtime's compiler crashes on some.
void remove_nontemporal_hints(std::vector<uint32_t> &words);

} // namespace driver
