//! The ways in which a rank leaves a job, and a last call whose data comes late.

use std::time::Duration;

use oxccl::{Communicator, Operation};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Leaving {
    /// It drops the communicator, and lives on.
    Destroy,
    /// The same, and then `_exit`, as a child of Python's `multiprocessing` does.
    DestroyAndEnd,
    /// `exit`, with the communicator alive.
    Exit,
    /// `_exit`, with the communicator alive, which peers cannot tell from a kill.
    End,
}

impl Leaving {
    pub const ALL: [Self; 4] = [Self::Destroy, Self::DestroyAndEnd, Self::Exit, Self::End];

    pub fn leave(self, comm: Communicator) {
        match self {
            Self::Destroy | Self::DestroyAndEnd => drop(comm),
            Self::Exit => std::process::exit(0),
            Self::End => std::mem::forget(comm),
        }
        if self != Self::Destroy {
            // SAFETY: it touches no memory.
            unsafe { libc::_exit(0) }
        }
    }
}

/// A collective: where the ranks' TCP transports listen, for [`hold_back_data`](oxccl_testkit::hosts::hold_back_data).
pub fn data_ports(comm: &Communicator) -> Vec<u16> {
    let address = comm.transport().and_then(|transport| transport.strip_prefix("tcp: "));
    let own = address.map_or(0, |address| address.rsplit(':').next().unwrap().parse().unwrap());
    let mut ports = vec![own; comm.size()];
    comm.run(Operation::AllGather, &mut ports[..]).unwrap();
    ports.into_iter().filter(|&port| port != 0).map(|port: u32| port as u16).collect()
}

/// Longer than any wait for the cause of a loss.
pub const LATE: Duration = Duration::from_millis(1200);
