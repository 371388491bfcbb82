//! The variables that job scripts set for oneCCL.

use oxccl_backend::Result;

use super::{IFACE, LOG};
use crate::config::backends::NICS;
use crate::config::environment::{is_off, refuse, tidy, variable};
use crate::config::log;

const NIC_PREFIXES: &str = "CCL_MNIC_NAME";
const UNORDERED: &str = "CCL_UNORDERED_COLL";

/// Each setting, and the oneCCL variable that is read if it is not set.
const FALLBACKS: [(&str, &str); 3] =
    [(LOG, log::ONECCL_VARIABLE), (IFACE, "CCL_KVS_IFACE"), (NICS, NIC_PREFIXES)];

/// The C++ headers read the first, and build scripts read the second.
const READ_ELSEWHERE: [&str; 2] = ["CCL_OP_SYNC", "CCL_ROOT"];

/// The variable that stands in for `setting`, if it is set, and its value as the setting would spell it.
pub(super) fn fallback(setting: &str) -> Option<(&'static str, String)> {
    let &(_, name) = FALLBACKS.iter().find(|(ours, _)| *ours == setting)?;
    let value = variable(name)?;
    Some((name, if name == NIC_PREFIXES { as_patterns(&value) } else { value }))
}

fn as_patterns(prefixes: &str) -> String {
    let mut patterns = String::new();
    for prefix in prefixes.split(',').map(tidy).filter(|prefix| !prefix.is_empty()) {
        patterns += prefix.strip_suffix('*').unwrap_or(prefix);
        patterns += "*,";
    }
    patterns.pop();
    patterns
}

/// Rejects `CCL_UNORDERED_COLL`: ignoring it would mix up the data of calls that have the same count and
/// type.
pub(super) fn refuse_unsupported() -> Result<()> {
    match variable(UNORDERED) {
        Some(value) if !is_off(&tidy(&value).to_ascii_lowercase()) => {
            Err(refuse(UNORDERED, &value, "0: all ranks must make their collectives in the same order"))
        }
        _ => Ok(()),
    }
}

pub(super) fn is_ignored(name: &str) -> bool {
    name.starts_with("CCL_")
        && name != UNORDERED
        && !READ_ELSEWHERE.contains(&name)
        && FALLBACKS.iter().all(|(_, theirs)| *theirs != name)
}
