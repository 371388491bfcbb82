// What a driver has to know about a SPIR-V module before it compiles it.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace driver {

struct Parameter {
    enum Kind { VALUE, POINTER, LOCAL } kind;
    // Of the value, or of what is pointed to. It is 0 for a structure.
    size_t bytes;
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

} // namespace driver
