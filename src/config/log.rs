//! Where the library's messages go: to the `tracing` subscriber, or to standard error if there is none.

use std::fmt;
use std::io::{self, Write};
use std::sync::atomic::{AtomicU8, Ordering};

use tracing::subscriber::NoSubscriber;

use crate::config::environment::{is_off, tidy, variable};
use crate::config::unwind;

pub(crate) const VARIABLE: &str = "OXCCL_LOG";
/// oneCCL's variable, which is read if ours is not set.
pub(crate) const ONECCL_VARIABLE: &str = "CCL_LOG_LEVEL";
pub(crate) const DEFAULT: Option<Level> = Some(Level::Warn);

/// How much a message matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs, reason = "they are the levels of `tracing`")]
pub enum Level {
    Error = 1,
    Warn,
    Info,
    Debug,
    Trace,
}

impl Level {
    pub(crate) const ALL: [Self; 5] = [Self::Error, Self::Warn, Self::Info, Self::Debug, Self::Trace];

    pub(crate) fn name(self) -> &'static str {
        ["error", "warn", "info", "debug", "trace"][self as usize - 1]
    }
}

/// Parses trimmed, lower-case text. `Some(None)` turns the log off.
pub(crate) fn parse_level(text: &str) -> Option<Option<Level>> {
    let text = if text == "warning" { "warn" } else { text };
    if is_off(text) {
        Some(None)
    } else {
        Level::ALL.into_iter().find(|level| level.name() == text).map(Some)
    }
}

const UNREAD: u8 = u8::MAX;

/// The most verbose level that goes to standard error, or 0 for none.
static THRESHOLD: AtomicU8 = AtomicU8::new(UNREAD);

/// Reads `OXCCL_LOG` again. It is otherwise read once, for the first message. A bad value is reported
/// when a communicator is made, not here.
pub fn reload() {
    let value = variable(VARIABLE).or_else(|| variable(ONECCL_VARIABLE));
    set_level(value.and_then(|value| parse_level(&tidy(&value).to_ascii_lowercase())).unwrap_or(DEFAULT));
}

/// Sets the most verbose level that goes to standard error, in place of `OXCCL_LOG`.
pub fn set_level(level: Option<Level>) {
    THRESHOLD.store(level.map_or(0, |level| level as u8), Ordering::Relaxed);
}

/// Returns whether there is a subscriber.
fn emit_to_subscriber(level: Level, message: fmt::Arguments<'_>) -> bool {
    if tracing::dispatcher::get_default(|current| current.is::<NoSubscriber>()) {
        return false;
    }
    match level {
        Level::Error => tracing::error!(target: "oxccl", "{message}"),
        Level::Warn => tracing::warn!(target: "oxccl", "{message}"),
        Level::Info => tracing::info!(target: "oxccl", "{message}"),
        Level::Debug => tracing::debug!(target: "oxccl", "{message}"),
        Level::Trace => tracing::trace!(target: "oxccl", "{message}"),
    }
    true
}

/// Logs a message. If the subscriber panics, the message goes to standard error, and this still returns.
pub fn emit(level: Level, message: fmt::Arguments<'_>) {
    if unwind::catch(|| emit_to_subscriber(level, message)) == Some(true) {
        return;
    }
    if THRESHOLD.load(Ordering::Relaxed) == UNREAD {
        reload();
    }
    if level as u8 <= THRESHOLD.load(Ordering::Relaxed) {
        // One write, so that the lines of ranks do not mix.
        let line = format!("oxccl[{}] {}: {message}\n", std::process::id(), level.name());
        let _ = io::stderr().write_all(line.as_bytes());
    }
}

macro_rules! log {
    ($level:expr, $($message:tt)+) => {
        $crate::config::log::emit($level, format_args!($($message)+))
    };
}

pub(crate) use log;
