//! Functions that the host runs at a place in a GPU's queue, and again in each replay of a graph.
//!
//! The queue gets a serving kernel, which lasts while the function runs and makes its copies. Unlike those of
//! `cudaLaunchHostFunc`, a function may wait for other ranks, since each communicator has a thread of its own.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use oxccl_backend::gpu::{KernelQueue, ReplayOrder};
use oxccl_backend::{Device, Result};
use oxccl_os::process::{lock, spawn};

use super::GpuRuntime;
use super::proxy::Client;
use crate::config::unwind;
use crate::exec::{ProxyLaunch, StreamHold};

const NAP: Duration = Duration::from_micros(50);

/// It must make its copies with the device that it is given.
pub(crate) type HostFunction = Arc<dyn Fn(&dyn Device) -> Result<()> + Send + Sync>;

#[derive(Default)]
pub(super) struct HostFunctions {
    /// Held during a launch. It makes the kernels of all queues and graphs run one after the other.
    order: Mutex<Option<Box<dyn ReplayOrder>>>,
    launches: Mutex<Launches>,
    thread: Mutex<Option<JoinHandle<()>>>,
    is_running: AtomicBool,
    is_closing: AtomicBool,
}

#[derive(Default)]
struct Launches {
    /// The oldest first.
    direct: VecDeque<Launch>,
    recorded: Vec<Launch>,
}

struct Launch {
    kernel: Arc<ProxyLaunch>,
    runs: u64,
    function: HostFunction,
}

impl Launch {
    /// The place in the queue and the function, if the kernel has started again.
    fn take_run(&mut self) -> Option<(Arc<StreamHold>, HostFunction)> {
        (self.kernel.first.runs() != self.runs).then(|| {
            self.runs += 1;
            (self.kernel.place(self.runs), Arc::clone(&self.function))
        })
    }
}

impl Launches {
    fn take_run(&mut self) -> Option<(Arc<StreamHold>, HostFunction)> {
        let direct = self.direct.front_mut().and_then(Launch::take_run);
        direct
            .inspect(|_| drop(self.direct.pop_front()))
            .or_else(|| self.recorded.iter_mut().find_map(Launch::take_run))
    }
}

impl HostFunctions {
    pub fn is_running(&self) -> bool {
        self.is_running.load(Ordering::Acquire)
    }

    /// Ends the thread, and makes the kernels that have yet to start end at once. A function that is running has
    /// ended, or the communicator has failed.
    pub fn close(&self) {
        self.is_closing.store(true, Ordering::Release);
        let Some(thread) = lock(&self.thread).take() else { return };
        thread.thread().unpark();
        let _ = thread.join();
        let Launches { direct, recorded } = std::mem::take(&mut *lock(&self.launches));
        direct.iter().for_each(|launch| launch.kernel.first.abandon());
        recorded.iter().for_each(|launch| launch.kernel.close());
    }
}

impl GpuRuntime {
    /// Makes `function` run after the work that `queue` has, and before later work. The communicator's functions run
    /// in the order of their launches. One that fails ends the communicator, and stops its queue.
    pub fn launch_host_function(
        self: &Arc<Self>,
        queue: &dyn KernelQueue,
        function: HostFunction,
    ) -> Result<()> {
        let (functions, is_recording) = (&self.host_functions, queue.state()?.is_recording);
        let limits = queue.device().gpu().expect("a queue of kernels is a GPU's").prepare()?;
        self.watch()?;
        let (_no_frees, mut order) = (lock(&self.submitter), lock(&functions.order));
        let mut thread = lock(&functions.thread);
        if thread.is_none() {
            let runtime = Arc::clone(self);
            *thread = Some(spawn("oxccl-in-stream", Box::new(move || runtime.run_host_functions()))?);
        }
        if order.is_none() && limits.orders_replays {
            *order = queue.new_replay_order()?;
        }
        order.as_deref_mut().map(|order| queue.follow(order)).transpose()?;
        self.has_untracked_kernels.store(true, Ordering::Release);
        let first =
            lock(&self.proxies).of(queue, Client::HostFunctions)?.launch(queue, limits, is_recording)?;
        let launch =
            Launch { kernel: Arc::new(ProxyLaunch { first, stages: None, mirror: None }), runs: 0, function };
        match &mut *lock(&functions.launches) {
            launches if is_recording => launches.recorded.push(launch),
            launches => launches.direct.push_back(launch),
        }
        thread.iter().for_each(|thread| thread.thread().unpark());
        order.as_deref_mut().map_or(Ok(()), |order| queue.append_to(order))
    }

    /// Waits for the functions that have been launched or replayed, unless the communicator fails.
    pub fn wait_for_host_functions(&self) -> Result<()> {
        let functions = &self.host_functions;
        loop {
            let is_replaying =
                lock(&functions.order).as_deref().map_or(Ok(false), ReplayOrder::is_pending)?;
            let is_queued = !lock(&functions.launches).direct.is_empty();
            if !(is_replaying || is_queued || functions.is_running()) {
                return Ok(());
            }
            self.check()?;
            thread::sleep(NAP);
        }
    }

    fn run_host_functions(&self) {
        let (functions, mut last_run) = (&self.host_functions, Instant::now());
        while !functions.is_closing.load(Ordering::Acquire) {
            let mut launches = lock(&functions.launches);
            let (run, is_idle) =
                (launches.take_run(), launches.direct.is_empty() && launches.recorded.is_empty());
            // Under the lock, so that a function is never seen as neither queued nor running.
            functions.is_running.store(run.is_some(), Ordering::Release);
            drop(launches);
            if let Some((place, function)) = run {
                self.run_host_function(&place, &*function);
                last_run = Instant::now();
                continue;
            }
            match self.nap_between_polls(last_run) {
                nap if nap.is_zero() => thread::yield_now(),
                _ if is_idle => {
                    thread::park();
                    last_run = Instant::now();
                }
                nap => thread::park_timeout(nap),
            }
        }
        functions.is_running.store(false, Ordering::Release);
    }

    fn run_host_function(&self, place: &Arc<StreamHold>, function: &dyn Fn(&dyn Device) -> Result<()>) {
        if let Err(error) =
            unwind::as_error(self.rank, || self.check().and_then(|()| function(&*place.device)))
        {
            self.failure.keep(place);
            self.poison(&error);
        }
    }
}
