//! The host's protocol for the plain sends to one peer, or the receives from one.

use oxccl_backend::transport::{Completion, Fault, Stream};
use oxccl_backend::{DataType, Error, Result, Reuse, error};

use crate::config::backends::CAN_TRACE;
use crate::config::trace::Event;
use crate::exec::p2p::{Envelope, Receiver, Sender};
use crate::plan::call::{Call, Channel};
use crate::runtime::{Context, Progress};

/// An envelope's key is the call's number, with [`Call::recorded`] above so many bits.
const NUMBER_BITS: u32 = 48;

enum End {
    Send(Sender),
    Receive {
        receiver: Receiver,
        /// The sender's envelope has come, and is the one expected.
        is_verified: bool,
    },
}

pub(in crate::runtime) struct Pair {
    pub peer: usize,
    end: End,
    /// Of the current call: its number, length and type, which both ends must share.
    envelope: Envelope,
}

impl Pair {
    pub fn sender(peer: usize, context: &mut Context) -> Self {
        let end = End::Send(Sender::new(Stream::PointToPoint, peer, &mut context.exec));
        Self { peer, end, envelope: Envelope::default() }
    }

    pub fn receiver(peer: usize, context: &Context) -> Self {
        let receiver = Receiver::new(Stream::PointToPoint, peer, &context.exec);
        Self { peer, end: End::Receive { receiver, is_verified: false }, envelope: Envelope::default() }
    }

    /// Starts on `call`, which has `number`. `is_alone` says that the rank has no other call pending.
    #[inline(always)]
    pub fn start(&mut self, call: &Call, number: u64, is_alone: bool, context: &Context) {
        self.envelope = Envelope::new(number ^ u64::from(call.recorded) << NUMBER_BITS, call);
        match &mut self.end {
            End::Send(sender) => sender.start(self.envelope, call, is_alone, &context.exec),
            End::Receive { is_verified, .. } => *is_verified = false,
        }
    }

    /// Moves some of the message. `trace` is the call's channel, and its number in a trace.
    ///
    /// # Safety
    /// `call` is the one that was started. Its buffer stays valid until this reports [`Progress::Finished`], or
    /// until the transport has been abandoned and the device is idle.
    #[inline(always)]
    pub unsafe fn poll(
        &mut self,
        call: &Call,
        trace: (Channel, u64),
        context: &mut Context,
    ) -> Result<Progress> {
        let progress = match &mut self.end {
            // SAFETY: the caller guarantees it.
            End::Send(sender) => unsafe { sender.poll(call, &mut context.exec)? },
            End::Receive { receiver, is_verified } => {
                let mut progress = Progress::Blocked;
                if !*is_verified {
                    let Some(theirs) = receiver.probe(&mut context.exec)? else { return Ok(progress) };
                    if theirs != self.envelope {
                        return Err(self.mismatch(theirs, context.rank));
                    }
                    context.exec.record(Event::Wait, trace.0, trace.1, [0; 2]);
                    let reuse =
                        if call.output.bytes >= context.cache_share { Reuse::Late } else { Reuse::Soon };
                    receiver.start(theirs, reuse, &context.exec)?;
                    (*is_verified, progress) = (true, Progress::Moved);
                }
                // SAFETY: the caller guarantees the output, which is as long as the message.
                progress.max(unsafe { receiver.poll(call.output.address, call.device(), &mut context.exec)? })
            }
        };
        if CAN_TRACE && context.exec.recorder.is_some() && progress == Progress::Finished {
            self.record_transfer(trace, context);
        }
        Ok(progress)
    }

    #[cold]
    fn record_transfer(&self, (channel, number): (Channel, u64), context: &mut Context) {
        let (event, peer) = match &self.end {
            End::Send(sender) if sender.is_remote() => (Event::Send, self.peer + 1),
            End::Receive { receiver, .. } if receiver.is_remote() => (Event::Receive, self.peer + 1),
            _ => (Event::Copy, 0),
        };
        context.exec.record(event, channel, number, [self.envelope.bytes() as u64, peer as u64]);
    }

    /// Prepares the caches for another send like the last.
    #[inline(always)]
    pub fn prefetch(&mut self) {
        if let End::Send(sender) = &mut self.end {
            sender.prefetch();
        }
    }

    /// Whether the next receive would have to wait for a peer on this host.
    #[inline(always)]
    pub fn awaits_neighbour(&self, context: &Context) -> bool {
        matches!(&self.end, End::Receive { receiver, .. } if receiver.awaits_neighbour(&context.exec))
    }

    #[inline(always)]
    pub fn is_remote(&self) -> bool {
        match &self.end {
            End::Send(sender) => sender.is_remote(),
            End::Receive { receiver, .. } => receiver.is_remote(),
        }
    }

    /// The locator of a send's input, while the peer may read that in place. Otherwise 0.
    pub fn locator(&self) -> u64 {
        if let End::Send(sender) = &self.end { sender.locator() } else { 0 }
    }

    pub fn settle(&mut self, completion: Completion) {
        match &mut self.end {
            End::Send(sender) => sender.settle(completion),
            End::Receive { receiver, .. } => receiver.settle(completion),
        }
    }

    pub fn fault(&self) -> Option<&Fault> {
        match &self.end {
            End::Send(sender) => sender.fault(),
            End::Receive { receiver, .. } => receiver.fault(),
        }
    }

    /// The current call, such as `send 3, send(count=1, type=u32, to=1)`.
    pub fn describe(&self) -> String {
        describe(matches!(self.end, End::Send(_)), self.peer, self.envelope)
    }

    /// Explains why the envelope of the peer's send is not that of the receive of `rank`.
    #[cold]
    fn mismatch(&self, theirs: Envelope, rank: usize) -> Error {
        let (peer, send, receive) = (self.peer, describe(true, rank, theirs), self.describe());
        let hint = if number(self.envelope) == number(theirs) {
            ""
        } else {
            "; a call with an invalid argument has a number too"
        };
        error!(Mismatch, "ranks disagree: rank {peer} made {send}, but rank {rank} made {receive}{hint}")
    }
}

fn describe(is_send: bool, peer: usize, envelope: Envelope) -> String {
    let (name, role) = if is_send { ("send", "to") } else { ("recv", "from") };
    let known = DataType::ALL.get(usize::from(envelope.data_type()));
    let (data_type, width) = known.map_or(("?", 1), |data_type| (data_type.name(), data_type.size()));
    let recorded = match envelope.key >> NUMBER_BITS {
        0 => String::new(),
        recorded => format!("recorded call {recorded}, "),
    };
    let (number, count) = (number(envelope), envelope.bytes() / width);
    format!("{name} {number}, {recorded}{name}(count={count}, type={data_type}, {role}={peer})")
}

fn number(envelope: Envelope) -> u64 {
    envelope.key & ((1 << NUMBER_BITS) - 1)
}
