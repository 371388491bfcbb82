//! Broadcast down a tree, and reduce up one, in pipelined chunks.
//!
//! One tree joins the hosts, and another of the same kind the ranks of each host, so a chunk enters or
//! leaves a host once.

use super::cost::{self, HOP, LOCAL_MESSAGE, MESSAGE};
use super::{Phased, Script, Shape, cut, staged_fold};
use crate::plan::{Hosts, Kind, Operand, Task, Topology, piece_of};

/// A rule for a tree over positions `0..nodes`, with its root at 0.
#[derive(Clone, Copy)]
pub(super) enum Branching {
    /// Everyone who has the data passes it on, to `k - 1` others a round: the least delay.
    Nomial(usize),
    /// No node has more than `k` children: the most bandwidth.
    Ary(usize),
}

impl Branching {
    pub fn parent(self, node: usize) -> Option<usize> {
        match self {
            _ if node == 0 => None,
            Self::Nomial(k) => Some(node - node % (k * Self::lowest_digit(node, k))),
            Self::Ary(k) => Some((node - 1) / k),
        }
    }

    /// The one with the most descendants first.
    pub fn for_each_child(self, node: usize, nodes: usize, visit: &mut dyn FnMut(usize)) {
        let (first, fan, mut stride, shrink) = match self {
            Self::Nomial(k) if node == 0 => (node, k - 1, k.pow((nodes.max(2) - 1).ilog(k)), k),
            Self::Nomial(k) => (node, k - 1, Self::lowest_digit(node, k) / k, k),
            Self::Ary(k) => (node * k, k, 1, 2),
        };
        while stride > 0 {
            (1..fan + 1).map(|n| first + n * stride).filter(|&child| child < nodes).for_each(&mut *visit);
            stride /= shrink;
        }
    }

    /// The weight of the lowest digit of `node`, in base `k`, that is not 0.
    pub fn lowest_digit(node: usize, k: usize) -> usize {
        let mut weight = 1;
        while node.is_multiple_of(weight * k) {
            weight *= k;
        }
        weight
    }

    /// When the last node has a message, if each takes `send` to post and `hop` to arrive.
    fn delay(self, nodes: usize, send: usize, hop: usize) -> usize {
        let (Self::Nomial(k), 2..) = (self, nodes) else {
            let (_, depth, sends) = self.measure(nodes);
            return depth * hop + sends * send;
        };
        // The root's first children have whole trees of these levels, as it then has itself. The last may not.
        let levels = (nodes - 1).ilog(k);
        let (whole, stride) = (levels as usize * ((k - 1) * send + hop), k.pow(levels));
        let (children, rest) = ((nodes - 1) / stride, (nodes - 1) % stride + 1);
        let before_last = if children > 1 { (children - 1) * send + hop + whole } else { 0 };
        before_last.max(children * send + whole.max(hop + self.delay(rest, send, hop)))
    }

    /// The most children of any node, the longest path, and the most sends before a node is reached.
    pub fn measure(self, nodes: usize) -> (usize, usize, usize) {
        let mut fan = 0;
        self.for_each_child(0, nodes, &mut |_| fan += 1);
        match self {
            _ if nodes == 1 => (0, 0, 0),
            Self::Nomial(k) => (fan, nodes.ilog(k).max(1) as usize, fan),
            Self::Ary(1) => (1, nodes - 1, nodes - 1),
            Self::Ary(k) => (fan, nodes.ilog(k) as usize, fan * nodes.ilog(k) as usize),
        }
    }
}

pub(super) struct Tree {
    name: &'static str,
    variants: &'static [Branching],
}

impl Tree {
    pub const BRANCHING: Self = Self {
        name: "tree",
        variants: &[Branching::Nomial(2), Branching::Nomial(3), Branching::Nomial(4), Branching::Ary(2)],
    };
    pub const RING: Self = Self { name: "ring", variants: &[Branching::Ary(1)] };

    fn shape_with(
        &self,
        variant: usize,
        task: &Task,
        topology: &Topology,
        wide: bool,
    ) -> Option<(Shape, usize)> {
        let (fan, depth, sends) = self.variants[variant].measure(topology.hosts.count());
        let (local_fan, _, local_sends) = self.variants[variant].measure(topology.hosts.largest);
        let slots = if task.kind.reduces() { task.grown(fan + local_fan + 1, wide) } else { 1 };
        // Smaller pieces fill the pipeline sooner, but each costs a message.
        let filling = sends + local_sends / 2 - fan;
        let balanced = (task.longest / filling.max(1)).saturating_mul(fan * MESSAGE).isqrt().max(MESSAGE);
        let room = (topology.workspace / slots).min(if filling == 0 { usize::MAX } else { balanced });
        let (piece, chunks) = cut(task.longest, room)?;
        let bytes = task.grown(piece, wide);
        let fold = if task.kind.reduces() { cost::memory(bytes) } else { 0 };
        let (outside, inside) = (MESSAGE + bytes + fold, LOCAL_MESSAGE + cost::local(bytes) + fold);
        let first = self.variants[variant].delay(topology.hosts.count(), outside, HOP) + local_sends * inside;
        // A rank that passes a piece on has to take it in too.
        let taking_in = if depth > 1 { MESSAGE / 2 } else { 0 };
        let rest = (chunks - 1).saturating_mul(fan * outside + local_fan * inside + taking_in);
        Some((Shape { chunks, phases: 2, piece, wide, variant }, first.saturating_add(rest)))
    }
}

/// Visits this rank's children, and returns its parent.
fn family(branching: Branching, hosts: &Hosts, task: &Task, visit: &mut dyn FnMut(usize)) -> Option<usize> {
    let ((root_host, root_index), (host, index)) = (hosts.place(task.peer), hosts.place(task.rank));
    let leading_index = |host| if host == root_host { root_index } else { 0 };
    let members = hosts.members(host);
    let member_at = |node: usize| members[(leading_index(host) + node) % members.len()];
    let leader_at = |node: usize| {
        let host = (root_host + node) % hosts.count();
        hosts.members(host)[leading_index(host)]
    };
    let host_node = (host + hosts.count() - root_host) % hosts.count();
    let node = (index + members.len() - leading_index(host)) % members.len();
    if node == 0 {
        branching.for_each_child(host_node, hosts.count(), &mut |child| visit(leader_at(child)));
    }
    branching.for_each_child(node, members.len(), &mut |child| visit(member_at(child)));
    branching.parent(node).map(member_at).or_else(|| branching.parent(host_node).map(leader_at))
}

impl Phased for Tree {
    fn name(&self) -> &'static str {
        self.name
    }

    fn shape(&self, task: &Task, topology: &Topology) -> Option<(Shape, usize)> {
        let applies = matches!(task.kind, Kind::Broadcast | Kind::Reduce) && task.longest > 0;
        let wide = staged_fold(task, topology).filter(|_| applies)?;
        let shapes =
            (0..self.variants.len()).filter_map(|variant| self.shape_with(variant, task, topology, wide));
        shapes.min_by_key(|&(_, cost)| cost)
    }

    fn phase(&self, chunk: usize, phase: usize, script: &mut Script<'_>) {
        let (task, hosts, branching) =
            (script.task, &script.topology.hosts, self.variants[script.shape.variant]);
        let (origin, bytes) = piece_of(task.longest, script.shape.piece, chunk);
        let (input, output, grown) = (Operand::Input(origin), Operand::Output(origin), script.grown(bytes));
        let (own, stride) = (script.scratch(0), script.grown(script.shape.piece));
        let slot = |index: usize| own + index * stride;
        let mut children = 0;
        let parent = family(branching, hosts, task, &mut |child| {
            children += 1;
            match (task.kind, phase) {
                (Kind::Broadcast, 1) => script.send(child, if task.sends() { input } else { output }, bytes),
                (Kind::Reduce, 0) => script.recv(child, slot(children), grown),
                _ => {}
            }
        });
        match (task.kind, phase, parent) {
            (Kind::Broadcast, 0, Some(parent)) => script.recv(parent, output, bytes),
            (Kind::Broadcast, 1, None) if !task.in_place => script.copy(input, output, bytes),
            (Kind::Reduce, 1, _) => {
                let operand = script.operand(origin, bytes, own);
                let operands = (0..children + 1).map(|index| if index == 0 { operand } else { slot(index) });
                match parent {
                    None => script.conclude(operands, own, output, bytes),
                    Some(parent) if children == 0 => script.send(parent, operand, grown),
                    Some(parent) => {
                        script.fold(operands, own, bytes);
                        script.send(parent, own, grown);
                    }
                }
            }
            _ => {}
        }
    }
}
