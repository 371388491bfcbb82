//! `oxccl completions`.

use crate::support::*;

#[test]
fn every_shell_gets_the_options_and_no_hidden_command() {
    for shell in ["bash", "Zsh", "fish", "elvish", "PowerShell"] {
        let script = oxccl(&format!("completions {shell}")).succeeds();
        assert!(script.contains("ranks") && !script.contains("reaper"), "{shell}:\n{script}");
    }
}

#[test]
fn bash_completes_commands_and_options() {
    let script = r#"
        eval "$("$0" completions bash)"
        COMP_WORDS=(oxccl be) COMP_CWORD=1 && _oxccl oxccl be oxccl; echo "${COMPREPLY[@]}"
        COMP_WORDS=(oxccl run --pi) COMP_CWORD=2 && _oxccl oxccl --pi run; echo "${COMPREPLY[@]}"
    "#;
    let mut bash = start_program("bash", |bash| bash.args(["-c", script, env!("CARGO_BIN_EXE_oxccl")]));
    assert_eq!(bash.finish().succeeds(), "bench\n--pin\n");
}

#[test]
fn an_unknown_shell_is_told_the_known_ones() {
    oxccl("completions csh").fails_saying_once(2, "bash, elvish, fish, powershell, zsh");
}
