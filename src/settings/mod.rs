//! Every setting: its name, what it accepts, and its default.

mod quantity;

use std::env;
use std::fmt;
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use oxccl_backend::{Error, Result, error};
use oxccl_shm::Layout;
use oxccl_tcp::net::InterfaceFilter;

use crate::algorithms::{self, Algorithm};
use crate::backends::{Isa, NETWORKS};
use crate::log::{Level, log};
use crate::words::{pretty_duration, pretty_size};

pub use quantity::{parse_duration, parse_size};

/// The variable in which a launcher gives each rank the job's [`UniqueId`](crate::UniqueId).
pub const ID: &str = "OXCCL_ID";
/// The variable in which a launcher gives each rank its number.
pub const RANK: &str = "OXCCL_RANK";
/// The variable in which a launcher gives the number of ranks.
pub const SIZE: &str = "OXCCL_SIZE";
/// The variable that says where rank 0 listens, as `host:port`, when there is no id.
pub const ADDR: &str = "OXCCL_ADDR";
/// The variable that holds the job's secret, when there is no id.
pub const SECRET: &str = "OXCCL_SECRET";
/// The variable in which a launcher lists, with commas, the names that it has checked, so that its ranks
/// do not each warn of an unknown one again.
pub const CHECKED: &str = "OXCCL_CHECKED";

const LOG: &str = "OXCCL_LOG";
const IFACE: &str = "OXCCL_IFACE";
const PORTS: &str = "OXCCL_PORTS";
const ALGO: &str = "OXCCL_ALGO";
const CHUNK: &str = "OXCCL_CHUNK";
const TRANSPORT: &str = "OXCCL_TRANSPORT";
const REPRODUCIBLE: &str = "OXCCL_REPRODUCIBLE";
const HOST_ID: &str = "OXCCL_HOST_ID";
const OFI_NICS: &str = "OXCCL_OFI_NICS";

/// The settings that decide what a rank sends, on which all ranks must agree.
pub(crate) const SHARED: [&str; 4] = [ALGO, CHUNK, TRANSPORT, REPRODUCIBLE];

/// Settings, and the variables of oneCCL that are read in their absence.
const FALLBACKS: [(&str, &str); 2] = [(LOG, "CCL_LOG_LEVEL"), (IFACE, "CCL_KVS_IFACE")];

/// How a communicator behaves.
///
/// ```
/// let mut settings = oxccl::Settings::from_env()?;
/// settings.set("OXCCL_TIMEOUT", "30s")?;
/// # Ok::<(), oxccl::Error>(())
/// ```
#[derive(Clone)]
pub struct Settings {
    log: Option<Level>,
    pub(crate) timeout: Duration,
    pub(crate) spin: Duration,
    pub(crate) isa: Option<Isa>,
    pub(crate) algorithm: Option<&'static dyn Algorithm>,
    pub(crate) chunk: usize,
    pub(crate) kernel_copy: bool,
    pub(crate) transport: Option<&'static str>,
    pub(crate) reproducible: bool,
    pub(crate) host_id: String,
    pub(crate) host_timeout: Duration,
    pub(crate) iface: Option<InterfaceFilter>,
    pub(crate) ports: Option<RangeInclusive<u16>>,
    pub(crate) ofi_nics: Option<String>,
    pub(crate) ofi_register: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            log: Some(Level::Warn),
            timeout: Duration::from_secs(30 * 60),
            spin: Duration::from_millis(1),
            isa: None,
            algorithm: None,
            chunk: 512 << 10,
            kernel_copy: true,
            transport: None,
            reproducible: false,
            host_id: String::new(),
            host_timeout: Duration::from_secs(30),
            iface: None,
            ports: None,
            ofi_nics: None,
            ofi_register: false,
        }
    }
}

struct Setting {
    name: &'static str,
    meaning: &'static str,
    accepts: fn() -> String,
    /// Takes trimmed text, in lower case unless it is a name.
    parse: fn(&mut Settings, &str) -> Option<()>,
    show: fn(&Settings) -> String,
}

static SETTINGS: &[Setting] = &[
    Setting {
        name: LOG,
        meaning: "what is logged to standard error",
        accepts: || choices("off", Level::ALL.map(Level::name)),
        parse: |settings, text| {
            let text = if text == "warning" { "warn" } else { text };
            settings.log =
                if is_off(text) { None } else { Some(*Level::ALL.iter().find(|l| l.name() == text)?) };
            Some(())
        },
        show: |settings| settings.log.map_or("off", Level::name).into(),
    },
    Setting {
        name: "OXCCL_TIMEOUT",
        meaning: "the longest that start-up, or any wait for a peer, may take",
        accepts: || "a duration such as 30s, 500ms or 2h, or off".into(),
        parse: |settings, text| {
            let timeout = if is_off(text) { Duration::ZERO } else { parse_duration(text)? };
            settings.timeout = if timeout.is_zero() { Duration::MAX } else { timeout };
            Some(())
        },
        show: |settings| pretty_duration(settings.timeout),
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
        name: ALGO,
        meaning: "the algorithm for every collective that it can do; the same on all ranks",
        accepts: || choices("auto", algorithms::for_collectives().map(Algorithm::name)),
        parse: |settings, text| {
            settings.algorithm = choose(text, algorithms::for_collectives(), |algorithm| algorithm.name())?;
            Some(())
        },
        show: |settings| settings.algorithm.map_or("auto", Algorithm::name).into(),
    },
    Setting {
        name: CHUNK,
        meaning: "the most that a rank stages in shared memory at a time; the same on all ranks",
        accepts: || {
            format!("a size from {} to {}", pretty_size(Layout::MIN_SLOT), pretty_size(Layout::MAX_SLOT))
        },
        parse: |settings, text| {
            settings.chunk =
                parse_size(text).filter(|size| (Layout::MIN_SLOT..=Layout::MAX_SLOT).contains(size))?;
            Some(())
        },
        show: |settings| pretty_size(settings.chunk),
    },
    Setting {
        name: "OXCCL_KERNEL_COPY",
        meaning: "whether a large all-to-all reads peers' buffers with process_vm_readv, where that is allowed",
        accepts: || "1 or 0, on or off".into(),
        parse: |settings, text| parse_switch(text).map(|is_on| settings.kernel_copy = is_on),
        show: |settings| show_switch(settings.kernel_copy),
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
    Setting {
        name: REPRODUCIBLE,
        meaning: "whether several hosts give the bits that one would, at some cost; the same on all ranks",
        accepts: || "1 or 0, on or off".into(),
        parse: |settings, text| parse_switch(text).map(|is_on| settings.reproducible = is_on),
        show: |settings| show_switch(settings.reproducible),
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
        accepts: || "a duration from 2s to 24h".into(),
        parse: |settings, text| {
            settings.host_timeout =
                parse_duration(text).filter(|limit| (2..=86_400).contains(&limit.as_secs()))?;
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
    Setting {
        name: OFI_NICS,
        meaning: "the NICs among which libfabric chooses",
        accepts: || "auto, or names and patterns such as mlx5_0,mlx5_2 or cxi*".into(),
        parse: |settings, text| {
            settings.ofi_nics = (!text.eq_ignore_ascii_case("auto")).then(|| text.into());
            Some(())
        },
        show: |settings| settings.ofi_nics.as_deref().map_or("auto".into(), quoted),
    },
    Setting {
        name: "OXCCL_OFI_FORCE_REGISTRATION",
        meaning: "whether memory is registered with libfabric even if the provider does not ask for it",
        accepts: || "1 or 0, on or off".into(),
        parse: |settings, text| {
            settings.ofi_register = parse_switch(text)?;
            Some(())
        },
        show: |settings| if settings.ofi_register { "on" } else { "off" }.into(),
    },
];

/// One setting, as [`Settings::describe`] reports it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SettingInfo {
    /// The environment variable.
    pub name: &'static str,
    /// Its value now.
    pub value: String,
    /// What it sets.
    pub meaning: &'static str,
    /// What it can be.
    pub accepts: String,
}

impl Settings {
    /// The defaults, changed by the `OXCCL_` variables. An empty variable counts as not set.
    pub fn from_env() -> Result<Self> {
        warn_of_unknown_names();
        let mut settings = Self::default();
        SETTINGS.iter().try_for_each(|setting| setting.read(&mut settings))?;
        Ok(settings)
    }

    /// What the maker of an id needs. Any other bad value is reported when a communicator is made.
    pub(crate) fn for_ids() -> Result<Self> {
        let mut settings = Self::default();
        for setting in SETTINGS {
            let outcome = setting.read(&mut settings);
            if [IFACE, PORTS].contains(&setting.name) {
                outcome?;
            }
        }
        Ok(settings)
    }

    /// Sets what the variable `name` sets. The log's level belongs to the process, and comes only
    /// from the environment.
    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        match SETTINGS.iter().find(|setting| setting.name.eq_ignore_ascii_case(name.trim())) {
            Some(setting) if setting.name != LOG => setting.apply(self, setting.name, value),
            Some(_) => Err(error!(InvalidArgument, "{LOG} can be set only in the environment")),
            None => Err(error!(InvalidArgument, "{} is not a setting", quoted(name))),
        }
    }

    pub(crate) fn show(&self, name: &str) -> String {
        SETTINGS
            .iter()
            .find(|setting| setting.name == name)
            .map(|setting| (setting.show)(self))
            .unwrap_or_default()
    }

    /// Every setting, with its value here.
    pub fn describe(&self) -> Vec<SettingInfo> {
        let describe = |setting: &Setting| SettingInfo {
            name: setting.name,
            value: (setting.show)(self),
            meaning: setting.meaning,
            accepts: (setting.accepts)(),
        };
        SETTINGS.iter().map(describe).collect()
    }
}

impl fmt::Debug for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown: Vec<_> =
            SETTINGS.iter().map(|setting| format!("{}={}", setting.name, (setting.show)(self))).collect();
        f.write_str(&shown.join(", "))
    }
}

impl Setting {
    fn read(&self, settings: &mut Settings) -> Result<()> {
        let fallback = FALLBACKS.iter().find(|(name, _)| *name == self.name).map(|(_, theirs)| *theirs);
        match [self.name].into_iter().chain(fallback).find_map(|name| Some((name, variable(name)?))) {
            Some((name, value)) => self.apply(settings, name, &value),
            None => Ok(()),
        }
    }

    fn apply(&self, settings: &mut Settings, name: &str, value: &str) -> Result<()> {
        let text = if matches!(self.name, IFACE | HOST_ID | OFI_NICS) {
            tidy(value).into()
        } else {
            tidy(value).to_ascii_lowercase()
        };
        (self.parse)(settings, &text).ok_or_else(|| refuse(name, value, &(self.accepts)()))
    }
}

/// The level for standard error. A bad value is reported when a communicator is made, not here.
pub(crate) fn log_level() -> Option<Level> {
    let mut settings = Settings::default();
    let _ = SETTINGS[0].read(&mut settings);
    settings.log
}

pub(crate) fn variable(name: &str) -> Option<String> {
    env::var_os(name)
        .map(|value| value.to_string_lossy().into_owned())
        .filter(|value| !tidy(value).is_empty())
}

/// Files of variables often leave their quotes in the value.
pub(crate) fn tidy(value: &str) -> &str {
    value.trim_matches(|c: char| c.is_whitespace() || matches!(c, '"' | '\''))
}

pub(crate) fn refuse(name: &str, value: &str, accepts: &str) -> Error {
    error!(InvalidArgument, "{name} is {}, but must be {accepts}", quoted(value))
}

/// A user's text, short and on one line.
pub(crate) fn quoted(text: &str) -> String {
    let end = text.floor_char_boundary(64);
    format!("{:?}{}", &text[..end], if end < text.len() { "..." } else { "" })
}

fn parse_ports(text: &str) -> Option<RangeInclusive<u16>> {
    let (first, last) =
        ["-", ":", ".."].iter().find_map(|dash| text.split_once(dash)).unwrap_or((text, text));
    let (first, last) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
    (1..=last).contains(&first).then_some(first..=last)
}

fn parse_switch(text: &str) -> Option<bool> {
    let is_on = matches!(text, "1" | "on" | "yes" | "true");
    (is_on || is_off(text)).then_some(is_on)
}

fn show_switch(is_on: bool) -> String {
    if is_on { "on" } else { "off" }.into()
}

fn is_off(text: &str) -> bool {
    matches!(text, "off" | "none" | "never" | "no" | "false" | "inf" | "infinite" | "0")
}

fn choices(first: &'static str, rest: impl IntoIterator<Item = &'static str>) -> String {
    format!("one of {first}, {}", rest.into_iter().collect::<Vec<_>>().join(", "))
}

/// `Some(None)` for `auto`. `AVX-512` and `two shot` are found too.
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

fn warn_of_unknown_names() {
    static WARNED: AtomicBool = AtomicBool::new(false);
    if WARNED.swap(true, Ordering::Relaxed) {
        return;
    }
    let checked = variable(CHECKED).unwrap_or_default();
    let known = || SETTINGS.iter().map(|setting| setting.name).chain([ID, RANK, SIZE, ADDR, SECRET, CHECKED]);
    for (name, _) in env::vars_os() {
        let name = name.to_string_lossy();
        let is_known = known().any(|known| known == name) || checked.split(',').any(|seen| seen == name);
        if name.to_ascii_uppercase().starts_with("OXCCL_") && !is_known {
            log!(
                Level::Warn,
                "{} is not a setting, and has no effect; `oxccl info` lists them",
                quoted(&name)
            );
        }
    }
}
