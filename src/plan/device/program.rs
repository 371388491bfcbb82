//! A program, and how to walk through it.

use oxccl_backend::abi::{
    self, MAX_RANKS, PIECE_SLOTS, Program, Ranks, Step, TABLE_WORDS, action, mix, program_flags, step_flags,
};

use super::InboxLayout;
use crate::plan::Kind;
use crate::plan::call::{Call, Channel, Signature};

/// What the ranks have agreed about the links between them. With the call, it decides the algorithm.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Links {
    /// Every inbox is in device memory that all have mapped. Otherwise collectives use the pinned ones.
    pub is_on_devices: bool,
    /// Every rank's kernels can wait in many blocks.
    pub has_wide_kernels: bool,
    /// All ranks are on one GPU.
    pub is_on_one_chip: bool,
    /// They are threads on one device, and so can use each other's addresses.
    pub shares_addresses: bool,
    /// Some ranks take turns on a GPU.
    pub is_time_sliced: bool,
}

/// Plans one rank's calls.
#[derive(Clone, Copy)]
pub(crate) struct Planner {
    pub rank: usize,
    pub size: usize,
    pub layout: InboxLayout,
    pub links: Links,
    /// The ranks have registered a window on their devices at some time.
    pub has_windows: bool,
}

/// A program, with the table that may follow it.
#[derive(Clone, Copy)]
pub(crate) struct Plan {
    pub program: Program,
    pub table: [u64; TABLE_WORDS],
    /// The root, if it moves as much data as all the other ranks together.
    pub busiest: Option<usize>,
}

/// A step in one iteration.
#[derive(Clone, Copy)]
pub(crate) struct Position {
    pub step: Step,
    /// Which piece of each block it works on. `None` in the prologue, which takes whole blocks.
    pub round: Option<u64>,
}

/// What a step moves on one edge.
#[derive(Clone, Copy)]
pub(crate) struct Message {
    pub slots: u64,
    /// See [`abi::Header::note`].
    pub note: u64,
    /// The length of its payload.
    pub bytes: usize,
}

pub(crate) fn ranks_in(set: Ranks) -> impl Iterator<Item = usize> + Clone {
    (0..MAX_RANKS).filter(move |&rank| set >> rank & 1 == 1)
}

impl Planner {
    /// `refusals` counts the channel's earlier calls that had invalid arguments, so that a rank's next call does not
    /// pair with its peers' last. Where the program writes and reads is left to the caller.
    pub fn plan(&self, call: &Call, refusals: u64) -> Plan {
        let (channel, [_, shape, count]) = (Channel::of(call), Signature::of(call).entry(0));
        // The two ends of a transfer agree on the type and the length, which each message has.
        let agreed = if channel == Channel::Collective { mix(shape, count) } else { call.recorded.into() };
        let bytes = (call.count * call.data_type.size()) as u64;
        let program = Program {
            signature: mix(agreed, refusals),
            description: [shape, count],
            input: call.input.address.expose_provenance() as u64,
            output: call.output.address.expose_provenance() as u64,
            scale: call.scale,
            bytes,
            sent_stride: if call.kind.deals() { bytes } else { 0 },
            received_stride: if call.kind.collects() { bytes } else { 0 },
            limit: u64::MAX,
            flags: if call.scale_is_address { program_flags::SCALE_IS_ADDRESS } else { 0 },
            data_type: call.data_type as u8,
            op: call.op as u8,
            channel: channel.index() as u8,
            ..Program::default()
        };
        let mut plan = Plan { program, table: [0; TABLE_WORDS], busiest: None };
        let (sent, received) = call.counts();
        for (half, counts, flag) in
            [(0, sent, program_flags::SENT_TABLE), (1, received, program_flags::RECEIVED_TABLE)]
        {
            let bounds = &mut plan.table[half * TABLE_WORDS / 2..];
            for (rank, count) in counts.iter().enumerate() {
                bounds[rank + 1] = bounds[rank] + (count * call.data_type.size()) as u64;
                plan.program.flags |= flag;
            }
        }
        self.write_steps(call, &mut plan);
        plan.count_steps(self.rank);
        plan
    }
}

impl Plan {
    pub fn is_short(&self) -> bool {
        self.program.flags & program_flags::SHORT != 0
    }

    pub fn has_table(&self) -> bool {
        use program_flags::*;
        self.program.flags & (SENT_TABLE | RECEIVED_TABLE | WINDOW_TABLE) != 0
    }

    /// Whether this rank may offer the buffers of `call` to a direct step. In place, an all-to-all would overwrite what
    /// its peers have yet to read.
    pub fn can_offer(&self, call: &Call) -> bool {
        self.program.steps.iter().any(|step| step.flags & step_flags::DIRECT != 0)
            && !(call.kind == Kind::AllToAll && call.in_place)
    }

    /// `None` for a step whose first piece comes in a later iteration.
    pub fn position(&self, index: u32) -> Option<Position> {
        let Program { prologue, looped, ref steps, .. } = self.program;
        let Some(in_loop) = index.checked_sub(prologue.into()) else {
            return Some(Position { step: steps[index as usize], round: None });
        };
        let step = steps[usize::from(prologue) + (in_loop % u32::from(looped)) as usize];
        let round = (in_loop / u32::from(looped)).checked_sub(step.lag.into())?;
        Some(Position { step, round: Some(round.into()) })
    }

    /// The offset and length of what a step takes of the block for `rank`: in the input, or else in the output.
    pub fn piece(&self, Position { step, round }: Position, is_sent: bool, rank: usize) -> (usize, usize) {
        let (start, bytes) = self.block(step, is_sent, rank);
        let piece = if self.is_short() { bytes } else { PIECE_SLOTS as u64 * self.program.slot };
        let (skip, most) = round.map_or((0, bytes), |round| ((round * piece).min(bytes), piece));
        ((start + skip) as usize, most.min(bytes - skip) as usize)
    }

    /// The message that `own` sends to `peer`, or receives from it, if there is one. `kernels/steps.h` does the same.
    pub fn message(&self, position: Position, sends: bool, own: usize, peer: usize) -> Option<Message> {
        let (Position { step, round }, program) = (position, &self.program);
        let has_data = if sends { step.to } else { step.from } >> peer & 1 == 1;
        let owner = if step.action == action::COMBINE { own } else { peer };
        let is_sent = step.action != action::GATHER;
        let (block, bytes) = match has_data && step.flags & step_flags::DIRECT == 0 {
            true => (self.block(step, is_sent, owner).1, self.piece(position, is_sent, owner).1),
            false => (0, 0),
        };
        let is_peer = peer != own || program.channel != 0;
        let is_due =
            if round.unwrap_or(0) == 0 { self.peers(step, sends) >> peer & 1 == 1 } else { bytes > 0 };
        (is_peer && is_due).then(|| Message {
            slots: (bytes as u64).div_ceil(program.slot).max(1),
            note: block << 8 | u64::from(program.data_type),
            bytes,
        })
    }

    /// The ranks that a step may send to, or receive from. It may have this rank, and bits past the last.
    pub fn peers(&self, step: Step, sends: bool) -> Ranks {
        let (data, flag, empty) = match sends {
            true => (step.to, step_flags::GREETS, self.program.greeted),
            false => (step.from, step_flags::HEARS, self.program.heard),
        };
        let empty = if step.flags & step_flags::ALL != 0 { Ranks::MAX } else { empty };
        data | if step.flags & flag != 0 { empty } else { 0 }
    }

    /// The most bytes that a step moves, by which the number of blocks is chosen.
    pub fn width(&self, position: Position, own: usize) -> usize {
        let step = position.step;
        match step.action {
            action::COMBINE => self.piece(position, true, own).1,
            _ => ranks_in(step.from | step.to)
                .map(|rank| self.piece(position, step.action == action::SCATTER, rank).1)
                .sum(),
        }
    }

    fn block(&self, step: Step, is_sent: bool, rank: usize) -> (u64, u64) {
        let program = &self.program;
        let (flag, half, stride) = match is_sent {
            true => (program_flags::SENT_TABLE, 0, program.sent_stride),
            false => (program_flags::RECEIVED_TABLE, TABLE_WORDS / 2, program.received_stride),
        };
        if step.flags & step_flags::WHOLE != 0 {
            (0, program.limit)
        } else if program.flags & flag != 0 {
            (self.table[half + rank], self.table[half + rank + 1] - self.table[half + rank])
        } else {
            let start = (rank as u64 * stride).min(program.limit);
            (start, program.bytes.min(program.limit - start))
        }
    }

    /// The loop runs until the step that lags most has had the last piece of its longest block.
    fn count_steps(&mut self, own: usize) {
        let Program { prologue, looped, slot, ref steps, .. } = self.program;
        let iterations = |&step: &Step| {
            let owners = if step.action == action::COMBINE { 1 << own } else { step.from | step.to };
            let blocks = ranks_in(owners).map(|rank| self.block(step, step.action != action::GATHER, rank).1);
            let pieces = blocks.max().unwrap_or(0).div_ceil(PIECE_SLOTS as u64 * slot).max(1);
            u64::from(step.lag) + pieces
        };
        let in_loop = &steps[prologue.into()..][..looped.into()];
        let iterations = if self.is_short() { 1 } else { in_loop.iter().map(iterations).max().unwrap_or(0) };
        // A piece has at least 32 KiB, so only a buffer of over 32 TiB could overflow.
        self.program.length =
            u32::try_from(u64::from(prologue) + iterations * u64::from(looped)).unwrap_or(u32::MAX);
    }

    /// Appends a step: to the prologue, until [`begin_loop`](Self::begin_loop).
    pub(super) fn push(&mut self, action: u8, from: Ranks, to: Ranks, flags: u8, lag: u16) {
        let program = &mut self.program;
        program.steps[usize::from(program.prologue) + usize::from(program.looped)] =
            abi::Step { from, to, action, flags, lag };
        program.looped += 1;
    }

    pub(super) fn begin_loop(&mut self) {
        self.program.prologue = std::mem::take(&mut self.program.looped) as u8;
    }
}
