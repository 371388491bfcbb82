//! Carries out steps: turns places into addresses, and hands work to a queue.
//!
//! The library is built for size, so what lies on the way of a small call is inlined by hand.

mod channel;
mod network;
mod poll_delay;
mod resources;
mod rings;
mod router;
mod slow_links;
mod traced;
mod transfers;

use std::collections::VecDeque;
use std::ptr;
use std::sync::Arc;

use crate::config::backends::shm::{Segment, Stamp};
use oxccl_backend::{Device, Mark, Queue, Reduction, Result, Reuse};

use crate::memory::PeerInput;
use crate::plan::call::{Call, Channel};
use crate::plan::{Operand, Plan, Step};
use rings::Rings;
use transfers::Order;

pub(crate) use resources::{Progress, Resources};
pub(crate) use router::Router;
pub(crate) use transfers::Transfers;

/// What the last transfer or wait across hosts was for.
#[derive(Clone, Copy)]
enum Awaited {
    Rank(usize),
    Group(usize),
}

/// What takes effect only when a device has finished the work before it.
enum Deferred {
    Flag(Step),
    Transfer(Order),
}

pub(crate) struct Executor {
    pub channel: Channel,
    /// On this rank's messages. The peers' must have the same digest.
    pub stamp: Stamp,
    /// Across hosts, from the first call on.
    pub transfers: Option<Box<Transfers>>,
    awaited: Option<Awaited>,
    pub rings: Rings,
    /// Of the output.
    reuse: Reuse,
    /// The end of what this call has written into a message.
    staged: usize,
    /// Each with its mark, until the device has reached that.
    deferred: VecDeque<(Option<Mark>, Deferred)>,
    /// While tracing: the next step has had to wait.
    was_blocked: bool,
    sources: Vec<*const u8>,
}

// SAFETY: the pointers are to shared mappings and to a call's buffers, which any thread may use.
unsafe impl Send for Executor {}

impl Executor {
    pub fn new(channel: Channel, segment: &Arc<Segment>) -> Self {
        Self {
            channel,
            stamp: Stamp::default(),
            transfers: None,
            awaited: None,
            rings: Rings::new(channel, segment),
            reuse: Reuse::Soon,
            staged: 0,
            deferred: VecDeque::new(),
            was_blocked: false,
            sources: vec![ptr::null(); channel.ranks(segment).len()],
        }
    }

    #[inline(always)]
    pub fn begin(&mut self, call: &Call, plan: &Plan, reuse: Reuse, locator: u64) {
        self.rings.begin(call, plan);
        (self.reuse, self.stamp.zero_copy, self.staged) = (reuse, locator, 0);
    }

    #[inline(always)]
    pub fn end(&mut self, messages: usize) {
        self.rings.end(messages, self.staged);
    }

    /// Runs steps until one has to wait, and says how many are done. That one can be tried again.
    #[inline(never)]
    pub fn run(
        &mut self,
        steps: &[Step],
        operands: &[Operand],
        call: &Call,
        resources: &mut Resources,
    ) -> Result<usize> {
        let mut done = 0;
        while let Some(step) = steps.get(done) {
            let is_done = match *step {
                Step::Claim(message) => self.rings.claim(message, resources),
                Step::Drain(message) => self.rings.drain(message, resources),
                Step::Wait { ref ranks, message } => {
                    self.rings.wait(ranks, message, &self.stamp, resources)?
                }
                Step::Copy { ref from, ref to, bytes } => {
                    self.copy(from, to, bytes, call, resources).map(|()| true)?
                }
                Step::Reduce { message, offset, origin, ref to, bytes } => {
                    self.rings.find_offers(message, offset, origin, &mut self.sources);
                    self.sources[resources.rank] = call.input.address.wrapping_add(origin);
                    self.reduce(to, bytes, call, resources).map(|()| true)?
                }
                Step::Collect { message, offset, origin, bytes } => {
                    self.rings.find_offers(message, offset, origin, &mut self.sources);
                    self.collect(bytes, call, resources).map(|()| true)?
                }
                Step::Signal(_) | Step::Release(_) | Step::Confirm if call.device.is_none() => {
                    self.raise(step).map(|()| true)?
                }
                _ => self.run_rare(step, operands, call, resources)?,
            };
            if !is_done {
                break;
            }
            done += 1;
        }
        Ok(done)
    }

    /// The steps that no call on the memory of one host has.
    #[inline(never)]
    fn run_rare(
        &mut self,
        step: &Step,
        operands: &[Operand],
        call: &Call,
        resources: &mut Resources,
    ) -> Result<bool> {
        match *step {
            Step::Signal(_) | Step::Release(_) | Step::Confirm if let Some(device) = call.device() => {
                self.defer(Deferred::Flag(step.clone()), device, resources)?
            }
            _ => return self.run_network(step, operands, call, resources),
        }
        Ok(true)
    }

    /// The rank that the last wait was for.
    pub fn awaited(&self) -> Option<usize> {
        match self.awaited {
            None => self.rings.awaited,
            Some(Awaited::Rank(rank)) => Some(rank),
            Some(Awaited::Group(group)) => self.transfers.as_ref()?.awaited(group),
        }
    }

    #[inline(always)]
    fn copy(
        &mut self,
        from: &Operand,
        to: &Operand,
        bytes: usize,
        call: &Call,
        resources: &Resources,
    ) -> Result<()> {
        let (source, destination) = (self.address(from, call), self.address(to, call));
        if let Operand::Message { offset, .. } = *to {
            self.staged = offset + bytes;
        }
        if call.device.is_none() && self.rings.is_short() {
            // SAFETY: the algorithms keep within the buffers and the messages that they have claimed or awaited.
            // No short call reads_in_place through the kernel, so the source is mapped here.
            unsafe { source.copy_to_nonoverlapping(destination, bytes) };
            return Ok(());
        }
        self.copy_long((from, source), (to, destination), bytes, call, resources)
    }

    #[inline(never)]
    fn copy_long(
        &self,
        (from, source): (&Operand, *const u8),
        (to, destination): (&Operand, *mut u8),
        bytes: usize,
        call: &Call,
        resources: &Resources,
    ) -> Result<()> {
        let reuse = self.reuse_of(to);
        if let Operand::Message { .. } = to {
            self.rings.prepare_to_write(destination, bytes);
        }
        // SAFETY: as for a short copy, and the job is not finished until the queue is. Only calls on the host borrow
        // through the kernel.
        unsafe {
            match (call.device(), *from) {
                (Some(device), _) => device.copy(source, destination, bytes, reuse),
                (_, Operand::Offer { rank, origin, .. })
                    if let PeerInput::Remote(start) = self.rings.input(rank) =>
                {
                    resources.zero_copy.read(&resources.segment, rank, start + origin, destination, bytes)
                }
                _ => resources.cpu.copy(source, destination, bytes, reuse),
            }
        }
    }

    /// Copies each peer's source to its block of the output.
    #[inline(always)]
    fn collect(&self, bytes: usize, call: &Call, resources: &Resources) -> Result<()> {
        let mut rank = resources.rank;
        for _ in 1..self.sources.len() {
            // Each rank starts after itself, so that they do not all read the same sender at once.
            rank = if rank + 1 == self.sources.len() { 0 } else { rank + 1 };
            let (source, destination) = (self.sources[rank], call.output.address.wrapping_add(rank * bytes));
            // SAFETY: as for a short copy, since only short calls have this step.
            unsafe {
                match call.device() {
                    None => source.copy_to_nonoverlapping(destination, bytes),
                    Some(device) => device.copy(source, destination, bytes, Reuse::Soon)?,
                }
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn reduce(&self, to: &Operand, bytes: usize, call: &Call, resources: &Resources) -> Result<()> {
        let reduction = Reduction {
            data_type: call.data_type,
            fold: call.fold,
            sources: &self.sources,
            scales: &self.rings.notes,
            destination: self.address(to, call),
            count: bytes >> call.data_type.size().trailing_zeros(),
            reuse: self.reuse_of(to),
        };
        // SAFETY: as for a copy.
        unsafe {
            match call.device() {
                None => resources.cpu.reduce(&reduction),
                Some(device) => device.reduce(&reduction),
            }
        }
    }

    #[inline(always)]
    fn raise(&self, step: &Step) -> Result<()> {
        match *step {
            Step::Signal(message) => self.rings.signal(message, self.stamp),
            Step::Release(message) => self.rings.release(message),
            _ => return self.rings.confirm(),
        }
        Ok(())
    }

    #[cold]
    fn defer(&mut self, deferred: Deferred, device: &dyn Device, resources: &mut Resources) -> Result<()> {
        self.deferred.push_back((device.mark()?, deferred));
        self.catch_up(device, resources).map(drop)
    }

    /// Does what was waiting for work that the device has finished. Returns whether there was any.
    #[cold]
    pub fn catch_up(&mut self, device: &dyn Device, resources: &mut Resources) -> Result<bool> {
        let before = self.deferred.len();
        while let Some((mark, _)) = self.deferred.front_mut()
            && mark.map_or(Ok(true), |mark| device.has_reached(mark))?
        {
            *mark = None;
            match self.deferred[0].1 {
                Deferred::Flag(ref step) => self.raise(step)?,
                Deferred::Transfer(order) => {
                    if !self.post(order, resources)? {
                        break;
                    }
                }
            }
            self.deferred.pop_front();
        }
        Ok(self.deferred.len() < before)
    }

    pub fn awaits_device(&self) -> bool {
        self.deferred.front().is_some_and(|(mark, _)| mark.is_some())
    }

    #[inline(always)]
    pub fn has_deferred(&self) -> bool {
        !self.deferred.is_empty()
    }

    #[inline(always)]
    fn address(&self, place: &Operand, call: &Call) -> *mut u8 {
        match *place {
            Operand::Input(offset) => call.input.address.wrapping_add(offset),
            Operand::Output(offset) => call.output.address.wrapping_add(offset),
            Operand::Scratch(offset) => {
                self.transfers.as_ref().map_or(ptr::null_mut(), |all| all.scratch()).wrapping_add(offset)
            }
            Operand::Offer { rank, origin, .. } if let PeerInput::Mapped(start) = self.rings.input(rank) => {
                start.wrapping_add(origin)
            }
            Operand::Message { rank, message, offset } | Operand::Offer { rank, message, offset, .. } => {
                self.rings.payload(rank, message, offset)
            }
        }
    }

    #[inline(always)]
    fn reuse_of(&self, destination: &Operand) -> Reuse {
        if matches!(destination, Operand::Output(_)) { self.reuse } else { Reuse::Soon }
    }
}
