//! The algorithms of one host, for ranks that write to their peers and read only their own inboxes.
//!
//! *One-shot* sends each block straight to the ranks that need it. *Two-shot* first gives each rank a slice to reduce
//! or to pass on, and so spreads the traffic over all links. A *direct* step does either in the ranks' own buffers.
//!
//! In every collective each rank hears from every other, if only by an empty message. So none finishes a call that
//! another disagrees about.

use oxccl_backend::ReduceOp;
use oxccl_backend::abi::action::{COMBINE, GATHER, SCATTER};
use oxccl_backend::abi::step_flags::{ALL, DIRECT, GREETS, HEARS, REDUCES, WHOLE};
use oxccl_backend::abi::{ITEM_BYTES, Ranks, mix, program_flags};

use super::{InboxLayout, Plan, Planner};
use crate::plan::Kind;
use crate::plan::call::Call;

/// What a rank sends in all, from which a second hop pays: with the short protocol, with flags, and where each hop
/// takes a turn on the GPU.
const SHORT_ONE_SHOT_BYTES: usize = 256 << 10;
const ONE_SHOT_BYTES: usize = 512 << 10;
const TIME_SLICED_ONE_SHOT_BYTES: usize = 32 << 20;

/// Between two ranks, the second hop saves nothing on the link. It saves passes over memory that is not in the cache.
const PAIR_ONE_SHOT_BYTES: usize = 8 << 20;

/// Slices start on a cache line.
const SLICE_ALIGNMENT: usize = 128;

/// The ranks of a collective, as one of them sees it.
#[derive(Clone, Copy)]
struct Roles {
    own: Ranks,
    all: Ranks,
    /// Those that give data, and those that get it.
    senders: Ranks,
    receivers: Ranks,
    /// This rank, if it must copy its own block from its input to its output.
    copier: Ranks,
}

impl Roles {
    fn others(self) -> Ranks {
        self.all & !self.own
    }

    /// The peers that get this rank's data.
    fn targets(self) -> Ranks {
        if self.senders & self.own != 0 { self.receivers & !self.own } else { 0 }
    }

    /// The peers whose data this rank gets.
    fn sources(self) -> Ranks {
        if self.receivers & self.own != 0 { self.senders & !self.own } else { 0 }
    }
}

impl Planner {
    pub(super) fn write_steps(&self, call: &Call, plan: &mut Plan) {
        let (own, all, root) =
            (1 << self.rank, Ranks::MAX >> (Ranks::BITS as usize - self.size), 1 << call.peer);
        if !call.kind.is_collective() {
            (plan.program.ring, plan.program.slot) =
                (InboxLayout::FLAG_BYTES as u64, self.layout.transfer_slot() as u64);
            return if call.kind == Kind::Send {
                plan.push(SCATTER, 0, root, 0, 0)
            } else {
                plan.push(GATHER, root, 0, 0, 0)
            };
        }
        let senders = if call.kind.only_root_sends() { root } else { all };
        let receivers = if call.kind.only_root_receives() { root } else { all };
        let copier = if call.kind.reduces() || call.in_place { 0 } else { senders & receivers & own };
        let roles = Roles { own, all, senders, receivers, copier };
        plan.busiest = (senders != receivers).then_some(call.peer);

        let bytes = plan.program.bytes as usize;
        let has_slices = matches!(call.kind, Kind::AllReduce | Kind::Reduce | Kind::Broadcast);
        let sent = bytes.saturating_mul(self.size - 1);
        let slice = bytes.div_ceil(self.size).next_multiple_of(SLICE_ALIGNMENT);
        if !call.uneven && call.op != ReduceOp::PreMulSum && !self.links.is_time_sliced {
            let has_two_hops = call.kind == Kind::AllReduce && self.size > 2 && sent > SHORT_ONE_SHOT_BYTES;
            let room = self.layout.short_buffer() / if has_two_hops { 4 } else { 2 };
            let is_rooted = senders != receivers;
            if (if has_two_hops { slice } else { bytes }) <= self.short_limit(is_rooted).min(room) {
                return self.short(call, roles, has_two_hops.then_some(slice), plan);
            }
        }

        plan.program.ring = self.layout.collective_start() as u64;
        plan.program.slot = self.layout.collective_slot(self.links.is_time_sliced) as u64;
        if has_slices {
            cut(plan, slice);
        }
        let one_shot_bytes =
            if self.links.is_time_sliced { TIME_SLICED_ONE_SHOT_BYTES } else { ONE_SHOT_BYTES };
        let is_two_shot = match self.size {
            2 => call.kind == Kind::AllReduce && !self.links.is_time_sliced && sent > PAIR_ONE_SHOT_BYTES,
            _ => has_slices && sent > one_shot_bytes,
        };
        let can_address = self.links.shares_addresses || self.has_windows && self.links.is_on_devices;
        let may_be_direct = can_address && !call.uneven && self.size > 1 && bytes >= ITEM_BYTES;
        let roles = match call.kind == Kind::Broadcast && copier != 0 && (is_two_shot || may_be_direct) {
            true => {
                plan.push(COMBINE, own, own, WHOLE, 0);
                Roles { copier: 0, ..roles }
            }
            false => roles,
        };
        if may_be_direct {
            direct(call, roles, plan);
        }
        plan.begin_loop();
        if is_two_shot {
            plan.busiest = None;
            two_shot(call, roles, plan);
        } else {
            one_shot(call, roles, if has_slices { WHOLE } else { 0 }, plan);
        }
        greet_the_rest(roles, plan);
    }

    /// The longest block for the short protocol, which doubles the bytes on a link.
    fn short_limit(&self, is_rooted: bool) -> usize {
        match self.links {
            links if !links.is_on_devices || !links.has_wide_kernels => 4 << 10,
            // The ranks share one memory, and only the root's edges carry data.
            links if links.is_on_one_chip && is_rooted => (2 << 20) / self.size,
            links if links.is_on_one_chip => (512 << 10) / self.size,
            _ => 64 << 10,
        }
    }

    /// The kernel expects these steps, in this order.
    fn short(&self, call: &Call, roles: Roles, slice: Option<usize>, plan: &mut Plan) {
        plan.program.flags |= program_flags::SHORT;
        (plan.program.ring, plan.program.slot) =
            (self.layout.short_start() as u64, self.layout.short_buffer() as u64);
        plan.push(SCATTER, 0, roles.targets() | roles.copier, GREETS | ALL, 0);
        if let Some(slice) = slice {
            cut(plan, slice);
            plan.push(COMBINE, roles.all, roles.all, REDUCES, 0);
            plan.push(GATHER, roles.others(), 0, 0, 0);
        } else if call.kind.reduces() && roles.receivers & roles.own != 0 {
            plan.push(COMBINE, roles.all, roles.own, REDUCES, 0);
        } else {
            plan.push(GATHER, roles.sources(), 0, HEARS | ALL, 0);
        }
    }
}

/// Makes the blocks slices of the one buffer.
fn cut(plan: &mut Plan, slice: usize) {
    let program = &mut plan.program;
    program.limit = program.bytes;
    [program.bytes, program.sent_stride, program.received_stride] = [slice as u64; 3];
}

/// A rank sends a piece before it takes the previous one, so that a peer that is a little late delays nobody.
fn one_shot(call: &Call, roles: Roles, flags: u8, plan: &mut Plan) {
    let to = roles.targets() | roles.copier;
    if call.kind.deals() || to == 0 {
        plan.push(SCATTER, 0, to, flags, 0);
    } else {
        plan.push(COMBINE, roles.own, to, flags, 0);
    }
    if call.kind.reduces() && roles.receivers & roles.own != 0 {
        plan.push(COMBINE, roles.all, roles.own, flags | REDUCES, 1);
    } else {
        plan.push(GATHER, roles.sources(), 0, flags, 1);
    }
}

fn two_shot(call: &Call, roles: Roles, plan: &mut Plan) {
    // The root of a broadcast has the data already.
    let receivers =
        if call.kind == Kind::Broadcast { roles.receivers & !roles.senders } else { roles.receivers };
    plan.push(SCATTER, 0, if roles.senders & roles.own != 0 { roles.others() } else { 0 }, 0, 0);
    plan.push(COMBINE, roles.senders, receivers, if call.kind.reduces() { REDUCES } else { 0 }, 1);
    plan.push(GATHER, if receivers & roles.own != 0 { roles.others() } else { 0 }, 0, 0, 2);
}

/// The ranks offer their buffers, each moves its share, and they wait until all have.
fn direct(call: &Call, roles: Roles, plan: &mut Plan) {
    let (flags, own) = (DIRECT | GREETS | HEARS | ALL, roles.own);
    // A rank that has not heard of a window must not take these messages for data.
    plan.program.signature = mix(plan.program.signature, DIRECT.into());
    plan.push(SCATTER, 0, 0, GREETS | ALL, 0);
    match call.kind {
        Kind::AllReduce | Kind::Reduce => plan.push(COMBINE, roles.all, roles.receivers, flags | REDUCES, 0),
        Kind::ReduceScatter => plan.push(COMBINE, roles.all, own, flags | REDUCES, 0),
        Kind::Broadcast => plan.push(COMBINE, roles.senders, roles.all & !roles.senders, flags, 0),
        Kind::Scatter => {
            plan.push(COMBINE, roles.senders, if roles.senders == own { roles.copier } else { own }, flags, 0)
        }
        Kind::AllToAll => plan.push(SCATTER, 0, roles.targets() | roles.copier, flags, 0),
        _ => plan.push(COMBINE, own, roles.targets() | roles.copier, flags, 0),
    }
    plan.push(GATHER, 0, 0, HEARS | ALL, 0);
}

/// Adds an empty message to each edge that the loop leaves unused.
fn greet_the_rest(roles: Roles, plan: &mut Plan) {
    let program = &mut plan.program;
    let steps = &mut program.steps[program.prologue.into()..][..program.looped.into()];
    program.greeted = steps.iter().fold(roles.others(), |rest, step| rest & !step.to);
    program.heard = steps.iter().fold(roles.others(), |rest, step| rest & !step.from);
    steps[0].flags |= GREETS;
    steps[steps.len() - 1].flags |= HEARS;
}
