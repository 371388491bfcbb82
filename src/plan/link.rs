//! What moving data costs on each kind of link. Times are in nanoseconds, and speeds in bytes a nanosecond.

/// The costs by which algorithms are chosen. They need only be right in proportion.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Link {
    /// From when a message is sent until it arrives.
    pub(super) latency: f64,
    /// What each end spends on a message, however short.
    pub(super) overhead: f64,
    /// How fast one rank can send, or receive.
    pub(super) rank_speed: f64,
    /// How fast all the ranks of a host together can.
    pub(super) host_speed: f64,
    /// How many chunks are under way at a time, each with its workspace and its group of transfers.
    pub(super) depth: usize,
}

impl Link {
    pub const MAX_DEPTH: usize = 16;

    /// The kernel copies each byte, so one rank cannot fill a fast NIC.
    pub const SOCKETS: Self =
        Self { latency: 10_000.0, overhead: 3_000.0, rank_speed: 4.0, host_speed: 6.0, depth: 4 };

    /// Sockets other than loopback. Several MiB must be on their way, to fill many connections or a link with delay.
    /// Over loopback they would only fall out of the cache.
    pub const ETHERNET: Self = Self { depth: Self::MAX_DEPTH, ..Self::SOCKETS };

    /// InfiniBand and its like, whose NICs move the data.
    #[allow(dead_code, reason = "a build may have no such network")]
    pub const RDMA: Self =
        Self { latency: 1_500.0, overhead: 300.0, rank_speed: 50.0, host_speed: 25.0, depth: 4 };

    /// Its speed is that of any copy or reduction.
    pub(super) const SHARED_MEMORY: Self =
        Self { latency: 400.0, overhead: 20.0, rank_speed: 10.0, host_speed: f64::INFINITY, depth: 0 };

    /// The time that one end spends on `messages` that hold `bytes` in all.
    pub(super) fn cpu(&self, messages: usize, bytes: usize) -> f64 {
        messages as f64 * self.overhead + bytes as f64 / self.rank_speed
    }

    /// The time for which they occupy their host's link. A short message costs a NIC about as much as a full packet.
    pub(super) fn wire(&self, messages: usize, bytes: usize) -> f64 {
        (messages as f64 * 1500.0).max(bytes as f64) / self.host_speed
    }
}

/// The time for so many copies or reductions, which read `bytes` in all.
pub(super) fn memory(steps: usize, bytes: usize) -> f64 {
    Link::SHARED_MEMORY.cpu(steps, bytes)
}
