//! Keeps the replays of graphs in order with a channel's other calls.
//!
//! The library does not see a replay being launched. Where the backend [can](Limits::orders_replays), each graph takes
//! its place in the channel's [`ReplayOrder`] by itself, and a direct call does one of two things:
//!
//! - If that order has something pending, the call joins it too. One that has no stream waits for it instead.
//! - Otherwise no earlier replay is left. So the call is launched as usual, and noted as one that any replay which
//!   starts from now on must wait for.
//!
//! Elsewhere a recorded call [has a number](Call::recorded), and a program locks its channel. Calls that run in
//! another order than on a peer, or at once, then fail.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use oxccl_backend::Result;
use oxccl_backend::gpu::{KernelQueue, Limits, QueueState, ReplayOrder};
use oxccl_os::process::lock;

use super::GpuRuntime;
use crate::exec::overlap_error;
use crate::plan::call::{Call, Channel, Signature};
use crate::plan::sorted;
use crate::runtime::progress::Driver;

/// A wait for replays yields for so long, and then naps for as long each time.
const NAP: Duration = Duration::from_micros(200);

#[derive(Default)]
pub(super) struct Replays {
    /// Some channel has graphs whose replays are ordered.
    are_possible: AtomicBool,
    /// By channel.
    channels: Mutex<Vec<Recorded>>,
}

#[derive(Default)]
struct Recorded {
    last_number: u16,
    order: Option<Box<dyn ReplayOrder>>,
}

/// Takes the calls, and the channels on which they are the first of a graph whose replays are ordered.
type Launch<'a> = &'a mut dyn FnMut(&[Call], &[Channel]) -> Result<()>;

impl GpuRuntime {
    #[inline(always)]
    pub fn may_replay(&self) -> bool {
        self.replays.are_possible.load(Ordering::Acquire)
    }

    /// Has `launch` put `calls` in `queue`, after the replays that have been launched, and before later ones.
    pub(super) fn among_replays(
        &self,
        driver: &Driver,
        (queue, state, limits): (&dyn KernelQueue, QueueState, Limits),
        calls: &[Call],
        launch: Launch<'_>,
    ) -> Result<()> {
        if !state.is_recording && !self.may_replay() {
            return launch(calls, &[]);
        }
        let (mut all, mut calls) = (lock(&self.replays.channels), calls.to_vec());
        let indices = sorted(calls.iter().map(|call| (0, Channel::of(call).index())));
        let mut channels: Vec<_> = indices.into_iter().map(|(_, index)| Channel::from_index(index)).collect();
        channels.dedup();
        let count = channels.last().map_or(0, |last| last.index() + 1).max(all.len());
        all.resize_with(count, Recorded::default);

        let (mut joined, mut first, mut direct) = (Vec::new(), Vec::new(), Vec::new());
        for channel in channels {
            let order = &mut all[channel.index()].order;
            order.take_if(|order| !order.has_graphs());
            if state.is_recording && order.is_none() {
                *order = queue.new_replay_order()?;
                if limits.orders_replays {
                    self.replays.are_possible.store(true, Ordering::Release);
                    self.precede_replays(driver, channel);
                }
            }
            let Some(order) = order.as_deref_mut() else { continue };
            if state.is_recording || order.is_pending()? {
                first.extend(queue.follow(order)?.then_some(channel));
                joined.push(channel);
            } else {
                direct.push(channel);
            }
        }
        if state.is_recording {
            self.has_untracked_kernels.store(true, Ordering::Release);
            for call in calls.iter_mut().filter(|_| !limits.orders_replays) {
                let number = &mut all[Channel::of(call).index()].last_number;
                *number = *number % Signature::MAX_RECORDED + 1;
                call.recorded = *number;
            }
        } else if all.iter().all(|recorded| recorded.order.is_none()) {
            self.replays.are_possible.store(false, Ordering::Release);
        }

        launch(&calls, &first)?;
        direct.into_iter().for_each(|channel| self.precede_replays(driver, channel));
        joined.into_iter().try_for_each(|channel| {
            all[channel.index()].order.as_deref_mut().map_or(Ok(()), |order| queue.append_to(order))
        })
    }

    /// Makes later replays wait for all that `channel` has been given, none of which waits for a replay.
    pub fn precede_replays(&self, driver: &Driver, channel: Channel) {
        driver.with_all_jobs(|engine| engine.precede_replays(channel));
    }

    /// Before a call that the host makes, and that is in no queue of kernels. It returns early if the communicator fails.
    #[cold]
    pub fn wait_for_replays(&self, channel: Channel) {
        let start = Instant::now();
        let is_pending = || {
            let all = lock(&self.replays.channels);
            let order = all.get(channel.index()).and_then(|recorded| recorded.order.as_deref());
            order.filter(|order| order.has_graphs()).map_or(Ok(false), ReplayOrder::is_pending)
        };
        while self.segment.check().is_ok() && is_pending().inspect_err(|error| self.poison(error)) == Ok(true)
        {
            if start.elapsed() < NAP { thread::yield_now() } else { thread::sleep(NAP) }
        }
    }

    /// Fails if a kernel has found its channel locked.
    pub fn check_overlap(&self) -> Result<()> {
        match self.reports().iter().any(|report| report.overlapped.load(Ordering::Acquire) != 0) {
            true => Err(overlap_error(self.rank)),
            false => Ok(()),
        }
    }
}
