//! Lane-by-lane arithmetic on registers, in a form that the compiler turns into vector instructions.

use std::slice;

use bytemuck::{Pod, cast_slice, cast_slice_mut};

/// One or more vector registers, seen as lanes of any type `T`.
pub trait Lanes: Pod {
    /// Registers with `value` in every lane.
    #[inline(always)]
    fn splat<T: Pod>(value: T) -> Self {
        Self::zeroed().map_lanes(|_: T| value)
    }

    /// The lane at the lowest address.
    #[inline(always)]
    fn first_lane<T: Pod>(self) -> T {
        cast_slice(slice::from_ref(&self))[0]
    }

    /// Applies `f` to each lane.
    #[inline(always)]
    fn map_lanes<T: Pod>(self, f: impl Fn(T) -> T) -> Self {
        self.zip_lanes(self, |lane, _| f(lane))
    }

    /// Applies `f` to each pair of lanes.
    #[inline(always)]
    fn zip_lanes<T: Pod>(mut self, other: Self, f: impl Fn(T, T) -> T) -> Self {
        let left: &mut [T] = cast_slice_mut(slice::from_mut(&mut self));
        let right: &[T] = cast_slice(slice::from_ref(&other));
        for lane in 0..size_of::<Self>() / size_of::<T>() {
            left[lane] = f(left[lane], right[lane]);
        }
        self
    }
}

impl<V: Pod> Lanes for V {}

/// Drops the lowest `places` bits, rounding to nearest with ties to even.
#[inline(always)]
pub fn round_off(bits: u32, places: u32) -> u32 {
    let under_half = (1 << (places - 1)) - 1;
    bits.wrapping_add(under_half + (bits >> places & 1)) >> places
}
