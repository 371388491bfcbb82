//! Tagged sends and receives.
//!
//! They have streams of their own, so they neither wait for plain sends and receives nor hold those up. A peer's
//! stream is read only while some receive could take a message from it. A message that no receive matches is
//! copied to the heap, so that the ones behind it can be reached.

mod health;
mod matching;

use std::collections::VecDeque;
use std::mem;
use std::sync::atomic::Ordering;
use std::time::Duration;

use oxccl_backend::transport::{self, Stream};
use oxccl_backend::{Result, Reuse, error};

use super::health::Stall;
use super::{Completion, Context, Job, Progress, Received};
use crate::config::trace::{Event, TAGGED_QUEUE};
use crate::exec::p2p::{Envelope, Receiver, Sender, Token};
use crate::plan::call::{ANY_RANK, Call, Signature};
use health::Clock;
use matching::{Id, Matcher};

/// A job, with its number in the trace.
struct Pending {
    job: Job,
    number: u64,
    /// By the [`Clock`].
    posted_at: Duration,
}

impl Pending {
    fn call(&self) -> &Call {
        self.job.call().expect("a tagged call with invalid arguments has no job")
    }
}

/// The sends to one peer, in order.
struct Destination {
    sender: Sender,
    sends: VecDeque<Pending>,
    has_started: bool,
    /// It left in the middle of a message, so no other can be started.
    has_left: bool,
    stall: Stall,
}

/// Where the message that is being received goes.
enum Target {
    Receive(Pending),
    /// It is unexpected, or too long for its receive. That fails only at the end, so that the sender can finish.
    Heap {
        data: Vec<u8>,
        too_short: Option<Pending>,
    },
}

impl Target {
    fn into_receive(self) -> Option<Pending> {
        match self {
            Self::Receive(receive) => Some(receive),
            Self::Heap { too_short, .. } => too_short,
        }
    }
}

/// The messages from one peer.
struct Source {
    receiver: Receiver,
    incoming: Option<(Envelope, Target)>,
    /// How many posted receives name this peer.
    receives: usize,
    /// A receive from any rank has reason to read this stream.
    is_announced: bool,
    /// It is in [`Tagged::active`].
    is_active: bool,
    has_left: bool,
    stall: Stall,
}

/// One rank's tagged sends and receives. A receive from any rank costs a poll only the peers that have sent
/// something, and one look at each ring on this host.
pub(super) struct Tagged {
    /// Both by rank, each made on first use.
    destinations: Vec<Option<Box<Destination>>>,
    sources: Vec<Option<Box<Source>>>,
    /// The destinations that have sends.
    sending: Vec<usize>,
    /// The sources to poll, in turn.
    active: VecDeque<usize>,
    matcher: Matcher<Pending, Vec<u8>>,
    /// How many posted receives are from any rank.
    wildcards: usize,
    wildcard_stall: Stall,
    /// The transport cannot tell who has sent something, so each remote source stays announced.
    reads_all_sources: bool,
    probed: Vec<usize>,
    /// The jobs that have not been completed, and all so far.
    jobs: usize,
    calls: u64,
    clock: Clock,
}

impl Tagged {
    pub fn new(size: usize) -> Self {
        Self {
            destinations: (0..size).map(|_| None).collect(),
            sources: (0..size).map(|_| None).collect(),
            sending: Vec::new(),
            active: VecDeque::new(),
            matcher: Matcher::default(),
            wildcards: 0,
            wildcard_stall: Stall::default(),
            reads_all_sources: false,
            probed: Vec::new(),
            jobs: 0,
            calls: 0,
            clock: Clock::default(),
        }
    }

    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.jobs == 0
    }

    /// Queues a send, or posts a receive. Returns true if that is a receive whose message was already here, and which
    /// has been completed.
    pub fn submit(&mut self, job: Job, context: &mut Context) -> bool {
        (self.jobs, self.calls) = (self.jobs + 1, self.calls + 1);
        let pending = Pending { job, number: self.calls, posted_at: self.clock.now };
        let call @ &Call { peer, tag, .. } = pending.call();
        let [_, shape, count] = context.log_transfer(Signature::of(call));
        context.exec.record_on(TAGGED_QUEUE, Event::Start, self.calls, [shape, count]);

        if call.is_send() {
            let destination = self.destinations[peer].get_or_insert_with(|| {
                let (sender, (sends, stall)) =
                    (Sender::new(Stream::Tagged, peer, &mut context.exec), Default::default());
                Box::new(Destination { sender, sends, has_started: false, has_left: false, stall })
            });
            if destination.sends.is_empty() {
                self.sending.push(peer);
            }
            destination.sends.push_back(pending);
        } else if context.segment.check().is_ok()
            && let Some((sender, data)) = self.matcher.take_unexpected((peer, tag))
        {
            self.deliver(pending, sender, &data, context);
            return true;
        } else {
            *self.receives_from(peer, context) += 1;
            let id = self.matcher.post((peer, tag), pending);
            self.matcher.receive(id).inspect(|receive| receive.job.note_posted(id));
            if peer != ANY_RANK {
                self.activate(peer);
            }
        }
        false
    }

    /// Withdraws the receive that has `completion`, if it is posted and has not been matched.
    pub fn cancel(&mut self, completion: &Completion, context: &mut Context) -> bool {
        let id = completion.posted_as().load(Ordering::Relaxed);
        let is_posted =
            self.matcher.receive(id).is_some_and(|receive| receive.job.has_completion(completion));
        if is_posted {
            let receive = self.take_receive(id, context);
            let error = error!(Aborted, "rank {} cancelled its {}", context.rank, describe(receive.call()));
            self.complete(receive, Err(error), context);
        }
        is_posted
    }

    /// The locators of the sends whose inputs peers may be reading in place.
    pub fn locators(&self) -> impl Iterator<Item = u64> {
        self.sending.iter().filter_map(|&peer| Some(self.destinations[peer].as_ref()?.sender.locator()))
    }

    /// Takes note of a transfer that the transport has finished.
    pub fn settle(&mut self, token: Token, completion: transport::Completion, context: &Context) {
        if token.sends {
            let destination = self.destinations[token.peer].as_mut().expect("it has posted a transfer");
            destination.stall.end(&context.segment);
            destination.sender.settle(completion);
        } else {
            let source = self.source(token.peer, context);
            if completion.outcome.is_ok() {
                source.stall.end(&context.segment);
            }
            source.receiver.settle(completion);
            self.announce(token.peer, context);
        }
    }

    /// Advances the sends to `peer`, which has some, and leaves the other streams alone.
    pub fn send_to(&mut self, peer: usize, context: &mut Context) -> Result<()> {
        context.segment.check()?;
        match self.sending.last() {
            // Otherwise an earlier send is waiting for that peer.
            Some(&last) if last == peer => self.send(self.sending.len() - 1, context).map(drop),
            _ => Ok(()),
        }
    }

    /// Advances each peer's streams by at most one message.
    pub fn poll(&mut self, context: &mut Context) -> Result<Progress> {
        context.segment.check()?;
        let mut progress = Progress::Blocked;
        for index in (0..self.sending.len()).rev() {
            progress = progress.max(self.send(index, context)?);
        }
        if self.wildcards > 0 {
            self.find_senders(context)?;
        }
        for _ in 0..self.active.len() {
            let Some(peer) = self.active.pop_front_if(|_| self.jobs > 0) else { break };
            progress = progress.max(self.receive(peer, context)?);
            let source = self.source(peer, context);
            let is_wanted = source.receives > 0 || source.is_announced;
            source.is_active = source.incoming.is_some() || is_wanted && !source.receiver.awaits_transport();
            if source.is_active {
                self.active.push_back(peer);
            }
        }
        Ok(progress)
    }

    /// Advances the first send to the peer at `index` in `sending`.
    fn send(&mut self, index: usize, context: &mut Context) -> Result<Progress> {
        let is_alone = self.jobs == 1;
        let destination = self.destinations[self.sending[index]].as_mut().expect("it has sends");
        if destination.has_left {
            return Ok(self.fail_sends(index, context));
        }
        let call = destination.sends[0].call();
        if !mem::replace(&mut destination.has_started, true) {
            destination.sender.start(Envelope::new(call.tag, call), call, is_alone, &context.exec);
        }
        // SAFETY: the job keeps its input until it is completed.
        let progress = unsafe { destination.sender.poll(call, &mut context.exec)? };
        if progress >= Progress::Moved {
            destination.stall.end(&context.segment);
        }
        if progress == Progress::Finished {
            destination.has_started = false;
            let send = destination.sends.pop_front().expect("it has sends");
            if destination.sends.is_empty() {
                destination.sender.prefetch();
                self.sending.swap_remove(index);
            }
            self.complete(send, Ok(None), context);
        }
        Ok(progress)
    }

    /// Announces the sources that have a message.
    fn find_senders(&mut self, context: &mut Context) -> Result<()> {
        for index in 0..context.segment.ranks() {
            let peer = context.exec.rank_at(index);
            let source = self.source(peer, context);
            if !source.is_announced && !source.has_left && source.receiver.probe(&mut context.exec)?.is_some()
            {
                self.announce(peer, context);
            }
        }
        if let (Some(router), false) = (&mut context.exec.router, self.reads_all_sources) {
            if !router.probe(&mut self.probed)? {
                self.reads_all_sources = true;
                self.probed.extend(0..context.size);
            }
            while let Some(peer) = self.probed.pop() {
                self.announce(peer, context);
            }
        }
        Ok(())
    }

    /// Advances the next message from `peer`, if it has begun or some receive could take it.
    fn receive(&mut self, peer: usize, context: &mut Context) -> Result<Progress> {
        let (mut progress, has_wildcard) = (Progress::Blocked, self.wildcards > 0);
        let source = self.source(peer, context);
        if source.incoming.is_none() {
            if source.has_left || source.receives == 0 && !(source.is_announced && has_wildcard) {
                return Ok(Progress::Blocked);
            }
            let Some(envelope) = source.receiver.probe(&mut context.exec)? else {
                // A ring is looked at in each poll anyway.
                source.is_announced &= source.receiver.is_remote();
                return Ok(Progress::Blocked);
            };
            self.open(peer, envelope, context)?;
            progress = Progress::Moved;
        }
        let source = self.sources[peer].as_mut().expect("it has a message");
        let output = match &mut source.incoming {
            Some((_, Target::Receive(receive))) => receive.call().output.address,
            Some((_, Target::Heap { data, .. })) => data.as_mut_ptr(),
            None => unreachable!("it has been opened"),
        };
        // SAFETY: the target has room for the message, and is kept until that has come or the transport has been
        // abandoned.
        let step = unsafe { source.receiver.poll(output, None, &mut context.exec)? };
        if progress.max(step) >= Progress::Moved {
            source.stall.end(&context.segment);
            self.wildcard_stall.end(&context.segment);
        }
        if step < Progress::Finished {
            return Ok(progress.max(step));
        }
        source.is_announced = self.reads_all_sources && source.receiver.is_remote();
        let (envelope, target) = source.incoming.take().expect("it has a message");
        match target {
            Target::Receive(receive) => {
                self.complete(receive, Ok(Some(Received { from: peer, bytes: envelope.bytes() })), context)
            }
            Target::Heap { too_short: Some(receive), .. } => {
                self.refuse_too_long(receive, peer, envelope.bytes(), context)
            }
            Target::Heap { mut data, .. } => {
                // SAFETY: the receiver has written them all.
                unsafe { data.set_len(envelope.bytes()) };
                // Its receive may have been posted meanwhile.
                match self.matcher.find_receive((peer, envelope.key)) {
                    Some(id) => {
                        let receive = self.take_receive(id, context);
                        self.deliver(receive, peer, &data, context);
                    }
                    None => self.matcher.add_unexpected((peer, envelope.key), data),
                }
            }
        }
        Ok(Progress::Finished)
    }

    /// Chooses where the message with `envelope` goes, and starts on it.
    fn open(&mut self, peer: usize, envelope: Envelope, context: &mut Context) -> Result<()> {
        let (bytes, id) = (envelope.bytes(), self.matcher.find_receive((peer, envelope.key)));
        let fits = id
            .and_then(|id| self.matcher.receive(id))
            .is_some_and(|receive| bytes <= receive.call().output.bytes);
        let mut data = Vec::new();
        if !fits && data.try_reserve_exact(bytes).is_err() {
            let (rank, tag) = (context.rank, envelope.key);
            return Err(error!(
                OutOfMemory,
                "rank {rank} cannot keep the {bytes} bytes that rank {peer} sent with tag {tag}, which no receive takes yet"
            ));
        }
        let reuse = if bytes >= context.cache_share { Reuse::Late } else { Reuse::Soon };
        self.source(peer, context).receiver.start(envelope, reuse, &context.exec)?;
        let target = match id.map(|id| self.take_receive(id, context)) {
            Some(receive) if fits => Target::Receive(receive),
            too_short => Target::Heap { data, too_short },
        };
        self.source(peer, context).incoming = Some((envelope, target));
        Ok(())
    }

    /// Completes `receive` with a message from the heap.
    fn deliver(&mut self, receive: Pending, from: usize, data: &[u8], context: &mut Context) {
        let (output, bytes) = (receive.call().output, data.len());
        if bytes > output.bytes {
            return self.refuse_too_long(receive, from, bytes, context);
        }
        if bytes > 0 {
            // SAFETY: the job keeps its output, which has room.
            unsafe { output.address.copy_from_nonoverlapping(data.as_ptr(), bytes) };
        }
        self.complete(receive, Ok(Some(Received { from, bytes })), context);
    }

    #[cold]
    fn refuse_too_long(&mut self, receive: Pending, from: usize, bytes: usize, context: &mut Context) {
        let (rank, tag, room) = (context.rank, receive.call().tag, receive.call().output.bytes);
        let error = error!(
            Mismatch,
            "ranks disagree: rank {from} sent {bytes} bytes with tag {tag}, but rank {rank} has room for {room}"
        );
        self.complete(receive, Err(error), context);
    }

    /// An error here fails only this job.
    fn complete(&mut self, pending: Pending, outcome: Result<Option<Received>>, context: &mut Context) {
        let event = if outcome.is_ok() { Event::Success } else { Event::Failure };
        context.exec.record_on(TAGGED_QUEUE, event, pending.number, [0; 2]);
        self.jobs -= 1;
        pending.job.complete_with(outcome);
    }

    /// Fails every job with the communicator's error. The transport has been abandoned.
    #[cold]
    pub fn abandon(&mut self, context: &mut Context) -> Progress {
        let mut jobs = Vec::new();
        for id in self.matcher.receives().collect::<Vec<_>>() {
            jobs.push(self.take_receive(id, context));
        }
        for destination in self.destinations.iter_mut().flatten() {
            jobs.extend(destination.sends.drain(..));
        }
        for source in self.sources.iter_mut().flatten() {
            jobs.extend(source.incoming.take().and_then(|(_, target)| target.into_receive()));
        }
        self.sending.clear();
        self.jobs = 0;
        for Pending { job, number, .. } in jobs {
            context.exec.record_on(TAGGED_QUEUE, Event::Failure, number, [0; 2]);
            job.complete(false);
        }
        Progress::Finished
    }

    fn take_receive(&mut self, id: Id, context: &Context) -> Pending {
        let receive = self.matcher.remove(id);
        let peer = receive.call().peer;
        let receives = self.receives_from(peer, context);
        *receives -= 1;
        if *receives == 0 {
            self.stall_of(peer, context).end(&context.segment);
        }
        receive
    }

    /// How many posted receives name `peer`, which may be [`ANY_RANK`].
    fn receives_from(&mut self, peer: usize, context: &Context) -> &mut usize {
        if peer == ANY_RANK { &mut self.wildcards } else { &mut self.source(peer, context).receives }
    }

    /// For how long nothing has come from `peer`, which may be [`ANY_RANK`].
    fn stall_of(&mut self, peer: usize, context: &Context) -> &mut Stall {
        if peer == ANY_RANK { &mut self.wildcard_stall } else { &mut self.source(peer, context).stall }
    }

    fn source(&mut self, peer: usize, context: &Context) -> &mut Source {
        self.sources[peer].get_or_insert_with(|| Source::new(peer, context))
    }

    fn announce(&mut self, peer: usize, context: &Context) {
        self.source(peer, context).is_announced = true;
        self.activate(peer);
    }

    fn activate(&mut self, peer: usize) {
        if self.sources[peer].as_mut().is_some_and(|source| !mem::replace(&mut source.is_active, true)) {
            self.active.push_back(peer);
        }
    }
}

impl Source {
    #[cold]
    fn new(peer: usize, context: &Context) -> Box<Self> {
        Box::new(Self {
            receiver: Receiver::new(Stream::Tagged, peer, &context.exec),
            incoming: None,
            receives: 0,
            is_announced: false,
            is_active: false,
            has_left: false,
            stall: Stall::default(),
        })
    }
}

/// Such as "recv from rank 1 with tag 5".
fn describe(call: &Call) -> String {
    let Call { peer, tag, .. } = call;
    match *peer {
        _ if call.is_send() => format!("send to rank {peer} with tag {tag}"),
        ANY_RANK => format!("recv from any rank with tag {tag}"),
        _ => format!("recv from rank {peer} with tag {tag}"),
    }
}
