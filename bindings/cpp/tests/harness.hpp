// Named tests, checks that end the process, and ranks that are threads.
#pragma once

#include <oneapi/ccl.hpp>

#include <cstdio>
#include <cstdlib>
#include <functional>
#include <string>
#include <thread>
#include <vector>

struct test {
    test(const char* test_name, void (*test_body)()) : name(test_name), body(test_body) {
        all().push_back(this);
    }

    static std::vector<const test*>& all() {
        static std::vector<const test*> tests;
        return tests;
    }

    const char* name;
    void (*body)();
};

#define TEST(name)                                                \
    static void name();                                           \
    [[gnu::unused]] static const test name##_entry(#name, name);  \
    static void name()

[[noreturn]] inline void fail(const char* file, int line, const std::string& what) {
    std::fprintf(stderr, "%s:%d: FAILED: %s\n", file, line, what.c_str());
    std::abort();
}

#define CHECK(...) ((__VA_ARGS__) ? void() : fail(__FILE__, __LINE__, #__VA_ARGS__))

#define CHECK_THROWS(Exception, phrase, ...)                                        \
    do {                                                                            \
        std::string said = "nothing was thrown";                                    \
        try {                                                                       \
            __VA_ARGS__;                                                            \
        } catch (const Exception& error) {                                          \
            said = error.what();                                                    \
        }                                                                           \
        if (said.find(phrase) == std::string::npos) fail(__FILE__, __LINE__, said); \
    } while (false)

using ints = std::vector<int>;
using sizes = std::vector<std::size_t>;

inline void in_threads(int count, const std::function<void(int)>& body) {
    std::vector<std::thread> threads;
    for (int index = 0; index < count; ++index) threads.emplace_back(body, index);
    for (auto& thread : threads) thread.join();
}

// Runs `body` once for each rank of a new communicator.
inline void on_ranks(int size, const std::function<void(const ccl::communicator&, int)>& body) {
    const auto address = ccl::create_main_kvs()->get_address();
    in_threads(size,
               [&](int rank) { body(ccl::create_communicator(size, rank, ccl::create_kvs(address)), rank); });
}

// Both ranks of a new communicator, for one thread to drive.
inline std::vector<ccl::communicator> two_ranks() {
    return ccl::create_communicators(2, {{0, ccl::create_device()}, {1, ccl::create_device()}},
                                     ccl::create_context(), ccl::create_main_kvs());
}

inline int sum_of(int value, const ccl::communicator& comm) {
    ccl::allreduce(&value, &value, 1, ccl::reduction::sum, comm).wait();
    return value;
}
