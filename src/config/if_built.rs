//! State that a smaller build never has.

use std::convert::Infallible;
use std::ops::{Deref, DerefMut};

use super::backends::{HAS_DEVICES, HAS_NETWORK};

pub(crate) type IfNetwork<T> = IfBuilt<T, Built<HAS_NETWORK>>;
pub(crate) type IfDevices<T> = IfBuilt<T, Built<HAS_DEVICES>>;

/// A `T`, or a type with no values if the build leaves out `Part`. The compiler then knows that an `Option` of it is
/// `None`, and drops all the code that would use it, with no `#[cfg]` at each use.
#[derive(Clone)]
pub(crate) struct IfBuilt<T, Part: Presence>(T, Part::Proof);

#[derive(Clone)]
pub(crate) struct Built<const IS_BUILT: bool>;

pub(crate) trait Presence {
    type Proof: Clone;
    const PROOF: Option<Self::Proof>;
}

impl Presence for Built<true> {
    type Proof = ();
    const PROOF: Option<()> = Some(());
}

impl Presence for Built<false> {
    type Proof = Infallible;
    const PROOF: Option<Infallible> = None;
}

impl<T, Part: Presence> IfBuilt<T, Part> {
    /// Only where the build is known to have the part.
    #[inline(always)]
    pub fn new(make: impl FnOnce() -> T) -> Self {
        let proof = Part::PROOF.expect("this build has refused whatever needs that part");
        Self(make(), proof)
    }

    pub fn into_inner(self) -> T {
        self.0
    }
}

impl<T, Part: Presence> Deref for IfBuilt<T, Part> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T, Part: Presence> DerefMut for IfBuilt<T, Part> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}
