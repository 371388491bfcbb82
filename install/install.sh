#!/usr/bin/env bash
# Builds oxccl, and lays out a prefix that can be moved. See docs/install.md.
set -euo pipefail
# shellcheck source=install/files.sh
source "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/files.sh"

readonly USAGE="usage: install/install.sh [OPTION...] PREFIX

  --features LIST        Cargo features to add
  --no-default-features  start from no feature
  --profile NAME         the Cargo profile (default: release)
  --target TRIPLE        the Rust target (default: \$CARGO_BUILD_TARGET, or this machine)
  --no-strip             keep symbols and debug information
  --without LIST         leave out any of: static, cli, cpp, sycl, nccl, nccl-net
  --libdir FOLDER        where libraries go, inside PREFIX (default: \$LIBDIR, or lib)
  --destdir FOLDER       write under FOLDER/PREFIX (default: \$DESTDIR)
  --from FOLDER          build nothing: take what Cargo has built from FOLDER"

prefix='' libdir=${LIBDIR:-lib} destdir=${DESTDIR:-} from='' profile=release target=${CARGO_BUILD_TARGET:-}
features=() should_strip=true
declare -A wanted=([static]=true [cli]=true [cpp]=true [sycl]=true [nccl]=true [nccl-net]=true)

refuse() {
    die "$*"$'\n'"$USAGE"
}

set_option() {
    local part parts
    case $1 in
    --features) features+=(--features "$2") ;;
    --profile) profile=$2 ;;
    --target) target=$2 ;;
    --libdir | LIBDIR) libdir=${2:-lib} ;;
    --destdir | DESTDIR) destdir=$2 ;;
    --from) from=$(realpath -e -- "$2") || die "--from: there is no folder '$2'" ;;
    --prefix | PREFIX)
        [[ -z $prefix ]] || refuse "there are two prefixes, '$prefix' and '$2'"
        prefix=$2
        ;;
    --without)
        IFS=', ' read -ra parts <<<"$2"
        for part in "${parts[@]}"; do
            [[ -n $part && -n ${wanted[$part]:-} ]] || refuse "--without: there is no part '$part'"
            wanted[$part]=false
        done
        ;;
    *) refuse "there is no option $1 that takes a value" ;;
    esac
}

parse() {
    while (($# > 0)); do
        case $1 in
        -h | --help) echo "$USAGE" && exit ;;
        --no-default-features) features+=("$1") ;;
        --no-strip) should_strip=false ;;
        --*=* | PREFIX=* | LIBDIR=* | DESTDIR=*) set_option "${1%%=*}" "${1#*=}" ;;
        --features | --profile | --target | --libdir | --destdir | --from | --prefix | --without)
            [[ $# -gt 1 && $2 != --* ]] || refuse "$1 needs a value"
            set_option "$1" "$2"
            shift
            ;;
        -*) refuse "there is no option $1" ;;
        *) set_option --prefix "$1" ;;
        esac
        shift
    done
    [[ -n $prefix ]] || refuse "there is no PREFIX"
    [[ -z $from || ${#features[@]} == 0 ]] || refuse "--from builds nothing, so it cannot change features"
}

# Makes `prefix` the folder to write to, and `libdir` a path from there.
resolve_folders() {
    # The shell leaves the tilde of --prefix=~/x alone.
    [[ $prefix != \~ && $prefix != \~/* ]] || prefix=$HOME${prefix:1}
    prefix=$(realpath -ms -- "$prefix")
    [[ $libdir == /* ]] || libdir=$prefix/$libdir
    libdir=$(realpath -ms --relative-base "$prefix" "$libdir")
    [[ $libdir != /* && $libdir != . ]] || die "LIBDIR must be a folder inside $prefix"
    # It is written into CMake, pkg-config and shell files.
    [[ $libdir != *[!A-Za-z0-9_./+-]* ]] || die "LIBDIR, '$libdir', may have only letters, digits and _./+-"
    [[ -z $destdir ]] || prefix=$(realpath -ms -- "$destdir$prefix")
}

is_cross() {
    [[ -n $target && $target != "$(uname -m)"-* ]]
}

# tool NAME: the program that does the work of binutils' NAME for the target.
tool() {
    local variable=${1^^} candidates=("$1") candidate
    ! is_cross || candidates=("${target%%-*}"-{,conda-}linux-gnu-"$1" "$target-$1")
    [[ -z ${!variable:-} ]] || candidates=("${!variable}")
    for candidate in "${candidates[@]}"; do
        command -v "$candidate" && return
    done
    die "${candidates[0]} is not on the PATH: install binutils${target:+ for $target}, or set $variable"
}

# Before the build, which takes minutes.
check_tools_and_folders() {
    local folder
    [[ -n $from ]] || command -v "${CARGO:-cargo}" >/dev/null || die "cargo is not on the PATH: install Rust"
    ! $should_strip || strip=$(tool strip)
    if ${wanted[static]}; then
        command -v readelf >/dev/null || die "readelf is not on the PATH: install binutils"
        ld=$(tool ld)
        objcopy=$(tool objcopy)
        ar=$(tool ar)
    fi
    for folder in "$prefix"/{"$libdir",include,env}; do
        { mkdir -p "$folder" && [[ -w $folder ]]; } || die "cannot write to $folder"
    done
}

# has_feature NAME: for one that is on by default.
has_feature() {
    local all=" ${features[*]//[,\/]/ } "
    [[ $all != *" --no-default-features "* || $all == *" $1 "* ]]
}

# The libraries for NCCL's users come with the backends that they need, or if they have been built.
choose_nccl_parts() {
    if [[ -n $from ]]; then
        [[ -f $from/libnccl.so ]] || wanted[nccl]=false
        [[ -f $from/libnccl_net.so ]] || wanted[nccl-net]=false
    else
        has_feature cuda || wanted[nccl]=false
        has_feature cuda && has_feature ofi || wanted[nccl-net]=false
    fi
}

# cargo_build FOLDER CARGO-OPTION...
cargo_build() {
    env -C "$ROOT" "${CARGO:-cargo}" build --locked --target-dir "$1" --profile "$profile" \
        ${target:+--target "$target"} "${features[@]}" "${@:2}"
}

# Sets `from`.
build() {
    local folder libraries=(-p oxccl-c) part
    folder=$(realpath -m "${CARGO_TARGET_DIR:-$ROOT/target}")
    for part in nccl nccl-net; do
        ! ${wanted[$part]} || libraries+=(-p "oxccl-$part")
    done
    [[ $profile != debug ]] || profile=dev
    cargo_build "$folder" "${libraries[@]}"
    # Apart: built together, they would share features and the libraries would grow.
    ! ${wanted[cli]} || cargo_build "$folder" -p oxccl-cli
    case $profile in
    dev | test) from=$folder/$target/debug ;;
    bench) from=$folder/$target/release ;;
    *) from=$folder/$target/$profile ;;
    esac
}

check_artifacts() {
    [[ -f $from/libccl.so ]] || die "$from has no libccl.so"
    ! ${wanted[static]} || [[ -f $from/libccl.a ]] || die "$from has no libccl.a: add it, or --without static"
    ! ${wanted[cli]} || [[ -f $from/oxccl ]] || die "$from has no oxccl: add it, or --without cli"
}

# install_program NAME DESTINATION
install_program() {
    local file=$from/$1
    if $should_strip; then
        "$strip" -o "$SCRATCH/$1" "$file"
        file=$SCRATCH/$1
    fi
    place 755 "$file" "$2"
}

# Rust's own archive exposes its standard library, which clashes with any other Rust code in a program. This
# one has a single object, with the exports of the shared library as its only global symbols.
install_archive() {
    local object=$SCRATCH/ccl.o exports link=(--relocatable --gc-sections) trim=()
    readelf --wide --dyn-syms "$from/libccl.so" |
        awk '$4 == "FUNC" && $5 == "GLOBAL" && $7 != "UND" { print $8 }' | LC_ALL=C sort >"$SCRATCH/exports"
    mapfile -t exports <"$SCRATCH/exports"
    if $should_strip; then
        link+=(--strip-debug)
        trim=(--strip-unneeded)
    fi
    "$ld" "${link[@]}" "${exports[@]/#/--undefined=}" "$from/libccl.a" -o "$object"
    # A linker would discard a section group that another object has too, and with it a symbol now local.
    "$objcopy" --keep-global-symbols "$SCRATCH/exports" "${trim[@]}" -R .group -R .llvmbc -R .llvmcmd "$object"
    "$ar" rcsD "$SCRATCH/libccl.a" "$object"
    place 644 "$SCRATCH/libccl.a" "$prefix/$libdir/libccl.a"
}

# What a program links beside the archive: glibc's parts, and whatever a feature has added, such as MPI. A
# shared object that takes it in must stay loaded, since its threads outlive a `dlclose`.
static_libraries() {
    printf %s "-Wl,-z,nodelete -lpthread -ldl -lrt -lm"
    ${wanted[static]} || return 0
    LC_ALL=C readelf --dynamic "$from/libccl.so" | awk -F '[][]' '
        /\(NEEDED\)/ && $2 !~ /^(lib(c|m|dl|rt|util|pthread|gcc_s)\.so|ld-linux|ld64)/ { printf " -l:%s", $2 }'
}

# Nothing if the source came with no record of it.
commit() {
    local hash
    hash=$(<"$ROOT/cli/commit.txt")
    [[ $hash != \$* || ! -e $ROOT/.git ]] || hash=$(git -C "$ROOT" rev-parse HEAD 2>/dev/null) || true
    [[ $hash == \$* ]] || echo "${hash:0:12}"
}

install_descriptions() {
    local package=$prefix/$libdir/cmake/oneCCL file values
    values=(
        -e "s|@LIBDIR@|$libdir|g"
        -e "s|@LIBDIR_TO_PREFIX@|$(realpath -ms --relative-to "/$libdir" /)|g"
        -e "s|@ONECCL_VERSION@|$(awk '$2 ~ /^ONECCL_(MAJOR|MINOR|PATCH)$/ { print $3 }' \
            "$ROOT/bindings/c/include/oneapi/ccl/v2/types.h" | paste -sd .)|g"
        -e "s|@OXCCL_VERSION@|$("$ROOT/install/version.sh")|g"
        -e "s|@OXCCL_COMMIT@|$(commit)|g"
        -e "s|@STATIC_LIBRARIES@|$(static_libraries)|g"
    )
    fill() {
        sed "${values[@]}" "$1" >"$SCRATCH/filled"
        place 644 "$SCRATCH/filled" "$2"
    }
    fill "$ROOT/install/package/ccl.pc.in" "$prefix/$libdir/pkgconfig/ccl.pc"
    fill "$ROOT/install/package/vars.sh.in" "$prefix/env/vars.sh"
    ln -sfn vars.sh "$prefix/env/setvars.sh"
    for file in "$ROOT"/CMakeLists-compat/package/*; do
        fill "$file" "$package/$(basename "$file" .in)"
    done
}

# In folders of their own, where they hide NVIDIA's files only from those who ask.
install_nccl() {
    install_program libnccl.so "$prefix/$libdir/oxccl/libnccl.so.2"
    ln -sfn libnccl.so.2 "$prefix/$libdir/oxccl/libnccl.so"
    place 644 "$ROOT/bindings/nccl/include/nccl.h" "$prefix/include/oxccl/nccl.h"
}

install_sycl_bridge() {
    if is_cross; then
        echo "The SYCL bridge is not built for another architecture."
    else
        "$ROOT/bindings/sycl/build.sh" "$prefix/$libdir"
    fi
}

parse "$@"
resolve_folders
check_tools_and_folders
choose_nccl_parts
[[ -n $from ]] || build
check_artifacts

install_program libccl.so "$prefix/$libdir/libccl.so.2.0"
ln -sfn libccl.so.2.0 "$prefix/$libdir/libccl.so.2"
ln -sfn libccl.so.2 "$prefix/$libdir/libccl.so"
! ${wanted[static]} || install_archive
! ${wanted[cli]} || install_program oxccl "$prefix/bin/oxccl"
! ${wanted[nccl]} || install_nccl
! ${wanted[nccl-net]} || install_program libnccl_net.so "$prefix/$libdir/oxccl/libnccl-net.so"
header_options=()
${wanted[cpp]} || header_options=(--without-cpp)
"$ROOT/install/headers.sh" "${header_options[@]}" "$prefix/include"
install_descriptions
! ${wanted[sycl]} || install_sycl_bridge
echo "Installed oxccl in $prefix"
