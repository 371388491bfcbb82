#!/usr/bin/env bash
# A QEMU guest with Debian's kernel and four soft-RoCE NICs, roce0 to roce3, on a switch of its own.
#
#   guest.sh build FOLDER            unpacks QEMU and the kernel there, and installs nothing
#   guest.sh run FOLDER COMMAND...   runs it as root in the guest, in this directory, and passes on its status
#
# The guest sees this machine's files read-only, and has no other network.
set -euo pipefail

readonly NICS=4 SECONDS_AT_MOST=${GUEST_SECONDS:-1800}
# A busy guest's clock counts its instructions, so a busy host cannot make a test late. QEMU does that only on one thread,
# and so GUEST_CPUS, for races between CPUs, gives the guest the host's clock.
CPUS=(-icount shift=0)
[[ -z ${GUEST_CPUS:-} ]] || CPUS=(-smp "$GUEST_CPUS")
readonly MODULES=(virtio_pci 9pnet_virtio 9p crc32_generic veth bridge rdma_rxe rdma_ucm ib_uverbs)
# QEMU translates code again at each new address, so addresses are not random. The others leave out costly hardening.
readonly FOR_SPEED="norandmaps mitigations=off init_on_alloc=0 hardened_usercopy=off randomize_kstack_offset=off \
apparmor=0 audit=0 cgroup_disable=memory,pressure tsc=reliable"

build() {
    local root=$1/root initramfs=$1/initramfs packages package version
    rm -rf "$1" && mkdir -p "$1/packages" "$root" "$initramfs"/{bin,modules,host}
    # Installing QEMU could replace the version that the machine has.
    mapfile -t packages < <(
        apt-get --simulate install --no-install-recommends qemu-system-x86 kmod | awk '$1 == "Inst" { print $2 }'
        apt-cache depends linux-image-amd64 | awk '$1 == "Depends:" { print $2 }'
    )
    (cd "$1/packages" && apt-get download -qq busybox-static kmod qemu-system-{x86,data} seabios "${packages[@]}")
    for package in "$1"/packages/*.deb; do dpkg-deb --extract "$package" "$root"; done

    version=$(basename "$root"/lib/modules/*)
    ln -s kmod "$root/bin/depmod" && ln -s kmod "$root/bin/modprobe"
    unpacked "$1" "$root/bin/depmod" --basedir "$root" "$version"
    unpacked "$1" "$root/bin/modprobe" --dirname "$root" --set-version "$version" --show-depends --all "${MODULES[@]}" |
        awk '$1 == "insmod" && !seen[$2]++ { printf "%s %02d\n", $2, NR }' |
        while read -r module number; do cp "$module" "$initramfs/modules/$number.ko"; done
    cp "$root/bin/busybox" "$initramfs/bin"
    cat >"$initramfs/init" <<'END'
#!/bin/busybox sh
for module in /modules/*; do busybox insmod "$module"; done
busybox mount -t 9p -o trans=virtio,ro,cache=loose,msize=1048576 host /host
exec busybox switch_root /host "$script" init
END
    chmod +x "$initramfs/init"
    (cd "$initramfs" && find . | "$root/bin/busybox" cpio -o -H newc 2>/dev/null) >"$1/initrd"
    mv "$root/boot/vmlinuz-$version" "$1/kernel"
    rm -r "$1/packages" "$initramfs" "$root/lib/modules"
}

# unpacked FOLDER COMMAND...: with the libraries that were unpacked there.
unpacked() {
    LD_LIBRARY_PATH=$1/root/usr/lib/x86_64-linux-gnu:$1/root/lib/x86_64-linux-gnu "${@:2}"
}

run() {
    local share status
    share=$(mktemp -d)
    # shellcheck disable=SC2064 # The name is local.
    trap "rm -r $(printf %q "$share")" EXIT
    printf '%q ' env -C "$PWD" "${@:2}" >"$share/command"
    QEMU_MODULE_DIR=$1/root/usr/lib/x86_64-linux-gnu/qemu unpacked "$1" timeout --foreground "$SECONDS_AT_MOST" \
        "$1/root/usr/bin/qemu-system-x86_64" -L "$1/root/usr/share/qemu" -L "$1/root/usr/share/seabios" \
        -accel tcg -cpu Nehalem "${CPUS[@]}" -m 4G -nodefaults -nic none -display none -no-reboot \
        -serial "file:$share/console" -serial stdio -kernel "$1/kernel" -initrd "$1/initrd" \
        -append "console=ttyS0 quiet panic=-1 $FOR_SPEED script=\"$(realpath "$0")\"" \
        -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
        -virtfs "local,path=$share,mount_tag=share,security_model=none" </dev/null || true
    status=$(cat "$share/status" 2>/dev/null) || { echo "the guest did not finish:" && tail -n 40 "$share/console" && exit 1; }
    exit "$status"
}

# The guest's first process. When it ends, so does the guest.
init() {
    local nic status=0
    export PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME=/run TMPDIR=/run/tmp
    mount -t proc proc /proc && mount -t sysfs sysfs /sys && mount -t devtmpfs dev /dev && mount -t tmpfs run /run
    mkdir -m 1777 /dev/shm /run/tmp /run/share && mount -t tmpfs shm /dev/shm && ln -s /proc/self/fd /dev/fd
    mount -t 9p -o trans=virtio share /run/share
    # libfabric searches all the kernel's symbols for these at each start, which would take most of a short test's time.
    grep -E 'ib_umem_dmabuf_get|ib_register_peer_memory_client' /proc/kallsyms >/run/kallsyms
    mount --bind /run/kallsyms /proc/kallsyms
    hostname localhost && ip link set lo up && ip link add switch up type bridge forward_delay 0
    # All the addresses are local, so packets between two NICs cross the switch only if these rules come first.
    echo 1 | tee /proc/sys/net/ipv4/conf/all/{accept_local,arp_ignore} >/dev/null
    ip rule add pref 100 table local && ip rule del pref 0
    for ((nic = 0; nic < NICS; nic++)); do add_nic "$nic"; done
    chmod 666 /dev/infiniband/*
    ulimit -l unlimited
    stty -F /dev/ttyS1 -onlcr
    bash /run/share/command </dev/null 2>&1 | cat >/dev/ttyS1 || status=$?
    echo "$status" >/run/share/status
    sync
}

# To cut NIC n off, take `port$n` out of the switch.
add_nic() {
    local address=10.77.0.$(($1 + 1))
    ip link add "eth$1" mtu 9000 type veth peer "port$1" mtu 9000
    ip address add "$address/24" dev "eth$1"
    ip link set "port$1" master switch up && ip link set "eth$1" up
    ip route add 10.77.0.0/24 dev "eth$1" table $(($1 + 1))
    ip rule add pref 10 from "$address" to "$address" table local
    ip rule add pref 20 from "$address" iif lo table $(($1 + 1))
    # Under its usual name, oxccl would not count it as a fast fabric.
    rdma link add "roce$1" type rxe netdev "eth$1"
}

case "${1:-} $#" in
"build 2") build "$(realpath -m "$2")" ;;
"run "[3-9] | "run "??) run "$(realpath "$2")" "${@:3}" ;;
"init 1") (($$ == 1)) && init ;;
*) echo "usage: $0 build FOLDER | run FOLDER COMMAND..." >&2 && exit 2 ;;
esac
