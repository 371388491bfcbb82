//! The name under which the ranks of a new communicator meet.

mod addresses;
mod secret;

use std::fmt;
use std::str::FromStr;

use oxccl_backend::{Error, Result, error};
use sha2::{Digest, Sha256};

use crate::Settings;
use crate::bootstrap::rendezvous::Rendezvous;

pub(crate) use addresses::Addresses;
pub(crate) use secret::{encryption_needs_secret, needs_secret};

const PREFIX: &str = "oxccl";
const FORMAT: &str = "1";
const LOCAL: &str = "local";

/// Longer text is refused unread. It leaves room for white space round an id.
const MAX_TEXT: usize = 4096;

/// What ranks need to find each other. One process makes it, and gives it to all by any means.
///
/// It holds a random secret, and only its holders can join. If `OXCCL_SECRET` is set, they need that too.
/// It prints as under 128 bytes of ASCII.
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
    /// Each rank has worked it out from a launcher's variables, so its secret is none.
    pub(crate) is_guessable: bool,
    pub(crate) root_location: RootLocation,
}

/// How ranks on other hosts find rank 0.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum RootLocation {
    /// They cannot.
    Local,
    /// They ask the process that made the id.
    AskMaker(Addresses),
    /// It listens here.
    At { host: String, port: u16 },
}

impl UniqueId {
    /// A fresh id, for ranks on any hosts.
    ///
    /// Ranks on different hosts find each other through this process, which need not be a rank but must
    /// live until they have met. It listens on one TCP port (see `OXCCL_IFACE` and `OXCCL_PORTS`) until
    /// each of its ids has served one start-up, or has lain unused for an hour or for `OXCCL_TIMEOUT`,
    /// whichever is longer. Ranks that are all on one host need none of this, and can use an id again.
    pub fn new() -> Result<Self> {
        Self::new_with(&Settings::for_ids()?)
    }

    /// Like [`new`](Self::new), with the interfaces, ports and timeout of these settings.
    pub fn new_with(settings: &Settings) -> Result<Self> {
        Rendezvous::announce(Self::local()?, settings)
    }

    /// A fresh id for ranks that are all on one host. It opens no port.
    pub fn local() -> Result<Self> {
        Ok(Self {
            name: oxccl_os::random()?,
            secret: oxccl_os::random()?,
            is_guessable: false,
            root_location: RootLocation::Local,
        })
    }

    /// The id of a job whose rank 0 listens on `port` of `host`, a name or an address. Each rank makes
    /// its own, and they may spell the host differently. Its text does not parse.
    pub(crate) fn at(host: &str, port: u16, secret: &[u8]) -> Result<Self> {
        let mut host = host.trim().trim_matches(['[', ']']).to_owned();
        // The name of an interface, after a link-local address, keeps its case.
        let zone = host.find('%').unwrap_or(host.len());
        host[..zone].make_ascii_lowercase();
        if !(1..=255).contains(&host.len()) || !host.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(error!(InvalidArgument, "rank 0's host must be a name or an IP address"));
        }
        if port == 0 {
            return Err(error!(InvalidArgument, "rank 0's port must be from 1 to 65535"));
        }
        let digest = |purpose: &str, input: &[u8]| -> u128 {
            let hash = Sha256::new_with_prefix(purpose).chain_update(port.to_le_bytes()).chain_update(input);
            bytemuck::pod_read_unaligned(&hash.finalize()[..16])
        };
        // The host is in the name, or a rank could meet another job's rank 0 that shares its machine.
        let (name, secret) = (digest("oxccl name", host.as_bytes()) as u64, digest("oxccl secret", secret));
        Ok(Self { name, secret, is_guessable: false, root_location: RootLocation::At { host, port } })
    }
}

impl fmt::Display for UniqueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{PREFIX}{FORMAT}-{:016x}-{:032x}-", self.name, self.secret)?;
        match &self.root_location {
            RootLocation::Local => f.write_str(LOCAL),
            RootLocation::AskMaker(addresses) => addresses.fmt(f),
            RootLocation::At { host, port } => write!(f, "{host}:{port}"),
        }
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
        if text.len() > MAX_TEXT {
            return Err(error!(InvalidArgument, "an oxccl id has under 128 bytes, not {}", text.len()));
        }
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
        let (name, secret) = (hex(fields.next(), 16)? as u64, hex(fields.next(), 32)?);
        let root_location = match fields.next() {
            Some(LOCAL) => RootLocation::Local,
            field => RootLocation::AskMaker(field.and_then(Addresses::from_text).ok_or_else(malformed)?),
        };
        fields
            .next()
            .map_or(Ok(Self { name, secret, is_guessable: false, root_location }), |_| Err(malformed()))
    }
}
