//! The name under which the ranks of a new communicator meet.

use std::fmt;
use std::str::FromStr;

use oxccl_backend::{Error, Result, error};

const PREFIX: &str = "oxccl";
const FORMAT: &str = "1";

/// What ranks need to find each other. One process makes it, and gives it to all by any means.
///
/// It holds a random secret, and only its holders can join. It prints as under 128 bytes of ASCII.
///
/// ```
/// let id = oxccl::UniqueId::new()?;
/// assert_eq!(id.to_string().parse::<oxccl::UniqueId>()?, id);
/// # Ok::<(), oxccl::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct UniqueId {
    /// Any process on the host can see this, in the name of a socket.
    pub(crate) name: u64,
    pub(crate) secret: u128,
}

impl UniqueId {
    /// A fresh id.
    pub fn new() -> Result<Self> {
        Ok(Self { name: oxccl_shm::random()?, secret: oxccl_shm::random()? })
    }
}

impl fmt::Display for UniqueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{PREFIX}{FORMAT}-{:016x}-{:032x}", self.name, self.secret)
    }
}

/// Leaves the secret out.
impl fmt::Debug for UniqueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "UniqueId({:016x})", self.name)
    }
}

impl FromStr for UniqueId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let malformed = || error!(InvalidArgument, "this is not a whole oxccl id");
        let hex = |field: Option<&str>, digits| {
            let field =
                field.filter(|field| field.len() == digits && field.bytes().all(|b| b.is_ascii_hexdigit()));
            field.and_then(|field| u128::from_str_radix(field, 16).ok()).ok_or_else(malformed)
        };
        let mut fields = text.trim().strip_prefix(PREFIX).ok_or_else(malformed)?.split('-');
        match fields.next().map(|format| (format, format.parse::<u8>())) {
            Some((FORMAT, _)) => {}
            Some((_, Ok(other))) => {
                return Err(error!(
                    InvalidArgument,
                    "this id has format {other}, but this oxccl reads format {FORMAT}"
                ));
            }
            _ => return Err(malformed()),
        }
        let id = Self { name: hex(fields.next(), 16)? as u64, secret: hex(fields.next(), 32)? };
        fields.next().map_or(Ok(id), |_| Err(malformed()))
    }
}
