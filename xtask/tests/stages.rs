//! The runner of the stages lets no failure pass. Here each stage is a stand-in.

mod support;

use xshell::{Cmd, Shell, TempDir, cmd};

use crate::support::{XTASK, contains, refuses, root, scratch};

/// A project whose stages do nothing, but for those that `script` defines.
fn project(script: &str) -> (Shell, TempDir) {
    let (sh, folder) = scratch();
    sh.set_var("XTASK_ROOT", folder.path());
    sh.set_var("CARGO_TARGET_DIR", "");
    sh.set_var("CI", "");
    let names = test(&sh).arg("--list").read().unwrap();
    let stand_ins: String = names.lines().map(|name| format!("stage_{name}() {{ :; }}\n")).collect();
    let common = sh.read_file(root().join("tests/stages/common.sh")).unwrap();
    sh.write_file("tests/stages/all.sh", common + &stand_ins + script).unwrap();
    (sh, folder)
}

fn test(sh: &Shell) -> Cmd<'_> {
    cmd!(sh, "{XTASK} test")
}

#[test]
fn a_failure_in_any_lane_fails_the_run_and_no_other_stage() {
    let (sh, _folder) = project(
        "stage_hosts() { false; true; }
         stage_loom() { false | true; }
         stage_fmt() { echo \"in $TARGET\"; kill $$; }",
    );
    let output = refuses(test(&sh), "these stages failed: hosts loom fmt\n");
    contains(&output, "/target/lint\n");
    assert_eq!(output.matches(" s  ").count(), test(&sh).arg("--list").read().unwrap().lines().count());
}

#[test]
fn a_missing_tool_skips_a_stage_but_not_in_ci() {
    let (sh, _folder) = project("stage_cpp() { PATH=/absent; need sycl; }");
    contains(&test(&sh).arg("cpp").read().unwrap(), "SKIPPED");
    refuses(test(&sh).arg("cpp").env("CI", "true"), "this stage needs");
}

#[test]
fn the_guests_wait_for_their_build() {
    let guests = "stage_verbs_guests() { mv built used; }\n";
    let (sh, _folder) = project(&format!("{guests}stage_verbs_build() {{ sleep 1; touch built; }}"));
    test(&sh).read().unwrap();
    assert!(sh.path_exists("used"));

    let (sh, _folder) = project(&format!("{guests}stage_verbs_build() {{ touch built; false; }}"));
    refuses(test(&sh), "these stages failed: verbs_build verbs_guests\n");
    assert!(!sh.path_exists("used"));
}

#[test]
fn unknown_names_are_refused() {
    let (sh, _folder) = project("stage_cpp() { need hammer; }");
    refuses(test(&sh).arg("lint"), "there is no stage 'lint'");
    refuses(test(&sh).arg("cpp"), "has no tool 'hammer'");
}

#[test]
fn a_filter_that_matches_no_test_is_a_failure() {
    let (sh, _folder) = project("");
    let passes = |script| cmd!(sh, "{XTASK} passes sh -c").arg(script);
    contains(&passes("echo 'test result: ok. 10 passed'").read().unwrap(), "10 passed");
    refuses(passes("echo 'test result: ok. 0 passed'"), "no test ran");
    refuses(passes("echo 'test result: ok. 1 passed'; exit 3"), "this failed");
}

#[test]
fn chaos_needs_every_batch_and_every_kind_of_event() {
    let (sh, _folder) = project("");
    let chaos = |script: &str| {
        // Another process writes it, or one that another test starts might hold it open for writing.
        let write = cmd!(sh, "install /dev/stdin suite").stdin(format!("#!/bin/sh\n{script}"));
        write.run().unwrap();
        cmd!(sh, "{XTASK} chaos suite 40")
    };
    let trial = "echo trial 0 over Tcp: 3 faults, 2 shrinks, 1 final,";
    let totals = chaos(&format!("{trial} 5 % loss")).read().unwrap();
    assert_eq!(totals, "10 trials, 30 faults, 20 shrinks, 10 last calls, 10 with packet loss");
    refuses(chaos(&format!("{trial} 0 % loss")), "left out a kind of event");
    refuses(chaos(&format!("{trial} 5 % loss; test $TEST_CHAOS_SEEDS != 36..40")), "1 of 10 batches failed");
}
