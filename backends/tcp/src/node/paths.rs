//! The ways to a peer: spreading data connections over them, and leaving one that has failed.
//!
//! A path is one of the peer's addresses. The host's routes choose the interface that leads there.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use oxccl_os::net::WireAddress;
use oxccl_os::process::lock;
use rustix::io::Errno;

use super::State;
use super::dial::Purpose;
use crate::connection::Connection;
use crate::control::Kind;
use crate::data::MAX_FLOWS;

/// How often the connections of a session with several paths are checked.
const CHECK: Duration = Duration::from_millis(500);

struct Path {
    address: SocketAddr,
    /// The last dial has failed.
    is_unreachable: bool,
    /// Since when it is known not to work while another does.
    failed_at: Option<Instant>,
    /// Since when some connection on it has had no answer.
    silent_since: Option<Instant>,
}

impl Path {
    fn new(address: SocketAddr) -> Self {
        Self { address, is_unreachable: false, failed_at: None, silent_since: None }
    }

    fn works(&self) -> bool {
        !self.is_unreachable && self.failed_at.is_none()
    }
}

/// What the node that dials knows of the peer's data listeners.
pub(super) struct Paths {
    /// The first is the one that the peer was found at.
    all: Vec<Path>,
    /// The most data connections that either node has wanted.
    pub width: usize,
    /// Counts dials, which take turns on the paths.
    turn: usize,
    checked_at: Instant,
}

impl Paths {
    pub fn new(first: SocketAddr) -> Self {
        Self { all: vec![Path::new(first)], width: 1, turn: 0, checked_at: Instant::now() }
    }

    /// The path for a session's first data connection.
    pub fn first(&self) -> SocketAddr {
        self.all.iter().find(|path| path.works()).unwrap_or(&self.all[0]).address
    }

    /// If the dial has failed and another path works, returns the width to make up there.
    pub fn note_dial(&mut self, address: SocketAddr, has_succeeded: bool) -> Option<usize> {
        let path = self.get(address.ip())?;
        (path.is_unreachable, path.failed_at) = (!has_succeeded, path.failed_at.filter(|_| !has_succeeded));
        (!has_succeeded && self.all.iter().any(Path::works)).then_some(self.width)
    }

    fn get(&mut self, ip: IpAddr) -> Option<&mut Path> {
        self.all.iter_mut().find(|path| path.address.ip() == ip)
    }

    /// The next path other than `avoided`, and one that works if there is any.
    pub fn next(&mut self, avoided: Option<IpAddr>) -> SocketAddr {
        let mut paths: Vec<_> = self.all.iter().filter(|path| Some(path.address.ip()) != avoided).collect();
        let works = |path: &&Path| path.works();
        if paths.iter().any(works) {
            paths.retain(works);
        }
        self.turn += 1;
        paths[self.turn % paths.len()].address
    }
}

impl State {
    pub(super) fn learn_paths(&mut self, id: u64, body: &[u8]) {
        let session = self.sessions.get_mut(id).filter(|session| session.can_fail_over);
        let Some(paths) = session.and_then(|session| session.paths.as_mut()) else { return };
        let Ok(addresses) = bytemuck::try_cast_slice::<_, WireAddress>(body) else { return };
        for address in addresses.iter().take(MAX_FLOWS).map(|&address| SocketAddr::from(address)) {
            if paths.all.len() < MAX_FLOWS
                && paths.get(address.ip()).is_none()
                && !self.options.other_ips.contains(&address.ip())
            {
                paths.all.push(Path::new(address));
                self.poller.tick_in(CHECK);
            }
        }
    }

    /// Starts to move the connections whose path has stopped answering. Each stays where it is until its new socket works.
    pub(super) fn check_paths(&mut self, id: u64) {
        let Some(session) = self.sessions.get_mut(id).filter(|session| session.is_usable()) else { return };
        let Some(paths) = session.paths.as_mut().filter(|paths| paths.all.len() > 1) else { return };
        if let Some(left) = CHECK.checked_sub(paths.checked_at.elapsed()) {
            return self.poller.tick_in(left);
        }
        paths.checked_at = Instant::now();
        self.poller.tick_in(CHECK);
        let control = session.control.with_connection(|connection| connection.wire.path()).flatten();
        let connections: Vec<_> = lock(&session.data).paths().chain(control.map(|path| (0, path))).collect();
        let (name, mut moves) = (session.name, Vec::new());
        for path in &mut paths.all {
            let is_silent = connections.iter().any(|&(_, state)| state == (path.address.ip(), true));
            path.silent_since = is_silent.then(|| path.silent_since.unwrap_or_else(Instant::now));
        }
        for &(serial, (ip, _)) in &connections {
            let Some(since) = paths.get(ip).and_then(|path| path.failed_at.or(path.silent_since)) else {
                continue;
            };
            if since.elapsed() > self.options.host_timeout {
                session.control.send(Kind::Retire, 0, Errno::TIMEDOUT.raw_os_error() as u64, &[]);
                return self.time_out(id);
            }
            let is_moving = self
                .dials
                .iter()
                .any(|(_, dial)| { dial.hello.session } == name && dial.hello.replaces == serial + 1);
            if !is_moving {
                moves.push((serial, paths.next(Some(ip))));
            }
        }
        moves.retain(|&(serial, _)| session.can_move(serial));
        moves
            .into_iter()
            .for_each(|(serial, address)| self.dial_data(id, address, Purpose::Replaces(serial)));
    }

    /// The peer has moved its end of the connection with this serial to `new`.
    pub(super) fn finish_move(&mut self, id: u64, serial: u32, new: Connection) {
        let Some(session) = self.sessions.get_mut(id) else { return };
        let from = match serial {
            0 => session.control.with_connection(|connection| connection.wire.path()).flatten(),
            _ => lock(&session.data).paths().find(|&(known, _)| known == serial).map(|(_, path)| path),
        };
        let to = new.wire.path();
        session.move_to(serial, new);
        if let (Some((from, _)), Some((to, _)), Some(paths)) = (from, to, &mut session.paths)
            && let Some(path) = paths.get(from).filter(|path| path.failed_at.is_none())
        {
            path.failed_at = Some(Instant::now());
            self.warn(id, &|rank| {
                format!("rank {rank} has stopped answering at {from}, so its connections move to {to}")
            });
        }
    }

    /// Ends a session of which a data connection has been cut off, and could not move.
    pub(super) fn time_out(&mut self, id: u64) {
        self.sessions.get_mut(id).into_iter().for_each(|session| lock(&session.data).time_out());
        self.settle_stripes(id, None, false);
        self.retire(id, Errno::TIMEDOUT);
    }
}
