//! The variables that job scripts set for NCCL. Only this library reads them: elsewhere in oxccl they
//! would be meant for NVIDIA's.

use std::sync::atomic::{AtomicBool, Ordering};

use oxccl::internal::log::{self, Level};
use oxccl::{Error, Result, Settings, internal};

use crate::status::NCCL_VERSION;

const OUR_INTERFACES: &str = "OXCCL_IFACE";
const INTERFACES: &str = "NCCL_SOCKET_IFNAME";

/// The values of `NCCL_DEBUG`. NCCL logs its errors as warnings.
const LEVELS: [(&str, Option<Level>); 6] = [
    ("NONE", None),
    ("VERSION", Some(Level::Warn)),
    ("WARN", Some(Level::Warn)),
    ("INFO", Some(Level::Info)),
    ("ABORT", Some(Level::Info)),
    ("TRACE", Some(Level::Trace)),
];

static HAS_LOG_STARTED: AtomicBool = AtomicBool::new(false);

#[inline]
pub fn start_log() {
    if !HAS_LOG_STARTED.load(Ordering::Relaxed) && !HAS_LOG_STARTED.swap(true, Ordering::Relaxed) {
        reload_log();
    }
}

#[cold]
fn reload_log() {
    log::reload();
    let Some(name) = variable("NCCL_DEBUG").filter(|_| variable("OXCCL_LOG").is_none()) else {
        return log_version();
    };
    match LEVELS.iter().find(|(known, _)| known.eq_ignore_ascii_case(&name)) {
        Some(&(_, level)) => {
            // Each level but the first shows the version.
            log::set_level(level.and(Some(Level::Info)));
            log_version();
            log::set_level(level);
        }
        None => log::emit(
            Level::Warn,
            format_args!("NCCL_DEBUG has no effect unless it is NONE, VERSION, WARN, INFO, ABORT or TRACE"),
        ),
    }
}

fn log_version() {
    let ([major, minor, patch], ours) = (NCCL_VERSION, oxccl::VERSION);
    log::emit(Level::Info, format_args!("NCCL version {major}.{minor}.{patch} on oxccl {ours}"));
}

pub fn variable(name: &str) -> Option<String> {
    internal::variable(name).map(|value| internal::tidy(&value).into())
}

/// The interface filter reads NCCL's syntax as it is.
fn nccl_interfaces() -> Option<String> {
    variable(INTERFACES).filter(|_| variable(OUR_INTERFACES).is_none())
}

pub fn settings() -> Result<Settings> {
    let mut settings = Settings::from_env()?;
    // NCCL has no timeout: its callers keep their own, and abort.
    if variable("OXCCL_TIMEOUT").is_none() {
        settings.set("OXCCL_TIMEOUT", "off")?;
    }
    nccl_interfaces().map_or(Ok(()), |filter| settings.set(OUR_INTERFACES, &filter))?;
    Ok(settings)
}

/// Rewrites an error to name NCCL's variable, if that is the one that the user has set.
#[cold]
pub fn with_nccl_names(error: Error) -> Error {
    match nccl_interfaces() {
        Some(_) => Error::new(error.kind(), error.message().replace(OUR_INTERFACES, INTERFACES)),
        None => error,
    }
}

export_as_is! {
    fn ncclResetDebugInit() -> () {
        restart_log();
    }
}

/// NCCL exports this too, with no alias.
#[unsafe(no_mangle)]
extern "C" fn ncclResetDebugInitInternal() {
    restart_log();
}

/// The next call reads the variables again.
fn restart_log() {
    HAS_LOG_STARTED.store(false, Ordering::Relaxed);
}
