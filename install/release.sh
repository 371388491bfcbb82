#!/usr/bin/env bash
# Builds and audits the archives of a release. See docs/install.md.
set -euo pipefail
# shellcheck source=install/files.sh
source "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/files.sh"
# shellcheck source=install/release/profiles.sh
source "$ROOT/install/release/profiles.sh"
export LC_ALL=C

readonly USAGE="usage: install/release.sh [OPTION...] [ARCHIVE...]

An ARCHIVE is one of: ${PROFILES[*]} source. The default is all of them.

  --out FOLDER      where they go (default: target/archives)
  --sysroot FOLDER  glibc $OLDEST_GLIBC, to link against (default: micromamba installs it in .tools)
  --record          keep the sizes, as those that later audits compare with"

target=$(realpath -m "${CARGO_TARGET_DIR:-$ROOT/target}")
out=$target/archives sysroot='' should_record=false archives=()

parse() {
    while (($# > 0)); do
        case $1 in
        -h | --help) echo "$USAGE" && exit ;;
        --record) should_record=true ;;
        --out=* | --sysroot=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" && continue ;;
        --out | --sysroot)
            [[ ${2:-} == [!-]* ]] || die "$1 needs a folder"
            printf -v "${1#--}" %s "$(realpath -m "${2/#\~\//$HOME/}")"
            shift
            ;;
        *)
            [[ $1 != *' '* && " ${PROFILES[*]} source " == *" $1 "* ]] || die "what is '$1'?"$'\n'"$USAGE"
            archives+=("$1")
            ;;
        esac
        shift
    done
    ((${#archives[@]} > 0)) || archives=("${PROFILES[@]}" source)
}

# Before the build, which takes minutes.
check_tools_and_folders() {
    local tool
    for tool in cargo python3 objcopy tar gzip; do
        command -v "$tool" >/dev/null || die "$tool is not on the PATH"
    done
    { mkdir -p "$out" && [[ -w $out ]]; } || die "cannot write to $out"
    if [[ " ${archives[*]} " == *" source "* ]]; then
        [[ -e $ROOT/.git ]] || die "the source archive is made from a git checkout"
        git diff --quiet HEAD || die "the source archive is made from HEAD: commit your changes first"
    elif [[ -e $ROOT/.git ]] && ! git diff --quiet HEAD; then
        echo "release.sh: there are uncommitted changes, so these archives are not those of HEAD" >&2
    fi
}

# The time of the commit, which `git archive` gives to every file.
source_time() {
    if [[ -e $ROOT/.git ]]; then git log -1 --format=%ct; else stat -c %Y cli/commit.txt; fi
}

# Flags that keep this machine's glibc and folders out of the build. The last prefix that matches wins.
rust_flags() {
    local folder flags
    flags=("-Clink-arg=--sysroot=$sysroot" "-Clink-arg=-B$sysroot/usr/lib64" "-Clink-arg=-L$sysroot/usr/lib64"
        # The compiler's own libgcc_s may want a newer glibc, but it is not the one that users will load.
        '-Clink-arg=-Wl,--allow-shlib-undefined,--build-id=sha1'
        "--remap-path-prefix=$ROOT=/oxccl" "--remap-path-prefix=$target=/oxccl/target"
        "--remap-path-prefix=$(rustc --print sysroot)/lib/rustlib/src/rust=/rustc/$(about_rust commit-hash)")
    for folder in "${CARGO_HOME:-$HOME/.cargo}"/registry/src/[!-]*/ "$ROOT/vendor/"; do
        flags+=("--remap-path-prefix=${folder%/}=/crates")
    done
    (IFS=$'\x1f' && echo "${flags[*]}")
}

about_rust() {
    rustc -vV | sed -n "s/^$1: //p"
}

# pack FOLDER NAME ARCHIVE: FOLDER/NAME, with nothing in it of who made it or when.
pack() {
    tar --create --directory "$1" --format=gnu --sort=name --mtime="@$SOURCE_DATE_EPOCH" \
        --owner=0 --group=0 --numeric-owner --mode=u+w,go=rX "$2" | gzip --no-name >"$SCRATCH/$3"
    place 644 "$SCRATCH/$3" "$out/$3"
    echo "Wrote $out/$3"
}

# split_symbols UNSTRIPPED STRIPPED SYMBOLS
split_symbols() {
    mkdir -p "$(dirname "$3")"
    objcopy --only-keep-debug "$1" "$3"
    chmod 644 "$3"
    objcopy --add-gnu-debuglink="$3" "$2"
}

# finish_library BUILT INSTALLED BUDGET BASELINE REPORT: splits off its symbols, and audits it.
finish_library() {
    local record=()
    ! $should_record || record=(--record)
    split_symbols "$built/$1" "$prefix/$2" "$symbols/${2%/*}/.debug/${2##*/}.debug"
    python3 -B install/release/audit.py "$prefix/$2" --symbols "$built/$1" --budget "$3" \
        --glibc "$OLDEST_GLIBC" --baseline "install/release/$4.json" "${record[@]}" --json "$out/$name-$5.json"
}

release_profile() {
    local profile=$1 triple built name prefix symbols features packages=(oxccl-c oxccl-cli) without=sycl
    triple=$(about_rust host) features=$(features_of "$profile")
    built=$target/$triple/archive name=oxccl-$version-$profile-$(uname -m)-linux
    prefix=$SCRATCH/programs/$name symbols=$SCRATCH/symbols/$name
    [[ -n $sysroot ]] || sysroot=$(oldest_glibc) ||
        die "cannot install glibc $OLDEST_GLIBC: install micromamba, or give --sysroot"
    [[ -f $sysroot/usr/lib64/libc.so ]] || die "$sysroot is not a sysroot: it has no usr/lib64/libc.so"

    if has_nccl "$profile"; then packages+=(oxccl-nccl oxccl-nccl-net); else without+=,nccl,nccl-net; fi

    # First, so that the folder of the crates exists when the flags name it.
    cargo fetch --locked --target "$triple"
    # The line tables of ring's C and assembly would name this machine's folders.
    CFLAGS="${CFLAGS:-} -g0" CARGO_ENCODED_RUSTFLAGS=$(rust_flags) cargo build --locked --profile archive --target "$triple" \
        --target-dir "$target" "${packages[@]/#/--package=}" --no-default-features --features "$features"
    # The SYCL bridge is tied to a SYCL runtime, so it is built where that is.
    install/install.sh --from "$built" --libdir lib --destdir '' --without "$without" "$prefix" >/dev/null
    split_symbols "$built/oxccl" "$prefix/bin/oxccl" "$symbols/bin/.debug/oxccl.debug"
    python3 -B install/release/licences.py --features "$features" "$prefix/share/licenses/oxccl"

    finish_library libccl.so lib/libccl.so.2.0 "${BUDGET[$profile]}" "$profile" audit
    if has_nccl "$profile"; then
        finish_library libnccl.so lib/oxccl/libnccl.so.2 "${NCCL_BUDGET[libnccl.so.2]}" nccl audit-nccl
        finish_library libnccl_net.so lib/oxccl/libnccl-net.so "${NCCL_BUDGET[libnccl-net.so]}" nccl-net \
            audit-nccl-net
    fi
    pack "$SCRATCH/programs" "$name" "$name.tar.gz"
    pack "$SCRATCH/symbols" "$name" "$name-debug.tar.gz"
}

release_source() {
    local name=oxccl-$version
    git archive --prefix="$name/" HEAD | tar --extract --directory "$SCRATCH"
    (
        cd "$SCRATCH/$name"
        cargo vendor --locked --versioned-dirs --respect-source-config >"$SCRATCH/config.toml" 2>"$SCRATCH/log" ||
            die "cannot vendor the dependencies:"$'\n'"$(<"$SCRATCH/log")"
        mkdir -p .cargo
        cat "$SCRATCH/config.toml" >>.cargo/config.toml
    )
    pack "$SCRATCH" "$name" "$name-source.tar.gz"
}

parse "$@"
cd "$ROOT"
check_tools_and_folders
version=$(install/version.sh)
SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(source_time)}
for archive in "${archives[@]}"; do
    if [[ $archive == source ]]; then release_source; else release_profile "$archive"; fi
done
cd "$out"
sha256sum "oxccl-$version"-*.tar.gz >SHA256SUMS
