# The dlopen mode.

load support

readonly STRICT=(-pedantic -Wall -Wextra -Wshadow -Werror)

# A function with no forwarder would be left undefined.
@test "dlopen forwards every function" {
    local compiler header
    {
        find "$ROOT/bindings/c/include" -name '*.h' -printf '#include <%P>\n'
        echo 'void (*functions[])(void) = {'
        # oneCCL exports these two without declaring them.
        exports | grep -vxE 'onecclDebugLog|onecclGetLastErrorString' | sed 's/.*/(void (*)(void))&,/'
        echo '}; int main(void) { return 0; }'
    } >all.c
    for compiler in "gcc -std=c99" "clang -std=c99" "g++ -std=c++11 -x c++"; do
        $compiler "${STRICT[@]}" -DOXCCL_DLOPEN -I"$PREFIX/include" all.c -ldl
    done
    for header in oxccl.h oneapi/ccl.h; do
        echo "#include <$header>" | cc "${STRICT[@]}" -DOXCCL_DLOPEN -I"$PREFIX/include" -fsyntax-only -x c -
    done
}

@test "dlopen reads any declaration" {
    cat >odd.h <<'C'
#define TWICE(x) \
    twice(x);
typedef void (*callback_t)(int);
typedef struct { int (*member)(int); } holder_t;
static inline int defined(int x) { return x; } /* not(this); */
size_t odd(unsigned int first, void (*second)(int, char), // nor(this);
           const char *const *third, char fourth[2]);
C
    forward() { awk -v guard=G -f "$ROOT/bindings/c/dlopen/forwarders.awk" odd.h; }
    [[ $(forward | grep -c '^static') == 1 ]]
    has "$(forward)" "(odd, &cache_)(first, second, third, fourth);"
    echo 'void variadic(int first, ...);' >odd.h
    refuses "cannot forward the parameter '...'" forward
}

@test "dlopen says what is absent" {
    local output
    cc -std=c99 "${STRICT[@]}" -I"$PREFIX/include" "$HERE/consumer/optional.c" -ldl -o optional

    output=$(./optional ./absent.so 2>log)
    has "$output" "cannot open oneCCL's library (./absent.so: "
    has "$output" $'version: 2 0\ninit: 2'
    has "$(<log)" "oxccl: error: onecclGetVersion: cannot open"

    output=$(./optional ./absent.so "$PREFIX/lib/libccl.so.2" 2>log)
    has "$output" $'LD_LIBRARY_PATH\nopened\nversion: 0 20220200\ninit: 0'
    [[ ! -s log ]]

    echo 'int onecclGetVersion(int *version) { *version = 7; return 0; }' | cc -shared -fPIC -x c - -o old.so
    has "$(./optional ./old.so 2>log)" $'opened\nversion: 0 7\ninit: 12'
    has "$(<log)" "oxccl: error: oxcclCommInitFromEnv: the library lacks this function (./old.so"

    cc -DOXCCL_DLOPEN -DOXCCL_DLOPEN_LIBRARY='"libabsent.so.2"' -I"$PREFIX/include" "$HERE/consumer/two_ranks.c" -ldl
    refuses "result 2: cannot open oneCCL's library (libabsent.so.2: " ./a.out
}

@test "dlopen serves C++" {
    c++ -std=c++11 "${STRICT[@]}" -DOXCCL_DLOPEN -I"$PREFIX/include" "$HERE/consumer/one_rank.cpp" -ldl
    LD_LIBRARY_PATH=$PREFIX/lib timeout 120 ./a.out >output
    [[ $(<output) == 42 ]]
    ABSENT=1 refuses "caught: cannot open oneCCL's library" ./a.out
}
