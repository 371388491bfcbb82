//! Symbolic memory that finds races. Its cost depends on the number of accesses, not on their size.

use std::ops::Range;

use oxccl_backend::ring::Tier;

use super::content::{Content, Run};
use super::fault::{Verdict, require};
use super::order::{Actor, Clock, Epoch};

/// A part of an actor's memory that overlaps no other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Area {
    /// The input and the output, which may overlap each other.
    Buffers,
    /// The header, or the payload in a tier, of the messages with this remainder.
    Header(u64),
    Payload(Tier, u64),
    /// What the peers write in a GPU's programs.
    Inbox,
}

impl Area {
    pub fn header(message: u64) -> Self {
        Self::Header(message % Tier::Line.depth())
    }

    pub fn payload(tier: Tier, message: u64) -> Self {
        Self::Payload(tier, message % tier.depth())
    }

    /// A small number of its own.
    fn index(self) -> usize {
        const KINDS: usize = 6;
        match self {
            Self::Buffers => 0,
            Self::Inbox => KINDS,
            Self::Header(place) => place as usize * KINDS + 1,
            Self::Payload(Tier::Line, place) => place as usize * KINDS + 2,
            Self::Payload(Tier::Cell, place) => place as usize * KINDS + 3,
            Self::Payload(Tier::Slot, place) => place as usize * KINDS + 4,
            Self::Payload(Tier::Bulk, place) => place as usize * KINDS + 5,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub owner: Actor,
    pub area: Area,
    pub offset: usize,
}

impl Address {
    pub fn skip(self, bytes: usize) -> Self {
        Self { offset: self.offset + bytes, ..self }
    }

    pub fn overlaps(self, other: Self, bytes: usize) -> bool {
        (self.owner, self.area) == (other.owner, other.area) && self.offset.abs_diff(other.offset) < bytes
    }
}

/// What is left of one write.
struct Extent {
    range: Range<usize>,
    content: Content,
    written: Epoch,
}

#[derive(Default)]
struct Region {
    /// In order, and disjoint.
    extents: Vec<Extent>,
    /// Reads that the owner may not yet know to be over.
    reads: Vec<(Range<usize>, Epoch)>,
}

impl Region {
    /// The index of the first extent that reaches past `offset`.
    fn find(&self, offset: usize) -> usize {
        self.extents.partition_point(|extent| extent.range.end <= offset)
    }

    /// Makes `offset` a border between extents, and returns the index of the one after it.
    fn cut(&mut self, offset: usize) -> usize {
        let index = self.find(offset);
        let Some(extent) = self.extents.get_mut(index).filter(|extent| extent.range.start < offset) else {
            return index;
        };
        let content = extent.content.skip(offset - extent.range.start);
        let tail = Extent { range: offset..extent.range.end, content, written: extent.written };
        extent.range.end = offset;
        self.extents.insert(index + 1, tail);
        index + 1
    }
}

/// By actor, then by area.
pub struct Memory(Vec<Vec<Region>>);

impl Memory {
    pub fn new(actors: usize) -> Self {
        Self((0..actors).map(|_| Vec::new()).collect())
    }

    /// Notes a read, which must come after the writes that it sees.
    pub fn read(&mut self, at: Address, bytes: usize, clock: &Clock) -> Verdict {
        let (region, range) = (self.region(at), at.offset..at.offset + bytes);
        let seen = region.extents[region.find(range.start)..].iter();
        for extent in seen.take_while(|extent| extent.range.start < range.end) {
            require!(clock.follows(extent.written), Race, "{at:?} may be read before it is written");
        }
        region.reads.push((range, clock.now()));
        Ok(())
    }

    /// What lies at `at`, as far as one description goes.
    pub fn peek(&mut self, at: Address) -> Run {
        let region = self.region(at);
        match region.extents.get(region.find(at.offset)) {
            Some(Extent { range, content, .. }) if range.start <= at.offset => {
                Run { bytes: range.end - at.offset, content: content.skip(at.offset - range.start) }
            }
            next => {
                let end = next.map_or(usize::MAX, |next| next.range.start);
                Run { bytes: end - at.offset, content: Content::Garbage }
            }
        }
    }

    /// Fails unless the output of `length` bytes at `output` is what is `expected`.
    pub fn compare(&mut self, output: Address, length: usize, expected: &[Run]) -> Verdict {
        let mut start = 0;
        for Run { bytes, content } in expected {
            let mut done = 0;
            while done < *bytes {
                let (at, wanted) = (start + done, content.skip(done));
                let found = self.peek(output.skip(at));
                require!(found.content == wanted, WrongContent, "output {at} has {found:?}, not {wanted:?}");
                done += found.bytes.min(bytes - done);
            }
            start += bytes;
        }
        require!(start == length, WrongContent, "the output has {length} bytes, not {start}");
        Ok(())
    }

    /// Stores `run` in the actor's own memory.
    pub fn write(&mut self, at: Address, run: Run, clock: &Clock) -> Verdict {
        require!(at.owner == clock.now().actor, ForeignWrite, "{at:?} is a peer's");
        self.write_anywhere(at, run, clock)
    }

    /// Stores `run`, which must come after every read and write of what it replaces.
    pub fn write_anywhere(&mut self, at: Address, run: Run, clock: &Clock) -> Verdict {
        if run.bytes == 0 {
            return Ok(());
        }
        let (region, range) = (self.region(at), at.offset..at.offset + run.bytes);
        region.reads.retain(|&(_, epoch)| !clock.follows(epoch));
        for (read, Epoch { actor, .. }) in &region.reads {
            let is_apart = read.end <= range.start || range.end <= read.start;
            require!(is_apart, Race, "{at:?} may be overwritten while actor {actor} reads {read:?}");
        }
        let replaced = region.cut(range.start)..region.cut(range.end);
        let is_last = region.extents[replaced.clone()].iter().all(|extent| clock.follows(extent.written));
        require!(is_last, Race, "{at:?} may be written by two actors at once");
        region.extents.splice(replaced, [Extent { range, content: run.content, written: clock.now() }]);
        Ok(())
    }

    fn region(&mut self, at: Address) -> &mut Region {
        let (regions, index) = (&mut self.0[at.owner], at.area.index());
        if regions.len() <= index {
            regions.resize_with(index + 1, Region::default);
        }
        &mut regions[index]
    }
}
