//! Making the standing links, at start-up.

use std::io;
use std::time::Duration;

use oxccl_backend::{Result, error};
use oxccl_os::net::{self, Socket};
use rustix::event::{PollFd, PollFlags, poll};

use super::board::{Board, lower_neighbours};
use super::link::Role;
use crate::config::deadline::Deadline;

/// While a connection is being made, this often it asks whether to keep waiting.
const DIALLING_PAUSE: Duration = Duration::from_millis(50);

const ACKNOWLEDGEMENT_PAUSE: Duration = Duration::from_micros(200);

impl Board {
    /// `advice` names the settings that choose an interface and ports.
    pub fn link_neighbours(
        &mut self,
        advice: &str,
        keep_waiting: &dyn Fn(usize) -> Result<()>,
    ) -> Result<()> {
        for peer in lower_neighbours(self.directory.rank, self.directory.addresses.len()) {
            let socket = self.connect(peer, keep_waiting)?.map_err(|cause| {
                let address = self.directory.addresses[peer];
                error!(System, "cannot reach rank {peer} at {address}: {cause}; {advice}")
            })?;
            self.greet(socket, peer, Role::Standing);
        }
        // A neighbour that left before it had the hello would say no goodbye on this link.
        let waited = Deadline::after(Duration::MAX);
        while let Some(link) = self.links.iter().find(|link| !link.is_acknowledged()) {
            keep_waiting(link.peer)?;
            std::thread::sleep((waited.elapsed() / 4).clamp(ACKNOWLEDGEMENT_PAUSE, DIALLING_PAUSE));
        }
        Ok(())
    }

    fn connect(&self, peer: usize, keep_waiting: &dyn Fn(usize) -> Result<()>) -> Result<io::Result<Socket>> {
        let limit = Deadline::after(self.directory.host_timeout);
        let mut patience = net::FIRST_DIAL_PATIENCE;
        loop {
            let attempt = Deadline::after(patience);
            let socket = match self.dial(peer) {
                Ok(socket) => socket,
                failure => return Ok(failure),
            };
            let cause = loop {
                match socket.is_connected() {
                    Ok(true) => return Ok(Ok(socket)),
                    Ok(false) if attempt.left().is_zero() => break io::ErrorKind::TimedOut.into(),
                    Ok(false) => keep_waiting(peer)?,
                    Err(cause) if net::may_be_packet_loss(&cause, attempt.elapsed()) => break cause,
                    Err(cause) => return Ok(Err(cause)),
                }
                let _ = poll(
                    &mut [PollFd::new(&socket, PollFlags::OUT)],
                    DIALLING_PAUSE.try_into().ok().as_ref(),
                );
            };
            if limit.left().is_zero() {
                return Ok(Err(cause));
            }
            patience = net::next_dial_patience(patience);
        }
    }
}
