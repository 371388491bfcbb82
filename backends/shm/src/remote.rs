//! Cross-memory attach: reading a peer's ordinary memory in one copy, with `process_vm_readv`. Containers
//! often forbid it.

use std::io;
use std::sync::OnceLock;

use bytemuck::{Pod, Zeroable};

use oxccl_os::process::PerProcess;

static TOKEN: PerProcess<OnceLock<u64>> = PerProcess::new();

/// A process id, and a random token in that process's memory to verify it: in another PID namespace, the same
/// id is another process.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Process {
    id: u64,
    address: usize,
    token: u64,
}

impl Process {
    /// The calling process.
    pub fn own() -> Self {
        let token = TOKEN.get().get_or_init(|| oxccl_os::random().unwrap_or_default());
        Self {
            id: std::process::id().into(),
            address: std::ptr::from_ref(token).expose_provenance(),
            token: *token,
        }
    }

    /// Whether [`read`](Self::read) works on it.
    pub fn is_readable(&self) -> bool {
        let mut seen = 0u64;
        // SAFETY: the destination is those eight bytes.
        let outcome = unsafe { self.read(self.address, (&raw mut seen).cast(), size_of::<u64>()) };
        outcome.is_ok() && seen == self.token && seen != 0
    }

    /// Copies `bytes` from `source` in that process.
    ///
    /// # Safety
    /// `destination` may be written for `bytes`.
    pub unsafe fn read(&self, source: usize, destination: *mut u8, bytes: usize) -> io::Result<()> {
        let local = libc::iovec { iov_base: destination.cast(), iov_len: bytes };
        let remote = libc::iovec { iov_base: std::ptr::without_provenance_mut(source), iov_len: bytes };
        // SAFETY: the kernel checks the source, and the caller guarantees the destination.
        match unsafe { libc::process_vm_readv(self.id as libc::pid_t, &local, 1, &remote, 1, 0) } {
            -1 => Err(io::Error::last_os_error()),
            read if read as usize == bytes => Ok(()),
            _ => Err(io::Error::from_raw_os_error(libc::EFAULT)),
        }
    }
}
