//! Closing without losing finished sends.
//!
//! The kernel goes on sending after a close. But it resets the connection if it meets data that nobody
//! will read, and it gives a peer whose window is full only minutes. So a connection that still has
//! something to send stays open, for as long as the process lives.

use std::thread;
use std::time::Duration;

use crate::connection::Connection;

const PAUSE: Duration = Duration::from_millis(20);

/// Closes each connection once it has sent everything, or its peer has gone. Does not wait for that.
pub(crate) fn close(mut connections: Vec<Connection>) {
    close_finished(&mut connections);
    if !connections.is_empty() {
        let linger = move || {
            while !connections.is_empty() {
                thread::sleep(PAUSE);
                close_finished(&mut connections);
            }
        };
        // Without a thread they close now, which is all right nearly always.
        let _ = oxccl_shm::process::spawn("oxccl-linger", Box::new(linger));
    }
}

fn close_finished(connections: &mut Vec<Connection>) {
    connections.retain(|connection| connection.discard_input() && connection.has_unsent());
}
