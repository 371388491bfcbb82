//! The settings: their defaults, and how they are read from the environment.

mod oneccl;
mod table;

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{env, fmt};

use oxccl_backend::{Compression, Result, error};
use oxccl_os::net::InterfaceFilter;

use crate::config::backends::{self, Isa};
use crate::config::environment::{CHECKED, refuse, tidy, variable};
use crate::config::format::quoted;
use crate::config::log::{self, Level, log};

pub(crate) use table::{Setting, parse_switch, show_switch, switch};

/// The variable in which a launcher gives each rank the job's [`UniqueId`](crate::UniqueId).
pub const ID: &str = "OXCCL_ID";
/// The variable in which a launcher gives each rank its number.
pub const RANK: &str = "OXCCL_RANK";
/// The variable in which a launcher gives the number of ranks.
pub const SIZE: &str = "OXCCL_SIZE";
/// The variable that says where rank 0 listens, as `host:port`, when there is no id.
pub const ADDR: &str = "OXCCL_ADDR";
/// The variable that holds a secret which every rank must have, however it starts.
pub const SECRET: &str = "OXCCL_SECRET";

pub(crate) const OPEN: &str = "OXCCL_OPEN";
pub(crate) const ENCRYPT: &str = "OXCCL_ENCRYPT";
const LOG: &str = log::VARIABLE;
/// The Python package reads it.
const REPLACE: &str = "OXCCL_REPLACE";
const IFACE: &str = "OXCCL_IFACE";
const PORTS: &str = "OXCCL_PORTS";
const ALGO: &str = "OXCCL_ALGO";
const CHUNK: &str = "OXCCL_CHUNK";
const TRANSPORT: &str = "OXCCL_TRANSPORT";
const REPRODUCIBLE: &str = "OXCCL_REPRODUCIBLE";
const COMPRESSION: &str = "OXCCL_COMPRESSION";
const HOST_ID: &str = "OXCCL_HOST_ID";
const TRACE: &str = "OXCCL_TRACE";

/// A longer value is rejected without being parsed.
const MAX_VALUE: usize = 4096;

/// The settings that decide what a rank sends, on which all ranks must agree.
pub(crate) const SHARED: [&str; 6] = [ALGO, CHUNK, TRANSPORT, REPRODUCIBLE, COMPRESSION, ENCRYPT];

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
    pub(crate) threads: Option<usize>,
    pub(crate) algorithm: Option<&'static str>,
    pub(crate) chunk: usize,
    pub(crate) kernel_copy: Option<bool>,
    pub(crate) device_mapping: bool,
    pub(crate) device_sharing: Option<bool>,
    pub(crate) stops_streams: bool,
    pub(crate) warn_after: Duration,
    pub(crate) slow_link: Option<Duration>,
    pub(crate) trace: Option<String>,
    pub(crate) trace_size: usize,
    pub(crate) transport: Option<&'static str>,
    pub(crate) reproducible: bool,
    pub(crate) compression: Compression,
    pub(crate) host_id: String,
    pub(crate) host_timeout: Duration,
    pub(crate) iface: Option<InterfaceFilter>,
    /// The only address to listen on, in a start-up among ranks that have reached each other before.
    pub(crate) own_ip: Option<IpAddr>,
    pub(crate) ports: Option<RangeInclusive<u16>>,
    pub(crate) open: bool,
    pub(crate) encrypts: bool,
    device: Option<oxccl_backend::PciAddress>,
    pub(crate) backends: backends::Options,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            log: log::DEFAULT,
            timeout: crate::config::deadline::DEFAULT_TIMEOUT,
            spin: Duration::from_millis(1),
            isa: None,
            threads: None,
            algorithm: None,
            chunk: 512 << 10,
            kernel_copy: None,
            device_mapping: true,
            device_sharing: None,
            stops_streams: true,
            warn_after: Duration::from_secs(60),
            slow_link: None,
            trace: None,
            trace_size: 4 << 20,
            transport: None,
            reproducible: false,
            compression: Compression::Off,
            host_id: String::new(),
            host_timeout: Duration::from_secs(30),
            iface: None,
            own_ip: None,
            ports: None,
            open: false,
            encrypts: false,
            device: None,
            backends: backends::Options::default(),
        }
    }
}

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
        oneccl::refuse_unsupported()?;
        let mut settings = Self::default();
        table::all().try_for_each(|setting| setting.read(&mut settings))?;
        Ok(settings)
    }

    /// The settings for creating a unique id. A bad value of any that this does not use is reported when a
    /// communicator is created.
    pub(crate) fn for_ids() -> Result<Self> {
        let mut settings = Self::default();
        for setting in table::all() {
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
        match table::all().find(|setting| setting.name.eq_ignore_ascii_case(name.trim())) {
            Some(setting) if setting.name != LOG => setting.apply(self, setting.name, value),
            Some(_) => Err(error!(InvalidArgument, "{LOG} can be set only in the environment")),
            None => Err(error!(InvalidArgument, "{} is not a setting", quoted(name))),
        }
    }

    /// Says which device the rank will use, so that it takes the NIC nearest to that. The default is the device of the
    /// calling thread's CUDA context, if it has one.
    pub fn set_device(&mut self, device: &dyn oxccl_backend::Device) {
        self.device = device.pci_address();
    }

    /// The rank's device, if it is known.
    pub(crate) fn device(&self) -> Option<oxccl_backend::PciAddress> {
        self.device.or_else(backends::current_device)
    }

    /// A copy that has this thread's device.
    pub(crate) fn for_another_thread(&self) -> Self {
        Self { device: self.device(), ..self.clone() }
    }

    /// The longest that start-up, or any wait for a peer, may take. [`Duration::MAX`] if it is off.
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// What long sums and averages of floats send between hosts, unless a call names its own. `OXCCL_REPRODUCIBLE`
    /// turns it off.
    pub fn compression(&self) -> Compression {
        if self.reproducible { Compression::Off } else { self.compression }
    }

    /// The variable that has chosen the interfaces, or that would.
    pub(crate) fn iface_variable(&self) -> &'static str {
        self.iface.as_ref().map_or(IFACE, |filter| filter.variable)
    }

    /// What to try when ranks cannot reach each other.
    pub(crate) fn network_advice(&self) -> String {
        format!(
            "{} chooses an interface, and {PORTS} the ports that a firewall allows",
            self.iface_variable()
        )
    }

    pub(crate) fn show(&self, name: &str) -> String {
        table::all()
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
        table::all().map(describe).collect()
    }
}

impl fmt::Debug for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown: Vec<_> =
            table::all().map(|setting| format!("{}={}", setting.name, (setting.show)(self))).collect();
        f.write_str(&shown.join(", "))
    }
}

impl Setting {
    fn read(&self, settings: &mut Settings) -> Result<()> {
        match variable(self.name).map(|value| (self.name, value)).or_else(|| oneccl::fallback(self.name)) {
            Some((name, value)) => self.apply(settings, name, &value),
            None => Ok(()),
        }
    }

    fn apply(&self, settings: &mut Settings, name: &'static str, value: &str) -> Result<()> {
        if value.len() > MAX_VALUE {
            return Err(refuse(name, value, &format!("at most {MAX_VALUE} bytes long")));
        }
        let keeps_case = matches!(self.name, IFACE | HOST_ID | TRACE)
            || backends::SETTINGS.iter().any(|setting| setting.name == self.name);
        let text = if keeps_case { tidy(value).into() } else { tidy(value).to_ascii_lowercase() };
        (self.parse)(settings, &text).ok_or_else(|| refuse(name, value, &(self.accepts)()))?;
        if let (IFACE, Some(filter)) = (self.name, &mut settings.iface) {
            filter.variable = name;
        }
        Ok(())
    }
}

fn warn_of_unknown_names() {
    static WARNED: AtomicBool = AtomicBool::new(false);
    if WARNED.swap(true, Ordering::Relaxed) {
        return;
    }
    let checked = variable(CHECKED).unwrap_or_default();
    let known =
        || table::all().map(|setting| setting.name).chain([ID, RANK, SIZE, ADDR, SECRET, CHECKED, REPLACE]);
    for (name, _) in env::vars_os() {
        let name = name.to_string_lossy();
        let is_known = known().any(|known| known == name) || checked.split(',').any(|seen| seen == name);
        if name.to_ascii_uppercase().starts_with("OXCCL_") && !is_known {
            log!(
                Level::Warn,
                "{} is not a setting, and has no effect; `oxccl info` lists them",
                quoted(&name)
            );
        } else if oneccl::is_ignored(&name) {
            log!(Level::Info, "{} is oneCCL's, and has no effect here", quoted(&name));
        }
    }
}
