//! One rank of a trial: it calls, shrinks after each error, and injects its own fault.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, Scope};
use std::time::{Duration, Instant};

use fastrand::Rng;
use oxccl::{Communicator, ErrorKind, Op, Result, Settings, UniqueId};
use oxccl_testkit::hosts::hold_back_data;
use oxccl_tests::Rank;
use oxccl_tests::leaving::{LATE, data_ports};
use oxccl_tests::process::{descriptors, mappings, stop, threads};

use crate::calls::Buffers;
use crate::script::{Fault, FaultKind, Moment, Script, SetUp};

/// The least that each communicator does.
const STEPS: usize = 3;

/// It signals "ended", with how, and then with each of its communicators as the first ranks of its members.
pub fn run(script: &Script, rank: &Rank) {
    let resources = || [threads(), descriptors(), mappings("memfd:oxccl-segment")];
    let mut buffers = Buffers::new(rank.size);
    let (before, fault) = (resources(), script.fault_of(rank.index));
    let is_due = &AtomicBool::new(fault.is_some_and(|fault| fault.moment != Moment::Shrink));
    thread::scope(|scope| {
        let mut worker =
            Worker { script, rank, scope, fault, is_due, steps: 0, comm: None, history: Vec::new() };
        let ending = worker.run(&mut buffers).unwrap_or_else(|error| {
            println!("{error:?}");
            format!("{:?}", error.kind())
        });
        let history: Vec<_> = worker.history.iter().map(|members| format!("{members:?}")).collect();
        rank.signal_with(&format!("ended {}", rank.index), &format!("{ending}\n{}", history.join("\n")));
        // It stays a survivor until every rank has ended.
        if rank.wait_for("over") == "last call" && ending == "Finished" {
            worker.last_call(&mut buffers);
        }
    });
    // What libfabric keeps for the life of the process is its own affair.
    let compared = if script.set_up == SetUp::Ofi { 2.. } else { 0.. };
    let start = Instant::now();
    while resources()[compared.clone()] != before[compared.clone()] {
        assert!(start.elapsed().as_secs() < 60, "{before:?} have become {:?}", resources());
        thread::sleep(Duration::from_millis(20));
    }
}

struct Worker<'scope, 'env> {
    script: &'env Script,
    rank: &'env Rank,
    scope: &'scope Scope<'scope, 'env>,
    /// Until its moment has come.
    fault: Option<Fault>,
    /// This rank's fault is still to occur, so the job must not end.
    is_due: &'env AtomicBool,
    steps: usize,
    comm: Option<Communicator>,
    history: Vec<Vec<usize>>,
}

impl Worker<'_, '_> {
    fn run(&mut self, buffers: &mut Buffers) -> Result<String> {
        let (rank, mut members) = (self.rank, Vec::from_iter(0..self.rank.size));
        if self.script.set_up == SetUp::Ofi {
            // To load the library can take longer than a trial's timeout.
            let mut patient = Settings::from_env()?;
            patient.set("OXCCL_TIMEOUT", "off")?;
            Communicator::join_with(&self.share_id("first id"), rank.index, rank.size, &patient).unwrap();
        }
        let id = self.share_id("id");
        rank.signal(&format!("ready {}", rank.index));
        members.iter().for_each(|other| drop(rank.wait_for(&format!("ready {other}"))));
        self.reach(Moment::StartUp);
        let mut comm = Communicator::join(&id, rank.index, rank.size)?;
        loop {
            self.comm = Some(comm.clone());
            self.history.push(members.clone());
            let error = match self.work(&comm, buffers) {
                Ok(ending) => return Ok(ending.into()),
                Err(error) => error,
            };
            println!("{members:?}: {error:?}");
            assert!(matches!(error.kind(), ErrorKind::RankLost | ErrorKind::Timeout | ErrorKind::Aborted));
            buffers.scribble();
            self.reach(Moment::Shrink);
            let shrunk = comm.shrink(self.script.timeout());
            buffers.assert_still_scribbled();
            let shrunk = shrunk?;
            members = shrunk.former_ranks.iter().map(|&former| members[former]).collect();
            comm = shrunk.comm;
            assert_eq!((members[comm.rank()], members.len()), (rank.index, comm.size()));
        }
    }

    /// Each leaves as soon as its own part is done.
    fn last_call(&mut self, buffers: &mut Buffers) {
        let (comm, (is_late, leaving)) = (self.comm.take().unwrap(), self.script.last_call[self.rank.index]);
        comm.set_timeout(Duration::MAX).unwrap();
        let ports = data_ports(&comm);
        if is_late {
            hold_back_data(&ports, LATE);
        }
        self.rank.signal(&format!("held {}", self.rank.index));
        self.history
            .last()
            .unwrap()
            .iter()
            .for_each(|other| drop(self.rank.wait_for(&format!("held {other}"))));
        buffers.call(&comm, &mut Rng::with_seed(self.script.seed)).unwrap();
        self.rank.signal(&format!("last call {}", self.rank.index));
        leaving.leave(comm);
    }

    fn share_id(&self, event: &str) -> UniqueId {
        if self.rank.index == 0 {
            let id = if self.script.in_namespaces { UniqueId::new() } else { UniqueId::local() };
            self.rank.signal_with(event, &id.unwrap().to_string());
        }
        self.rank.wait_for(event).parse().unwrap()
    }

    fn work(&mut self, comm: &Communicator, buffers: &mut Buffers) -> Result<&'static str> {
        let mut rng = Rng::with_seed(self.script.seed << 8 | self.history.len() as u64);
        let _window = rng.bool().then(|| comm.register(&buffers.input)).transpose()?;
        for step in 0.. {
            if self.reach(Moment::Step(self.steps)) == Some(FaultKind::Leave) {
                self.comm = None;
                return Ok("Left");
            }
            self.steps += 1;
            buffers.call(comm, &mut rng)?;
            let mut is_any_due = [u8::from(self.is_due.load(Ordering::Relaxed))];
            comm.all_reduce(&mut is_any_due, Op::Max)?;
            if step >= STEPS && is_any_due == [0] {
                break;
            }
            // The wait for a late fault must not cost much processor time.
            thread::sleep(Duration::from_millis(step.saturating_sub(8) as u64));
        }
        Ok("Finished")
    }

    /// Starts the delay before this rank's fault, if this is its moment.
    fn reach(&mut self, moment: Moment) -> Option<FaultKind> {
        let Fault { kind, delay, .. } = self.fault.take_if(|fault| fault.moment == moment)?;
        let (rank, is_due) = (self.rank, self.is_due);
        is_due.store(true, Ordering::Relaxed);
        self.scope.spawn(move || {
            thread::sleep(delay);
            rank.signal(&format!("injected {}", rank.index));
            match kind {
                // SAFETY: it touches no memory.
                FaultKind::Kill => _ = unsafe { libc::raise(libc::SIGKILL) },
                FaultKind::Exit => std::process::exit(0),
                FaultKind::Leave => {}
                FaultKind::Stop(_) => stop(),
                FaultKind::Cut(_) => drop(rank.wait_for(&format!("cut {}", rank.index))),
            }
            is_due.store(false, Ordering::Relaxed);
        });
        Some(kind)
    }
}
