//! The NICs that the plugin offers to NCCL.

use std::ffi::{CString, c_int};
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::sync::OnceLock;

use oxccl_backend::{Error, Result, error};
use oxccl_ofi::{Nic, Options, PairEndpoint};

use crate::connection::MAX_REQUESTS;
use crate::settings;

/// What a NIC is taken to have if it does not say, in Mbit/s.
const SPEED_OF_SOCKETS: c_int = 10_000;
const SPEED_OF_FABRICS: c_int = 100_000;

/// Lengths come back to NCCL as `int`.
const LONGEST_MESSAGE: usize = 1 << 30;

pub struct Device {
    pub name: CString,
    /// From this, NCCL finds the NIC that is nearest to each GPU.
    pub pci_path: Option<CString>,
    /// In Mbit/s.
    pub speed: c_int,
    pub longest_message: usize,
    pub description: String,
    pub options: Options,
}

impl Device {
    /// They are found once, since NCCL keeps their names and numbers. The error says why there are none.
    pub fn all() -> Result<&'static [Self]> {
        static DEVICES: OnceLock<Result<Vec<Device>>> = OnceLock::new();
        DEVICES.get_or_init(Self::find).as_deref().map_err(Error::clone)
    }

    pub fn numbered(index: c_int) -> Result<&'static Self> {
        let all = Self::all()?;
        let device = usize::try_from(index).ok().and_then(|index| all.get(index));
        device.ok_or_else(|| error!(InvalidArgument, "there is no device {index}, only {}", all.len()))
    }

    pub fn open(&self) -> Result<PairEndpoint> {
        PairEndpoint::open(&self.options, MAX_REQUESTS)
    }

    fn find() -> Result<Vec<Self>> {
        let interfaces = settings::interfaces()?;
        let options = settings::options(&interfaces[0])?;
        let mut devices = Vec::new();
        for (local_rank, nic) in Nic::all(&options)?.into_iter().enumerate() {
            match nic {
                Nic::Sockets => {
                    for interface in &interfaces {
                        let options = Options { address: interface.address, ..options.clone() };
                        let folder = format!("/sys/class/net/{}", interface.name);
                        let speed = leading_number(&format!("{folder}/speed")).unwrap_or(SPEED_OF_SOCKETS);
                        devices.push(Self::probe(&interface.name, &folder, speed, options)?);
                    }
                }
                Nic::Named(name) => {
                    // efa calls its domains "NIC-rdm".
                    let name = name.strip_suffix("-rdm").unwrap_or(&name);
                    let class = if name.starts_with("cxi") { "cxi" } else { "infiniband" };
                    let folder = format!("/sys/class/{class}/{name}");
                    let gigabits = leading_number(&format!("{folder}/ports/1/rate"));
                    let speed = gigabits.map_or(SPEED_OF_FABRICS, |rate| rate.saturating_mul(1000));
                    devices.push(Self::probe(
                        name,
                        &folder,
                        speed,
                        Options { local_rank, ..options.clone() },
                    )?);
                }
            }
        }
        Ok(devices)
    }

    /// Opens it once, so that one that does not work fails while NCCL can still choose another network.
    fn probe(name: &str, folder: &str, speed: c_int, options: Options) -> Result<Self> {
        let endpoint = PairEndpoint::open(&options, MAX_REQUESTS)?;
        let pci_path = fs::canonicalize(format!("{folder}/device")).ok();
        Ok(Self {
            name: CString::new(name).unwrap_or_default(),
            pci_path: pci_path.and_then(|path| CString::new(path.into_os_string().into_vec()).ok()),
            speed,
            longest_message: endpoint.longest_message().min(LONGEST_MESSAGE),
            description: endpoint.describe(),
            options,
        })
    }
}

/// The positive whole number with which a file starts.
fn leading_number(path: &str) -> Option<c_int> {
    let text = fs::read_to_string(path).ok()?;
    text.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok().filter(|&number| number > 0)
}
