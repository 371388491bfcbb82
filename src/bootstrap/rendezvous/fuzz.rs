//! Checks of the private parsers here, for `fuzz/targets`. The bytes come over real sockets.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use oxccl_os::net::{self, Socket};

use super::connector::Connector;
use super::link::Link;
use super::listener::Listener;
use super::tree::{Peer, Tree};
use super::{Participant, network};
use crate::bootstrap::id::Addresses;
use crate::config::deadline::Deadline;
use crate::{Settings, UniqueId};

fn as_rank(rank: usize, body: impl FnOnce(Participant<'_>)) {
    let (id, settings) = (&UniqueId::local().unwrap(), &Settings::default());
    body(Participant::new(id, rank, 2, settings, Deadline::after(Duration::MAX)));
}

/// A stranger never gets past a listener, nor passes for one.
pub fn handshake(data: &[u8]) {
    as_rank(1, |participant| {
        let name = network::socket_name(participant.id, 0);
        let listener = network::listen_locally(&name).unwrap().unwrap();
        let mut connector = Connector::new(participant, 0, name.clone(), Vec::new());
        assert!(connector.poll().unwrap().is_none());
        let impostor = net::accept(&listener).unwrap().unwrap();
        (&impostor).write_all(data).unwrap();
        assert!((0..3).all(|_| !matches!(connector.poll(), Ok(Some(_)))));
        drop(connector);

        let (mut listener, stranger) =
            (Listener::new(0, vec![listener], Duration::MAX), network::dial_locally(&name).unwrap());
        (&stranger).write_all(data).unwrap();
        assert!((0..4).all(|_| listener.answer(&|_| Some(participant.id.secret)).unwrap().is_empty()));
    });
}

/// An exchange with a peer that says `data` and hangs up fails, or gives a part for each rank.
pub fn exchange(data: &[u8]) {
    assert!(Addresses::from_bytes(data).is_none_or(|advertised| advertised.addresses().count() <= 7));
    for rank in 0..2 {
        as_rank(rank, |participant| {
            let (ours, mut theirs) = UnixStream::pair().unwrap();
            theirs.write_all(data).unwrap();
            drop(theirs);
            let (mut tree, peer) = (
                Tree::new(participant),
                Peer::new(1 - rank, Link::new(Socket::adopt(ours).unwrap(), Duration::MAX)),
            );
            if rank == 0 {
                tree.children.push(peer)
            } else {
                tree.parent = Some(peer)
            }
            while let Ok(all) = tree.all_gather(b"part") {
                assert!(all.len() == 8 && (rank == 1 || all.starts_with(b"part")));
            }
        });
    }
}
