//! The NICs that the plugin offers to NCCL.

use std::ffi::{CString, c_int};
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;
use std::sync::OnceLock;

use oxccl_backend::{Error, Result, error};
use oxccl_ofi::{Nic, Options, PairEndpoint};

use crate::{gpu_direct, settings};

/// What a NIC is taken to have if it does not say, in Mbit/s.
const SPEED_OF_SOCKETS: c_int = 10_000;
const SPEED_OF_FABRICS: c_int = 100_000;

pub struct Device {
    pub name: CString,
    /// From this, NCCL finds the NIC that is nearest to each GPU.
    pub pci_path: Option<CString>,
    /// In Mbit/s.
    pub speed: c_int,
    pub description: String,
    pub options: Options,
    pub takes_device_memory: bool,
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
        PairEndpoint::open(&self.options)
    }

    fn find() -> Result<Vec<Self>> {
        let interfaces = settings::interfaces()?;
        let options = settings::options(&interfaces[0])?;
        let mut devices = Vec::new();
        for nic in Nic::all(&options)? {
            match nic {
                Nic::Sockets => {
                    for interface in &interfaces {
                        let options = Options { address: interface.address, ..options.clone() };
                        let folder = Path::new("/sys/class/net").join(&interface.name);
                        let speed = positive_number(&folder.join("speed")).unwrap_or(SPEED_OF_SOCKETS);
                        devices.push(Self::probe(&interface.name, &folder, speed, options)?);
                    }
                }
                Nic::Named { name, folder, gigabits } => {
                    let speed = gigabits.map_or(SPEED_OF_FABRICS, |rate| rate as c_int * 1000);
                    let options = Options { nics: Some(name.clone()), ..options.clone() };
                    devices.push(Self::probe(&name, &folder, speed, options)?);
                }
            }
        }
        Ok(devices)
    }

    /// Opens it once, so that one that does not work fails while NCCL can still choose another network.
    fn probe(name: &str, folder: &Path, speed: c_int, options: Options) -> Result<Self> {
        let endpoint = PairEndpoint::open(&options)?;
        let pci_path = fs::canonicalize(folder.join("device")).ok();
        let proved = endpoint.takes_device_memory().then(|| gpu_direct::prove(&endpoint));
        let description = match &proved {
            None => endpoint.describe(),
            Some(Ok(())) => format!("{}, with device memory", endpoint.describe()),
            Some(Err(cause)) => format!("{}, with host memory only: {cause}", endpoint.describe()),
        };
        let takes_device_memory = matches!(proved, Some(Ok(())));
        Ok(Self {
            name: CString::new(name).unwrap_or_default(),
            pci_path: pci_path.and_then(|path| CString::new(path.into_os_string().into_vec()).ok()),
            speed,
            description,
            options: Options { device_memory: takes_device_memory, ..options },
            takes_device_memory,
        })
    }
}

fn positive_number(file: &Path) -> Option<c_int> {
    fs::read_to_string(file).ok()?.trim().parse().ok().filter(|&number| number > 0)
}
