//! A session's data connections beyond the first.
//!
//! The session can do without them, so a dial may be given up at any point. The node that accepts therefore keeps a new
//! stripe aside, until the one that dials has said over the control connection whether it has it too.

use std::net::SocketAddr;
use std::os::fd::AsFd;

use oxccl_os::process::lock;
use rustix::io::Result;
use rustix::process::{Resource, getrlimit};

use super::State;
use super::dial::Purpose;
use crate::connection::Connection;
use crate::control::Kind;
use crate::data::MAX_FLOWS;

/// Stripes may take this fraction of the process's descriptors.
const DESCRIPTOR_SHARE: u64 = 8;

impl State {
    /// Whether the session may have another stripe.
    pub(super) fn has_room_for_stripe(&mut self, id: u64) -> bool {
        let allowed = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / DESCRIPTOR_SHARE;
        let used: usize = self.sessions.iter().map(|(_, session)| session.stripes).sum();
        (used as u64) < allowed
            && self.sessions.get_mut(id).is_some_and(|session| session.stripes + 1 < MAX_FLOWS)
    }

    /// Brings the session's data connections up to `width`, or asks the peer to.
    pub(super) fn widen(&mut self, id: u64, width: usize) {
        while self.has_room_for_stripe(id) {
            let Some(session) = self.sessions.get_mut(id).filter(|session| session.is_usable()) else {
                return;
            };
            let Some(paths) = &mut session.paths else {
                session.control.send(Kind::Widen, 0, width as u64, &[]);
                return;
            };
            if !lock(&session.data).is_connected() || session.stripes + 1 >= width {
                return;
            }
            paths.width = paths.width.max(width);
            let address = paths.next(None);
            session.stripes += 1;
            self.dial_data(id, address, Purpose::Stripe);
        }
    }

    pub(super) fn finish_stripe_dial(
        &mut self,
        id: u64,
        serial: u32,
        address: SocketAddr,
        outcome: Result<Connection>,
    ) {
        let Some(session) = self.sessions.get_mut(id) else { return };
        let width = session.paths.as_mut().and_then(|paths| paths.note_dial(address, outcome.is_ok()));
        let connection = outcome.ok().filter(|_| session.is_usable());
        session.control.send(
            if connection.is_some() { Kind::Adopt } else { Kind::Discard },
            0,
            serial.into(),
            &[],
        );
        match connection {
            Some(connection) => lock(&session.data).add_connection(connection, serial, session.can_fail_over),
            None => session.stripes -= 1,
        }
        width.into_iter().for_each(|width| self.widen(id, width));
    }

    /// The peer may send on it as soon as it has the reply, so until it is settled no receive fails for want of data.
    pub(super) fn accept_stripe(&mut self, id: u64, serial: u32, connection: Connection) {
        let Some(session) = self.sessions.get_mut(id) else { return };
        self.poller.unwatch(connection.as_fd());
        lock(&session.data).start_dial();
        session.unsettled.push((serial, connection));
        session.stripes += 1;
    }

    /// Uses or drops the stripes that have been kept aside: the one with this serial, or all.
    pub(super) fn settle_stripes(&mut self, id: u64, serial: Option<u32>, adopts: bool) {
        let Some(session) = self.sessions.get_mut(id) else { return };
        // A hello that has been given up may still be on its way.
        session.serials.extend(serial.filter(|serial| !session.serials.contains(serial)));
        let is_meant = |(known, _): &mut (u32, _)| serial.is_none_or(|serial| serial == *known);
        for (serial, connection) in session.unsettled.extract_if(.., is_meant) {
            let mut data = lock(&session.data);
            if adopts {
                data.add_connection(connection, serial, session.can_fail_over);
            } else {
                session.stripes -= 1;
            }
            data.finish_dial();
        }
    }
}
