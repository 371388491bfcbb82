//! Runs a collective's steps on the calling thread: turns operands into addresses, and hands work to a queue.
//!
//! The library is built for size, so what lies on the way of a short call is inlined by hand.

mod compression;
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

use oxccl_backend::{Device, Mark, Queue, Reduction, Result, Reuse};

use crate::config::backends::HAS_NETWORK;
use crate::config::backends::Remote;
use crate::config::backends::shm::{Segment, Stamp};
use crate::config::if_built::IfNetwork;
use crate::memory::PeerInput;
use crate::plan::call::Call;
use crate::plan::{Buffer, Operand, Step};
use rings::{Flag, Rings};
use transfers::Order;

pub(crate) use resources::{Progress, Resources};
pub(crate) use router::Router;
pub(crate) use transfers::Transfers;

/// What the last transfer, or wait for transfers, was for.
#[derive(Clone, Copy)]
enum Awaited {
    Rank(usize),
    Group(usize),
}

/// What takes effect only when a device has finished the work before it.
#[derive(Clone, Copy)]
enum Deferred {
    Flag(Flag),
    Transfer(Order),
    /// The end of the call, or work for the CPU.
    Nothing,
}

pub(crate) struct Executor {
    /// On this rank's messages. The peers' must have the same digest.
    pub stamp: Stamp,
    /// Across hosts, from the first call on.
    pub transfers: Option<IfNetwork<Box<Transfers>>>,
    awaited: Option<Awaited>,
    pub rings: Rings,
    /// Of the output.
    reuse: Reuse,
    /// Where peers find the input and the output, if those lie in windows.
    locators: [u64; 2],
    /// The end of what this exchange has written into a message.
    staged: usize,
    /// Each with its mark, until the device has reached that.
    deferred: VecDeque<(Option<Mark>, Deferred)>,
    /// While tracing: the next step has had to wait.
    was_blocked: bool,
    /// By index on this host.
    offers: Vec<*const u8>,
    /// Of a reduction with a list of operands.
    sources: Vec<*const u8>,
}

// SAFETY: the pointers are to shared mappings and to a call's buffers, which any thread may use.
unsafe impl Send for Executor {}

impl Executor {
    pub fn new(segment: &Arc<Segment>) -> Self {
        Self {
            stamp: Stamp::default(),
            transfers: None,
            awaited: None,
            rings: Rings::new(segment),
            reuse: Reuse::Soon,
            locators: [0; 2],
            staged: 0,
            deferred: VecDeque::new(),
            was_blocked: false,
            offers: vec![ptr::null(); segment.ranks()],
            sources: Vec::new(),
        }
    }

    /// Comes before the steps of each call.
    #[inline(always)]
    pub fn start(&mut self, call: &Call, reuse: Reuse, locators: [u64; 2]) {
        (self.reuse, self.locators, self.rings.needs_scales) =
            (reuse, locators, call.op == oxccl_backend::ReduceOp::PreMulSum);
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
        let mut rest = steps.iter();
        while let Some(step) = rest.next() {
            let is_done = match *step {
                Step::Begin(ref exchange) => {
                    let locator = |buffer| self.locators[usize::from(buffer == Buffer::Output)];
                    (self.stamp.zero_copy, self.staged) = (exchange.shared.map_or(0, locator), 0);
                    self.rings.begin(exchange);
                    true
                }
                Step::End => {
                    self.rings.end(self.staged);
                    true
                }
                Step::Claim(message) => self.rings.claim(message, resources),
                Step::Drain(message) => self.rings.drain(message, resources),
                Step::Wait { ref ranks, message } => {
                    if let Some(&Step::ReduceAll {
                        to: Operand::Message { rank, message, offset },
                        bytes,
                        ..
                    }) = rest.as_slice().first()
                    {
                        self.rings.prepare_result(rank, message, offset, bytes);
                    }
                    self.rings.wait(ranks, message, &self.stamp, resources)?
                }
                Step::Copy { ref from, ref to, bytes } => {
                    self.copy(from, to, bytes, call, resources).map(|()| true)?
                }
                Step::ReduceAll { message, offset, origin, ref to, bytes } => {
                    self.rings.find_offers(message, offset, origin, &mut self.offers);
                    self.offers[resources.rank] = call.input.address.wrapping_add(origin);
                    self.reduce_all(to, bytes, call, resources).map(|()| true)?
                }
                Step::CopyAll { message, offset, origin, bytes } => {
                    self.rings.find_offers(message, offset, origin, &mut self.offers);
                    self.copy_all(bytes, call, resources).map(|()| true)?
                }
                Step::Signal(message) if call.device.is_none() => {
                    self.rings.raise(self.rings.signal(message, self.stamp)).map(|()| true)?
                }
                Step::Release(message) if call.device.is_none() => {
                    self.rings.raise(self.rings.release(message)).map(|()| true)?
                }
                _ => self.run_rare(step, operands, call, resources)?,
            };
            if !is_done {
                return Ok(steps.len() - rest.len() - 1);
            }
        }
        Ok(steps.len())
    }

    /// The steps that no short call on the memory of one host has.
    #[inline(never)]
    fn run_rare(
        &mut self,
        step: &Step,
        operands: &[Operand],
        call: &Call,
        resources: &mut Resources,
    ) -> Result<bool> {
        let deferred = match *step {
            Step::Signal(message) => Deferred::Flag(self.rings.signal(message, self.stamp)),
            Step::Release(message) => Deferred::Flag(self.rings.release(message)),
            Step::Flush => Deferred::Nothing,
            _ if !HAS_NETWORK => unreachable!("one host has no other steps"),
            Step::Compress { .. } | Step::Decompress { .. } | Step::ReduceCompressed { .. } => {
                return Ok(self.run_compression(step, operands, call, resources));
            }
            _ => return self.run_network(step, operands, call, resources),
        };
        call.device().map_or(Ok(()), |device| self.defer(deferred, device, resources)).map(|()| true)
    }

    /// The rank that the last wait was for.
    pub fn awaited(&self) -> Option<usize> {
        self.rings.awaited.or_else(|| match self.awaited? {
            Awaited::Rank(rank) => Some(rank),
            Awaited::Group(group) => self.transfers.as_ref()?.awaited(group),
        })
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
            // An exchange that uses the kernel's copy is not short, so the source is mapped here.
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
        let input = match *from {
            Operand::Offer { rank, origin, .. } => Some((rank, origin, self.rings.input(rank))),
            _ => None,
        };
        // SAFETY: as for a short copy, and the job is not finished until the queue is. A peer whose input is read by the
        // kernel leaves this rank's part of its message unused, and that is where `source` then points.
        unsafe {
            match (call.device(), input) {
                (device, Some((rank, origin, PeerInput::Remote(start)))) => {
                    let on_host = if device.is_some() { source.cast_mut() } else { destination };
                    resources.read_from(resources.rank_at(rank), start + origin, on_host, bytes)?;
                    device.map_or(Ok(()), |device| device.copy(source, destination, bytes, reuse))
                }
                (Some(device), _) => device.copy(source, destination, bytes, reuse),
                (None, Some((.., PeerInput::Mapped(_)))) => {
                    resources.cpu.copy_between_cores(source, destination, bytes, reuse, Remote::Source)
                }
                _ if matches!(to, Operand::Message { .. }) && self.rings.has_many_readers() => {
                    resources.cpu.copy_between_cores(source, destination, bytes, reuse, Remote::Destination)
                }
                _ => resources.cpu.copy(source, destination, bytes, reuse),
            }
        }
    }

    /// Copies each peer's offer to its block of the output.
    #[inline(always)]
    fn copy_all(&self, bytes: usize, call: &Call, resources: &Resources) -> Result<()> {
        let mut rank = resources.rank;
        for _ in 1..self.offers.len() {
            // Each rank starts after itself, so that they do not all read the same sender at once.
            rank = if rank + 1 == self.offers.len() { 0 } else { rank + 1 };
            let (source, destination) = (self.offers[rank], call.output.address.wrapping_add(rank * bytes));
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
    fn reduce_all(&self, to: &Operand, bytes: usize, call: &Call, resources: &Resources) -> Result<()> {
        let reduction = Reduction {
            data_type: call.data_type,
            op: call.op,
            sources: &self.offers,
            scales: &self.rings.scales,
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

    #[cold]
    fn defer(&mut self, deferred: Deferred, device: &dyn Device, resources: &mut Resources) -> Result<()> {
        self.deferred.push_back((device.mark()?, deferred));
        self.catch_up(device, resources).map(drop)
    }

    /// Does what was waiting for work that the device has finished. Returns whether there was any.
    #[cold]
    pub fn catch_up(&mut self, device: &dyn Device, resources: &mut Resources) -> Result<bool> {
        let before = self.deferred.len();
        while let Some((mark, deferred)) = self.deferred.front_mut()
            && mark.map_or(Ok(true), |mark| device.has_reached(mark))?
        {
            *mark = None;
            match *deferred {
                Deferred::Flag(flag) => self.rings.raise(flag)?,
                Deferred::Transfer(order) => {
                    if !self.post(order, resources)? {
                        break;
                    }
                }
                Deferred::Nothing => {}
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
    fn address(&self, operand: &Operand, call: &Call) -> *mut u8 {
        match *operand {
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
