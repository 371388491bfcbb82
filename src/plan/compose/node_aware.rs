//! Any short collective in one hop and one message a rank, where each host has as many ranks as there are hosts.
//!
//! On every host, rank `j` is the *agent* for host `j`. The host runs the collective with its agents as the receivers.
//! Each agent then swaps with the agent for its own host on the host that it stands for, and the host runs the
//! collective again with its agents as the senders. After Bienz, Olson and Gropp, "Node-Aware Improvements to
//! Allreduce" (2019).

use super::composer::{NetworkStage, Team};
use super::host_stage::HostStage;
use super::{Chunk, Composer};
use crate::plan::Kind;
use crate::plan::network::Block;

pub(super) fn any(chunk: &Chunk<'_>, composer: &mut Composer<'_>) {
    let Chunk { task, kind, hosts, host, index, root_host, root_index, .. } = *chunk;
    let (agents, piece, unit) = (hosts.count(), chunk.piece(), chunk.piece() * chunk.growth);
    let (one_sends, one_receives) = (kind.only_root_sends(), kind.only_root_receives());

    // A message between two hosts has a unit for each sender and each receiver whose data differs.
    let [senders, receivers] =
        [kind.collects(), kind.deals()].map(|each| if each { hosts.largest } else { 1 });
    let unit_of = |message: Block, sender: usize, receiver: usize| {
        message.piece(sender % senders * receivers + receiver % receivers, unit)
    };
    let [outgoing, incoming] = [(); 2].map(|()| composer.scratch(senders * receivers * unit));
    let rank_on = |host: usize, index: usize| {
        (host < agents).then(|| hosts.members(host).get(index).copied()).flatten()
    };

    let elements = |sender, number: usize| {
        rank_on(number / receivers, number % receivers)
            .map_or(Block::NONE, |receiver| chunk.input(sender, receiver))
    };
    let pieces = if kind.deals() { agents * receivers } else { 1 };
    let operands = composer.operands(pieces, piece, &|number| elements(task.rank, number));
    let to_agents = HostStage {
        kind,
        senders: if one_sends { 1 } else { hosts.largest },
        receivers: if one_receives { 1 } else { agents },
        root: if one_sends { root_index } else { root_host },
        is_here: !one_sends || host == root_host,
        units: receivers,
        unit,
        input: &|sender, agent, receiver| {
            let number = if kind.deals() { agent * receivers + receiver } else { 0 };
            operands.get(number, elements(chunk.members()[sender], number))
        },
        output: &|sender, receiver| {
            if index < agents { unit_of(outgoing, sender, receiver) } else { Block::NONE }
        },
    };
    composer.on_host(chunk, to_agents);

    let flows = |from, to| (!one_sends || from == root_host) && (!one_receives || to == root_host);
    let (own, sends, receives) = (usize::from(host > index), flows(host, index), flows(index, host));
    let pair = Team {
        size: 2,
        member: (index < agents && index != host && (sends || receives)).then_some(own),
        root: if sends { own } else { 1 - own },
        rank_of: &|_| hosts.members(index)[host],
    };
    let swap = NetworkStage {
        kind: if kind.has_root() { Kind::Broadcast } else { Kind::AllGather },
        block: outgoing.bytes,
        is_packed: false,
        inputs: &|_| outgoing,
        outputs: &|sender| {
            if receives && (kind.has_root() || sender != own) { incoming } else { Block::NONE }
        },
    };
    composer.on_network(pair, swap);

    let result = chunk.output(task.rank);
    let sum = composer.sum_for(chunk, result, piece);
    let from_agents = HostStage {
        kind,
        senders: if one_sends { 1 } else { agents },
        receivers: if one_receives { 1 } else { hosts.largest },
        root: if one_sends { root_host } else { root_index },
        is_here: !one_receives || host == root_host,
        units: senders,
        unit,
        input: &|agent, receiver, sender| match agent {
            _ if agent >= agents => Block::NONE,
            _ => unit_of(if agent == host { outgoing } else { incoming }, sender, receiver),
        },
        output: &|agent, sender| match kind.collects() {
            true => rank_on(agent, sender).map_or(Block::NONE, |sender| chunk.output(sender)),
            false => sum,
        },
    };
    composer.on_host(chunk, from_agents);
    composer.narrow(chunk, sum, result, task.receives());
}
