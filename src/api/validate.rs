//! The one place where arguments are checked.

use std::ptr::NonNull;

use oxccl_backend::{DataType, Device, Error, ReduceOp, Result, error};

use super::argument_error::{ArgumentError, Checked, MAX_BYTES, Side};
use crate::api::buffer::{Description, Extent};
use crate::config::backends::HAS_DEVICES;
use crate::plan::Kind;
use crate::plan::call::{ANY_RANK, Call, Purpose, Span};
use crate::{Op, Operation};

/// How an operation uses one of this rank's buffers.
#[derive(Clone, Copy)]
enum Usage<'a> {
    Unused,
    Block,
    EqualBlocks,
    Uneven(&'a [usize]),
}

/// An operation's arguments, in one form for all kinds.
struct Arguments<'a> {
    kind: Kind,
    op: Op,
    /// The root or the peer. `None` for any rank.
    peer: Option<usize>,
    tag: Option<u64>,
    /// The counts of the input's blocks and of the output's.
    counts: Option<(&'a [usize], &'a [usize])>,
}

impl<'a> Arguments<'a> {
    #[inline(always)]
    fn of(operation: Operation<'a>) -> Self {
        let arguments = |kind, op, peer, counts| Self { kind, op, peer: Some(peer), tag: None, counts };
        let tagged = |kind, peer, tag| Self { kind, op: Op::Sum, peer, tag: Some(tag), counts: None };
        match operation {
            Operation::AllReduce { op } => arguments(Kind::AllReduce, op, 0, None),
            Operation::Reduce { op, root } => arguments(Kind::Reduce, op, root, None),
            Operation::ReduceScatter { op } => arguments(Kind::ReduceScatter, op, 0, None),
            Operation::ReduceScatterV { op, counts } => {
                arguments(Kind::ReduceScatter, op, 0, Some((counts, &[])))
            }
            Operation::AllGather => arguments(Kind::AllGather, Op::Sum, 0, None),
            Operation::AllGatherV { counts } => arguments(Kind::AllGather, Op::Sum, 0, Some((&[], counts))),
            Operation::Broadcast { root } => arguments(Kind::Broadcast, Op::Sum, root, None),
            Operation::Gather { root } => arguments(Kind::Gather, Op::Sum, root, None),
            Operation::GatherV { root, counts } => {
                arguments(Kind::Gather, Op::Sum, root, Some((&[], counts)))
            }
            Operation::Scatter { root } => arguments(Kind::Scatter, Op::Sum, root, None),
            Operation::ScatterV { root, counts } => {
                arguments(Kind::Scatter, Op::Sum, root, Some((counts, &[])))
            }
            Operation::AllToAll => arguments(Kind::AllToAll, Op::Sum, 0, None),
            Operation::AllToAllV { send_counts, recv_counts } => {
                arguments(Kind::AllToAll, Op::Sum, 0, Some((send_counts, recv_counts)))
            }
            Operation::Barrier => arguments(Kind::Barrier, Op::Sum, 0, None),
            Operation::Send { to } => arguments(Kind::Send, Op::Sum, to, None),
            Operation::Recv { from } => arguments(Kind::Recv, Op::Sum, from, None),
            Operation::SendTagged { to, tag } => tagged(Kind::Send, Some(to), tag),
            Operation::RecvTagged { from, tag } => tagged(Kind::Recv, from, tag),
        }
    }

    #[inline(always)]
    fn usage(&self, rank: usize) -> (Usage<'a>, Usage<'a>) {
        let Self { kind, peer, counts, .. } = *self;
        let usage = |used, spread, counts: Option<&'a [usize]>| match (used, spread) {
            (false, _) => Usage::Unused,
            (true, false) => Usage::Block,
            (true, true) => counts.map_or(Usage::EqualBlocks, Usage::Uneven),
        };
        let sends =
            !matches!(kind, Kind::Barrier | Kind::Recv) && (peer == Some(rank) || !kind.only_root_sends());
        let receives =
            !matches!(kind, Kind::Barrier | Kind::Send) && (peer == Some(rank) || !kind.only_root_receives());
        (
            usage(sends, kind.deals(), counts.map(|c| c.0)),
            usage(receives, kind.collects(), counts.map(|c| c.1)),
        )
    }
}

impl<'a> Usage<'a> {
    #[inline(always)]
    fn counts(self) -> &'a [usize] {
        if let Self::Uneven(counts) = self { counts } else { &[] }
    }

    /// The number of elements in the buffer, and the number before this rank's own block. Both saturate.
    #[inline(always)]
    fn elements(self, count: usize, rank: usize, size: usize) -> (usize, usize) {
        let total = |counts: &[usize]| counts.iter().fold(0, |sum: usize, &count| sum.saturating_add(count));
        match self {
            Self::Unused => (0, 0),
            Self::Block => (count, 0),
            Self::EqualBlocks => (count.saturating_mul(size), count.saturating_mul(rank)),
            Self::Uneven(counts) => (total(counts), total(&counts[..rank])),
        }
    }
}

impl Call {
    /// Validates the arguments of a call by `rank` of `size` ranks.
    #[inline(never)]
    pub fn new(operation: Operation<'_>, buffers: Description, rank: usize, size: usize) -> Result<Self> {
        Self::check(operation, buffers, rank, size)
            .map_err(|argument_error| argument_error.into_error(operation, rank, size))
    }

    /// Like [`new`](Self::new), but inlined: where the operation is a constant, most checks compile away.
    #[inline(always)]
    pub fn check(operation: Operation<'_>, buffers: Description, rank: usize, size: usize) -> Checked<Self> {
        check(Arguments::of(operation), buffers, rank, size)
    }
}

impl ArgumentError {
    #[cold]
    #[inline(never)]
    pub fn into_error(self, operation: Operation<'_>, rank: usize, size: usize) -> Error {
        let Arguments { kind, counts, tag, .. } = Arguments::of(operation);
        let suffix = counts.map(|_| "_v").or(tag.map(|_| "_tagged")).unwrap_or_default();
        let cause = self.describe(kind, rank, size);
        error!(InvalidArgument, "{}{suffix}: {cause}", kind.name())
    }
}

#[inline(always)]
fn check(arguments: Arguments<'_>, buffers: Description, rank: usize, size: usize) -> Checked<Call> {
    let Arguments { kind, op, tag, .. } = arguments;
    let peer = match arguments.peer {
        Some(peer) if peer >= size => return Err(ArgumentError::NoSuchRank(peer)),
        peer => peer.unwrap_or(ANY_RANK),
    };
    let (input_usage, mut output_usage) = arguments.usage(rank);
    if kind == Kind::Broadcast && rank == peer && lacks_output(&buffers) {
        output_usage = Usage::Unused;
    }
    let data_type = element_type(&buffers, input_usage, output_usage)?;
    // Nearly every call is a plain sum, or reduces nothing.
    let (compression, scale_is_address, (op, scale)) = match op {
        Op::Sum => (None, false, (ReduceOp::Sum, 0)),
        _ => (
            op.compression(),
            matches!(op, Op::PreMulSum(scalar) if scalar.is_address),
            op_and_scale(op, data_type)?,
        ),
    };
    let count = block_count(&buffers, data_type, input_usage, output_usage, rank, size)?;

    let width = data_type.size();
    let (input_elements, before_own_input) = input_usage.elements(count, rank, size);
    let (output_elements, before_own_output) = output_usage.elements(count, rank, size);
    if input_elements.max(output_elements).saturating_mul(width) > MAX_BYTES {
        return Err(ArgumentError::TooLong);
    }
    let mut input = Span { address: buffers.input.address, bytes: input_elements * width };
    let mut output = Span { address: buffers.output.address, bytes: output_elements * width };
    let (own_input, own_output) = (before_own_input * width, before_own_output * width);
    match buffers.extent {
        Extent::Counted(_) => {}
        Extent::OutOfPlace => {
            check_length(Side::Input, input_usage, buffers.input.bytes, input.bytes, width)?;
            check_length(Side::Output, output_usage, buffers.output.bytes, output.bytes, width)?;
        }
        Extent::InPlace => {
            let usage = if kind == Kind::Barrier { Usage::Unused } else { Usage::Block };
            check_length(Side::Both, usage, buffers.input.bytes, input.bytes.max(output.bytes), width)?;
            if kind != Kind::AllToAll {
                input.address = input.address.wrapping_add(own_output);
                output.address = output.address.wrapping_add(own_input);
            }
        }
    }
    check_address(Side::Input, input)?;
    check_address(Side::Output, output)?;

    let overlap = overlap(input, output);
    let own_blocks_coincide = input.address.addr() + own_input == output.address.addr() + own_output;
    if overlap
        && !(own_blocks_coincide && (kind != Kind::AllToAll || input_usage.counts() == output_usage.counts()))
    {
        return Err(ArgumentError::Overlap);
    }
    let device = match buffers.devices {
        [None, None] => None,
        _ if !HAS_DEVICES => return Err(ArgumentError::NoDevices),
        devices => {
            let scalar = Span { address: scale as *mut u8, bytes: scale_is_address.into() };
            choose_device(devices, [input, output, scalar])?
        }
    };
    if tag.is_some() && device.is_some() {
        return Err(ArgumentError::TaggedOnDevice);
    }
    Ok(Call {
        kind,
        purpose: if tag.is_some() { Purpose::Tagged } else { Purpose::User },
        tag: tag.unwrap_or(0),
        data_type,
        op,
        compression,
        scale,
        scale_is_address,
        recorded: 0,
        peer,
        count,
        uneven: arguments.counts.is_some(),
        sent_counts: input_usage.counts(),
        received_counts: output_usage.counts(),
        input,
        output,
        in_place: overlap || matches!(output_usage, Usage::Unused),
        is_network_only: false,
        device,
    })
}

/// The device that runs the call, or `None` if all its buffers are in host memory.
#[cold]
fn choose_device(
    devices: [Option<NonNull<dyn Device>>; 2],
    memory: [Span; 3],
) -> Checked<Option<NonNull<dyn Device>>> {
    // SAFETY: each buffer holds a reference to its device.
    let [of_input, of_output] = devices.map(|device| device.map(|device| unsafe { device.as_ref() }));
    if of_input.zip(of_output).is_some_and(|(first, second)| first.identity() != second.identity()) {
        return Err(ArgumentError::TwoDevices);
    }
    let is_needed = |device: &&dyn Device| {
        memory.iter().any(|span| span.bytes > 0 && !device.is_host_memory(span.address))
    };
    Ok(of_output.or(of_input).filter(is_needed).and(devices[1].or(devices[0])))
}

#[inline(always)]
fn lacks_output(buffers: &Description) -> bool {
    buffers.output.address.is_null() || buffers.extent == Extent::OutOfPlace && buffers.output.bytes == 0
}

#[inline(always)]
fn element_type(buffers: &Description, input: Usage<'_>, output: Usage<'_>) -> Checked<DataType> {
    let Description { input_type, output_type, .. } = *buffers;
    match (input, output) {
        (Usage::Unused, Usage::Unused) => Ok(DataType::U8),
        (Usage::Unused, _) => Ok(output_type),
        (_, Usage::Unused) => Ok(input_type),
        _ if input_type == output_type => Ok(input_type),
        _ => Err(ArgumentError::TwoTypes { input: input_type, output: output_type }),
    }
}

#[inline(always)]
fn op_and_scale(op: Op, data_type: DataType) -> Checked<(ReduceOp, u64)> {
    match (op, op.kind()) {
        (Op::PreMulSum(scalar), kind) if scalar.data_type == data_type => Ok((kind, scalar.bits)),
        (Op::PreMulSum(scalar), _) => {
            Err(ArgumentError::ScalarType { scalar: scalar.data_type, buffers: data_type })
        }
        (_, kind) if kind.supports(data_type) => Ok((kind, 0)),
        (_, kind) => Err(ArgumentError::NotIntegers(kind, data_type)),
    }
}

/// The elements in this rank's own block.
#[inline(always)]
fn block_count(
    buffers: &Description,
    data_type: DataType,
    input: Usage<'_>,
    output: Usage<'_>,
    rank: usize,
    size: usize,
) -> Checked<usize> {
    let elements = |span: Span| match span.bytes % data_type.size() {
        0 => Ok(span.bytes / data_type.size()),
        _ => Err(ArgumentError::PartOfElement(span.bytes, data_type)),
    };
    let divided = |span| match elements(span)? {
        total if total % size == 0 => Ok(total / size),
        total => Err(ArgumentError::Indivisible(total)),
    };
    for usage in [input, output] {
        if let Usage::Uneven(counts) = usage
            && counts.len() != size
        {
            return Err(ArgumentError::NumberOfCounts(counts.len()));
        }
    }
    match (input, output, buffers.extent) {
        (Usage::Unused, Usage::Unused, _) => Ok(0),
        (Usage::Uneven(sent), Usage::Uneven(received), _) if sent[rank] != received[rank] => {
            Err(ArgumentError::OwnBlock { sent: sent[rank], received: received[rank] })
        }
        (Usage::Uneven(counts), ..) | (_, Usage::Uneven(counts), _) => Ok(counts[rank]),
        (.., Extent::Counted(count)) => Ok(count),
        (Usage::EqualBlocks, ..) => divided(buffers.input),
        (_, Usage::EqualBlocks, Extent::InPlace) => divided(buffers.output),
        (Usage::Block, ..) => elements(buffers.input),
        (Usage::Unused, ..) => elements(buffers.output),
    }
}

#[inline(always)]
fn check_length(side: Side, usage: Usage<'_>, bytes: usize, needed: usize, width: usize) -> Checked<()> {
    let fits = bytes == needed || matches!(usage, Usage::Unused);
    if fits { Ok(()) } else { Err(ArgumentError::Length { side, bytes, needed, width: width as u8 }) }
}

#[inline(always)]
fn check_address(side: Side, span: Span) -> Checked<()> {
    if span.bytes > 0 && span.address.is_null() {
        Err(ArgumentError::Null(side))
    } else if span.address.addr().checked_add(span.bytes).is_none() {
        Err(ArgumentError::Wraps(side))
    } else {
        Ok(())
    }
}

#[inline(always)]
fn overlap(a: Span, b: Span) -> bool {
    a.address.addr().max(b.address.addr()) < (a.address.addr() + a.bytes).min(b.address.addr() + b.bytes)
}
