//! `oxccl info` and `--version`.

use std::io;

use crate::support::*;

#[test]
fn version() {
    assert_eq!(oxccl("--version").succeeds(), format!("oxccl {}\n", oxccl::VERSION));
}

#[test]
fn info_shows_the_settings_in_force() {
    let settings = [("OXCCL_ISA", "Portable"), ("OXCCL_TIMEOUT", " 30S")];
    let text = start(|command| command.arg("info").envs(settings)).finish().succeeds();
    for expected in [oxccl::VERSION, "instruction set portable", "shm", "OXCCL_TIMEOUT = 30 s (default: "] {
        assert!(text.contains(expected), "{expected} is not in:\n{text}");
    }
    for setting in oxccl::Settings::default().describe() {
        assert!(text.contains(setting.name) && text.contains(&setting.accepts), "{}", setting.name);
    }
}

#[test]
fn info_names_a_bad_setting() {
    let finished = start(|command| command.arg("info").env("OXCCL_SPIN", "lots")).finish();
    finished.fails_saying_once(1, "OXCCL_SPIN is \"lots\"");
}

#[test]
fn a_closed_stdout_is_quiet() {
    let (_, closed) = io::pipe().unwrap();
    let finished = start(|command| command.arg("info").stdout(closed)).finish();
    assert_eq!((finished.status.code(), &*finished.stderr), (Some(0), ""));
}

#[test]
fn info_names_the_launcher_and_keeps_the_secret() {
    assert!(oxccl("info").succeeds().contains("Launcher\n  none\n"));
    let variables = [("RANK", "0"), ("SIZE", "2"), ("ADDR", "localhost:1"), ("SECRET", "sesame")];
    let variables = variables.map(|(name, value)| (format!("OXCCL_{name}"), value));
    let finished = start(|command| command.arg("info").envs(variables)).finish();
    assert_eq!(finished.stderr, "");
    let text = finished.succeeds();
    assert!(text.contains("Launcher\n  plain variables\n") && !text.contains("sesame"), "{text}");
}
