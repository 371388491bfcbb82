// Executes SPIR-V on an OpenCL runtime for CPUs, which can use any of the host's addresses.
#pragma once

#include <mutex>

#include "spirv.hpp"

struct _cl_program;
struct _cl_kernel;

namespace driver {

struct Argument {
    Parameter::Kind kind;
    // A value or an address; for local memory, only its length counts.
    std::string bytes;
};

// It compiles when it first runs a kernel. Several threads may run its kernels at once.
class Program {
  public:
    Program(std::vector<uint32_t> words, std::string options, uint64_t residency);
    Program(const Program &) = delete;
    ~Program();

    void run(const std::string &name, const std::vector<Argument> &arguments, std::array<size_t, 3> offset,
             std::array<size_t, 3> items, std::array<size_t, 3> group_size);

  private:
    void compile();
    void set_page_table();
    _cl_kernel *take_kernel(const std::string &name);

    std::vector<uint32_t> words;
    std::string options;
    // Which pages its kernels can find through the page table.
    uint64_t residency;
    std::mutex lock;
    _cl_program *program = nullptr;
    std::multimap<std::string, _cl_kernel *> idle_kernels;
};

} // namespace driver
