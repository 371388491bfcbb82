//! The ways of a job to the engine: directly, in a stream's place, or behind kernels that make its call.

use std::sync::Arc;

use oxccl_backend::Result;
use oxccl_backend::gpu::KernelQueue;

use crate::Communicator;
use crate::config::backends::HAS_DEVICES;
use crate::plan::call::{Call, Channel};
use crate::runtime::gpu::{BufferCheck, Queueing};
use crate::runtime::{Job, StreamHold};

impl Communicator {
    /// Queues a job that has no stream. Somebody must then drive it.
    pub(crate) fn post(&self, job: Job) -> Result<()> {
        let driver = self.driver()?;
        let prepare = |call: &Call| {
            call.device()
                .filter(|_| HAS_DEVICES)
                .map_or(Ok(None), |device| driver.gpu.prepare_without_stream(driver, call, device))
        };
        match job.call().map_or(Ok(None), prepare) {
            // The job gets any error.
            Ok(Some(queue)) => {
                let is_reached = job.call().is_some_and(|call| BufferCheck::covers(&**queue.device(), call));
                _ = self.submit(queue, (vec![job], is_reached), true);
            }
            outcome => {
                outcome.err().inspect(|error| self.poison(error));
                driver.post(job);
            }
        }
        Ok(())
    }

    /// Queues jobs for which a stream waits at `place`.
    pub(crate) fn post_in(&self, place: &Arc<StreamHold>, jobs: impl IntoIterator<Item = Job>) {
        let Ok(driver) = self.driver() else { return };
        driver.gpu.watch().err().inspect(|error| self.poison(error));
        driver.expect_streams();
        jobs.into_iter().for_each(|job| driver.post(job.in_place(place)));
        self.drive_in_background();
    }

    /// Makes the calls of `jobs` in `queue`: as programs, or else through the proxy. Every job is completed or queued.
    pub(crate) fn submit(
        &self,
        queue: &dyn KernelQueue,
        (mut jobs, are_reached): (Vec<Job>, bool),
        is_own_queue: bool,
    ) -> Result<()> {
        let (driver, calls) =
            (self.driver()?, jobs.iter().filter_map(Job::call).copied().collect::<Vec<_>>());
        let (gpu, state) = (&driver.gpu, queue.state());
        let is_recording = state.as_ref().is_ok_and(|state| state.is_recording);
        let queueing = match () {
            _ if is_own_queue => Queueing::Own,
            _ if jobs.iter().all(Job::is_unattended) => Queueing::Unattended,
            _ => Queueing::Attended,
        };
        // SAFETY: a job's buffers are valid until it is completed, or else until the stream has passed it.
        let launch = |state| unsafe { gpu.launch(driver, (queue, state), (&calls, are_reached), queueing) };
        if let Ok(Some(tickets)) = state.clone().and_then(launch).inspect_err(|error| self.poison(error)) {
            let mut is_observed = false;
            for (job, call) in jobs.into_iter().zip(&calls) {
                if is_recording || job.is_unattended() && !driver.is_traced {
                    job.complete(true);
                } else {
                    driver.post(job.observing(tickets[Channel::of(call).index()]));
                    is_observed = true;
                }
            }
            if is_observed && !is_own_queue {
                self.drive_in_background();
            }
            return Ok(());
        }

        // On a communicator that has failed, the serving kernel is what stops the stream.
        let has_failed = driver.segment.check().is_err();
        if !(is_own_queue || has_failed && (is_recording || gpu.failure.lets_streams_go())) {
            let post = &mut |place: &Arc<StreamHold>, count| self.post_in(place, jobs.drain(..count));
            // SAFETY: as above.
            let launch =
                |state| unsafe { gpu.launch_proxy(driver, (queue, state), (&calls, are_reached), post) };
            match state.and_then(launch) {
                Ok(()) => {
                    // Only those that have been recorded are left.
                    jobs.into_iter().for_each(|job| job.complete(true));
                    return driver.segment.check();
                }
                Err(error) => {
                    self.poison(&error);
                    gpu.failure.note_stopped();
                }
            }
        }
        jobs.into_iter().for_each(|job| driver.post(job));
        if !is_own_queue {
            self.drive_in_background();
        }
        driver.segment.check()
    }
}
