//! Jobs whose ranks are killed, stopped, cut off or leave at random moments, and shrink to go on. Some
//! lose packets throughout. The survivors make a last call, whose data may come late, and leave in every way.
//!
//! A trial fails on a hang, a wrong result, a buffer that changes after its call, survivors that differ in
//! their communicators, a healthy rank that is lost, or a thread, descriptor or mapping left behind.
//! `TEST_CHAOS_SEEDS=FIRST..END` chooses the trials. A seed fixes the faults, but not the scheduler.

mod calls;
mod rank;
mod script;

use std::env;
use std::ops::Range;
use std::time::Instant;

use oxccl_tests::Running;

use script::{Fault, FaultKind, Moment, Script, SetUp};

#[test]
fn on_loopback() {
    run_trials(0..9, false);
}

#[test]
#[ignore = "needs root and libfabric"]
fn in_namespaces() {
    run_trials(0..6, true);
}

fn run_trials(usual: Range<u64>, in_namespaces: bool) {
    let seeds = env::var("TEST_CHAOS_SEEDS").map_or(usual, |seeds| {
        let (first, end) = seeds.split_once("..").expect("TEST_CHAOS_SEEDS is FIRST..END");
        first.parse().unwrap()..end.parse().unwrap()
    });
    for script in seeds.map(|seed| Script::draw(seed, in_namespaces)) {
        script.job().supervise(|rank| rank::run(&script, rank), |job| supervise(&script, job));
    }
}

/// How a rank that is alive has ended, and the members of each communicator that it has had.
#[derive(Debug)]
struct Report {
    ending: String,
    history: Vec<String>,
}

fn event(job: &Running, name: &str, rank: usize) -> Option<String> {
    job.heard(&format!("{name} {rank}"))
}

fn supervise(script: &Script, job: &mut Running) {
    println!("{script:?}");
    let mut injections: Vec<_> =
        script.faults.iter().map(|&fault| Injection { fault, began: None, is_over: false }).collect();
    job.wait_until("the end of every rank", || {
        injections.iter_mut().for_each(|injection| injection.poll(script, job));
        let is_asleep = |rank| {
            injections.iter().any(|injection| injection.fault.victim == rank && injection.is_stopped())
        };
        let has_ended = |rank| job.status(rank).is_some() || event(job, "ended", rank).is_some();
        if !(0..job.size()).all(|rank| has_ended(rank) || is_asleep(rank)) {
            return None;
        }
        let is_settled = injections.iter().all(|injection| !injection.is_stopped());
        injections
            .iter_mut()
            .filter(|injection| injection.is_stopped())
            .for_each(|injection| injection.end(script, job));
        is_settled.then_some(())
    });
    // Before anybody lets go of a communicator.
    let report = |rank| {
        let text = event(job, "ended", rank).filter(|_| job.status(rank).is_none())?;
        let mut lines = text.lines().map(String::from);
        Some(Report { ending: lines.next()?, history: lines.collect() })
    };
    let reports: Vec<_> = (0..job.size()).map(report).collect();
    check_reports(script, &reports);

    let has_last_call = can_make_a_last_call(script, &reports);
    job.signal_with("over", if has_last_call { "last call" } else { "" });
    job.wait_until("the exit of every rank", || {
        // A fault may occur after its victim has ended.
        injections.iter_mut().for_each(|injection| injection.poll(script, job));
        // A rank that leaves waits until its peers can be reached.
        injections
            .iter_mut()
            .filter(|injection| injection.lasts())
            .for_each(|injection| injection.end(script, job));
        (0..job.size()).all(|rank| job.status(rank).is_some()).then_some(())
    });
    for Injection { fault, began, .. } in &injections {
        if fault.kind == FaultKind::Kill && began.is_some() {
            job.wait(fault.victim);
        }
    }
    job.finish();
    for (rank, report) in reports.iter().enumerate().filter(|_| has_last_call) {
        let was_in_it = report.as_ref().is_some_and(|report| report.ending == "Finished");
        assert_eq!(event(job, "last call", rank).is_some(), was_in_it, "rank {rank}");
    }
    let shrinks =
        reports.iter().flatten().map(|report| report.history.len()).max().unwrap_or(0).saturating_sub(1);
    let endings: Vec<_> =
        reports.iter().map(|report| report.as_ref().map_or("Dead", |r| &r.ending)).collect();
    let injected = injections.iter().filter(|injection| injection.began.is_some()).count();
    let (Script { seed, set_up, loss, .. }, last_calls) = (script, u8::from(has_last_call));
    println!(
        "trial {seed} over {set_up:?}: {injected} faults, {shrinks} shrinks, {last_calls} final, {loss} % loss, {endings:?}"
    );
}

/// Whether all members of the last communicator have finished in it, and no fault can reach it any more.
fn can_make_a_last_call(script: &Script, reports: &[Option<Report>]) -> bool {
    let has_finished =
        |rank: &usize| reports[*rank].as_ref().is_some_and(|report| report.ending == "Finished");
    let members: Vec<_> = (0..reports.len()).filter(has_finished).collect();
    let is_last = |&rank: &usize| {
        reports[rank].iter().all(|report| report.history.last() == Some(&format!("{members:?}")))
    };
    !script.cuts_a_link() && !members.is_empty() && members.iter().all(is_last)
}

/// The supervisor's part in a fault: it cuts and mends links, and resumes ranks.
struct Injection {
    fault: Fault,
    began: Option<Instant>,
    is_over: bool,
}

impl Injection {
    fn lasts(&self) -> bool {
        matches!(self.fault.kind, FaultKind::Stop(_) | FaultKind::Cut(_))
            && self.began.is_some()
            && !self.is_over
    }

    fn is_stopped(&self) -> bool {
        matches!(self.fault.kind, FaultKind::Stop(_)) && self.lasts()
    }

    fn poll(&mut self, script: &Script, job: &Running) {
        let Fault { victim, kind, .. } = self.fault;
        match (self.began, kind) {
            (None, _) if event(job, "injected", victim).is_none() => return,
            (None, FaultKind::Stop(_)) => job.wait_until_stopped(victim),
            (None, FaultKind::Cut(_)) => {
                job.hosts().cut(script.layout[victim]);
                job.signal(&format!("cut {victim}"));
            }
            (Some(began), FaultKind::Stop(Some(length)) | FaultKind::Cut(Some(length)))
                if !self.is_over && began.elapsed() >= length =>
            {
                self.end(script, job)
            }
            _ => {}
        }
        self.began.get_or_insert_with(Instant::now);
    }

    fn end(&mut self, script: &Script, job: &Running) {
        match self.fault.kind {
            FaultKind::Cut(_) => job.hosts().mend(script.layout[self.fault.victim]),
            _ => job.resume(self.fault.victim),
        }
        self.is_over = true;
    }
}

fn check_reports(script: &Script, reports: &[Option<Report>]) {
    let survivors: Vec<_> = reports.iter().flatten().collect();
    for (one, other) in survivors.iter().flat_map(|one| survivors.iter().map(move |other| (one, other))) {
        let agree = one.history.iter().zip(&other.history).all(|(ours, theirs)| ours == theirs);
        assert!(agree, "survivors have had different communicators: {reports:#?}");
    }
    let have_all_joined = reports.iter().flatten().all(|report| !report.history.is_empty());
    for (rank, report) in reports.iter().enumerate() {
        let allowed: &[_] = match report {
            _ if script.fault_of(rank).is_some_and(|fault| fault.is_fatal()) => continue,
            None => panic!("rank {rank} has crashed"),
            Some(report) if report.history.is_empty() && script.faults[0].moment == Moment::StartUp => {
                &["RankLost", "Timeout", "System"]
            }
            // A busy machine may be too slow for a short timeout.
            Some(report) if report.history.is_empty() && script.needs_timeouts() => &["Timeout", "RankLost"],
            Some(_) if have_all_joined && must_finish(script, rank) => &["Finished"],
            Some(_) => &["Finished", "Excluded", "NoQuorum"],
        };
        let ending = report.as_ref().map_or("", |report| &report.ending);
        assert!(
            allowed.contains(&ending),
            "rank {rank} should have ended as one of {allowed:?}: {reports:#?}"
        );
    }
}

/// If every loss is certain, or this rank is in a majority that one fault does not touch.
fn must_finish(script: &Script, rank: usize) -> bool {
    match script.faults[..] {
        _ if !script.needs_timeouts() => {
            // Over a network, as many as go unheard must be left. Loss can hide how they went for too long.
            let doomed = script.faults.iter().filter(|fault| fault.is_fatal()).count();
            script.set_up == SetUp::Shm || 2 * doomed + usize::from(script.loss > 0) <= script.size()
        }
        [Fault { moment: Moment::StartUp, .. }] => false,
        [Fault { kind: FaultKind::Stop(_), victim, .. }] => rank != victim,
        [Fault { kind: FaultKind::Cut(None), victim, .. }] => {
            let is_cut_off = |rank: usize| script.layout[rank] == script.layout[victim];
            let on_its_side = (0..script.size()).filter(|&other| is_cut_off(other) == is_cut_off(rank));
            2 * on_its_side.count() > script.size()
        }
        _ => false,
    }
}
