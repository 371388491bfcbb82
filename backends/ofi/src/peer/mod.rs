//! The protocol between two ranks of a channel.
//!
//! A stream's messages match its receives in order. One that comes early is kept here, and the sender's window bounds how
//! many can. Nothing waits in the provider, so no stream or channel holds up another.

mod context;
mod header;
mod rendezvous;
mod wire;

use std::collections::VecDeque;
use std::slice;

use oxccl_backend::transport::{Delivery, Fault, Stream, Transfer};
use oxccl_backend::{Error, error};

pub use context::{Context, Finished, Local, Operation, Owner, Remote, Signals};
pub use header::Header;
use header::Kind;
use rendezvous::{LongReceive, LongSend, SEGMENT_WINDOW};
use wire::Wire;

use crate::fabric::{SPARE_BYTES, Target, explain};

/// One stream, in both directions.
#[derive(Default)]
struct Flow {
    /// Those that have not been started, or matched.
    sends: VecDeque<Transfer>,
    receives: VecDeque<Transfer>,
    /// Messages that have no receive yet. The data of each has its `length`, if it is eager.
    early: VecDeque<Header>,
    early_data: VecDeque<u8>,
}

/// A message that is outside the windows, and waits only for the provider.
struct Control {
    header: Header,
    target: Option<Target>,
    operation: Operation,
}

#[derive(Default)]
pub struct Peer {
    wire: Wire,
    flows: [Flow; Stream::COUNT],
    controls: VecDeque<Control>,
    long_sends: Vec<LongSend>,
    long_receives: Vec<LongReceive>,
    /// The `sequence` of the peer's next message, and those that have overtaken it.
    expected: u32,
    overtakers: Vec<(Header, Vec<u8>)>,
    spare_buffers: Vec<Vec<u8>>,
    /// Whether it is in its node's list of those that wait for the provider.
    pub is_listed: bool,
    /// Whether this rank's goodbye has yet to reach it.
    pub awaits_goodbye: bool,
    has_left: bool,
    pub lost: Option<Error>,
}

// SAFETY: whoever posts a transfer guarantees that its memory is valid on any thread.
unsafe impl Send for Peer {}

impl Peer {
    pub fn new(rank: u32) -> Self {
        Self { wire: Wire::new(rank, None), ..Self::default() }
    }

    pub fn rank(&self) -> u32 {
        self.wire.rank
    }

    pub fn remote(&mut self) -> &mut Option<Remote> {
        &mut self.wire.remote
    }

    /// # Safety
    /// The memory stays valid and unchanged until the transfer has finished, or [`stop`](Self::stop) has taken effect.
    pub unsafe fn send(&mut self, transfer: Transfer) {
        self.flows[transfer.stream as usize].sends.push_back(transfer);
    }

    /// # Safety
    /// As for [`send`](Self::send), and nothing else touches the memory.
    pub unsafe fn receive(&mut self, transfer: Transfer, context: &mut Context<'_>) {
        let flow = &mut self.flows[transfer.stream as usize];
        let Some(header) = flow.early.pop_front() else { return flow.receives.push_back(transfer) };
        let bytes = if header.kind() == Some(Kind::Eager) { header.length as usize } else { 0 };
        let mut early_data = std::mem::take(&mut flow.early_data);
        let (front, back) = early_data.as_slices();
        let in_front = bytes.min(front.len());
        self.pair(&header, [&front[..in_front], &back[..bytes - in_front]], transfer, context);
        early_data.drain(..bytes);
        self.flows[transfer.stream as usize].early_data = early_data;
    }

    /// Gives `transfer` its message, whose data is in two parts.
    fn pair(
        &mut self,
        header: &Header,
        [front, back]: [&[u8]; 2],
        transfer: Transfer,
        context: &mut Context<'_>,
    ) {
        self.wire.consume(transfer.stream as usize, front.len() + back.len());
        let bytes = header.length as usize;
        if header.tag != transfer.tag || bytes > transfer.bytes {
            context.local.finish(transfer.token, 0, Err(Fault::Unexpected));
        } else if header.kind() == Some(Kind::RequestToSend) {
            let (receive, target) = LongReceive::new(header, transfer, context);
            self.queue(Kind::ClearToSend, receive.id, target, Operation::Control);
            self.long_receives.push(receive);
        } else {
            let rest = transfer.address.wrapping_add(front.len());
            // SAFETY: whoever posted the transfer vouches for its memory, which has room for both parts.
            let stored =
                unsafe { context.store(front, transfer.address).and_then(|()| context.store(back, rest)) };
            context.local.finish(transfer.token, bytes, stored.map_err(Fault::Lost));
        }
    }

    fn queue(&mut self, kind: Kind, transfer: u32, target: Option<Target>, operation: Operation) {
        let mut header = Header::new(kind);
        header.transfer = transfer;
        self.controls.push_back(Control { header, target, operation });
    }

    /// Takes a message from the provider.
    pub fn hear(&mut self, header: Header, data: &[u8], context: &mut Context<'_>) {
        context.local.has_moved = true;
        if header.sequence != self.expected {
            let mut copy = self.spare_buffers.pop().unwrap_or_default();
            data.clone_into(&mut copy);
            return self.overtakers.push((header, copy));
        }
        self.handle(header, data, context);
        while let Some(index) =
            self.overtakers.iter().position(|(header, _)| header.sequence == self.expected)
        {
            let (header, data) = self.overtakers.swap_remove(index);
            self.handle(header, &data, context);
            self.spare_buffers.push(data);
        }
    }

    fn handle(&mut self, mut header: Header, data: &[u8], context: &mut Context<'_>) {
        self.expected = self.expected.wrapping_add(1);
        self.wire.release(&header);
        let send = self.long_sends.iter_mut().find(|send| send.id == header.transfer);
        match header.kind() {
            Some(Kind::Eager) => {
                header.length = data.len() as u32;
                self.match_or_keep(header, data, context);
            }
            Some(Kind::RequestToSend) => self.match_or_keep(header, &[], context),
            Some(Kind::ClearToSend) => {
                send.into_iter()
                    .for_each(|send| send.clear(bytemuck::try_pod_read_unaligned(data).ok(), context));
            }
            Some(Kind::Segment) => {
                self.wire.consume(SEGMENT_WINDOW, data.len());
                // There is none if its writes had all arrived when the sender gave them up.
                if let Some(index) =
                    self.long_receives.iter().position(|receive| receive.id == header.transfer)
                    && let Some(outcome) =
                        self.long_receives[index].fill(header.offset as usize, data, context)
                {
                    let LongReceive { token, bytes, .. } = self.long_receives.remove(index);
                    context.local.finish(token, bytes, outcome.map_err(Fault::Lost));
                }
            }
            Some(Kind::Acknowledgement) => send.into_iter().for_each(LongSend::acknowledge),
            Some(Kind::Goodbye) => self.has_left = true,
            Some(Kind::Credit) | None => {}
        }
    }

    fn match_or_keep(&mut self, header: Header, data: &[u8], context: &mut Context<'_>) {
        let Some(flow) = self.flows.get_mut(usize::from(header.stream)) else { return };
        match flow.receives.pop_front() {
            Some(transfer) => self.pair(&header, [data, &[]], transfer, context),
            None => {
                flow.early.push_back(header);
                flow.early_data.extend(data);
            }
        }
    }

    /// Takes the signal of a write.
    pub fn hear_signal(&mut self, signal: u32, context: &mut Context<'_>) {
        context.local.has_moved = true;
        if let Some(index) = self.long_receives.iter_mut().position(|receive| receive.hear(signal, context)) {
            let receive @ LongReceive { id, token, bytes, .. } = self.long_receives.remove(index);
            match receive.flush(context) {
                Ok(()) => {
                    self.queue(Kind::Acknowledgement, id, None, Operation::Acknowledgement { token, bytes })
                }
                Err(cause) => context.local.finish(token, 0, Err(Fault::Lost(cause))),
            }
        }
    }

    /// Takes the end of one of the provider's operations.
    pub fn settle(&mut self, operation: Operation, outcome: Result<(), i32>, context: &mut Context<'_>) {
        self.wire.pending -= usize::from(!matches!(operation, Operation::Write(_)));
        match operation {
            Operation::Control => {}
            Operation::Eager(token) => {
                let outcome = outcome.map_err(|code| Fault::Lost(self.loss(code, context)));
                context.local.finish(token, 0, outcome);
            }
            Operation::Segment { id, .. } | Operation::Write(id) => {
                let Some(send) = self.long_sends.iter_mut().find(|send| send.id == id) else { return };
                context.local.has_moved = true;
                match (operation, outcome) {
                    (Operation::Write(_), _) => {
                        send.writes -= 1;
                        outcome.unwrap_or_else(|_| send.stop_writing(context));
                    }
                    (_, Ok(())) => send.segments -= 1,
                    // The loss of the link follows, and ends the send.
                    (_, Err(_)) => {}
                }
            }
            Operation::Acknowledgement { token, bytes } => context.local.finish(token, bytes, Ok(())),
            Operation::Goodbye => {
                self.awaits_goodbye = false;
                if let Err(code) = outcome {
                    self.lost.get_or_insert(self.loss(code, context));
                }
            }
        }
    }

    /// Takes the failure of the link to the port with that id.
    pub fn lose(&mut self, port: u64, code: i32, context: &mut Context<'_>) {
        if self.wire.remote.is_some_and(|remote| remote.port.id == port) {
            self.lost.get_or_insert(self.loss(code, context));
        }
        self.long_sends
            .iter_mut()
            .filter(|send| send.writes_to(port))
            .for_each(|send| send.stop_writing(context));
    }

    #[cold]
    fn loss(&self, code: i32, context: &Context<'_>) -> Error {
        let whom = if context.local.rank == NO_RANK {
            "the peer".into()
        } else {
            format!("rank {}", self.wire.rank)
        };
        error!(
            RankLost,
            "libfabric cannot reach {whom} from NIC {}: {}",
            context.fabric.info().nic,
            explain(code)
        )
    }

    /// Has the transfers go on in segments, after the writes have been stopped.
    pub fn forget_writes(&mut self, context: &mut Context<'_>) {
        self.long_sends.iter_mut().for_each(|send| send.stop_writing(context));
        // A target that was made meanwhile is valid, and so must not outlive its withdrawal.
        self.controls.iter_mut().for_each(|control| control.target = None);
        for index in 0..self.long_receives.len() {
            if self.long_receives[index].withdraw(context) {
                self.queue(Kind::ClearToSend, self.long_receives[index].id, None, Operation::Control);
            }
        }
    }

    /// Posts what there is room for, and reports what has finished.
    pub fn advance(&mut self, context: &mut Context<'_>) {
        while let Some(index) = self.long_sends.iter().position(LongSend::is_finished) {
            let token = self.long_sends.remove(index).end(context).token;
            context.local.finish(token, 0, Ok(()));
        }
        if let Some(cause) = self.lost.clone() {
            return self.fail(&cause, context);
        }
        while let Some(Control { header, target, operation }) = self.controls.front() {
            let data = target.as_ref().map_or(&[][..], bytemuck::bytes_of);
            if !self.wire.send(context, (*header, data), None, *operation) {
                return;
            }
            self.controls.pop_front();
        }
        if let Err(cause) =
            self.long_sends.iter_mut().try_for_each(|send| send.advance(&mut self.wire, context))
        {
            self.lost = Some(cause.clone());
            return self.fail(&cause, context);
        }
        for stream in 0..Stream::COUNT {
            while let Some(&transfer) = self.flows[stream].sends.front()
                && self.start(transfer, context)
            {
                self.flows[stream].sends.pop_front();
            }
        }
        if self.wire.owes_credit(context) {
            self.wire.send(context, (Header::new(Kind::Credit), &[]), None, Operation::Control);
        }
    }

    /// Returns false if the send must wait.
    fn start(&mut self, transfer: Transfer, context: &mut Context<'_>) -> bool {
        let Transfer { stream, tag, address, bytes, token, .. } = transfer;
        if size_of::<Header>() + bytes > context.fabric.quirks().segment_bytes() + SPARE_BYTES
            || context.local.on_device(address, bytes).is_some()
        {
            return LongSend::request(transfer, &mut self.wire, context)
                .map(|send| self.long_sends.push(send))
                .is_some();
        }
        let mut header = Header::new(Kind::Eager);
        (header.tag, header.stream) = (tag, stream as u16);
        // SAFETY: whoever posted the transfer vouches for its memory. Only an empty one may have no address.
        let data = if bytes == 0 { &[] } else { unsafe { slice::from_raw_parts(address, bytes) } };
        self.wire.send(context, (header, data), Some(stream as usize), Operation::Eager(token))
    }

    /// Ends the transfers that need the peer. Messages that have come can still be received.
    #[cold]
    fn fail(&mut self, cause: &Error, context: &mut Context<'_>) {
        for token in self.take_transfers(context) {
            context.local.finish(token, 0, Err(Fault::Lost(cause.clone())));
        }
        for Control { operation, .. } in self.controls.drain(..) {
            if let Operation::Acknowledgement { token, bytes } = operation {
                context.local.finish(token, bytes, Ok(()));
            }
        }
        self.awaits_goodbye = false;
    }

    /// Gives up every transfer in silence.
    pub fn stop(&mut self, context: &mut Context<'_>) {
        self.take_transfers(context);
        self.controls.retain(|control| matches!(control.operation, Operation::Goodbye));
    }

    /// Returns their tokens.
    fn take_transfers(&mut self, context: &mut Context<'_>) -> Vec<u64> {
        let mut tokens: Vec<_> = self.long_sends.drain(..).map(|send| send.end(context).token).collect();
        for mut receive in self.long_receives.drain(..) {
            context.must_stop_writes |= receive.withdraw(context);
            tokens.push(receive.token);
        }
        for flow in &mut self.flows {
            tokens.extend(flow.sends.drain(..).chain(flow.receives.drain(..)).map(|transfer| transfer.token));
        }
        tokens
    }

    /// Sends a last message, which finishes once the peer's provider has it and so all before it.
    pub fn say_goodbye(&mut self) {
        self.awaits_goodbye = true;
        self.queue(Kind::Goodbye, 0, None, Operation::Goodbye);
    }

    /// What may become of the pending transfers, if the peer is known to have gone.
    pub fn delivery(&mut self, context: &mut Context<'_>) -> Delivery {
        let quirks = context.fabric.quirks();
        let is_connected = self.wire.remote.is_some_and(|remote| context.fabric.has_link(&remote.port));
        let may_receive = quirks.is_tcp && is_connected && !self.has_left;
        // The peer may have had a message whose acknowledgement is still on its way.
        let may_send = self.wire.pending > 0 && !quirks.peers_read_memory;
        if self.lost.is_none() && (may_receive || may_send) { Delivery::Unknown } else { Delivery::Ended }
    }
}

/// The rank of both ends of a channel that has only two, and no numbers for them.
pub const NO_RANK: u32 = u32::MAX;
