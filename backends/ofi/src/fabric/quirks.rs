//! Where providers differ in ways that their attributes do not tell.

use super::library::Info;

/// What the transport does differently for one provider.
#[derive(Clone, Copy, Debug)]
pub struct Quirks {
    /// The provider's connections are the kernel's sockets. A finished send may still lie in one, memory needs no
    /// pinning, and `fi_shutdown` would wait for the peer.
    pub is_tcp: bool,
    /// Peers read a sender's memory themselves, even after it has closed its endpoint. So the provider gets none of
    /// the caller's memory.
    pub peers_read_memory: bool,
    /// `fi_writedata` fails, whatever the attributes say.
    pub refuses_signals: bool,
}

impl Quirks {
    pub fn of(info: &Info) -> Self {
        Self {
            is_tcp: info.is_connected && info.provider == "tcp",
            peers_read_memory: matches!(&*info.provider, "shm" | "sm2"),
            refuses_signals: info.provider == "cxi" && !is_switched_on("FI_CXI_ENABLE_WRITEDATA"),
        }
    }

    /// The most data in one message. With sockets, copies cost less than a rendezvous up to a greater length.
    pub fn segment_bytes(self) -> usize {
        if self.is_tcp { 128 << 10 } else { 32 << 10 }
    }

    /// A NIC drops a message that finds no receive, and sends it again much later. A socket just keeps it.
    pub fn receive_slabs(self) -> usize {
        if self.is_tcp { 1 } else { 6 }
    }
}

/// Whether one of libfabric's boolean variables is set, and true.
pub fn is_switched_on(name: &str) -> bool {
    std::env::var(name)
        .is_ok_and(|value| !["0", "no", "false", "off"].contains(&&*value.to_ascii_lowercase()))
}
