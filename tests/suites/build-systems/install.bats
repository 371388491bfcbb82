# shellcheck disable=SC2154 # `configure` sets $configured.
# install/install.sh, pkg-config and env/vars.sh.

load support

@test "the prefix does not know its path" {
    if grep -rlF -e "$BATS_SUITE_TMPDIR" -e "first home" "$PREFIX"; then fail "those files name the old prefix"; fi
    [[ -z $(find "$PREFIX" -xtype l -o -lname '/*' -o ! -perm -444) ]] || fail "a file cannot be read"
}

@test "bad arguments are refused" {
    local install=$ROOT/install/install.sh
    refuses "there is no PREFIX" "$install" --no-strip
    refuses "two prefixes, 'a' and 'b'" "$install" a b
    refuses "no option --strip" "$install" --strip a
    refuses "no option --colour that" "$install" --colour=no a
    refuses "--features needs a value" "$install" a --features --no-strip
    refuses "no part 'java'" "$install" a --without cli,java
    refuses "no folder 'absent'" "$install" a --from absent
    refuses "cannot change features" lay_out a --features mpi
    refuses "LIBDIR must be a folder inside" lay_out a --libdir ../lib
    refuses "may have only letters" lay_out a --libdir 'l"b'
    refuses "sparc9-linux-gnu-strip is not on the PATH" lay_out a --target sparc9-unknown-linux-gnu
    CARGO=absent refuses "install Rust" "$install" a
    [[ ! -e a ]] || fail "a refusal made the prefix"
    refuses "has no libccl.so" "$install" a --from .
    touch file
    refuses "cannot write to" lay_out file/prefix
}

@test "parts and stripping are optional" {
    HOME=$PWD lay_out --prefix=~/small --no-strip --without static,cli --without=cpp,nccl,nccl-net
    [[ -z $(find small -name '*.a' -o -name '*.hpp' -o -path '*/bin/*' -o -name '*nccl*') ]] ||
        fail "a part was not left out"
    cmp "$BUILT/libccl.so" small/lib/libccl.so.2
    has "$(readelf --sections small/lib/libccl.so.2)" .symtab
    omits .symtab readelf --sections "$PREFIX/lib/libccl.so.2" "$PREFIX/bin/oxccl"
    refuses "small/lib/libccl.a is missing" configure -DoneCCL_ROOT="$PWD/small" -DoneCCL_USE_STATIC_LIBS=ON
}

# Not even after env/vars.sh.
@test "NVIDIA's NCCL is hidden only on request" {
    # shellcheck source=/dev/null
    source "$PREFIX/env/vars.sh"
    diff <(cd "$PREFIX" && find . -name '*nccl*' | sort) \
        <(printf '%s\n' ./include/oxccl/nccl.h ./lib/oxccl/libnccl{-net.so,.so,.so.2})
    lacks "$CPATH:$LIBRARY_PATH:$LD_LIBRARY_PATH" /oxccl
}

# With a stand-in for the library, which needs no Rust target.
@test "another architecture gets its own tools" {
    local cross=aarch64
    [[ $(uname -m) != aarch64 ]] || cross=x86_64
    mkdir built
    echo 'int helper(void) { return 7; } int onecclStandIn(void) { return helper(); }' >library.c
    echo '{ global: oneccl*; local: *; };' >exports
    "$cross-linux-gnu-gcc" -fPIC -c library.c
    "$cross-linux-gnu-gcc" -shared -nostdlib -Wl,--version-script=exports library.o -o built/libccl.so
    "$cross-linux-gnu-ar" rcs built/libccl.a library.o
    "$ROOT/install/install.sh" prefix --from built --target "$cross-unknown-linux-gnu" --without cli
    [[ $("$cross-linux-gnu-nm" -gj --defined-only prefix/lib/libccl.a) == onecclStandIn ]]
    omits .symtab readelf --sections prefix/lib/libccl.so.2
}

@test "the archive links beside other Rust code" {
    local archive
    diff <(exports) <(nm --extern-only --defined-only --format=just-symbols "$PREFIX/lib/libccl.a" | sort)
    cat >other.rs <<'RUST'
#[unsafe(no_mangle)]
extern "C" fn other() -> bool {
    std::panic::catch_unwind(|| std::panic::resume_unwind(Box::new(()))).is_err()
}
RUST
    cat >start.c <<'C'
_Bool other(void);
__attribute__((constructor)) void start(void) { if (!other()) __builtin_trap(); }
C
    rustc --edition 2024 --crate-name ccl --crate-type staticlib,cdylib -C strip=debuginfo --out-dir raw other.rs
    # The C API cannot be made to panic, so this shows that an installed archive still unwinds.
    "$ROOT/install/install.sh" other --from raw --without cli
    for archive in raw/libccl.a other/lib/libccl.a; do
        cc -I"$PREFIX/include" "$HERE/consumer/two_ranks.c" start.c -Wl,--strip-debug "$archive" \
            "$PREFIX/lib/libccl.a" -lpthread -ldl -lrt -lm -o program
        runs ./program static
    done
}

@test "pkg-config" {
    local flags
    export PKG_CONFIG_PATH=$PREFIX/lib/pkgconfig
    cp "$HERE/consumer/two_ranks.c" .
    # It escapes the space, for make or eval to read.
    flags=$(pkg-config --cflags --libs ccl)
    eval "cc two_ranks.c $flags -o shared"
    LD_LIBRARY_PATH=$PREFIX/lib runs ./shared shared
    flags=$(pkg-config --static --cflags --libs ccl)
    eval "cc two_ranks.c ${flags/-lccl/-l:libccl.a} -o static"
    runs ./static static
    eval "cc -shared -fPIC two_ranks.c ${flags/-lccl/-l:libccl.a} -o plugin.so"
    has "$(readelf --dynamic plugin.so)" NODELETE

    [[ $(pkg-config --modversion ccl) == 2022.2.0 ]]
    has "$("$PREFIX/bin/oxccl" info)" "oxccl $(pkg-config --variable oxccl_version ccl)"
    [[ ! -e $ROOT/.git ]] ||
        has "$("$PREFIX/bin/oxccl" info)" "(commit $(pkg-config --variable oxccl_commit ccl))"
}

@test "vars.sh" {
    local shell
    cp "$HERE/consumer/two_ranks.c" .
    ln -s "$PREFIX" link
    for shell in bash dash zsh; do
        # shellcheck disable=SC2016 # For that shell.
        "$shell" -euc '
            . link/env/vars.sh
            . "$CCL_ROOT/env/setvars.sh"
            [ "$CCL_ROOT" = "$1" ]
            [ "$LD_LIBRARY_PATH" = "$1/lib" ]
            [ "$(command -v oxccl)" = "$1/bin/oxccl" ]
            pkg-config --exists ccl
            cc two_ranks.c -lccl
            timeout 120 ./a.out' name "$PREFIX"
    done
    refuses "source this file" bash link/env/vars.sh
}

@test "libdir" {
    LIBDIR=lib/multi-arch lay_out DESTDIR="$PWD/stage" PREFIX=/usr
    [[ $(ls stage/usr/lib) == multi-arch ]]
    # As on a system whose /lib is a link.
    ln -s usr/lib stage/lib
    configure -DoneCCL_DIR="$PWD/stage/lib/multi-arch/cmake/oneCCL" -DLINK=oneCCL::ccl
    has "$configured" "in $PWD/stage/usr/include."
    rm -r build

    # shellcheck source=/dev/null
    source stage/usr/env/vars.sh
    configure -DLINK="$ALL_MODES"
    runs_in_all_modes "$LD_LIBRARY_PATH"
    [[ $(pkg-config --variable libdir ccl) -ef stage/usr/lib/multi-arch ]]
    [[ $(pkg-config --variable includedir ccl) -ef stage/usr/include ]]

    lay_out "$PWD/other" --libdir "$PWD/other/lib64/" --without static,cli
    [[ -f other/lib64/libccl.so && ! -e other/lib ]]
}
