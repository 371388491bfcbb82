//! The memory that a rank's buffers lie in.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use oxccl::backend::Device;
use oxccl::{Communicator, SharedBuffer, Window};

use super::options::DeviceChoice;

pub const PAGE: usize = 4096;

pub enum Memory {
    Ordinary(Vec<u8>),
    Registered { _window: Window, buffer: SharedBuffer<u8> },
}

impl Memory {
    pub fn ordinary(bytes: usize) -> Result<Self> {
        let mut memory = Vec::new();
        let padded = bytes.saturating_add(PAGE);
        memory.try_reserve_exact(padded).with_context(|| format!("cannot allocate {bytes} bytes"))?;
        memory.resize(padded, 0);
        Ok(Self::Ordinary(memory))
    }

    /// A collective.
    pub fn registered(comm: &Communicator, bytes: usize) -> Result<Self> {
        let buffer = SharedBuffer::new(bytes.max(PAGE))?;
        Ok(Self::Registered { _window: comm.register(&buffer)?, buffer })
    }

    /// The bytes, which are page-aligned.
    pub fn bytes(&mut self) -> &mut [u8] {
        match self {
            Self::Ordinary(memory) => {
                let padding = memory.as_ptr().align_offset(PAGE);
                &mut memory[padding..]
            }
            Self::Registered { buffer, .. } => buffer,
        }
    }
}

/// The device for the rank that has this index among those of its host.
pub fn open_device(choice: &DeviceChoice, index_on_host: usize) -> Result<Arc<dyn Device>> {
    let devices = oxccl::devices(choice.backend)?;
    let (count, backend) = (devices.len(), choice.backend);
    let index = choice.index.unwrap_or(index_on_host % count.max(1));
    devices
        .into_iter()
        .nth(index)
        .with_context(|| format!("there is no device {index}: {backend} has {count}"))
}

/// Rejects sizes that would end with the OOM killer, which might not even pick one of our processes.
pub fn check_room(bytes_each: usize, ranks_on_host: usize) -> Result<()> {
    let (needed, available) = (bytes_each as f64 * ranks_on_host as f64, available() as f64);
    let gibibyte = f64::from(1 << 30);
    ensure!(
        needed <= available,
        "the buffers need {:.2} GiB of memory on this host, but {:.2} GiB is available; ask for smaller sizes",
        needed / gibibyte,
        available / gibibyte,
    );
    Ok(())
}

/// What the host has free, capped by the limits of this process's control groups.
fn available() -> u64 {
    let read = |path: &Path| fs::read_to_string(path).unwrap_or_default();
    let free = read("/proc/meminfo".as_ref())
        .lines()
        .find_map(|line| line.strip_prefix("MemAvailable:")?.strip_suffix("kB")?.trim().parse::<u64>().ok());
    let limit_of = |line: &str| {
        let (mount, file, group) = match line.split_once(':')?.1.split_once(":/")? {
            ("", group) => ("/sys/fs/cgroup", "memory.max", group),
            ("memory", group) => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", group),
            _ => return None,
        };
        let limit = |group| read(&Path::new(mount).join(group).join(file)).trim().parse().ok();
        Path::new(group).ancestors().filter_map(limit).min()
    };
    let groups = read("/proc/self/cgroup".as_ref());
    groups.lines().filter_map(limit_of).chain(free.map(|kibibytes| kibibytes << 10)).min().unwrap_or(u64::MAX)
}
