//! The listener, and callers who have yet to say who they are.

use std::collections::VecDeque;
use std::io::{ErrorKind, Read};
use std::iter;
use std::sync::Arc;

use bytemuck::Zeroable;
use oxccl_backend::{Error, Result};
use rustix::event::epoll::EventFlags;

use crate::hello::{Hello, Identity, Route};
use crate::watch::{Survey, Watched};
use oxccl_os::net::{self, Socket};

/// The most descriptors that strangers can hold.
const SEATS: usize = 16;

/// The most connections accepted in one poll, so that a flood of them holds nothing else up.
const BATCH: usize = 64;

/// How long the kernel keeps a silent caller to itself. So a peer nearly always comes with its hello,
/// and needs no seat.
const DEFER_SECONDS: libc::c_int = 60;

pub(crate) struct Lobby {
    listener: Watched,
    /// Oldest first.
    callers: VecDeque<Caller>,
}

struct Caller {
    watched: Watched,
    hello: Hello,
    heard: usize,
}

impl Lobby {
    pub fn new(listener: Socket) -> Self {
        listener.suggest(libc::IPPROTO_TCP, libc::TCP_DEFER_ACCEPT, &DEFER_SECONDS);
        Self { listener: Watched::new(listener, EventFlags::IN), callers: VecDeque::new() }
    }

    pub fn listener(&self) -> &Arc<Socket> {
        &self.listener.socket
    }

    pub fn sockets(&mut self) -> impl Iterator<Item = &mut Watched> {
        iter::once(&mut self.listener).chain(self.callers.iter_mut().map(|caller| &mut caller.watched))
    }

    /// Hands the peers who have called to `admit`.
    pub fn attend(
        &mut self,
        me: &Identity,
        survey: &mut Survey,
        admit: &mut dyn FnMut(Route, Watched),
    ) -> Result<()> {
        // An accept that finds nothing costs several times as much as this.
        self.sockets().for_each(|watched| survey.add(0, watched));
        if survey.take().next().is_none() {
            return Ok(());
        }
        for _ in 0..self.callers.len() {
            let waiting = self.callers.pop_front().and_then(|caller| caller.hear(me, admit));
            self.callers.extend(waiting);
        }
        for _ in 0..BATCH {
            match net::accept(&self.listener.socket) {
                Ok(Some(socket)) => {
                    let caller = Caller {
                        watched: Watched::new(socket, EventFlags::IN),
                        hello: Hello::zeroed(),
                        heard: 0,
                    };
                    self.callers.extend(caller.hear(me, admit));
                    if self.callers.len() > SEATS {
                        self.callers.pop_front();
                    }
                }
                Ok(None) => break,
                // The process is exiting, and has shut the listener down.
                Err(cause) if cause.kind() == ErrorKind::InvalidInput => break,
                // Out of descriptors, most likely. A stranger's will do.
                Err(_) if self.callers.pop_front().is_some() => {}
                Err(cause) => return Err(Error::system("accept a TCP connection", cause)),
            }
        }
        Ok(())
    }
}

impl Caller {
    /// Admits the caller or hangs up, unless its hello is still incomplete.
    fn hear(mut self, me: &Identity, admit: &mut dyn FnMut(Route, Watched)) -> Option<Self> {
        match (&*self.watched.socket).read(&mut bytemuck::bytes_of_mut(&mut self.hello)[self.heard..]) {
            Ok(bytes @ 1..) => self.heard += bytes,
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => {}
            _ => return None,
        }
        if self.heard < size_of::<Hello>() {
            return Some(self);
        }
        admit(self.hello.verify(me)?, self.watched);
        None
    }
}
