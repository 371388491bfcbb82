//! Reading environment variables, tolerating stray quotes and white space.

use std::env;

use oxccl_backend::{Error, error};

use crate::config::format::quoted;

/// The variable in which a launcher lists, with commas, the names that it has checked, so that its ranks
/// do not each warn of an unknown one again.
pub const CHECKED: &str = "OXCCL_CHECKED";

/// A variable's value, unless it is empty.
pub fn variable(name: &str) -> Option<String> {
    env::var_os(name)
        .map(|value| value.to_string_lossy().into_owned())
        .filter(|value| !tidy(value).is_empty())
}

/// Trims white space and quotes, which `.env` files often leave in a value.
pub fn tidy(value: &str) -> &str {
    value.trim_matches(|c: char| c.is_whitespace() || matches!(c, '"' | '\''))
}

/// Whether trimmed, lower-case `text` means "off".
pub(crate) fn is_off(text: &str) -> bool {
    matches!(text, "off" | "none" | "never" | "no" | "false" | "0")
}

pub(crate) fn refuse(name: &str, value: &str, accepts: &str) -> Error {
    error!(InvalidArgument, "{name} is {}, but must be {accepts}", quoted(value))
}
