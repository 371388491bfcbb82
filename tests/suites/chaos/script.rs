//! What happens in one trial, drawn from its seed.

use std::time::Duration;

use fastrand::Rng;
use oxccl_testkit::hosts::{Hosts, PORTS};
use oxccl_tests::Job;
use oxccl_tests::leaving::Leaving;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SetUp {
    Shm,
    Tcp,
    Mixed,
    Ofi,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FaultKind {
    Kill,
    /// `exit`, with the communicator alive.
    Exit,
    /// It drops the communicator between two calls, and lives on.
    Leave,
    /// For so long, or until all who run have ended.
    Stop(Option<Duration>),
    /// Its host's link, for so long or for good.
    Cut(Option<Duration>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Moment {
    StartUp,
    /// Counted over all of the victim's communicators.
    Step(usize),
    Shrink,
}

#[derive(Clone, Copy, Debug)]
pub struct Fault {
    pub victim: usize,
    pub kind: FaultKind,
    /// The fault occurs `delay` after this begins.
    pub moment: Moment,
    pub delay: Duration,
}

#[derive(Debug)]
pub struct Script {
    pub seed: u64,
    pub set_up: SetUp,
    /// Each rank's host.
    pub layout: Vec<usize>,
    pub in_namespaces: bool,
    /// At most one for a rank.
    pub faults: Vec<Fault>,
    /// The packets that each host loses, in percent.
    pub loss: u32,
    /// For each rank: whether the data of the last call comes late to its host, and how it leaves after it.
    pub last_call: Vec<(bool, Leaving)>,
}

/// No rank may be excluded for a stop of up to this long.
const BRIEF_STOP: Duration = Duration::from_millis(50);

impl Fault {
    fn needs_timeouts(&self) -> bool {
        match self.kind {
            _ if self.moment == Moment::StartUp => true,
            FaultKind::Kill | FaultKind::Exit | FaultKind::Leave => false,
            FaultKind::Stop(length) => length.is_none_or(|length| length > BRIEF_STOP),
            FaultKind::Cut(_) => true,
        }
    }

    pub fn is_fatal(&self) -> bool {
        matches!(self.kind, FaultKind::Kill | FaultKind::Exit | FaultKind::Leave)
    }
}

impl Script {
    pub fn draw(seed: u64, in_namespaces: bool) -> Self {
        use SetUp::*;
        let mut rng = Rng::with_seed(seed);
        let set_up = [if in_namespaces { Ofi } else { Shm }, Tcp, Mixed][seed as usize % 3];
        let size = rng.usize(3..=5);
        let hosts = if set_up == Mixed { rng.usize(2..size) } else { size };
        let mut victims = Vec::from_iter(0..size);
        rng.shuffle(&mut victims);
        let (mut faults, count) = (Vec::new(), rng.usize(1..size.min(4)));
        for &victim in &victims[..count] {
            let moment = match rng.u32(..16) {
                0 if count == 1 => Moment::StartUp,
                0..11 if !faults.is_empty() => Moment::Shrink,
                _ => Moment::Step(rng.usize(1..8)),
            };
            let length = match rng.u32(..3) {
                0 => Some(BRIEF_STOP.mul_f32(rng.f32())),
                1 => Some(Duration::from_millis(rng.u64(1000..5000))),
                _ => None,
            };
            let kind = match rng.u32(..if in_namespaces { 14 } else { 8 }) {
                0..3 => FaultKind::Kill,
                3 if matches!(moment, Moment::Step(_)) => FaultKind::Leave,
                3..6 => FaultKind::Exit,
                6..8 => FaultKind::Stop(length),
                _ => FaultKind::Cut(length),
            };
            // From microseconds to the whole of a slow shrink.
            let longest = if matches!(moment, Moment::Step(_)) { rng.u32(6..12) } else { rng.u32(9..17) };
            faults.push(Fault {
                victim,
                kind,
                moment,
                delay: Duration::from_micros(rng.u64(..1 << longest)),
            });
        }
        let layout = (0..size).map(|rank| rank % hosts).collect();
        let mut script = Self { seed, set_up, layout, in_namespaces, faults, loss: 0, last_call: Vec::new() };
        if in_namespaces && rng.u32(..3) == 0 {
            // Loss would outlast the short timeouts that other faults need.
            script.faults.retain(|fault| !fault.needs_timeouts());
            script.loss = rng.u32(1..=10);
        }
        // libfabric gives the acknowledgement from a rank that has died only moments.
        let ways = Leaving::ALL.len() - usize::from(set_up == Ofi);
        script.last_call =
            (0..size).map(|_| (in_namespaces && rng.bool(), Leaving::ALL[rng.usize(..ways)])).collect();
        script
    }

    pub fn size(&self) -> usize {
        self.layout.len()
    }

    pub fn fault_of(&self, rank: usize) -> Option<Fault> {
        self.faults.iter().copied().find(|fault| fault.victim == rank)
    }

    /// Whether some fault can be found only by a timeout.
    pub fn needs_timeouts(&self) -> bool {
        self.faults.iter().any(Fault::needs_timeouts)
    }

    pub fn cuts_a_link(&self) -> bool {
        self.faults.iter().any(|fault| matches!(fault.kind, FaultKind::Cut(_)))
    }

    /// The timeout of calls and of shrinks. Unless they are needed, a wait for them is a hang.
    pub fn timeout(&self) -> Duration {
        Duration::from_secs(if self.needs_timeouts() { 2 } else { 3600 })
    }

    pub fn job(&self) -> Job {
        let mut job = match self.in_namespaces {
            true => {
                let plan = Hosts::plan(self.layout.iter().max().unwrap() + 1).lossy(self.loss);
                Job::on_hosts(plan, &self.layout).env("OXCCL_PORTS", PORTS)
            }
            false => Job::new(self.size()),
        };
        job = job.env("OXCCL_KERNEL_COPY", "on");
        for (rank, host) in self.layout.iter().enumerate() {
            let variables = match self.set_up {
                SetUp::Shm => vec![],
                SetUp::Tcp => vec![("OXCCL_TRANSPORT", "tcp".into())],
                SetUp::Mixed => vec![("OXCCL_HOST_ID", host.to_string())],
                SetUp::Ofi => oxccl_tests::over_libfabric(),
            };
            job = variables.into_iter().fold(job, |job, (name, value)| job.rank_env(rank, name, value));
        }
        job.deadline(Duration::from_secs(120))
            .env("OXCCL_TIMEOUT", self.timeout().as_secs().to_string())
            .env("OXCCL_HOST_TIMEOUT", if self.cuts_a_link() { "3s" } else { "" })
    }
}
