//! Broken algorithms fail, each for the right reason.

mod across_hosts;
mod compressed;
mod one_host;

use super::case::Case;
use super::fault::Rule;
use super::scheduler::{check, check_edited};
use super::script::Script;

/// The calls pass as they are, and break `rule` once their scripts are edited.
#[track_caller]
fn all_break(rule: Rule, cases: &[Case], edit: impl Fn(&mut [Script])) {
    check(cases).unwrap();
    let fault = check_edited(cases, edit).expect_err("the mutant passed");
    assert_eq!(fault.rule, rule, "{}", fault.detail);
}

#[track_caller]
fn breaks(rule: Rule, cases: &[Case], rank: usize, edit: impl Fn(&mut Script)) {
    all_break(rule, cases, |scripts| edit(&mut scripts[rank]));
}

macro_rules! without {
    ($step:pat) => {
        |script| script.steps.retain(|step| !matches!(step, $step))
    };
}
use without;

macro_rules! change {
    ($step:pat => $change:expr) => {
        |script: &mut Script| {
            for step in &mut script.steps {
                if let $step = step {
                    $change
                }
            }
        }
    };
}
use change;
