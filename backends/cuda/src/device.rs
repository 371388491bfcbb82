//! The GPUs of the machine.

use std::sync::{Arc, OnceLock};

use oxccl_backend::{Result, error};

use crate::call::{is_loaded, open};
use crate::chip::Chip;
use crate::driver::Cuda;
use crate::memory::Kind;

/// [`Device::all`], as the core takes them.
pub fn devices() -> Result<Vec<Arc<dyn oxccl_backend::Device>>> {
    Ok(listed()?.iter().map(Device::shared).collect())
}

/// Whether `address` is in host memory that CUDA neither manages nor has pinned. It never loads the driver.
pub fn is_pageable(address: *const u8) -> bool {
    !is_loaded() || Kind::of(address) == Kind::Pageable
}

/// A GPU, with the memory of its primary context, which is the one that CUDA's runtime uses. Clones share it.
#[derive(Clone)]
pub struct Device {
    pub(crate) chip: &'static Chip,
    pub(crate) shared: Arc<dyn oxccl_backend::Device>,
}

fn listed() -> Result<&'static [Device]> {
    static LISTED: OnceLock<Result<Vec<Device>>> = OnceLock::new();
    let list = || {
        open()?;
        let new = |ordinal| {
            let chip = &*Box::leak(Box::new(Chip::new(ordinal)?));
            Ok(Device { chip, shared: Arc::new(Cuda(chip)) })
        };
        // SAFETY: the driver is open.
        (0..unsafe { get!(cuDeviceGetCount()) }? as usize).map(new).collect()
    };
    LISTED.get_or_init(list).as_deref().map_err(Clone::clone)
}

impl Device {
    /// Every GPU that `CUDA_VISIBLE_DEVICES` allows. It fails if there is none, or no driver.
    pub fn all() -> Result<Vec<Self>> {
        listed().map(Vec::from)
    }

    /// The one that `cudaSetDevice` knows by this number.
    pub fn numbered(ordinal: usize) -> Result<Self> {
        let (all, shown) = (listed()?, ordinal as isize);
        let found = all.get(ordinal).cloned();
        found.ok_or_else(|| error!(InvalidArgument, "CUDA device {shown} is not among the {}", all.len()))
    }

    /// That of this thread's context, if it has one. It never loads the driver.
    pub fn current() -> Result<Option<Self>> {
        // SAFETY: the driver is loaded.
        match is_loaded().then(|| unsafe { get!(cuCtxGetDevice()) }) {
            Some(Ok(handle)) => Ok(listed()?.iter().find(|device| device.chip.handle == handle).cloned()),
            _ => Ok(None),
        }
    }

    /// The one whose memory is at `address`, unless that is the host's. It never loads the driver.
    pub fn holding(address: *const u8) -> Option<Self> {
        let all = is_loaded().then(listed)?.ok()?;
        match Kind::of(address) {
            Kind::Device(ordinal) | Kind::Managed(ordinal) => all.get(ordinal).cloned(),
            Kind::Pinned | Kind::Pageable | Kind::Unknown => None,
        }
    }

    /// Its number for `cudaSetDevice`.
    pub fn ordinal(&self) -> usize {
        self.chip.ordinal
    }

    /// Whether `other` is what [`shared`](Self::shared) gives.
    #[doc(hidden)]
    pub fn is(&self, other: &dyn oxccl_backend::Device) -> bool {
        self.shared.identity() == other.identity()
    }

    /// The same, without counting a reference that all threads share.
    pub(crate) fn listed(&self) -> &'static Self {
        &listed().expect("this device was listed")[self.ordinal()]
    }

    /// The device as the core takes it.
    pub fn shared(&self) -> Arc<dyn oxccl_backend::Device> {
        Arc::clone(&self.shared)
    }
}
