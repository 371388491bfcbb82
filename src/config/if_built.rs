//! State that a smaller build never has.

use std::convert::Infallible;
use std::ops::{Deref, DerefMut};

use super::backends::{HAS_DEVICES, HAS_NETWORK};

pub(crate) type IfNetwork<T> = IfBuilt<T, Built<HAS_NETWORK>>;
pub(crate) type IfDevices<T> = IfBuilt<T, Built<HAS_DEVICES>>;

/// A `T`, or a type with no values if the build leaves out `Part`. The compiler then knows that an `Option` of it is
/// `None`, and drops all the code that would use it, with no `#[cfg]` at each use.
pub(crate) struct IfBuilt<T, Part: Presence>(Part::Stored<T>);

pub(crate) struct Built<const IS_BUILT: bool>;

pub(crate) trait Presence {
    type Stored<T>;

    fn store<T>(make: impl FnOnce() -> T) -> Self::Stored<T>;
    fn take<T>(stored: Self::Stored<T>) -> T;
    fn get<T>(stored: &Self::Stored<T>) -> &T;
    fn get_mut<T>(stored: &mut Self::Stored<T>) -> &mut T;
}

impl Presence for Built<true> {
    type Stored<T> = T;

    fn store<T>(make: impl FnOnce() -> T) -> T {
        make()
    }

    fn take<T>(stored: T) -> T {
        stored
    }

    fn get<T>(stored: &T) -> &T {
        stored
    }

    fn get_mut<T>(stored: &mut T) -> &mut T {
        stored
    }
}

impl Presence for Built<false> {
    type Stored<T> = Infallible;

    fn store<T>(_: impl FnOnce() -> T) -> Infallible {
        unreachable!("this build has refused whatever needs that part")
    }

    fn take<T>(stored: Infallible) -> T {
        match stored {}
    }

    fn get<T>(stored: &Infallible) -> &T {
        match *stored {}
    }

    fn get_mut<T>(stored: &mut Infallible) -> &mut T {
        match *stored {}
    }
}

impl<T, Part: Presence> IfBuilt<T, Part> {
    /// Only where the build is known to have the part.
    #[inline(always)]
    pub fn new(make: impl FnOnce() -> T) -> Self {
        Self(Part::store(make))
    }

    pub fn into_inner(self) -> T {
        Part::take(self.0)
    }
}

impl<T: Clone, Part: Presence> Clone for IfBuilt<T, Part> {
    fn clone(&self) -> Self {
        Self::new(|| T::clone(self))
    }
}

impl<T, Part: Presence> Deref for IfBuilt<T, Part> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        Part::get(&self.0)
    }
}

impl<T, Part: Presence> DerefMut for IfBuilt<T, Part> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        Part::get_mut(&mut self.0)
    }
}
