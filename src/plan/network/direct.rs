//! Every share goes straight to its owner to be folded, and straight from there to be gathered.
//!
//! In the hierarchical form, one rank of each host carries a share: it folds its host's inputs before
//! they leave, and hands the result round when it arrives, so a share crosses each link once each way.
//! In the flat form every rank counts as a host, so an owner folds all inputs at once, in rank order,
//! and gets the bits that one host would.

use oxccl_backend::Fold;

use super::chunk::Chunk;
use super::cost::{self, LOCAL_MESSAGE, MESSAGE};
use super::shares::{Share, Shares};
use super::{Phased, Script, Shape, staged_fold};
use crate::plan::{Hosts, Kind, Operand, Task, Topology};

pub(super) struct Direct {
    flat: bool,
}

/// A queue averages no more integers than this at once.
const MAX_AVERAGED: usize = 256;

/// Up to this many bytes, partials cost little more than 16-bit floats, and save a rounding.
const MAX_WIDENED: usize = 16 << 10;

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    ToCarriers,
    ToOwners,
    FromOwners,
    FromCarriers,
}

impl Direct {
    pub const FLAT: Self = Self { flat: true };
    pub const HIERARCHICAL: Self = Self { flat: false };

    fn hosts<'a>(&self, topology: &'a Topology) -> &'a Hosts {
        if self.flat { &topology.flat } else { &topology.hosts }
    }

    fn phases(&self, kind: Kind) -> &'static [Phase] {
        let all = &[Phase::ToCarriers, Phase::ToOwners, Phase::FromOwners, Phase::FromCarriers];
        let first = if kind.reduces() { usize::from(self.flat) } else { 2 };
        &all[first..if self.flat || matches!(kind, Kind::Reduce | Kind::ReduceScatter) { 3 } else { 4 }]
    }

    fn needs_partials(&self, task: &Task, topology: &Topology) -> Option<bool> {
        if self.flat {
            return Some(
                task.fold == Fold::PreMulSum || task.fold == Fold::Average && task.size > MAX_AVERAGED,
            );
        }
        let may_round_twice = matches!(task.fold, Fold::Sum | Fold::Product) && task.longest > MAX_WIDENED;
        Some(staged_fold(task, topology)? && !may_round_twice)
    }
}

/// The workspace, in slots of one share.
struct Slots {
    /// From 0: a partial from each host, then one for the result. Then each member's operand for each
    /// share that this rank carries.
    carried: usize,
    /// Converted inputs on their way to carriers.
    outgoing: usize,
    end: usize,
    /// The length of each.
    bytes: usize,
}

impl Slots {
    fn of(task: &Task, hosts: &Hosts, widens: bool, bytes: usize) -> Self {
        let is_flat = hosts.largest == 1;
        let carried = hosts.count() + 1;
        // A carrier on a smaller host takes several shares of each larger one.
        let uneven = !Shares::are_slices(task) && hosts.smallest != hosts.largest;
        let operands =
            if is_flat && !widens { 0 } else { hosts.count() * hosts.largest * (1 + usize::from(uneven)) };
        let outgoing =
            if is_flat || !widens { 0 } else { hosts.count() * Shares::owners_a_host(task, hosts) };
        Self { carried, outgoing: carried + operands, end: carried + operands + outgoing, bytes }
    }
}

impl Phased for Direct {
    fn name(&self) -> &'static str {
        if self.flat { "direct" } else { "hierarchical" }
    }

    fn shape(&self, task: &Task, topology: &Topology) -> Option<(Shape, usize)> {
        let hosts = self.hosts(topology);
        let applies = task.kind.reduces() || task.kind == Kind::AllGather && !self.flat;
        if !applies || task.longest == 0 || !self.flat && hosts.largest == 1 {
            return None;
        }
        let wide = self.needs_partials(task, topology)?;
        let slots = if task.kind.reduces() {
            Slots::of(task, hosts, wide && task.partial().widens, 1).end
        } else {
            // An all-gather uses no workspace, so pieces need not shrink as hosts are added.
            hosts.count().min(16)
        };
        let (piece, chunks) = Shares::cut(task, hosts, topology.workspace / task.grown(slots, wide))?;

        let (owners, neighbours) = (Shares::owners_a_host(task, hosts), topology.hosts.largest);
        let remote_hosts = if self.flat { task.size - neighbours } else { hosts.count() - 1 };
        // The ranks of the smallest host have the most peers outside it.
        let messages = if self.flat { task.size - topology.hosts.smallest } else { remote_hosts };
        let sharing_link = if self.flat { neighbours } else { owners };
        let carried = (hosts.count() * owners).div_ceil(hosts.largest);
        let local_messages = if self.flat { neighbours - 1 } else { carried * (hosts.largest - 1) };
        let one_way = |bytes: usize| {
            messages * MESSAGE
                + remote_hosts * sharing_link * bytes
                + local_messages * (LOCAL_MESSAGE + cost::local(bytes))
        };
        let scatter = one_way(task.grown(piece, wide)) + cost::memory(carried * hosts.largest * piece);
        let (work, hops) = match task.kind {
            Kind::AllGather => (one_way(piece), 1),
            Kind::ReduceScatter => (scatter, 1),
            _ => (scatter + one_way(piece), 2),
        };
        let shape = Shape { chunks, phases: self.phases(task.kind).len(), piece, wide, variant: 0 };
        // Neighbours' operands cross their link one by one, although they could have been folded first.
        let sends_too_much = self.flat && neighbours > 1 && staged_fold(task, topology) == Some(false);
        let time = cost::pipelined(chunks, work, hops);
        Some((shape, if sends_too_much { cost::with_excess_traffic(task.kind, chunks, time) } else { time }))
    }

    fn phase(&self, chunk: usize, phase: usize, script: &mut Script<'_>) {
        let (task, hosts) = (script.task, self.hosts(script.topology));
        let slots = Slots::of(task, hosts, script.widens(), script.grown(script.shape.piece));
        let chunk = Chunk::new(chunk, hosts, slots, script);
        match self.phases(task.kind)[phase] {
            Phase::ToCarriers => chunk.send_to_carriers(script),
            Phase::ToOwners => chunk.send_to_owners(script),
            Phase::FromOwners => chunk.send_from_owners(script),
            Phase::FromCarriers => chunk.send_from_carriers(script),
        }
    }
}

impl Chunk<'_, Slots> {
    fn slot(&self, index: usize) -> Operand {
        self.start + index * self.layout.bytes
    }

    /// Where the operand of `member` lies for the `nth` share that this rank carries.
    fn operand_slot(&self, nth: usize, member: usize) -> Operand {
        self.slot(self.layout.carried + nth * self.members.len() + member)
    }

    /// The member of host `here` that carries the first share of host `there`. The next members carry the
    /// next shares. A large host deals out those of small ones, or its first members would carry them all.
    fn first_carrier(&self, here: usize, there: usize) -> usize {
        let distance = (there + self.hosts.count() - here) % self.hosts.count();
        distance * self.hosts.smallest % self.hosts.members(here).len()
    }

    /// The shares that `member` of this host carries, with their owners. A rank carries its own.
    fn carried_by(&self, member: usize) -> impl Iterator<Item = (usize, Share)> {
        let carriers = self.members.len();
        let on_host = move |host| {
            let first = (member + carriers - self.first_carrier(self.host, host)) % carriers;
            self.hosts.members(host).iter().skip(first).step_by(carriers)
        };
        let owners = self.hosts.ending_with(self.host).flat_map(on_host);
        owners.map(|&owner| (owner, self.shares.of(owner))).filter(|(_, share)| share.bytes > 0)
    }

    /// The other hosts, each with the rank that carries this one's share there.
    fn own_carriers(&self) -> impl Iterator<Item = (usize, usize)> {
        self.hosts.ending_with(self.host).filter(|&host| host != self.host).map(|host| {
            let members = self.hosts.members(host);
            (host, members[(self.first_carrier(host, self.host) + self.index) % members.len()])
        })
    }

    fn neighbours(&self) -> impl Iterator<Item = usize> + use<> {
        (self.index + 1..self.members.len()).chain(0..self.index)
    }

    fn send_to_carriers(&self, script: &mut Script<'_>) {
        let mut spare = self.layout.outgoing..;
        for member in self.neighbours() {
            for (nth, (_, share)) in self.carried_by(self.index).enumerate() {
                script.recv(self.members[member], self.operand_slot(nth, member), script.grown(share.bytes));
            }
            for ((_, share), spare) in self.carried_by(member).zip(&mut spare) {
                let operand = script.operand(share.origin, share.bytes, self.slot(spare));
                script.send(self.members[member], operand, script.grown(share.bytes));
            }
        }
    }

    fn send_to_owners(&self, script: &mut Script<'_>) {
        for (nth, (owner, share)) in self.carried_by(self.index).enumerate() {
            let is_own = owner == self.task.rank;
            let spare = if is_own { self.slot(self.host) } else { self.operand_slot(nth, self.index) };
            let mut partial = script.operand(share.origin, share.bytes, spare);
            if self.members.len() > 1 {
                let operand =
                    |member| if member == self.index { partial } else { self.operand_slot(nth, member) };
                script.fold((0..self.members.len()).map(operand), spare, share.bytes);
                partial = spare;
            }
            if !is_own {
                script.send(owner, partial, script.grown(share.bytes));
            }
        }
        let bytes = script.grown(self.shares.of(self.task.rank).bytes);
        self.own_carriers().for_each(|(host, carrier)| script.recv(carrier, self.slot(host), bytes));
    }

    fn send_from_owners(&self, script: &mut Script<'_>) {
        let (task, own) = (self.task, self.shares.of(self.task.rank));
        let result = if task.receives() { self.shares.own_result() } else { self.slot(self.hosts.count()) };
        if task.kind.reduces() {
            let untouched = self.members.len() == 1 && !script.widens();
            let partial = |host| {
                if host == self.host && untouched { Operand::Input(own.origin) } else { self.slot(host) }
            };
            script.conclude((0..self.hosts.count()).map(partial), self.slot(self.host), result, own.bytes);
        }
        let collect = |script: &mut Script<'_>, (owner, share): (usize, Share)| {
            if owner != task.rank {
                script.recv(owner, Operand::Output(share.origin), share.bytes);
            }
        };
        match task.kind {
            Kind::ReduceScatter => {}
            Kind::Reduce if task.receives() => {
                (0..task.size).for_each(|rank| collect(script, (rank, self.shares.of(rank))))
            }
            Kind::Reduce => script.send(task.peer, result, own.bytes),
            _ => {
                self.own_carriers().for_each(|(_, carrier)| script.send(carrier, result, own.bytes));
                self.carried_by(self.index).for_each(|carried| collect(script, carried));
                self.shares.own_copy().into_iter().for_each(|(from, to, bytes)| script.copy(from, to, bytes));
            }
        }
    }

    fn send_from_carriers(&self, script: &mut Script<'_>) {
        for member in self.neighbours() {
            for (_, share) in self.carried_by(self.index) {
                script.send(self.members[member], Operand::Output(share.origin), share.bytes);
            }
            for (_, share) in self.carried_by(member) {
                script.recv(self.members[member], Operand::Output(share.origin), share.bytes);
            }
        }
    }
}
