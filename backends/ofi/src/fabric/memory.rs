//! The callers' memory that is registered for RDMA writes.
//!
//! Nothing is cached by address, since allocators reuse addresses: a registration lasts only while it has users.

use std::ops::Range;

use oxccl_backend::{DmaBuf, Result};

use super::domain::{Domain, Region};
use super::object::Object;
use super::sys;

/// Names a registration.
#[derive(Clone, Copy)]
pub struct MemoryId(usize);

pub enum Memory {
    Host,
    /// The host's end of the NIC's copies from and to device memory.
    Bounce,
    Device(DmaBuf),
}

struct Entry {
    range: Range<*mut u8>,
    memory: Memory,
    /// `None` until it is needed, also after the endpoint to which it was bound has closed.
    region: Option<Region>,
    users: usize,
}

#[derive(Default)]
pub struct Registry {
    entries: Vec<Entry>,
    free: Vec<usize>,
}

impl Registry {
    /// The new registration has one user.
    ///
    /// # Safety
    /// The memory is valid for as long as it has users.
    pub unsafe fn add(&mut self, range: Range<*mut u8>, memory: Memory) -> MemoryId {
        let entry = Entry { range, memory, region: None, users: 1 };
        let Some(index) = self.free.pop() else {
            self.entries.push(entry);
            return MemoryId(self.entries.len() - 1);
        };
        self.entries[index] = entry;
        MemoryId(index)
    }

    pub fn retain(&mut self, MemoryId(index): MemoryId) -> MemoryId {
        self.entries[index].users += 1;
        MemoryId(index)
    }

    pub fn release(&mut self, MemoryId(index): MemoryId) {
        let entry = &mut self.entries[index];
        entry.users -= 1;
        if entry.users == 0 {
            (entry.region, entry.memory) = (None, Memory::Host);
            self.free.push(index);
        }
    }

    /// # Safety
    /// `domain` outlives the registry, and [`deregister`](Self::deregister) is called when `endpoint` closes.
    pub unsafe fn region(
        &mut self,
        MemoryId(index): MemoryId,
        domain: &mut Domain,
        endpoint: Option<&Object<sys::fid_ep>>,
    ) -> Result<&Region> {
        let Entry { range, memory, region, .. } = &mut self.entries[index];
        let (writes, reads) = (sys::FI_WRITE | sys::FI_REMOTE_WRITE, sys::FI_READ | sys::FI_REMOTE_READ);
        let (access, device) = match memory {
            Memory::Host => (writes, None),
            Memory::Bounce => (reads, None),
            Memory::Device(memory) => (writes | reads, Some(&*memory)),
        };
        match region {
            Some(region) => Ok(region),
            // SAFETY: guaranteed by this function's caller, and by that of `add`.
            None => Ok(region.insert(unsafe { domain.register(range.clone(), device, access, endpoint)? })),
        }
    }

    pub fn deregister(&mut self) {
        self.entries.iter_mut().for_each(|entry| entry.region = None);
    }
}
