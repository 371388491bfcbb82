#include "spirv.hpp"

#include <algorithm>

namespace driver {

std::optional<Outline> outline_of(const std::vector<uint32_t> &words) {
    constexpr uint32_t MAGIC = 0x07230203, FLOAT64 = 10, LOCAL_SIZE = 17;
    if (words.size() < HEADER_WORDS || words[0] != MAGIC)
        return {};

    Outline outline;
    outline.version = words[1];
    std::map<uint32_t, Parameter> types;
    std::map<uint32_t, Signature *> entries;
    Signature *current = nullptr;
    for (size_t at = HEADER_WORDS, length; at < words.size(); at += length) {
        length = words[at] >> 16;
        if (length == 0 || length > words.size() - at)
            return {};
        const uint32_t *operands = &words[at] + 1;
        switch (words[at] & 0xffff) {
        case CAPABILITY:
            outline.needs_f64 |= operands[0] == FLOAT64;
            break;
        case ENTRY_POINT:
            entries[operands[1]] = &outline.kernels[reinterpret_cast<const char *>(operands + 2)];
            break;
        case EXECUTION_MODE:
            if (operands[1] == LOCAL_SIZE && entries[operands[0]])
                entries[operands[0]]->group_size = {operands[2], operands[3], operands[4]};
            break;
        case TYPE_INT:
        case TYPE_FLOAT:
            types[operands[0]] = {Parameter::VALUE, operands[1] / 8};
            break;
        case TYPE_VECTOR:
            types[operands[0]] = {Parameter::VALUE,
                                  types[operands[1]].bytes * (operands[2] == 3 ? 4 : operands[2])};
            break;
        case TYPE_POINTER:
            // A structure that is passed by value appears as a pointer of the function's own.
            types[operands[0]] = {operands[1] == FUNCTION_CLASS    ? Parameter::VALUE
                                  : operands[1] == WORKGROUP_CLASS ? Parameter::LOCAL
                                                                   : Parameter::POINTER,
                                  types[operands[2]].bytes,
                                  operands[1] != FUNCTION_CLASS || types[operands[2]].has_pointers};
            break;
        case TYPE_ARRAY:
        case TYPE_STRUCT:
            types[operands[0]].has_pointers = std::any_of(
                operands + 1, operands + length - 1, [&](uint32_t part) { return types[part].has_pointers; });
            break;
        case FUNCTION:
            current = entries[operands[1]];
            break;
        case FUNCTION_PARAMETER:
            if (current)
                current->parameters.push_back(types[operands[0]]);
            break;
        }
    }
    return outline;
}

void remove_nontemporal_hints(std::vector<uint32_t> &words) {
    constexpr uint32_t NONTEMPORAL = 4;
    for (size_t at = HEADER_WORDS; at < words.size(); at += words[at] >> 16) {
        uint32_t op = words[at] & 0xffff, access = op == LOAD ? 4 : 3;
        if ((op == LOAD || op == STORE) && access < words[at] >> 16)
            words[at + access] &= ~NONTEMPORAL;
    }
}

} // namespace driver
