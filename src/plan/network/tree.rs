//! Broadcast down a tree, and reduce up one. Nodes are members counted from the root.

use super::{Estimate, NetworkAlgorithm, Script, Stage};
use crate::plan::{Kind, link};

/// A receiver takes a message in while it is being sent, and so is only this many bytes behind at its end.
const LAST_PACKETS: usize = 16 << 10;

/// A rule for a tree over `0..nodes`, with its root at 0.
#[derive(Clone, Copy)]
pub(super) enum Tree {
    /// Every node that has the data passes it on, to `k - 1` others a round: the least delay.
    Nomial(usize),
    /// No node has more than `k` children: the most bandwidth.
    Ary(usize),
}

impl Tree {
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

    /// The most children of any node, and the longest path.
    pub fn measure(self, nodes: usize) -> (usize, usize) {
        let mut fan = 0;
        self.for_each_child(0, nodes, &mut |_| fan += 1);
        match self {
            Self::Ary(1) => (fan, nodes - 1),
            Self::Nomial(k) | Self::Ary(k) => (fan, nodes.ilog(k).max(1) as usize),
        }
    }

    /// When the last node has a message, if each takes `send` to post and `hop` to arrive.
    fn time(self, nodes: usize, send: f64, hop: f64) -> f64 {
        let k = match self {
            _ if nodes == 1 => return 0.0,
            Self::Nomial(k) => k,
            Self::Ary(_) => {
                let (fan, depth) = self.measure(nodes);
                return depth as f64 * (hop + fan as f64 * send);
            }
        };
        // The root's first children have whole trees of these levels, as it then has itself. The last may not.
        let levels = (nodes - 1).ilog(k);
        let (whole, stride) = (f64::from(levels) * ((k - 1) as f64 * send + hop), k.pow(levels));
        let (children, rest) = (((nodes - 1) / stride) as f64, (nodes - 1) % stride + 1);
        let before_last = if children > 1.0 { (children - 1.0) * send + hop + whole } else { 0.0 };
        before_last.max(children * send + whole.max(hop + self.time(rest, send, hop)))
    }
}

impl NetworkAlgorithm for Tree {
    fn estimate(&self, stage: &Stage) -> Option<Estimate> {
        let Stage { kind, size, block, link, .. } = *stage;
        if !matches!(kind, Kind::Broadcast | Kind::Reduce) {
            return None;
        }
        let (fan, depth) = self.measure(size);
        let (slots, reducing) = if kind.reduces() { (fan + 1, link::memory(1, 2 * block)) } else { (0, 0.0) };
        let (each_child, other_end) = (stage.one_way(1, block) + reducing, link.cpu(1, block));
        // A node that passes a chunk on has to take it in too.
        let work = fan as f64 * each_child + if depth > 1 { other_end } else { 0.0 };
        let delay = self.time(size, each_child, link.latency + link.cpu(1, block.min(LAST_PACKETS))) - work;
        Some(Estimate { hops: 2, scratch: slots * block, work, delay })
    }

    fn phase(&self, phase: usize, script: &mut Script<'_>) {
        let (Stage { kind, size, block, .. }, root, scratch) = (script.stage, script.root, script.scratch);
        let (node, member_at) = ((script.member + size - root) % size, |node: usize| (root + node) % size);
        let (input, output) = (script.input(0), script.output(0));
        let slot = |index| scratch.piece(index, block).take(input.bytes);
        let mut children = 0;
        self.for_each_child(node, size, &mut |child| {
            children += 1;
            match (kind, phase) {
                (Kind::Broadcast, 1) => script.send(member_at(child), if node == 0 { input } else { output }),
                (Kind::Reduce, 0) => script.recv(member_at(child), slot(children)),
                _ => {}
            }
        });
        let sources = (0..children + 1).map(|index| if index == 0 { input } else { slot(index) });
        match (kind, phase, self.parent(node).map(member_at)) {
            (Kind::Broadcast, 0, Some(parent)) => script.recv(parent, output),
            (Kind::Broadcast, 1, None) => script.copy(input, output),
            (Kind::Reduce, 1, None) => script.reduce(sources, output),
            (Kind::Reduce, 1, Some(parent)) if children == 0 => script.send(parent, input),
            (Kind::Reduce, 1, Some(parent)) => {
                script.reduce(sources, slot(0));
                script.send(parent, slot(0));
            }
            _ => {}
        }
    }
}
