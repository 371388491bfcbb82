//! What ranks must agree on about a call, in a form that they can compare and print.

use std::fmt;

use oxccl_backend::{Compression, DataType, ReduceOp, mix};

use super::{ANY_RANK, Call};
use crate::plan::Kind;

const _: () = assert!(ReduceOp::ALL.len() <= 16, "a signature has 4 bits for the op");

/// Whose collective it is, so that the library's own never pair with a user's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Purpose {
    User = 1,
    Split,
    RegisterWindow,
    /// The last step in registering a window that some rank's peers can read in place.
    OpenWindow,
    /// A tagged send or receive of the application.
    Tagged,
    /// The first step in creating a device communicator.
    DeviceComm,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Signature {
    /// Purpose, kind, whether uneven, type and operation in a byte each, then the root. 0 if refused. The last byte, and the
    /// rest of the third, have [`Call::recorded`]. The operation's upper half has [`Call::compression`].
    shape: u64,
    /// The count, or a digest of the counts that all ranks know.
    count: u64,
}

impl Signature {
    /// Any call whose arguments were refused.
    pub const REFUSED: Self = Self { shape: 0, count: 0 };
    pub const MAX_RECORDED: u16 = u16::MAX >> 1;

    #[inline(always)]
    pub fn of(call: &Call) -> Self {
        let count = match call.counts() {
            _ if !call.uneven => call.count as u64,
            _ if call.has_private_counts() => 0,
            (sent, received) => {
                sent.iter().chain(received).fold(0, |digest, &count| mix(digest, count as u64))
            }
        };
        let [uneven, recorded] = (call.recorded << 1 | u16::from(call.uneven)).to_le_bytes();
        let op = call.op as u8 | call.compression.map_or(0, |compression| compression as u8) << 4;
        let rest = u64::from_le_bytes([0, 0, uneven, 0, op, 0, 0, recorded]);
        Self { shape: Self::of_transfer(call).shape | rest, count }
    }

    /// The same in fewer instructions, for a send or a receive that is in no graph.
    #[inline(always)]
    pub fn of_transfer(call: &Call) -> Self {
        let [low, high] = (call.peer as u16).to_le_bytes();
        let shape = [call.purpose as u8, call.kind as u8, 0, call.data_type as u8, 0, low, high, 0];
        Self { shape: u64::from_le_bytes(shape), count: call.count as u64 }
    }

    /// The digest of all calls up to this one, given that of those before it.
    #[inline(always)]
    pub fn after(self, history: u64) -> u64 {
        mix(mix(history, self.shape), self.count)
    }

    #[inline(always)]
    pub fn entry(self, history: u64) -> [u64; 3] {
        [history, self.shape, self.count]
    }

    pub fn has_root(self) -> bool {
        self.kind().is_some_and(Kind::has_root)
    }

    /// Whether no rank can finish it before all have started.
    pub fn is_meeting(self) -> bool {
        self != Self::REFUSED
            && !self.is_uneven()
            && self.kind().is_some_and(|kind| kind.is_collective() && !kind.has_root())
    }

    /// The name of its kind, if each rank knows only its own counts.
    pub fn name_if_counts_are_private(self) -> Option<&'static str> {
        self.kind().filter(|_| self.is_uneven() && self.count == 0).map(Kind::name)
    }

    fn is_uneven(self) -> bool {
        self.shape.to_le_bytes()[2] & 1 == 1
    }

    fn kind(self) -> Option<Kind> {
        Kind::from_code(self.shape.to_le_bytes()[1])
    }

    /// The history and the signature in a journal's entry.
    pub fn from_entry([history, shape, count]: [u64; 3]) -> (u64, Self) {
        (history, Self { shape, count })
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [purpose, _, uneven, data_type, op, low, high, recorded] = self.shape.to_le_bytes();
        let is_tagged = purpose == Purpose::Tagged as u8;
        let (op, compression) = (op & 0xf, Compression::ALL.iter().find(|&&known| known as u8 == op >> 4));
        let known = (self.kind(), DataType::ALL.get(data_type as usize), ReduceOp::ALL.get(op as usize));
        let (kind, data_type, op) = match known {
            _ if purpose == Purpose::DeviceComm as u8 => return f.write_str("a device communicator"),
            _ if purpose == Purpose::Split as u8 => return f.write_str("split"),
            _ if purpose == Purpose::RegisterWindow as u8 || purpose == Purpose::OpenWindow as u8 => {
                return f.write_str("register_window");
            }
            (Some(kind), Some(data_type), Some(op)) if purpose == Purpose::User as u8 || is_tagged => {
                (kind, data_type, op)
            }
            _ => return f.write_str("a call with an invalid argument"),
        };
        if let number @ 1.. = u16::from_le_bytes([uneven, recorded]) >> 1 {
            write!(f, "recorded call {number}, ")?;
        }
        write!(f, "{}{}", kind.name(), if is_tagged { "_tagged" } else { "" })?;
        match (kind, uneven & 1, self.count) {
            (Kind::Barrier, ..) => return Ok(()),
            (_, 0, count) => write!(f, "(count={count}, type={data_type}")?,
            (_, _, 0) => write!(f, "_v(type={data_type}")?,
            (_, _, digest) => write!(f, "_v(hash of counts={:08x}, type={data_type}", digest as u32)?,
        }
        if kind.reduces() {
            write!(f, ", op={op}")?;
        }
        if let Some(compression) = compression {
            write!(f, ", compression={compression}")?;
        }
        let peer = u16::from_le_bytes([low, high]);
        match kind {
            Kind::Send => write!(f, ", to={peer}")?,
            Kind::Recv if peer == ANY_RANK as u16 => f.write_str(", from=any")?,
            Kind::Recv => write!(f, ", from={peer}")?,
            _ if kind.has_root() => write!(f, ", root={peer}")?,
            _ => {}
        }
        f.write_str(")")
    }
}
