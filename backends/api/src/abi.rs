//! The instruction set of a GPU's programs, and the other structures that the host and the kernels share.
//! `kernels/abi.h` in `oxccl-gpu` declares the same.
//!
//! Each rank has an *inbox*, which its peers write and only it reads. For each peer, and apart for collectives
//! and for point-to-point transfers, the inbox has an [`Edge`] of flags and a ring of slots. A message takes one
//! to four slots. Its sender waits for credit, writes it, and then sets the tag in the header of its first slot.

use std::sync::atomic::{AtomicU32, AtomicU64};

use bytemuck::{Pod, Zeroable};

/// The most ranks that run programs together.
pub const MAX_RANKS: usize = 16;
/// The slots of a ring.
pub const SLOTS: usize = 16;
/// The most slots that one message takes.
pub const PIECE_SLOTS: usize = 4;
/// The room of a ring, in slots. A message that starts in the last slots runs on past them.
pub const RING_SLOTS: usize = SLOTS + PIECE_SLOTS - 1;
/// A rank's ordered sequences of calls: its collectives, and its sends to and receives from each peer.
pub const CHANNELS: usize = 1 + 2 * MAX_RANKS;
/// The most steps in a program.
pub const MAX_STEPS: usize = 8;
/// The payload that a thread moves at a time. The short protocol sends it as four words, each with a tag.
pub const ITEM_BYTES: usize = 16;
/// The buffers of the short protocol for each sender: one for each of two consecutive calls. Two hops share one.
pub const SHORT_BUFFERS: usize = 2;
/// The words that may follow a program: the bounds of its uneven blocks, or the addresses of its windows.
pub const TABLE_WORDS: usize = 2 * (MAX_RANKS + 1);
/// The words of a [`Program`].
pub const PROGRAM_WORDS: usize = size_of::<Program>() / 8;
/// The words of programs that fit in [`GeneralArguments`]: 4 KiB in all, with the pointers.
pub const INLINE_WORDS: usize = 472;
/// How many of them the SPIR-V kernel has.
pub const SPIRV_INLINE_WORDS: usize = 92;
/// The most blocks of the kernel that serves the proxy.
pub const MAX_SERVING_BLOCKS: usize = 16;

/// A set of ranks, a bit for each.
pub type Ranks = u16;

/// What a [`Step`] does with one piece of each block.
pub mod action {
    /// Sends each rank of `to` its block of the input. This rank's own block goes to its output.
    pub const SCATTER: u8 = 0;
    /// Receives from each rank of `from` its block of the output.
    pub const GATHER: u8 = 1;
    /// Combines this rank's block from the ranks of `from`, in rank order, and gives it to those of `to`.
    pub const COMBINE: u8 = 2;
}

/// The bits of [`Step::flags`].
pub mod step_flags {
    /// In the first round, it also sends an empty message to each of [`Program::greeted`](super::Program).
    pub const GREETS: u8 = 1;
    /// In the first round, it also receives an empty message from each of [`Program::heard`](super::Program).
    pub const HEARS: u8 = 2;
    /// Those empty messages are to or from every peer.
    pub const ALL: u8 = 4;
    /// The data is in the peers' own buffers. It is moved only if all have offered them under the same key.
    pub const DIRECT: u8 = 8;
    /// The block is the whole buffer, of [`Program::limit`](super::Program) bytes.
    pub const WHOLE: u8 = 16;
    /// The sources are reduced. Otherwise there is one, which is copied.
    pub const REDUCES: u8 = 32;
}

/// The bits of [`Program::flags`].
pub mod program_flags {
    /// Its messages use the short protocol.
    pub const SHORT: u16 = 1;
    /// The first half of its table has the bounds of the input's blocks.
    pub const SENT_TABLE: u16 = 2;
    /// The second half has those of the output's.
    pub const RECEIVED_TABLE: u16 = 4;
    /// The halves of its table have each rank's address of the input's window and of the output's.
    pub const WINDOW_TABLE: u16 = 8;
    /// Its scale is the address of the value.
    pub const SCALE_IS_ADDRESS: u16 = 16;
}

/// One instruction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Step {
    /// The ranks whose data it takes.
    pub from: Ranks,
    /// The ranks that get its data.
    pub to: Ranks,
    /// One of [`action`].
    pub action: u8,
    /// Some of [`step_flags`].
    pub flags: u8,
    /// In iteration `i` of the loop, it works on piece `i - lag`.
    pub lag: u16,
}

/// One rank's part of a call. The first `prologue` steps run once, on whole blocks. The others are a loop over
/// pieces, which is left out if a direct step has moved the data.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Program {
    /// A digest of what the ranks must agree on. It is part of every tag.
    pub signature: u64,
    /// The call in two words, for a [`Report`].
    pub description: [u64; 2],
    /// The address of the input.
    pub input: u64,
    /// The address of the output.
    pub output: u64,
    /// This rank's scalar for a pre-multiplied sum.
    pub scale: u64,
    /// The length of a block that no table describes.
    pub bytes: u64,
    /// From one rank's block of the input to the next.
    pub sent_stride: u64,
    /// From one rank's block of the output to the next.
    pub received_stride: u64,
    /// No block reaches past this offset.
    pub limit: u64,
    /// Where the first sender's ring, or its first short buffer, starts in an inbox.
    pub ring: u64,
    /// The length of a slot, or of a short buffer.
    pub slot: u64,
    /// Under what key this rank offers its buffers to a direct step, or 0. Then where they lie in their windows.
    pub offer: [u64; 3],
    /// What to write to [`Report::finished`] after the channel's last program of the launch, or 0.
    pub ticket: u64,
    /// How many steps it takes in all, with each iteration counted.
    pub length: u32,
    /// The index of the first word of the channel's next program, or 0.
    pub next: u32,
    /// Some of [`program_flags`].
    pub flags: u16,
    /// A [`DataType`](crate::DataType).
    pub data_type: u8,
    /// A [`ReduceOp`](crate::ReduceOp).
    pub op: u8,
    /// 0 for collectives, `1 + 2 * peer` for sends and `2 + 2 * peer` for receives.
    pub channel: u8,
    /// How many steps come before the loop.
    pub prologue: u8,
    /// How many steps the loop has.
    pub looped: u16,
    /// The peers that get no data from this rank.
    pub greeted: Ranks,
    /// The peers that give this rank no data.
    pub heard: Ranks,
    /// The peers whose pinned inbox this rank writes, and not the one in their device's memory.
    pub to_pinned: Ranks,
    /// The peers that may write this rank's pinned inbox.
    pub from_pinned: Ranks,
    /// The peers that may write the inbox in this rank's device memory.
    pub from_device: Ranks,
    /// The peers that may be waiting at a [`Gate`], with no kernel.
    pub woken: Ranks,
    /// What [`Report::host_calls`] must have reached before it may start.
    pub host_calls: u32,
    /// The prologue, and then the loop.
    pub steps: [Step; MAX_STEPS],
}

/// What a launch of the general kernel does.
pub mod mode {
    /// Runs the steps.
    pub const RUN: u8 = 0;
    /// Only waits until the first step can run.
    pub const WAIT: u8 = 1;
    /// Only closes a [`Gate`](super::Gate) for each peer that the first step would wait for.
    pub const ARM: u8 = 2;
    /// Waits for the earlier calls of each channel, and then sets [`Report::entered`](super::Report).
    pub const ENTER: u8 = 3;
}

/// What is the same for all the programs of a launch.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Context {
    /// This rank.
    pub rank: u8,
    /// How many ranks there are.
    pub size: u8,
    /// 1 if a failed call keeps its queue waiting until [`Control::released`] is set.
    pub holds_queue: u8,
    /// 1 if the device's `f32` lacks subnormals.
    pub emulates_f32: u8,
    /// One of [`mode`].
    pub mode: u8,
    /// How many channels have programs.
    pub channels: u8,
    /// Block `b` works on the channels whose index is `b` modulo this. It is 1 for one block, or else `channels`.
    pub teams: u8,
    /// 1 if each block runs one inline program: a transfer of one slot to device memory, which wakes nobody.
    pub are_short_transfers: u8,
}

/// The structure of the short kernel. Its pointers are each rank's inbox, the [`State`] and the controls.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct ShortArguments {
    /// The launch.
    pub context: Context,
    /// A collective of the short protocol.
    pub program: Program,
}

/// The structure of the general kernel. Its pointers are each rank's inbox in device memory, each rank's pinned
/// inbox, the [`State`] and the controls.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct GeneralArguments {
    /// The launch.
    pub context: Context,
    /// The first step to run, and the one to stop before. Only a launch of one program may run part of it.
    pub steps: [u32; 2],
    /// The address of a [`Mailbox`], or 0. The kernel does nothing unless that [proceeds](MailboxLine::proceeds).
    pub condition: u64,
    /// The address of the words, or 0 if they are `inline`.
    pub words: u64,
    /// The index of each channel's first program, and then the programs, each followed by its table if it has one.
    pub inline: [u64; INLINE_WORDS],
}

impl GeneralArguments {
    /// All up to the first `count` words of `inline`.
    pub fn prefix(&self, count: usize) -> &[u64] {
        &bytemuck::cast_slice(std::slice::from_ref(self))[..std::mem::offset_of!(Self, inline) / 8 + count]
    }
}

/// What a sender says about a message. Only the tag is polled.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    /// See [`tag`].
    pub tag: u64,
    /// One more than the count of the edge's slots before this message.
    pub number: u64,
    /// The sender's [`Program::signature`].
    pub signature: u64,
    /// The length of the whole block, above a byte for the type.
    pub note: u64,
    /// The sender's scalar.
    pub scale: u64,
    /// The sender's [`Program::offer`].
    pub offer: [u64; 3],
}

/// The flags that one peer writes. An inbox starts with those for collectives, and then those for transfers.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Edge {
    /// By slot.
    pub headers: [Header; SLOTS],
    /// How many slots the peer has finished reading, of those that this rank has sent it.
    pub credit: u64,
    /// Keeps the next edge off this cache line.
    pub padding: [u64; 15],
}

/// Where the flags of `peer` are in an inbox.
pub const fn edge_offset(is_collective: bool, peer: usize) -> usize {
    (if is_collective { peer } else { MAX_RANKS + peer }) * size_of::<Edge>()
}

/// A channel's counters. They live on the device, since a graph freezes a kernel's arguments.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Counters {
    /// How many calls have finished.
    pub calls: u64,
    /// By peer: the slots received, and then the slots sent.
    pub slots: [[u64; MAX_RANKS]; 2],
}

/// A channel's [`Counters`], and what the blocks of a kernel share.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct ChannelState {
    /// See there.
    pub counters: Counters,
    /// Not 0 while a kernel runs a program, if the device does not [order replays](crate::gpu::Limits::orders_replays).
    pub has_kernel: u64,
    /// Likewise, the host.
    pub has_host: u64,
    /// Zero at first, and then only the kernels' concern.
    pub private: [u32; 70],
}

/// What only a rank's own executors use.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct State {
    /// Not 0 once a kernel has seen [`Control::aborted`]. Later kernels then touch nothing.
    pub failed: u64,
    /// By [`Program::channel`].
    pub channels: [ChannelState; CHANNELS],
}

/// A wait for one peer's message or credit. It is closed only once the wait has lasted.
#[repr(C)]
pub struct Gate {
    /// The peer's count of slots that will end the wait.
    pub wanted: AtomicU64,
    /// 1 during the wait.
    pub closed: AtomicU32,
    /// 1 if the awaited slot has a message of another call.
    pub differs: AtomicU32,
    /// If so: the expected [`Header::note`], and the peer's.
    pub notes: [AtomicU64; 2],
}

/// What the host knows of a channel.
#[repr(C)]
pub struct Report {
    /// The last ticket whose kernels have ended.
    pub finished: AtomicU64,
    /// The last ticket whose kernels may have started, of those that were launched after [`mode::ENTER`].
    pub entered: AtomicU64,
    /// Not 0 once a kernel has failed, and has stopped using its buffers.
    pub stopped: AtomicU32,
    /// How many calls the host has finished on this channel, modulo 2^32.
    pub host_calls: AtomicU32,
    /// What `finished` must have reached before a replay starts.
    pub replay_ticket: AtomicU64,
    /// Likewise, `host_calls`.
    pub replay_host_calls: AtomicU32,
    /// Not 0 once a kernel has found the channel locked.
    pub overlapped: AtomicU32,
    /// While a gate is closed: the number of the call, from 1.
    pub call: AtomicU64,
    /// Likewise, the step.
    pub step: AtomicU64,
    /// Likewise, the [`Program::signature`].
    pub signature: AtomicU64,
    /// Likewise, the [`Program::description`].
    pub description: [AtomicU64; 2],
}

/// What a rank's kernels share with the hosts, in pinned memory. The controls of all ranks lie in an array.
#[repr(C, align(128))]
pub struct Control {
    /// 1 once the communicator has failed. The first block of every wait polls it, and tells the others.
    pub aborted: AtomicU32,
    /// 1 once failed calls may let their queues go on.
    pub released: AtomicU32,
    /// 1 while a kernel may be using its peers' own buffers.
    pub is_direct: AtomicU64,
    /// By channel.
    pub reports: [Report; CHANNELS],
    /// For collectives and then for transfers; for messages and then for credit; by peer.
    pub gates: [[[Gate; MAX_RANKS]; 2]; 2],
}

/// How the proxy thread gives copies to the serving kernel. It is that kernel's one pointer.
#[repr(C, align(128))]
pub struct Mailbox {
    /// How often the kernel has started.
    pub runs: AtomicU64,
    /// Not 0 once there will be no more commands.
    pub is_closed: AtomicU64,
    /// By block. A GPU's reads of one line of host memory take turns, at microseconds each.
    pub lines: [MailboxLine; MAX_SERVING_BLOCKS],
}

/// One block's copy of a [`Mailbox`]'s last command.
#[repr(C, align(128))]
pub struct MailboxLine {
    /// How many commands have been given.
    pub posted: AtomicU64,
    /// The last one's source, destination and length. A length of 0 ends the kernel.
    pub command: [AtomicU64; 3],
    /// How many commands the block has finished.
    pub finished: AtomicU64,
    /// Once the kernel has ended: whether the programs that follow it are to run. Every line has it.
    pub proceeds: AtomicU64,
}

pub use crate::mix;

/// The tag of the message that follows `slots` on its edge, in the call that follows `calls`. A receiver waits for
/// exactly this value, so it never takes data from a rank that has made another call.
pub const fn tag(signature: u64, calls: u64, note: u64, slots: u64) -> u64 {
    mix(mix(mix(signature, calls), note), slots)
}

/// The tag in each word of the short protocol. It is never 0, which is what a receiver leaves behind.
pub const fn short_tag(signature: u64, calls: u64) -> u32 {
    mix(signature, calls) as u32 | 1
}

// `kernels/abi.h` asserts the same sizes.
const _: () = assert!(size_of::<Program>() == 224 && size_of::<GeneralArguments>() == 32 + 8 * INLINE_WORDS);
const _: () = assert!(size_of::<Edge>() == 1152 && size_of::<State>() == 18488);
const _: () = assert!(size_of::<Control>() == 4736 && size_of::<Mailbox>() == 2176);
