//! Puts the calls that the proxy makes in a queue, and makes them again in each replay of a graph.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread;
use std::time::{Duration, Instant};

use oxccl_backend::Result;
use oxccl_backend::gpu::{KernelQueue, QueueState};
use oxccl_os::process::{ExitHook, lock};

use super::GpuRuntime;
use crate::exec::{Proxy, ProxyLaunch, StreamHold};
use crate::memory::Mirror;
use crate::plan::call::Call;
use crate::runtime::Job;
use crate::runtime::progress::Driver;

#[derive(Default)]
pub(super) struct Proxies {
    /// One for each device and client.
    all: Vec<(Client, Proxy)>,
    recordings: Vec<Recording>,
}

/// The thread that has serving kernels copy. Each needs a bounce buffer of its own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Client {
    Engine,
    HostFunctions,
}

/// Kernels in a graph, and the calls to make in each replay.
struct Recording {
    launch: Arc<ProxyLaunch>,
    runs: u64,
    /// They are never run, only copied.
    jobs: Vec<Job>,
}

impl Proxies {
    pub fn are_idle(&self) -> bool {
        self.all.iter().all(|(_, proxy)| proxy.is_idle())
    }

    /// Makes any later replay end at once.
    pub fn close(&self) {
        self.recordings.iter().for_each(|recording| recording.launch.close());
    }

    /// The jobs of the recorded kernels that have started again, or `None` if no kernel has been recorded.
    pub fn replays(&mut self) -> Option<Vec<Job>> {
        let mut jobs = Vec::new();
        for Recording { launch, runs, jobs: recorded } in &mut self.recordings {
            if launch.first.runs() != *runs {
                *runs += 1;
                let place = launch.place(*runs);
                // SAFETY: whoever replays a graph keeps its buffers until the replay has ended.
                let replay = |call: &Call| unsafe { Job::unattended(*call, ()) }.in_place(&place).replayed();
                jobs.extend(recorded.iter().filter_map(Job::call).map(replay));
            }
        }
        (!self.recordings.is_empty()).then_some(jobs)
    }

    pub fn of(&mut self, queue: &dyn KernelQueue, client: Client) -> Result<&mut Proxy> {
        let device = queue.device();
        let is_it = |(owner, proxy): &(Client, Proxy)| {
            *owner == client && proxy.device().identity() == device.identity()
        };
        Ok(match self.all.iter().position(is_it) {
            Some(index) => &mut self.all[index].1,
            None => &mut self.all.push_mut((client, Proxy::new(device)?)).1,
        })
    }
}

impl GpuRuntime {
    /// Puts the proxy's kernels for `calls` in `queue`. Unless they are recorded, `post` gets each launch's place in the
    /// queue and its number of calls, before another thread can put a later call in the queue.
    ///
    /// # Safety
    /// As for [`launch`](Self::launch).
    pub unsafe fn launch_proxy(
        self: &Arc<Self>,
        driver: &Driver,
        (queue, state): (&dyn KernelQueue, QueueState),
        (calls, are_reached): (&[Call], bool),
        post: &mut dyn FnMut(&Arc<StreamHold>, usize),
    ) -> Result<()> {
        let submitter = &mut *lock(&self.submitter);
        let limits = queue.device().gpu().expect("a queue of kernels is a GPU's").prepare()?;
        self.exit_hook.get_or_init(|| self.deliver_sends_at_exit());
        submitter.network_memory.add_device(driver, &**queue.device(), limits);
        let serve =
            || lock(&self.proxies).of(queue, Client::Engine)?.launch(queue, limits, state.is_recording);
        // A group's sends and receives run beside its collectives, and so all share one serving kernel.
        let may_have_stages = are_reached && calls.iter().all(|call| call.kind.is_collective());

        self.among_replays(driver, (queue, state, limits), calls, &mut |mut calls, _| {
            while let Some(call) = calls.first() {
                let mut slice_of =
                    |call| may_have_stages.then(|| self.slice_for_kernels(submitter, driver, queue, call))?;
                let slice = slice_of(call);
                let others =
                    calls[1..].iter().take_while(|&call| slice.is_none() && slice_of(call).is_none());
                let together = calls.split_off(..1 + others.count()).expect("it has counted them");
                // The CPU needs no mirror to run a program.
                let collectives =
                    together.iter().filter(|call| call.kind.is_collective() && !self.has_programs());
                let bytes = slice.or(collectives.map(Mirror::bytes_for).max()).unwrap_or(0);
                let mirror = lock(&self.proxies).of(queue, Client::Engine)?.mirror(bytes);
                mirror.into_iter().for_each(|mirror| submitter.network_memory.add_mirror(driver, mirror));
                let first = serve()?;
                // SAFETY: by this function's own condition.
                let stages = slice.map(|slice| unsafe {
                    self.launch_host_stages(submitter, queue, (call, slice), (&first, &serve))
                });
                let stages = stages.transpose().inspect_err(|_| first.abandon())?;
                let launch = Arc::new(ProxyLaunch { first, stages, mirror });
                if state.is_recording {
                    // SAFETY: these jobs are never run.
                    let copy = |call: &Call| unsafe { Job::unattended(Call { device: None, ..*call }, ()) };
                    let jobs = together.iter().map(copy).collect();
                    lock(&self.proxies).recordings.push(Recording { launch, runs: 0, jobs });
                    self.watchdog.wake();
                } else {
                    post(&launch.place(1), together.len());
                }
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
