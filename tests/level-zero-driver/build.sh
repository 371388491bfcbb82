#!/usr/bin/env bash
# Builds FOLDER/libze_test_driver.so: build.sh FOLDER OPENCL-RUNTIME
set -euo pipefail
(($# == 2)) || { echo "usage: $0 FOLDER OPENCL-RUNTIME" >&2 && exit 2; }
here=$(dirname "$(realpath "$0")") folder=$(realpath -m "$1") runtime=$(realpath -e "$2")
driver=$folder/libze_test_driver.so

[[ -f $driver && -z $(find "$here/src" "$0" -newer "$driver") ]] && exit
rm -rf "$folder/cache"
mkdir -p "$folder/cache"

# Older loaders refuse a driver that lacks any table, so the rest are left empty.
cat /usr/include/level_zero/ze{,s,t}_ddi.h | grep -o '^ze[st]\?Get[A-Za-z]*ProcAddrTable' |
    sed 's/.*/__attribute__((weak)) int &(int version, void *table) { return 0; }/' |
    cc -c -fPIC -xc - -o "$folder/empty-tables.o"

# See open_runtime in src/opencl.cpp.
echo 'int __cxa_atexit(void) { return 0; }' |
    cc -shared -fPIC -Wl,--no-as-needed "$runtime" "-Wl,-rpath,${runtime%/*}" -xc - -o "$folder/libno_atexit.so"

# One unit compiles several times faster than each file alone.
printf '#include "%s"\n' "$here"/src/*.cpp |
    c++ -std=c++17 -Og -g1 -Wall -Wextra -Werror -shared -fPIC -fvisibility=hidden -pthread -Wl,-z,nodelete \
        "-DOPENCL_RUNTIME=\"$runtime\"" "-DFOLDER=\"$folder\"" \
        "$folder/empty-tables.o" -xc++ - -o "$driver"
