#include "page_table.hpp"

#include <sys/mman.h>

#include <map>

namespace driver {

// An entry is the number of the page that has the bytes, and then the bits.
constexpr unsigned PAGE_SHIFT = 12, NUMBER_WIDTH = 35, BITS_WIDTH = 64 - NUMBER_WIDTH, TYPES = 3;
constexpr uint64_t ALL_BITS = (uint64_t(1) << BITS_WIDTH) - 1;

uint64_t residency(unsigned card, ze_kernel_indirect_access_flags_t types) {
    return uint64_t(types) << card % (BITS_WIDTH / TYPES) * TYPES;
}

static uint64_t *entries() {
    static auto table = [] {
        size_t bytes = sizeof(uint64_t) << NUMBER_WIDTH;
        void *start =
            mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        REQUIRE(start != MAP_FAILED, "no room for a page table: %m");
        madvise(start, bytes, MADV_DONTDUMP);
        madvise(start, bytes, MADV_NOHUGEPAGE);
        return static_cast<uint64_t *>(start);
    }();
    return table;
}

const uint64_t *page_table() { return entries(); }

void enter_pages(const Allocation &allocation, uint64_t bits) {
    uint64_t first = uintptr_t(allocation.address) / PAGE, home = uintptr_t(allocation.contents) / PAGE;
    // One more where that faults, for the address just past the end.
    for (uint64_t page = 0; page < whole_pages(allocation.bytes) / PAGE + !allocation.is_adopted; page++) {
        entries()[first + page] = bits ? (home + page) << BITS_WIDTH | bits : 0;
        // A kernel gets the bytes' own addresses only as arguments, which are always resident.
        entries()[home + page] = bits ? (home + page) << BITS_WIDTH | ALL_BITS : 0;
    }
}

namespace {

// Parts of a module that are being written.
struct Additions {
    uint32_t next_id;
    std::vector<uint32_t> entry_point = {}, declarations = {}, functions = {};
    // Of the types that a module may declare only once, by their opcode and first operand.
    std::map<std::pair<Op, uint32_t>, uint32_t> types = {};

    static void emit(std::vector<uint32_t> &to, Op op, std::vector<uint32_t> operands) {
        to.push_back(uint32_t(operands.size() + 1) << 16 | op);
        to.insert(to.end(), operands.begin(), operands.end());
    }

    uint32_t type(Op op, std::vector<uint32_t> operands = {}) {
        if (auto known = types.find({op, operands.empty() ? 0 : operands[0]}); known != types.end())
            return known->second;
        operands.insert(operands.begin(), next_id);
        emit(declarations, op, operands);
        return next_id++;
    }

    uint32_t value(std::vector<uint32_t> &to, Op op, uint32_t type, std::vector<uint32_t> operands = {}) {
        operands.insert(operands.begin(), {type, next_id});
        emit(to, op, operands);
        return next_id++;
    }
};

struct Lookup {
    uint32_t function, ulong, strict, lenient;
};

// ulong look_up(ulong address, ulong shift) returns `address << shift` for a page that is not resident.
Lookup add_functions(Additions &add) {
    constexpr uint32_t KERNEL_MODEL = 6;
    uint32_t ulong = add.type(TYPE_INT, {64, 0}), boolean = add.type(TYPE_BOOL), none = add.type(TYPE_VOID);
    uint32_t pointer = add.type(TYPE_POINTER, {CROSS_WORKGROUP_CLASS, ulong});
    auto constant = [&](uint64_t n) {
        return add.value(add.declarations, CONSTANT, ulong, {uint32_t(n), uint32_t(n >> 32)});
    };
    auto variable = [&] {
        return add.value(add.declarations, VARIABLE, pointer, {CROSS_WORKGROUP_CLASS, constant(0)});
    };
    auto op = [&](Op code, std::vector<uint32_t> operands) {
        return add.value(add.functions, code, ulong, operands);
    };
    auto begin = [&](uint32_t result) {
        uint32_t signature = add.type(TYPE_FUNCTION, {result, ulong, ulong});
        uint32_t function = add.value(add.functions, FUNCTION, result, {0, signature});
        std::array made{function, op(FUNCTION_PARAMETER, {}), op(FUNCTION_PARAMETER, {})};
        add.emit(add.functions, LABEL, {add.next_id++});
        return made;
    };
    uint32_t table = variable(), bits = variable();

    auto [setter, new_table, new_bits] = begin(none);
    add.emit(add.functions, STORE, {table, new_table});
    add.emit(add.functions, STORE, {bits, new_bits});
    add.emit(add.functions, RETURN, {});
    add.emit(add.functions, FUNCTION_END, {});
    std::vector<uint32_t> entry(2 + strlen(SET_PAGE_TABLE) / sizeof(uint32_t) + 1);
    entry[0] = KERNEL_MODEL, entry[1] = setter;
    strcpy(reinterpret_cast<char *>(&entry[2]), SET_PAGE_TABLE);
    add.emit(add.entry_point, ENTRY_POINT, entry);

    auto [look_up, address, shift] = begin(ulong);
    uint32_t page = op(AND, {op(SHIFT_RIGHT, {address, constant(PAGE_SHIFT)}),
                             constant((uint64_t(1) << NUMBER_WIDTH) - 1)});
    uint32_t place = op(ADD, {op(LOAD, {table}), op(SHIFT_LEFT, {page, constant(3)})});
    uint32_t found = op(LOAD, {add.value(add.functions, TO_POINTER, pointer, {place})});
    uint32_t is_resident =
        add.value(add.functions, NOT_EQUAL, boolean, {op(AND, {found, op(LOAD, {bits})}), constant(0)});
    uint32_t home = op(SHIFT_LEFT, {op(SHIFT_RIGHT, {found, constant(BITS_WIDTH)}), constant(PAGE_SHIFT)});
    uint32_t translated = op(ADD, {home, op(AND, {address, constant(PAGE - 1)})});
    add.emit(add.functions, RETURN_VALUE,
             {op(SELECT, {is_resident, translated, op(SHIFT_LEFT, {address, shift})})});
    add.emit(add.functions, FUNCTION_END, {});
    // Shifted by 16, null stays null and any other address faults.
    return {look_up, ulong, constant(16), constant(0)};
}

} // namespace

bool add_page_lookups(std::vector<uint32_t> &words) {
    Additions add{words[BOUND_WORD]};
    // The storage class of each type that is a pointer.
    std::map<uint32_t, uint32_t> classes;
    std::optional<Lookup> lookup;
    std::vector<uint32_t> head(words.begin(), words.begin() + HEADER_WORDS), bodies;
    size_t first_entry_point = 0;
    for (size_t at = HEADER_WORDS, length; at < words.size(); at += length) {
        length = words[at] >> 16;
        auto op = Op(words[at] & 0xffff);
        std::vector<uint32_t> operands(&words[at] + 1, &words[at] + length);
        if (op == ENTRY_POINT && !first_entry_point)
            first_entry_point = at;
        if (op == TYPE_INT || op == TYPE_BOOL || op == TYPE_VOID)
            add.types[{op, op == TYPE_INT ? operands[1] : 0}] = operands[0];
        if (op == TYPE_POINTER)
            classes[operands[0]] = operands[1];
        if (uint32_t to = op == TO_POINTER || op == LOAD ? classes[operands[0]] : 0;
            to == CROSS_WORKGROUP_CLASS || to == GENERIC_CLASS) {
            if (!lookup)
                lookup = add_functions(add);
            // A generic pointer may also be to private or local memory.
            uint32_t shift = to == GENERIC_CLASS ? lookup->lenient : lookup->strict;
            if (op == LOAD) {
                // The pointer that is loaded becomes an integer, and then the result.
                uint32_t type = operands[0], loaded = add.value(bodies, LOAD, type, {operands.begin() + 2, operands.end()});
                operands = {type, operands[1], add.value(bodies, TO_INTEGER, lookup->ulong, {loaded})};
                op = TO_POINTER;
            }
            operands[2] = add.value(bodies, CALL, lookup->ulong, {lookup->function, operands[2], shift});
        }
        add.emit(op == FUNCTION || !bodies.empty() ? bodies : head, op, operands);
    }
    if (!lookup)
        return false;
    head[BOUND_WORD] = add.next_id;
    head.insert(head.begin() + first_entry_point, add.entry_point.begin(), add.entry_point.end());
    for (auto part : {&add.declarations, &bodies, &add.functions})
        head.insert(head.end(), part->begin(), part->end());
    words = std::move(head);
    return true;
}

} // namespace driver
