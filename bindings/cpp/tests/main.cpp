// Runs the tests that it is linked with, or those whose names contain its argument.
#include "harness.hpp"

int main(int argc, char** argv) {
    int ran = 0;
    for (const test* each : test::all()) {
        if (argc > 1 && !std::strstr(each->name, argv[1])) continue;
        std::fprintf(stderr, "test %s\n", each->name);
        each->body();
        ++ran;
    }
    CHECK(ran > 0);
}
