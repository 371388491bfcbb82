//! Puts the calls that the proxy makes in a queue, and makes them again in each replay of a graph.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread;
use std::time::{Duration, Instant};

use oxccl_backend::Result;
use oxccl_backend::gpu::{KernelQueue, QueueState};
use oxccl_os::process::{ExitHook, lock};

use super::GpuRuntime;
use crate::exec::{Proxy, Server, StreamHold};
use crate::plan::call::Call;
use crate::runtime::Job;
use crate::runtime::progress::Driver;

#[derive(Default)]
pub(super) struct Proxies {
    /// One for each device.
    all: Vec<Proxy>,
    recordings: Vec<Recording>,
}

/// A serving kernel in a graph, and the calls to make in each replay.
struct Recording {
    server: Arc<Server>,
    runs: u64,
    /// They are never run, only copied.
    jobs: Vec<Job>,
}

impl Proxies {
    pub fn are_idle(&self) -> bool {
        self.all.iter().all(Proxy::is_idle)
    }

    /// Makes any later replay end at once.
    pub fn close(&self) {
        self.recordings.iter().for_each(|recording| recording.server.close());
    }

    /// The jobs of the recorded kernels that have started again, or `None` if no kernel has been recorded.
    pub fn replays(&mut self) -> Option<Vec<Job>> {
        let mut jobs = Vec::new();
        for Recording { server, runs, jobs: recorded } in &mut self.recordings {
            if server.runs() != *runs {
                *runs += 1;
                let place = server.place(*runs);
                // SAFETY: whoever replays a graph keeps its buffers until the replay has ended.
                let replay = |call: &Call| unsafe { Job::unattended(*call, ()) }.in_place(&place).replayed();
                jobs.extend(recorded.iter().filter_map(Job::call).map(replay));
            }
        }
        (!self.recordings.is_empty()).then_some(jobs)
    }

    fn of(&mut self, queue: &dyn KernelQueue) -> Result<&mut Proxy> {
        let device = queue.device();
        Ok(match self.all.iter().position(|proxy| proxy.device().identity() == device.identity()) {
            Some(index) => &mut self.all[index],
            None => self.all.push_mut(Proxy::new(device)?),
        })
    }
}

impl GpuRuntime {
    /// Puts a serving kernel in `queue`. Unless the calls are recorded, `post` gets the place in which to make them,
    /// before another thread can put a later call in the queue.
    pub fn launch_proxy(
        self: &Arc<Self>,
        driver: &Driver,
        (queue, state): (&dyn KernelQueue, QueueState),
        calls: &[Call],
        post: &mut dyn FnMut(&Arc<StreamHold>),
    ) -> Result<()> {
        let _one_at_a_time = lock(&self.submitter);
        let limits = queue.device().gpu().expect("a queue of kernels is a GPU's").prepare()?;
        self.exit_hook.get_or_init(|| self.deliver_sends_at_exit());
        self.among_replays(driver, (queue, state, limits), calls, &mut |calls, _| {
            let mut proxies = lock(&self.proxies);
            let server = proxies.of(queue)?.launch(queue, limits, state.is_recording)?;
            if state.is_recording {
                // SAFETY: these jobs are never run.
                let copy = |call: &Call| unsafe { Job::unattended(Call { device: None, ..*call }, ()) };
                proxies.recordings.push(Recording {
                    server,
                    runs: 0,
                    jobs: calls.iter().map(copy).collect(),
                });
                drop(proxies);
                self.watchdog.wake();
            } else {
                drop(proxies);
                post(&server.place(1));
            }
            Ok(())
        })
    }

    /// A stream may have passed a send whose data is still in this process.
    fn deliver_sends_at_exit(self: &Arc<Self>) -> ExitHook {
        let runtime = Arc::downgrade(self);
        ExitHook::new(Arc::new(move || {
            let (Some(runtime), start) = (runtime.upgrade(), Instant::now()) else { return };
            while runtime.buffered_sends.load(Ordering::Acquire) > 0
                && start.elapsed() < runtime.settings.host_timeout
            {
                thread::sleep(Duration::from_millis(1));
            }
        }))
    }
}
