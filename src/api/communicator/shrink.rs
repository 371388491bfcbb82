//! Shrinking a communicator to its surviving ranks. This file gives an [`Election`] its I/O and its clock,
//! and runs the start-ups that it asks for.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use oxccl_backend::{Error, ErrorKind, Result, error};
use oxccl_os::process::lock;

use super::Joining;
use crate::bootstrap::launch::Launch;
use crate::bootstrap::rendezvous::Rendezvous;
use crate::config::backends;
use crate::config::deadline::finite_timeout;
use crate::config::format::{pretty_duration, printable};
use crate::config::if_built::IfNetwork;
use crate::config::log::{Level, log};
use crate::control::election::{Election, Liveness, Plan, Vote};
use crate::{Communicator, Settings, UniqueId, control};

/// The shortest and the longest sleep between polls. Sleeps grow while this rank's state does not change.
const BACKOFF: (Duration, Duration) = (Duration::from_micros(200), Duration::from_millis(20));

/// A longer gap between polls means that this rank was suspended, and does not count against its peers.
const LONGEST_TICK: Duration = Duration::from_millis(100);

/// What [`Communicator::shrink`] gives each survivor.
#[derive(Debug)]
#[non_exhaustive]
pub struct Shrunk {
    /// It has the former communicator's settings and timeout.
    pub comm: Communicator,
    /// The former rank of each new rank, in ascending order.
    pub former_ranks: Vec<usize>,
}

/// What a communicator keeps of its own shrink, and of those that led to it.
#[derive(Default)]
pub(super) struct ShrinkState {
    has_shrunk: AtomicBool,
    is_aborted: AtomicBool,
    /// The control threads of former communicators. They tell latecomers the outcome, since a closed port
    /// would look like a death. The flag is set if an excluded rank may still ask.
    ancestors: Mutex<Vec<(IfNetwork<Arc<control::Running>>, bool)>>,
}

impl ShrinkState {
    /// Ends a shrink that is under way.
    pub fn abort(&self) {
        self.is_aborted.store(true, Ordering::Relaxed);
    }

    pub fn inherit(&self, parent: &Self) {
        lock(&self.ancestors).clone_from(&lock(&parent.ancestors));
    }
}

impl Communicator {
    /// Ends this communicator, if an error has not, and makes one of the ranks that call this in time.
    /// All of them get the same one, whoever dies or stalls meanwhile. A rank can call it once.
    ///
    /// A rank that has died, exited or dropped the communicator is not waited for. Any other has `patience`
    /// to call this, and is then left out: if it calls later it gets [`ErrorKind::Excluded`]. The ranks that
    /// call must outnumber the others that may be alive, or may have shrunk without them, or they get
    /// [`ErrorKind::NoQuorum`]. It does not work over the MPI transport.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// let [lost, left] = oxccl::Communicator::local(2)?.try_into().unwrap();
    /// drop(lost);
    /// assert!(left.barrier().is_err());
    /// let shrunk = left.shrink(Duration::from_secs(10))?;
    /// assert_eq!(shrunk.former_ranks, [1]);
    /// shrunk.comm.barrier()?;
    /// # Ok::<(), oxccl::Error>(())
    /// ```
    pub fn shrink(&self, patience: Duration) -> Result<Shrunk> {
        self.shrink_without(&[], patience)
    }

    /// Like [`shrink`](Self::shrink), but the `absent` ranks count as dead: they are not waited for, and
    /// are no part of any majority. All who call it must name the same ones, and those must never shrink.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// let [_stuck, left] = oxccl::Communicator::local(2)?.try_into().unwrap();
    /// assert!(left.shrink_without(&[1], Duration::from_secs(10)).is_err());
    /// assert_eq!(left.shrink_without(&[0], Duration::from_secs(10))?.former_ranks, [1]);
    /// # Ok::<(), oxccl::Error>(())
    /// ```
    pub fn shrink_without(&self, absent: &[usize], patience: Duration) -> Result<Shrunk> {
        self.driver()?;
        if let Some(&rank) = absent.iter().find(|&&rank| rank == self.rank || rank >= self.size) {
            return Err(error!(InvalidArgument, "shrink: {} is not another of the ranks", rank as isize));
        }
        backends::require_survival(self.settings())?;
        if patience < Duration::from_millis(1) {
            return Err(error!(InvalidArgument, "shrink: the patience must be at least 1 ms"));
        }
        let shrink_state = &self.member.shrink_state;
        if shrink_state.has_shrunk.swap(true, Ordering::Relaxed) {
            return Err(error!(InvalidUsage, "this rank has called shrink on this communicator already"));
        }
        shrink_state.is_aborted.store(false, Ordering::Relaxed);
        // If a peer has died, report that to the others: it says more than an abort.
        let reason = self.status().err();
        self.poison(
            &reason.unwrap_or_else(|| error!(Aborted, "rank {} is shrinking the communicator", self.rank)),
        );
        self.let_streams_go();

        let mut election = Election::new(self.rank, self.size, patience);
        absent.iter().for_each(|&rank| election.learn(rank, Liveness::GoneAndHeard));
        let mut shrinking =
            Shrinking { former: self, patience, election, attempts: Vec::new(), own_id: None, failure: None };
        let outcome = shrinking.elect();
        shrinking.leave();
        shrinking.conclude(&outcome?)
    }

    /// The settings for a start-up among some of these ranks: a finite timeout, and no address but the one in
    /// use.
    #[doc(hidden)]
    pub fn settings_for_subset(&self) -> Settings {
        let mut settings = self.settings().clone();
        settings.own_ip = Some(self.member.own_ip.unwrap_or_else(oxccl_os::net::loopback));
        settings.timeout = finite_timeout(settings.timeout);
        settings
    }

    /// Joins a communicator of some of these ranks. It starts up with
    /// [`settings_for_subset`](Self::settings_for_subset), and then has this communicator's settings.
    #[doc(hidden)]
    pub fn join_subset(&self, id: UniqueId, rank: usize, size: usize) -> Result<Self> {
        let subset_settings = self.settings_for_subset();
        let group = Launch { id, rank, size }.form(&subset_settings, subset_settings.timeout, None)?;
        Ok(Self::new(group, self.settings()))
    }
}

/// An attempt to start the communicator that one plan proposes.
struct Attempt {
    origin: u64,
    joining: Joining,
    formed: Option<Communicator>,
}

impl Drop for Attempt {
    /// Fails an unused communicator, so that dropping it waits for no peer.
    fn drop(&mut self) {
        if let Some(comm) = &self.formed {
            comm.poison(&error!(RankLost, "rank {} has given up the shrink", comm.rank));
        }
    }
}

struct Shrinking<'a> {
    former: &'a Communicator,
    patience: Duration,
    election: Election,
    attempts: Vec<Attempt>,
    /// The last id that this rank created as the leader.
    own_id: Option<UniqueId>,
    /// The error of the last start-up that failed.
    failure: Option<Error>,
}

impl Shrinking<'_> {
    fn elect(&mut self) -> Result<Plan> {
        let (former, start) = (self.former, Instant::now());
        let (mut last_step, mut last_change) = (start, start);
        let warn_after = former.settings().warn_after;
        loop {
            if former.member.shrink_state.is_aborted.load(Ordering::Relaxed) {
                return Err(error!(Aborted, "rank {} aborted the shrink", former.rank));
            }
            self.listen()?;
            let now = Instant::now();
            let mut new_id = || replace_id(&mut self.own_id, former);
            match (self.election.step((now - last_step).min(LONGEST_TICK), &mut new_id), &self.failure) {
                (Ok(None), _) => {}
                (Ok(Some(plan)), _) => return Ok(plan),
                (Err(error), Some(cause)) if error.kind() == ErrorKind::System => {
                    return Err(error!(System, "{error}: {cause}"));
                }
                (Err(error), _) => return Err(error),
            }
            if self.publish() {
                last_change = now;
            }
            self.form()?;
            if (last_step - start..now - start).contains(&warn_after) {
                let (waited, missing) = (pretty_duration(warn_after), self.election.missing());
                log!(Level::Warn, "rank {} has waited {waited} to shrink; missing: {missing}", former.rank);
            }
            last_step = now;
            thread::sleep(((now - last_change) / 4).clamp(BACKOFF.0, BACKOFF.1));
        }
    }

    fn listen(&mut self) -> Result<()> {
        let (former, size, election) = (self.former, self.former.size, &mut self.election);
        let wanted: Vec<_> = (0..size).filter(|&rank| election.listens_to(rank)).collect();
        let mut take = |rank, notice: &[u8], liveness| {
            if let Some(vote) = Vote::decode(notice, size) {
                election.hear(rank, vote);
            }
            election.learn(rank, liveness);
        };
        if let Some(running) = &former.member.control {
            return running.control.read_notices(&wanted, &mut take);
        }
        let segment = &former.member.driver.segment;
        for rank in 0..size {
            // Check liveness first, so that the notice read from a departed rank is its final one.
            let liveness = segment.absence(rank).map_or(Liveness::MayLive, |_| Liveness::GoneAndHeard);
            take(rank, &segment.notice(rank).read(), liveness);
        }
        Ok(())
    }

    fn publish(&mut self) -> bool {
        let Some(notice) = self.election.news().map(Vote::encode) else { return false };
        match &self.former.member.control {
            Some(running) => running.control.post_notice(notice),
            None => self.former.member.driver.segment.notice(self.former.rank).post(&notice),
        }
        true
    }

    /// Keeps one start-up under way, for the plan that the election is forming.
    fn form(&mut self) -> Result<()> {
        let plan = self.election.forming();
        match (self.attempts.last_mut(), plan) {
            (Some(attempt), Some(plan)) if attempt.origin == plan.origin => {
                if attempt.joining.is_done() {
                    let outcome = attempt.joining.wait();
                    self.election.report(outcome.is_ok());
                    attempt.formed = outcome.map_err(|error| self.failure = Some(error)).ok();
                }
            }
            (last, _) => {
                last.inspect(|attempt| attempt.joining.abort());
                if let Some(plan) = plan {
                    self.attempts.push(Attempt {
                        origin: plan.origin,
                        joining: self.join(plan)?,
                        formed: None,
                    });
                }
            }
        }
        Ok(())
    }

    fn join(&self, plan: &Plan) -> Result<Joining> {
        let (members, settings) = (plan.members(), self.former.settings().clone());
        let rank = members.partition_point(|&member| member < self.former.rank);
        let launch = Launch { id: printable(&plan.id).parse()?, rank, size: members.len() };
        let (timeout, crowded) = (self.former.timeout()?.max(self.patience), self.former.member.crowded);
        let subset_settings = self.former.settings_for_subset();
        Joining::start(Box::new(move |abort| {
            let mut group = launch.form(&subset_settings, timeout, Some(abort))?;
            // A parent's other ranks may still compete for the same cores.
            group.crowded |= crowded;
            Ok(Communicator::new(group, &settings))
        }))
    }

    fn leave(&mut self) {
        self.election.withdraw();
        self.publish();
        self.former.member.control.iter().for_each(|running| running.control.end_notices());
        self.own_id.iter().for_each(Rendezvous::retire);
    }

    fn conclude(&mut self, plan: &Plan) -> Result<Shrunk> {
        let (former, former_ranks) = (self.former, plan.members());
        let (rank, size) = (former.rank, former_ranks.len());
        let attempt = self.attempts.iter_mut().find(|attempt| attempt.origin == plan.origin);
        let Some(comm) = attempt.and_then(|attempt| attempt.formed.take()) else {
            return Err(error!(
                Excluded,
                "rank {rank} was left out: the communicator has shrunk to {size} of its {} ranks",
                former.size
            ));
        };
        // If no live rank was left out, all have learnt the outcome of the previous shrink.
        let may_have_latecomers = !plan.leaves_none_behind;
        let mut ancestors = lock(&former.member.shrink_state.ancestors).clone();
        ancestors.retain_mut(|(_, is_needed)| {
            *is_needed |= may_have_latecomers;
            *is_needed
        });
        ancestors.extend(former.member.control.clone().map(|running| (running, may_have_latecomers)));
        *lock(&comm.member.shrink_state.ancestors) = ancestors;
        comm.set_timeout(former.timeout()?)?;
        log!(Level::Info, "rank {rank} of {} is now rank {} of {size}", former.size, comm.rank);
        Ok(Shrunk { comm, former_ranks })
    }
}

/// Replaces the leader's id. Ranks that have used only loopback open no outside port for it.
fn replace_id(last: &mut Option<UniqueId>, former: &Communicator) -> Result<Vec<u8>> {
    last.iter().for_each(Rendezvous::retire);
    Ok(last.insert(UniqueId::new_with(&former.settings_for_subset())?).to_string().into())
}
