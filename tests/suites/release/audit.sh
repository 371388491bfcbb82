#!/usr/bin/env bash
# Each check of the audit passes a good library, and fails one that is made to break it.
set -euo pipefail
# shellcheck source=tests/suites/release/support.sh
source "$(dirname "$0")/support.sh"

sed -n 's/^export \(.*\)/void \1(void) {}/p' "$ROOT/bindings/c/tests/abi.txt" >exports.c

# build C-SOURCE [CC-OPTION...]: a library with the pinned exports, and that source.
build() {
    cat exports.c - <<<"$1" >library.c
    cc -shared -fPIC -w library.c -Wl,-soname,libccl.so.2 "${@:2}" -o unstripped.so
    strip unstripped.so -o libccl.so.2
}

audit() {
    python3 -B "$ROOT/install/release/audit.py" libccl.so.2 --symbols unstripped.so --budget 100,000 \
        --glibc 2.28 --baseline baseline.json --json report.json "$@"
}

# code_of CRATE BYTES: a function with a Rust name.
code_of() {
    echo "__attribute__((used)) static void _ZN${#1}${1}4code17h0123456789abcdefE(void) { __asm__(\".skip $2\"); }"
}

build "$(code_of oxccl_ofi 20000)"
table=$(audit --record)
for row in '^\.text +2[0-9],' '^oxccl_ofi +20,' '^ofi +20,' '^Exported.* onecclAllReduce'; do
    contains "$table" "$row"
done
python3 - <<'END'
import json, os
report = json.load(open("report.json"))
assert report["size"] == sum(report["sizes"]["sections"].values()) == os.path.getsize("libccl.so.2"), report
assert report["sizes"]["features"]["ofi"] == report["sizes"]["crates"]["oxccl_ofi"], report
assert "onecclAllReduce" in report["exports"] and not report["faults"], report
END
bytes=$(stat -c %s libccl.so.2)
audit --budget "$bytes" >/dev/null
refuses ' 1 over its budget' audit --budget $((bytes - 1))
refuses 'has no symbols' audit --symbols libccl.so.2
echo '{"format": 2}' >later.json
refuses 'not an audit of format 1' audit --baseline later.json

build "$(code_of oxccl_ofi 30000) $(code_of newcomer 90000)"
refuses 'What grew: section .text \+100,.*crate newcomer \+90,.*feature ofi \+10,000' audit
contains "$(<report.json)" 'over its budget'

build 'int stray_data; void stray(void) {}'
refuses 'does not list: stray, stray_data$' audit

build '' -DonecclSend=onecclSendRenamed
refuses 'no longer exports onecclSend$' audit

cc -shared -x c /dev/null -o libextra.so
build '' -L. -Wl,--no-as-needed -lextra
refuses 'needs a new library: libextra.so$' audit

build '' -Wl,-soname,libccl.so.3
refuses 'SONAME is .*libccl.so.3' audit

# Another library has other exports and another SONAME.
cp libccl.so.2 libnccl.so.2
for fault in 'does not list: onecclAllGather' 'no longer exports ncclAllGather' 'not libnccl.so.2$'; do
    refuses "$fault" python3 -B "$ROOT/install/release/audit.py" libnccl.so.2 --symbols unstripped.so
done

build '' -Wl,-rpath,/somewhere
refuses 'looks for libraries in /somewhere' audit

build '__attribute__((used)) static int ask(void) { return getentropy(0, 0); }'
audit --glibc 2.25 >/dev/null
refuses 'needs glibc 2.25, for getentropy$' audit --glibc 2.24
echo "Each check of the audit can fail."
