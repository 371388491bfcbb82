//! A collective that the proxy makes on a copy of its buffers, and whose stages inside the host kernels may do.
//!
//! Kernels do those stages only if every rank of the host has launched them. Each rank publishes that offer before it
//! starts the call. If one starts the call with no offer, they all leave the stages to the CPU.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use oxccl_backend::{Device, Result, mix};

use super::collectives::Collectives;
use crate::config::if_built::IfDevices;
use crate::exec::{HostStages, ProxyLaunch, Server};
use crate::plan::call::{Call, Channel, Signature, Span};
use crate::plan::device::own_slice;
use crate::runtime::{Context, Job, Progress};

pub(super) struct Proxied {
    launch: Arc<ProxyLaunch>,
    run: u64,
    /// The call's number, and a digest of that and of the call.
    number: u64,
    digest: u64,
    stage: Stage,
    /// Outside the host's protocol: the rank of this host that the last poll was waiting for.
    pub neighbour: Option<usize>,
}

#[derive(Clone, Copy)]
enum Stage {
    /// Until the host's ranks have started the call, if kernels may do their stages.
    Starting,
    ReduceScatter,
    /// The host's protocol makes `call`: all of it, or else its network's stage.
    Protocol {
        call: Call,
        is_whole: bool,
        copy: Option<Mirrored>,
    },
    AllGather,
}

/// A buffer, and its place in the mirror.
type Mirrored = (Span, *mut u8);

// SAFETY: its addresses are those of a job's buffers and of pinned memory, which any thread may use.
unsafe impl Send for Proxied {}

impl Proxied {
    /// For a collective that is about to get `number`. `None` if the host's protocol is to make it as it is.
    #[cold]
    pub fn begin(job: &Job, number: u64, context: &Context) -> Option<IfDevices<Box<Self>>> {
        let ((launch, run), call) = (job.place()?.proxy.clone()?, job.call()?);
        let digest = Signature::of(call).after(mix(0, number));
        if launch.stages.is_some() {
            context.gpu.peers().own().offered_stages.store(digest, Ordering::Release);
        }
        let is_needed = launch.stages.is_some() || call.device.is_some() && launch.mirror.is_some();
        is_needed.then(|| {
            IfDevices::new(|| {
                Box::new(Self { launch, run, number, digest, stage: Stage::Starting, neighbour: None })
            })
        })
    }

    /// Advances `call`, which has been admitted, and has `number` in a trace.
    pub fn poll(
        &mut self,
        call: &Call,
        number: u64,
        collectives: &mut Collectives,
        context: &mut Context,
    ) -> Result<Progress> {
        let (launch, run) = (&*self.launch, self.run);
        let has_running_kernels = self.has_running_kernels();
        self.neighbour = match self.stage {
            Stage::Starting if launch.stages.is_some() => self.late_neighbour(context),
            _ if has_running_kernels => context.gpu.awaited_by_kernels(),
            _ => None,
        };
        if has_running_kernels || self.neighbour.is_some() {
            return Ok(Progress::NeedsPolling);
        }
        self.stage = match (self.stage, &launch.stages) {
            (Stage::Starting, Some(_)) if self.do_all_offer(context) => {
                launch.first.end(run, true);
                Stage::ReduceScatter
            }
            (Stage::Starting, _) => self.copy_whole(call, context)?,
            (Stage::ReduceScatter, Some(stages)) => {
                check_kernels(context).and_then(|()| self.copy_slice(call, stages, context))?
            }
            (Stage::Protocol { call, is_whole, copy }, stages) => {
                let progress = collectives.poll(&call, number, context)?;
                if progress != Progress::Finished {
                    return Ok(progress);
                }
                let server =
                    stages.as_ref().filter(|_| !is_whole).map_or(&launch.first, |stages| &stages.servers[0]);
                copy.map_or(Ok(()), |(buffer, place)| {
                    self.exchange(server, (buffer, place), false, context)
                })?;
                if is_whole {
                    return Ok(Progress::Finished);
                }
                server.end(run, true);
                Stage::AllGather
            }
            _ => return check_kernels(context).map(|()| Progress::Finished),
        };
        if let Stage::Protocol { call: inner, .. } = &self.stage {
            collectives.start(inner, Signature::of(call), context)?;
        }
        Ok(Progress::Moved)
    }

    pub fn is_in_protocol(&self) -> bool {
        matches!(self.stage, Stage::Protocol { .. })
    }

    /// Whether a program has been allowed to run, and the serving kernel after it has yet to start.
    pub fn has_running_kernels(&self) -> bool {
        let next = match (self.stage, &self.launch.stages) {
            (Stage::ReduceScatter, Some(stages)) => &stages.servers[0],
            (Stage::AllGather, Some(stages)) => &stages.servers[1],
            _ => return false,
        };
        next.runs() < self.run
    }

    fn late_neighbour(&self, context: &Context) -> Option<usize> {
        let mut neighbours = context.gpu.neighbours.iter().enumerate();
        neighbours
            .find(|&(index, _)| context.segment.journal(index).started() < self.number)
            .map(|(_, &rank)| rank)
    }

    /// All get the same answer, since none can finish an all-reduce, and offer the next, before the others have looked.
    fn do_all_offer(&self, context: &Context) -> bool {
        let offer_of = |index| context.gpu.peers().of(index).offered_stages.load(Ordering::Acquire);
        (0..context.segment.ranks()).all(|index| offer_of(index) == self.digest)
    }

    fn copy_whole(&self, call: &Call, context: &Context) -> Result<Stage> {
        let Some(mirrored) =
            self.launch.mirror.filter(|_| call.device.is_some()).and_then(|mirror| mirror.of(call))
        else {
            return Ok(Stage::Protocol { call: *call, is_whole: true, copy: None });
        };
        self.exchange(&self.launch.first, (call.input, mirrored.input.address), true, context)?;
        // A root that sends in place writes nothing.
        let has_output = !(call.kind.only_root_sends() && call.peer == context.rank && call.in_place);
        let copy = has_output.then_some((call.output, mirrored.output.address));
        Ok(Stage::Protocol { call: mirrored, is_whole: true, copy })
    }

    fn copy_slice(&self, call: &Call, stages: &HostStages, context: &Context) -> Result<Stage> {
        let (server, slice) = (&stages.servers[0], own_slice(call, stages.slice, context.gpu.index));
        let copy = self
            .launch
            .mirror
            .and_then(|mirror| mirror.span(slice.bytes))
            .map(|place| (slice, place.address));
        let (output, device) = match copy {
            Some((_, place)) => {
                self.exchange(server, (slice, place), true, context)?;
                // The network's stage touches only the slice.
                let start = place.wrapping_sub(slice.address.addr() - call.output.address.addr());
                (Span { address: start, ..call.output }, None)
            }
            None => (call.output, call.device.map(|_| NonNull::from(&**server as &dyn Device))),
        };
        let call = Call { input: output, output, in_place: true, is_network_only: true, device, ..*call };
        Ok(Stage::Protocol { call, is_whole: false, copy })
    }

    fn exchange(
        &self,
        server: &Server,
        (buffer, place): Mirrored,
        is_inward: bool,
        context: &Context,
    ) -> Result<()> {
        let mirror = self.launch.mirror.expect("the place is in it");
        context.gpu.mirrored_bytes.fetch_add(buffer.bytes, Ordering::Relaxed);
        // SAFETY: the kernel has started and has not been ended, the job keeps its buffers, and the mirror has room.
        unsafe { server.exchange(buffer, (mirror, place), is_inward) }
    }
}

/// A program that fails goes on to the next serving kernel, which then stops the stream.
fn check_kernels(context: &Context) -> Result<()> {
    let report = context.gpu.report(Channel::Collective).expect("a program has been launched");
    match report.stopped.load(Ordering::Acquire) {
        0 => Ok(()),
        _ => context.segment.check().and(context.gpu.check_overlap()),
    }
}
