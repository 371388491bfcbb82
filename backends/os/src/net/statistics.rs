//! The kernel's measurements of a TCP connection.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

use bytemuck::{Pod, Zeroable};

/// The front of `struct tcp_info`, which the C libraries declare only in part. Fields that an old kernel lacks are all ones.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Statistics {
    _states: [u8; 2],
    retransmissions: u8,
    probes: u8,
    _before_round_trip: [u32; 36],
    least_round_trip: u32,
    _before_window: [u32; 19],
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

    /// How many retransmissions or probes in a row have had no answer.
    pub fn unanswered(&self) -> u8 {
        Some(self.retransmissions.max(self.probes)).filter(|&count| count != u8::MAX).unwrap_or(0)
    }

    /// The shortest that has been seen, or zero.
    pub fn round_trip(&self) -> Duration {
        Duration::from_micros(
            Some(self.least_round_trip).filter(|&time| time != u32::MAX).unwrap_or(0).into(),
        )
    }

    /// How many unacknowledged bytes the peer's host has room for.
    pub fn window(&self) -> usize {
        self.send_window as usize
    }

    /// Whether the peer's host has said that it has no room for more.
    pub fn is_window_closed(&self) -> bool {
        self.send_window == 0
    }
}
