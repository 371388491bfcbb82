//! The kernel's measurements of a TCP connection.

use std::os::fd::{AsRawFd, BorrowedFd};

use bytemuck::{Pod, Zeroable};

/// The front of `struct tcp_info`, which the C libraries declare only in part. Fields that an old kernel lacks are all ones.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Statistics {
    _before_window: [u32; 57],
    send_window: u32,
}

impl Statistics {
    pub(super) fn of(socket: BorrowedFd<'_>) -> Self {
        let (mut statistics, mut bytes) = (Self::zeroed(), size_of::<Self>() as libc::socklen_t);
        let place = bytemuck::bytes_of_mut(&mut statistics);
        place.fill(u8::MAX);
        // SAFETY: the kernel writes no more than `bytes`, and any bytes are a value of this type.
        unsafe {
            libc::getsockopt(
                socket.as_raw_fd(),
                libc::IPPROTO_TCP,
                libc::TCP_INFO,
                place.as_mut_ptr().cast(),
                &mut bytes,
            )
        };
        statistics
    }

    /// Whether the peer's host has said that it has no room for more.
    pub fn is_window_closed(&self) -> bool {
        self.send_window == 0
    }
}
