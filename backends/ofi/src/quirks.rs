//! Where providers differ in ways that their attributes do not tell.

use std::borrow::Cow;
use std::process;

use oxccl_backend::transport::Stream;

/// What the transport does differently for one provider. The default is safe for an unknown one.
#[derive(Clone, Copy, Debug, Default)]
pub struct Quirks {
    /// The completion queue's descriptor wakes a sleeper for everything that needs a poll.
    pub wakes: bool,
    /// A peer need not be in the address vector until something is sent to it.
    pub allows_lazy_insert: bool,
    /// Messages that wait for their receives can block an endpoint, so each stream gets its own.
    pub endpoint_per_stream: bool,
    /// The provider gets only bounce buffers, and each receive has room for any message.
    pub copies_everything: bool,
    /// Endpoints in one process point into each other's memory, so none may close while another is in use.
    pub shares_mappings: bool,
    /// A full queue is reported as a lack of memory.
    pub full_is_enomem: bool,
    /// Without `FI_MR_VIRT_ADDR`, a long message is taken from the start of its region, wherever it lies.
    pub ignores_offsets: bool,
    /// An error that belongs to no transfer is harmless.
    pub reports_spurious_errors: bool,
}

impl Quirks {
    pub fn of(provider: &str) -> Self {
        // ofi_rxm (1.17 to 2.6) puts a zero in place of the offset in its rendezvous header.
        let plain = Self { ignores_offsets: provider.ends_with(";ofi_rxm"), ..Self::default() };
        match provider {
            // tcp (1.18 to 2.6; "net" in 1.17) stops reading a connection at the 65th message that has no
            // receive, and at the first if the sender is not in the address vector.
            "tcp" | "net" => Self { wakes: true, endpoint_per_stream: true, ..plain },
            // ofi_rxm (1.17 to 2.6) accepts connections from peers that it has not been told of.
            "tcp;ofi_rxm" => Self { wakes: true, allows_lazy_insert: true, ..plain },
            "verbs;ofi_rxm" => Self { allows_lazy_insert: true, ..plain },
            // shm (1.17 to 2.6) has one command queue an endpoint. Its receivers fetch large messages with
            // `process_vm_readv`, which a sender cannot revoke, and loop forever on one that is too long.
            // In 1.17 it refuses a receive with `-FI_ENOMEM` while early messages fill its queue.
            "shm" => Self {
                endpoint_per_stream: true,
                copies_everything: true,
                shares_mappings: true,
                full_is_enomem: true,
                ..plain
            },
            // sockets (1.17) reports a peer that closes half-way through a message that nobody has asked for.
            "sockets" => Self { reports_spurious_errors: true, ..plain },
            _ => plain,
        }
    }

    pub fn endpoints(self) -> usize {
        if self.endpoint_per_stream { Stream::COUNT } else { 1 }
    }
}

/// The name to put in an address vector.
///
/// shm (2.6) skips half of its set-up for a name that it knows to be of this process, and crashes at the first
/// large reply. With a slash in front it does not know the name, and still opens the same file.
pub fn name_to_insert(name: &[u8]) -> Cow<'_, [u8]> {
    match name.strip_prefix(b"fi_shm://") {
        Some(file) if file.starts_with(format!("{}:", process::id()).as_bytes()) => {
            [b"fi_shm:///", file].concat().into()
        }
        _ => name.into(),
    }
}
