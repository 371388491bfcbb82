//! Reduce-scatter by recursive halving, and all-gather by recursive doubling, for a power of two of members.
//!
//! It has the hops and the volume of [`Circulant`](super::circulant), but sends from the buffers themselves. And each
//! hop is a swap, so that a reply can carry the acknowledgement, which else takes a packet.

use super::{Block, Estimate, NetworkAlgorithm, Script, Stage};
use crate::plan::{Kind, link};

pub(super) struct Butterfly;

impl NetworkAlgorithm for Butterfly {
    fn estimate(&self, stage: &Stage) -> Option<Estimate> {
        let Stage { kind, size, block, .. } = *stage;
        let applies = matches!(kind, Kind::ReduceScatter | Kind::AllGather)
            && stage.is_packed
            && size.is_power_of_two();
        let (hops, bytes) = (size.ilog2() as usize, (size - 1) * block);
        let work =
            stage.both_ways(hops, bytes) + link::memory(hops, if kind.reduces() { 2 * bytes } else { block });
        stage.in_hops(hops, size * block, work).filter(|_| applies)
    }

    fn phase(&self, phase: usize, script: &mut Script<'_>) {
        if script.stage.kind.reduces() {
            halve(script.stage.size >> phase, script)
        } else {
            double(1 << phase, script)
        }
    }
}

/// The aligned group of `width` blocks that has the block of `member`.
fn group(block_of: impl Fn(usize) -> Block, member: usize, width: usize) -> Block {
    let first = member / width * width;
    let (start, last) = (block_of(first), block_of(first + width - 1));
    Block { bytes: last.offset + last.bytes - start.offset, ..start }
}

/// Reduces what has come for this member's group of `width`, and hands half of the group on.
fn halve(width: usize, script: &mut Script<'_>) {
    let (member, size) = (script.member, script.stage.size);
    let input = |member, width| group(|member| script.input(member), member, width);
    // The partial sums are those of this member's half, so they fill half of the scratch memory.
    let held = |member: usize, width, is_in_input| match input(member, width) {
        block if is_in_input => block,
        block => script.slots(member % (size / 2) / width * width, width).take(block.bytes),
    };
    let incoming = script.slots(size / 2, size / 2);
    let (half, peer) = (width / 2, member ^ (width / 2));
    let reduction = (width < size).then(|| {
        let to = if width == 1 { script.output(member) } else { held(member, width, false) };
        ([held(member, width, 2 * width == size), incoming], to)
    });
    let swap =
        (half > 0).then(|| (held(peer, half, width == size), incoming.take(input(member, half).bytes)));

    if let Some((sources, to)) = reduction {
        script.reduce(sources, to);
    }
    if let Some((sent, received)) = swap {
        script.send(peer, sent);
        script.recv(peer, received);
    }
}

/// Swaps this member's group of `width` for the one beside it.
fn double(width: usize, script: &mut Script<'_>) {
    let (member, peer) = (script.member, script.member ^ width);
    if width == script.stage.size {
        return;
    }
    let [own, theirs] = [member, peer].map(|member| group(|member| script.output(member), member, width));
    script.send(peer, if width == 1 { script.input(0) } else { own });
    script.recv(peer, theirs);
    if width == 1 {
        script.copy(script.input(0), own);
    }
}
