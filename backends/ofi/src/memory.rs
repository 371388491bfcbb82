//! Registration of local memory, for providers that demand it.
//!
//! Nothing is cached by address, since allocators reuse addresses: a registration ends with its transfer,
//! unless the caller has promised to keep the memory.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr::null_mut;

use oxccl_backend::Result;

use crate::domain::{Domain, Port};
use crate::object::Object;
use crate::sys;

/// Registered memory.
pub struct Region(Object<sys::fid_mr>);

impl Region {
    pub fn descriptor(&self) -> *mut c_void {
        // SAFETY: the region is open.
        unsafe { (*self.0.get()).mem_desc }
    }
}

/// Registers memory, and owns the persistent registrations.
#[derive(Default)]
pub struct Registry {
    last_key: u32,
    /// Each with the index of its port, and its addresses.
    persistent: Vec<(usize, Range<usize>, Region)>,
}

impl Registry {
    /// # Safety
    /// The memory, `domain` and `port` outlive the region's use, and `domain` outlives the region.
    pub unsafe fn register(
        &mut self,
        domain: &Domain,
        port: &Port,
        range: Range<*mut u8>,
        access: u64,
    ) -> Result<Region> {
        let (parent, bytes) = (domain.handle.get(), range.end.addr() - range.start.addr());
        let register = |out| {
            loop {
                // Without FI_MR_PROV_KEY, live keys must differ, and some providers take only 32 bits.
                self.last_key = self.last_key.wrapping_add(1);
                let (start, key) = (range.start.cast(), self.last_key.into());
                // SAFETY: guaranteed by the caller.
                let status = unsafe {
                    ((*(*parent).mr).reg)(parent.cast(), start, bytes, access, 0, key, 0, out, null_mut())
                };
                if status != -sys::FI_ENOKEY || domain.mr_mode & sys::FI_MR_PROV_KEY != 0 {
                    return status;
                }
            }
        };
        // SAFETY: guaranteed by the caller.
        let region = unsafe { Object::open("register memory (see `ulimit -l`)", register)? };
        if domain.mr_mode & sys::FI_MR_ENDPOINT != 0 {
            region.bind("bind memory to an endpoint", &port.endpoint, 0)?;
            region.enable("enable registered memory")?;
        }
        Ok(Region(region))
    }

    /// Registers memory with every port, until [`Registry::forget`] or [`Registry::clear`].
    ///
    /// # Safety
    /// As for [`Registry::register`].
    pub unsafe fn keep(&mut self, domain: &Domain, ports: &[Port], range: Range<*mut u8>) -> Result<()> {
        for (index, port) in ports.iter().enumerate() {
            // SAFETY: guaranteed by the caller.
            let region = unsafe { self.register(domain, port, range.clone(), sys::FI_SEND | sys::FI_RECV)? };
            self.persistent.push((index, range.start.addr()..range.end.addr(), region));
        }
        Ok(())
    }

    /// A persistent region that covers all of `range`.
    pub fn find(&self, port: usize, range: &Range<*mut u8>) -> Option<&Region> {
        let covers = |kept: &Range<usize>| kept.start <= range.start.addr() && range.end.addr() <= kept.end;
        self.persistent
            .iter()
            .find(|(index, kept, _)| *index == port && covers(kept))
            .map(|(.., region)| region)
    }

    /// Undoes one [`Registry::keep`] of these addresses with a single port.
    pub fn forget(&mut self, range: Range<usize>) {
        if let Some(index) = self.persistent.iter().position(|(_, kept, _)| *kept == range) {
            self.persistent.swap_remove(index);
        }
    }

    pub fn clear(&mut self) {
        self.persistent.clear();
    }
}
