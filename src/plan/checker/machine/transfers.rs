//! Sends and receives, on a transport that buffers nothing.

use super::Turn;
use crate::plan::checker::content::{Content, Run};
use crate::plan::checker::fault::{Verdict, require};
use crate::plan::checker::memory::Address;
use crate::plan::checker::order::Clock;
use crate::plan::{Kind, Operand};

/// One end of a message.
pub struct End {
    at: Address,
    bytes: usize,
    group: usize,
    /// What a send carries.
    runs: Vec<Run>,
    /// What it tells of the past. Only a barrier may count on that.
    news: Option<Clock>,
}

/// Transfers that have not been awaited.
#[derive(Default)]
pub struct Group {
    /// Their memory, and whether they write it.
    claims: Vec<(Address, usize, bool)>,
    unpaired: usize,
    /// Where each send that has met one of its receives goes.
    arrivals: Vec<(Address, End)>,
}

impl Group {
    pub fn is_idle(&self) -> bool {
        self.claims.is_empty()
    }

    /// Whether its rank may read these bytes of its own, or write them.
    pub fn allows(&self, at: Address, bytes: usize, writes: bool) -> bool {
        self.claims.iter().all(|&(claimed, length, is_written)| {
            let overlap = at.offset.max(claimed.offset) < (at.offset + bytes).min(claimed.offset + length);
            !(overlap && (writes || is_written))
        })
    }
}

impl Turn<'_> {
    pub(super) fn post(
        &mut self,
        sends: bool,
        peer: usize,
        operand: Operand,
        bytes: usize,
        group: usize,
    ) -> Verdict {
        require!(
            !self.is_in_exchange(),
            Unconfirmed,
            "what was read from a peer's buffer may not be its data"
        );
        let at = if sends { self.source(operand, bytes)? } else { self.destination(operand, bytes)? };
        // A transport may write at any time from now until the receive is awaited.
        let runs = if sends { self.load(at, bytes) } else { Vec::new() };
        self.store(at, (!sends).then_some(Run { bytes, content: Content::Garbage }))?;
        let is_barrier = self.script().task.kind == Kind::Barrier;
        let news = (sends && is_barrier).then(|| self.machine.clocks[self.rank].release());

        let groups = &mut self.machine.groups;
        groups[self.rank][group].claims.push((at, bytes, !sends));
        groups[self.rank][group].unpaired += 1;
        let end = End { at, bytes, group, runs, news };
        let Some((send, receive)) = self.machine.pairing.post(self.rank, peer, sends, end) else {
            return Ok(());
        };
        require!(
            send.bytes == receive.bytes,
            Unpaired,
            "{} bytes meet a receive of {}",
            send.bytes,
            receive.bytes
        );
        groups[send.at.owner][send.group].unpaired -= 1;
        let received = &mut groups[receive.at.owner][receive.group];
        received.unpaired -= 1;
        received.arrivals.push((receive.at, send));
        Ok(())
    }

    pub(super) fn finish(&mut self, group: usize) -> Verdict<bool> {
        let group = &mut self.machine.groups[self.rank][group];
        if group.unpaired > 0 {
            return Ok(false);
        }
        for (at, End { runs, news, .. }) in std::mem::take(group).arrivals {
            self.store(at, runs)?;
            news.iter().for_each(|news| self.machine.clocks[self.rank].acquire(news));
        }
        Ok(true)
    }
}
