//! Each setting: its name, what it accepts, and how it is shown.

use std::ops::RangeInclusive;
use std::time::Duration;

use oxccl_backend::ring::Capacity;
use oxccl_os::net::InterfaceFilter;

use super::{
    ALGO, CHUNK, COMPRESSION, ENCRYPT, HOST_ID, IFACE, LOG, OPEN, PORTS, REPRODUCIBLE, Settings, TRACE,
    TRANSPORT,
};
use crate::config::backends::tcp::encryption::IS_AVAILABLE as CAN_ENCRYPT;
use crate::config::backends::{self, Isa, NETWORKS};
use crate::config::environment::is_off;
use crate::config::format::{pretty_duration, pretty_size, quoted};
use crate::config::log::{self, Level};
use crate::config::quantity::{parse_any_duration, parse_duration, parse_size};
use crate::config::trace;
use crate::plan;

pub(crate) struct Setting {
    pub name: &'static str,
    pub meaning: &'static str,
    pub accepts: fn() -> String,
    /// Takes trimmed text, in lower case unless it is a name or the setting is a backend's.
    pub parse: fn(&mut Settings, &str) -> Option<()>,
    pub show: fn(&Settings) -> String,
}

/// A setting that is on or off, and is kept in `field`. If it may also be `auto`, that is `None`.
macro_rules! switch {
    ($name:expr, auto or $field:ident, $meaning:literal) => {
        Setting {
            name: $name,
            meaning: $meaning,
            accepts: || "auto, on or off".into(),
            parse: |settings, text| {
                settings.$field = if text == "auto" { None } else { Some(parse_switch(text)?) };
                Some(())
            },
            show: |settings| settings.$field.map_or("auto".into(), show_switch),
        }
    };
    ($name:expr, $($field:ident).+, $meaning:literal) => {
        Setting {
            name: $name,
            meaning: $meaning,
            accepts: || "1 or 0, on or off".into(),
            parse: |settings, text| {
                $crate::config::settings::parse_switch(text).map(|is_on| settings.$($field).+ = is_on)
            },
            show: |settings| $crate::config::settings::show_switch(settings.$($field).+),
        }
    };
}

pub(crate) use switch;

/// All settings: the core's, and then the backends'.
pub(super) fn all() -> impl Iterator<Item = &'static Setting> {
    SETTINGS.iter().chain(backends::SETTINGS)
}

static SETTINGS: &[Setting] = &[
    Setting {
        name: LOG,
        meaning: "what is logged to standard error",
        accepts: || choices("off", Level::ALL.map(Level::name)),
        parse: |settings, text| log::parse_level(text).map(|level| settings.log = level),
        show: |settings| settings.log.map_or("off", Level::name).into(),
    },
    Setting {
        name: "OXCCL_TIMEOUT",
        meaning: "the longest that start-up, or any wait for a peer, may take",
        accepts: || "a duration such as 30s, 500ms or 2h, or off".into(),
        parse: |settings, text| {
            parse_limit(text).map(|limit| settings.timeout = limit.unwrap_or(Duration::MAX))
        },
        show: |settings| pretty_duration(settings.timeout),
    },
    Setting {
        name: "OXCCL_WARN_AFTER",
        meaning: "how long a wait lasts before a warning says who holds it up; at most half the timeout",
        accepts: || "a duration such as 10s or 5min, or off".into(),
        parse: |settings, text| {
            parse_limit(text).map(|limit| settings.warn_after = limit.unwrap_or(Duration::MAX))
        },
        show: |settings| pretty_duration(settings.warn_after),
    },
    Setting {
        name: "OXCCL_SLOW_LINK",
        meaning: "how long a send or receive over the network may take before it is logged",
        accepts: || "a duration such as 500us or 20ms, or off".into(),
        parse: |settings, text| parse_limit(text).map(|limit| settings.slow_link = limit),
        show: |settings| pretty_duration(settings.slow_link.unwrap_or(Duration::MAX)),
    },
    Setting {
        name: TRACE,
        meaning: "the folder in which each rank records its calls, for `oxccl trace`",
        accepts: || "a folder, on for ./oxccl-trace, or off".into(),
        parse: |settings, text| {
            settings.trace = match parse_switch(text) {
                Some(is_on) => is_on.then(|| "oxccl-trace".into()),
                None => Some(text.into()),
            };
            Some(())
        },
        show: |settings| settings.trace.as_deref().map_or("off".into(), quoted),
    },
    Setting {
        name: "OXCCL_TRACE_SIZE",
        meaning: "the length of each trace, which keeps the last calls that fit",
        accepts: || {
            format!("a size from {} to {}", pretty_size(trace::MIN_BYTES), pretty_size(trace::MAX_BYTES))
        },
        parse: |settings, text| {
            settings.trace_size =
                parse_size(text).filter(|size| (trace::MIN_BYTES..=trace::MAX_BYTES).contains(size))?;
            Some(())
        },
        show: |settings| pretty_size(settings.trace_size),
    },
    Setting {
        name: "OXCCL_SPIN",
        meaning: "how long a wait spins before it sleeps, if each rank has a core",
        accepts: || "a duration such as 200us or 5ms, or off".into(),
        parse: |settings, text| {
            settings.spin = if is_off(text) { Duration::ZERO } else { parse_duration(text)? };
            Some(())
        },
        show: |settings| pretty_duration(settings.spin),
    },
    Setting {
        name: "OXCCL_ISA",
        meaning: "the highest instruction set to use",
        accepts: || choices("auto", Isa::ALL.iter().map(|isa| isa.name())),
        parse: |settings, text| {
            settings.isa = choose(text, Isa::ALL.iter().copied(), |isa| isa.name())?;
            Some(())
        },
        show: |settings| settings.isa.map_or("auto", Isa::name).into(),
    },
    Setting {
        name: "OXCCL_THREADS",
        meaning: "the most threads, with the caller's, that share a rank's long copies and reductions",
        accepts: || "auto, off, or a number from 1 to 255".into(),
        parse: |settings, text| {
            settings.threads = match text {
                "auto" => None,
                _ if is_off(text) => Some(1),
                _ => Some(text.parse::<u8>().ok()?.into()),
            };
            Some(())
        },
        show: |settings| settings.threads.map_or("auto".into(), |threads| threads.to_string()),
    },
    Setting {
        name: ALGO,
        meaning: "the algorithm for every collective that it can do; the same on all ranks",
        accepts: || choices("auto", plan::algorithms()),
        parse: |settings, text| {
            settings.algorithm = choose(text, plan::algorithms(), |name| name)?;
            Some(())
        },
        show: |settings| settings.algorithm.unwrap_or("auto").into(),
    },
    Setting {
        name: CHUNK,
        meaning: "the most that a rank stages in shared memory at a time; the same on all ranks",
        accepts: || {
            format!("a size from {} to {}", pretty_size(Capacity::MIN_SLOT), pretty_size(Capacity::MAX_SLOT))
        },
        parse: |settings, text| {
            settings.chunk =
                parse_size(text).filter(|size| (Capacity::MIN_SLOT..=Capacity::MAX_SLOT).contains(size))?;
            Some(())
        },
        show: |settings| pretty_size(settings.chunk),
    },
    switch!(
        "OXCCL_KERNEL_COPY",
        auto or kernel_copy,
        "whether a large all-to-all or all-gather reads peers' buffers with process_vm_readv, where that is allowed"
    ),
    switch!("OXCCL_DEVICE_MAPPING", device_mapping, "whether ranks of a host map each other's device memory"),
    switch!("OXCCL_DEVICE_SHARING", auto or device_sharing, "whether this rank takes turns with others on its GPU"),
    Setting {
        name: "OXCCL_ON_STREAM_ERROR",
        meaning: "whether a call that fails in a GPU's stream stops the later work in that stream",
        accepts: || "stop or continue".into(),
        parse: |settings, text| {
            settings.stops_streams = ["continue", "stop"].iter().position(|&word| word == text)? == 1;
            Some(())
        },
        show: |settings| if settings.stops_streams { "stop" } else { "continue" }.into(),
    },
    Setting {
        name: TRANSPORT,
        meaning: "the network between hosts; one that is named carries all traffic; the same on all ranks",
        accepts: || choices("auto", NETWORKS.iter().map(|network| network.name)),
        parse: |settings, text| {
            settings.transport = choose(text, NETWORKS.iter().map(|network| network.name), |name| name)?;
            Some(())
        },
        show: |settings| settings.transport.unwrap_or("auto").into(),
    },
    switch!(
        REPRODUCIBLE,
        reproducible,
        "whether several hosts give the bits that one would, at some cost; the same on all ranks"
    ),
    Setting {
        name: COMPRESSION,
        meaning: "what long sums and averages of floats send between hosts, at a loss; the same on all ranks",
        accepts: || "off, bf16 or int8".into(),
        parse: |settings, text| text.parse().ok().map(|compression| settings.compression = compression),
        show: |settings| settings.compression.name().into(),
    },
    Setting {
        name: HOST_ID,
        meaning: "the host that this rank counts as: ranks that differ in it share no memory",
        accepts: || "any text".into(),
        parse: |settings, text| {
            settings.host_id = if text.eq_ignore_ascii_case("auto") { "" } else { text }.into();
            Some(())
        },
        show: |settings| if settings.host_id.is_empty() { "auto".into() } else { quoted(&settings.host_id) },
    },
    Setting {
        name: "OXCCL_HOST_TIMEOUT",
        meaning: "how long another host may be silent before it counts as vanished",
        accepts: || "a duration of 2s or more, or off".into(),
        parse: |settings, text| {
            settings.host_timeout =
                Some(parse_limit(text)?.unwrap_or(Duration::MAX)).filter(|limit| limit.as_secs() >= 2)?;
            Some(())
        },
        show: |settings| pretty_duration(settings.host_timeout),
    },
    Setting {
        name: IFACE,
        meaning: "the network interfaces on which other hosts reach this one",
        accepts: || "auto, or names, prefixes and networks such as eth0, ib,10.1.0.0/16 or ^docker".into(),
        parse: |settings, text| {
            settings.iface = if text.eq_ignore_ascii_case("auto") { None } else { Some(text.parse().ok()?) };
            Some(())
        },
        show: |settings| settings.iface.as_ref().map_or("auto".into(), InterfaceFilter::to_string),
    },
    Setting {
        name: PORTS,
        meaning: "the TCP ports on which to listen",
        accepts: || "auto, a port from 1 to 65535, or a range of them such as 50000-50100".into(),
        parse: |settings, text| {
            settings.ports = if matches!(text, "auto" | "any") { None } else { Some(parse_ports(text)?) };
            Some(())
        },
        show: |settings| {
            settings
                .ports
                .as_ref()
                .map_or("auto".into(), |ports| format!("{}-{}", ports.start(), ports.end()))
        },
    },
    switch!(OPEN, open, "whether anyone may join a job that has no secret"),
    Setting {
        name: ENCRYPT,
        meaning: "whether traffic between hosts is encrypted and authenticated",
        accepts: || {
            if CAN_ENCRYPT {
                "1 or 0, on or off"
            } else {
                "off, since this build lacks the feature `encryption`"
            }
            .into()
        },
        parse: |settings, text| {
            parse_switch(text).filter(|&is_on| CAN_ENCRYPT || !is_on).map(|is_on| settings.encrypts = is_on)
        },
        show: |settings| show_switch(settings.encrypts),
    },
];

fn parse_ports(text: &str) -> Option<RangeInclusive<u16>> {
    let (first, last) =
        ["-", ":", ".."].iter().find_map(|dash| text.split_once(dash)).unwrap_or((text, text));
    let (first, last) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
    (1..=last).contains(&first).then_some(first..=last)
}

/// `Some(None)` for no limit. A duration too long to count in nanoseconds is no limit too.
fn parse_limit(text: &str) -> Option<Option<Duration>> {
    if is_off(text) || matches!(text, "inf" | "infinite") {
        Some(None)
    } else {
        parse_any_duration(text).map(|limit| (!limit.is_zero() && limit != Duration::MAX).then_some(limit))
    }
}

pub(crate) fn parse_switch(text: &str) -> Option<bool> {
    let text = &*text.to_ascii_lowercase();
    let is_on = matches!(text, "1" | "on" | "yes" | "true");
    (is_on || is_off(text)).then_some(is_on)
}

pub(crate) fn show_switch(is_on: bool) -> String {
    if is_on { "on" } else { "off" }.into()
}

fn choices(first: &'static str, rest: impl IntoIterator<Item = &'static str>) -> String {
    format!("one of {first}, {}", rest.into_iter().collect::<Vec<_>>().join(", "))
}

/// `Some(None)` for `auto`. Dashes, underscores and spaces are ignored, so `avx-512` and `two shot` match.
fn choose<T>(
    text: &str,
    mut options: impl Iterator<Item = T>,
    name: fn(&T) -> &'static str,
) -> Option<Option<T>> {
    let squeeze = |text: &str| text.replace(['-', '_', ' '], "");
    if text == "auto" {
        Some(None)
    } else {
        options.find(|option| squeeze(name(option)) == squeeze(text)).map(Some)
    }
}
