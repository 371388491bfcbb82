//! The variables that apply to the plugin.

use std::env;

use oxccl_backend::{Error, Result, error};
use oxccl_ofi::Options;
use oxccl_os::net::{self, Interface, InterfaceFilter};

const IFACE: &str = "OXCCL_IFACE";

/// One address of each interface that the user chose, or else of the best. There is at least one.
pub fn interfaces() -> Result<Vec<Interface>> {
    let mut all = net::interfaces()?;
    // libfabric is given an address without its interface.
    all.retain(|interface| !net::is_link_local(interface.address));
    let chosen = [IFACE, "NCCL_SOCKET_IFNAME"].into_iter().find_map(|name| Some((name, variable(name)?)));
    let Some((name, text)) = chosen else {
        all.truncate(1);
        return if all.is_empty() { Err(error!(System, "no network interface is up")) } else { Ok(all) };
    };
    let passed = text.parse().and_then(|filter: InterfaceFilter| filter.select(&all));
    let passed =
        passed.map_err(|cause| Error::new(cause.kind(), cause.message().replacen(IFACE, name, 1)))?;
    let mut firsts: Vec<Interface> = Vec::new();
    for interface in passed {
        if firsts.iter().all(|first| first.name != interface.name) {
            firsts.push(interface);
        }
    }
    Ok(firsts)
}

pub fn options(interface: &Interface) -> Result<Options> {
    Ok(Options {
        nics: variable("OXCCL_OFI_NICS"),
        always_register: switch("OXCCL_OFI_FORCE_REGISTRATION")?.unwrap_or(false),
        device_memory: switch("OXCCL_OFI_DEVICE_MEMORY")?.unwrap_or(true),
        ..Options::new(interface.address)
    })
}

fn switch(name: &str) -> Result<Option<bool>> {
    match variable(name).map(|text| text.to_ascii_lowercase()).as_deref() {
        None => Ok(None),
        Some("1" | "on" | "yes" | "true") => Ok(Some(true)),
        Some("0" | "off" | "no" | "false" | "none") => Ok(Some(false)),
        Some(text) => Err(error!(InvalidArgument, "{name} is {text:?}, but must be 1 or 0, on or off")),
    }
}

/// Whether NCCL may mark the receives that a GPU polls. NCCL reads a value that is not a number as 0.
pub fn allows_optional_completion() -> bool {
    let text = env::var("NCCL_NET_OPTIONAL_RECV_COMPLETION").unwrap_or_default();
    text.is_empty() || text.trim().parse().is_ok_and(|number: u8| number != 0)
}

pub fn has_only_simple_protocol() -> bool {
    variable("NCCL_PROTO").is_some_and(|text| text.eq_ignore_ascii_case("simple"))
}

/// Its value without quotes, unless that is empty or `auto`.
fn variable(name: &str) -> Option<String> {
    let value = env::var_os(name)?;
    let value = value.to_string_lossy();
    let value = value.trim_matches([' ', '\t', '\r', '\n', '"', '\'']);
    (!value.is_empty() && !value.eq_ignore_ascii_case("auto")).then(|| value.into())
}
