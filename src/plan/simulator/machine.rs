//! Charges time for steps.
//!
//! A rank has one core, and runs ahead of the simulation's clock until it has to wait. Only the links are
//! shared, so only their use goes through the queue of events. A message leaves once both ends have
//! posted it, and takes its turn first on the sender's link and then on the receiver's.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use super::cluster::{LOCAL_LATENCY, LOCAL_OVERHEAD, Link, MEMORY_SPEED, STEP, Scenario};
use crate::plan::pairing::Pairing;
use crate::plan::{Exchange, Hosts, Plan, Step, Steps, Task};

pub struct Outcome {
    pub algorithm: &'static str,
    /// From when all ranks start until the last returns.
    pub time: f64,
    /// The most bytes that a host sends.
    pub sent: usize,
    /// The most ranks on other hosts that a rank sends to or receives from.
    pub connections: usize,
    /// A rank's scratch memory, and the longest round of steps.
    pub memory: usize,
}

/// A step, with no more than its timing depends on.
#[derive(Clone, Copy)]
enum Action {
    Work(f64),
    Post {
        sends: bool,
        peer: u32,
        group: u8,
        bytes: u32,
    },
    Await(usize),
    /// Sets a flag to a number of messages.
    Raise(Flag, u64),
    /// Waits until a range of the host's ranks have each set a flag to so many or more.
    Watch {
        flag: Flag,
        count: u64,
        ranks: (u16, u16),
    },
}

#[derive(Clone, Copy)]
enum Flag {
    Signal,
    Release,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct End {
    rank: u32,
    group: u8,
}

/// A message between hosts reaches a link. Events are ordered by their fields.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Event {
    /// The bits of a positive float, which sort as it does.
    time: u64,
    has_left: bool,
    sender: End,
    receiver: End,
    bytes: u32,
}

#[derive(Default)]
struct Group {
    pending: usize,
    /// When each transfer finished, and the work that this leaves the rank.
    finished: Vec<(f64, f64)>,
}

struct Rank {
    task: Task,
    time: f64,
    next_round: usize,
    actions: VecDeque<Action>,
    groups: [Group; crate::plan::Link::MAX_DEPTH],
    /// The exchange whose steps were last written, and the number of its first message.
    exchange: (Exchange, u64),
    /// By [`Flag`]: when it passed each number of messages.
    flags: [Vec<f64>; 2],
    /// By rank.
    connected: Vec<bool>,
}

#[derive(Clone, Default)]
struct Host {
    /// When its link is next free, each way.
    sending_until: f64,
    receiving_until: f64,
    sent: usize,
}

struct Machine<'a> {
    layout: &'a Hosts,
    link: Link,
    plan: Plan,
    ranks: Vec<Rank>,
    hosts: Vec<Host>,
    /// With the time of each post.
    pairing: Pairing<(End, f64)>,
    events: BinaryHeap<Reverse<Event>>,
    runnable: VecDeque<usize>,
    steps: Steps,
    longest_round: usize,
}

pub fn simulate(scenario: &Scenario) -> Outcome {
    run(scenario, Plan::new(&scenario.task(0), scenario.forced))
}

pub fn run(scenario: &Scenario, plan: Plan) -> Outcome {
    let rank = |rank| Rank {
        task: scenario.task(rank),
        time: 0.0,
        next_round: 0,
        actions: VecDeque::new(),
        groups: Default::default(),
        exchange: Default::default(),
        flags: Default::default(),
        connected: vec![false; scenario.size],
    };
    let mut machine = Machine {
        layout: &scenario.topology.hosts,
        link: scenario.link,
        plan,
        ranks: (0..scenario.size).map(rank).collect(),
        hosts: vec![Host::default(); scenario.topology.hosts.count()],
        pairing: Pairing::new(scenario.size),
        events: BinaryHeap::new(),
        runnable: (0..scenario.size).collect(),
        steps: Steps::default(),
        longest_round: 0,
    };
    loop {
        while let Some(rank) = machine.runnable.pop_front() {
            machine.advance(rank);
        }
        let Some(Reverse(event)) = machine.events.pop() else { break };
        machine.carry(event);
    }
    let Machine { ranks, hosts, longest_round, .. } = machine;
    assert!(ranks.iter().all(|rank| rank.actions.is_empty()), "{} deadlocks", plan.algorithm());
    let connections = |rank: &Rank| rank.connected.iter().filter(|&&is_connected| is_connected).count();
    Outcome {
        algorithm: plan.algorithm(),
        time: ranks.iter().map(|rank| rank.time).fold(0.0, f64::max),
        sent: hosts.iter().map(|host| host.sent).max().unwrap_or(0),
        connections: ranks.iter().map(connections).max().unwrap_or(0),
        memory: scenario.topology.scratch() + longest_round,
    }
}

impl Machine<'_> {
    /// Runs a rank until it waits or returns.
    fn advance(&mut self, index: usize) {
        let neighbours = self.layout.members(self.layout.place(index).0);
        while let Some(action) = self.next_action(index) {
            let rank = &mut self.ranks[index];
            match action {
                Action::Work(time) => rank.time += time,
                Action::Post { sends, peer, group, bytes } => {
                    self.post(End { rank: index as u32, group }, peer as usize, sends, bytes)
                }
                Action::Await(group) if rank.groups[group].pending > 0 => {
                    return rank.actions.push_front(action);
                }
                Action::Await(group) => {
                    let finished = &mut rank.groups[group].finished;
                    finished.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
                    rank.time = finished.drain(..).fold(rank.time, |now, (time, work)| now.max(time) + work);
                }
                Action::Raise(flag, count) => {
                    rank.time += LOCAL_OVERHEAD;
                    rank.flags[flag as usize].resize(count as usize, rank.time + LOCAL_LATENCY);
                    let ranks = &self.ranks;
                    let is_watching =
                        |&&other: &&usize| matches!(ranks[other].actions.front(), Some(Action::Watch { .. }));
                    self.runnable.extend(neighbours.iter().filter(is_watching));
                }
                Action::Watch { flag, count, ranks: (first, end) } => {
                    let mut watched = neighbours
                        .iter()
                        .take(end.into())
                        .skip(first.into())
                        .filter(|&&other| other != index);
                    let time_of = |other: usize| {
                        self.ranks[other].flags[flag as usize].get(count as usize - 1).copied()
                    };
                    match watched
                        .try_fold(self.ranks[index].time, |now, &other| Some(now.max(time_of(other)?)))
                    {
                        Some(time) => self.ranks[index].time = time,
                        None => return self.ranks[index].actions.push_front(action),
                    }
                }
            }
        }
    }

    fn next_action(&mut self, index: usize) -> Option<Action> {
        let Rank { task, next_round, actions, exchange, .. } = &mut self.ranks[index];
        while actions.is_empty() && *next_round < self.plan.rounds() {
            self.steps.clear();
            self.plan.write(task, *next_round, &mut self.steps);
            *next_round += 1;
            let bytes = size_of_val(&self.steps.all[..]) + size_of_val(&self.steps.operands[..]);
            self.longest_round = self.longest_round.max(bytes);
            for step in &self.steps.all {
                match (action_of(step, exchange), actions.back_mut()) {
                    (Action::Work(more), Some(Action::Work(time))) => *time += more,
                    (action, _) => actions.push_back(action),
                }
            }
        }
        actions.pop_front()
    }

    fn post(&mut self, end: End, peer: usize, sends: bool, bytes: u32) {
        let is_local = self.layout.place(end.rank as usize).0 == self.layout.place(peer).0;
        let work =
            if is_local { LOCAL_OVERHEAD + f64::from(bytes) / MEMORY_SPEED } else { self.link.overhead };
        let rank = &mut self.ranks[end.rank as usize];
        rank.connected[peer] = !is_local;
        rank.groups[usize::from(end.group)].pending += 1;
        if sends {
            rank.time += work;
        }
        let pair = self.pairing.post(end.rank as usize, peer, sends, (end, rank.time));
        let Some(((sender, sent), (receiver, wanted))) = pair else { return };
        let time = sent.max(wanted);
        if is_local {
            self.finish(sender, time, 0.0);
            self.finish(receiver, time + LOCAL_LATENCY, work);
        } else {
            self.events.push(Reverse(Event {
                time: time.to_bits(),
                has_left: false,
                sender,
                receiver,
                bytes,
            }));
        }
    }

    fn carry(&mut self, event: Event) {
        let (now, duration) = (f64::from_bits(event.time), f64::from(event.bytes) / self.link.speed);
        let end = if event.has_left { event.receiver } else { event.sender };
        let host = &mut self.hosts[self.layout.place(end.rank as usize).0];
        let busy_until = if event.has_left { &mut host.receiving_until } else { &mut host.sending_until };
        let start = now.max(*busy_until);
        *busy_until = start + duration;
        if !event.has_left {
            host.sent += event.bytes as usize;
            self.events.push(Reverse(Event {
                time: (start + self.link.latency).to_bits(),
                has_left: true,
                ..event
            }));
        }
        self.finish(end, start + duration, if event.has_left { self.link.overhead } else { 0.0 });
    }

    fn finish(&mut self, end: End, time: f64, work: f64) {
        let group = &mut self.ranks[end.rank as usize].groups[usize::from(end.group)];
        group.finished.push((time, work));
        group.pending -= 1;
        if group.pending == 0 {
            self.runnable.push_back(end.rank as usize);
        }
    }
}

fn action_of(step: &Step, (exchange, base): &mut (Exchange, u64)) -> Action {
    let work = |bytes: usize| Action::Work(STEP + bytes as f64 / MEMORY_SPEED);
    let up_to = |message: usize| *base + message as u64 + 1;
    let credit = |count| match count {
        0 => Action::Work(0.0),
        _ => Action::Watch { flag: Flag::Release, count, ranks: (0, u16::MAX) },
    };
    match *step {
        Step::Send { peer, bytes, group, .. } | Step::Recv { peer, bytes, group, .. } => {
            let sends = matches!(step, Step::Send { .. });
            Action::Post { sends, peer: peer as u32, group: group as u8, bytes: bytes as u32 }
        }
        Step::Await(group) => Action::Await(group),
        Step::Copy { bytes, .. } => work(bytes),
        Step::Reduce { ref sources, bytes, .. } => work(sources.len() * bytes),
        Step::Begin(next) => {
            (*base, *exchange) = (*base + exchange.messages as u64, next);
            Action::Work(0.0)
        }
        Step::Claim(message) => credit(exchange.tier.credit_for(up_to(message) - 1)),
        Step::Drain(message) => credit(up_to(message)),
        Step::Signal(message) => Action::Raise(Flag::Signal, up_to(message)),
        Step::Release(message) => Action::Raise(Flag::Release, up_to(message)),
        Step::Wait { ref ranks, message } => Action::Watch {
            flag: Flag::Signal,
            count: up_to(message),
            ranks: (ranks.start as u16, ranks.end as u16),
        },
        Step::End => Action::Work(0.0),
        _ => unreachable!("a composition on f32 has no {step:?}"),
    }
}
