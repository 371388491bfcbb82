//! Making communicators of some of a communicator's ranks.

use std::net::IpAddr;

use bytemuck::{Pod, Zeroable};
use oxccl_backend::transport::Key;
use oxccl_backend::{Result, error};

use crate::bootstrap::startup::{self, Exchange, MAX_RECORD};
use crate::config::deadline::Deadline;
use crate::config::settings::ENCRYPT;
use crate::plan::call::Purpose;
use crate::plan::sorted;
use crate::{Communicator, Settings};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct SplitRequest {
    color: i64,
    /// The key minus `i32::MIN`, so that it sorts as an unsigned number.
    key: u64,
    secret: Key,
}

impl Communicator {
    /// Makes a communicator of the ranks that give the same `color`, ordered by `key` and then by
    /// their rank here. This is a collective. A rank with no colour gets none.
    ///
    /// ```
    /// # let comm = oxccl::Communicator::from_env()?;
    /// let half = comm.split(Some(comm.rank() as u32 % 2), 0)?.expect("this rank gave a colour");
    /// assert_eq!(half.rank(), comm.rank() / 2);
    /// # Ok::<(), oxccl::Error>(())
    /// ```
    pub fn split(&self, color: Option<u32>, key: i32) -> Result<Option<Self>> {
        self.split_with(color, key, self.settings())
    }

    /// Like [`split`](Self::split), with these settings and not this communicator's. Each colour may
    /// have its own.
    pub fn split_with(&self, color: Option<u32>, key: i32, settings: &Settings) -> Result<Option<Self>> {
        let own = SplitRequest {
            color: color.map_or(-1, i64::from),
            key: key.abs_diff(i32::MIN).into(),
            secret: oxccl_os::random()?,
        };
        let requests = self.all_gather_values(Purpose::Split, own)?;
        let same_color = (0..self.size).filter(|&rank| requests[rank].color == own.color);
        let keyed = sorted(same_color.map(|rank| (requests[rank].key.into(), rank)));
        let members: Vec<_> = keyed.into_iter().map(|(_, rank)| rank).collect();
        let rank = members.iter().position(|&member| member == self.rank).expect("a rank has its own colour");

        let size = members.len();
        let mut exchange = ParentExchange { parent: self, key: requests[members[0]].secret, members };
        let deadline = Deadline::after(settings.timeout);
        let group = color.map(|_| startup::form(&mut exchange, rank, size, settings, deadline)).transpose();
        exchange.wait_for_other_colors()?;
        if settings.encrypts && !self.settings().encrypts && self.member.own_ip.is_some() && color.is_some() {
            return Err(error!(
                InvalidUsage,
                "a split sends its key over its parent, so {ENCRYPT} must be on for the parent too"
            ));
        }
        Ok(group?.map(|mut group| {
            // The parent's other ranks still compete for the same cores.
            group.crowded |= self.member.crowded;
            let child = Self::new(group, settings);
            child.member.shrink_state.inherit(&self.member.shrink_state);
            child
        }))
    }
}

/// The start-up exchange of one colour. It runs as all-gathers on the parent, so all of the parent's ranks
/// take part.
struct ParentExchange<'a> {
    parent: &'a Communicator,
    members: Vec<usize>,
    key: Key,
}

/// One rank's part of an exchange. Colours may be at different stages of start-up, so all records have one
/// size.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Record {
    is_busy: u64,
    bytes: [u8; MAX_RECORD],
}

impl ParentExchange<'_> {
    fn wait_for_other_colors(&self) -> Result<()> {
        while self
            .parent
            .all_gather_values(Purpose::Split, Record::zeroed())?
            .iter()
            .any(|record| record.is_busy != 0)
        {}
        Ok(())
    }
}

impl Exchange for ParentExchange<'_> {
    fn all_gather(&mut self, own: &[u8]) -> Result<Vec<u8>> {
        let mut record = Record { is_busy: 1, ..Record::zeroed() };
        record.bytes[..own.len()].copy_from_slice(own);
        let records = self.parent.all_gather_values(Purpose::Split, record)?;
        Ok(self.members.iter().flat_map(|&member| &records[member].bytes[..own.len()]).copied().collect())
    }

    fn check(&self) -> Result<()> {
        self.parent.status()
    }

    fn key(&self) -> Key {
        self.key
    }

    fn own_ip(&self) -> IpAddr {
        self.parent.member.own_ip.unwrap_or_else(oxccl_os::net::loopback)
    }
}
