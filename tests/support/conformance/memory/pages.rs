//! Pages straight from the kernel.

use std::ptr;

use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

/// A private mapping, which takes memory only where it is written.
pub struct Pages {
    address: *mut u8,
    bytes: usize,
}

// SAFETY: it owns the mapping.
unsafe impl Send for Pages {}
// SAFETY: it only hands out the address.
unsafe impl Sync for Pages {}

impl Pages {
    pub fn new(bytes: usize) -> Self {
        let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::NORESERVE);
        // SAFETY: the kernel chooses the address.
        let address = unsafe { mm::mmap_anonymous(ptr::null_mut(), bytes, access, flags) }.unwrap();
        // SAFETY: it is advice. A huge page would have to be zeroed for each small buffer.
        let _ = unsafe { mm::madvise(address, bytes, mm::Advice::LinuxNoHugepage) };
        Self { address: address.cast(), bytes }
    }

    pub fn address(&self) -> *mut u8 {
        self.address
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing borrows it.
        unsafe { mm::munmap(self.address.cast(), self.bytes) }.unwrap();
    }
}

/// The bytes in a page.
pub fn size() -> usize {
    rustix::param::page_size()
}

/// Makes any access to the pages fault.
///
/// # Safety
/// They are the caller's, and nothing borrows them.
pub unsafe fn forbid(address: *mut u8, bytes: usize) {
    // SAFETY: by this function's own condition.
    unsafe { mm::mprotect(address.cast(), bytes, MprotectFlags::empty()) }.unwrap();
}
