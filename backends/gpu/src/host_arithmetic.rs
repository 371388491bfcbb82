//! Reductions and conversions for a device whose [`Queue`] only copies. The CPU does them, a piece at a time.

use oxccl_backend::{Conversion, Device, Direction, Partial, Queue, Reduction, Result, Reuse};
use oxccl_cpu::Cpu;

/// The host memory for the pieces of all operands together.
const BUFFER_BYTES: usize = 1 << 20;

/// An array, and the size of its elements.
type Operand = (*const u8, usize);

/// [`Queue::reduce`], for a device whose copies have finished when they return.
///
/// # Safety
/// As for [`Queue::reduce`].
pub unsafe fn reduce_on_host(device: &dyn Device, reduction: &Reduction<'_>) -> Result<()> {
    let width = reduction.data_type.size();
    let sources: Vec<Operand> = reduction.sources.iter().map(|&source| (source, width)).collect();
    // SAFETY: the pieces are host memory of `count` elements, and the rest is the caller's contract.
    unsafe {
        in_pieces(
            device,
            &sources,
            (reduction.destination, width),
            reduction.count,
            &|sources, destination, count| {
                Cpu::new(None).reduce(&Reduction { sources, destination, count, ..*reduction })
            },
        )
    }
}

/// [`Queue::convert`], for a device whose copies have finished when they return.
///
/// # Safety
/// As for [`Queue::convert`].
pub unsafe fn convert_on_host(device: &dyn Device, conversion: &Conversion) -> Result<()> {
    let Conversion { data_type, op, direction, source, destination, count } = *conversion;
    let (narrow, wide) = (data_type.size(), data_type.size() * Partial::of(data_type, op).growth);
    let (from, to) =
        if matches!(direction, Direction::Widen { .. }) { (narrow, wide) } else { (wide, narrow) };
    // SAFETY: as for a reduction.
    unsafe {
        in_pieces(device, &[(source, from)], (destination, to), count, &|sources, destination, count| {
            Cpu::new(None).convert(&Conversion { source: sources[0], destination, count, ..*conversion })
        })
    }
}

/// Takes the sources, the destination and the number of elements.
type Compute<'a> = dyn Fn(&[*const u8], *mut u8, usize) -> Result<()> + 'a;

/// Gives `compute` the sources, the destination and the count of each piece, all in host memory.
///
/// # Safety
/// Each operand has `count` elements, and the destination may be written.
unsafe fn in_pieces(
    device: &dyn Device,
    sources: &[Operand],
    destination: Operand,
    count: usize,
    compute: &Compute<'_>,
) -> Result<()> {
    let operands = || sources.iter().chain([&destination]).copied();
    let is_on_device: Vec<_> = operands().map(|(address, _)| !device.is_host_memory(address)).collect();
    let staged_bytes: usize =
        operands().zip(&is_on_device).map(|((_, width), &is)| width * usize::from(is)).sum();
    let piece = BUFFER_BYTES.checked_div(staged_bytes).unwrap_or(count).min(count).max(1);
    let mut buffer = Vec::<u8>::with_capacity(piece * staged_bytes);
    let mut on_host = Vec::new();
    for first in (0..count).step_by(piece) {
        let (length, mut free) = (piece.min(count - first), buffer.as_mut_ptr());
        on_host.clear();
        for (index, (address, width)) in operands().enumerate() {
            let address = address.wrapping_add(first * width);
            on_host.push(if is_on_device[index] { free.cast_const() } else { address });
            if is_on_device[index] {
                if index < sources.len() {
                    // SAFETY: the piece is within the source, and the buffer has room for it.
                    unsafe { device.copy(address, free, length * width, Reuse::Soon)? };
                }
                free = free.wrapping_add(length * width);
            }
        }
        let result = on_host[sources.len()];
        compute(&on_host[..sources.len()], result.cast_mut(), length)?;
        if is_on_device[sources.len()] {
            let (address, width) = destination;
            let address = address.cast_mut().wrapping_add(first * width);
            // SAFETY: the piece has just been computed, and is within the destination.
            unsafe { device.copy(result, address, length * width, Reuse::Soon)? };
        }
    }
    Ok(())
}
