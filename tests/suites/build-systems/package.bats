# shellcheck disable=SC2154 # `configure` sets $configured.
# find_package(oneCCL), with the package and with the find module.

load support

@test "the package has three modes" {
    configure -DCMAKE_PREFIX_PATH="$PREFIX" -DLINK="$ALL_MODES"
    has "$configured" "oneCCL 2022.2.0, oxccl $("$ROOT/install/version.sh") in $PREFIX/include."
    runs_in_all_modes "$PREFIX/lib"
    switches_between_shared_and_static
}

@test "versions and components" {
    local way request
    copy_module
    for way in -DCMAKE_MODULE_PATH= "$module"; do
        for request in 2021.14 '2022.2;EXACT' '2022...<2023' 'COMPONENTS;static;dlopen;OPTIONAL_COMPONENTS;java'; do
            configure "$way" -DoneCCL_ROOT="$PREFIX" -DLINK= -DREQUEST="$request"
        done
        for request in 2022.3 '2022.1;EXACT' '2021...<2022.2'; do
            refuses 2022.2.0 configure "$way" -DREQUEST="$request"
        done
        refuses "There is no component 'java'" configure "$way" -DREQUEST='COMPONENTS;java'
    done
}

@test "the module follows the root" {
    local other=$PWD/other
    copy_module
    lay_out other --libdir lib64 --without static,cli
    CCL_ROOT=$PREFIX configure "$module" -DLINK="$ALL_MODES"
    runs_in_all_modes "$PREFIX/lib"
    switches_between_shared_and_static

    # Each outranks those before it, in one build tree.
    export CCL_ROOT=$PREFIX
    export oneCCL_ROOT=$other
    configure -DLINK=oneCCL
    has "$configured" "in $other/include."
    configure -DCCL_ROOT="$PREFIX"
    has "$configured" "in $PREFIX/include."
    oneCCL_ROOT='' configure -DoneCCL_ROOT="$other"
    has "$configured" "in $other/include."
    cmake --build build
    has "$(ldd build/with-oneCCL)" "$other/lib64/libccl.so.2"

    refuses "The root is $PWD/absent." configure -DoneCCL_ROOT="$PWD/absent" -DCMAKE_PREFIX_PATH="$PREFIX"
}

@test "the module needs no package" {
    copy_module
    cp -a "$PREFIX" bare
    rm -r bare/lib/cmake
    configure "$module" -DCCL_ROOT="$PWD/bare" -DLINK=oneCCL::ccl -DREQUEST=2022
    has "$configured" "oneCCL 2022.2.0,"
    cmake --build build
    runs build/with-oneCCL-ccl shared
    configure -DLINK=oneCCL
    switches_between_shared_and_static
    refuses "unsuitable version" configure -DREQUEST=2023
}
