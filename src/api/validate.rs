//! The one place where arguments are checked.

use std::ptr::NonNull;

use oxccl_backend::{DataType, Device, Error, Fold, Result, error};

use super::flaw::{Checked, Flaw, MAX_BYTES, Side};
use crate::api::buffer::{Description, Extent};
use crate::plan::Kind;
use crate::plan::call::{Call, Purpose, Span};
use crate::{Op, Operation};

/// What an operation needs of one of this rank's buffers.
#[derive(Clone, Copy)]
enum Need<'a> {
    Nothing,
    Block,
    EqualBlocks,
    Uneven(&'a [usize]),
}

/// An operation, taken apart.
struct Parts<'a> {
    kind: Kind,
    op: Op,
    peer: usize,
    /// The counts of the input's blocks and of the output's.
    counts: Option<(&'a [usize], &'a [usize])>,
}

impl<'a> Parts<'a> {
    #[inline(always)]
    fn of(operation: Operation<'a>) -> Self {
        let parts = |kind, op, peer, counts| Self { kind, op, peer, counts };
        match operation {
            Operation::AllReduce { op } => parts(Kind::AllReduce, op, 0, None),
            Operation::Reduce { op, root } => parts(Kind::Reduce, op, root, None),
            Operation::ReduceScatter { op } => parts(Kind::ReduceScatter, op, 0, None),
            Operation::ReduceScatterV { op, counts } => {
                parts(Kind::ReduceScatter, op, 0, Some((counts, &[])))
            }
            Operation::AllGather => parts(Kind::AllGather, Op::Sum, 0, None),
            Operation::AllGatherV { counts } => parts(Kind::AllGather, Op::Sum, 0, Some((&[], counts))),
            Operation::Broadcast { root } => parts(Kind::Broadcast, Op::Sum, root, None),
            Operation::Gather { root } => parts(Kind::Gather, Op::Sum, root, None),
            Operation::GatherV { root, counts } => parts(Kind::Gather, Op::Sum, root, Some((&[], counts))),
            Operation::Scatter { root } => parts(Kind::Scatter, Op::Sum, root, None),
            Operation::ScatterV { root, counts } => parts(Kind::Scatter, Op::Sum, root, Some((counts, &[]))),
            Operation::AllToAll => parts(Kind::AllToAll, Op::Sum, 0, None),
            Operation::AllToAllV { send_counts, recv_counts } => {
                parts(Kind::AllToAll, Op::Sum, 0, Some((send_counts, recv_counts)))
            }
            Operation::Barrier => parts(Kind::Barrier, Op::Sum, 0, None),
            Operation::Send { to } => parts(Kind::Send, Op::Sum, to, None),
            Operation::Recv { from } => parts(Kind::Recv, Op::Sum, from, None),
        }
    }

    #[inline(always)]
    fn needs(&self, rank: usize) -> (Need<'a>, Need<'a>) {
        let Self { kind, peer, counts, .. } = *self;
        let need = |used, spread, counts: Option<&'a [usize]>| match (used, spread) {
            (false, _) => Need::Nothing,
            (true, false) => Need::Block,
            (true, true) => counts.map_or(Need::EqualBlocks, Need::Uneven),
        };
        let sends = !matches!(kind, Kind::Barrier | Kind::Recv) && (rank == peer || !kind.only_root_sends());
        let receives =
            !matches!(kind, Kind::Barrier | Kind::Send) && (rank == peer || !kind.only_root_receives());
        (need(sends, kind.deals(), counts.map(|c| c.0)), need(receives, kind.collects(), counts.map(|c| c.1)))
    }
}

impl<'a> Need<'a> {
    #[inline(always)]
    fn counts(self) -> &'a [usize] {
        if let Self::Uneven(counts) = self { counts } else { &[] }
    }

    /// The elements in the buffer, and those before this rank's own block. It saturates.
    #[inline(always)]
    fn elements(self, count: usize, rank: usize, size: usize) -> (usize, usize) {
        let total = |counts: &[usize]| counts.iter().fold(0, |sum: usize, &count| sum.saturating_add(count));
        match self {
            Self::Nothing => (0, 0),
            Self::Block => (count, 0),
            Self::EqualBlocks => (count.saturating_mul(size), count.saturating_mul(rank)),
            Self::Uneven(counts) => (total(counts), total(&counts[..rank])),
        }
    }
}

impl Call {
    /// Checks what `rank` of `size` asks for.
    #[inline(never)]
    pub fn new(operation: Operation<'_>, buffers: Description, rank: usize, size: usize) -> Result<Self> {
        Self::check(operation, buffers, rank, size).map_err(|flaw| flaw.explain(operation, rank, size))
    }

    /// The same, for a caller to inline. If it names its operation, few of the checks are left.
    #[inline(always)]
    pub fn check(operation: Operation<'_>, buffers: Description, rank: usize, size: usize) -> Checked<Self> {
        check(Parts::of(operation), buffers, rank, size)
    }
}

impl Flaw {
    #[cold]
    #[inline(never)]
    pub fn explain(self, operation: Operation<'_>, rank: usize, size: usize) -> Error {
        let Parts { kind, counts, .. } = Parts::of(operation);
        let (suffix, cause) = (if counts.is_some() { "_v" } else { "" }, self.describe(kind, rank, size));
        error!(InvalidArgument, "{}{suffix}: {cause}", kind.name())
    }
}

#[inline(always)]
fn check(parts: Parts<'_>, buffers: Description, rank: usize, size: usize) -> Checked<Call> {
    let Parts { kind, op, peer, .. } = parts;
    if peer >= size {
        return Err(Flaw::NoSuchRank(peer));
    }
    let (input_need, mut output_need) = parts.needs(rank);
    if kind == Kind::Broadcast && rank == peer && lacks_output(&buffers) {
        output_need = Need::Nothing;
    }
    let data_type = element_type(&buffers, input_need, output_need)?;
    let (fold, scale) = fold_and_scale(op, data_type)?;
    let scale_is_address = matches!(op, Op::PreMulSum(scalar) if scalar.is_address);
    let count = block_count(&buffers, data_type, input_need, output_need, rank, size)?;

    let width = data_type.size();
    let (input_elements, before_own_input) = input_need.elements(count, rank, size);
    let (output_elements, before_own_output) = output_need.elements(count, rank, size);
    if input_elements.max(output_elements).saturating_mul(width) > MAX_BYTES {
        return Err(Flaw::TooLong);
    }
    let mut input = Span { address: buffers.input.address, bytes: input_elements * width };
    let mut output = Span { address: buffers.output.address, bytes: output_elements * width };
    let (own_input, own_output) = (before_own_input * width, before_own_output * width);
    match buffers.extent {
        Extent::Counted(_) => {}
        Extent::Apart => {
            check_length(Side::Input, input_need, buffers.input.bytes, input.bytes, width)?;
            check_length(Side::Output, output_need, buffers.output.bytes, output.bytes, width)?;
        }
        Extent::InPlace => {
            let need = if kind == Kind::Barrier { Need::Nothing } else { Need::Block };
            check_length(Side::Both, need, buffers.input.bytes, input.bytes.max(output.bytes), width)?;
            if kind != Kind::AllToAll {
                input.address = input.address.wrapping_add(own_output);
                output.address = output.address.wrapping_add(own_input);
            }
        }
    }
    check_address(Side::Input, input)?;
    check_address(Side::Output, output)?;

    let overlap = overlap(input, output);
    let own_blocks_meet = input.address.addr() + own_input == output.address.addr() + own_output;
    if overlap
        && !(own_blocks_meet && (kind != Kind::AllToAll || input_need.counts() == output_need.counts()))
    {
        return Err(Flaw::Overlap);
    }
    let device = match buffers.devices {
        [None, None] => None,
        devices => {
            let scalar = Span { address: scale as *mut u8, bytes: scale_is_address.into() };
            choose_device(devices, [input, output, scalar])?
        }
    };
    Ok(Call {
        kind,
        purpose: Purpose::User,
        data_type,
        fold,
        scale,
        scale_is_address,
        peer,
        count,
        uneven: parts.counts.is_some(),
        sent_counts: input_need.counts(),
        received_counts: output_need.counts(),
        input,
        output,
        in_place: overlap || matches!(output_need, Need::Nothing),
        device,
    })
}

/// The device, unless all the memory is the host's.
#[cold]
fn choose_device(
    devices: [Option<NonNull<dyn Device>>; 2],
    memory: [Span; 3],
) -> Checked<Option<NonNull<dyn Device>>> {
    // SAFETY: the buffers keep their devices.
    let [of_input, of_output] = devices.map(|device| device.map(|device| unsafe { device.as_ref() }));
    if of_input.zip(of_output).is_some_and(|(first, second)| first.identity() != second.identity()) {
        return Err(Flaw::TwoDevices);
    }
    let is_needed = |device: &&dyn Device| {
        memory.iter().any(|span| span.bytes > 0 && !device.is_host_memory(span.address))
    };
    Ok(of_output.or(of_input).filter(is_needed).and(devices[1].or(devices[0])))
}

#[inline(always)]
fn lacks_output(buffers: &Description) -> bool {
    buffers.output.address.is_null() || buffers.extent == Extent::Apart && buffers.output.bytes == 0
}

#[inline(always)]
fn element_type(buffers: &Description, input: Need<'_>, output: Need<'_>) -> Checked<DataType> {
    let Description { input_type, output_type, .. } = *buffers;
    match (input, output) {
        (Need::Nothing, Need::Nothing) => Ok(DataType::U8),
        (Need::Nothing, _) => Ok(output_type),
        (_, Need::Nothing) => Ok(input_type),
        _ if input_type == output_type => Ok(input_type),
        _ => Err(Flaw::TwoTypes { input: input_type, output: output_type }),
    }
}

#[inline(always)]
fn fold_and_scale(op: Op, data_type: DataType) -> Checked<(Fold, u64)> {
    match (op, op.fold()) {
        (Op::PreMulSum(scalar), fold) if scalar.data_type == data_type => Ok((fold, scalar.bits)),
        (Op::PreMulSum(scalar), _) => Err(Flaw::ScalarType { scalar: scalar.data_type, buffers: data_type }),
        (_, fold) if fold.supports(data_type) => Ok((fold, 0)),
        (_, fold) => Err(Flaw::NotIntegers(fold, data_type)),
    }
}

/// The elements in this rank's own block.
#[inline(always)]
fn block_count(
    buffers: &Description,
    data_type: DataType,
    input: Need<'_>,
    output: Need<'_>,
    rank: usize,
    size: usize,
) -> Checked<usize> {
    let elements = |span: Span| match span.bytes % data_type.size() {
        0 => Ok(span.bytes / data_type.size()),
        _ => Err(Flaw::PartOfElement(span.bytes, data_type)),
    };
    let divided = |span| match elements(span)? {
        total if total % size == 0 => Ok(total / size),
        total => Err(Flaw::Indivisible(total)),
    };
    for need in [input, output] {
        if let Need::Uneven(counts) = need
            && counts.len() != size
        {
            return Err(Flaw::NumberOfCounts(counts.len()));
        }
    }
    match (input, output, buffers.extent) {
        (Need::Nothing, Need::Nothing, _) => Ok(0),
        (Need::Uneven(sent), Need::Uneven(received), _) if sent[rank] != received[rank] => {
            Err(Flaw::OwnBlock { sent: sent[rank], received: received[rank] })
        }
        (Need::Uneven(counts), ..) | (_, Need::Uneven(counts), _) => Ok(counts[rank]),
        (.., Extent::Counted(count)) => Ok(count),
        (Need::EqualBlocks, ..) => divided(buffers.input),
        (_, Need::EqualBlocks, Extent::InPlace) => divided(buffers.output),
        (Need::Block, ..) => elements(buffers.input),
        (Need::Nothing, ..) => elements(buffers.output),
    }
}

#[inline(always)]
fn check_length(side: Side, need: Need<'_>, bytes: usize, needed: usize, width: usize) -> Checked<()> {
    let fits = bytes == needed || matches!(need, Need::Nothing);
    if fits { Ok(()) } else { Err(Flaw::Length { side, bytes, needed, width: width as u8 }) }
}

#[inline(always)]
fn check_address(side: Side, span: Span) -> Checked<()> {
    if span.bytes > 0 && span.address.is_null() {
        Err(Flaw::Null(side))
    } else if span.address.addr().checked_add(span.bytes).is_none() {
        Err(Flaw::Wraps(side))
    } else {
        Ok(())
    }
}

#[inline(always)]
fn overlap(a: Span, b: Span) -> bool {
    a.address.addr().max(b.address.addr()) < (a.address.addr() + a.bytes).min(b.address.addr() + b.bytes)
}
