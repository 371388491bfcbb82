//! A checkout and its source archive, in different folders, give the same bytes.

use xshell::cmd;

use crate::support::scratch;
use crate::{VERSION, release, sysroot};

/// The second build has no `.git`, no crates but those of the archive, and no network.
#[test]
#[ignore = "the stage `reproducible` runs it"]
fn two_builds_have_the_same_checksums() {
    let (sh, _folder) = scratch();
    let unpacked = sh.create_dir("elsewhere/a longer path").unwrap();
    release(&sh).args(["--out", "second", "source"]).run().unwrap();
    cmd!(sh, "tar -x --directory {unpacked} --file second/oxccl-{VERSION}-source.tar.gz").run().unwrap();
    cmd!(sh, "unshare --map-root-user --net {unpacked}/oxccl-{VERSION}/install/release.sh --out second full")
        .arg("--sysroot")
        .arg(sysroot())
        .env("CARGO_HOME", sh.create_dir("empty").unwrap())
        .env("CARGO_TARGET_DIR", unpacked.with_file_name("target"))
        .env_remove("XTASK")
        .run()
        .unwrap();

    release(&sh).args(["--out", "first", "full", "source"]).run().unwrap();
    assert_eq!(sh.read_file("first/SHA256SUMS").unwrap(), sh.read_file("second/SHA256SUMS").unwrap());
}
